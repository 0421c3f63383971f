//! PCI configuration space and the MSI-X table.

use mlx4::hw::pci::{
    self, BARS, BUS_MASTER, CAPABILITIES, CLASS, COMMAND, HEADER_SIZE, IDS, MEMORY_ENABLE,
};
use mlx4::hw::registers::{REGISTER_BAR, UAR_BAR, VENDOR_MELLANOX};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::Host;

/// The card's BARs and their sizes in bytes. Both are 32-bit memory BARs.
pub const BAR_SIZES: [(u8, usize); 2] = [(REGISTER_BAR, 1 << 20), (UAR_BAR, 8 << 20)];

const CONFIG_SIZE: usize = 256;
const SUBSYSTEM: u8 = 0x2c;
const INTERRUPT_LINE: u8 = 0x3c;
const EXPRESS: u8 = 0x60;
const DEVICE_CAPABILITIES: u8 = EXPRESS + 0x04;
const DEVICE_CONTROL: u8 = EXPRESS + pci::DEVICE_CONTROL;
const LINK_CAPABILITIES: u8 = EXPRESS + 0x0c;
const LINK_CONTROL: u8 = EXPRESS + pci::LINK_CONTROL;
const LINK_SPEEDS: u8 = EXPRESS + 0x2c;
const MSIX: u8 = 0x9c;

const INTX_DISABLE: u32 = 1 << 10;
const HAS_CAPABILITIES: u32 = 1 << 20;
const NETWORK_CONTROLLER: u32 = 0x0280 << 16;
const EXPRESS_V2_ENDPOINT: u32 = 2 << 16 | pci::EXPRESS_ID as u32;
const CAN_RESET_FUNCTION: u32 = 1 << 28;
const RESET_FUNCTION: u32 = 1 << 15;
const GEN3_X8: u32 = 0x83;
const GEN1_TO_GEN3: u32 = 0xe;
const MSIX_ID: u32 = 0x11;
const MSIX_MASK_ALL: u32 = 1 << 30;
const MSIX_ENABLE: u32 = 1 << 31;

const VECTORS: usize = 128;
pub(crate) const MSIX_TABLE: usize = 0x7_c000;
pub(crate) const MSIX_PENDING: usize = 0x7_d000;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Vector {
    address: U64,
    data: U32,
    masked: U32,
}

pub(crate) struct Pci {
    config: [U32; CONFIG_SIZE / 4],
    writable: [U32; CONFIG_SIZE / 4],
    vectors: [Vector; VECTORS],
    pending: u128,
}

impl Pci {
    pub(crate) fn new(device_id: u16) -> Self {
        let mut pci = Self {
            config: FromZeros::new_zeroed(),
            writable: FromZeros::new_zeroed(),
            vectors: [Vector { masked: 1.into(), ..Vector::new_zeroed() }; VECTORS],
            pending: 0,
        };
        let ids = u32::from(device_id) << 16 | u32::from(VENDOR_MELLANOX);
        let bars = BAR_SIZES.map(|(bar, size)| (BARS + 4 * bar, 0, !(size as u32 - 1)));
        let registers = [
            (IDS, ids, 0),
            (COMMAND, HAS_CAPABILITIES, MEMORY_ENABLE | BUS_MASTER | INTX_DISABLE),
            (CLASS, NETWORK_CONTROLLER, 0),
            (SUBSYSTEM, ids, 0),
            (CAPABILITIES, EXPRESS as u32, 0),
            (INTERRUPT_LINE, 0, 0xff),
            (EXPRESS, EXPRESS_V2_ENDPOINT | (MSIX as u32) << 8, 0),
            (DEVICE_CAPABILITIES, CAN_RESET_FUNCTION, 0),
            (DEVICE_CONTROL, 0, 0xffff),
            (LINK_CAPABILITIES, GEN3_X8, 0),
            (LINK_CONTROL, GEN3_X8 << 16, 0xffff),
            (LINK_SPEEDS, GEN1_TO_GEN3, 0),
            (MSIX, MSIX_ID | (VECTORS as u32 - 1) << 16, MSIX_MASK_ALL | MSIX_ENABLE),
            (MSIX + 4, MSIX_TABLE as u32, 0),
            (MSIX + 8, MSIX_PENDING as u32, 0),
        ];
        for (offset, value, writable) in registers.into_iter().chain(bars) {
            pci.config[usize::from(offset / 4)] = value.into();
            pci.writable[usize::from(offset / 4)] = writable.into();
        }
        pci
    }

    #[inline]
    fn is_set(&self, offset: u8, bit: u32) -> bool {
        self.config[usize::from(offset / 4)].get() & bit != 0
    }

    #[inline]
    pub(crate) fn decodes_memory(&self) -> bool {
        self.is_set(COMMAND, MEMORY_ENABLE)
    }

    pub(crate) fn is_bus_master(&self) -> bool {
        self.is_set(COMMAND, BUS_MASTER)
    }

    pub(crate) fn wants_function_reset(&self) -> bool {
        self.is_set(DEVICE_CONTROL, RESET_FUNCTION)
    }

    /// Extended configuration space reads as zero: it has no capabilities.
    pub(crate) fn read(&self, offset: usize, bytes: &mut [u8]) {
        bytes.fill(0);
        let config = self.config.as_bytes().iter().skip(offset);
        bytes.iter_mut().zip(config).for_each(|(to, from)| *to = *from);
    }

    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) {
        let config = self.config.as_mut_bytes().iter_mut().zip(self.writable.as_bytes());
        for ((byte, writable), new) in config.skip(offset).zip(bytes) {
            *byte = *byte & !writable | new & writable;
        }
    }

    pub(crate) fn clear_header(&mut self) {
        self.write(0, &[0; HEADER_SIZE as usize]);
    }

    pub(crate) fn vector_table(&mut self) -> &mut [u8] {
        self.vectors.as_mut_bytes()
    }

    pub(crate) fn pending_bits(&self) -> [u8; VECTORS / 8] {
        self.pending.to_le_bytes()
    }

    pub(crate) fn raise(&mut self, vector: u8, host: &mut impl Host) {
        if self.is_set(MSIX, MSIX_ENABLE) && usize::from(vector) < VECTORS {
            self.pending |= 1 << vector;
            self.deliver(host);
        }
    }

    /// Sends the pending messages that are not masked.
    pub(crate) fn deliver(&mut self, host: &mut impl Host) {
        if self.is_set(MSIX, MSIX_MASK_ALL) || !self.is_set(MSIX, MSIX_ENABLE) {
            return;
        }
        for (number, vector) in self.vectors.iter().enumerate() {
            if self.pending & 1 << number != 0 && vector.masked.get() & 1 == 0 {
                self.pending &= !(1 << number);
                host.interrupt(vector.address.get(), vector.data.get());
            }
        }
    }
}
