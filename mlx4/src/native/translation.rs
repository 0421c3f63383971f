//! Listing pinned memory in the MTT table, in the largest pages that are right for it.

use core::ops::Range;

use uverbs::{Errno, Fault};

use super::Platform;
use super::area::Area;
use super::card::Driver;
use super::dma::{self, Pin};
use super::icm::IcmPlan;
use super::table::Run;
use crate::hw::U64;
use crate::hw::icm::{BufferPages, PAGE_SHIFT};
use crate::hw::mpt::Mtt;

/// The largest page that Linux gives the card.
const MAX_PAGE_SHIFT: u32 = 31;

/// How pinned bytes, which the card will know from `iova` on, divide into MTT pages.
///
/// The card takes a byte's offset within its page from the iova. So a page size is right only if
/// the bus address shares that many low bits with the iova, whatever the CPU's address is.
#[derive(Clone, Copy, Debug)]
pub(super) struct Paging {
    pub(super) pin: Pin,
    address: usize,
    pub(super) iova: u64,
    pub(super) len: usize,
    pub(super) shift: u32,
}

impl Paging {
    /// `bytes` is not empty, and starts at the same offset within a base page as `iova`.
    pub(super) fn new(platform: &impl Platform, pin: Pin, bytes: Range<usize>, iova: u64) -> Self {
        let (address, len) = (bytes.start, bytes.len());
        // Once a single page holds everything, a larger one gains nothing.
        let enough = (iova ^ iova.wrapping_add(len as u64).wrapping_sub(1))
            .checked_ilog2()
            .map_or(0, |bit| bit + 1);
        let largest = pin.block_shift(platform, bytes, iova).min(enough).min(MAX_PAGE_SHIFT);
        Self { pin, address, iova, len, shift: largest.max(platform.page_size().trailing_zeros()) }
    }

    pub(super) fn entries(&self) -> usize {
        self.skipped().saturating_add(self.len).div_ceil(1 << self.shift)
    }

    /// Writes the entries straight into ICM, as Linux does on a physical function.
    pub(super) fn write(
        &self,
        platform: &impl Platform,
        icm: &mut Area,
        plan: &IcmPlan,
        first: u32,
    ) {
        let table = (plan.mtts.offset + mtt_offset(first)) as usize;
        for (entry, word) in self.words(platform).enumerate() {
            icm.write(table + entry * size_of::<Mtt>(), word);
        }
    }

    /// The entries as words, so that each takes one aligned store and not eight of a byte.
    pub(super) fn words(&self, platform: &impl Platform) -> impl Iterator<Item = u64> {
        let mut locate = self.pin.locator(platform);
        (0..self.entries()).map(move |entry| {
            let byte = self.address + (entry << self.shift).saturating_sub(self.skipped());
            let page = locate(byte).bus_address >> self.shift << self.shift;
            zerocopy::transmute!(Mtt::new(page))
        })
    }

    pub(super) fn buffer_pages(&self, first: u32) -> BufferPages {
        BufferPages::new(mtt_offset(first), self.shift.saturating_sub(PAGE_SHIFT) as u8)
    }

    /// How much of the first page lies before the first byte.
    fn skipped(&self) -> usize {
        self.iova as usize & ((1 << self.shift) - 1)
    }
}

pub(super) fn mtt_offset(entry: u32) -> u64 {
    u64::from(entry) * size_of::<Mtt>() as u64
}

/// Pinned memory and its MTT entries.
#[derive(Clone, Copy, Debug)]
pub(super) struct Translation {
    pub(super) paging: Paging,
    run: Run,
}

impl Translation {
    pub(super) fn mtt_offset(&self) -> U64 {
        mtt_offset(self.run.start).into()
    }

    pub(super) fn buffer_pages(&self) -> BufferPages {
        self.paging.buffer_pages(self.run.start)
    }
}

impl<P: Platform> Driver<'_, P> {
    /// Pins and lists `len` bytes at `start`, an address that came in a command.
    pub(super) fn translate(
        &mut self,
        start: u64,
        len: u64,
        iova: u64,
        must_write: bool,
    ) -> Result<Translation, Fault> {
        self.check_page_offsets(start, iova)?;
        len.checked_sub(1).and_then(|last| iova.checked_add(last)).ok_or(Errno::EINVAL)?;
        let bytes = dma::user_range(start, len)?;
        // SAFETY: whoever sends a command answers for the memory that it names.
        let pin = unsafe { Pin::new(self.platform, bytes.clone(), must_write) }?;
        let paging = Paging::new(self.platform, pin, bytes, iova);
        let run = self.table.allocate_mtts(paging.entries()).inspect_err(|_| {
            // SAFETY: the card never learned of the pin.
            unsafe { pin.release(self.platform) };
        })?;
        paging.write(self.platform, &mut self.hardware.icm, &self.setup.plan, run.start);
        Ok(Translation { paging, run })
    }

    pub(super) fn check_page_offsets(&self, start: u64, iova: u64) -> Result<(), Errno> {
        let agree = (start ^ iova).is_multiple_of(self.platform.page_size() as u64);
        if agree { Ok(()) } else { Err(Errno::EINVAL) }
    }

    /// # Safety
    ///
    /// No context that the card owns refers to the translation, and no copy of it is released.
    pub(super) unsafe fn release(&mut self, translation: Translation) {
        self.table.free_mtts(translation.run);
        // SAFETY: the caller's contract.
        unsafe { translation.paging.pin.release(self.platform) };
    }
}
