//! The part of PCI configuration space that a driver of the card touches. It is little-endian.

/// The offset of the vendor id, with the device id above it.
pub const IDS: u8 = 0x00;
/// The offset of the command register, with the status register above it.
pub const COMMAND: u8 = 0x04;
/// The offset of the revision, with the class code above it.
pub const CLASS: u8 = 0x08;
/// The offset of BAR 0, which the others follow.
pub const BARS: u8 = 0x10;
/// The offset of the pointer to the first capability.
pub const CAPABILITIES: u8 = 0x34;
/// The size of the header, which the card's reset register clears.
pub const HEADER_SIZE: u8 = 0x40;

/// In [`COMMAND`]: the card answers accesses to its BARs.
pub const MEMORY_ENABLE: u32 = 1 << 1;
/// In [`COMMAND`]: the card may do DMA.
pub const BUS_MASTER: u32 = 1 << 2;

/// The id of the PCI Express capability.
pub const EXPRESS_ID: u8 = 0x10;
/// The offset of the device control register in that capability.
pub const DEVICE_CONTROL: u8 = 0x08;
/// The offset of the link control register in that capability.
pub const LINK_CONTROL: u8 = 0x10;
