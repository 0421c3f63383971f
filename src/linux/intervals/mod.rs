//! Ranges that may overlap, in a balanced tree over slots that the caller supplies.
//!
//! Ranges are kept as they were given, never split or merged, so removing one needs no free slot.

mod balance;
#[cfg(test)]
mod tests;

use core::iter;
use core::num::NonZeroU32;
use core::ops::Range;

use zerocopy::FromZeros;

use crate::Error;

/// Names a range until it is removed. After that it may name a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key(pub(super) NonZeroU32);

impl Key {
    fn index(self) -> usize {
        (self.0.get() - 1) as usize
    }
}

/// A stored range.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Entry<T> {
    /// What removes it.
    pub key: Key,
    /// The range; never empty.
    pub range: Range<u64>,
    /// What was stored with it.
    pub value: T,
}

/// Room for one range. A slot is not touched before it is needed, and zeroed memory is a vacant
/// one, so a large table in fresh pages costs only what it uses.
#[derive(Clone, Copy, Debug, Default, FromZeros)]
pub(super) struct Slot<T> {
    start: u64,
    end: u64,
    /// The largest `end` in this subtree.
    reach: u64,
    /// In a vacant slot, the next vacant one.
    left: Option<NonZeroU32>,
    right: Option<NonZeroU32>,
    /// Of this subtree; zero in a vacant slot.
    height: u8,
    value: T,
}

impl<T> Slot<T> {
    /// An empty slot. `filler` is never returned.
    pub(super) const fn vacant(filler: T) -> Self {
        Self { start: 0, end: 0, reach: 0, left: None, right: None, height: 0, value: filler }
    }

    fn left(&self) -> Option<Key> {
        self.left.map(Key)
    }

    fn right(&self) -> Option<Key> {
        self.right.map(Key)
    }
}

/// A set of half-open ranges with a value each, ordered by start. The same range may be in it many
/// times. Inserting, removing and finding the next overlap each take O(log n).
#[derive(Debug)]
pub(super) struct Intervals<'s, T> {
    slots: &'s mut [Slot<T>],
    root: Option<Key>,
    /// The slot that was vacated last.
    vacated: Option<Key>,
    /// How many slots have ever been used.
    touched: u32,
    len: usize,
}

impl<'s, T: Copy> Intervals<'s, T> {
    /// An empty set. Whatever `slots` held is forgotten.
    pub(super) const fn new(slots: &'s mut [Slot<T>]) -> Self {
        Self { slots, root: None, vacated: None, touched: 0, len: 0 }
    }

    /// How many ranges it holds.
    pub(super) const fn len(&self) -> usize {
        self.len
    }

    /// Adds a range.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`], or [`Error::Invalid`] for an empty range.
    pub(super) fn insert(&mut self, range: Range<u64>, value: T) -> Result<Key, Error> {
        if range.is_empty() {
            return Err(Error::Invalid("the range is empty"));
        }
        let full = Error::TableFull { capacity: self.slots.len() };
        let fresh = NonZeroU32::MIN.checked_add(self.touched).map(Key);
        let key = self.vacated.or(fresh).ok_or(full)?;
        let slot = self.slots.get_mut(key.index()).ok_or(full)?;
        match self.vacated {
            Some(_) => self.vacated = slot.left(),
            None => self.touched = key.0.get(),
        }
        let Range { start, end } = range;
        *slot = Slot { start, end, reach: end, height: 1, ..Slot::vacant(value) };
        self.root = self.attach(self.root, (start, key));
        self.len += 1;
        Ok(key)
    }

    /// Takes a range out. `None` if `key` names none.
    pub(super) fn remove(&mut self, key: Key) -> Option<Entry<T>> {
        let entry = self.get(key)?;
        self.root = self.detach(self.root, (entry.range.start, key));
        let left = self.vacated.replace(key).map(|next| next.0);
        *self.slots.get_mut(key.index())? = Slot { left, ..Slot::vacant(entry.value) };
        self.len -= 1;
        Some(entry)
    }

    /// The range that `key` names.
    pub(super) fn get(&self, key: Key) -> Option<Entry<T>> {
        let (_, slot) = self.node(Some(key))?;
        let live = key.0.get() <= self.touched && slot.height != 0;
        live.then_some(Entry { key, range: slot.start..slot.end, value: slot.value })
    }

    /// The first range that overlaps `range` and comes after `after`. The set may change between
    /// two calls, and `after` need no longer be in it.
    pub(super) fn next_overlap(
        &self,
        range: Range<u64>,
        after: Option<&Entry<T>>,
    ) -> Option<Entry<T>> {
        if range.is_empty() {
            return None;
        }
        let after = after.map(|entry| (entry.range.start, entry.key));
        let first = self.first_ending_past(self.root, range.start, after)?;
        self.get(first).filter(|entry| entry.range.start < range.end)
    }

    /// Every range that overlaps `range`, in order.
    pub(super) fn overlaps(&self, range: Range<u64>) -> impl Iterator<Item = Entry<T>> {
        let first = self.next_overlap(range.clone(), None);
        iter::successors(first, move |last| self.next_overlap(range.clone(), Some(last)))
    }

    /// The first stretch of `within` that no range covers. It takes O(log n) for each step of the
    /// shortest chain of ranges that covers what lies before the gap.
    pub(super) fn next_gap(&self, within: Range<u64>) -> Option<Range<u64>> {
        let mut start = within.start;
        while start < within.end {
            let covered_to = self.reach_from(start);
            if covered_to <= start {
                let next = self.next_overlap(start..within.end, None);
                return Some(start..next.map_or(within.end, |entry| entry.range.start));
            }
            start = covered_to;
        }
        None
    }

    fn node(&self, link: Option<Key>) -> Option<(Key, &Slot<T>)> {
        link.and_then(|key| Some((key, self.slots.get(key.index())?)))
    }

    fn reach(&self, tree: Option<Key>) -> u64 {
        self.node(tree).map_or(0, |(_, slot)| slot.reach)
    }

    /// The largest end among the ranges that start no later than `point`.
    fn reach_from(&self, point: u64) -> u64 {
        let (mut tree, mut reach) = (self.root, 0);
        while let Some((_, slot)) = self.node(tree) {
            if slot.start <= point {
                reach = reach.max(slot.end).max(self.reach(slot.left()));
                tree = slot.right();
            } else {
                tree = slot.left();
            }
        }
        reach
    }

    fn first_ending_past(&self, tree: Option<Key>, point: u64, after: Option<Rank>) -> Option<Key> {
        let (key, slot) = self.node(tree).filter(|(_, slot)| slot.reach > point)?;
        if Some((slot.start, key)) <= after {
            return self.first_ending_past(slot.right(), point, after);
        }
        self.first_ending_past(slot.left(), point, after)
            .or((slot.end > point).then_some(key))
            .or_else(|| self.first_ending_past(slot.right(), point, after))
    }
}

/// A range's place in the order: its start, then its key to tell equal starts apart.
type Rank = (u64, Key);
