//! The part of `linux/vfio.h` that we use.

use core::ffi::c_void;
use core::ptr;

use rustix::ioctl::{Opcode, opcode};
pub(super) use uverbs::linux::ioctl as call;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

const fn request(number: u8) -> Opcode {
    opcode::none(b';', 100 + number)
}

pub(super) const SET_IOMMU: Opcode = request(2);
pub(super) const GROUP_GET_STATUS: Opcode = request(3);
pub(super) const GROUP_SET_CONTAINER: Opcode = request(4);
pub(super) const GROUP_GET_DEVICE_FD: Opcode = request(6);
pub(super) const DEVICE_GET_REGION_INFO: Opcode = request(8);
pub(super) const DEVICE_RESET: Opcode = request(11);
pub(super) const IOMMU_GET_INFO: Opcode = request(12);
pub(super) const IOMMU_MAP_DMA: Opcode = request(13);
pub(super) const IOMMU_UNMAP_DMA: Opcode = request(14);

pub(super) const TYPE1V2_IOMMU: usize = 3;
pub(super) const GROUP_VIABLE: u32 = 1;
pub(super) const CONFIG_REGION: u32 = 7;
pub(super) const DMA_READ: u32 = 1;
pub(super) const DMA_WRITE: u32 = 2;
pub(super) const CAPABILITY_IOVA_RANGE: u16 = 1;

#[repr(C)]
pub(super) struct GroupStatus {
    pub(super) size: u32,
    pub(super) flags: u32,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct RegionInfo {
    pub(super) size: u32,
    pub(super) flags: u32,
    pub(super) index: u32,
    pub(super) capabilities: u32,
    pub(super) len: u64,
    pub(super) file_offset: u64,
}

/// `vfio_iommu_type1_info`, and room for the capabilities that follow it.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct IommuInfo {
    pub(super) size: u32,
    flags: u32,
    page_sizes: u64,
    /// The first capability's offset from the start of this struct, or 0.
    pub(super) capabilities: u32,
    room: [u8; 1004],
}

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct Capability {
    pub(super) id: u16,
    version: u16,
    pub(super) next: u32,
}

/// The capability that lists usable addresses, as [`IovaRange`]s after it.
#[derive(FromBytes)]
#[repr(C)]
pub(super) struct IovaRanges {
    header: Capability,
    pub(super) count: u32,
    reserved: u32,
}

#[derive(FromBytes)]
#[repr(C)]
pub(super) struct IovaRange {
    pub(super) first: u64,
    pub(super) last: u64,
}

#[repr(C)]
pub(super) struct DmaMap {
    pub(super) size: u32,
    pub(super) flags: u32,
    pub(super) address: u64,
    pub(super) iova: u64,
    pub(super) len: u64,
}

#[repr(C)]
pub(super) struct DmaUnmap {
    pub(super) size: u32,
    pub(super) flags: u32,
    pub(super) iova: u64,
    pub(super) len: u64,
}

/// What the `size` field of a `T` holds.
pub(super) const fn size<T>() -> u32 {
    size_of::<T>() as u32
}

impl IommuInfo {
    pub(super) fn new() -> Self {
        Self { size: size::<Self>(), ..Self::new_zeroed() }
    }
}

/// An argument that is a number.
pub(super) const fn integer(value: usize) -> *mut c_void {
    ptr::without_provenance_mut(value)
}
