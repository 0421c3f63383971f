//! Doorbells: registers in a user access region (UAR), and records in host memory.
//!
//! BAR 2 holds the UAR pages and then, if the card has BlueFlame, one page of BlueFlame registers
//! for each. The values here are numbers; they reach the card big-endian.

use super::{MASK_24, U32};

/// The size of a UAR page, and of a BlueFlame page.
pub const PAGE_SIZE: usize = 4096;
/// The offset in a UAR of the 32-bit send doorbell.
pub const SEND_DOORBELL: usize = 0x14;
/// The offset in a UAR of the 64-bit [`CqDoorbell`].
pub const CQ_DOORBELL: usize = 0x20;
/// The offset in a UAR of its first event queue doorbell.
pub const EQ_DOORBELLS: usize = 0x800;
/// The distance between event queue doorbells.
pub const EQ_DOORBELL_STRIDE: usize = 8;
/// How many event queue doorbells a UAR has.
pub const EQS_PER_UAR: usize = 4;
/// The UARs below this one belong to the event queues.
pub const FIRST_QUEUE_UAR: u32 = 128;
/// In an event queue doorbell, above the consumer index: interrupt at the next event.
pub const EQ_ARM: u32 = 1 << 31;

/// What to write to [`SEND_DOORBELL`].
#[inline]
pub const fn send_doorbell(qpn: u32) -> u32 {
    qpn << 8
}

/// The offset in BAR 2 of the 32-bit doorbell of event queue `eqn`.
pub const fn eq_doorbell_offset(eqn: u8) -> usize {
    let eqn = eqn as usize;
    eqn / EQS_PER_UAR * PAGE_SIZE + EQ_DOORBELLS + eqn % EQS_PER_UAR * EQ_DOORBELL_STRIDE
}

codes! {
    /// Which completion an armed CQ reports.
    Arm: u8 {
        /// The next solicited or failed one.
        Solicited = 1,
        /// The next one.
        Any = 2,
    }
}

impl Arm {
    /// The command and the sequence number, above a 24-bit `value`.
    #[inline]
    const fn word(self, sequence: u32, value: u32) -> U32 {
        U32::new((sequence & 3) << 28 | (self as u32) << 24 | value & MASK_24)
    }
}

layout! {
    /// The doorbell record of a receive queue or an SRQ.
    ReceiveRecord[4] {
        /// The number of WQEs ever posted. The card reads the low 16 bits.
        0x0 => head: U32,
    }

    /// The doorbell record of a CQ.
    CqRecord[8] {
        /// The low 24 bits of the number of CQEs ever polled.
        0x0 => consumer_index: U32,
        /// [`Self::arm_word`].
        0x4 => arm: U32,
    }

    /// Arms a CQ, in a single 64-bit write.
    CqDoorbell[8] {
        /// The sequence number, the command and the CQ number.
        0x0 => command: U32,
        /// The low 24 bits of the number of CQEs ever polled.
        0x4 => consumer_index: U32,
    }
}

impl CqRecord {
    /// What `arm` must hold before the [`CqDoorbell`] rings. `sequence` starts at 1 and counts
    /// the CQ's events.
    #[inline]
    pub const fn arm_word(arm: Arm, sequence: u32, consumer_index: u32) -> U32 {
        arm.word(sequence, consumer_index)
    }
}

impl CqDoorbell {
    /// The doorbell that goes with [`CqRecord::arm_word`].
    #[inline]
    pub const fn new(arm: Arm, sequence: u32, cqn: u32, consumer_index: u32) -> Self {
        let consumer_index = U32::new(consumer_index & MASK_24);
        Self { command: arm.word(sequence, cqn), consumer_index }
    }
}

bit_fields! {
    CqDoorbell {
        /// The low bits of the sequence number.
        sequence, set_sequence: u8 = command[28..30];
        /// An [`Arm`].
        arm, set_arm: u8 = command[24..27];
        /// The CQ number.
        cqn, set_cqn: u32 = command[0..24];
    }
}
