//! Finding entries by address.
//!
//! An entry is filed once, under the granule that it starts in, at the finest level whose granules
//! are as large as it is. So whatever overlaps a byte is in one of two buckets at each level. In
//! front of that, hints remember which entry served a page last.
//!
//! An interval tree would do the same job, but walking and rebalancing one takes
//! longer than everything else that a miss does.

use core::cell::Cell;
use core::iter;
use core::ops::{ControlFlow, Range};

use super::entry::{Entries, Entry, Id, Request};

/// log2 of the finest granule, and of how much larger each next one is.
const FINEST: u32 = 12;
const STEP: u32 = 2;
const LEVELS: usize = ((u64::BITS - FINEST) / STEP) as usize;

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

/// The place that the top bits of `hash` pick.
///
/// # Safety
///
/// `table` is not empty, and is shorter than 2³².
#[inline(always)]
unsafe fn pick<T>(table: &[T], hash: u64) -> &T {
    // SAFETY: the product of a fraction below one and the length is below the length.
    unsafe { table.get_unchecked((((hash >> 32) * table.len() as u64) >> 32) as usize) }
}

pub(super) struct Index<'s> {
    hints: &'s [HintPair],
    buckets: &'s [Cell<Id>],
    /// A bit for each level that has entries, and how many those are.
    levels: Cell<u32>,
    populations: [Cell<u32>; LEVELS],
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
        // SAFETY: the contract of `new`.
        (unsafe { pick(self.hints, hash) }, hash as u32 & !ID_MASK)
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
    fn bucket(&self, level: u32, granule: u64) -> &Cell<Id> {
        // SAFETY: the contract of `new`.
        unsafe { pick(self.buckets, hash(granule ^ u64::from(level) << (u64::BITS - FINEST))) }
    }

    #[inline]
    pub(super) fn insert(&self, id: Id, entry: &Entry) {
        let (level, granule) = place(entry);
        entry.next.set(self.bucket(level, granule).replace(id));
        self.count(level, 1);
    }

    /// Takes an entry out, so that it serves no more requests.
    #[inline]
    pub(super) fn remove(&self, entries: &Entries<'s>, id: Id) {
        let entry = entries.get(id);
        if entry.offer.replace(0) == 0 {
            return;
        }
        let (level, granule) = place(entry);
        let mut links = iter::successors(Some(self.bucket(level, granule)), |link| {
            link.get().some().map(|id| &entries.get(id).next)
        });
        if let Some(link) = links.find(|link| link.get() == id) {
            link.set(entry.next.get());
        }
        self.count(level, -1);
    }

    #[inline]
    fn count(&self, level: u32, change: i32) {
        let Some(population) = self.populations.get(level as usize) else { return };
        population.update(|count| count.wrapping_add_signed(change));
        let occupied = u32::from(population.get() != 0);
        self.levels.update(|levels| levels & !(1 << level) | occupied << level);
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
            let overlaps = entry.range().start < range.end && range.start < entry.range().end;
            if overlaps { visit(id, entry) } else { ControlFlow::Continue(()) }
        };
        let mut levels = self.levels.get();
        while levels != 0 {
            let level = levels.trailing_zeros();
            levels &= levels - 1;
            let first = (range.start >> shift(level)).saturating_sub(1);
            let end = ((range.end - 1) >> shift(level)) + 1;
            if end - first > self.buckets.len() as u64 {
                let mut indexed = entries.ids().filter(|&id| entries.get(id).is_indexed());
                return indexed.try_for_each(|id| offer(id, entries.get(id)));
            }
            for granule in first..end {
                let mut next = self.bucket(level, granule).get();
                while let Some(id) = next.some() {
                    next = entries.get(id).next.get();
                    offer(id, entries.get(id))?;
                }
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
        wanted: impl Fn(&Entry) -> bool,
    ) -> Option<Id> {
        let stop_at = |id, entry: &Entry| {
            if wanted(entry) { ControlFlow::Break(id) } else { ControlFlow::Continue(()) }
        };
        self.overlaps(entries, range, stop_at).break_value()
    }
}

#[inline]
fn shift(level: u32) -> u32 {
    FINEST + STEP * level
}

/// An entry's level and granule. No memory is larger than the coarsest granule, 2⁶² bytes.
#[inline]
fn place(entry: &Entry) -> (u32, u64) {
    let bits = u64::BITS - entry.len.get().saturating_sub(1).leading_zeros();
    let level = bits.saturating_sub(FINEST).div_ceil(STEP).min(LEVELS as u32 - 1);
    (level, entry.start.get() >> shift(level))
}
