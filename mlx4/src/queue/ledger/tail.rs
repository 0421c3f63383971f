//! The tail of a ledger, where requests retire.
//!
//! The more that is known of a request, the less its retiring costs. An *ordinary* one changes no key.
//! A *plain* one has no list either, and a *short* one also has no chunks to stamp.

use core::ptr::NonNull;

use super::entry::Label;
use super::{Entry, Ledger, Marks, Retired};
use crate::hw::U16;
use crate::hw::cqe::Cqe;
use crate::queue::received;

impl Ledger {
    /// The oldest request's entry, or the end of a lap, or nothing.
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
    pub(in crate::queue) fn oldest_is_plain(&self) -> bool {
        self.oldest().is_some_and(|entry| entry.marks().is_empty())
    }

    /// Whether it also has this index, and a WQE of one chunk.
    #[inline(always)]
    pub(in crate::queue) fn oldest_is_short_at(&self, index: U16) -> bool {
        let expected = Label::short(index) ^ self.tail_label;
        self.oldest().is_some_and(|entry| entry.label.bits() == expected)
    }

    /// Whether the oldest request has no marks but that of a list.
    #[inline(always)]
    pub(in crate::queue) fn oldest_is_ordinary(&self) -> bool {
        self.oldest().is_some_and(|entry| Marks::LIST.contains(entry.marks()))
    }

    /// # Safety
    ///
    /// The oldest request [is ordinary](Self::oldest_is_ordinary).
    #[inline(always)]
    pub(in crate::queue) unsafe fn oldest_holds_something(&self) -> bool {
        // SAFETY: the caller's contract.
        unsafe { self.at(self.tail).holds_something() }
    }

    /// How many requests lie before the one with this index, if that is outstanding.
    #[inline(always)]
    pub(in crate::queue) fn requests_before(&self, index: U16) -> Option<u16> {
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
    pub(in crate::queue) unsafe fn retire_short<'c>(&mut self) -> Retired<'c> {
        // SAFETY: the caller's contract.
        unsafe { self.pass().take_plain() }
    }

    /// Retires the oldest request.
    ///
    /// # Safety
    ///
    /// It [is ordinary](Self::oldest_is_ordinary), and the card has finished with it.
    #[inline(always)]
    pub(in crate::queue) unsafe fn retire_ordinary<'c>(&mut self) -> Retired<'c> {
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
    pub(in crate::queue) unsafe fn retire<'c>(&mut self, succeeded: bool) -> Retired<'c> {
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
    pub(in crate::queue) unsafe fn retire_received<'c>(
        &mut self,
        cqe: &Cqe,
        inline: u32,
    ) -> Retired<'c> {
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
