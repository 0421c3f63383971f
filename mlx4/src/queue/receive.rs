//! Posting to a receive queue.

use core::marker::PhantomData;
use core::ptr::NonNull;

use uverbs::sys::Syscalls;
use uverbs::{Buffer, PostError, Rejected};

use super::payload::{Bounds, Payload, Pieces, Use, place_scatter_list};
use super::qp::QueuePair;
use super::{QpId, Queues};
use crate::barrier;

/// Posts receives on one queue pair, and shows them to the card once, when it is dropped.
pub struct Receiver<'q, 'c> {
    pair: &'q mut QueuePair,
    context: usize,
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
        Ok(Receiver { pair, context: self.context.id(), posted: PhantomData })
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
        self.pair.receive.room()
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
        if self.pair.receive.is_stopped() {
            core::hint::cold_path();
            // SAFETY: that is what the queue has room for.
            unsafe { self.pair.receive.clear(self.room()) };
        }
        let queue = &self.pair.receive;
        let bounds = Bounds { context: self.context, pieces: queue.pieces, inline: 0 };
        let into = admit(into, &bounds, !queue.is_stopped(), || self.pair.why_no_receive())?;
        // SAFETY: the queue has room and the list fits. Its buffers stay in the ledger until the card
        // reports the receive done.
        unsafe {
            let vacancy = queue.vacancy();
            place_scatter_list(into.pieces(), vacancy.wqe, bounds.pieces);
            self.pair.receive.push(vacancy, id, into.buffers(), 0);
        }
        Ok(())
    }
}

impl<'c> InlineReceiver<'_, 'c> {
    /// How many more receives the queue takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.0.pair.receive.room_within(self.0.pair.limits.receive_depth)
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
        let error = if self.room() == 0 {
            PostError::Full
        } else if !is_mapped || into.capacity() < self.0.pair.limits.inline_receive as usize {
            PostError::NoRoomForInline
        } else {
            let queue = &mut self.0.pair.receive;
            // The ledger's own depth is zero, which keeps a plain receiver out before and after this.
            // SAFETY: the queue has room.
            unsafe { queue.clear(1) };
            let posted = self.0.receive(into, id);
            let queue = &mut self.0.pair.receive;
            queue.set_depth(queue.depth());
            return posted;
        };
        Err(Rejected { error, value: into })
    }
}

impl Drop for Receiver<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the record is this queue pair's, and every WQE before the head is written.
        unsafe { announce(self.pair.record, self.pair.receive.head as u16) };
    }
}

/// Passes `into` if a receive queue can take it.
#[inline(always)]
pub(super) fn admit<'c, P: Pieces<'c>>(
    into: P,
    bounds: &Bounds,
    has_room: bool,
    why_no_room: impl FnOnce() -> PostError,
) -> Result<P, Rejected<P, PostError>> {
    match if has_room { into.check(bounds, Use::Receive) } else { Err(why_no_room()) } {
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
    // SAFETY: the caller's contract.
    unsafe { record.write_volatile(u32::from(posted).to_be()) };
}
