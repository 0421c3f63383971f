//! Stamping: telling the card's prefetcher which chunks of a send queue are not written yet.

use core::ptr::NonNull;

use super::Ledger;
use crate::hw::wqe::{CHUNK, ControlSegment, SIZE_UNIT, STAMP};

impl Ledger {
    /// Stamps the chunks that the oldest send WQE took.
    ///
    /// # Safety
    ///
    /// A request is outstanding, and the card has finished with the oldest.
    #[inline(always)]
    pub(in crate::queue) unsafe fn stamp_oldest(&mut self) {
        if self.has_long_wqes {
            let wqe = self.ring.slot(self.tail);
            // SAFETY: the caller's contract.
            unsafe { stamp(wqe, size_of_wqe(wqe).saturating_sub(1) / CHUNK) };
        }
    }
}

/// The size that a send WQE was posted with. The card only reads the ring, so it can be trusted.
///
/// # Safety
///
/// A WQE was posted at `wqe`.
#[inline(always)]
pub(in crate::queue) unsafe fn size_of_wqe(wqe: NonNull<u8>) -> usize {
    // SAFETY: the caller's contract.
    usize::from(unsafe { wqe.cast::<ControlSegment>().as_ref() }.size()) * SIZE_UNIT
}

/// Marks chunks after a send WQE's first as unwritten, so that the card will not trust a prefetch.
///
/// It is done when a WQE retires, not when an earlier slot is posted: the slots that the card may
/// prefetch are never outstanding, so they are stamped all the same, and posting pays nothing.
///
/// # Safety
///
/// The slot at `wqe` has that many more chunks, and the card does not own it.
#[inline(always)]
pub(in crate::queue) unsafe fn stamp(wqe: NonNull<u8>, later_chunks: usize) {
    for chunk in 1..later_chunks + 1 {
        // SAFETY: the caller's contract.
        unsafe { wqe.add(chunk * CHUNK).cast::<u32>().write_volatile(STAMP) };
        // Keeps the loop from being unrolled, which costs the usual single chunk more than it saves.
        core::hint::black_box(());
    }
}
