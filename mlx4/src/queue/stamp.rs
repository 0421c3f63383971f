//! Stamping: telling the card's prefetcher which chunks of a send queue are not written yet.

use core::ptr::NonNull;

use super::ring::{self, Ring};
use crate::hw::U32;
use crate::hw::wqe::{CHUNK, ControlSegment, STAMP};

/// Marks chunks after a send WQE's first as unwritten, so that the card will not trust a prefetch.
///
/// It is done when a WQE retires, not when an earlier slot is posted: the slots that the card may
/// prefetch are never outstanding, so they are stamped all the same, and posting pays nothing.
///
/// # Safety
///
/// The slot at `wqe` has that many more chunks, and the card does not own it.
#[inline(always)]
pub(super) unsafe fn stamp(wqe: NonNull<u8>, later_chunks: usize) {
    for chunk in 1..later_chunks + 1 {
        // SAFETY: the caller's contract.
        unsafe { wqe.add(chunk * CHUNK).cast::<u32>().write_volatile(STAMP) };
        // Keeps the loop from being unrolled, which costs the usual single chunk more than it saves.
        core::hint::black_box(());
    }
}

/// Makes every slot of a send queue the CPU's, as the card expects before it leaves reset.
///
/// # Safety
///
/// The queue pair is in reset, or not yet created.
pub(super) unsafe fn disown_all(wqes: Ring) {
    let control =
        ControlSegment { owner_opcode: U32::new(ControlSegment::OWNER), ..ControlSegment::ZERO };
    for wqe in (0..wqes.slots()).map(|index| wqes.slot(index)) {
        // SAFETY: the caller's contract, and a slot has `stride` bytes.
        unsafe {
            ring::store(wqe, &control);
            stamp(wqe, wqes.stride() / CHUNK - 1);
        }
    }
}
