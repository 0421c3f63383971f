//! The card in a Linux process, with no kernel driver but `vfio-pci`.
//!
//! The IOMMU confines the card to registered memory and the driver's own pages. Needs Linux 5.4,
//! or 5.12 in a process that forks. A child cannot use the card, and may drop what it inherited.
//!
//! ```no_run
//! use mlx4::native::vfio::Vfio;
//! use mlx4::native::{Card, Profile, CardSlot};
//!
//! const PROFILE: Profile = Profile::SMALLEST;
//! let mut slots = [const { CardSlot::new() }; PROFILE.slots()];
//! let card = Card::open(Vfio::open("03:00.0".parse()?)?, &PROFILE, &mut slots)?;
//! # Ok::<(), uverbs::Error>(())
//! ```

mod abi;
mod address;
mod device;
mod iommu;

use core::alloc::Layout;
use core::ptr::{self, NonNull};
use core::time::Duration;

use rustix::fd::OwnedFd;
use rustix::io::{self, Errno as Refusal};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::time::{ClockId, Timespec, clock_gettime};
use uverbs::linux::{self, pages};
use uverbs::sys::{Mmio, PageKind, PageRequest, Pages, Placement};
use uverbs::{Errno, Error, Fault};

use self::abi::RegionInfo;
pub use self::address::PciAddress;
use self::iommu::{Iommu, MAX_ALIGNMENT};
use super::bars::{BARS, Bars};
use super::{BarRange, BusRun, DmaRange, Platform};
use crate::hw::pci::CLASS;

/// A card that this process owns through VFIO.
pub struct Vfio {
    bars: [Bar; 2],
    device: OwnedFd,
    /// Where configuration space lies in `device`.
    config: u64,
    /// Closed last, when the kernel has stopped the card.
    iommu: Iommu,
}

impl Vfio {
    /// Takes the card at `address`, which must be bound to `vfio-pci`.
    ///
    /// # Errors
    ///
    /// [`Error::System`], which says what to do, if there is no such card, it is bound elsewhere or
    /// in use, it is behind no IOMMU, or this user may not open it.
    pub fn open(address: PciAddress) -> Result<Self, Error> {
        linux::process()?;
        let (device, iommu) = device::open(address)?;
        let [registers, doorbells] = BARS;
        let bars = [Bar::map(&device, registers)?, Bar::map(&device, doorbells)?];
        let config = region(&device, abi::CONFIG_REGION)?.file_offset;
        Ok(Self { bars, device, config, iommu })
    }

    fn config_position(&self, offset: u8) -> u64 {
        self.config.saturating_add(offset.into())
    }
}

// SAFETY: the kernel pins what it maps and keeps it so until it is unmapped. Each mapping is one run
// of bus addresses that shares the memory's alignment, up to the most that `allocate` accepts.
unsafe impl Platform for Vfio {
    type Registers = Mmio;

    fn page_size(&self) -> usize {
        rustix::param::page_size()
    }

    fn read_config(&self, offset: u8) -> u32 {
        let read = |offset| {
            let mut word = [0; 4];
            let read = io::pread(&self.device, &mut word, self.config_position(offset));
            if read == Ok(word.len()) { u32::from_le_bytes(word) } else { u32::MAX }
        };
        // VFIO answers for some words itself, even while the card is silent, but not for this one.
        if read(CLASS) == u32::MAX { u32::MAX } else { read(offset) }
    }

    unsafe fn write_config(&self, offset: u8, value: u32) {
        // As on the bus itself, a write to a card that has gone is dropped.
        let _ = io::pwrite(&self.device, &value.to_le_bytes(), self.config_position(offset));
    }

    fn registers(&self, window: BarRange) -> Result<Mmio, Fault> {
        Bars(self.bars.each_ref().map(|bar| (bar.start, bar.len))).window(window)
    }

    fn allocate(&self, layout: Layout, _contiguous: bool) -> Result<NonNull<u8>, Fault> {
        if layout.align() as u64 > MAX_ALIGNMENT {
            return Err(Errno::ENOMEM.into());
        }
        // Base pages will do: the IOMMU is what makes them contiguous.
        let placement = Placement::Congruent { iova: 0, modulus: layout.align() as u64 };
        let pages = pages::allocate(&PageRequest { placement, ..PageRequest::new(layout.size()) });
        Ok(pages.or(Err(Errno::ENOMEM))?.bytes.cast())
    }

    unsafe fn free(&self, memory: NonNull<[u8]>) {
        // SAFETY: whole base pages are their own mapping; the rest is the caller's contract.
        unsafe {
            pages::free(Pages {
                bytes: memory,
                mapping: memory,
                kind: PageKind::Base,
                shared: None,
            })
        }
    }

    unsafe fn map_dma(&self, range: DmaRange) -> Result<u64, Fault> {
        // SAFETY: the caller's contract.
        unsafe { self.iommu.map(range) }
    }

    unsafe fn unmap_dma(&self, range: DmaRange, iova: u64) {
        self.iommu.unmap(iova, range.len);
    }

    fn bus_run(&self, range: DmaRange, iova: u64, address: usize) -> BusRun {
        let offset = address.wrapping_sub(range.start);
        BusRun {
            bus_address: iova.wrapping_add(offset as u64),
            len: range.len.saturating_sub(offset),
        }
    }

    fn now(&self) -> Duration {
        clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
    }

    /// The kernel also restores the PCIe payload size, which VFIO does not let us write.
    unsafe fn reset(&self) -> bool {
        // SAFETY: the request takes no argument, and the caller is the driver.
        unsafe { abi::call(&self.device, abi::DEVICE_RESET, abi::integer(0)) }.is_ok()
    }

    fn process(&self) -> u64 {
        this_process()
    }

    fn relax(&self) {
        rustix::thread::sched_yield();
    }

    fn delay(&self, duration: Duration) {
        let end = self.now().saturating_add(duration);
        // A signal can cut a sleep short.
        while let Some(Ok(left)) = end.checked_sub(self.now()).map(Timespec::try_from) {
            let _ = rustix::thread::nanosleep(&left);
        }
    }
}

/// A whole BAR, mapped until this is dropped. A forked child does not get the mapping.
struct Bar {
    start: Mmio,
    len: usize,
    process: u64,
}

impl Bar {
    fn map(device: &OwnedFd, bar: u8) -> Result<Self, Error> {
        let RegionInfo { len, file_offset, .. } = region(device, bar.into())?;
        let (len, rights) = (len as usize, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks addresses that are not in use.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, device, file_offset)
        };
        let failed = system("map a BAR of the card");
        let start =
            start.and_then(|start| NonNull::new(start).ok_or(Refusal::FAULT)).map_err(&failed)?;
        let bar = Self { start: Mmio::new(start.cast()), len, process: this_process() };
        // SAFETY: the mapping is ours, and this changes nothing in this process.
        unsafe { mm::madvise(start.as_ptr(), len, Advice::LinuxDontFork) }.map_err(failed)?;
        Ok(bar)
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if self.process == this_process() {
            // SAFETY: the mapping is ours, and windows onto it end with the platform.
            let _ = unsafe { mm::munmap(self.start.base().as_ptr().cast(), self.len) };
        }
    }
}

/// Only the first call in a program can fail, and [`Vfio::open`] makes that one.
fn this_process() -> u64 {
    linux::process().unwrap_or_default()
}

fn region(device: &OwnedFd, index: u32) -> Result<RegionInfo, Error> {
    let mut info = RegionInfo { size: abi::size::<RegionInfo>(), index, ..RegionInfo::default() };
    // SAFETY: the request fills `info`, within the size that it states.
    unsafe { abi::call(device, abi::DEVICE_GET_REGION_INFO, &raw mut info) }
        .map_err(system("query a region of the card"))?;
    Ok(info)
}

fn fault(refusal: Refusal) -> Fault {
    Errno(refusal.raw_os_error() as u16).into()
}

fn system(action: &'static str) -> impl Fn(Refusal) -> Error {
    move |refusal| Error::System { action, fault: fault(refusal) }
}
