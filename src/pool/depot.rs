//! The free buffers of a pool that no cache has.
//!
//! A buffer's start moves when headers are added and stripped, so it is known by the iova of its end.

use core::slice;

use spin::Mutex;

use super::PoolConfig;
use crate::table::Lease;
use crate::{Memory, Slot};

/// It lies in pages that the region's slot holds, so it lasts as long as any buffer.
pub(crate) struct Depot {
    /// The bytes of a buffer and its headroom.
    pub(crate) cell: u32,
    free: Mutex<Stack>,
}

struct Stack {
    /// Room for every buffer of the pool; it follows the depot in memory.
    ends: &'static mut [u64],
    len: usize,
}

impl Depot {
    pub(super) fn bytes_for(count: usize) -> usize {
        size_of::<Self>() + count * size_of::<u64>()
    }

    /// Turns a region that has no buffers into a pool. `memory` is fresh from its context, and has
    /// [`bytes_for`](Self::bytes_for) the count.
    pub(super) fn install(
        region: &mut Lease<'_>,
        memory: Memory<'_>,
        config: &PoolConfig,
        ends: impl Iterator<Item = u64>,
    ) {
        let depot = memory.as_ptr().cast::<Self>();
        // SAFETY: the pages are aligned, zeroed, large enough and ours alone. They are reached only
        // through leases on the slot that holds them from now on.
        unsafe {
            let room = slice::from_raw_parts_mut(depot.add(1).cast().as_ptr(), config.count);
            room.iter_mut().rev().zip(ends).for_each(|(place, end)| *place = end);
            let free = Mutex::new(Stack { ends: room, len: config.count });
            depot.write(Self { cell: (config.headroom + config.size) as u32, free });
        }
        region.update(|holdings| holdings.second.backing = Some(memory.into_backing()));
        region.slot.view.set_depot(depot);
    }

    /// `None` unless the region is a pool, and in a forked child, which does not have the pages.
    pub(super) fn of<'l>(region: &'l Lease<'_>) -> Option<&'l Self> {
        region.slot.view.depot().filter(|_| !region.is_inherited())
    }

    pub(super) fn len(&self) -> usize {
        self.free.lock().len
    }

    fn push(&self, ends: &[u64]) {
        let free = &mut *self.free.lock();
        if let Some(room) = free.ends.get_mut(free.len..free.len + ends.len()) {
            room.copy_from_slice(ends);
            free.len += ends.len();
        }
    }

    fn pop(&self, into: &mut [u64]) -> usize {
        let free = &mut *self.free.lock();
        let count = into.len().min(free.len);
        free.len -= count;
        into.iter_mut().zip(free.ends.iter().skip(free.len)).take(count).for_each(|(to, end)| {
            *to = *end;
        });
        count
    }
}

/// Takes as many buffers as there are and `into` has room for, and counts a lease for each.
pub(super) fn withdraw(region: &Lease<'_>, into: &mut [u64]) -> usize {
    let count = Depot::of(region).map_or(0, |depot| depot.pop(into));
    region.count_more(count);
    count
}

/// Undoes [`withdraw`].
///
/// # Safety
///
/// The caller owns these buffers of the pool and their leases, apart from `region`, and gives them up.
pub(super) unsafe fn deposit(region: &Lease<'_>, ends: &[u64]) {
    if let Some(depot) = Depot::of(region) {
        depot.push(ends);
    }
    // SAFETY: the caller's contract.
    unsafe { region.count_fewer(ends.len()) };
}

/// Ends a buffer: returns it to its pool if it has one, and ends its lease.
///
/// # Safety
///
/// The caller owns the buffer that ends at `end` and its lease on `slot`, and gives them up.
#[cold]
pub(crate) unsafe fn recover(slot: &Slot, end: u64) {
    let region = Lease { slot };
    if let Some(depot) = Depot::of(&region) {
        depot.push(&[end]);
    }
}
