//! What an object ties up until the device lets go of it, and how it is given back.

use core::mem;

use crate::abi::{
    DeallocMw, DeallocPd, DeregMr, DestroyCq, DestroyFlow, DestroyQp, DestroyTable, DestroyWq,
};
use crate::memory::Backing;
use crate::sys::{ForkMark, Pages, Syscalls};
use crate::table::{Hold, Lease, Owner, Slot};
use crate::{Context, Error, Provider};

/// An object in the kernel, by its handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    /// A protection domain.
    Pd(u32),
    /// A memory region.
    Region(u32),
    /// A memory window.
    Window(u32),
    /// A completion queue.
    Cq(u32),
    /// A queue pair.
    Qp(u32),
    /// A work queue.
    Wq(u32),
    /// An indirection table of work queues.
    Table(u32),
    /// A steering rule.
    Flow(u32),
}

/// Something that a provider made and has no handle for any more. See [`Context::retire`].
#[derive(Debug, Default)]
pub struct Remains {
    /// The object, unless it is destroyed already.
    pub object: Option<Object>,
    /// Memory that the device may use until then.
    pub pages: Option<Pages>,
}

/// A kernel object, and the things that must outlive it.
#[derive(Default)]
pub(crate) struct Claim {
    pub(crate) object: Option<Object>,
    pub(crate) backing: Option<Backing>,
    pub(crate) mark: Option<ForkMark>,
    pub(crate) pd: Option<Hold>,
}

/// Everything in a slot.
#[derive(Default)]
pub(crate) struct Holdings {
    pub(crate) main: Claim,
    /// The other side of an unfinished re-registration, or the marker of an export.
    pub(crate) second: Claim,
    /// Importers may be using the objects, so they end only with the file's last close.
    pub(crate) exported: bool,
}

impl<P: Provider> Context<'_, P> {
    /// For providers: [`destroy`](Self::destroy), with the command that `object` needs.
    ///
    /// # Errors
    ///
    /// As for [`destroy`](Self::destroy).
    ///
    /// # Safety
    ///
    /// As for [`destroy`](Self::destroy).
    pub unsafe fn destroy_object(&self, object: Object) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        unsafe {
            match object {
                Object::Pd(pd_handle) => self.destroy(&DeallocPd { pd_handle }),
                Object::Region(mr_handle) => self.destroy(&DeregMr { mr_handle }),
                Object::Window(mw_handle) => self.destroy(&DeallocMw { mw_handle }),
                Object::Cq(cq_handle) => self.destroy(&DestroyCq { cq_handle, reserved: 0 }),
                Object::Qp(qp_handle) => self.destroy(&DestroyQp { qp_handle, reserved: 0 }),
                Object::Wq(wq_handle) => self.destroy(&DestroyWq { wq_handle, comp_mask: 0 }),
                Object::Table(ind_tbl_handle) => {
                    self.destroy(&DestroyTable { ind_tbl_handle, comp_mask: 0 })
                }
                Object::Flow(flow_handle) => {
                    self.destroy(&DestroyFlow { flow_handle, comp_mask: 0 })
                }
            }
        }
    }

    /// Destroys a claim's object and releases what it needed, except its memory.
    pub(crate) fn settle(&self, claim: &mut Claim) -> Result<(), Error> {
        if let Some(object) = claim.object {
            // SAFETY: the claim owns the handle, and no lease that could use the object is left.
            unsafe { self.destroy_object(object) }?;
        }
        claim.object = None;
        // SAFETY: the mark is this backend's, and its registration is gone.
        unsafe { self.unmark(claim.mark.take()) };
        if let Some(pd) = claim.pd.take() {
            // SAFETY: the hold is on a slot of this context.
            unsafe { self.release(pd) };
        }
        Ok(())
    }

    /// Settles both claims. Either may have pinned the other's memory, so none is free before that.
    pub(crate) fn settle_all(&self, holdings: &mut Holdings) -> Result<(), Error> {
        self.settle(&mut holdings.main)?;
        self.settle(&mut holdings.second)
    }

    /// Destroys the object of `lease` ahead of its drop, unless one of its `users` has a lease too.
    pub(crate) fn destroy_now(
        &self,
        lease: &mut Lease<'_>,
        users: &'static str,
    ) -> Result<(), Error> {
        if !lease.is_sole() {
            return Err(Error::InUse(users));
        }
        lease.update(|holdings| self.settle_all(holdings))
    }

    /// Destroys and frees what was in `slot`, or keeps it there if the device may still use it.
    fn dispose(&self, slot: &Slot, mut holdings: Holdings) -> Result<(), Error> {
        let settled = if holdings.exported { Ok(()) } else { self.settle_all(&mut holdings) };
        if holdings.exported || settled.is_err() {
            slot.orphan(holdings);
            return settled;
        }
        // SAFETY: the pages are this backend's, nothing registers them, and no buffer is left.
        holdings.pages().for_each(|pages| unsafe { self.backend().free(pages) });
        let region = slot.view.bound_region().and_then(|index| self.table.slots().get(index));
        slot.view.set_bound_region(None);
        self.table.vacate(slot);
        // If this was a window, its region may have been dropped while the card would not let it go.
        if let Some((region, holdings)) = region.and_then(|slot| Some((slot, slot.adopt()?))) {
            let _kept_for_sweep = self.dispose(region, holdings);
        }
        Ok(())
    }

    /// For a provider's drop: destroys the objects in order, frees their pages and ends the hold.
    ///
    /// What cannot be destroyed takes a slot until [`sweep`](Self::sweep) succeeds. If no slot is
    /// vacant, it lasts until the file's last close.
    ///
    /// # Safety
    ///
    /// All of it is the caller's, is of this context, and is not used again. No other object uses
    /// the pages.
    pub unsafe fn retire(&self, remains: [Remains; 2], pd: Option<Hold>) {
        let [main, second] = remains.map(|Remains { object, pages }| Claim {
            object,
            backing: pages.map(Backing::Allocated),
            ..Claim::default()
        });
        let mut holdings = Holdings { main, second: Claim { pd, ..second }, exported: false };
        match self.lease() {
            Ok(mut lease) => lease.update(|vacant| *vacant = holdings),
            Err(Error::Inherited) => {}
            Err(_) => {
                let end = match self.settle_all(&mut holdings) {
                    Ok(()) => Syscalls::free,
                    Err(_) => Syscalls::abandon,
                };
                // SAFETY: the caller's contract; they are freed only if the device has let go.
                holdings.pages().for_each(|pages| unsafe { end(self.backend(), pages) });
            }
        }
    }

    /// Tries again to destroy the objects that could not be destroyed when they were dropped.
    /// Until then they keep their slots and their memory.
    ///
    /// # Errors
    ///
    /// The first failure. The other objects are still tried.
    pub fn sweep(&self) -> Result<(), Error> {
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        let mut taken = self.slots_in_use();
        loop {
            let orphans = self.table.slots().iter().filter_map(|slot| Some((slot, slot.adopt()?)));
            let outcome = orphans
                .map(|(slot, holdings)| self.dispose(slot, holdings))
                .fold(Ok(()), Result::and);
            // An object may have been refused only because one in a later slot depended on it.
            let before = mem::replace(&mut taken, self.slots_in_use());
            if outcome.is_ok() || taken >= before {
                return outcome;
            }
        }
    }

    /// Gives up the memory of whatever is left when the context closes: exported regions, those
    /// with a forgotten buffer, and those that could not be destroyed. The last close ends them.
    pub(crate) fn abandon_leftovers(&mut self) {
        for slot in self.table.slots() {
            let holdings = slot.adopt().unwrap_or_else(|| slot.take());
            // SAFETY: the pages are this backend's, and nothing borrows the context any more.
            holdings.pages().for_each(|pages| unsafe { self.backend().abandon(pages) });
        }
    }

    /// Ends a [`Pd::hold`](crate::Pd::hold).
    ///
    /// # Safety
    ///
    /// `hold` is on a protection domain of this context.
    pub unsafe fn release(&self, hold: Hold) {
        if let Some(slot) = self.table.release(hold) {
            self.reclaim(slot);
        }
    }
}

impl Holdings {
    pub(crate) fn take_backings(&mut self) -> [Option<Backing>; 2] {
        [&mut self.main, &mut self.second].map(|claim| mem::take(&mut claim.backing))
    }

    fn pages(mut self) -> impl Iterator<Item = Pages> {
        self.take_backings().into_iter().filter_map(|backing| backing?.into_pages())
    }
}

impl<P: Provider> Owner for Context<'_, P> {
    fn is_inherited(&self) -> bool {
        Context::is_inherited(self)
    }

    fn reclaim(&self, slot: &Slot) {
        if !self.is_inherited() {
            // A drop has nobody to report to: on failure the slot keeps everything, for `sweep`.
            let _ = self.dispose(slot, slot.take());
        }
    }

    unsafe fn free(&self, pages: Pages) {
        // A child does not have these pages, and may have mapped something else at their address.
        if !self.is_inherited() {
            // SAFETY: the caller's contract.
            unsafe { self.backend().free(pages) };
        }
    }
}
