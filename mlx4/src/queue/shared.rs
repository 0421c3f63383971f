//! The ring of a shared receive queue, and posting to it.
//!
//! Its receives complete in any order, so the slots form a list, which the card follows. Receives
//! are posted at the head of the free part, and each slot that completes joins its tail.

use core::marker::PhantomData;
use core::ptr::NonNull;

use uverbs::sys::Syscalls;
use uverbs::{Buffer, PostError, Rejected};

use super::completion::Discard;
use super::ledger::{Entry, Marks, Retired};
use super::payload::{Bounds, Pieces, place_scatter_list};
use super::ring::Ring;
use super::{Completion, QpId, Queues, Srq, receive, received};
use crate::hw::cqe::Cqe;
use crate::hw::wqe::SrqNextSegment;

/// An entry's marks tell whether it is posted, so that no CQE can release it twice.
pub(super) struct SharedRing {
    first_free: NonNull<Entry>,
    /// Never posted, since the card reads a slot's link as it takes the slot.
    last_free: NonNull<Entry>,
    entries: NonNull<Entry>,
    record: NonNull<u32>,
    room: u32,
    pieces: u32,
    posted: u16,
    ring: Ring,
}

impl SharedRing {
    /// Links every slot. `depth` is below their number, and each has room for `pieces`.
    ///
    /// # Safety
    ///
    /// The card does not have the ring yet, which is zeroed. `entries` is as [`Entry::lay_out`]
    /// requires, and like `record` is the result's alone for as long as it lives.
    pub(super) unsafe fn new(
        ring: Ring,
        entries: NonNull<Entry>,
        record: NonNull<u32>,
        depth: u32,
        pieces: u32,
    ) -> Self {
        // SAFETY: the caller's contract.
        unsafe {
            Entry::lay_out(entries, ring, 0);
            (0..ring.slots())
                .for_each(|slot| link(ring.slot(slot), ring.position(slot + 1) as u16));
            let (first_free, last_free) = (entries, entries.add(ring.slots() as usize - 1));
            Self { first_free, last_free, entries, record, room: depth, pieces, posted: 0, ring }
        }
    }

    /// The entry of `slot`, if there is such a slot and it has this mark.
    #[inline(always)]
    fn marked(&self, slot: u32, mark: Marks) -> Option<NonNull<Entry>> {
        // SAFETY: there is an entry for each slot.
        unsafe {
            let entry = (slot < self.slots()).then(|| self.entries.add(slot as usize))?;
            entry.as_ref().marks().contains(mark).then_some(entry)
        }
    }

    /// # Safety
    ///
    /// `entry` is this ring's, and was posted until now.
    #[inline(always)]
    unsafe fn free(&mut self, entry: NonNull<Entry>) {
        // SAFETY: the caller's contract, and the last free slot is not posted.
        unsafe { link(self.last_free.as_ref().wqe(), entry.as_ref().position) };
        self.last_free = entry;
        self.room += 1;
    }

    /// The receive that a CQE reports, if that is posted.
    ///
    /// # Safety
    ///
    /// The card wrote `cqe` for this queue. See [`Entry`].
    #[inline(always)]
    pub(super) unsafe fn retire<'c>(&mut self, cqe: &Cqe) -> Option<Retired<'c>> {
        let mut entry = self.marked(cqe.wqe_index.get().into(), Marks::POSTED)?;
        // SAFETY: the slot is posted, and is the one that the card reports.
        unsafe {
            self.free(entry);
            let mut retired = entry.as_mut().take();
            received::settle(&mut retired.held, cqe, None);
            Some(retired)
        }
    }

    /// As [`retire`](Self::retire), unless the receive has a list. That leaves little to inline.
    ///
    /// # Safety
    ///
    /// As for [`retire`](Self::retire).
    #[inline(always)]
    pub(super) unsafe fn retire_plain<'c>(&mut self, cqe: &Cqe) -> Option<Retired<'c>> {
        if self.marked(cqe.wqe_index.get().into(), Marks::LIST).is_some() {
            return None;
        }
        // SAFETY: the caller's contract.
        unsafe { self.retire(cqe) }
    }

    /// Marks a slot for [`hand_back`](Self::hand_back), if it is posted.
    ///
    /// # Safety
    ///
    /// The card has finished with the slot.
    pub(super) unsafe fn recall(&mut self, slot: u32) {
        if let Some(mut entry) = self.marked(slot, Marks::POSTED) {
            // SAFETY: it is this ring's.
            let entry = unsafe { entry.as_mut() };
            entry.set_marks((entry.marks() - Marks::POSTED) | Marks::RECALLED);
        }
    }

    /// Frees the slots that were recalled, which `qp` had taken.
    ///
    /// # Safety
    ///
    /// See [`Entry`].
    pub(super) unsafe fn hand_back<'c>(&mut self, qp: QpId, discard: Discard<'_, 'c>) {
        for slot in 0..self.slots() {
            let Some(mut entry) = self.marked(slot, Marks::RECALLED) else { continue };
            // SAFETY: the slot is outstanding, and the card has finished with it.
            let retired = unsafe {
                self.free(entry);
                entry.as_mut().take()
            };
            discard(Completion::discarded(retired, qp, false));
        }
    }

    #[inline(always)]
    pub(super) fn slots(&self) -> u32 {
        self.ring.slots()
    }
}

/// The slot that follows the one at `wqe`.
#[inline(always)]
fn next_index(wqe: NonNull<u8>) -> *mut u16 {
    wqe.as_ptr().wrapping_add(core::mem::offset_of!(SrqNextSegment, next_index)).cast()
}

/// # Safety
///
/// `wqe` is a slot of a shared queue, and is not posted.
#[inline(always)]
unsafe fn link(wqe: NonNull<u8>, next: u16) {
    // SAFETY: the caller's contract.
    unsafe { next_index(wqe).write_volatile(next.to_be()) };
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
        let bounds = Bounds { context: self.context.id(), pieces: ring.pieces, inline: 0 };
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
        if self.room() == 0 {
            core::hint::cold_path();
            return Err(Rejected { error: PostError::Full, value: into });
        }
        let into = receive::admit(into, &self.bounds)?;
        let ring = &mut *self.ring;
        // SAFETY: with room, the first free slot is not the last, and the list fits after its link.
        // Its buffers stay in its entry until the card reports the slot done.
        unsafe {
            let entry = ring.first_free.as_mut();
            let (wqe, list) = (entry.wqe(), entry.wqe().add(size_of::<SrqNextSegment>()));
            place_scatter_list(&into, list, self.bounds.pieces);
            entry.fill(id, into.held(), Marks::POSTED);
            let next = u16::from_be(next_index(wqe).read());
            ring.first_free = ring.entries.add(ring.ring.position(next.into()));
        }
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
