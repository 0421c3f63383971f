//! What a request holds beyond its entry: more buffers, or a claim on a key.

use core::ptr::NonNull;

use uverbs::{Buffer, Ticket};

use super::Ledger;

/// All zeros unless its request is outstanding and unusual.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Note {
    /// The buffers before the last, and how many of them are handed back already.
    leading: u8,
    returned: u8,
    /// For a request that changes a key: what keeps its slot, and whether it invalidates the key.
    ticket: Option<Ticket>,
    invalidates: bool,
    /// The bytes that were received into those handed back.
    scattered: u32,
}

impl Ledger {
    #[inline(always)]
    pub(in crate::queue) fn has_notes(&self) -> bool {
        self.outstanding_notes != 0
    }

    /// Has every request retire by the path that unusual ones take.
    pub(in crate::queue) fn treat_all_as_unusual(&mut self) {
        self.outstanding_notes += 1;
    }

    #[inline(always)]
    fn note(&mut self, index: u32) -> &mut Note {
        // SAFETY: there is a note for each slot, and zeros are a valid one.
        unsafe { self.notes.add(self.ring.position(index)).as_mut() }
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
    pub(in crate::queue) unsafe fn keep<'c>(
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
    pub(in crate::queue) unsafe fn attach(&mut self, ticket: Ticket, invalidates: bool) {
        *self.note(self.head.wrapping_sub(1)) =
            Note { ticket: Some(ticket), invalidates, ..Note::default() };
        self.outstanding_notes += 1;
    }

    /// The bytes of a receive that went to the buffers which are handed back already.
    #[inline(always)]
    pub(in crate::queue) fn scattered(&mut self, index: u32) -> &mut u32 {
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
    pub(in crate::queue) unsafe fn take_leading<'c>(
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
}
