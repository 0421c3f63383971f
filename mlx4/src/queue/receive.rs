//! Posting to a receive queue.

use core::marker::PhantomData;

use uverbs::sys::Syscalls;
use uverbs::{Buffer, PostError, Rejected};

use super::ledger::{Cursor, Entry};
use super::payload::{Bounds, Payload, Pieces, Use, place_scatter_list};
use super::qp::QueuePair;
use super::{QpId, Queues};
use crate::barrier;

/// Posts receives on one queue pair, and shows them to the card once, when it is dropped.
pub struct Receiver<'q, 'c> {
    pair: &'q mut QueuePair,
    cursor: Cursor,
    bounds: Bounds,
    posted: PhantomData<&'q mut Buffer<'c>>,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Starts to post on a queue pair's receive queue. It need not be connected yet.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn receiver(&mut self, qp: impl Into<QpId>) -> Result<Receiver<'_, 'c>, PostError> {
        let pair = self.table.qp_mut(qp.into()).ok_or(PostError::StaleHandle)?;
        let bounds = Bounds { context: self.context.id(), pieces: pair.receive.pieces, inline: 0 };
        Ok(Receiver { cursor: pair.receive.cursor(), bounds, pair, posted: PhantomData })
    }
}

impl<'c> Receiver<'_, 'c> {
    /// How many more receives the queue takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.cursor.room()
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
        let admitted = if self.room() == 0 {
            Err(PostError::Full)
        } else {
            into.check(&self.bounds, Use::Receive)
        };
        if let Err(error) = admitted {
            core::hint::cold_path();
            return Err(Rejected { error, value: into });
        }
        // SAFETY: the queue has room and the list fits. Its buffers stay in the ledger until the card
        // reports the receive done.
        unsafe {
            place_scatter_list(into.pieces(), self.cursor.wqe(), self.bounds.pieces);
            let buffer = self.pair.receive.keep(into.buffers(), 0);
            self.cursor.push(&mut self.pair.receive, Entry { buffer, id });
        }
        Ok(())
    }
}

impl Drop for Receiver<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        barrier::to_device();
        // SAFETY: the record is this queue pair's, and every WQE before the head is written.
        unsafe { self.pair.record.write_volatile(u32::from(self.cursor.head as u16).to_be()) };
    }
}
