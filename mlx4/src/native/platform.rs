//! What the driver needs from the machine that it runs on.

use core::alloc::Layout;
use core::ptr::NonNull;
use core::time::Duration;

use uverbs::Fault;
use uverbs::sys::Registers;

use super::Verdict;
use crate::hw::command::{Command, Reply};

/// One PCI function, memory that it can reach, and a clock. This is all that a new OS must write.
///
/// # Safety
///
/// The driver aims the card's DMA by what these methods say, so each must keep the promise in its
/// description. They may fail, but must not call back into the driver, which holds its lock.
pub unsafe trait Platform: Sync {
    /// How registers are reached: [`Mmio`](uverbs::sys::Mmio) on any real machine.
    type Registers: Registers;

    /// The unit of allocation and of DMA mapping: a power of two, at least 4 KiB, that never
    /// changes.
    fn page_size(&self) -> usize;

    /// Reads the aligned word at `offset` of the card's PCI configuration space. A card that does
    /// not answer reads as all ones.
    fn read_config(&self, offset: u8) -> u32;

    /// Writes the aligned word at `offset` of the card's PCI configuration space. The driver uses
    /// this to enable memory decoding and bus mastering, and to restore the header after a reset.
    ///
    /// # Safety
    ///
    /// Whatever the card does in response is the caller's to allow.
    unsafe fn write_config(&self, offset: u8, value: u32);

    /// A window onto part of a BAR, valid for as long as the platform lives. The same window may be
    /// asked for many times.
    ///
    /// # Errors
    ///
    /// `EINVAL` if it does not lie inside the BAR.
    fn registers(&self, window: BarRange) -> Result<Self::Registers, Fault>;

    /// Allocates zeroed, resident memory that is coherent with DMA and that nothing else refers to.
    /// The size and the alignment are multiples of the page size. If `contiguous`, it must also be
    /// one run of bus addresses, with the same alignment there.
    ///
    /// The memory stays where it is until it is freed or the platform is dropped, even if the
    /// platform is moved or forgotten.
    ///
    /// # Errors
    ///
    /// `ENOMEM`. The driver may then ask for less alignment or contiguity.
    fn allocate(&self, layout: Layout, contiguous: bool) -> Result<NonNull<u8>, Fault>;

    /// Frees memory.
    ///
    /// # Safety
    ///
    /// It came from [`allocate`](Self::allocate) with this size, is not mapped for DMA, and is not
    /// used again.
    unsafe fn free(&self, memory: NonNull<[u8]>);

    /// Pins whole pages and lets the card reach them. They may be any memory of the program, and
    /// may overlap other mappings, with the same bus addresses or with their own.
    ///
    /// Returns a receipt: any number that helps the two methods below, which get it back.
    ///
    /// # Errors
    ///
    /// `EFAULT` if a page is absent, or read-only when the range is `writable`; `ENOMEM` if a limit
    /// is reached. Nothing has changed then.
    ///
    /// # Safety
    ///
    /// The pages outlive the mapping, or the card does not touch them once they are gone.
    unsafe fn map_dma(&self, range: DmaRange) -> Result<u64, Fault>;

    /// Undoes [`map_dma`](Self::map_dma).
    ///
    /// # Safety
    ///
    /// `range` and `receipt` are those of one call to it, which has not been undone, and the card
    /// no longer uses that mapping.
    unsafe fn unmap_dma(&self, range: DmaRange, receipt: u64);

    /// Where the card finds the page at `address` through a live mapping that holds it. The answer
    /// does not change. The more low bits it shares with `address`, the larger MTT pages can be.
    fn bus_run(&self, range: DmaRange, receipt: u64, address: usize) -> BusRun;

    /// A clock that never goes back.
    fn now(&self) -> Duration;

    /// Resets the function and restores its configuration, if the platform has a way of its own.
    /// Otherwise it returns `false`, and the driver uses the card's reset register.
    ///
    /// # Safety
    ///
    /// The caller is the card's driver.
    unsafe fn reset(&self) -> bool {
        false
    }

    /// A number that differs between a process and each descendant forked from it, where there is
    /// such a thing as a fork. It is read before every command, so it must be cheap.
    fn process(&self) -> u64 {
        0
    }

    /// Lets others run, between two looks at something that is awaited.
    fn relax(&self) {
        core::hint::spin_loop();
    }

    /// Returns when `duration` has passed. Override it if there is a better way to wait than to spin.
    fn delay(&self, duration: Duration) {
        let end = self.now().saturating_add(duration);
        while self.now() < end {
            self.relax();
        }
    }

    /// Decides the fate of a firmware command. For [`Hooked`](super::Hooked); a port leaves it out.
    fn before_command(&self, command: &Command<'_>) -> Verdict {
        let _ = command;
        Verdict::Run
    }

    /// Sees how a firmware command ended. For [`Hooked`](super::Hooked); a port leaves it out.
    fn after_command(&self, command: &Command<'_>, outcome: &mut Result<Reply<'_>, Fault>) {
        let _ = (command, outcome);
    }
}

/// Part of a BAR.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BarRange {
    /// The BAR: 0 for the card's registers, 2 for doorbells and BlueFlame.
    pub bar: u8,
    /// The offset of the first byte. Register offsets count from here.
    pub offset: usize,
    /// The length in bytes.
    pub len: usize,
    /// Whether write-combining would be faster. Uncached is always right.
    pub write_combining: bool,
}

/// Whole pages of the program's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DmaRange {
    /// The address of the first page.
    pub start: usize,
    /// The length in bytes; not zero, and the end does not wrap.
    pub len: usize,
    /// Whether the card may write them.
    pub writable: bool,
}

/// Pages that follow each other both for the CPU and on the bus.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BusRun {
    /// The bus address of the first.
    pub bus_address: u64,
    /// How many bytes are known to be contiguous: one page or more. The driver joins adjacent runs
    /// and clips the last, so a longer run only saves calls.
    pub len: usize,
}
