//! Firmware commands and their statuses.
//!
//! Unless an opcode says otherwise, the input modifier is the index of its object or the number
//! of its port, and its layout travels in a mailbox.

pub use super::message::{Command, Reply};

/// The size and alignment of a mailbox.
pub const MAILBOX_SIZE: usize = 4096;
/// The opcode modifier of `Hw2SwMpt`, `Hw2SwEq`, `Hw2SwCq` and `Hw2SwSrq` that asks for no output.
pub const NO_OUTPUT: u8 = 1;

codes! {
    /// A firmware command.
    Opcode: u16 {
        /// Returns [`DeviceCaps`](super::caps::DeviceCaps).
        QueryDevCap = 0x03,
        /// Returns [`QueryFw`](super::firmware::QueryFw).
        QueryFw = 0x04,
        /// Returns [`QueryAdapter`](super::firmware::QueryAdapter).
        QueryAdapter = 0x06,
        /// Takes [`InitHca`](super::icm::InitHca) and opens the card.
        InitHca = 0x07,
        /// Closes the card.
        CloseHca = 0x08,
        /// Brings a port's link up.
        InitPort = 0x09,
        /// Takes a port's link down.
        ClosePort = 0x0a,
        /// Returns [`InitHca`](super::icm::InitHca).
        QueryHca = 0x0b,
        /// Configures a port: see [`port`](super::port).
        SetPort = 0x0c,
        /// Hands an [`Mpt`](super::mpt::Mpt) to the card.
        Sw2HwMpt = 0x0d,
        /// Returns an [`Mpt`](super::mpt::Mpt).
        QueryMpt = 0x0e,
        /// Takes an [`Mpt`](super::mpt::Mpt) back.
        Hw2SwMpt = 0x0f,
        /// Routes the events in the input, a mask by [`EventType`](super::eq::EventType), to an
        /// EQ. [`UNMAP_EVENTS`](super::eq::UNMAP_EVENTS) undoes that.
        MapEq = 0x12,
        /// Hands an [`EqContext`](super::eq::EqContext) to the card.
        Sw2HwEq = 0x13,
        /// Takes an EQ back.
        Hw2SwEq = 0x14,
        /// Returns an [`EqContext`](super::eq::EqContext).
        QueryEq = 0x15,
        /// Hands a [`CqContext`](super::cq::CqContext) to the card.
        Sw2HwCq = 0x16,
        /// Takes a CQ back.
        Hw2SwCq = 0x17,
        /// Returns a [`CqContext`](super::cq::CqContext).
        QueryCq = 0x18,
        /// Moves a QP. Like the other transitions, takes a [`QpMailbox`](super::qp::QpMailbox).
        Rst2InitQp = 0x19,
        /// Makes a QP ready to receive.
        Init2RtrQp = 0x1a,
        /// Makes a QP ready to send.
        Rtr2RtsQp = 0x1b,
        /// Changes a QP that is ready to send.
        Rts2RtsQp = 0x1c,
        /// Restarts a send queue after an error.
        SqErr2RtsQp = 0x1d,
        /// Moves a QP to the error state.
        ToErrorQp = 0x1e,
        /// Drains a send queue. See [`NOTIFY_DRAINED`](super::qp::NOTIFY_DRAINED).
        Rts2SqdQp = 0x1f,
        /// Restarts a drained send queue.
        Sqd2RtsQp = 0x20,
        /// Resets a QP. See [`RESET_DIRECTLY`](super::qp::RESET_DIRECTLY).
        ToResetQp = 0x21,
        /// Returns a [`QpMailbox`](super::qp::QpMailbox).
        QueryQp = 0x22,
        /// Names the first of the QPs that stand for QP0 and QP1 of each port, or 0 for none.
        ConfSpecialQp = 0x23,
        /// Passes an [`Smp`](super::mad::Smp) to a port's agent and returns the answer.
        MadIfc = 0x24,
        /// Returns a [`GroupHeader`](super::steering::GroupHeader) and its members.
        ReadMcg = 0x25,
        /// Takes a [`GroupHeader`](super::steering::GroupHeader) and its members.
        WriteMcg = 0x26,
        /// Takes a GID and returns, as an immediate, its first slot in the group table.
        MgidHash = 0x27,
        /// Changes a CQ as [`CqChange`](super::cq::CqChange), the opcode modifier, says.
        ModifyCq = 0x2c,
        /// Changes a QP in the init state.
        Init2InitQp = 0x2d,
        /// Drops the MPT and MTT entries that the card has cached.
        SyncTpt = 0x2f,
        /// Returns diagnostic counters.
        DiagRprt = 0x30,
        /// Does nothing.
        Nop = 0x31,
        /// Changes or reads settings that the flash provides.
        ModStatCfg = 0x34,
        /// Hands a [`SrqContext`](super::srq::SrqContext) to the card.
        Sw2HwSrq = 0x35,
        /// Takes an SRQ back.
        Hw2SwSrq = 0x36,
        /// Returns a [`SrqContext`](super::srq::SrqContext).
        QuerySrq = 0x37,
        /// Changes a drained QP.
        Sqd2SqdQp = 0x38,
        /// Sets an SRQ's limit to the input.
        ArmSrq = 0x40,
        /// Returns [`QueryPort`](super::port::QueryPort).
        QueryPort = 0x43,
        /// Takes a bitmap of the VLANs that a port accepts.
        SetVlanFilter = 0x47,
        /// Sets a port's multicast filter.
        SetMulticastFilter = 0x48,
        /// Returns a port's Ethernet counters.
        DumpEthStats = 0x49,
        /// Returns a [`TrafficCounter`](super::port::TrafficCounter).
        QueryIfStat = 0x54,
        /// Returns [`QueryFunc`](super::firmware::QueryFunc), on a card with system EQs.
        QueryFunc = 0x56,
        /// Takes a [`RuleHeader`](super::steering::RuleHeader) and its specs, whose size in words
        /// is the input modifier. Returns the rule's id as an immediate.
        AttachFlow = 0x65,
        /// Removes the rule whose id is the input.
        DetachFlow = 0x66,
        /// Reads or sets which management packets the firmware answers by itself. See
        /// [`QUERY_DEMUX`](super::mad::QUERY_DEMUX).
        MadDemux = 0x203,
        /// Starts the firmware in its area.
        RunFw = 0xff6,
        /// Unmaps as many ICM pages as the input modifier says, from the address in the input.
        UnmapIcm = 0xff9,
        /// Takes as many [`MapEntry`](super::icm::MapEntry)s as the input modifier says.
        MapIcm = 0xffa,
        /// Unmaps the auxiliary area.
        UnmapIcmAux = 0xffb,
        /// Like `MapIcm`, for the auxiliary area.
        MapIcmAux = 0xffc,
        /// Takes the size of ICM as the input. Returns the auxiliary area's pages as an immediate.
        SetIcmSize = 0xffd,
        /// Unmaps the firmware area, which stops the firmware.
        UnmapFa = 0xffe,
        /// Like `MapIcm`, for the firmware area.
        MapFa = 0xfff,
    }

    /// How a command ended.
    Status: u8 {
        /// It succeeded.
        Ok = 0x00,
        /// Something like a bus error happened.
        InternalError = 0x01,
        /// The opcode or its modifier is not supported.
        BadOpcode = 0x02,
        /// A parameter is not supported, or out of range.
        BadParameter = 0x03,
        /// The card is not in a state for this command.
        BadSystemState = 0x04,
        /// The object is reserved, or not allocated.
        BadResource = 0x05,
        /// The object is busy.
        ResourceBusy = 0x06,
        /// The request is beyond the card's limits.
        ExceedsLimit = 0x08,
        /// The object is in the wrong state, or has the wrong owner.
        BadResourceState = 0x09,
        /// The index is out of range.
        BadIndex = 0x0a,
        /// The firmware image is corrupt.
        BadFlash = 0x0b,
        /// ICM, or its auxiliary area, is not mapped.
        IcmError = 0x0c,
        /// The QP is not in the state that the transition starts from.
        BadQpState = 0x10,
        /// A segment's address or size is wrong.
        BadSegment = 0x20,
        /// The region has windows bound to it.
        RegionBound = 0x21,
        /// The card has no memory of its own attached.
        NoLocalMemory = 0x22,
        /// The management packet was discarded.
        BadPacket = 0x30,
        /// A CQ holds more entries than its new size, or a port lacks buffers for its lanes.
        BadSize = 0x40,
        /// The command needs a multi-function device.
        NeedsMultiFunction = 0x50,
    }
}
