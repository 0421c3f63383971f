//! What each posted request holds, kept where the card cannot reach it.
//!
//! The common request has at most one buffer and fits one chunk, and needs only its [`Entry`]. Any
//! other also leaves a [`Note`]; notes are looked at only while some are outstanding.

use core::ptr::NonNull;

use uverbs::{Buffer, Ticket};

use super::ring::{Ring, Shape};
use crate::hw::wqe::{CHUNK, STAMP};

/// Where a queue's indices start. The card sees their low 16 bits, which must start at zero. The rest
/// wraps early, so that every busy queue shows at once that it can.
const FIRST_INDEX: u32 = !(u16::MAX as u32);

/// A request's id, and the last of its buffers.
pub(super) struct Entry<'c> {
    pub(super) buffer: Option<Buffer<'c>>,
    pub(super) id: u64,
}

/// All zeros unless its request is outstanding and unusual.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Note {
    /// The buffers before the last, and how many of them are handed back already.
    leading: u8,
    returned: u8,
    /// The chunks after the first that the WQE took.
    later_chunks: u8,
    /// For a request that changes a key: what keeps its slot, and whether it invalidates the key.
    ticket: Option<Ticket>,
    invalidates: bool,
    /// The bytes that were received into those handed back.
    scattered: u32,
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
    pub(super) ring: Ring,
    entries: NonNull<u8>,
    pub(super) head: u32,
    pub(super) tail: u32,
    /// How many requests may be outstanding: zero while the queue cannot take any.
    pub(super) depth: u32,
    outstanding_notes: u32,
    pub(super) pieces: u32,
    leading: NonNull<u8>,
    notes: NonNull<Note>,
}

/// The place of the next request. A copy of what posting needs, so that a batch keeps it in registers.
#[derive(Clone, Copy)]
pub(super) struct Cursor {
    pub(super) ring: Ring,
    entries: NonNull<u8>,
    pub(super) head: u32,
    /// The value of `head` at which the queue is full.
    end: u32,
}

impl Cursor {
    #[inline(always)]
    pub(super) fn room(&self) -> u32 {
        // More than the depth are outstanding where an inline receiver posted them.
        self.end.wrapping_sub(self.head).cast_signed().max(0).cast_unsigned()
    }

    #[inline(always)]
    pub(super) fn wqe(&self) -> NonNull<u8> {
        self.ring.slot(self.head)
    }

    /// Records the request whose WQE is at the cursor, and moves on.
    ///
    /// # Safety
    ///
    /// The cursor is `ledger`'s only one and has room. See [`Ledger`].
    #[inline(always)]
    pub(super) unsafe fn push<'c>(&mut self, ledger: &mut Ledger, entry: Entry<'c>) {
        // SAFETY: with room, the entry at the head is vacant.
        unsafe { self.entries.cast::<Entry<'c>>().add(self.ring.position(self.head)).write(entry) };
        self.head = self.head.wrapping_add(1);
        // Stored each time, since a batch may be forgotten after the card has seen its WQEs.
        ledger.head = self.head;
    }
}

impl Ledger {
    /// The ledger of a queue that does not exist. It never has room.
    pub(super) const ABSENT: Self = Self {
        ring: Ring::ABSENT,
        entries: NonNull::dangling(),
        leading: NonNull::dangling(),
        notes: NonNull::dangling(),
        head: FIRST_INDEX,
        tail: FIRST_INDEX,
        depth: 0,
        outstanding_notes: 0,
        pieces: 1,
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
        (self.head, self.tail, self.depth) = (FIRST_INDEX, FIRST_INDEX, depth);
    }

    /// Has every request retire by the path that unusual ones take.
    pub(super) fn treat_all_as_unusual(&mut self) {
        self.outstanding_notes += 1;
    }

    #[inline(always)]
    pub(super) fn cursor(&self) -> Cursor {
        self.cursor_for(self.depth)
    }

    /// `depth` is one that the ring was made for.
    #[inline(always)]
    pub(super) fn cursor_for(&self, depth: u32) -> Cursor {
        let end = self.tail.wrapping_add(depth);
        Cursor { ring: self.ring, entries: self.entries, head: self.head, end }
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
    pub(super) fn has_notes(&self) -> bool {
        self.outstanding_notes != 0
    }

    #[inline(always)]
    fn note(&mut self, index: u32) -> &mut Note {
        // SAFETY: there is a note for each slot, and zeros are a valid one.
        unsafe { self.notes.add(self.ring.position(index)).as_mut() }
    }

    #[inline(always)]
    fn entry<'c>(&self, index: u32) -> NonNull<Entry<'c>> {
        // SAFETY: there is an entry for each slot.
        unsafe { self.entries.cast().add(self.ring.position(index)) }
    }

    /// # Safety
    ///
    /// `nth + 1` is below `pieces`.
    #[inline(always)]
    unsafe fn leading<'c>(&self, index: u32, nth: u8) -> NonNull<Buffer<'c>> {
        let row = self.ring.position(index) * (self.pieces as usize - 1);
        // SAFETY: each slot has a row of `pieces - 1`.
        unsafe { self.leading.cast().add(row + usize::from(nth)) }
    }

    /// Keeps the buffers of request `index`, and notes the `size` of its send WQE. Returns
    /// the last buffer, for its entry.
    ///
    /// # Safety
    ///
    /// Its slot is vacant, there are at most `pieces` buffers, and its entry is stored next.
    /// See [`Ledger`].
    #[inline(always)]
    pub(super) unsafe fn keep<'c>(
        &mut self,
        index: u32,
        buffers: impl Iterator<Item = Buffer<'c>>,
        size: usize,
    ) -> Option<Buffer<'c>> {
        let mut note =
            Note { later_chunks: (size.saturating_sub(1) / CHUNK) as u8, ..Note::default() };
        let last = buffers.reduce(|earlier, later| {
            // SAFETY: `later` shows that `earlier` is not the last of at most `pieces`.
            unsafe { self.leading(index, note.leading).write(earlier) };
            note.leading += 1;
            later
        });
        if note != Note::default() {
            *self.note(index) = note;
            self.outstanding_notes += 1;
        }
        last
    }

    /// Has the newest request keep `ticket` until it retires.
    ///
    /// # Safety
    ///
    /// That request is outstanding and has no note. The ticket is of the context of the owner.
    #[inline]
    pub(super) unsafe fn attach(&mut self, ticket: Ticket, invalidates: bool) {
        *self.note(self.head.wrapping_sub(1)) =
            Note { ticket: Some(ticket), invalidates, ..Note::default() };
        self.outstanding_notes += 1;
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

    /// The bytes of a receive that went to the buffers which are handed back already.
    #[inline(always)]
    pub(super) fn scattered(&mut self, index: u32) -> &mut u32 {
        &mut self.note(index).scattered
    }

    /// The next of a request's leading buffers, with the request's id. Once there is none, the
    /// request is ready for [`take`](Self::take).
    ///
    /// # Safety
    ///
    /// The request is outstanding, and the card has finished with it; `succeeded` only if the card
    /// has said so. See [`Ledger`].
    #[inline(always)]
    pub(super) unsafe fn take_leading<'c>(
        &mut self,
        index: u32,
        succeeded: bool,
    ) -> Option<(u64, Buffer<'c>)> {
        if !self.has_notes() {
            return None;
        }
        let note = *self.note(index);
        if note.returned < note.leading {
            self.note(index).returned += 1;
            // SAFETY: `keep` stored this buffer, and the note no longer counts it.
            return Some(unsafe {
                (self.entry(index).as_ref().id, self.leading(index, note.returned).read())
            });
        }
        if note != Note::default() {
            // SAFETY: the WQE took these chunks, and the card has finished with it.
            unsafe { stamp(self.ring.slot(index), note.later_chunks.into()) };
            *self.note(index) = Note::default();
            self.outstanding_notes -= 1;
            if let Some(ticket) = note.ticket {
                core::hint::cold_path();
                // SAFETY: the note that had it is gone, and the owner borrows its context.
                unsafe { ticket.redeem(note.invalidates && succeeded) };
            }
        }
        None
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

/// Marks chunks after a send WQE's first as unwritten, so that the card will not trust a prefetch.
///
/// It is done when a WQE retires, not when an earlier slot is posted: the slots that the card may
/// prefetch are never outstanding, so they are stamped all the same, and posting pays nothing.
///
/// # Safety
///
/// The slot at `wqe` has that many more chunks, and the card does not own it.
#[inline(always)]
pub(super) unsafe fn stamp(wqe: NonNull<u8>, later_chunks: usize) {
    for chunk in 1..later_chunks + 1 {
        // SAFETY: the caller's contract.
        unsafe { wqe.add(chunk * CHUNK).cast::<u32>().write_volatile(STAMP) };
    }
}
