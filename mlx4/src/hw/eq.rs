//! Event queues.

use super::icm::BufferPages;
use super::{U16, U32, U64};

/// In the input modifier of `MapEq`: stop routing these events.
pub const UNMAP_EVENTS: u32 = 1 << 31;

codes! {
    /// What an [`Eqe`] reports.
    EventType: u8 {
        /// An armed CQ has a completion. It goes to that CQ's own EQ, unmapped.
        Completion = 0x00,
        /// A QP moved to its alternate path.
        PathMigrated = 0x01,
        /// A QP that is not yet ready to send received its first packet.
        Established = 0x02,
        /// A send queue has drained.
        SendQueueDrained = 0x03,
        /// A CQ overran, or could not be written.
        CqError = 0x04,
        /// A QP failed in a way that no CQE can report.
        QpFatal = 0x05,
        /// A QP could not move to its alternate path.
        PathMigrationFailed = 0x07,
        /// The card failed.
        DeviceFatal = 0x08,
        /// A port changed state: see [`PortChange`].
        PortChange = 0x09,
        /// A command finished.
        Command = 0x0a,
        /// A QP received an invalid request.
        QpInvalidRequest = 0x10,
        /// A QP refused a remote access.
        QpAccessError = 0x11,
        /// An SRQ failed.
        SrqError = 0x12,
        /// A QP in the error state will take no more WQEs from its SRQ.
        LastReceiveTaken = 0x13,
        /// An SRQ holds fewer WQEs than its limit.
        SrqLimitReached = 0x14,
    }

    /// The subtype of [`EventType::PortChange`].
    PortChange: u8 {
        /// The port went down.
        Down = 1,
        /// The port became active.
        Active = 4,
    }

    /// Whether an EQ interrupts.
    EqState: u8 {
        /// At the next event.
        Armed = 9,
        /// Not until its doorbell arms it.
        Fired = 10,
        /// At every event.
        AlwaysArmed = 11,
    }
}

layout! {
    /// An event queue.
    EqContext[0x40] {
        /// The status and the [`EqState`].
        0x00 => flags: U32,
        _reserved0[8],
        /// log2 of the entries.
        0x0c => log_size: u8,
        _reserved1[10],
        /// The MSI-X vector.
        0x17 => vector: u8,
        /// The ring.
        0x18 => pages: BufferPages,
        _reserved2[8],
        /// The events consumed, as the doorbell last said.
        0x28 => consumer_index: U32,
        /// The events written.
        0x2c => producer_index: U32,
        _reserved3[16],
    }

    /// An event. It lies in its ring entry as [`payload_offset`](super::cqe::payload_offset) says.
    Eqe[32] {
        _reserved0[1],
        /// An [`EventType`].
        0x01 => event_type: u8,
        _reserved1[1],
        /// For a port, a [`PortChange`].
        0x03 => subtype: u8,
        /// The number of the QP, CQ or SRQ, or a command's token.
        0x04 => object: U32,
        _reserved2[4],
        /// The port, a command's status, or why a CQ failed.
        0x0c => detail: U32,
        /// A command's immediate result.
        0x10 => output: U64,
        _reserved3[6],
        /// The top bit of the low byte is the owner, as in a CQE.
        0x1e => ownership: U16,
    }
}

bit_fields! {
    EqContext {
        /// An [`EqState`].
        state, set_state: u8 = flags[8..12];
    }

    Eqe {
        /// The number of the QP, CQ or SRQ.
        number, set_number: u32 = object[0..24];
        /// The port, from 1.
        port, set_port: u8 = detail[28..32];
        /// A command's status, or for a CQ [`Self::CQ_OVERRUN`].
        code, set_code: u8 = detail[0..8];
        /// Set on odd laps of the ring, and in a ring that has not been used.
        owner, set_owner: bool = ownership[7..8];
    }
}

impl Eqe {
    /// The `code` of a CQ that overran.
    pub const CQ_OVERRUN: u8 = 1;
}
