//! Intel VT-d translation, in legacy mode. The proxy device bypasses QEMU's IOMMU, so the model
//! walks the guest's tables itself. It caches nothing: an unmapped page faults at once.

use crate::ram::Ram;

/// The root-table address register of QEMU's `intel-iommu`.
pub(crate) const ROOT_TABLE_REGISTER: u64 = 0xfed9_0020;

/// The smallest unit of translation.
pub(crate) const PAGE_SIZE: u64 = 1 << PAGE_BITS;
const PAGE_BITS: u64 = 12;
const BITS_PER_LEVEL: u64 = 9;

const ADDRESS: u64 = 0x000f_ffff_ffff_f000;
const PRESENT: u64 = 1;
const LARGE_PAGE: u64 = 1 << 7;
const TRANSLATION_TYPE: u64 = 0b11 << 2;
const PASS_THROUGH: u64 = 0b10 << 2;
const ADDRESS_WIDTH: u64 = 0b111;

/// What the card does to memory, as the bit of a page-table entry that allows it.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read = 1,
    Write = 2,
}

/// The physical address behind an `address` of function 0 of `device` on bus 0, if the tables at
/// `root` allow the access.
pub(crate) fn translate(
    ram: &Ram,
    root: u64,
    device: u8,
    address: u64,
    access: Access,
) -> Option<u64> {
    let entry = |table: u64, index: u64| {
        let mut bytes = [0; 8];
        ram.read((table & ADDRESS) + 8 * index, &mut bytes)?;
        Some(u64::from_le_bytes(bytes))
    };
    let present = |entry: &u64| entry & PRESENT != 0;

    // Root and context entries are two words each.
    let contexts = entry(root, 0).filter(present)?;
    let context_index = 2 * (u64::from(device) << 3);
    let mut table = entry(contexts, context_index).filter(present)?;
    if table & TRANSLATION_TYPE == PASS_THROUGH {
        return Some(address);
    }
    let levels = (entry(contexts, context_index + 1)? & ADDRESS_WIDTH) + 2;
    let mut shift = PAGE_BITS + levels * BITS_PER_LEVEL;
    if address.checked_shr(shift as u32)? != 0 {
        return None;
    }
    loop {
        shift -= BITS_PER_LEVEL;
        let index = (address >> shift) % (1 << BITS_PER_LEVEL);
        table = entry(table, index).filter(|entry| entry & access as u64 != 0)?;
        if shift == PAGE_BITS || table & LARGE_PAGE != 0 {
            let offset = (1 << shift) - 1;
            return Some(table & ADDRESS & !offset | address & offset);
        }
    }
}
