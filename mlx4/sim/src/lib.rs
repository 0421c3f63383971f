//! A model of the ConnectX-3 at its PCI interface.
