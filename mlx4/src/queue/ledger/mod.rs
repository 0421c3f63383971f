//! What each posted request holds, kept where the card cannot reach it.
//!
//! Head and tail point straight at entries, and each entry at its WQE, so neither posting nor polling
//! works out an address. An extra entry ends the lap, and sends both to their slower paths.

mod entry;

use core::mem;
use core::ptr::NonNull;

use uverbs::Ticket;
use zerocopy::transmute;

use self::entry::Label;
pub(super) use self::entry::{Entry, Marks, Retired};
use super::held::Held;
use super::hints::prefetch;
use super::received;
use super::ring::{Ring, Shape};
use crate::hw::cqe::Cqe;
use crate::hw::wqe::{CHUNK, ControlSegment};
use crate::hw::{U16, U32};

/// What flips between laps in the first word of a send WQE.
const OWNER: u64 = {
    let owner_opcode = U32::new(ControlSegment::OWNER);
    let [first, _]: [u64; 2] = transmute!(ControlSegment { owner_opcode, ..ControlSegment::ZERO });
    first
};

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
    /// [`OWNER`] on the head's odd laps, else zero.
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
    /// uses them for as long as the result lives.
    pub(super) unsafe fn new(wqes: Ring, private: NonNull<u8>, pieces: u32) -> Self {
        let first = private.cast();
        // SAFETY: the caller's contract.
        let mut ledger = unsafe {
            Entry::lay_out(first, wqes);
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

/// The head, where requests are posted. Slots are cleared for it a run at a time, so a post only
/// checks that the run has not ended.
impl Ledger {
    #[inline(always)]
    pub(super) fn head(&self) -> Head {
        Head(self.head)
    }

    #[inline(always)]
    pub(super) fn prefetch_head(&self) {
        prefetch::<{ size_of::<Entry>() - 1 }>(self.head.as_ptr().cast());
    }

    /// Counts the requests that were [pushed](Head::push) before `head` as posted.
    ///
    /// # Safety
    ///
    /// It came from this ledger's [`head`](Self::head), and nothing was [cleared](Self::clear) since.
    #[inline(always)]
    pub(super) unsafe fn commit(&mut self, head: Head) {
        self.head = head.0;
    }

    /// How many requests were pushed before `head` and are not committed.
    #[inline(always)]
    pub(super) fn uncommitted(&self, head: Head) -> u32 {
        ((head.0.addr().get() - self.head.addr().get()) / size_of::<Entry>()) as u32
    }

    /// Lets the head run over `count` slots, or to the end of the lap if that is nearer. Returns
    /// the head, and its WQE.
    ///
    /// # Safety
    ///
    /// That many slots are vacant, and it is at least one.
    #[inline(always)]
    pub(super) unsafe fn clear(&mut self, count: u32) -> (Head, NonNull<u8>) {
        if self.head == self.lap_end {
            (self.head, self.head_lap) = (self.first, self.index(self.head, self.head_lap));
            self.owner ^= OWNER;
        }
        let stop = self.head.as_ptr().wrapping_add(count as usize);
        // SAFETY: it lies between the head and the end of the lap.
        self.move_stop(unsafe { NonNull::new_unchecked(stop.min(self.lap_end.as_ptr())) });
        (self.head(), self.at(self.head).wqe())
    }

    /// What to add to the first word of the send WQE at the head, to hand it to the card.
    #[inline(always)]
    pub(super) fn owner(&self) -> u64 {
        self.owner
    }

    /// The WQE of the request that was just committed.
    ///
    /// # Safety
    ///
    /// Nothing was [cleared](Self::clear) since.
    #[inline(always)]
    pub(super) unsafe fn newest_wqe(&self) -> NonNull<u8> {
        // SAFETY: the caller's contract.
        unsafe { self.head.sub(1).as_ref() }.wqe()
    }

    /// Has the request that was just committed keep `ticket` until it retires.
    ///
    /// # Safety
    ///
    /// As for [`newest_wqe`](Self::newest_wqe). The ticket is of the context of the owner.
    #[inline]
    pub(super) unsafe fn attach(&mut self, ticket: Ticket, invalidates: bool) {
        let marks = if invalidates { Marks::TICKET | Marks::INVALIDATES } else { Marks::TICKET };
        // SAFETY: the caller's contract.
        unsafe {
            let entry = self.head.sub(1).as_mut();
            entry.set_marks(entry.marks() | marks);
            self.ticket(entry).write(ticket);
        }
    }
}

/// The slot that the next request goes in. A poster keeps it in a register.
#[derive(Clone, Copy)]
pub(super) struct Head(NonNull<Entry>);

impl Head {
    /// Its WQE, unless it is past the slots that were [cleared](Ledger::clear).
    ///
    /// # Safety
    ///
    /// Its ledger is borrowed exclusively.
    #[inline(always)]
    pub(super) unsafe fn wqe(self) -> Option<NonNull<u8>> {
        // SAFETY: the caller's contract.
        unsafe { self.0.as_ref() }.vacant_wqe()
    }

    /// Records a request whose WQE has `size` bytes, and moves on.
    ///
    /// # Safety
    ///
    /// It has a [`wqe`](Self::wqe). A list or a long WQE leaves a mark, so it must be committed.
    #[inline(always)]
    pub(super) unsafe fn push(&mut self, id: u64, held: Held<'_>, size: usize) {
        // SAFETY: the caller's contract, and another entry follows each slot's.
        unsafe {
            self.0.as_mut().fill(id, held, Marks::empty());
            self.0.as_mut().note_size(size);
            self.0 = self.0.add(1);
        }
    }
}

/// The tail, where requests retire.
impl Ledger {
    /// The tail's entry, unless the queue is empty. One with no marks is the oldest request's.
    #[inline(always)]
    fn oldest(&self) -> Option<&Entry> {
        if self.tail == self.head {
            core::hint::cold_path();
            if self.tail_lap == self.head_lap {
                return None;
            }
        }
        Some(self.at(self.tail))
    }

    /// Whether the oldest request has no marks.
    #[inline(always)]
    pub(super) fn oldest_is_plain(&self) -> bool {
        self.oldest().is_some_and(|entry| entry.marks().is_empty())
    }

    /// Whether it also has this index, and a WQE of one chunk.
    #[inline(always)]
    pub(super) fn oldest_is_short_at(&self, index: U16) -> bool {
        let expected = Label::short(index) ^ self.tail_label;
        self.oldest().is_some_and(|entry| entry.label.bits() == expected)
    }

    /// Whether the oldest request has no marks but that of a list.
    #[inline(always)]
    pub(super) fn oldest_is_ordinary(&self) -> bool {
        self.oldest().is_some_and(|entry| Marks::LIST.contains(entry.marks()))
    }

    /// # Safety
    ///
    /// The oldest request [is ordinary](Self::oldest_is_ordinary).
    #[inline(always)]
    pub(super) unsafe fn oldest_holds_something(&self) -> bool {
        // SAFETY: the caller's contract.
        unsafe { self.at(self.tail).holds_something() }
    }

    /// How many requests lie before the one with this index, if that is outstanding.
    #[inline(always)]
    pub(super) fn requests_before(&self, index: U16) -> Option<u16> {
        let earlier = index.get().wrapping_sub(self.retired());
        (earlier < self.outstanding()).then_some(earlier)
    }

    /// Moves the tail past its entry, and returns that.
    ///
    /// # Safety
    ///
    /// It is an outstanding request's.
    #[inline(always)]
    unsafe fn pass(&mut self) -> &mut Entry {
        let mut entry = self.tail;
        // SAFETY: the caller's contract, and another entry follows each slot's.
        unsafe {
            self.tail = entry.add(1);
            entry.as_mut()
        }
    }

    /// As [`pass`](Self::pass), from the end of a lap too.
    ///
    /// # Safety
    ///
    /// A request is outstanding.
    #[inline(always)]
    unsafe fn pass_any(&mut self) -> &mut Entry {
        if self.tail == self.lap_end {
            (self.tail, self.tail_lap) = (self.first, self.retired());
            self.tail_label = Label::short(self.tail_lap.into());
        }
        // SAFETY: the caller's contract.
        unsafe { self.pass() }
    }

    /// Retires the oldest request, which is a receive or has a WQE of one chunk.
    ///
    /// # Safety
    ///
    /// It [is plain](Self::oldest_is_plain), and the card has finished with it.
    #[inline(always)]
    pub(super) unsafe fn retire_short<'c>(&mut self) -> Retired<'c> {
        // SAFETY: the caller's contract.
        unsafe { self.pass().take_plain() }
    }

    /// Retires the oldest request.
    ///
    /// # Safety
    ///
    /// It [is ordinary](Self::oldest_is_ordinary), and the card has finished with it.
    #[inline(always)]
    pub(super) unsafe fn retire_ordinary<'c>(&mut self) -> Retired<'c> {
        // SAFETY: the caller's contract.
        unsafe {
            let entry = self.pass();
            entry.restamp();
            entry.take()
        }
    }

    /// Retires the oldest request, whatever it is.
    ///
    /// # Safety
    ///
    /// There is one, and the card has finished with it; `succeeded` only if the card has said so.
    #[inline(always)]
    pub(super) unsafe fn retire<'c>(&mut self, succeeded: bool) -> Retired<'c> {
        // SAFETY: the caller's contract. The mark shows that there is a ticket, and goes with it.
        unsafe {
            let entry = NonNull::from(self.pass_any()).as_mut();
            let marks = entry.marks();
            entry.restamp();
            let retired = entry.take();
            if marks.contains(Marks::TICKET) {
                core::hint::cold_path();
                self.ticket(entry).read().redeem(succeeded && marks.contains(Marks::INVALIDATES));
            }
            retired
        }
    }

    /// Retires the oldest receive, whatever became of it.
    ///
    /// # Safety
    ///
    /// There is one, `cqe` reports it, and a WQE has room for `inline` bytes.
    #[inline(always)]
    pub(super) unsafe fn retire_received<'c>(&mut self, cqe: &Cqe, inline: u32) -> Retired<'c> {
        // SAFETY: the caller's contract.
        unsafe {
            let entry = self.pass_any();
            let wqe = NonNull::slice_from_raw_parts(entry.wqe(), inline as usize);
            let mut retired = entry.take();
            received::settle(&mut retired.held, cqe, (inline != 0).then_some(wqe));
            retired
        }
    }
}
