//! What each posted request holds, kept where the card cannot reach it.
//!
//! The common request has at most one buffer, and needs only its [`Entry`]. Any other also
//! leaves a [`Note`]; notes are looked at only while some are outstanding.

mod head;
mod notes;
mod stamping;

use core::ptr::NonNull;

use uverbs::Buffer;

use self::head::Lap;
use self::notes::Note;
pub(super) use self::stamping::{size_of_wqe, stamp};
use super::ring::{Ring, Shape};
use crate::hw::wqe::CHUNK;

/// Where a queue's indices start. The card sees their low 16 bits, which must start at zero. The rest
/// wraps early, so that every busy queue shows at once that it can.
const FIRST_INDEX: u32 = !(u16::MAX as u32);

/// A request's id, and the last of its buffers.
pub(super) struct Entry<'c> {
    pub(super) buffer: Option<Buffer<'c>>,
    pub(super) id: u64,
}

/// The sizes of a ledger's three arrays.
#[derive(Clone, Copy)]
pub(super) struct LedgerShape {
    pub(super) ring: Shape,
    /// The most buffers that one request can hold; at least 1.
    pub(super) pieces: u32,
}

impl LedgerShape {
    const ALIGN: usize = CHUNK;

    fn leading_offset(self) -> usize {
        self.ring.slots as usize * size_of::<Entry<'_>>()
    }

    fn notes_offset(self) -> usize {
        self.leading_offset()
            + self.ring.slots as usize * (self.pieces as usize - 1) * size_of::<Buffer<'_>>()
    }

    pub(super) fn bytes(self) -> usize {
        (self.notes_offset() + self.ring.slots as usize * size_of::<Note>())
            .next_multiple_of(Self::ALIGN)
    }
}

/// A ring of WQEs, and the record of what those between `tail` and `head` hold.
///
/// It stores buffers without their lifetime. Its methods that take or give one are `unsafe`, and
/// require `'c` to be that of the [`Queues`](super::Queues) that owns it.
#[repr(C)]
pub(super) struct Ledger {
    lap: Lap,
    pub(super) head: u32,
    /// Until the head gets here, posting needs neither a look at the tail nor a new lap.
    stop: u32,
    pub(super) ring: Ring,
    entries: NonNull<u8>,
    pub(super) tail: u32,
    outstanding_notes: u32,
    /// How many requests may be outstanding: zero while the queue cannot take any.
    depth: u32,
    pub(super) pieces: u32,
    /// Whether a send WQE has ever taken more than one chunk.
    has_long_wqes: bool,
    leading: NonNull<u8>,
    notes: NonNull<Note>,
}

impl Ledger {
    /// The ledger of a queue that does not exist. It never has room.
    pub(super) const ABSENT: Self = Self {
        ring: Ring::ABSENT,
        entries: NonNull::dangling(),
        leading: NonNull::dangling(),
        notes: NonNull::dangling(),
        lap: Lap::NONE,
        head: FIRST_INDEX,
        stop: FIRST_INDEX,
        tail: FIRST_INDEX,
        depth: 0,
        outstanding_notes: 0,
        pieces: 1,
        has_long_wqes: false,
    };

    /// # Safety
    ///
    /// `wqes` is as [`Ring::new`] requires. `private` is aligned to 8 and has `shape.bytes()` zeroed
    /// bytes that nothing else uses, for as long as the result lives.
    pub(super) unsafe fn new(wqes: NonNull<u8>, private: NonNull<u8>, shape: LedgerShape) -> Self {
        // SAFETY: the caller's contract.
        unsafe {
            Self {
                ring: Ring::new(wqes, shape.ring),
                entries: private,
                leading: private.add(shape.leading_offset()),
                notes: private.add(shape.notes_offset()).cast(),
                pieces: shape.pieces,
                ..Self::ABSENT
            }
        }
    }

    /// Starts again from the first slot. Nothing is outstanding.
    pub(super) fn rewind(&mut self, depth: u32) {
        (self.head, self.tail) = (FIRST_INDEX, FIRST_INDEX);
        self.set_depth(depth);
    }

    #[inline(always)]
    pub(super) fn depth(&self) -> u32 {
        self.depth
    }

    /// `depth` is zero, or one that the ring was made for.
    #[inline(always)]
    pub(super) fn set_depth(&mut self, depth: u32) {
        (self.depth, self.stop) = (depth, self.head);
    }

    /// How many more requests a queue of this depth takes.
    #[inline(always)]
    pub(super) fn room_within(&self, depth: u32) -> u32 {
        depth.saturating_sub(self.outstanding())
    }

    #[inline(always)]
    pub(super) fn room(&self) -> u32 {
        self.room_within(self.depth)
    }

    #[inline(always)]
    pub(super) fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// How many requests lie before the one whose index ends in these 16 bits.
    #[inline(always)]
    pub(super) fn requests_before(&self, wqe_index: u16) -> u32 {
        wqe_index.wrapping_sub(self.tail as u16).into()
    }

    #[inline(always)]
    fn entry<'c>(&self, index: u32) -> NonNull<Entry<'c>> {
        // SAFETY: there is an entry for each slot.
        unsafe { self.entries.cast().add(self.ring.position(index)) }
    }

    /// Stores the entry of a request that is not at the head.
    ///
    /// # Safety
    ///
    /// Its slot is vacant. See [`Ledger`].
    #[inline(always)]
    pub(super) unsafe fn put(&mut self, index: u32, entry: Entry<'_>) {
        // SAFETY: the caller's contract.
        unsafe { self.entry(index).write(entry) };
    }

    /// A request's entry.
    ///
    /// # Safety
    ///
    /// As for [`take_leading`](Self::take_leading), which has nothing more to give. The caller
    /// counts the request as retired.
    #[inline(always)]
    pub(super) unsafe fn take<'c>(&mut self, index: u32) -> Entry<'c> {
        // SAFETY: the entry of an outstanding request is initialised.
        unsafe { self.entry(index).read() }
    }

    /// The next thing that a request holds, and whether that was its entry.
    ///
    /// # Safety
    ///
    /// As for [`take_leading`](Self::take_leading). After its entry, the caller counts it as retired.
    #[inline(always)]
    pub(super) unsafe fn take_next<'c>(&mut self, index: u32) -> (bool, Entry<'c>) {
        // SAFETY: the caller's contract.
        unsafe {
            match self.take_leading(index, false) {
                Some((id, buffer)) => (false, Entry { id, buffer: Some(buffer) }),
                None => (true, self.take(index)),
            }
        }
    }

    /// Counts the oldest request as retired.
    #[inline(always)]
    pub(super) fn advance(&mut self) {
        self.tail = self.tail.wrapping_add(1);
    }

    /// Retires every request.
    ///
    /// # Safety
    ///
    /// The card has let go of the queue. See [`Ledger`].
    pub(super) unsafe fn drain<'c>(&mut self, returned: &mut dyn FnMut(u64, Buffer<'c>)) {
        while self.outstanding() != 0 {
            // SAFETY: the caller's contract, and a request is outstanding.
            let (is_last, Entry { id, buffer }) = unsafe { self.take_next(self.tail) };
            if is_last {
                self.advance();
            }
            buffer.into_iter().for_each(|buffer| returned(id, buffer));
        }
    }
}
