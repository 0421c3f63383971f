//! What the card reads and writes, byte for byte.
