//! What the card reads and writes, byte for byte.
//!
//! The drivers and the card model share these definitions, so Linux's own driver running on the
//! model checks them too. Everything is big-endian. Each field is declared with its offset, which
//! is asserted at compile time.

#[macro_use]
mod macros;

pub mod caps;
pub mod command;
pub mod cq;
pub mod cqe;
pub mod eq;
pub mod firmware;
pub mod icm;
pub mod mad;
mod message;
pub mod mpt;
pub mod pci;
pub mod port;
pub mod qp;
pub mod registers;
pub mod srq;
pub mod steering;
pub mod uar;
pub mod wqe;

pub use zerocopy::big_endian::{U16, U32, U64};

/// Queue numbers, packet sequence numbers and consumer indices are 24 bits wide.
pub const MASK_24: u32 = 0x00ff_ffff;
