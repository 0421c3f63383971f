//! Ending entries: to make room, on invalidation, and with the cache.

use core::mem::{self, ManuallyDrop};
use core::ops::{ControlFlow, Range};

use super::Cache;
use super::entry::{Entry, Id};
use crate::abi::DeregMr;
use crate::holdings::{Claim, Object};
use crate::table::Lease;
use crate::{Error, Provider};

impl<'c, P: Provider> Cache<'c, P> {
    /// Forgets every entry that overlaps `bytes`. An idle one is deregistered now, which revokes its
    /// keys; one that is in use, when its last use ends.
    ///
    /// # Errors
    ///
    /// A failed command. That entry is never served again, but its keys work until the call is
    /// repeated and succeeds.
    pub fn invalidate(&self, bytes: *const [u8]) -> Result<(), Error> {
        let start = bytes.addr() as u64;
        self.invalidate_range(start..start.saturating_add(bytes.len() as u64))
    }

    pub(super) fn invalidate_range(&self, range: Range<u64>) -> Result<(), Error> {
        let mut outcome = Ok(());
        if !range.is_empty() {
            if self.counters.has_stranded.take() {
                outcome = self.retry_stranded(&range);
            }
            let _ = self.index.overlaps(&self.entries, range, |id, _| {
                outcome = outcome.and(self.retire(id));
                ControlFlow::<()>::Continue(())
            });
        }
        outcome
    }

    /// Tries again to deregister the entries in `range` that were retired in vain.
    #[cold]
    fn retry_stranded(&self, range: &Range<u64>) -> Result<(), Error> {
        let mut outcome = Ok(());
        for id in self.occupied() {
            let entry = self.entries.get(id);
            if entry.is_indexed() || entry.uses.get() != 0 {
                continue;
            }
            if entry.overlaps(range) {
                outcome = outcome.and(self.retire(id));
            } else {
                self.counters.has_stranded.set(true);
            }
        }
        outcome
    }

    /// Invalidates everything, and tries again where that failed before.
    ///
    /// # Errors
    ///
    /// As for [`invalidate`](Self::invalidate).
    pub fn clear(&self) -> Result<(), Error> {
        self.occupied().map(|id| self.retire(id)).fold(Ok(()), Result::and)
    }

    fn occupied(&self) -> impl Iterator<Item = Id> {
        self.entries.ids().filter(|&id| self.entries.get(id).len.get() != 0)
    }

    fn retire(&self, id: Id) -> Result<(), Error> {
        self.index.remove(&self.entries, id);
        let entry = self.entries.get(id);
        if entry.uses.get() != 0 {
            return Ok(());
        }
        if !self.has_buffers(entry) {
            return self.discard(id).inspect_err(|_| self.counters.has_stranded.set(true));
        }
        // Its last buffer will end it.
        self.vacate(id);
        Ok(())
    }

    #[cold]
    pub(super) fn retire_released(&self, id: Id) {
        // A drop has nobody to report to. The entry stays, to be evicted.
        let _ = self.retire(id);
    }

    /// Deregisters the entry that has been idle longest, passing over any that cannot go.
    #[inline(never)]
    pub(super) fn evict_oldest(&self) -> Result<(), Error> {
        let (entries, mut failure) = (self.counters.entries.get(), None);
        for id in (0..entries).map_while(|_| self.entries.oldest()) {
            match (self.entries.get(id).uses.get() == 0).then(|| self.discard(id)) {
                Some(Ok(())) => {
                    self.counters.evictions.update(|evictions| evictions.wrapping_add(1));
                    return Ok(());
                }
                None | Some(Err(Error::InUse(_))) => {}
                Some(Err(error)) => failure = Some(error),
            }
            self.entries.renew(id);
        }
        let pinned_bytes = self.counters.pinned_bytes.get();
        Err(failure.unwrap_or(Error::CacheBusy { entries, pinned_bytes }))
    }

    /// Deregisters an entry that has no uses. If that fails, the entry is as it was.
    #[inline(always)]
    pub(super) fn discard(&self, id: Id) -> Result<(), Error> {
        let (context, entry) = (self.pd.context, self.entries.get(id));
        match self.lease_of(entry) {
            // SAFETY: the entry owns both, and has no uses. The mark goes after its registration.
            None => unsafe {
                context.destroy(&DeregMr { mr_handle: entry.handle.get() })?;
                context.unmark(entry.fork_mark());
            },
            Some(mut lease) => context.destroy_now(&mut lease, "buffers")?,
        }
        self.vacate(id);
        Ok(())
    }

    #[inline(always)]
    fn vacate(&self, id: Id) {
        let entry = self.entries.get(id);
        drop(self.lease_of(entry).map(ManuallyDrop::into_inner));
        entry.slot.set(0);
        self.index.remove(&self.entries, id);
        self.counters.entries.update(|entries| entries - 1);
        self.counters.pinned_bytes.update(|pinned| pinned - self.pinned_by(&entry.range()));
        self.entries.vacate(id);
    }

    pub(super) fn has_buffers(&self, entry: &Entry) -> bool {
        self.lease_of(entry).is_some_and(|lease| !lease.is_sole())
    }

    /// The entry's lease, if it has handed its registration to a slot of the context.
    fn lease_of(&self, entry: &Entry) -> Option<ManuallyDrop<Lease<'c>>> {
        let slot = self.pd.context.table.slots().get(entry.slot.get().checked_sub(1)? as usize)?;
        Some(ManuallyDrop::new(Lease { slot }))
    }

    /// Hands the entry's registration to a slot of the context, where it can outlive the cache.
    pub(super) fn lease_for(&self, entry: &Entry) -> Result<ManuallyDrop<Lease<'c>>, Error> {
        if let Some(lease) = self.lease_of(entry) {
            return Ok(lease);
        }
        let context = self.pd.context;
        let mut lease = context.lease().or_else(|full| {
            // Idle entries that have lent buffers before may be what fills the context's table.
            let frees_slot = |id| {
                let other = self.entries.get(id);
                other.uses.get() == 0 && other.slot.get() != 0 && self.discard(id).is_ok()
            };
            if self.occupied().any(frees_slot) { context.lease() } else { Err(full) }
        })?;
        let number = u32::try_from(lease.index() + 1).or(Err(Error::StaleHandle))?;
        let (object, mark) = (Some(Object::Region(entry.handle.get())), entry.fork_mark());
        let claim = Claim { object, mark, pd: Some(self.home.hold()), backing: None };
        lease.update(|holdings| holdings.main = claim);
        let (lkey, iova) = (entry.lkey.get(), entry.start.get());
        lease.slot.view.publish(context.id(), lkey, iova, entry.access(), None);
        entry.slot.set(number);
        Ok(ManuallyDrop::new(lease))
    }
}

impl<P: Provider> Drop for Cache<'_, P> {
    fn drop(&mut self) {
        if self.pd.context.is_inherited() {
            return;
        }
        for id in self.occupied() {
            let entry = self.entries.get(id);
            // A use that is left was forgotten.
            entry.uses.set(0);
            if self.retire(id).is_err() {
                match self.lease_for(entry) {
                    // The slot keeps it for `Context::sweep`.
                    Ok(_) => self.vacate(id),
                    Err(_) => mem::forget(self.home.clone()),
                }
            }
        }
    }
}
