//! The slots that an owner keeps its queues in, found by handle or by the number in a CQE.

use core::mem;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};

use uverbs::Error;
use uverbs::sys::Pages;

use super::cq::CompletionQueue;
use super::handle::Handle;
use super::multicast::{Membership, MembershipId};
use super::qp::QueuePair;
use super::srq::SharedQueue;
use super::xrc::Domain;
use super::{Cq, QpId, Srq, XrcDomain};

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
    generation: u32,
    /// The slots double as a hash table: the first queue whose number hashes to this index.
    bucket: u32,
    /// What CQEs name its queue by, or [`END`].
    number: u32,
    /// The next queue in the same bucket, or the next vacant slot.
    next: u32,
    queue: Queue,
}

/// A handle, and what it names.
pub(super) trait Key: Copy {
    type Value;

    fn new(handle: Handle) -> Self;
    fn handle(self) -> Handle;
    fn wrap(value: Self::Value) -> Queue;
    fn unwrap(queue: Queue) -> Option<Self::Value>;
    fn view(queue: &Queue) -> Option<&Self::Value>;
    fn view_mut(queue: &mut Queue) -> Option<&mut Self::Value>;
}

macro_rules! contents {
    ($($key:ident => $value:ident,)*) => {
        #[allow(clippy::large_enum_variant, reason = "there is no heap to box a variant in")]
        #[repr(u8)]
        pub(super) enum Queue {
            Vacant,
            $($value($value),)*
        }

        $(impl Key for $key {
            type Value = $value;

            #[inline(always)]
            fn new(handle: Handle) -> Self {
                Self(handle)
            }

            #[inline(always)]
            fn handle(self) -> Handle {
                self.0
            }

            fn wrap(value: $value) -> Queue {
                Queue::$value(value)
            }

            fn unwrap(queue: Queue) -> Option<$value> {
                if let Queue::$value(value) = queue { Some(value) } else { None }
            }

            #[inline(always)]
            fn view(queue: &Queue) -> Option<&$value> {
                if let Queue::$value(value) = queue { Some(value) } else { None }
            }

            #[inline(always)]
            fn view_mut(queue: &mut Queue) -> Option<&mut $value> {
                if let Queue::$value(value) = queue { Some(value) } else { None }
            }
        })*
    };
}

contents! {
    Cq => CompletionQueue,
    QpId => QueuePair,
    Srq => SharedQueue,
    XrcDomain => Domain,
    MembershipId => Membership,
}

// SAFETY: its pointers lead to pages that only the slot's owner uses, from whichever thread it is on.
unsafe impl Send for QueueSlot {}
// SAFETY: nothing is written through a shared reference.
unsafe impl Sync for QueueSlot {}

impl QueueSlot {
    /// An empty slot.
    pub const fn new() -> Self {
        Self { generation: 0, bucket: END, number: END, next: END, queue: Queue::Vacant }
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
        self.0.index as usize
    }

    /// What the events of the queue that fills it will name it by.
    pub(super) fn tag(self) -> u64 {
        self.0.tag()
    }
}

pub(super) struct Table<'c> {
    slots: &'c mut [QueueSlot],
    /// The card numbers queue pairs mostly in sequence, so the low bits are a good hash.
    bucket_mask: u32,
    first_vacant: u32,
    in_use: usize,
}

impl<'c> Table<'c> {
    pub(super) fn new(slots: &'c mut [QueueSlot]) -> Self {
        for (slot, next) in slots.iter_mut().zip(1..) {
            *slot = QueueSlot { next, ..QueueSlot::new() };
        }
        let bucket_mask = slots.len().checked_ilog2().map_or(0, |log| (1 << log) - 1);
        Self { slots, bucket_mask, first_vacant: 0, in_use: 0 }
    }

    pub(super) fn in_use(&self) -> usize {
        self.in_use
    }

    pub(super) fn indices(&self) -> Range<u32> {
        0..self.slots.len() as u32
    }

    #[inline(always)]
    fn slot(&mut self, index: u32) -> Option<&mut QueueSlot> {
        self.slots.get_mut(index as usize)
    }

    #[inline(always)]
    pub(super) fn get<K: Key>(&self, key: K) -> Option<&K::Value> {
        let slot = self.slots.get(key.handle().index as usize)?;
        K::view((slot.generation == key.handle().generation).then_some(&slot.queue)?)
    }

    #[inline(always)]
    pub(super) fn get_mut<K: Key>(&mut self, key: K) -> Option<&mut K::Value> {
        let slot = self.slot(key.handle().index)?;
        K::view_mut((slot.generation == key.handle().generation).then_some(&mut slot.queue)?)
    }

    /// [`get`](Self::get), for the control path.
    pub(super) fn find<K: Key>(&self, key: K) -> Result<&K::Value, Error> {
        self.get(key).ok_or(Error::StaleHandle)
    }

    pub(super) fn find_mut<K: Key>(&mut self, key: K) -> Result<&mut K::Value, Error> {
        self.get_mut(key).ok_or(Error::StaleHandle)
    }

    /// The queue that a CQE names.
    #[inline(always)]
    pub(super) fn by_number<K: Key>(&mut self, number: u32) -> Option<(K, &mut K::Value)> {
        let mut index = self.slot(number & self.bucket_mask)?.bucket;
        loop {
            let slot = self.slot(index)?;
            if slot.number == number {
                break;
            }
            core::hint::cold_path();
            index = slot.next;
        }
        let QueueSlot { generation, queue, .. } = self.slot(index)?;
        Some((K::new(Handle { index, generation: *generation }), K::view_mut(queue)?))
    }

    /// The handle of what a slot holds, if that is of this kind.
    pub(super) fn key_in<K: Key>(&self, index: u32) -> Option<K> {
        let QueueSlot { generation, queue, .. } = self.slots.get(index as usize)?;
        K::view(queue).map(|_| K::new(Handle { index, generation: *generation }))
    }

    pub(super) fn vacancy(&self) -> Result<Vacancy, Error> {
        if self.in_use == self.slots.len() {
            return Err(Error::TableFull { capacity: self.slots.len() });
        }
        let generation = NEXT_GENERATION.fetch_add(1, Ordering::Relaxed);
        Ok(Vacancy(Handle { index: self.first_vacant, generation }))
    }

    pub(super) fn insert<K: Key>(&mut self, vacancy: Vacancy, value: K::Value) -> K {
        self.insert_numbered(vacancy, END, value)
    }

    /// Inserts a queue that [`by_number`](Self::by_number) will find.
    pub(super) fn insert_numbered<K: Key>(
        &mut self,
        Vacancy(handle): Vacancy,
        number: u32,
        value: K::Value,
    ) -> K {
        let next = self.bucket(number).map_or(END, |first| mem::replace(first, handle.index));
        if let Some(slot) = self.slots.get_mut(handle.index as usize) {
            (slot.generation, slot.number, slot.queue) =
                (handle.generation, number, K::wrap(value));
            self.first_vacant = mem::replace(&mut slot.next, next);
            self.in_use += 1;
        }
        K::new(handle)
    }

    pub(super) fn remove<K: Key>(&mut self, key: K) -> Result<K::Value, Error> {
        self.find(key)?;
        let index = key.handle().index;
        self.unchain(index);
        let slot = self.slots.get_mut(index as usize).ok_or(Error::StaleHandle)?;
        (slot.number, slot.next) = (END, mem::replace(&mut self.first_vacant, index));
        self.in_use -= 1;
        K::unwrap(mem::replace(&mut slot.queue, Queue::Vacant)).ok_or(Error::StaleHandle)
    }

    fn bucket(&mut self, number: u32) -> Option<&mut u32> {
        self.slot(number & self.bucket_mask).filter(|_| number != END).map(|slot| &mut slot.bucket)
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
        self.slots.iter_mut().filter_map(|slot| {
            match mem::replace(&mut slot.queue, Queue::Vacant) {
                Queue::CompletionQueue(queue) => Some(queue.pages),
                Queue::QueuePair(pair) => pair.pages,
                Queue::SharedQueue(queue) => Some(queue.pages),
                Queue::Vacant | Queue::Domain(_) | Queue::Membership(_) => None,
            }
        })
    }
}
