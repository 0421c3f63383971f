//! Handing out runs of MTT entries.
//!
//! Runs are exactly as long as was asked, and kept in address order, so the gaps on both sides of a
//! freed run merge at once. Gaps are filed by size, and a request is cut from the smallest class
//! that must fit it, which saves the large gaps for large requests. Both take constant time.

use super::CardSlot;
use crate::native::list::{Field, Link, List};

/// Each power of two is split into this many classes, as a power of two. So a request is refused
/// only when no gap is an eighth larger than it.
const LOG_STEPS: u32 = 3;
const CLASSES: usize = size_class(u32::MAX) + 1;

const BY_ADDRESS: Field = |slot| &mut slot.extent.by_address;
const BY_GAP: Field = |slot| &mut slot.extent.by_gap;

/// The record of one run and of the gap behind it. Every slot has one, which is independent of the
/// object in that slot.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    start: u32,
    len: u32,
    gap: u32,
    /// Among the runs, or else among the spare records.
    by_address: Link,
    by_gap: Link,
}

impl Extent {
    pub(super) const UNUSED: Self =
        Self { start: 0, len: 0, gap: 0, by_address: Link::DETACHED, by_gap: Link::DETACHED };
}

/// Entries that have been handed out.
#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Run {
    /// The index of the first.
    pub(in crate::native) start: u32,
    record: u32,
}

pub(super) struct MttAllocator {
    runs: List,
    spare: List,
    gaps: [List; CLASSES],
}

impl MttAllocator {
    /// Hands out `len` entries from `start`, in one run fewer than there are slots.
    pub(super) fn new(slots: &mut [CardSlot], start: u32, len: u32) -> Self {
        let mut allocator =
            Self { runs: List::EMPTY, spare: List::EMPTY, gaps: [List::EMPTY; CLASSES] };
        for record in 1..slots.len() as u32 {
            allocator.spare.push_back(slots, BY_ADDRESS, record);
        }
        // An empty run that is never freed, so that every gap lies behind some run.
        if let Some(first) = slots.first_mut() {
            first.extent.start = start;
        }
        allocator.runs.push_front(slots, BY_ADDRESS, 0);
        allocator.set_gap(slots, 0, len);
        allocator
    }

    pub(super) fn allocate(&mut self, slots: &mut [CardSlot], len: u32) -> Option<Run> {
        let (before, roomy) = self.gaps.iter().skip(size_class(len)).find_map(|class| {
            let extent = slots.get(class.first as usize)?.extent;
            (extent.gap >= len).then_some((class.first, extent))
        })?;
        let run = Run { start: roomy.start + roomy.len, record: self.spare.first };
        let extent = &mut slots.get_mut(run.record as usize)?.extent;
        (extent.start, extent.len) = (run.start, len);
        self.spare.remove(slots, BY_ADDRESS, run.record);
        self.runs.insert_after(slots, BY_ADDRESS, before, run.record);
        self.set_gap(slots, before, 0);
        self.set_gap(slots, run.record, roomy.gap - len);
        Some(run)
    }

    pub(super) fn free(&mut self, slots: &mut [CardSlot], run: Run) {
        let extent = |record: u32| slots.get(record as usize).map(|slot| slot.extent);
        let Some(freed) = extent(run.record) else { return };
        let Some(before) = extent(freed.by_address.previous) else { return };
        self.set_gap(slots, run.record, 0);
        self.set_gap(slots, freed.by_address.previous, before.gap + freed.len + freed.gap);
        self.runs.remove(slots, BY_ADDRESS, run.record);
        self.spare.push_front(slots, BY_ADDRESS, run.record);
    }

    fn set_gap(&mut self, slots: &mut [CardSlot], record: u32, gap: u32) {
        let Some(slot) = slots.get_mut(record as usize) else { return };
        let old = core::mem::replace(&mut slot.extent.gap, gap);
        if let Some(class) = self.class_of(old) {
            class.remove(slots, BY_GAP, record);
        }
        if let Some(class) = self.class_of(gap) {
            class.push_front(slots, BY_GAP, record);
        }
    }

    fn class_of(&mut self, gap: u32) -> Option<&mut List> {
        self.gaps.get_mut(size_class(gap)).filter(|_| gap != 0)
    }
}

/// Grows with `len` as a floating-point number with [`LOG_STEPS`] bits of mantissa does.
const fn size_class(len: u32) -> usize {
    let exponent = (len | 1 << LOG_STEPS).ilog2() - LOG_STEPS;
    ((exponent << LOG_STEPS) + (len >> exponent)) as usize
}
