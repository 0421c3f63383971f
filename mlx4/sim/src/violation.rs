//! Driver mistakes that a real card would not report, or not clearly.

use mlx4::hw::command::Opcode;
use mlx4::hw::icm::CmptPart;

/// One of the card's tables in ICM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// QP contexts.
    Qp,
    /// The QPs' auxiliary contexts.
    Aux,
    /// The QPs' alternate paths.
    Alt,
    /// The QPs' incoming reads and atomics.
    Rdmarc,
    /// SRQ contexts.
    Srq,
    /// CQ contexts.
    Cq,
    /// EQ contexts.
    Eq,
    /// Regions and windows.
    Mpt,
    /// Pages.
    Mtt,
    /// Multicast groups, or steering rules.
    Steering,
    /// The queues' own buffers.
    Cmpt(CmptPart),
}

/// Something that the driver did and should not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message describes its variant and fields")]
pub enum Violation {
    #[error("BAR {bar} was accessed while the PCI command register disables memory")]
    MemoryDisabled { bar: u8 },
    #[error("DMA was needed while the PCI command register disables bus mastering")]
    NotBusMaster,
    #[error("no register takes a {length}-byte access at BAR {bar} + {offset:#x}")]
    BadRegisterAccess { bar: u8, offset: usize, length: usize },
    #[error("the card was reset without holding the semaphore")]
    ResetWithoutSemaphore,
    #[error("the host refused DMA to {length} bytes at {address:#x}")]
    DmaFault { address: u64, length: usize },
    #[error("the command register was written while a command was running")]
    CommandRegisterBusy,
    #[error("a command did not flip the toggle bit")]
    WrongToggle,
    #[error("{opcode:?} came while the card, or object {index:#x}, was in the wrong state")]
    WrongState { opcode: Opcode, index: u32 },
    #[error("{address:#x} is not aligned to {alignment} bytes")]
    Misaligned { address: u64, alignment: u64 },
    #[error("{opcode:?} needs {needed} pages, and {mapped} are mapped")]
    AreaTooSmall { opcode: Opcode, needed: u64, mapped: u64 },
    #[error("ICM address {address:#x} was mapped twice")]
    IcmMappedTwice { address: u64 },
    #[error("the {first:?} and {second:?} tables overlap in ICM")]
    TablesOverlap { first: Table, second: Table },
    #[error("entry {index:#x} of the {table:?} table has no ICM mapped behind it")]
    UnmappedIcm { table: Table, index: u64 },
    #[error("entry {index:#x} of the {table:?} table belongs to the firmware")]
    ReservedIndex { table: Table, index: u64 },
    #[error("PD {pd} belongs to the firmware")]
    ReservedPd { pd: u32 },
    #[error("MPT entry {index:#x} was given a key that names another entry")]
    KeyMismatch { index: u32 },
    #[error("MTT entry {index:#x} was used and is not present")]
    PageNotPresent { index: u64 },
    #[error("{table:?} {number:#x} was used and does not exist")]
    NoSuchQueue { table: Table, number: u32 },
    #[error("the doorbell of {table:?} {number:#x} was rung on UAR {uar}, which is not its own")]
    WrongUar { table: Table, number: u32, uar: u32 },
    #[error("WQE {index} of QP {qpn:#x} was posted and no doorbell followed")]
    MissingDoorbell { qpn: u32, index: u32 },
    #[error("slot {index} of QP {qpn:#x} is in the prefetch window and is not stamped")]
    UnstampedWqe { qpn: u32, index: u32 },
    #[error("inline data in WQE {index} of QP {qpn:#x} crosses a 64-byte boundary")]
    InlineCrossesChunk { qpn: u32, index: u32 },
    #[error("the BlueFlame copy of WQE {index} of QP {qpn:#x} is not what its ring holds")]
    BlueFlameMismatch { qpn: u32, index: u32 },
    #[error("the doorbell record of {table:?} {number:#x} counts more WQEs than its ring holds")]
    ReceiveOverrun { table: Table, number: u32 },
    #[error("CQ {cqn:#x} was armed before its doorbell record was written")]
    StaleArmRecord { cqn: u32 },
    #[error("CQ {cqn:#x} overran")]
    CqOverrun { cqn: u32 },
    #[error("EQ {eqn:#x} overran")]
    EqOverrun { eqn: u32 },
}
