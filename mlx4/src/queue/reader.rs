//! Reading a ring of CQEs one at a time.

use core::ptr::NonNull;

use super::cqe_ring::{self, CqeRing};
use super::hints::{prefetch, side_path};
use crate::hw::cqe::Cqe;

/// What the card has written is in no cache, so a backlog is fetched this many bytes ahead.
const PREFETCH_DISTANCE: usize = 2048;

/// A ring of CQEs, and the place of the next.
///
/// Unless the queue is armed or resized, the card reads the ring's record only to avoid an overrun. So
/// the record may lag by as many entries as the ring has to spare, and is written once for that many.
#[repr(C)]
pub(super) struct Reader {
    next: NonNull<Cqe>,
    stride: usize,
    /// Until the next gets here, it needs neither a new lap nor a write to the record.
    stop: NonNull<Cqe>,
    /// The owner bit that the next will have.
    owner: u8,
    /// The index of the entry at `stop`.
    stop_index: u32,
    /// How many entries the ring has beyond those that can be waiting.
    spare: u32,
    ring: CqeRing,
}

/// The next entry of a [`Reader`], which the card has written.
#[derive(Clone, Copy)]
pub(super) struct Written {
    cqe: NonNull<Cqe>,
    /// The entry's last byte, with its owner bit cleared.
    kind: u8,
}

impl Written {
    /// Whether it reports that a request of a send queue succeeded.
    #[inline(always)]
    pub(super) fn is_good_send(self) -> bool {
        self.kind.wrapping_sub(Cqe::IS_SEND) < Cqe::OPCODE_ERROR
    }

    /// Whether it reports that a receive succeeded, and was not inline.
    #[inline(always)]
    pub(super) fn is_good_receive(self) -> bool {
        self.kind < Cqe::OPCODE_ERROR
    }

    /// # Safety
    ///
    /// It is not consumed while the result is used.
    #[inline(always)]
    pub(super) unsafe fn cqe<'r>(self) -> &'r Cqe {
        // SAFETY: the card leaves the entry alone until the consumer index has passed it.
        unsafe { self.cqe.as_ref() }
    }
}

impl Reader {
    /// Starts at the ring's consumer index. At most `reserved` entries can be waiting.
    pub(super) fn new(ring: CqeRing, reserved: u32) -> Self {
        let (unset, spare) = (NonNull::dangling(), ring.capacity().saturating_sub(reserved));
        let (stride, stop_index) = (ring.stride(), ring.consumer_index());
        let mut reader =
            Self { next: unset, stride, stop: unset, owner: 0, stop_index, spare, ring };
        reader.start_run();
        reader
    }

    /// Goes on from the stop, which the record has reached.
    #[inline(always)]
    fn start_run(&mut self) {
        let (index, slots) = (self.stop_index, self.ring.slots());
        let run = (self.spare + 1).min(slots - (index & (slots - 1)));
        (self.next, self.owner) = (self.ring.slot(index), Cqe::owner_at(index, slots));
        self.stop = self.next.map_addr(|at| at.saturating_add(run as usize * self.stride));
        self.stop_index = index.wrapping_add(run);
    }

    /// The next entry, if the card has written it.
    #[inline(always)]
    pub(super) fn peek(&self) -> Option<Written> {
        // SAFETY: it is a slot of the ring.
        let kind = unsafe { cqe_ring::written_at(self.next, self.owner) }?;
        Some(Written { cqe: self.next, kind })
    }

    /// Moves past the next entry.
    #[inline(always)]
    pub(super) fn consume(&mut self, next: Written) {
        // SAFETY: that is at most one stride past a slot, so it does not wrap.
        self.next =
            unsafe { NonNull::new_unchecked(next.cqe.as_ptr().wrapping_byte_add(self.stride)) };
        prefetch::<PREFETCH_DISTANCE>(self.next.as_ptr().cast());
        if self.next == self.stop {
            side_path();
            self.ring.consume_until(self.stop_index);
            self.start_run();
        }
    }

    /// Brings the record up to date, and returns the ring.
    #[inline(always)]
    pub(super) fn write_record(&mut self) -> CqeRing {
        let to_go =
            (self.stop.addr().get() - self.next.addr().get()) >> self.stride.trailing_zeros();
        self.ring.consume_until(self.stop_index.wrapping_sub(to_go as u32));
        self.ring
    }

    pub(super) fn capacity(&self) -> u32 {
        self.ring.capacity()
    }

    /// How many entries can be waiting.
    pub(super) fn reserved(&self) -> u32 {
        self.capacity() - self.spare
    }

    pub(super) fn set_reserved(&mut self, reserved: u32) {
        *self = Self::new(self.write_record(), reserved);
    }

    /// See [`CqeRing::purge`].
    pub(super) fn purge(&mut self, is_doomed: impl FnMut(&Cqe) -> bool) {
        self.write_record().purge(is_doomed);
        *self = Self::new(self.ring, self.reserved());
    }
}
