//! The data path: queues that the CPU and the card share, with no kernel between them.

mod completion;
mod config;
mod connected;
mod cq;
mod doorbell;
mod inline;
mod keys;
mod ledger;
mod payload;
mod poll;
mod qp;
mod receive;
mod ring;
mod send;
mod table;

use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

pub use completion::{Completion, Done};
pub use config::{QpConfig, QpLimits};
pub use inline::Inline;
pub use payload::{Payload, Pieces, Sge};
pub use poll::Completions;
pub use receive::Receiver;
pub use send::Sender;
pub use table::{Cq, Qp, QpId, QueueSlot, Reliable};
use uverbs::command::{Command, Private, PrivateReply, PrivateRequest};
use uverbs::sys::{PageRequest, Pages, Placement, Syscalls};
use uverbs::{Buffer, Error};

use self::doorbell::Doorbell;
use self::table::Table;
use crate::hw::uar::CqRecord;
use crate::{Context, Mlx4};

type Replies<S, C> = (<C as Command>::Reply, PrivateReply<Mlx4<S>, C>);

/// The one owner of some completion queues and of every queue pair that completes on them.
///
/// Everything takes `&mut self`, so the data path has no lock and no atomic operation. Give each
/// thread an owner of its own; they can share a [`Context`] and its regions.
///
/// Dropping it destroys its queues, and drops the buffers that are still posted.
pub struct Queues<'c, S: Syscalls> {
    context: &'c Context<'c, S>,
    table: Table<'c>,
    doorbell: Doorbell<S::Registers>,
    /// A doorbell record for each slot.
    records: ManuallyDrop<Pages>,
    posted: PhantomData<Buffer<'c>>,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// The most slots that one owner can have.
    pub const MAX_SLOTS: usize = 1 << 20;

    /// An owner with no queues yet. Each completion queue and each queue pair will take one of `slots`.
    ///
    /// It leases one of the context's BlueFlame registers, if one is left.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] above [`MAX_SLOTS`](Self::MAX_SLOTS), or a failed allocation.
    pub fn new(context: &'c Context<'c, S>, slots: &'c mut [QueueSlot]) -> Result<Self, Error> {
        Error::check_limit("the number of slots", slots.len() as u64, Self::MAX_SLOTS as u64)?;
        // Linux remembers a file's pages of records by their address alone. If two processes that
        // share the file used the same one, the card would read one's records for both.
        let len = slots.len().max(1) * size_of::<CqRecord>();
        let records = context.allocate_pages(&PageRequest {
            placement: Placement::Unique,
            ..PageRequest::new(len)
        })?;
        Ok(Self {
            context,
            table: Table::new(slots),
            doorbell: Doorbell::new(context.provider()),
            records: ManuallyDrop::new(records),
            posted: PhantomData,
        })
    }

    /// The context that its queues belong to.
    pub fn context(&self) -> &'c Context<'c, S> {
        self.context
    }

    /// How many of the caller's slots are taken.
    pub fn slots_in_use(&self) -> usize {
        self.table.in_use()
    }

    /// Whether a small request that is posted alone is written straight into the card, which saves
    /// the card a read over PCIe. Importers, and owners beyond the card's registers, cannot do so.
    pub fn has_blueflame(&self) -> bool {
        self.doorbell.has_blueflame()
    }

    /// Rings doorbells from now on, and frees the BlueFlame register for another owner.
    pub fn give_up_blueflame(&mut self) {
        self.doorbell.give_up_blueflame(self.context.provider());
    }

    /// Runs a command that pins the first `pinned` bytes of `pages`, and frees them if it fails.
    ///
    /// # Safety
    ///
    /// As for [`Context::execute_private`]; the pages are this context's.
    unsafe fn create_on<C: Command>(
        &self,
        pages: Pages,
        pinned: usize,
        request: &C,
        private: &PrivateRequest<Mlx4<S>, C>,
    ) -> Result<(Replies<S, C>, Pages), Error>
    where
        Mlx4<S>: Private<C>,
    {
        // SAFETY: the caller's contract, and a command that fails leaves nothing that uses the pages.
        unsafe {
            match self.context.execute_private(request, private) {
                Ok(replies) => Ok((replies, pages)),
                Err(error) => {
                    self.context.backend().free(pages);
                    Err(self.context.explain_pin_failure(error, pinned as u64))
                }
            }
        }
    }

    /// The zeroed doorbell record of a vacant slot.
    fn fresh_record(&mut self, slot: table::Vacancy) -> NonNull<CqRecord> {
        // SAFETY: there is a record for each slot, and no queue has this one.
        unsafe {
            let record = self.records.bytes.cast::<CqRecord>().add(slot.index());
            record.write_volatile(CqRecord::ZERO);
            record
        }
    }
}

impl<S: Syscalls> Drop for Queues<'_, S> {
    fn drop(&mut self) {
        // A forked child has neither the rings nor the right to destroy them.
        if self.context.is_inherited() {
            return;
        }
        self.give_up_blueflame();
        for index in self.table.indices() {
            if let Some(qp) = self.table.qp_in(index) {
                // What cannot be destroyed stays in the table, and is dealt with below.
                let _ = self.destroy_qp(qp, |_, _| {});
            }
        }
        for index in self.table.indices() {
            if let Some(cq) = self.table.cq_in(index) {
                let _ = self.destroy_cq(cq);
            }
        }
        let backend = self.context.backend();
        // SAFETY: the pages are this backend's, and this is their last use by the CPU. They are freed
        // only if no queue is left for the card to use them; posted buffers stay out for good.
        unsafe {
            let records = ManuallyDrop::take(&mut self.records);
            if self.table.in_use() == 0 {
                backend.free(records);
            } else {
                self.table.take_rings().chain([records]).for_each(|pages| backend.abandon(pages));
            }
        }
    }
}
