//! Memory that the card can reach, and where it lies on the bus.

use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;

use uverbs::{Errno, Fault};

use super::{BusRun, DmaRange, Platform};

/// The pages around some bytes, mapped for DMA until they are released.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pin {
    range: DmaRange,
    receipt: u64,
}

impl Pin {
    pub(super) const NOTHING: Self =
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

    /// Gives the run that starts at any pinned byte. It asks the platform only when the byte lies
    /// outside the run that it was last told of.
    pub(super) fn locator(&self, platform: &impl Platform) -> impl FnMut(usize) -> BusRun {
        let (mut start, mut known) = (0, BusRun { bus_address: 0, len: 0 });
        move |address| {
            if address.checked_sub(start).is_none_or(|offset| offset >= known.len) {
                (start, known) = (address, self.run_at(platform, address));
            }
            known.skip(address - start)
        }
    }

    /// The longest contiguous runs that pinned bytes lie in.
    pub(super) fn runs(
        &self,
        platform: &impl Platform,
        mut rest: Range<usize>,
    ) -> impl Iterator<Item = BusRun> {
        let mut locate = self.locator(platform);
        core::iter::from_fn(move || {
            let mut joined: Option<BusRun> = None;
            while !rest.is_empty() {
                let next = locate(rest.start);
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
    /// they are in an address space where they start at `iova`. It is no less than a page.
    pub(super) fn block_shift(
        &self,
        platform: &impl Platform,
        bytes: Range<usize>,
        iova: u64,
    ) -> u32 {
        let page_shift = platform.page_size().trailing_zeros();
        let (mut misaligned, mut position) = (0_u64, iova);
        for run in self.runs(platform, bytes) {
            // Every run but the first must also start a block.
            let start = if position == iova { 0 } else { position };
            misaligned |= start | (run.bus_address ^ position);
            if misaligned.trailing_zeros() <= page_shift {
                return page_shift;
            }
            position = position.wrapping_add(run.len as u64);
        }
        misaligned.trailing_zeros()
    }

    fn run_at(&self, platform: &impl Platform, address: usize) -> BusRun {
        let page = page_start(platform, address);
        let run = platform.bus_run(self.range, self.receipt, page);
        BusRun { len: run.len.max(platform.page_size()), ..run }.skip(address - page)
    }
}

impl BusRun {
    /// What is left after `bytes`, which are not more than it has.
    pub(super) fn skip(self, bytes: usize) -> Self {
        Self { bus_address: self.bus_address.wrapping_add(bytes as u64), len: self.len - bytes }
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
