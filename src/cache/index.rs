//! Finding entries by address.
//!
//! An entry is filed once, under the granule that it starts in, at the finest level whose granules
//! are as large as it is. So whatever overlaps a byte is in one of two buckets at each level. In
//! front of that, hints remember which entry served a page last.
//!
//! An interval tree would do the same job, but walking and rebalancing one takes longer than
//! everything else that a miss does.

use core::cell::Cell;
use core::iter;
use core::ops::{ControlFlow, Range};

use super::entry::{Entries, Entry, Id, Request};

/// log2 of the finest granule, and of how much larger each next one is.
const FINEST: u32 = 12;
const STEP: u32 = 3;
const LEVELS: u32 = (u64::BITS - FINEST) / STEP;

/// A hint is an id, and above it some bits of the hash that it is for.
pub(super) const ID_BITS: u32 = 22;
const ID_MASK: u32 = (1 << ID_BITS) - 1;

/// The newer and the older hint for hashes that agree in their top bits.
pub(super) type HintPair = [Cell<u32>; 2];

/// Multiplies by 2⁶⁴ over the golden ratio, which spreads evenly spaced keys evenly.
#[inline(always)]
fn hash(key: u64) -> u64 {
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// The place in a table of `len` that the top bits of `hash` pick: a fraction below one, times `len`.
#[inline(always)]
fn pick(len: usize, hash: u64) -> usize {
    ((u128::from(hash) * len as u128) >> u64::BITS) as usize
}

pub(super) struct Index<'s> {
    hints: &'s [HintPair],
    buckets: &'s [Cell<Id>],
    /// A bit for each level that has entries, and how many those are.
    levels: Cell<u32>,
    populations: [Cell<u32>; u32::BITS as usize],
}

impl<'s> Index<'s> {
    /// # Safety
    ///
    /// Both tables are zeroed, not empty and shorter than 2³².
    pub(super) unsafe fn new(hints: &'s [HintPair], buckets: &'s [Cell<Id>]) -> Self {
        Self { hints, buckets, levels: Cell::new(0), populations: Default::default() }
    }

    /// The hints for a request, and the bits that tell its own from another's.
    #[inline(always)]
    fn hints(&self, request: Request) -> (&HintPair, u32) {
        let exact = request.start ^ request.len.rotate_left(40) ^ request.offer().rotate_left(56);
        let hash = hash(if request.is_exact() { exact } else { request.start >> FINEST });
        // SAFETY: the table is not empty, so the place lies in it.
        (unsafe { self.hints.get_unchecked(pick(self.hints.len(), hash)) }, hash as u32 & !ID_MASK)
    }

    /// The entry that most likely serves `request`; it may be any.
    #[inline(always)]
    pub(super) fn guess(&self, request: Request) -> Id {
        let ([newer, older], tag) = self.hints(request);
        let (newer, older) = (newer.get(), older.get());
        Id(core::hint::select_unpredictable(newer ^ tag <= ID_MASK, newer, older) & ID_MASK)
    }

    #[inline]
    pub(super) fn remember(&self, request: Request, id: Id) {
        let ([newer, older], tag) = self.hints(request);
        let displaced = newer.replace(tag | id.0);
        if displaced ^ tag > ID_MASK {
            older.set(displaced);
        }
    }

    #[inline]
    fn bucket_for(&self, hash: u64) -> u32 {
        pick(self.buckets.len(), hash) as u32
    }

    #[inline]
    fn bucket(&self, bucket: u32) -> &Cell<Id> {
        // SAFETY: it is zero or from `bucket_for`, and the table is not empty.
        unsafe { self.buckets.get_unchecked(bucket as usize) }
    }

    #[inline(always)]
    pub(super) fn insert(&self, id: Id, entry: &Entry) {
        let level = level_for(entry.len.get());
        let bucket = self.bucket_for(granule_hash(level, entry.start.get() >> shift(level)));
        entry.level.set(level);
        entry.bucket.set(bucket);
        entry.next.set(self.bucket(bucket).replace(id));
        self.population(level).update(|count| count + 1);
        self.levels.update(|levels| levels | 1 << level);
    }

    /// Takes an entry out, so that it serves no more requests.
    #[inline(always)]
    pub(super) fn remove(&self, entries: &Entries<'s>, id: Id) {
        let entry = entries.get(id);
        if entry.offer.replace(0) == 0 {
            return;
        }
        let mut links = iter::successors(Some(self.bucket(entry.bucket.get())), |link| {
            link.get().some().map(|id| &entries.get(id).next)
        });
        if let Some(link) = links.find(|link| link.get() == id) {
            link.set(entry.next.get());
        }
        let level = entry.level.get();
        self.population(level).update(|count| count - 1);
        if self.population(level).get() == 0 {
            self.levels.update(|levels| levels & !(1 << level));
        }
    }

    #[inline]
    fn population(&self, level: u32) -> &Cell<u32> {
        &self.populations[level as usize % self.populations.len()]
    }

    /// Shows `visit` the entries that overlap `range`, which is not empty, until it breaks. It may
    /// remove the entry that it is shown, and may be shown one twice.
    #[inline]
    pub(super) fn overlaps<T>(
        &self,
        entries: &Entries<'s>,
        range: Range<u64>,
        mut visit: impl FnMut(Id, &'s Entry) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        let mut offer = |id, entry: &'s Entry| {
            if entry.overlaps(&range) { visit(id, entry) } else { ControlFlow::Continue(()) }
        };
        let mut levels = self.levels.get();
        while levels != 0 {
            // The coarsest first: an entry that covers a long range is then found at once.
            let level = levels.ilog2();
            levels ^= 1 << level;
            let first = range.start.saturating_sub((1 << shift(level)) - 1) >> shift(level);
            let end = ((range.end - 1) >> shift(level)) + 1;
            if end - first > self.buckets.len() as u64 {
                let mut indexed = entries.ids().filter(|&id| entries.get(id).is_indexed());
                return indexed.try_for_each(|id| offer(id, entries.get(id)));
            }
            let (mut key, end) = (granule_hash(level, first), granule_hash(level, end));
            while key != end {
                let mut next = self.bucket(self.bucket_for(key)).get();
                while let Some(id) = next.some() {
                    next = entries.get(id).next.get();
                    offer(id, entries.get(id))?;
                }
                key = key.wrapping_add(hash(1));
            }
        }
        ControlFlow::Continue(())
    }

    /// Any entry that overlaps `range` and is `wanted`.
    #[inline]
    pub(super) fn find(
        &self,
        entries: &Entries<'s>,
        range: Range<u64>,
        mut wanted: impl FnMut(&Entry) -> bool,
    ) -> Option<Id> {
        let stop_at = |id, entry: &Entry| {
            if wanted(entry) { ControlFlow::Break(id) } else { ControlFlow::Continue(()) }
        };
        self.overlaps(entries, range, stop_at).break_value()
    }
}

/// That of the next granule is `hash(1)` more, and no two of a level are the same.
#[inline]
fn granule_hash(level: u32, granule: u64) -> u64 {
    hash(granule + (u64::from(level) << (u64::BITS - FINEST)))
}

#[inline]
fn shift(level: u32) -> u32 {
    FINEST + STEP * level
}

/// The level for an entry of `len` bytes. No memory is larger than the coarsest granule, 2⁶² bytes.
#[inline]
fn level_for(len: u64) -> u32 {
    let bits = (len.wrapping_sub(1) | ((1 << FINEST) - 1)).ilog2() + 1;
    (bits - FINEST).div_ceil(STEP).min(LEVELS - 1)
}
