//! The head of a ledger, where requests are posted.
//!
//! Slots are cleared for it a run at a time, so a post only checks that the run has not ended.

use core::ptr::{self, NonNull};

use uverbs::Buffer;

use super::{Entry, Ledger};
use crate::hw::U32;
use crate::hw::wqe::{CHUNK, ControlSegment};

/// What stays the same for one lap of the ring, so that posting need not work it out each time.
#[derive(Clone, Copy)]
pub(super) struct Lap {
    /// Where the WQE and the entry of index zero would lie, if this lap reached back that far.
    wqes: *mut u8,
    entries: *mut u8,
    /// The owner bit of its send WQEs.
    owner: U32,
}

impl Lap {
    pub(super) const NONE: Self =
        Self { wqes: ptr::null_mut(), entries: ptr::null_mut(), owner: U32::ZERO };
}

/// The slot that the next request goes in.
#[derive(Clone, Copy)]
pub(in crate::queue) struct Vacancy {
    index: u32,
    pub(in crate::queue) wqe: NonNull<u8>,
}

impl Ledger {
    /// Whether the head has reached the end of the slots that were [cleared](Self::clear) for it.
    #[inline(always)]
    pub(in crate::queue) fn is_stopped(&self) -> bool {
        self.head == self.stop
    }

    /// Lets the head run over `count` slots, or to the end of the lap if that is nearer.
    ///
    /// # Safety
    ///
    /// That many slots are vacant.
    #[inline(always)]
    pub(in crate::queue) unsafe fn clear(&mut self, count: u32) {
        let position = self.ring.position(self.head) as u32;
        if position == 0 {
            self.start_lap();
        }
        self.stop = self.head.wrapping_add(count.min(self.ring.slots() - position));
    }

    #[inline(always)]
    fn start_lap(&mut self) {
        let head = self.head as usize;
        let is_odd = self.head & self.ring.slots() != 0;
        self.lap = Lap {
            wqes: self.ring.slot(0).as_ptr().wrapping_sub(head * self.ring.stride()),
            entries: self.entries.as_ptr().wrapping_sub(head * size_of::<Entry<'_>>()),
            owner: U32::new(if is_odd { ControlSegment::OWNER } else { 0 }),
        };
    }

    /// The slot at the head.
    ///
    /// # Safety
    ///
    /// The head is not [stopped](Self::is_stopped).
    #[inline(always)]
    pub(in crate::queue) unsafe fn vacancy(&self) -> Vacancy {
        let index = self.head;
        let wqe = self.lap.wqes.wrapping_add(index as usize * self.ring.stride());
        // SAFETY: the head is in this lap, so that is a slot of the ring.
        Vacancy { index, wqe: unsafe { NonNull::new_unchecked(wqe) } }
    }

    /// The owner bit that hands the WQE at the head to the card.
    #[inline(always)]
    pub(in crate::queue) fn owner(&self) -> u32 {
        self.lap.owner.get()
    }

    /// Records the request whose WQE of `size` bytes is in `vacancy`, and moves the head past it.
    ///
    /// # Safety
    ///
    /// That is the slot at the head, and there are at most `pieces` buffers. See [`Ledger`].
    #[inline(always)]
    pub(in crate::queue) unsafe fn push<'c>(
        &mut self,
        Vacancy { index, .. }: Vacancy,
        id: u64,
        buffers: impl Iterator<Item = Buffer<'c>>,
        size: usize,
    ) {
        // SAFETY: the caller's contract, and the head is in this lap.
        unsafe {
            let buffer = self.keep(index, buffers);
            self.lap
                .entries
                .cast::<Entry<'c>>()
                .wrapping_add(index as usize)
                .write(Entry { buffer, id });
        }
        if size > CHUNK {
            self.has_long_wqes = true;
        }
        self.head = index.wrapping_add(1);
    }
}
