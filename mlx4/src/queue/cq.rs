//! Creating, resizing and destroying completion queues, and keeping them from overrunning.

use core::ptr::NonNull;

use uverbs::abi::{self as verbs, CreateCqEx, ResizeCq};
use uverbs::sys::{PageRequest, Pages, Syscalls};
use uverbs::{Error, Object};

use super::cqe_ring::CqeRing;
use super::reader::Reader;
use super::ring::Shape;
use super::table::Hint;
use super::{Cq, Queues, address, create_on};
use crate::hw::uar::CqRecord;
use crate::{Context, abi};

/// The owner bit and the 24-bit consumer index cannot describe a larger ring.
const MAX_CAPACITY: u32 = (1 << 23) - 1;

/// What a completion queue is to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CqConfig {
    /// The least that it must hold: the sum of the depths of the queues that will complete on it.
    pub capacity: u32,
    /// Whether it can be [armed](Queues::arm).
    pub notifications: bool,
    /// The interrupt vector of those notifications. Linux has several, and the native driver one.
    pub vector: u32,
    /// Whether completions have a [timestamp](super::Completion::timestamp).
    pub timestamps: bool,
}

/// What the data path reads comes first.
#[repr(C)]
pub(super) struct CompletionQueue {
    pub(super) recent: Hint,
    pub(super) cqes: Reader,
    pub(super) has_timestamps: bool,
    /// If it has notifications: one more than those that were taken.
    pub(super) sequence: Option<u32>,
    pub(super) pages: Pages,
    pub(super) handle: u32,
    pub(super) response: abi::CreateCqReply,
    /// The send and receive queues that complete on it.
    users: u32,
}

impl CompletionQueue {
    pub(super) fn shape<S: Syscalls>(
        context: &Context<'_, S>,
        capacity: u32,
    ) -> Result<Shape, Error> {
        let limit = context.device().max_cqe.min(MAX_CAPACITY);
        Error::check_limit("the capacity of a completion queue", capacity.into(), limit.into())?;
        let stride = context.provider().cqe_size() as u32;
        Ok(Shape { slots: (capacity.max(1) + 1).next_power_of_two(), stride })
    }

    /// Creates one of `shape`, with the other settings of `request`.
    ///
    /// # Safety
    ///
    /// `record` is zeroed, and nothing else uses or frees it until the queue is destroyed.
    pub(super) unsafe fn create<S: Syscalls>(
        context: &Context<'_, S>,
        shape: Shape,
        request: CreateCqEx,
        node: Option<u16>,
        record: NonNull<CqRecord>,
    ) -> Result<Self, Error> {
        let request = CreateCqEx { cqe: shape.slots - 1, ..request };
        let pages =
            context.allocate_pages(&PageRequest { node, ..PageRequest::new(shape.bytes()) })?;
        let start = pages.bytes.cast::<u8>();
        let private = abi::CreateCq { buf_addr: address(start), db_addr: address(record) };
        // Zeros would look like completions; the kernel or the firmware sets each entry's owner bit.
        // SAFETY: the ring and the record are freed only once the queue is destroyed.
        let ((reply, response), pages) =
            unsafe { create_on(context, pages, shape.bytes(), &request, &private) }?;
        // SAFETY: as above.
        let ring = unsafe { CqeRing::new(start, shape, record) };
        Ok(Self {
            cqes: Reader::new(ring, 0),
            recent: Hint::NONE,
            has_timestamps: request.flags & verbs::CQ_FLAGS_TIMESTAMP_COMPLETION != 0,
            sequence: (request.comp_channel >= 0).then_some(1),
            pages,
            handle: reply.base.cq_handle,
            response,
            users: 0,
        })
    }
}

impl<S: Syscalls> Queues<'_, S> {
    /// Creates a completion queue with room for at least `capacity` completions: the sum of the
    /// depths of the queues that will complete on it. [`QpConfig::completions`](super::QpConfig::completions)
    /// gives a queue pair's share.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`], [`Error::TableFull`], or a failed allocation or command.
    pub fn create_cq(&mut self, capacity: u32) -> Result<Cq, Error> {
        self.create_cq_with(&CqConfig { capacity, ..CqConfig::default() })
    }

    /// Creates a completion queue with notifications or timestamps.
    ///
    /// # Errors
    ///
    /// As for [`create_cq`](Self::create_cq).
    pub fn create_cq_with(&mut self, config: &CqConfig) -> Result<Cq, Error> {
        let (shape, vacancy) =
            (CompletionQueue::shape(self.context, config.capacity)?, self.table.vacancy()?);
        let request = CreateCqEx {
            user_handle: vacancy.tag(),
            comp_vector: config.vector,
            comp_channel: if config.notifications { self.channel()?.cast_signed() } else { -1 },
            flags: if config.timestamps { verbs::CQ_FLAGS_TIMESTAMP_COMPLETION } else { 0 },
            ..CreateCqEx::default()
        };
        let record = self.fresh_record(vacancy);
        // SAFETY: the record is this slot's until the queue is destroyed.
        let queue = unsafe { CompletionQueue::create(self.context, shape, request, None, record) }?;
        Ok(self.table.insert(vacancy, queue))
    }

    /// Gives a completion queue room for at least `capacity` completions, while its queues go on
    /// working. Those that wait are kept.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] if the device has no such size, or if its queues could overrun it;
    /// [`Error::StaleHandle`]; or a failed allocation or command. Nothing has changed.
    pub fn resize_cq(&mut self, cq: Cq, capacity: u32) -> Result<(), Error> {
        let (queue, shape) =
            (self.table.find(cq)?, CompletionQueue::shape(self.context, capacity)?);
        let request = ResizeCq { cq_handle: queue.handle, cqe: shape.slots - 1 };
        check_total_depth(queue.cqes.reserved().into(), request.cqe)?;
        // The kernel would report success, and stay on the old ring.
        if request.cqe == queue.cqes.capacity() {
            return Ok(());
        }
        // The card checks that what waits will fit.
        let ring = self.table.find_mut(cq)?.cqes.write_record();
        let pages = self.context.allocate_pages(&PageRequest::new(shape.bytes()))?;
        let start = pages.bytes.cast::<u8>();
        let private = abi::ResizeCq { buf_addr: address(start) };
        // SAFETY: the new ring is freed only once the queue has left it, as it now has the old one.
        unsafe {
            let (_, pages) = create_on(self.context, pages, shape.bytes(), &request, &private)?;
            let queue = self.table.find_mut(cq)?;
            queue.cqes = Reader::new(ring.move_to(start, shape), queue.cqes.reserved());
            self.context.backend().free(core::mem::replace(&mut queue.pages, pages));
        }
        Ok(())
    }

    /// How many completions a queue really has room for.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn cq_capacity(&self, cq: Cq) -> Result<u32, Error> {
        self.table.find(cq).map(|queue| queue.cqes.capacity())
    }

    /// The private data that the driver sent when a completion queue was created.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn cq_response(&self, cq: Cq) -> Result<abi::CreateCqReply, Error> {
        self.table.find(cq).map(|queue| queue.response)
    }

    /// Destroys a completion queue.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::InUse`] while a queue completes on it, or a failed
    /// command. The queue then still works, and the call can be repeated.
    pub fn destroy_cq(&mut self, cq: Cq) -> Result<(), Error> {
        let queue = self.table.find(cq)?;
        if queue.users != 0 {
            return Err(Error::InUse("queue pairs"));
        }
        // SAFETY: the queue is this owner's, and its pages are freed only after the card has let go.
        unsafe {
            self.context.destroy_object(Object::Cq(queue.handle))?;
            let queue = self.table.remove(cq)?;
            self.context.backend().free(queue.pages);
        }
        Ok(())
    }

    /// Checks that these reservations cannot overrun their queues, and returns the queues' handles.
    pub(super) fn check_cq_room<const N: usize>(
        &self,
        wanted: [(Cq, u32); N],
    ) -> Result<[u32; N], Error> {
        let mut handles = [0; N];
        for (handle, (cq, _)) in handles.iter_mut().zip(wanted) {
            let queue = self.table.find(cq)?;
            let depths = wanted.iter().filter(|(other, _)| *other == cq).map(|&(_, depth)| depth);
            check_total_depth(
                depths.chain([queue.cqes.reserved()]).map(u64::from).sum(),
                queue.cqes.capacity(),
            )?;
            *handle = queue.handle;
        }
        Ok(handles)
    }

    pub(super) fn reserve_cq_room(&mut self, checked: impl IntoIterator<Item = (Cq, u32)>) {
        for (cq, depth) in checked {
            self.count_user(Some(cq), |queue| {
                queue.cqes.set_reserved(queue.cqes.reserved() + depth);
                queue.users += 1;
            });
        }
    }

    pub(super) fn release_cq_room(&mut self, reserved: impl IntoIterator<Item = (Cq, u32)>) {
        for (cq, depth) in reserved {
            self.count_user(Some(cq), |queue| {
                queue.cqes.set_reserved(queue.cqes.reserved() - depth);
                queue.users -= 1;
            });
        }
    }
}

fn check_total_depth(depth: u64, capacity: u32) -> Result<(), Error> {
    Error::check_limit(
        "the total depth of the queues on this completion queue",
        depth,
        capacity.into(),
    )
}
