//! Memory that the card can reach, and where it lies on the bus.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;

use uverbs::{Errno, Fault};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{BusRun, DmaRange, Platform};

/// The pages around some bytes, mapped for DMA until they are released.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pin {
    range: DmaRange,
    receipt: u64,
}

impl Pin {
    const NOTHING: Self =
        Self { range: DmaRange { start: 0, len: 0, writable: false }, receipt: 0 };

    /// Pins for writing wherever the memory allows it, as Linux does. A read-only pin would keep
    /// the shared zero page behind memory that has not been written yet.
    ///
    /// # Safety
    ///
    /// As for [`Platform::map_dma`].
    pub(super) unsafe fn new(
        platform: &impl Platform,
        bytes: Range<usize>,
        must_write: bool,
    ) -> Result<Self, Fault> {
        let start = page_start(platform, bytes.start);
        let end = bytes.end.checked_next_multiple_of(platform.page_size());
        let len = end.filter(|_| !bytes.is_empty()).ok_or(Errno::EINVAL)? - start;
        let map = |writable| {
            let range = DmaRange { start, len, writable };
            // SAFETY: the caller's contract.
            unsafe { platform.map_dma(range) }.map(|receipt| Self { range, receipt })
        };
        match map(true) {
            Err(fault) if fault.errno == Errno::EFAULT && !must_write => map(false),
            outcome => outcome,
        }
    }

    pub(super) fn is_writable(&self) -> bool {
        self.range.writable
    }

    /// # Safety
    ///
    /// The card no longer uses the pin, and no copy of it is released.
    pub(super) unsafe fn release(self, platform: &impl Platform) {
        // SAFETY: the caller's contract.
        unsafe { platform.unmap_dma(self.range, self.receipt) };
    }

    /// Where the card finds a pinned byte.
    pub(super) fn bus_address(&self, platform: &impl Platform, address: usize) -> u64 {
        self.run_at(platform, address).bus_address
    }

    /// The longest contiguous runs that pinned bytes lie in.
    pub(super) fn runs(
        &self,
        platform: &impl Platform,
        mut rest: Range<usize>,
    ) -> impl Iterator<Item = BusRun> {
        core::iter::from_fn(move || {
            let mut joined: Option<BusRun> = None;
            while !rest.is_empty() {
                let next = self.run_at(platform, rest.start);
                let run = joined.get_or_insert(BusRun { len: 0, ..next });
                if next.bus_address != run.bus_address.wrapping_add(run.len as u64) {
                    break;
                }
                let len = next.len.min(rest.len());
                run.len += len;
                rest.start += len;
            }
            joined
        })
    }

    /// log2 of the largest blocks in which pinned bytes are contiguous, and aligned on the bus as
    /// they are in an address space where they start at `iova`.
    pub(super) fn block_shift(
        &self,
        platform: &impl Platform,
        bytes: Range<usize>,
        iova: u64,
    ) -> u32 {
        let (mut misaligned, mut position) = (0, iova);
        for run in self.runs(platform, bytes) {
            // Every run but the first must also start a block.
            let start = if position == iova { 0 } else { position };
            misaligned |= start | (run.bus_address ^ position);
            position = position.wrapping_add(run.len as u64);
        }
        misaligned.trailing_zeros()
    }

    fn run_at(&self, platform: &impl Platform, address: usize) -> BusRun {
        let page = page_start(platform, address);
        let (run, skipped) = (platform.bus_run(self.range, self.receipt, page), address - page);
        BusRun {
            bus_address: run.bus_address.wrapping_add(skipped as u64),
            len: run.len.max(platform.page_size()) - skipped,
        }
    }
}

/// Memory of the driver's own, which the card can reach.
pub(super) struct Area {
    memory: NonNull<[u8]>,
    pub(super) pin: Pin,
}

// SAFETY: the area is the only owner of its memory, which belongs to no thread.
unsafe impl Send for Area {}

impl Area {
    /// An area that has not been allocated yet.
    pub(super) const EMPTY: Self =
        Self { memory: NonNull::slice_from_raw_parts(NonNull::dangling(), 0), pin: Pin::NOTHING };

    pub(super) fn new(platform: &impl Platform, len: u64) -> Result<Self, Fault> {
        let len = usize::try_from(len).map_err(|_| Errno::ENOMEM)?;
        let memory = allocate(platform, len, platform.page_size(), false)?;
        // SAFETY: `free` releases the pin before the memory.
        match unsafe { Pin::new(platform, addresses(memory), true) } {
            Ok(pin) => Ok(Self { memory, pin }),
            Err(fault) => {
                // SAFETY: nothing has seen the memory.
                unsafe { platform.free(memory) };
                Err(fault)
            }
        }
    }

    /// # Safety
    ///
    /// The card no longer uses the area.
    pub(super) unsafe fn free(&mut self, platform: &impl Platform) {
        let Self { memory, pin } = core::mem::replace(self, Self::EMPTY);
        if !memory.is_empty() {
            // SAFETY: the caller's contract, and the area is empty from now on.
            unsafe {
                pin.release(platform);
                platform.free(memory);
            }
        }
    }

    pub(super) fn addresses(&self) -> Range<usize> {
        addresses(self.memory)
    }

    /// The addresses of the bytes at these offsets.
    pub(super) fn part(&self, offsets: Range<u64>) -> Range<usize> {
        let start = self.addresses().start;
        start + offsets.start as usize..start + offsets.end as usize
    }

    /// Reads a value that the card may be writing. Outside the area there are only zeros.
    pub(super) fn read<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: the place is inside the area, and any bytes make a `T`.
        self.place(offset).map_or_else(T::new_zeroed, |place| unsafe { place.read_volatile() })
    }

    /// Writes a value for the card to read. Outside the area it is lost.
    pub(super) fn write<T: IntoBytes + Immutable>(&mut self, offset: usize, value: T) {
        if let Some(place) = self.place(offset) {
            // SAFETY: the place is inside the area.
            unsafe { place.write_volatile(value) };
        }
    }

    /// # Safety
    ///
    /// The card does not touch the area while the slice lives.
    pub(super) unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours, and by the caller's contract not the card's.
        unsafe { self.memory.as_mut() }
    }

    fn place<T>(&self, offset: usize) -> Option<NonNull<T>> {
        self.memory.len().checked_sub(offset).filter(|&room| room >= size_of::<T>())?;
        // SAFETY: `offset` is inside the allocation.
        Some(unsafe { self.memory.cast::<u8>().add(offset) }.cast()).filter(|at| at.is_aligned())
    }
}

/// Allocates whole pages.
pub(super) fn allocate(
    platform: &impl Platform,
    len: usize,
    align: usize,
    contiguous: bool,
) -> Result<NonNull<[u8]>, Fault> {
    let len = len.max(1).checked_next_multiple_of(platform.page_size()).ok_or(Errno::ENOMEM)?;
    let layout = Layout::from_size_align(len, align).map_err(|_| Errno::ENOMEM)?;
    Ok(NonNull::slice_from_raw_parts(platform.allocate(layout, contiguous)?, len))
}

pub(super) fn addresses(memory: NonNull<[u8]>) -> Range<usize> {
    let start = memory.as_ptr().expose_provenance();
    start..start.saturating_add(memory.len())
}

/// The `len` bytes at an address that came in a command.
pub(super) fn user_range(start: u64, len: u64) -> Result<Range<usize>, Errno> {
    let narrow = |address| usize::try_from(address).ok();
    let range = || Some(narrow(start)?..narrow(start.checked_add(len)?)?);
    range().ok_or(Errno::EINVAL)
}

fn page_start(platform: &impl Platform, address: usize) -> usize {
    address & platform.page_size().wrapping_neg()
}
