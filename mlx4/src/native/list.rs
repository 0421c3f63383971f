//! Doubly linked lists that run through the caller's slots.

use super::CardSlot;

/// The index of no slot. Looking it up finds nothing.
pub(super) const NONE: u32 = u32::MAX;

/// A slot's place in one list.
#[derive(Clone, Copy, Debug)]
pub(super) struct Link {
    pub(super) previous: u32,
    pub(super) next: u32,
}

impl Link {
    pub(super) const DETACHED: Self = Self { previous: NONE, next: NONE };
}

/// Which of a slot's links a list uses.
pub(super) type Field = fn(&mut CardSlot) -> &mut Link;

/// The ends of a list.
#[derive(Clone, Copy, Debug)]
pub(super) struct List {
    pub(super) first: u32,
    last: u32,
}

impl List {
    pub(super) const EMPTY: Self = Self { first: NONE, last: NONE };

    pub(super) fn push_front(&mut self, slots: &mut [CardSlot], field: Field, index: u32) {
        self.insert_after(slots, field, NONE, index);
    }

    pub(super) fn push_back(&mut self, slots: &mut [CardSlot], field: Field, index: u32) {
        self.insert_after(slots, field, self.last, index);
    }

    pub(super) fn insert_after(
        &mut self,
        slots: &mut [CardSlot],
        field: Field,
        previous: u32,
        index: u32,
    ) {
        let next = link(slots, field, previous).map_or(self.first, |link| link.next);
        self.join(slots, field, previous, index);
        self.join(slots, field, index, next);
    }

    pub(super) fn remove(&mut self, slots: &mut [CardSlot], field: Field, index: u32) {
        if let Some(&mut Link { previous, next }) = link(slots, field, index) {
            self.join(slots, field, previous, next);
        }
    }

    fn join(&mut self, slots: &mut [CardSlot], field: Field, left: u32, right: u32) {
        *link(slots, field, left).map_or(&mut self.first, |link| &mut link.next) = right;
        *link(slots, field, right).map_or(&mut self.last, |link| &mut link.previous) = left;
    }
}

fn link(slots: &mut [CardSlot], field: Field, index: u32) -> Option<&mut Link> {
    slots.get_mut(index as usize).map(field)
}
