//! The slots that an owner keeps its queues in, found by handle or by the number in a CQE.

use core::marker::PhantomData;
use core::mem;
use core::ops::Range;
use core::ptr::NonNull;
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

/// The low bits of a generation tell the kind of its handle, or are zero in a vacant slot. So a slot
/// whose generation matches a handle holds a value of that kind.
const KINDS: u32 = 8;

/// Shared by all owners, so that none takes another's handle for its own.
static NEXT_GENERATION: AtomicU32 = AtomicU32::new(0);

/// Room for one queue, XRC domain or multicast membership.
///
/// ```
/// let slots = [const { mlx4::QueueSlot::new() }; 8];
/// ```
#[repr(C, align(64))]
pub struct QueueSlot {
    index: u32,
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

    /// The only way to make one, so that it has its kind.
    fn new(handle: Handle) -> Self;
    fn handle(self) -> Handle;
    fn wrap(value: Self::Value) -> Queue;
    fn unwrap(queue: Queue) -> Option<Self::Value>;
    fn view(queue: &Queue) -> Option<&Self::Value>;
    fn view_mut(queue: &mut Queue) -> Option<&mut Self::Value>;
}

macro_rules! contents {
    ($($key:ident => $value:ident = $kind:literal,)*) => {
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
                Self(Handle { generation: handle.generation & !(KINDS - 1) | $kind, ..handle })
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
    Cq => CompletionQueue = 1,
    QpId => QueuePair = 2,
    Srq => SharedQueue = 3,
    XrcDomain => Domain = 4,
    MembershipId => Membership = 5,
}

// SAFETY: its pointers lead to pages that only the slot's owner uses, from whichever thread it is on.
unsafe impl Send for QueueSlot {}
// SAFETY: nothing is written through a shared reference.
unsafe impl Sync for QueueSlot {}

impl QueueSlot {
    /// An empty slot.
    pub const fn new() -> Self {
        Self { index: 0, generation: 0, bucket: END, number: END, next: END, queue: Queue::Vacant }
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
    /// Not a reference, so that polling can borrow a completion queue and a queue pair at once.
    slots: NonNull<[QueueSlot]>,
    borrow: PhantomData<&'c mut [QueueSlot]>,
    /// The card numbers queue pairs mostly in sequence, so the low bits are a good hash.
    bucket_mask: u32,
    first_vacant: u32,
    in_use: usize,
}

// SAFETY: it stands for an exclusive reference to slots, which are both.
unsafe impl Send for Table<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table<'_> {}

impl<'c> Table<'c> {
    pub(super) fn new(slots: &'c mut [QueueSlot]) -> Self {
        for (slot, next) in slots.iter_mut().zip(1..) {
            *slot = QueueSlot { index: next - 1, next, ..QueueSlot::new() };
        }
        let bucket_mask = slots.len().checked_ilog2().map_or(0, |log| (1 << log) - 1);
        Self { slots: slots.into(), borrow: PhantomData, bucket_mask, first_vacant: 0, in_use: 0 }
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
    fn slot_ref(&self, index: u32) -> Option<&QueueSlot> {
        // SAFETY: the table is borrowed.
        self.locate(index).map(|slot| unsafe { slot.as_ref() })
    }

    #[inline(always)]
    fn slot(&mut self, index: u32) -> Option<&mut QueueSlot> {
        // SAFETY: the table is borrowed exclusively.
        self.locate(index).map(|mut slot| unsafe { slot.as_mut() })
    }

    #[inline(always)]
    pub(super) fn get<K: Key>(&self, key: K) -> Option<&K::Value> {
        let slot = self.slot_ref(key.handle().index)?;
        // SAFETY: see `KINDS`.
        (slot.generation == key.handle().generation)
            .then(|| unsafe { K::view(&slot.queue).unwrap_unchecked() })
    }

    #[inline(always)]
    pub(super) fn get_mut<K: Key>(&mut self, key: K) -> Option<&mut K::Value> {
        let slot = self.slot(key.handle().index)?;
        // SAFETY: see `KINDS`.
        (slot.generation == key.handle().generation)
            .then(|| unsafe { K::view_mut(&mut slot.queue).unwrap_unchecked() })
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
        let QueueSlot { generation, queue, .. } = self.slot_ref(index)?;
        K::view(queue).map(|_| K::new(Handle { index, generation: *generation }))
    }

    pub(super) fn vacancy(&self) -> Result<Vacancy, Error> {
        if self.in_use == self.slots.len() {
            return Err(Error::TableFull { capacity: self.slots.len() });
        }
        let generation = NEXT_GENERATION.fetch_add(KINDS, Ordering::Relaxed);
        Ok(Vacancy(Handle { index: self.first_vacant, generation }))
    }

    pub(super) fn insert<K: Key>(&mut self, vacancy: Vacancy, value: K::Value) -> K {
        self.insert_numbered(vacancy, END, value)
    }

    /// Inserts a queue that [`Numbered::get`] will find.
    pub(super) fn insert_numbered<K: Key>(
        &mut self,
        Vacancy(handle): Vacancy,
        number: u32,
        value: K::Value,
    ) -> K {
        let key = K::new(handle);
        let next = self.bucket(number).map_or(END, |first| mem::replace(first, handle.index));
        if let Some(slot) = self.slot(handle.index) {
            (slot.generation, slot.number, slot.queue) =
                (key.handle().generation, number, K::wrap(value));
            self.first_vacant = mem::replace(&mut slot.next, next);
            self.in_use += 1;
        }
        key
    }

    pub(super) fn remove<K: Key>(&mut self, key: K) -> Result<K::Value, Error> {
        self.find(key)?;
        let index = key.handle().index;
        self.unchain(index);
        let next = mem::replace(&mut self.first_vacant, index);
        self.in_use -= 1;
        let slot = self.slot(index).ok_or(Error::StaleHandle)?;
        (slot.generation, slot.number, slot.next) = (0, END, next);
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
        self.indices().filter_map(|index| {
            let slot = self.slot(index)?;
            slot.generation = 0;
            match mem::replace(&mut slot.queue, Queue::Vacant) {
                Queue::CompletionQueue(queue) => Some(queue.pages),
                Queue::QueuePair(pair) => pair.pages,
                Queue::SharedQueue(queue) => Some(queue.pages),
                Queue::Vacant | Queue::Domain(_) | Queue::Membership(_) => None,
            }
        })
    }
}

/// The slot where a search of one table last ended. Whatever has become of it, it can be looked at.
#[derive(Clone, Copy)]
pub(super) struct Hint(NonNull<QueueSlot>);

impl Hint {
    pub(super) const NONE: Self = {
        static UNNUMBERED: QueueSlot = QueueSlot::new();
        Self(NonNull::from_ref(&UNNUMBERED))
    };
}

/// The queues that CQEs name. The table has at least one slot.
pub(super) struct Numbered<'t, 'c>(&'t mut Table<'c>);

impl<'c> Numbered<'_, 'c> {
    #[inline(always)]
    pub(super) fn reborrow(&mut self) -> Numbered<'_, 'c> {
        Numbered(self.0)
    }

    /// The queue that was inserted under `number`. It is found sooner if `hint` last led to it.
    #[inline(always)]
    pub(super) fn get<K: Key>(
        &mut self,
        number: u32,
        hint: &mut Hint,
    ) -> Option<(K, &mut K::Value)> {
        // SAFETY: a hint leads to a slot of this table, or to one that has no number. Only a slot
        // with a number is borrowed.
        unsafe {
            if (*hint.0.as_ptr()).number != number {
                hint.0 = self.search(number)?;
            }
            let QueueSlot { index, generation, queue, .. } = hint.0.as_mut();
            Some((K::new(Handle { index: *index, generation: *generation }), K::view_mut(queue)?))
        }
    }

    #[inline(always)]
    fn search(&self, number: u32) -> Option<NonNull<QueueSlot>> {
        let table = &*self.0;
        // SAFETY: the mask is below the number of slots, and no reference to one is made.
        unsafe {
            let bucket = table.slots.cast::<QueueSlot>().add((number & table.bucket_mask) as usize);
            let mut slot = table.locate((*bucket.as_ptr()).bucket)?;
            while (*slot.as_ptr()).number != number {
                core::hint::cold_path();
                slot = table.locate((*slot.as_ptr()).next)?;
            }
            Some(slot)
        }
    }

    /// The shared queue that a queue pair names. It cannot be destroyed before the pair, so the slot
    /// is still its own.
    #[inline(always)]
    pub(super) fn shared_by(&mut self, pair: QpId) -> Option<&mut SharedQueue> {
        let srq = self.0.get(pair)?.shared?;
        self.0.get_mut(srq)
    }
}
