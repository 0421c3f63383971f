//! What a receive and a transmit queue both have: a ring of WQEs, a completion queue of its own, and
//! the buffers that the card holds.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::slice;

use uverbs::abi::CreateCqEx;
use uverbs::sys::{PageRequest, Pages, Placement, Syscalls};
use uverbs::{Error, Hold, Object, Remains};

use crate::hw::uar::CqRecord;
use crate::queue::cq::CompletionQueue;
use crate::queue::cqe_ring::CqeRing;
use crate::queue::ring::{Ring, Shape};
use crate::queue::whole_pages;
use crate::{Context, Pd};

/// What to make room for.
pub(super) struct Plan {
    /// The ring that is used, and where it starts in the `pinned` bytes that the card is given.
    pub(super) ring: Shape,
    pub(super) offset: usize,
    pub(super) pinned: usize,
    /// The most WQEs that are outstanding, and the most buffers that one holds.
    pub(super) depth: u32,
    pub(super) segments: u32,
    pub(super) node: Option<u16>,
}

/// The addresses that the data path works with. A burst copies them, to keep them in registers.
pub(super) struct Places<B> {
    pub(super) wqes: Ring,
    pub(super) cqes: CqeRing,
    /// A row for each slot of the ring, on pages that the card is not given.
    held: NonNull<Option<B>>,
}

impl<B> Clone for Places<B> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B> Copy for Places<B> {}

impl<B> Places<B> {
    /// The buffers of WQE number `index`.
    ///
    /// # Safety
    ///
    /// `segments` is that of the [`Plan`], the rings are open, and nothing else refers to the row.
    #[inline(always)]
    pub(super) unsafe fn row<'a>(self, index: u32, segments: usize) -> &'a mut [Option<B>] {
        let first = self.wqes.position(index) * segments;
        // SAFETY: the caller's contract.
        unsafe { slice::from_raw_parts_mut(self.held.add(first).as_ptr(), segments) }
    }
}

pub(super) struct Rings<'c, S: Syscalls, B> {
    pub(super) places: Places<B>,
    pub(super) segments: usize,
    pub(super) context: &'c Context<'c, S>,
    /// The start of what the card is given, and the doorbell record of a receive ring.
    pub(super) start: NonNull<u8>,
    pub(super) record: NonNull<u32>,
    pub(super) cq_handle: u32,
    pub(super) queue: Option<Object>,
    /// Until the rings are closed.
    owned: Option<(CompletionQueue, Pages, Hold)>,
    buffers: PhantomData<B>,
}

// SAFETY: its pointers lead to pages that only this value uses, from whichever thread it is on.
unsafe impl<S: Syscalls, B: Send> Send for Rings<'_, S, B> {}

impl<'c, S: Syscalls, B> Rings<'c, S, B> {
    /// Everything but the `queue`, which the caller creates and stores.
    pub(super) fn new(pd: &Pd<'c, S>, plan: &Plan) -> Result<Self, Error> {
        const { assert!(align_of::<Option<B>>() <= crate::hw::uar::PAGE_SIZE) };
        let context = pd.context();
        let cq_shape = CompletionQueue::shape(context, plan.depth)?;
        let page_size = context.backend().page_size();
        let records = whole_pages(context, plan.pinned)?;
        let cells = plan.ring.slots as usize * plan.segments as usize;
        let len = cells.saturating_mul(size_of::<Option<B>>()).saturating_add(records + page_size);
        // The records need an address of their own, for the reason given in `Queues::new`.
        let request =
            PageRequest { placement: Placement::Unique, node: plan.node, ..PageRequest::new(len) };
        let pages = context.allocate_pages(&request)?;
        let start = pages.bytes.cast::<u8>();
        // SAFETY: the allocation has room for the ring, a page of records and the rows. It is freed
        // only once the completion queue is destroyed, or if that was never created.
        unsafe {
            let cq_record = start.add(records).cast::<CqRecord>();
            let polled = CreateCqEx { comp_channel: -1, ..CreateCqEx::default() };
            let mut cq =
                match CompletionQueue::create(context, cq_shape, polled, plan.node, cq_record) {
                    Ok(cq) => cq,
                    Err(error) => {
                        context.backend().free(pages);
                        return Err(error);
                    }
                };
            let held = start.add(records + page_size).cast::<Option<B>>();
            (0..cells).for_each(|cell| held.add(cell).write(None));
            let wqes = Ring::new(start.add(plan.offset), plan.ring);
            Ok(Self {
                places: Places { wqes, cqes: cq.cqes.write_record(), held },
                segments: plan.segments as usize,
                context,
                start,
                record: cq_record.add(1).cast(),
                cq_handle: cq.handle,
                queue: None,
                owned: Some((cq, pages, pd.hold())),
                buffers: PhantomData,
            })
        }
    }

    /// Destroys the queue, and hands over the buffers that it held. After a failure it keeps what
    /// the card may still use, and the call can be repeated.
    ///
    /// # Safety
    ///
    /// After a success, the places are not used again.
    pub(super) unsafe fn close(&mut self, mut returned: impl FnMut(B)) -> Result<(), Error> {
        let context = self.context;
        // SAFETY: the objects are this value's, and the memory goes only after the card has let go.
        unsafe {
            self.queue.map_or(Ok(()), |queue| context.destroy_object(queue))?;
            self.queue = None;
            if self.owned.is_none() {
                return Ok(());
            }
            context.destroy_object(Object::Cq(self.cq_handle))?;
            if let Some((cq, pages, pd)) = self.owned.take() {
                for index in 0..self.places.wqes.slots() {
                    let row = self.places.row(index, self.segments);
                    row.iter_mut().filter_map(Option::take).for_each(&mut returned);
                }
                [cq.pages, pages].into_iter().for_each(|pages| context.backend().free(pages));
                context.release(pd);
            }
        }
        Ok(())
    }
}

impl<S: Syscalls, B> Drop for Rings<'_, S, B> {
    fn drop(&mut self) {
        // A forked child has neither the rings nor the right to destroy them.
        if self.context.is_inherited() {
            return;
        }
        // SAFETY: this is the last use. The buffers of a queue that is left stay out for good.
        unsafe {
            let _ = self.close(drop);
            if let Some((cq, pages, pd)) = self.owned.take() {
                let cq = Remains { object: Some(Object::Cq(cq.handle)), pages: Some(cq.pages) };
                self.context
                    .retire([Remains { object: self.queue, pages: Some(pages) }, cq], Some(pd));
            }
        }
    }
}
