//! Completion queue contexts.

use super::icm::BufferPages;
use super::{U16, U32, U64};

codes! {
    /// The opcode modifier of `ModifyCq`.
    CqChange: u8 {
        /// Move to the ring that `log_size` and `pages` describe.
        Resize = 0,
        /// Take `period` and `max_count`.
        Moderation = 1,
    }
}

layout! {
    /// A completion queue.
    CqContext[0x40] {
        /// The status and the options.
        0x00 => flags: U32,
        _reserved0[8],
        /// The ring's size and the UAR.
        0x0c => size_uar: U32,
        /// How many microseconds a completion event may wait for more completions.
        0x10 => period: U16,
        /// How many completions end that wait.
        0x12 => max_count: U16,
        _reserved1[3],
        /// The EQ for completion events.
        0x17 => eqn: u8,
        /// The ring.
        0x18 => pages: BufferPages,
        _reserved2[8],
        /// The completions polled.
        0x28 => consumer_index: U32,
        /// The completions written.
        0x2c => producer_index: U32,
        _reserved3[8],
        /// The bus address of the [`CqRecord`](super::uar::CqRecord).
        0x38 => record_address: U64,
    }
}

bit_fields! {
    CqContext {
        /// 0, or [`Self::OVERRUN`].
        status, set_status: u8 = flags[28..32];
        /// Whether CQEs have timestamps.
        timestamps, set_timestamps: bool = flags[19..20];
        /// log2 of the entries.
        log_size, set_log_size: u8 = size_uar[24..29];
        /// The UAR whose doorbell arms the CQ.
        uar, set_uar: u32 = size_uar[0..24];
    }
}

impl CqContext {
    /// The status of a CQ that overran.
    pub const OVERRUN: u8 = 9;
}
