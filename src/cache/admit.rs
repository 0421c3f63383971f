//! Making an entry for a request that none serves.

use core::ops::{ControlFlow, Range};
use core::ptr::{self, NonNull};

use super::Cache;
use super::entry::{Entry, Id, Request};
use crate::buffer::check_range;
use crate::memory::Span;
use crate::mr::{Plan, check_request};
use crate::sys::ForkMark;
use crate::{Access, Errno, Error, Provider};

impl<P: Provider> Cache<'_, P> {
    /// The entry for a request that the hints have none for.
    #[inline(never)]
    pub(super) fn find_or_admit(&self, start: u64, len: u64, access: Access) -> Result<Id, Error> {
        let request = Request { start, len, access };
        if let Some(arena) = self.arena {
            check_range(start.wrapping_sub(arena.address()), len, arena.len())?;
            if access.writes() && !arena.writable {
                return Err(Error::ReadOnly);
            }
        }
        check_request(self.pd.context, start, len, access)?;
        // One search finds the entry that serves it, or else whether any could be merged with it.
        let asked = start..start + len;
        let around =
            if request.is_exact() { start..start + 1 } else { with_edges(self.pages(&asked)) };
        let mut has_neighbours = false;
        let found = self.index.find(&self.entries, around, |entry| {
            has_neighbours |= entry.is_spare();
            entry.serves(request)
        });
        let id = match found {
            Some(id) => {
                self.counters.hits.update(|hits| hits.wrapping_add(1));
                id
            }
            None => self.admit(request, asked, has_neighbours)?,
        };
        self.index.remember(request, id);
        Ok(id)
    }

    #[inline(always)]
    fn admit(
        &self,
        request: Request,
        asked: Range<u64>,
        has_neighbours: bool,
    ) -> Result<Id, Error> {
        Error::check_limit("the memory to pin", self.pinned_by(&asked), self.limits.pinned_bytes)?;
        self.counters.misses.update(|misses| misses.wrapping_add(1));
        if has_neighbours
            && !request.is_exact()
            && let Some(id) = self.merge(request, &asked)?
        {
            return Ok(id);
        }
        self.register(request, asked)
    }

    /// An entry for `asked` and some of its neighbours, if one can be made.
    #[inline(never)]
    fn merge(&self, request: Request, asked: &Range<u64>) -> Result<Option<Id>, Error> {
        let merged = self.absorb_neighbours(request, asked.clone());
        if merged == *asked {
            return Ok(None);
        }
        // Next to a neighbour, a part of a page could pass for a whole one.
        // SAFETY: the mark is fresh, and no registration relies on it.
        unsafe { self.pd.context.unmark(self.mark(asked)?) };
        // Linux can refuse a range that spans two mappings, although it took each alone.
        Ok(self.register(request, merged).ok())
    }

    /// Deregisters the idle entries that a new one can stand in for, and returns what it must cover.
    ///
    /// A neighbour is taken in only if it is no larger than the new entry is so far. Otherwise a
    /// walk through memory would pin all that lies behind it again at each step.
    fn absorb_neighbours(&self, request: Request, mut needed: Range<u64>) -> Range<u64> {
        let absorb = |id| {
            let gone = self.discard(id).is_ok();
            self.counters.merges.update(|merges| merges.wrapping_add(gone.into()));
            gone
        };
        let limit = self.limits.merged_bytes.min(self.limits.pinned_bytes);
        loop {
            let size = self.pinned_by(&needed);
            let joins = |entry: &Entry| {
                entry.is_spare()
                    && entry.access() == request.access
                    && !self.has_buffers(entry)
                    && entry.len.get() <= size
                    && self.pinned_by(&hull(&needed, &entry.range())) <= limit
            };
            let Range { start, end } = with_edges(self.pages(&needed));
            let mut edges = [start..start + 1, end - 1..end].into_iter();
            let Some(id) = edges.find_map(|edge| self.index.find(&self.entries, edge, joins))
            else {
                break;
            };
            let grown = hull(&needed, &self.entries.get(id).range());
            if !absorb(id) {
                break;
            }
            needed = grown;
        }
        let pages = self.pages(&needed);
        let _ = self.index.overlaps(&self.entries, pages.clone(), |id, entry| {
            let is_inside = hull(&pages, &entry.range()) == pages;
            if is_inside && entry.is_spare() && request.access.contains(entry.access()) {
                absorb(id);
            }
            ControlFlow::<()>::Continue(())
        });
        needed
    }

    /// Makes room for an entry that covers `needed`, and registers it.
    #[inline(always)]
    fn register(&self, request: Request, needed: Range<u64>) -> Result<Id, Error> {
        let size = self.pinned_by(&needed);
        let id = loop {
            let fits = size <= self.limits.pinned_bytes - self.counters.pinned_bytes.get();
            match self.entries.vacancy().filter(|_| fits) {
                Some(id) => break id,
                None => self.evict_oldest()?,
            }
        };
        let range = if request.is_exact() { needed.clone() } else { self.pages(&needed) };
        let (span, pd_handle) = (self.span(&range)?, self.pd.handle);
        let mark = self.mark(&needed)?;
        let plan = Plan { pd_handle, span, iova: range.start, access: request.access };
        let keys = loop {
            // SAFETY: the home slot holds the memory, or the contract of `new` covers it.
            match unsafe { self.pd.context.reg_mr(&plan) } {
                Ok(registered) => break registered.keys,
                Err(error) => {
                    if let Err(error) = self.relieve(error, size) {
                        // SAFETY: the mark is ours, and nothing was registered.
                        unsafe { self.pd.context.unmark(mark) };
                        return Err(error);
                    }
                }
            }
        };

        // Evictions since then have put other entries ahead of it.
        let id = self.entries.vacancy().unwrap_or(id);
        let entry = self.entries.occupy(id);
        entry.start.set(range.start);
        entry.len.set(range.end - range.start);
        entry.offer.set(request.offer());
        entry.lkey.set(keys.lkey);
        entry.rkey.set(keys.rkey);
        entry.handle.set(keys.handle);
        entry.mark.set(mark.map_or(0, |mark| mark.0.get()));
        self.index.insert(id, entry);
        self.counters.entries.update(|entries| entries + 1);
        self.counters.pinned_bytes.update(|pinned| pinned + size);
        Ok(id)
    }

    /// The backend is shown the bytes, not their pages, so that it can refuse to hide others from a fork.
    #[inline]
    fn mark(&self, needed: &Range<u64>) -> Result<Option<ForkMark>, Error> {
        self.pd.context.mark_for_fork(self.span(needed)?)
    }

    /// Evicts at least `size` bytes if it can, when that may cure the failure to pin as many.
    #[cold]
    fn relieve(&self, error: Error, size: u64) -> Result<(), Error> {
        let Error::Pin { verb, bytes, mut fault, limit } = error else { return Err(error) };
        let before = self.counters.pinned_bytes.get();
        if fault.errno != Errno::ENOMEM || before == 0 || limit.is_some_and(|limit| size > limit) {
            return Err(error);
        }
        self.evict_oldest().map_err(|failure| {
            fault.advice = Some("every entry of the cache is in use; release some");
            if matches!(failure, Error::CacheBusy { .. }) {
                Error::Pin { verb, bytes, fault, limit }
            } else {
                failure
            }
        })?;
        while before - self.counters.pinned_bytes.get() < size && self.evict_oldest().is_ok() {}
        Ok(())
    }

    /// The size of the pages that `range` touches. It is not empty.
    #[inline(always)]
    pub(super) fn pinned_by(&self, range: &Range<u64>) -> u64 {
        (((range.end - 1) | self.in_page) - (range.start & !self.in_page)).saturating_add(1)
    }

    /// Those pages, as far as they may be registered.
    #[inline(always)]
    fn pages(&self, range: &Range<u64>) -> Range<u64> {
        let start = range.start & !self.in_page;
        let end = start.saturating_add(self.pinned_by(range));
        self.arena.map_or(start..end, |arena| {
            start.max(arena.address())..end.min(arena.address() + arena.len())
        })
    }

    #[inline(always)]
    fn span(&self, range: &Range<u64>) -> Result<Span, Error> {
        let start = NonNull::new(ptr::with_exposed_provenance_mut(range.start as usize));
        let start = start.ok_or(Error::Invalid("the range starts in the null page"))?;
        let bytes = NonNull::slice_from_raw_parts(start, (range.end - range.start) as usize);
        Ok(Span { bytes, writable: true, allocated: self.arena.is_some_and(|own| own.allocated) })
    }
}

/// `pages`, and a byte of whatever touches them.
#[inline]
fn with_edges(pages: Range<u64>) -> Range<u64> {
    pages.start.saturating_sub(1)..pages.end.saturating_add(1)
}

fn hull(one: &Range<u64>, other: &Range<u64>) -> Range<u64> {
    one.start.min(other.start)..one.end.max(other.end)
}
