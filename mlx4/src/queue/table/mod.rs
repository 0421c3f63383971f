//! The slots that an owner keeps its queues in, found by handle.

mod kinds;
mod numbered;

use core::marker::PhantomData;
use core::mem;
use core::ops::Range;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicU32, Ordering};

use uverbs::Error;
use uverbs::sys::Pages;

pub(super) use self::kinds::Key;
use self::kinds::{KINDS, Queue};
pub(super) use self::numbered::{Hint, Number, Numbered};
use super::Cq;
use super::cq::CompletionQueue;
use super::handle::Handle;

/// Ends a chain. No table is that large, so looking it up finds nothing.
const END: u32 = u32::MAX;

/// Shared by all owners, so that none takes another's handle for its own.
static NEXT_GENERATION: AtomicU32 = AtomicU32::new(0);

/// Room for one queue, XRC domain or multicast membership.
///
/// ```
/// let slots = [const { mlx4::QueueSlot::new() }; 8];
/// ```
#[repr(C, align(64))]
pub struct QueueSlot {
    handle: Handle,
    number: Number,
    /// The next queue in the same bucket, or the next vacant slot.
    next: u32,
    queue: Queue,
}

// An even number of cache lines would leave some of the cache's sets to no slot's first line.
static_assertions::const_assert!(size_of::<QueueSlot>() / align_of::<QueueSlot>() % 2 == 1);

// SAFETY: its pointers lead to pages that only the slot's owner uses, from whichever thread it is on.
unsafe impl Send for QueueSlot {}
// SAFETY: nothing is written through a shared reference.
unsafe impl Sync for QueueSlot {}

impl QueueSlot {
    /// An empty slot.
    pub const fn new() -> Self {
        let (handle, number) = (Handle::new(0, 0), Number::NONE);
        Self { handle, number, next: END, queue: Queue::Vacant }
    }
}

impl Default for QueueSlot {
    fn default() -> Self {
        Self::new()
    }
}

/// The slot that the next insertion will fill.
#[derive(Clone, Copy)]
pub(super) struct Vacancy(Handle);

impl Vacancy {
    pub(super) fn index(self) -> usize {
        self.0.index() as usize
    }

    /// What the events of the queue that fills it will name it by.
    pub(super) fn tag(self) -> u64 {
        self.0.tag()
    }
}

pub(super) struct Table<'c> {
    /// Not a reference, so that polling can borrow a completion queue and a queue pair at once.
    slots: NonNull<[QueueSlot]>,
    borrow: PhantomData<&'c mut [QueueSlot]>,
    bytes: usize,
    /// The first queue whose number has each hash. They are apart from the slots, to stay in the cache.
    buckets: NonNull<u32>,
    bucket_mask: u32,
    first_vacant: u32,
    in_use: usize,
}

// SAFETY: it stands for an exclusive reference to slots and buckets, which are both.
unsafe impl Send for Table<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table<'_> {}

impl<'c> Table<'c> {
    /// The bytes that the buckets of so many slots take.
    pub(super) fn bucket_bytes(slots: usize) -> usize {
        slots.next_power_of_two() * size_of::<u32>()
    }

    /// # Safety
    ///
    /// `buckets` has [`bucket_bytes`](Self::bucket_bytes), which are the table's alone while it is used.
    pub(super) unsafe fn new(slots: &'c mut [QueueSlot], buckets: NonNull<u32>) -> Self {
        for (slot, next) in slots.iter_mut().zip(1..) {
            *slot = QueueSlot { handle: Handle::new(next - 1, 0), next, ..QueueSlot::new() };
        }
        let bucket_mask = slots.len().next_power_of_two() as u32 - 1;
        // SAFETY: the caller's contract.
        (0..=bucket_mask).for_each(|hash| unsafe { buckets.add(hash as usize).write(END) });
        let (bytes, slots) = (size_of_val(slots), slots.into());
        Self { slots, bytes, borrow: PhantomData, buckets, bucket_mask, first_vacant: 0, in_use: 0 }
    }

    pub(super) fn in_use(&self) -> usize {
        self.in_use
    }

    pub(super) fn indices(&self) -> Range<u32> {
        0..self.slots.len() as u32
    }

    #[inline(always)]
    fn locate(&self, index: u32) -> Option<NonNull<QueueSlot>> {
        // SAFETY: the index is within the slots.
        ((index as usize) < self.slots.len())
            .then(|| unsafe { self.slots.cast().add(index as usize) })
    }

    #[inline(always)]
    fn slot(&mut self, index: u32) -> Option<&mut QueueSlot> {
        // SAFETY: the table is borrowed exclusively.
        self.locate(index).map(|mut slot| unsafe { slot.as_mut() })
    }

    /// The slot that `handle` names, which holds a value of its kind: see [`KINDS`].
    #[inline(always)]
    fn named(&self, handle: Handle) -> Option<NonNull<QueueSlot>> {
        if handle.offset() >= self.bytes {
            return None;
        }
        // SAFETY: a slot starts there, and the table is borrowed.
        unsafe {
            let slot = self.slots.cast::<QueueSlot>().byte_add(handle.offset());
            ((*slot.as_ptr()).handle.generation == handle.generation).then_some(slot)
        }
    }

    #[inline(always)]
    pub(super) fn get<K: Key>(&self, key: K) -> Option<&K::Value> {
        let slot = self.named(key.handle())?;
        // SAFETY: the table is borrowed, and the slot is of that kind.
        Some(unsafe { K::view(&slot.as_ref().queue).unwrap_unchecked() })
    }

    #[inline(always)]
    pub(super) fn get_mut<K: Key>(&mut self, key: K) -> Option<&mut K::Value> {
        let mut slot = self.named(key.handle())?;
        // SAFETY: the table is borrowed exclusively, and the slot is of that kind.
        Some(unsafe { K::view_mut(&mut slot.as_mut().queue).unwrap_unchecked() })
    }

    /// [`get`](Self::get), for the control path.
    pub(super) fn find<K: Key>(&self, key: K) -> Result<&K::Value, Error> {
        self.get(key).ok_or(Error::StaleHandle)
    }

    pub(super) fn find_mut<K: Key>(&mut self, key: K) -> Result<&mut K::Value, Error> {
        self.get_mut(key).ok_or(Error::StaleHandle)
    }

    /// A completion queue, and the queues that its entries name.
    #[inline(always)]
    pub(super) fn cq_and_numbered(
        &mut self,
        cq: Cq,
    ) -> Option<(&mut CompletionQueue, Numbered<'_, 'c>)> {
        let mut queue = NonNull::from(self.get_mut(cq)?);
        // SAFETY: the table stays borrowed, and `Numbered` makes no reference to a completion queue.
        Some((unsafe { queue.as_mut() }, Numbered(self)))
    }

    /// The handle of what a slot holds, if that is of this kind.
    pub(super) fn key_in<K: Key>(&self, index: u32) -> Option<K> {
        // SAFETY: the table is borrowed.
        let slot = unsafe { self.locate(index)?.as_ref() };
        K::view(&slot.queue).map(|_| K::new(slot.handle))
    }

    pub(super) fn vacancy(&self) -> Result<Vacancy, Error> {
        if self.in_use == self.slots.len() {
            return Err(Error::TableFull { capacity: self.slots.len() });
        }
        let generation = NEXT_GENERATION.fetch_add(KINDS, Ordering::Relaxed);
        Ok(Vacancy(Handle::new(self.first_vacant, generation)))
    }

    pub(super) fn insert<K: Key>(&mut self, vacancy: Vacancy, value: K::Value) -> K {
        self.insert_numbered(vacancy, Number::NONE, value)
    }

    /// Inserts a queue that [`Numbered`] will find. The number is of its kind.
    pub(super) fn insert_numbered<K: Key>(
        &mut self,
        Vacancy(handle): Vacancy,
        number: Number,
        value: K::Value,
    ) -> K {
        let key = K::new(handle);
        let next = self.bucket(number).map_or(END, |first| mem::replace(first, handle.index()));
        if let Some(slot) = self.slot(handle.index()) {
            (slot.handle, slot.number, slot.queue) = (key.handle(), number, K::wrap(value));
            self.first_vacant = mem::replace(&mut slot.next, next);
            self.in_use += 1;
        }
        key
    }

    pub(super) fn remove<K: Key>(&mut self, key: K) -> Result<K::Value, Error> {
        self.find(key)?;
        let index = key.handle().index();
        self.unchain(index);
        let next = mem::replace(&mut self.first_vacant, index);
        self.in_use -= 1;
        let slot = self.slot(index).ok_or(Error::StaleHandle)?;
        (slot.handle.generation, slot.number, slot.next) = (0, Number::NONE, next);
        K::unwrap(mem::replace(&mut slot.queue, Queue::Vacant)).ok_or(Error::StaleHandle)
    }

    fn bucket(&mut self, number: Number) -> Option<&mut u32> {
        // SAFETY: the table is borrowed exclusively.
        (number != Number::NONE).then(|| unsafe { self.bucket_of(number).as_mut() })
    }

    #[inline(always)]
    fn bucket_of(&self, number: Number) -> NonNull<u32> {
        // SAFETY: the mask is below the number of buckets.
        unsafe { self.buckets.add((number.hash() & self.bucket_mask) as usize) }
    }

    fn unchain(&mut self, index: u32) -> Option<()> {
        let QueueSlot { number, next: after, .. } = *self.slot(index)?;
        let mut link = self.bucket(number)?;
        while *link != index {
            let before = *link;
            link = &mut self.slot(before)?.next;
        }
        *link = after;
        Some(())
    }

    /// The rings of every queue that is left. The table is not used again.
    pub(super) fn take_rings(&mut self) -> impl Iterator<Item = Pages> {
        self.indices().filter_map(|index| {
            let slot = self.slot(index)?;
            slot.handle.generation = 0;
            match mem::replace(&mut slot.queue, Queue::Vacant) {
                Queue::CompletionQueue(queue) => Some(queue.pages),
                Queue::QueuePair(pair) => pair.pages,
                Queue::SharedQueue(queue) => Some(queue.pages),
                Queue::Vacant | Queue::Domain(_) | Queue::Membership(_) => None,
            }
        })
    }
}
