//! The head of a ledger, where requests are posted.
//!
//! Slots are cleared for it a run at a time, so a post only checks that the run has not ended.

use core::ptr::NonNull;

use uverbs::Ticket;
use zerocopy::transmute;

use super::{Entry, Ledger, Marks};
use crate::hw::U32;
use crate::hw::wqe::ControlSegment;
use crate::queue::held::Held;
use crate::queue::hints::prefetch;

/// What flips between laps in the first word of a send WQE.
const OWNER: u64 = {
    let owner_opcode = U32::new(ControlSegment::OWNER);
    let [first, _]: [u64; 2] = transmute!(ControlSegment { owner_opcode, ..ControlSegment::ZERO });
    first
};

impl Ledger {
    #[inline(always)]
    pub(in crate::queue) fn head(&self) -> Head {
        Head(self.head)
    }

    #[inline(always)]
    pub(in crate::queue) fn prefetch_head(&self) {
        prefetch::<{ size_of::<Entry>() - 1 }>(self.head.as_ptr().cast());
    }

    /// Counts the requests that were [pushed](Head::push) before `head` as posted.
    ///
    /// # Safety
    ///
    /// It came from this ledger's [`head`](Self::head), and nothing was [cleared](Self::clear) since.
    #[inline(always)]
    pub(in crate::queue) unsafe fn commit(&mut self, head: Head) {
        self.head = head.0;
    }

    /// How many requests were pushed before `head` and are not committed.
    #[inline(always)]
    pub(in crate::queue) fn uncommitted(&self, head: Head) -> u32 {
        ((head.0.addr().get() - self.head.addr().get()) / size_of::<Entry>()) as u32
    }

    /// Lets the head run over `count` slots, or to the end of the lap if that is nearer. Returns
    /// the head, and its WQE.
    ///
    /// # Safety
    ///
    /// That many slots are vacant, and it is at least one.
    #[inline(always)]
    pub(in crate::queue) unsafe fn clear(&mut self, count: u32) -> (Head, NonNull<u8>) {
        if self.head == self.lap_end {
            (self.head, self.head_lap) = (self.first, self.index(self.head, self.head_lap));
            self.owner ^= OWNER;
        }
        let stop = self.head.as_ptr().wrapping_add(count as usize);
        // SAFETY: it lies between the head and the end of the lap.
        self.move_stop(unsafe { NonNull::new_unchecked(stop.min(self.lap_end.as_ptr())) });
        (self.head(), self.at(self.head).wqe())
    }

    /// What to add to the first word of the send WQE at the head, to hand it to the card.
    #[inline(always)]
    pub(in crate::queue) fn owner(&self) -> u64 {
        self.owner
    }

    /// The WQE of the request that was just committed.
    ///
    /// # Safety
    ///
    /// Nothing was [cleared](Self::clear) since.
    #[inline(always)]
    pub(in crate::queue) unsafe fn newest_wqe(&self) -> NonNull<u8> {
        // SAFETY: the caller's contract.
        unsafe { self.head.sub(1).as_ref() }.wqe()
    }

    /// Has the request that was just committed keep `ticket` until it retires.
    ///
    /// # Safety
    ///
    /// As for [`newest_wqe`](Self::newest_wqe). The ticket is of the context of the owner.
    #[inline]
    pub(in crate::queue) unsafe fn attach(&mut self, ticket: Ticket, invalidates: bool) {
        let marks = if invalidates { Marks::TICKET | Marks::INVALIDATES } else { Marks::TICKET };
        // SAFETY: the caller's contract.
        unsafe {
            let entry = self.head.sub(1).as_mut();
            entry.set_marks(entry.marks() | marks);
            self.ticket(entry).write(ticket);
        }
    }
}

/// The slot that the next request goes in. A poster keeps it in a register.
#[derive(Clone, Copy)]
pub(in crate::queue) struct Head(NonNull<Entry>);

impl Head {
    /// Its WQE, unless it is past the slots that were [cleared](Ledger::clear).
    ///
    /// # Safety
    ///
    /// Its ledger is borrowed exclusively.
    #[inline(always)]
    pub(in crate::queue) unsafe fn wqe(self) -> Option<NonNull<u8>> {
        // SAFETY: the caller's contract.
        unsafe { self.0.as_ref() }.vacant_wqe()
    }

    /// Records a request whose WQE has `size` bytes, and moves on. Its ledger
    /// was [made](Ledger::new) with at least `usual_chunks`.
    ///
    /// # Safety
    ///
    /// It has a [`wqe`](Self::wqe). A list or a long WQE leaves a mark, so it must be committed.
    #[inline(always)]
    pub(in crate::queue) unsafe fn push(
        &mut self,
        id: u64,
        held: Held<'_>,
        size: usize,
        usual_chunks: u8,
    ) {
        // SAFETY: the caller's contract, and another entry follows each slot's.
        unsafe {
            self.0.as_mut().fill(id, held, Marks::empty());
            self.0.as_mut().note_size(size, usual_chunks);
            self.0 = self.0.add(1);
        }
    }
}
