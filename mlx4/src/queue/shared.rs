//! The ring of a shared receive queue, and posting to it.
//!
//! Its receives complete in any order, so the slots form a list, which the card follows. Receives
//! are posted at the head of the free part, and each slot that completes joins its tail.

use core::marker::PhantomData;
use core::ptr::NonNull;

use uverbs::sys::Syscalls;
use uverbs::{Buffer, PostError, Rejected};

use super::completion::Part;
use super::ledger::{Entry, Ledger};
use super::payload::{Bounds, Pieces, place_scatter_list};
use super::{Queues, Srq, poll, receive, ring};
use crate::hw::cqe::Cqe;
use crate::hw::wqe::SrqNextSegment;

/// Kept for each slot, so that no CQE can release one twice.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub(super) enum SlotState {
    Free = 0,
    Posted,
    /// The card has finished with it, and no CQE will release it.
    Recalled,
}

pub(super) struct SharedRing {
    /// Its own head and tail are unused.
    ledger: Ledger,
    states: NonNull<SlotState>,
    record: NonNull<u32>,
    first_free: u32,
    /// Never posted, since the card reads a slot's link as it takes the slot.
    last_free: u32,
    room: u32,
    posted: u16,
}

impl SharedRing {
    /// Links every slot. `depth` is below their number.
    ///
    /// # Safety
    ///
    /// The card does not have the ring yet. `states` has a zeroed byte for each slot, and like
    /// `record` is the result's alone for as long as it lives.
    pub(super) unsafe fn new(
        ledger: Ledger,
        states: NonNull<SlotState>,
        record: NonNull<u32>,
        depth: u32,
    ) -> Self {
        let last_free = ledger.ring.slots() - 1;
        let ring =
            Self { ledger, states, record, first_free: 0, last_free, room: depth, posted: 0 };
        // SAFETY: the caller's contract.
        (0..=last_free).for_each(|slot| unsafe { ring.link(slot, slot + 1) });
        ring
    }

    /// # Safety
    ///
    /// `slot` is not posted.
    #[inline(always)]
    unsafe fn link(&self, slot: u32, next: u32) {
        let next_index = (self.ledger.ring.position(next) as u16).into();
        // SAFETY: the caller's contract, and a slot starts with its link.
        unsafe {
            ring::store(
                self.ledger.ring.slot(slot),
                &SrqNextSegment { next_index, ..SrqNextSegment::ZERO },
            )
        };
    }

    #[inline(always)]
    fn state(&mut self, slot: u32) -> &mut SlotState {
        // SAFETY: there is one for each slot.
        unsafe { self.states.add(self.ledger.ring.position(slot)).as_mut() }
    }

    /// # Safety
    ///
    /// The ledger has nothing more of this slot, which was posted.
    #[inline(always)]
    unsafe fn free(&mut self, slot: u32) {
        *self.state(slot) = SlotState::Free;
        // SAFETY: the last free slot is not posted.
        unsafe { self.link(self.last_free, slot) };
        self.last_free = slot;
        self.room += 1;
    }

    /// The next thing that a CQE releases.
    ///
    /// # Safety
    ///
    /// The card wrote `cqe` for this queue. See [`Ledger`].
    #[inline(always)]
    pub(super) unsafe fn retire<'c>(&mut self, cqe: &Cqe) -> (Part, Entry<'c>) {
        let slot = cqe.wqe_index.get().into();
        if slot >= self.ledger.ring.slots() || *self.state(slot) != SlotState::Posted {
            return poll::spurious();
        }
        // SAFETY: the slot is posted, and is the one that the card reports.
        unsafe {
            let (part, entry) = poll::release_receive(&mut self.ledger, slot, cqe);
            if part == Part::Last {
                self.free(slot);
            }
            (part, entry)
        }
    }

    /// Marks a slot for [`hand_back`](Self::hand_back), if it is posted.
    ///
    /// # Safety
    ///
    /// The card has finished with the slot.
    pub(super) unsafe fn recall(&mut self, slot: u32) {
        if *self.state(slot) == SlotState::Posted {
            *self.state(slot) = SlotState::Recalled;
        }
    }

    /// Frees the slots that were recalled.
    ///
    /// # Safety
    ///
    /// See [`Ledger`].
    pub(super) unsafe fn hand_back<'c>(&mut self, returned: &mut dyn FnMut(u64, Buffer<'c>)) {
        for slot in 0..self.slots() {
            while *self.state(slot) == SlotState::Recalled {
                // SAFETY: the slot is outstanding, and the card has finished with it.
                let (is_last, Entry { id, buffer }) = unsafe { self.ledger.take_next(slot) };
                if is_last {
                    // SAFETY: that was the last.
                    unsafe { self.free(slot) };
                }
                buffer.into_iter().for_each(|buffer| returned(id, buffer));
            }
        }
    }

    pub(super) fn slots(&self) -> u32 {
        self.ledger.ring.slots()
    }
}

/// Posts receives on a shared receive queue, and shows them to the card once, when it is dropped.
pub struct SharedReceiver<'q, 'c> {
    ring: &'q mut SharedRing,
    bounds: Bounds,
    posted: PhantomData<&'q mut Buffer<'c>>,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Starts to post on a shared receive queue.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn shared_receiver(&mut self, srq: Srq) -> Result<SharedReceiver<'_, 'c>, PostError> {
        let ring = &mut self.table.get_mut(srq).ok_or(PostError::StaleHandle)?.ring;
        let bounds = Bounds { context: self.context.id(), pieces: ring.ledger.pieces, inline: 0 };
        Ok(SharedReceiver { ring, bounds, posted: PhantomData })
    }
}

impl<'c> SharedReceiver<'_, 'c> {
    /// How many more receives the queue takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.ring.room
    }

    /// Offers the whole capacity of `into` for one message, on any queue pair that shares the queue.
    ///
    /// # Errors
    ///
    /// One of the reasons in [`PostError`], with `into` handed back.
    #[inline(always)]
    pub fn receive<P: Pieces<'c>>(
        &mut self,
        into: P,
        id: u64,
    ) -> Result<(), Rejected<P, PostError>> {
        let into = receive::admit(into, &self.bounds, self.room() != 0, || PostError::Full)?;
        let ring = &mut *self.ring;
        let (slot, wqe) = (ring.first_free, ring.ledger.ring.slot(ring.first_free));
        // SAFETY: with room, the first free slot is not the last, and the list fits after its link.
        // Its buffers stay in the ledger until the card reports the slot done.
        unsafe {
            place_scatter_list(
                into.pieces(),
                wqe.add(size_of::<SrqNextSegment>()),
                self.bounds.pieces,
            );
            let buffer = ring.ledger.keep(slot, into.buffers());
            ring.ledger.put(slot, Entry { buffer, id });
            ring.first_free = wqe.cast::<SrqNextSegment>().as_ref().next_index.get().into();
        }
        *ring.state(slot) = SlotState::Posted;
        ring.room -= 1;
        ring.posted = ring.posted.wrapping_add(1);
        Ok(())
    }
}

impl Drop for SharedReceiver<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the record is this queue's, and that many WQEs have been written.
        unsafe { receive::announce(self.ring.record, self.ring.posted) };
    }
}
