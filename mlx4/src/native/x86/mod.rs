//! The card on an x86-64 machine with no operating system.
//!
//! [`BareMetal`] is a whole [`Platform`] for a kernel that leaves DMA untranslated and can spare one
//! block of memory. A kernel with an allocator or a clock of its own implements `Platform` itself,
//! and keeps the parts that it lacks: [`Function`], [`AddressSpace`], [`PagePool`], [`Tsc`].

mod clock;
mod config;
mod function;
mod paging;
mod pool;

use core::alloc::Layout;
use core::ptr::NonNull;
use core::time::Duration;

use pci_types::ConfigRegionAccess;
use uverbs::sys::Mmio;
use uverbs::{Errno, Fault};
use x86_64::structures::paging::Translate;

pub use {pci_types, x86_64};

pub use self::clock::Tsc;
pub use self::config::{Ecam, PortIo};
pub use self::function::{Function, find_cards};
pub use self::paging::AddressSpace;
pub use self::pool::PagePool;
use super::{BarRange, BusRun, DmaRange, Platform};

/// The size of a base page.
pub const PAGE_SIZE: usize = 4096;

/// A card, and the parts of the machine that drive it.
pub struct BareMetal<C, T> {
    /// The card.
    pub function: Function<C>,
    /// The page tables.
    pub address_space: AddressSpace<T>,
    /// Memory for the firmware, for queues and for the regions that the library allocates.
    pub pool: PagePool,
    /// The clock.
    pub clock: Tsc,
}

// SAFETY: each part keeps the promise of the methods that it serves, given the contract of its
// constructor, and DMA on x86 is coherent.
unsafe impl<C: ConfigRegionAccess + Sync, T: Translate + Sync> Platform for BareMetal<C, T> {
    type Registers = Mmio;

    fn page_size(&self) -> usize {
        PAGE_SIZE
    }

    fn read_config(&self, offset: u8) -> u32 {
        self.function.read_config(offset)
    }

    unsafe fn write_config(&self, offset: u8, value: u32) {
        // SAFETY: the caller's contract.
        unsafe { self.function.write_config(offset, value) }
    }

    fn registers(&self, window: BarRange) -> Result<Mmio, Fault> {
        self.function.registers(window)
    }

    fn allocate(&self, layout: Layout, contiguous: bool) -> Result<NonNull<u8>, Fault> {
        let memory = self.pool.allocate(layout)?;
        if contiguous && !self.address_space.is_one_block(memory.addr().get(), layout) {
            // SAFETY: nobody has seen it.
            unsafe { self.free(NonNull::slice_from_raw_parts(memory, layout.size())) };
            return Err(Errno::ENOMEM.into());
        }
        Ok(memory)
    }

    unsafe fn free(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller's contract.
        unsafe { self.pool.free(memory) }
    }

    unsafe fn map_dma(&self, range: DmaRange) -> Result<u64, Fault> {
        self.address_space.check(range).map(|()| 0)
    }

    unsafe fn unmap_dma(&self, _: DmaRange, _: u64) {}

    fn bus_run(&self, _: DmaRange, _: u64, address: usize) -> BusRun {
        // `map_dma` found the page, and pages do not move.
        self.address_space.run(address).unwrap_or(BusRun { bus_address: u64::MAX, len: PAGE_SIZE })
    }

    fn now(&self) -> Duration {
        self.clock.now()
    }
}
