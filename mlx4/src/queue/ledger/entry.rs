//! The record of one slot of a ring.

use core::mem::{self, ManuallyDrop, MaybeUninit};
use core::num::NonZero;
use core::ptr::NonNull;

use bitflags::bitflags;

use crate::hw::U16;
use crate::hw::wqe::CHUNK;
use crate::queue::held::{Held, Words};
use crate::queue::ring::Ring;
use crate::queue::stamp::stamp;

bitflags! {
    /// What is unusual about an entry. One with no marks retires by the short path.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub(in crate::queue) struct Marks: u8 {
        /// It stands after the last slot, and has no request.
        const LAP_END = 1 << 0;
        /// It holds a list in place of a buffer.
        const LIST = 1 << 1;
        /// Its request changes a key, and has a ticket.
        const TICKET = 1 << 2;
        /// That change invalidates the key.
        const INVALIDATES = 1 << 3;
        /// In a shared queue: its receive is posted.
        const POSTED = 1 << 4;
        /// In a shared queue: the card has finished with it, and no CQE will release it.
        const RECALLED = 1 << 5;
    }
}

/// A slot's position as a CQE spells it, and all that can be unusual about its entry: one
/// comparison checks everything.
#[derive(Clone, Copy)]
#[repr(C, align(4))]
pub(super) struct Label {
    position: U16,
    marks: Marks,
    /// The chunks after the first that its send WQE took, and that are to be stamped again.
    later_chunks: u8,
}

impl Label {
    /// The bits of the label that an entry at `position` has, if it is plain and its WQE short.
    #[inline(always)]
    pub(super) fn short(position: U16) -> u32 {
        Self { position, marks: Marks::empty(), later_chunks: 0 }.bits()
    }

    #[inline(always)]
    pub(super) fn bits(self) -> u32 {
        // SAFETY: it is integers with no padding.
        unsafe { core::mem::transmute(self) }
    }
}

/// Added to the address of a WQE, which is aligned. One load so tells a post where to write, and that it may.
const STOP: usize = 1;

/// What a request hands back.
pub(in crate::queue) struct Retired<'c> {
    pub(in crate::queue) id: u64,
    pub(in crate::queue) held: Held<'c>,
}

/// It stores buffers without their lifetime. Its methods that take or give one are `unsafe`, and
/// require `'c` to be that of the [`Queues`](crate::Queues) that owns it.
#[repr(C)]
pub(in crate::queue) struct Entry {
    /// What an outstanding request holds. [`Marks::LIST`] tells which kind.
    held: Words,
    id: u64,
    /// Its WQE, plus [`STOP`] if the head must stop here.
    wqe: NonNull<u8>,
    pub(super) label: Label,
    pub(in crate::queue) position: u16,
    /// The later chunks that are stamped after any request, so that a post need not note them.
    usual_chunks: u8,
}

impl Entry {
    pub(super) const LAP_END: Self =
        Self::new(NonNull::without_provenance(NonZero::new(STOP).unwrap()), 0, Marks::LAP_END);

    const fn new(wqe: NonNull<u8>, position: u16, marks: Marks) -> Self {
        let label = Label { position: U16::new(position), marks, later_chunks: 0 };
        Self { held: [MaybeUninit::uninit(); _], id: 0, wqe, label, position, usual_chunks: 0 }
    }

    /// The bytes that the entries of a ring take, with the one that ends a lap.
    pub(in crate::queue) fn bytes_for(slots: u32) -> usize {
        (slots as usize + 1) * size_of::<Self>()
    }

    /// Writes the entries of `ring`, which will have `usual_chunks` later chunks stamped after any request.
    ///
    /// # Safety
    ///
    /// `first` is aligned, and has [`bytes_for`](Self::bytes_for) its slots. They have those chunks.
    pub(in crate::queue) unsafe fn lay_out(first: NonNull<Self>, ring: Ring, usual_chunks: u8) {
        for position in 0..=ring.slots() {
            let mut entry = Self::new(ring.slot(position), position as u16, Marks::empty());
            (entry.usual_chunks, entry.label.later_chunks) = (usual_chunks, usual_chunks);
            if position == ring.slots() {
                entry.set_marks(Marks::LAP_END);
                entry.set_stop(true);
            }
            // SAFETY: the caller's contract.
            unsafe { first.add(position as usize).write(entry) };
        }
    }

    #[inline(always)]
    pub(in crate::queue) fn wqe(&self) -> NonNull<u8> {
        // SAFETY: it undoes `set_stop`.
        unsafe { self.wqe.sub(self.wqe.addr().get() & STOP) }
    }

    /// Its WQE, unless the head must stop here.
    #[inline(always)]
    pub(super) fn vacant_wqe(&self) -> Option<NonNull<u8>> {
        (self.wqe.addr().get() & STOP == 0).then_some(self.wqe)
    }

    #[inline(always)]
    pub(super) fn set_stop(&mut self, is_stop: bool) {
        // SAFETY: a WQE has more than one byte.
        self.wqe = unsafe { self.wqe().add(if is_stop { STOP } else { 0 }) };
    }

    #[inline(always)]
    pub(in crate::queue) fn marks(&self) -> Marks {
        self.label.marks
    }

    #[inline(always)]
    pub(in crate::queue) fn set_marks(&mut self, marks: Marks) {
        self.label.marks = marks;
    }

    /// Records a request, and adds `marks` to those that it needs itself. The entry is vacant.
    #[inline(always)]
    pub(in crate::queue) fn fill(&mut self, id: u64, held: Held<'_>, mut marks: Marks) {
        let is_list;
        (self.held, is_list) = held.into_parts();
        marks.set(Marks::LIST, is_list);
        self.id = id;
        if !marks.is_empty() {
            self.set_marks(marks);
        }
    }

    /// Records that its send WQE has `size` bytes. `usual_chunks` is no more than its own.
    #[inline(always)]
    pub(super) fn note_size(&mut self, size: usize, usual_chunks: u8) {
        if size > (usize::from(usual_chunks) + 1) * CHUNK {
            self.label.later_chunks = ((size - 1) / CHUNK) as u8;
        }
    }

    /// # Safety
    ///
    /// The card has finished with its send WQE.
    #[inline(always)]
    pub(super) unsafe fn restamp(&mut self) {
        if self.label.later_chunks != 0 {
            // SAFETY: the caller's contract, and its slot has that many.
            unsafe {
                stamp(
                    self.wqe(),
                    mem::replace(&mut self.label.later_chunks, self.usual_chunks).into(),
                )
            };
        }
    }

    /// # Safety
    ///
    /// Its request is outstanding.
    #[inline(always)]
    pub(super) unsafe fn holds_something(&self) -> bool {
        let is_list = self.marks().contains(Marks::LIST);
        // SAFETY: the caller's contract.
        !ManuallyDrop::new(unsafe { Held::from_parts(self.held, is_list) }).is_empty()
    }

    /// # Safety
    ///
    /// As for [`take`](Self::take), and it holds no list.
    #[inline(always)]
    pub(super) unsafe fn take_plain<'c>(&self) -> Retired<'c> {
        // SAFETY: the caller's contract.
        Retired { id: self.id, held: unsafe { Held::from_parts(self.held, false) } }
    }

    /// Vacates it.
    ///
    /// # Safety
    ///
    /// Its request is outstanding, and the card has finished with it. The caller counts it as retired.
    #[inline(always)]
    pub(in crate::queue) unsafe fn take<'c>(&mut self) -> Retired<'c> {
        let is_list = self.marks().contains(Marks::LIST);
        self.set_marks(Marks::empty());
        // SAFETY: the caller's contract, and the mark tells what it holds.
        Retired { id: self.id, held: unsafe { Held::from_parts(self.held, is_list) } }
    }
}
