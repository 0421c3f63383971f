//! What each posted request holds, kept where the card cannot reach it.
//!
//! The common request has at most one buffer, and needs only its [`Entry`]. Any other also
//! leaves a [`Note`]; notes are looked at only while some are outstanding.

use core::ptr::{self, NonNull};

use uverbs::{Buffer, Ticket};

use super::ring::{Ring, Shape};
use crate::hw::U32;
use crate::hw::wqe::{CHUNK, ControlSegment, SIZE_UNIT, STAMP};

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

/// What stays the same for one lap of the ring, so that posting need not work it out each time.
#[derive(Clone, Copy)]
struct Lap {
    /// Where the WQE and the entry of index zero would lie, if this lap reached back that far.
    wqes: *mut u8,
    entries: *mut u8,
    /// The owner bit of its send WQEs.
    owner: U32,
}

/// The slot that the next request goes in.
#[derive(Clone, Copy)]
pub(super) struct Vacancy {
    index: u32,
    pub(super) wqe: NonNull<u8>,
}

impl Lap {
    const NONE: Self = Self { wqes: ptr::null_mut(), entries: ptr::null_mut(), owner: U32::ZERO };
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

    /// Has every request retire by the path that unusual ones take.
    pub(super) fn treat_all_as_unusual(&mut self) {
        self.outstanding_notes += 1;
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

    /// Whether the head has reached the end of the slots that were [cleared](Self::clear) for it.
    #[inline(always)]
    pub(super) fn is_stopped(&self) -> bool {
        self.head == self.stop
    }

    /// Lets the head run over `count` slots, or to the end of the lap if that is nearer.
    ///
    /// # Safety
    ///
    /// That many slots are vacant.
    #[inline(always)]
    pub(super) unsafe fn clear(&mut self, count: u32) {
        let position = self.ring.position(self.head) as u32;
        if position == 0 {
            self.start_lap();
        }
        self.stop = self.head.wrapping_add(count.min(self.ring.slots() - position));
    }

    #[inline(always)]
    fn start_lap(&mut self) {
        let head = self.head as usize;
        let is_odd = self.head & self.ring.slots() != 0;
        self.lap = Lap {
            wqes: self.ring.slot(0).as_ptr().wrapping_sub(head * self.ring.stride()),
            entries: self.entries.as_ptr().wrapping_sub(head * size_of::<Entry<'_>>()),
            owner: U32::new(if is_odd { ControlSegment::OWNER } else { 0 }),
        };
    }

    /// The slot at the head.
    ///
    /// # Safety
    ///
    /// The head is not [stopped](Self::is_stopped).
    #[inline(always)]
    pub(super) unsafe fn vacancy(&self) -> Vacancy {
        let index = self.head;
        let wqe = self.lap.wqes.wrapping_add(index as usize * self.ring.stride());
        // SAFETY: the head is in this lap, so that is a slot of the ring.
        Vacancy { index, wqe: unsafe { NonNull::new_unchecked(wqe) } }
    }

    /// The owner bit that hands the WQE at the head to the card.
    #[inline(always)]
    pub(super) fn owner(&self) -> u32 {
        self.lap.owner.get()
    }

    /// Records the request whose WQE of `size` bytes is in `vacancy`, and moves the head past it.
    ///
    /// # Safety
    ///
    /// That is the slot at the head, and there are at most `pieces` buffers. See [`Ledger`].
    #[inline(always)]
    pub(super) unsafe fn push<'c>(
        &mut self,
        Vacancy { index, .. }: Vacancy,
        id: u64,
        buffers: impl Iterator<Item = Buffer<'c>>,
        size: usize,
    ) {
        // SAFETY: the caller's contract, and the head is in this lap.
        unsafe {
            let buffer = self.keep(index, buffers);
            self.lap
                .entries
                .cast::<Entry<'c>>()
                .wrapping_add(index as usize)
                .write(Entry { buffer, id });
        }
        if size > CHUNK {
            self.has_long_wqes = true;
        }
        self.head = index.wrapping_add(1);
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

    /// Keeps the buffers of request `index`, and returns the last, for its entry.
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
    ) -> Option<Buffer<'c>> {
        let mut note = Note::default();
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

    /// Stamps the chunks that the oldest send WQE took.
    ///
    /// # Safety
    ///
    /// A request is outstanding, and the card has finished with the oldest.
    #[inline(always)]
    pub(super) unsafe fn stamp_oldest(&mut self) {
        if self.has_long_wqes {
            let wqe = self.ring.slot(self.tail);
            // SAFETY: the caller's contract.
            unsafe { stamp(wqe, size_of_wqe(wqe).saturating_sub(1) / CHUNK) };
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

/// The size that a send WQE was posted with. The card only reads the ring, so it can be trusted.
///
/// # Safety
///
/// A WQE was posted at `wqe`.
#[inline(always)]
pub(super) unsafe fn size_of_wqe(wqe: NonNull<u8>) -> usize {
    // SAFETY: the caller's contract.
    usize::from(unsafe { wqe.cast::<ControlSegment>().as_ref() }.size()) * SIZE_UNIT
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
        // Keeps the loop from being unrolled, which costs the usual single chunk more than it saves.
        core::hint::black_box(());
    }
}
