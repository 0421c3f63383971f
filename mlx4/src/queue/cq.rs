//! Completion queues: their rings, and their creation and destruction.

use core::ptr::NonNull;

use uverbs::Error;
use uverbs::abi::{CreateCq, DestroyCq};
use uverbs::sys::{PageRequest, Pages, Syscalls};
use volatile::VolatilePtr;

use super::ring::{Ring, Shape};
use super::{Cq, Queues};
use crate::hw::MASK_24;
use crate::hw::cqe::{Cqe, payload_offset};
use crate::{abi, barrier};

/// The owner bit and the 24-bit consumer index cannot describe a larger ring.
const MAX_CAPACITY: u32 = (1 << 23) - 1;

pub(super) struct CompletionQueue {
    pub(super) ring: CqeRing,
    pub(super) pages: Pages,
    handle: u32,
    response: abi::CreateCqReply,
    /// The completions that its queue pairs can have waiting.
    reserved: u32,
    /// The send and receive queues that complete on it.
    users: u32,
}

/// A ring of CQEs, and the record that tells the card how far they are read.
///
/// The record is also where that index is kept, so the two cannot disagree.
#[derive(Clone, Copy)]
pub(super) struct CqeRing {
    /// Offset so that each slot starts at its entry's [`Cqe`].
    ring: Ring,
    record: NonNull<u32>,
}

impl CqeRing {
    #[inline(always)]
    pub(super) fn consumer_index(self) -> u32 {
        // SAFETY: the record lives as long as the queue, and the card only reads it.
        u32::from_be(unsafe { self.record.read() })
    }

    /// Lets the card overwrite the entries before `index`.
    #[inline(always)]
    pub(super) fn consume_until(self, index: u32) {
        barrier::from_device();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile((index & MASK_24).to_be()) };
    }

    /// Entry number `index`, if the card has written it.
    #[inline(always)]
    pub(super) fn peek(self, index: u32) -> Option<Cqe> {
        let cqe = self.ring.slot(index).cast::<Cqe>();
        // SAFETY: the slot holds a CQE, whose last byte the card writes last.
        let owner_opcode = unsafe {
            VolatilePtr::new(NonNull::new_unchecked(&raw mut (*cqe.as_ptr()).owner_opcode))
        }
        .read();
        if (owner_opcode & Cqe::OWNER == 0) != (Cqe::owner_at(index, self.ring.slots()) == 0) {
            return None;
        }
        barrier::from_device();
        // SAFETY: the card leaves the entry alone until the consumer index has passed it.
        Some(Cqe { owner_opcode, ..unsafe { cqe.read() } })
    }

    fn capacity(self) -> u32 {
        self.ring.slots() - 1
    }

    /// Removes the waiting entries of a queue pair that the card has let go of. The others keep
    /// their order: they move towards the newest, and the consumer index follows.
    fn purge(self, qpn: u32) {
        let first = self.consumer_index();
        let waiting =
            (0..self.capacity()).take_while(|nth| self.peek(first + nth).is_some()).count() as u32;
        let mut removed = 0;
        for index in (first..first + waiting).rev() {
            match self.peek(index) {
                Some(mut cqe) if cqe.qpn() != qpn => {
                    let owner = Cqe::owner_at(index + removed, self.ring.slots());
                    cqe.owner_opcode = cqe.owner_opcode & !Cqe::OWNER | owner;
                    // SAFETY: the target is a waiting entry, which the card leaves alone.
                    unsafe { self.ring.slot(index + removed).cast::<Cqe>().write(cqe) };
                }
                _ => removed += 1,
            }
        }
        barrier::to_device();
        self.consume_until(first + removed);
    }
}

impl CompletionQueue {
    /// Forgets a send or receive queue of `depth` whose queue pair was destroyed.
    pub(super) fn detach(&mut self, qpn: u32, depth: u32) {
        self.ring.purge(qpn);
        self.reserved -= depth;
        self.users -= 1;
    }
}

impl<S: Syscalls> Queues<'_, S> {
    /// Creates a completion queue with room for at least `capacity` completions: the sum of the
    /// depths of the queues that will complete on it.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`], [`Error::TableFull`], or a failed allocation or command.
    pub fn create_cq(&mut self, capacity: u32) -> Result<Cq, Error> {
        let limit = self.context.device().max_cqe.min(MAX_CAPACITY);
        Error::check_limit("the capacity of a completion queue", capacity.into(), limit.into())?;
        let vacancy = self.table.vacancy()?;
        let cqe_size = self.context.provider().cqe_size();
        let shape =
            Shape { slots: (capacity.max(1) + 1).next_power_of_two(), stride: cqe_size as u32 };
        let pages = self.context.allocate_pages(&PageRequest::new(shape.bytes()))?;
        let (start, record) = (pages.bytes.cast::<u8>(), self.fresh_record(vacancy).cast::<u32>());

        let request = CreateCq { cqe: shape.slots - 1, comp_channel: -1, ..CreateCq::default() };
        let private = abi::CreateCq {
            buf_addr: start.expose_provenance().get() as u64,
            db_addr: record.expose_provenance().get() as u64,
        };
        // Zeros would look like completions; the kernel or the firmware sets each entry's owner bit.
        // SAFETY: the ring and the record are freed only once the queue is destroyed.
        let ((reply, response), pages) =
            unsafe { self.create_on(pages, shape.bytes(), &request, &private) }?;
        // SAFETY: each entry has a CQE at that offset, and only the CQE is ever accessed.
        let entries = unsafe { Ring::new(start.add(payload_offset(cqe_size)), shape) };
        let ring = CqeRing { ring: entries, record };
        let queue = CompletionQueue {
            ring,
            pages,
            handle: reply.cq_handle,
            response,
            reserved: 0,
            users: 0,
        };
        Ok(self.table.insert_cq(vacancy, queue))
    }

    fn completion_queue(&self, cq: Cq) -> Result<&CompletionQueue, Error> {
        self.table.cq(cq).ok_or(Error::StaleHandle)
    }

    /// How many completions a queue really has room for.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn cq_capacity(&self, cq: Cq) -> Result<u32, Error> {
        self.completion_queue(cq).map(|queue| queue.ring.capacity())
    }

    /// The private data that the driver sent when a completion queue was created.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn cq_response(&self, cq: Cq) -> Result<abi::CreateCqReply, Error> {
        self.completion_queue(cq).map(|queue| queue.response)
    }

    /// Destroys a completion queue.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::InUse`] while a queue pair completes on it, or a failed
    /// command. The queue then still works, and the call can be repeated.
    pub fn destroy_cq(&mut self, cq: Cq) -> Result<(), Error> {
        let queue = self.completion_queue(cq)?;
        if queue.users != 0 {
            return Err(Error::InUse("queue pairs"));
        }
        // SAFETY: the queue is this owner's, and its pages are freed only after the card has let go.
        unsafe {
            self.context.destroy(&DestroyCq { cq_handle: queue.handle, reserved: 0 })?;
            let queue = self.table.remove_cq(cq).ok_or(Error::StaleHandle)?;
            self.context.backend().free(queue.pages);
        }
        Ok(())
    }

    /// Checks that these reservations cannot overrun their queues, and returns the queues' handles.
    pub(super) fn check_cq_room(&self, wanted: [(Cq, u32); 2]) -> Result<[u32; 2], Error> {
        let [send, receive] = wanted.map(|(cq, _)| {
            let queue = self.completion_queue(cq)?;
            let more: u64 = wanted
                .iter()
                .filter(|(other, _)| *other == cq)
                .map(|&(_, depth)| u64::from(depth))
                .sum();
            let what = "the total depth of the queues on this completion queue";
            Error::check_limit(
                what,
                u64::from(queue.reserved) + more,
                queue.ring.capacity().into(),
            )?;
            Ok::<_, Error>(queue.handle)
        });
        Ok([send?, receive?])
    }

    pub(super) fn reserve_cq_room(&mut self, checked: [(Cq, u32); 2]) {
        for (cq, depth) in checked {
            if let Some(queue) = self.table.cq_mut(cq) {
                queue.reserved += depth;
                queue.users += 1;
            }
        }
    }
}
