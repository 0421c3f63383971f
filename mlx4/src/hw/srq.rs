//! Shared receive queue contexts.

use super::icm::BufferPages;
use super::{U16, U32, U64};

layout! {
    /// A shared receive queue.
    SrqContext[0x30] {
        /// The ring's size and the SRQ's number.
        0x00 => size_srqn: U32,
        /// log2 of a slot's size, less 4.
        0x04 => log_stride: u8,
        _reserved0[1],
        /// XRC: the domain.
        0x06 => xrcd: U16,
        /// XRC: the CQ that its receives complete on.
        0x08 => cqn: U32,
        _reserved1[4],
        /// The ring.
        0x10 => pages: BufferPages,
        /// The protection domain of its scatter lists.
        0x18 => pd: U32,
        /// An event reports when fewer WQEs than this are left. It then becomes 0.
        0x1c => limit: U16,
        _reserved2[4],
        /// The WQEs consumed.
        0x22 => wqe_counter: U16,
        _reserved3[4],
        /// The bus address of the [`ReceiveRecord`](super::uar::ReceiveRecord).
        0x28 => record_address: U64,
    }
}

bit_fields! {
    SrqContext {
        /// log2 of the slots.
        log_size, set_log_size: u8 = size_srqn[24..28];
        /// The SRQ's number.
        srqn, set_srqn: u32 = size_srqn[0..24];
    }
}
