//! The slots that a context keeps its objects in, and counted references to them.
//!
//! An object ends with its last [`Lease`]. Buffers hold leases on their region, and regions and
//! queue pairs on their protection domain, so handles can be dropped in any order.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicUsize, Ordering, fence};
use core::{fmt, mem};

use spin::Mutex;

use crate::Error;
use crate::buffer::View;
use crate::holdings::Holdings;
use crate::sys::Pages;

/// Room for one protection domain or one memory region.
///
/// ```
/// let slots = [const { uverbs::Slot::new() }; 64];
/// ```
#[derive(Default)]
pub struct Slot {
    pub(crate) view: View,
    leases: AtomicUsize,
    id: SlotId,
    /// Apart from `state`, which another thread may have had locked when this process was forked.
    owner: Mutex<Option<OwnerPointer>>,
    state: Mutex<State>,
}

impl Slot {
    /// An empty slot.
    pub const fn new() -> Self {
        let (owner, state) = (Mutex::new(None), Mutex::new(State::Vacant { next: None }));
        Self { view: View::new(), leases: AtomicUsize::new(0), id: SlotId(0), owner, state }
    }

    /// Counts one lease less, and says whether it was the last.
    fn release(&self) -> bool {
        let last = self.leases.fetch_sub(1, Ordering::Release) == 1;
        fence(Ordering::Acquire);
        last
    }

    /// Takes what the slot holds, so that commands can run with no lock held.
    pub(crate) fn take(&self) -> Holdings {
        match &mut *self.state.lock() {
            State::Leased(holdings) => mem::take(holdings),
            State::Vacant { .. } | State::Orphaned(_) => Holdings::default(),
        }
    }

    /// Takes what the slot holds, if no lease is left to do so.
    pub(crate) fn adopt(&self) -> Option<Holdings> {
        let mut state = self.state.lock();
        let State::Orphaned(holdings) = &mut *state else { return None };
        let holdings = mem::take(holdings);
        *state = State::Vacant { next: None };
        Some(holdings)
    }

    /// Keeps what could not be destroyed when its last lease ended.
    pub(crate) fn orphan(&self, holdings: Holdings) {
        *self.state.lock() = State::Orphaned(holdings);
    }
}

impl fmt::Debug for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Slot").field("leases", &self.leases).finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct SlotId(usize);

enum State {
    Vacant { next: Option<SlotId> },
    Leased(Holdings),
    Orphaned(Holdings),
}

impl Default for State {
    fn default() -> Self {
        Self::Vacant { next: None }
    }
}

/// A context without its type, so that buffers and memory need no type parameter.
pub(crate) trait Owner: Sync {
    /// Whether this process was forked from the one that made the context.
    fn is_inherited(&self) -> bool;

    /// Destroys what `slot` holds, now that its last lease is gone.
    fn reclaim(&self, slot: &Slot);

    /// # Safety
    ///
    /// As for [`Syscalls::free`](crate::sys::Syscalls::free).
    unsafe fn free(&self, pages: Pages);
}

#[derive(Clone, Copy)]
struct OwnerPointer(NonNull<dyn Owner>);

// SAFETY: it stands for a shared reference, and `Owner` is `Sync`.
unsafe impl Send for OwnerPointer {}

pub(crate) struct Table<'s> {
    slots: &'s [Slot],
    free: Mutex<FreeList>,
}

struct FreeList {
    first: Option<SlotId>,
    in_use: usize,
}

impl<'s> Table<'s> {
    pub(crate) fn new(slots: &'s mut [Slot]) -> Self {
        let mut first = None;
        for (index, slot) in slots.iter_mut().enumerate().rev() {
            let state = Mutex::new(State::Vacant { next: first });
            *slot = Slot { id: SlotId(index), state, ..Slot::new() };
            first = Some(slot.id);
        }
        Self { slots, free: Mutex::new(FreeList { first, in_use: 0 }) }
    }

    pub(crate) fn slots(&self) -> &'s [Slot] {
        self.slots
    }

    pub(crate) fn in_use(&self) -> usize {
        self.free.lock().in_use
    }

    pub(crate) fn lease<'c>(&'c self, owner: &'c (dyn Owner + 'c)) -> Result<Lease<'c>, Error> {
        if owner.is_inherited() {
            return Err(Error::Inherited);
        }
        let mut free = self.free.lock();
        let slot = free.first.and_then(|id| self.slots.get(id.0));
        let slot = slot.ok_or(Error::TableFull { capacity: self.slots.len() })?;
        // SAFETY: only the lifetime changes. The pointer is followed only through a `Lease<'c>`.
        *slot.owner.lock() = Some(OwnerPointer(unsafe {
            mem::transmute::<NonNull<dyn Owner + 'c>, NonNull<dyn Owner>>(NonNull::from(owner))
        }));
        let leased = State::Leased(Holdings::default());
        if let State::Vacant { next } = mem::replace(&mut *slot.state.lock(), leased) {
            *free = FreeList { first: next, in_use: free.in_use + 1 };
        }
        slot.leases.store(1, Ordering::Relaxed);
        Ok(Lease { slot })
    }

    pub(crate) fn vacate(&self, slot: &Slot) {
        let mut free = self.free.lock();
        *slot.state.lock() = State::Vacant { next: free.first };
        *free = FreeList { first: Some(slot.id), in_use: free.in_use.saturating_sub(1) };
    }

    /// Ends a hold, and returns its slot if nothing else leases it.
    pub(crate) fn release(&self, hold: Hold) -> Option<&'s Slot> {
        self.slots.get(hold.0.0).filter(|slot| slot.release())
    }
}

/// A counted reference to a slot.
#[derive(Debug)]
pub(crate) struct Lease<'c> {
    pub(crate) slot: &'c Slot,
}

impl Lease<'_> {
    pub(crate) fn is_sole(&self) -> bool {
        self.slot.leases.load(Ordering::Acquire) == 1
    }

    /// Whether this process was forked from the one that made the context.
    pub(crate) fn is_inherited(&self) -> bool {
        let owner = *self.slot.owner.lock();
        // SAFETY: a lease borrows the owner.
        owner.is_some_and(|owner| unsafe { owner.0.as_ref() }.is_inherited())
    }

    /// Counts a batch of leases, which the caller makes or gives up later.
    pub(crate) fn count_more(&self, leases: usize) {
        self.slot.leases.fetch_add(leases, Ordering::Relaxed);
    }

    /// # Safety
    ///
    /// The caller has that many counts apart from this lease's own, and gives them up.
    pub(crate) unsafe fn count_fewer(&self, leases: usize) {
        self.slot.leases.fetch_sub(leases, Ordering::Release);
    }

    /// Its place among the context's slots.
    pub(crate) fn index(&self) -> usize {
        self.slot.id.0
    }

    pub(crate) fn hold(&self) -> Hold {
        Hold(mem::ManuallyDrop::new(self.clone()).slot.id)
    }

    /// Lets `change` work on what the slot holds, with no lock held.
    pub(crate) fn update<T>(&mut self, change: impl FnOnce(&mut Holdings) -> T) -> T {
        let mut changed = self.slot.take();
        let result = change(&mut changed);
        if let State::Leased(holdings) = &mut *self.slot.state.lock() {
            *holdings = changed;
        }
        result
    }
}

impl Clone for Lease<'_> {
    fn clone(&self) -> Self {
        // A 64-bit count that is raised once per call cannot wrap.
        self.count_more(1);
        Self { slot: self.slot }
    }
}

impl Drop for Lease<'_> {
    #[inline]
    fn drop(&mut self) {
        end_lease(self.slot);
    }
}

fn end_lease(slot: &Slot) {
    if !slot.release() {
        return;
    }
    let Some(owner) = *slot.owner.lock() else { return };
    // SAFETY: the lease that just ended borrowed the owner, which so has not moved or died.
    unsafe { owner.0.as_ref() }.reclaim(slot);
}

/// Keeps a protection domain alive for an object that cannot borrow the context.
///
/// It ends with [`Context::release`](crate::Context::release), not on drop.
#[derive(Debug)]
#[must_use = "the protection domain lives until this is released"]
pub struct Hold(SlotId);
