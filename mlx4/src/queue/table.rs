//! The slots that an owner keeps its queues in, found by handle or by queue pair number.

use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, Ordering};
use core::{fmt, mem};

use uverbs::Error;
use uverbs::sys::Pages;

use super::cq::CompletionQueue;
use super::qp::QueuePair;

/// Ends a chain. No table is that large, so looking it up finds nothing.
const END: u32 = u32::MAX;

/// Shared by all owners, so that none takes another's handle for its own.
static NEXT_GENERATION: AtomicU32 = AtomicU32::new(0);

/// Room for one completion queue or one queue pair.
///
/// ```
/// let slots = [const { mlx4::QueueSlot::new() }; 8];
/// ```
#[repr(C, align(64))]
pub struct QueueSlot {
    generation: u32,
    /// The slots double as a hash table: the first queue pair whose number hashes to this index.
    bucket: u32,
    /// The next queue pair in the same bucket, or the next vacant slot.
    next: u32,
    queue: Queue,
}

#[allow(clippy::large_enum_variant, reason = "there is no heap to box a variant in")]
#[repr(u8)]
enum Queue {
    Vacant,
    Completion(CompletionQueue),
    Pair(QueuePair),
}

// SAFETY: its pointers lead to pages that only the slot's owner uses, from whichever thread it is on.
unsafe impl Send for QueueSlot {}
// SAFETY: nothing is written through a shared reference.
unsafe impl Sync for QueueSlot {}

impl QueueSlot {
    /// An empty slot.
    pub const fn new() -> Self {
        Self { generation: 0, bucket: END, next: END, queue: Queue::Vacant }
    }
}

impl Default for QueueSlot {
    fn default() -> Self {
        Self::new()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Handle {
    index: u32,
    generation: u32,
}

/// Names a completion queue to its [`Queues`](super::Queues).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cq(Handle);

/// Names a queue pair of any transport to its [`Queues`](super::Queues).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpId(Handle);

impl QpId {
    /// What a completion names when the card named a queue pair that does not exist.
    pub(super) const NONE: Self = Self(Handle { index: END, generation: 0 });

    /// The index of its slot, by which a caller can keep its own state in an array.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.index as usize
    }
}

/// The reliable connected transport (RC).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reliable {}

/// Names a queue pair of transport `T` to its [`Queues`](super::Queues).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Qp<T = Reliable>(QpId, PhantomData<T>);

impl<T> Qp<T> {
    pub(super) fn new(id: QpId) -> Self {
        Self(id, PhantomData)
    }

    /// The same handle without its transport, as completions give it.
    #[inline(always)]
    pub fn id(self) -> QpId {
        self.0
    }
}

impl<T> From<Qp<T>> for QpId {
    #[inline(always)]
    fn from(qp: Qp<T>) -> Self {
        qp.0
    }
}

impl<T> fmt::Debug for Qp<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The slot that the next insertion will fill.
#[derive(Clone, Copy)]
pub(super) struct Vacancy(u32);

impl Vacancy {
    pub(super) fn index(self) -> usize {
        self.0 as usize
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
    fn queue(&self, handle: Handle) -> Option<&Queue> {
        let slot = self.slots.get(handle.index as usize)?;
        (slot.generation == handle.generation).then_some(&slot.queue)
    }

    #[inline(always)]
    fn queue_mut(&mut self, handle: Handle) -> Option<&mut Queue> {
        let slot = self.slot(handle.index)?;
        (slot.generation == handle.generation).then_some(&mut slot.queue)
    }

    #[inline(always)]
    pub(super) fn cq(&self, cq: Cq) -> Option<&CompletionQueue> {
        if let Queue::Completion(queue) = self.queue(cq.0)? { Some(queue) } else { None }
    }

    pub(super) fn cq_mut(&mut self, cq: Cq) -> Option<&mut CompletionQueue> {
        if let Queue::Completion(queue) = self.queue_mut(cq.0)? { Some(queue) } else { None }
    }

    pub(super) fn qp(&self, qp: QpId) -> Option<&QueuePair> {
        if let Queue::Pair(pair) = self.queue(qp.0)? { Some(pair) } else { None }
    }

    #[inline(always)]
    pub(super) fn qp_mut(&mut self, qp: QpId) -> Option<&mut QueuePair> {
        if let Queue::Pair(pair) = self.queue_mut(qp.0)? { Some(pair) } else { None }
    }

    /// The queue pair that a CQE names.
    #[inline(always)]
    pub(super) fn qp_by_number(&mut self, number: u32) -> Option<(QpId, &mut QueuePair)> {
        let mut index = self.slot(number & self.bucket_mask)?.bucket;
        loop {
            let slot = self.slot(index)?;
            if matches!(&slot.queue, Queue::Pair(pair) if pair.number == number) {
                break;
            }
            core::hint::cold_path();
            index = slot.next;
        }
        let QueueSlot { generation, queue: Queue::Pair(pair), .. } = self.slot(index)? else {
            return None;
        };
        Some((QpId(Handle { index, generation: *generation }), pair))
    }

    fn handle_of(&self, index: u32) -> Option<Handle> {
        Some(Handle { index, generation: self.slots.get(index as usize)?.generation })
    }

    pub(super) fn cq_in(&self, index: u32) -> Option<Cq> {
        self.handle_of(index).map(Cq).filter(|&cq| self.cq(cq).is_some())
    }

    pub(super) fn qp_in(&self, index: u32) -> Option<QpId> {
        self.handle_of(index).map(QpId).filter(|&qp| self.qp(qp).is_some())
    }

    pub(super) fn vacancy(&self) -> Result<Vacancy, Error> {
        if self.in_use == self.slots.len() {
            return Err(Error::TableFull { capacity: self.slots.len() });
        }
        Ok(Vacancy(self.first_vacant))
    }

    pub(super) fn insert_cq(&mut self, vacancy: Vacancy, queue: CompletionQueue) -> Cq {
        Cq(self.insert(vacancy, Queue::Completion(queue), END))
    }

    pub(super) fn insert_qp(&mut self, vacancy: Vacancy, pair: QueuePair) -> QpId {
        let bucket = self.slot(pair.number & self.bucket_mask);
        let next = bucket.map_or(END, |slot| mem::replace(&mut slot.bucket, vacancy.0));
        QpId(self.insert(vacancy, Queue::Pair(pair), next))
    }

    fn insert(&mut self, Vacancy(index): Vacancy, queue: Queue, next: u32) -> Handle {
        let generation = NEXT_GENERATION.fetch_add(1, Ordering::Relaxed);
        if let Some(slot) = self.slots.get_mut(index as usize) {
            (slot.generation, slot.queue) = (generation, queue);
            self.first_vacant = mem::replace(&mut slot.next, next);
            self.in_use += 1;
        }
        Handle { index, generation }
    }

    pub(super) fn remove_cq(&mut self, cq: Cq) -> Option<CompletionQueue> {
        self.cq(cq)?;
        if let Queue::Completion(queue) = self.remove(cq.0.index)? { Some(queue) } else { None }
    }

    pub(super) fn remove_qp(&mut self, qp: QpId) -> Option<QueuePair> {
        let bucket = self.qp(qp)?.number & self.bucket_mask;
        let (index, after) = (qp.0.index, self.slot(qp.0.index)?.next);
        let mut link = &mut self.slot(bucket)?.bucket;
        while *link != index {
            let before = *link;
            link = &mut self.slot(before)?.next;
        }
        *link = after;
        if let Queue::Pair(pair) = self.remove(index)? { Some(pair) } else { None }
    }

    fn remove(&mut self, index: u32) -> Option<Queue> {
        let slot = self.slots.get_mut(index as usize)?;
        slot.next = mem::replace(&mut self.first_vacant, index);
        self.in_use -= 1;
        Some(mem::replace(&mut slot.queue, Queue::Vacant))
    }

    /// The rings of every queue that is left. The table is not used again.
    pub(super) fn take_rings(&mut self) -> impl Iterator<Item = Pages> {
        self.slots.iter_mut().filter_map(|slot| {
            match mem::replace(&mut slot.queue, Queue::Vacant) {
                Queue::Vacant => None,
                Queue::Completion(queue) => Some(queue.pages),
                Queue::Pair(pair) => Some(pair.pages),
            }
        })
    }
}
