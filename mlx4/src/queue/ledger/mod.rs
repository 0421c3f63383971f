//! What each posted request holds, kept where the card cannot reach it.
//!
//! Head and tail point straight at entries, and each entry at its WQE, so neither posting nor polling
//! works out an address. An extra entry ends the lap, and sends both to their slower paths.

mod entry;
mod head;
mod tail;

use core::mem;
use core::ptr::NonNull;

use uverbs::Ticket;

pub(super) use self::entry::{Entry, Marks, Retired};
pub(super) use self::head::Head;
use super::ring::{Ring, Shape};
use crate::hw::wqe::CHUNK;

/// The size of a ledger's ring, and of the lists that it takes.
#[derive(Clone, Copy)]
pub(super) struct LedgerShape {
    pub(super) ring: Shape,
    /// The most pieces that one request can have; at least 1.
    pub(super) pieces: u32,
}

impl LedgerShape {
    /// Of its entries, and then of a ticket for each.
    pub(super) fn bytes(self) -> usize {
        let tickets = self.ring.slots as usize * size_of::<Ticket>();
        (Entry::bytes_for(self.ring.slots) + tickets).next_multiple_of(CHUNK)
    }
}

/// The record of what the requests between `tail` and `head` hold.
///
/// Its `unsafe` methods that take or give a buffer require what [`Entry`]'s do.
#[repr(C)]
pub(super) struct Ledger {
    head: NonNull<Entry>,
    /// The owner bit of the head's lap, as the first word of a send WQE has it.
    owner: u64,
    tail: NonNull<Entry>,
    /// The tail's lap, to take out of the index in a CQE.
    tail_label: u32,
    /// The index of the first request of each one's lap. The card counts them in 16 bits.
    head_lap: u16,
    tail_lap: u16,
    /// How many requests may be outstanding: zero while the queue cannot take any.
    depth: u32,
    pub(super) pieces: u32,
    /// Until the head gets here, posting needs neither a look at the tail nor a new lap.
    stop: NonNull<Entry>,
    first: NonNull<Entry>,
    lap_end: NonNull<Entry>,
}

impl Ledger {
    /// The ledger of a queue that does not exist. It never has room, so its entry is only read.
    pub(super) const ABSENT: Self = {
        let entry = NonNull::from_ref(&Entry::LAP_END);
        Self::over(entry, entry, 1)
    };

    const fn over(first: NonNull<Entry>, lap_end: NonNull<Entry>, pieces: u32) -> Self {
        Self {
            head: first,
            owner: 0,
            tail: first,
            tail_label: 0,
            head_lap: 0,
            tail_lap: 0,
            depth: 0,
            pieces,
            stop: lap_end,
            first,
            lap_end,
        }
    }

    /// # Safety
    ///
    /// `private` is aligned to 8, and has the [bytes](LedgerShape::bytes) for this ring. Nothing else
    /// uses them for as long as the result lives. `usual_chunks` is as for [`Entry::lay_out`].
    pub(super) unsafe fn new(
        wqes: Ring,
        private: NonNull<u8>,
        pieces: u32,
        usual_chunks: u8,
    ) -> Self {
        let first = private.cast();
        // SAFETY: the caller's contract.
        let mut ledger = unsafe {
            Entry::lay_out(first, wqes, usual_chunks);
            Self::over(first, first.add(wqes.slots() as usize), pieces)
        };
        ledger.set_depth(0);
        ledger
    }

    /// Starts again from the first slot. Nothing is outstanding.
    pub(super) fn rewind(&mut self, depth: u32) {
        *self = Self { stop: self.stop, ..Self::over(self.first, self.lap_end, self.pieces) };
        self.set_depth(depth);
    }

    #[inline(always)]
    pub(super) fn depth(&self) -> u32 {
        self.depth
    }

    /// `depth` is zero, or one that the ring was made for.
    #[inline(always)]
    pub(super) fn set_depth(&mut self, depth: u32) {
        self.depth = depth;
        self.move_stop(self.head);
    }

    /// `stop` is one of its entries. The end of the lap is always a stop.
    #[inline(always)]
    fn move_stop(&mut self, stop: NonNull<Entry>) {
        for (mut entry, is_stop) in [(mem::replace(&mut self.stop, stop), false), (stop, true)] {
            if entry != self.lap_end {
                // SAFETY: it is the entry of a slot.
                unsafe { entry.as_mut() }.set_stop(is_stop);
            }
        }
    }

    /// How many more requests a queue of this depth takes.
    #[inline(always)]
    pub(super) fn room_within(&self, depth: u32) -> u32 {
        depth.saturating_sub(self.outstanding().into())
    }

    #[inline(always)]
    pub(super) fn room(&self) -> u32 {
        self.room_within(self.depth)
    }

    /// How many requests were posted, as the card counts them.
    #[inline(always)]
    pub(super) fn posted(&self) -> u16 {
        self.index(self.head, self.head_lap)
    }

    #[inline(always)]
    pub(super) fn outstanding(&self) -> u16 {
        self.posted().wrapping_sub(self.retired())
    }

    /// `entry` is one of its own.
    #[inline(always)]
    fn at(&self, entry: NonNull<Entry>) -> &Entry {
        // SAFETY: its entries live as long as it does.
        unsafe { entry.as_ref() }
    }

    #[inline(always)]
    fn index(&self, entry: NonNull<Entry>, lap: u16) -> u16 {
        lap.wrapping_add(self.at(entry).position)
    }

    #[inline(always)]
    fn retired(&self) -> u16 {
        self.index(self.tail, self.tail_lap)
    }

    /// # Safety
    ///
    /// `entry` is one of this ledger's slots.
    #[inline(always)]
    unsafe fn ticket(&self, entry: &Entry) -> NonNull<Ticket> {
        // SAFETY: the tickets follow the entries.
        unsafe { self.lap_end.add(1).cast().add(entry.position.into()) }
    }
}
