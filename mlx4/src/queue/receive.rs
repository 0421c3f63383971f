//! Posting to a receive queue.

use core::marker::PhantomData;
use core::ptr::NonNull;

use uverbs::sys::Syscalls;
use uverbs::{Buffer, PostError, Rejected};

use super::hints::side_path;
use super::ledger::Head;
use super::pair::QueuePair;
use super::payload::{Bounds, Payload, Pieces, Use, place_scatter_list};
use super::{QpId, Queues};
use crate::barrier;

/// Posts receives on one queue pair, and shows them to the card once, when it is dropped.
pub struct Receiver<'q, 'c> {
    pair: &'q mut QueuePair,
    /// Ahead of the ledger's. If this is forgotten, the receives between them leak unseen by the card.
    head: Head,
    bounds: Bounds,
    posted: PhantomData<&'q mut Buffer<'c>>,
}

/// A [`Receiver`] for a queue pair with [`QpLimits::inline_receive`](super::QpLimits::inline_receive).
pub struct InlineReceiver<'q, 'c>(Receiver<'q, 'c>);

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Starts to post on a queue pair's receive queue. It need not be connected yet.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn receiver(&mut self, qp: impl Into<QpId>) -> Result<Receiver<'_, 'c>, PostError> {
        let pair = self.table.get_mut(qp.into()).ok_or(PostError::StaleHandle)?;
        let bounds = Bounds { context: self.context.id(), pieces: pair.receive.pieces, inline: 0 };
        Ok(Receiver { head: pair.receive.head(), pair, bounds, posted: PhantomData })
    }

    /// As [`receiver`](Self::receiver), for a queue pair whose short messages arrive in its ring.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn inline_receiver(
        &mut self,
        qp: impl Into<QpId>,
    ) -> Result<InlineReceiver<'_, 'c>, PostError> {
        self.receiver(qp).map(InlineReceiver)
    }
}

impl<'c> Receiver<'_, 'c> {
    /// How many more receives the queue takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.room_within(self.pair.receive.depth())
    }

    /// Offers the whole capacity of `into` for one message.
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
        self.post(into, id, |pair| match pair.receive.room() {
            0 => Err(pair.why_no_receive()),
            room => Ok(room),
        })
    }

    #[inline(always)]
    fn room_within(&self, depth: u32) -> u32 {
        let queue = &self.pair.receive;
        queue.room_within(depth).saturating_sub(queue.uncommitted(self.head))
    }

    /// When no slot is cleared, `run` tells how many to clear: some of those that are vacant.
    #[inline(always)]
    fn post<P: Pieces<'c>>(
        &mut self,
        into: P,
        id: u64,
        run: impl FnOnce(&QueuePair) -> Result<u32, PostError>,
    ) -> Result<(), Rejected<P, PostError>> {
        let into = admit(into, &self.bounds)?;
        // SAFETY: the head is this ledger's, the slot is cleared and the list fits. Its buffers stay
        // in the ledger until the card reports the receive done.
        unsafe {
            let wqe;
            (self.head, wqe) = match self.head.wqe() {
                Some(wqe) => (self.head, wqe),
                None => {
                    side_path();
                    self.pair.receive.commit(self.head);
                    match run(self.pair) {
                        Ok(count) => self.pair.receive.clear(count),
                        Err(error) => return Err(Rejected { error, value: into }),
                    }
                }
            };
            place_scatter_list(&into, wqe, self.bounds.pieces);
            let held = into.held();
            let is_list = held.is_list();
            self.head.push(id, held, 0, 0);
            if is_list {
                self.pair.receive.commit(self.head);
            }
        }
        Ok(())
    }
}

impl<'c> InlineReceiver<'_, 'c> {
    /// How many more receives the queue takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.0.room_within(self.0.pair.limits.receive_depth)
    }

    /// Offers the whole capacity of `into` for one message. Polling copies a short one into it.
    ///
    /// # Errors
    ///
    /// One of the reasons in [`PostError`], with `into` handed back.
    #[inline(always)]
    pub fn receive(
        &mut self,
        into: Buffer<'c>,
        id: u64,
    ) -> Result<(), Rejected<Buffer<'c>, PostError>> {
        let is_mapped = into.read(0, &mut []).is_ok();
        if !is_mapped || into.capacity() < self.0.pair.limits.inline_receive as usize {
            return Err(Rejected { error: PostError::NoRoomForInline, value: into });
        }
        // One at a time, since the ledger's own depth is zero to keep a plain receiver out.
        self.0.post(into, id, |pair| {
            match pair.receive.room_within(pair.limits.receive_depth) {
                0 => Err(PostError::Full),
                _ => Ok(1),
            }
        })?;
        // Were this forgotten, the slot would stay cleared for one.
        // SAFETY: the head is this ledger's.
        unsafe { self.0.pair.receive.commit(self.0.head) };
        Ok(())
    }
}

impl Drop for Receiver<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the record is this queue pair's, and every WQE before the head is written.
        unsafe {
            self.pair.receive.commit(self.head);
            announce(self.pair.record, self.pair.receive.posted());
        }
    }
}

/// Passes `into` if a receive queue can take it.
#[inline(always)]
pub(super) fn admit<'c, P: Pieces<'c>>(
    into: P,
    bounds: &Bounds,
) -> Result<P, Rejected<P, PostError>> {
    match into.check(bounds, Use::Receive) {
        Ok(_) => Ok(into),
        Err(error) => {
            core::hint::cold_path();
            Err(Rejected { error, value: into })
        }
    }
}

/// Tells the card how many receives were ever posted.
///
/// # Safety
///
/// `record` is the queue's, and that many WQEs have been written.
#[inline(always)]
pub(super) unsafe fn announce(record: NonNull<u32>, posted: u16) {
    barrier::to_device();
    // SAFETY: the caller's contract. The record's upper half stays zero.
    unsafe { record.cast::<u16>().add(1).write_volatile(posted.to_be()) };
}
