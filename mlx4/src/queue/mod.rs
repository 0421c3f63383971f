//! The data path: queues that the CPU and the card share, with no kernel between them.

mod completion;
mod config;
mod connected;
mod cq;
mod cqe_ring;
mod datagram;
mod doorbell;
pub mod ethernet;
mod handle;
mod held;
mod hints;
mod inline;
mod keys;
mod ledger;
mod list;
mod multicast;
mod notify;
mod pair;
mod payload;
mod poll;
mod qp;
mod reader;
mod receive;
mod received;
mod ring;
mod send;
mod sge;
mod shared;
mod srq;
mod stamp;
mod state;
mod table;
mod transport;
#[cfg(test)]
mod wrap_tests;
mod xrc;

use core::fmt;
use core::marker::PhantomData;
use core::mem::ManuallyDrop;
use core::ptr::NonNull;

pub use completion::{Completion, Done};
pub use config::{QpConfig, QpLimits};
pub use cq::CqConfig;
pub use datagram::{Destination, Grh, Source};
pub use handle::{Cq, Qp, QpId, Srq, XrcDomain};
pub use inline::Inline;
pub use list::{BufferList, ListSlot};
pub use payload::{Payload, Pieces};
pub use poll::Completions;
pub use receive::{InlineReceiver, Receiver};
pub use send::Sender;
pub use sge::Sge;
pub use shared::SharedReceiver;
pub use srq::{SrqConfig, SrqStatus};
pub use table::QueueSlot;
pub use transport::{
    Acknowledged, Connected, Datagram, Reliable, Requester, Transport, Unreliable, XrcReceive,
    XrcSend,
};
use uverbs::command::{Command, Private, PrivateReply, PrivateRequest};
use uverbs::sys::{PageRequest, Pages, Placement, Syscalls};
use uverbs::{Buffer, Error};
pub use xrc::Sharing;

use self::doorbell::Doorbell;
use self::table::{Key, Table};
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
    /// A doorbell record for each slot and, on later pages that the card is not given, the table's buckets.
    records: ManuallyDrop<Pages>,
    /// The descriptor of its notifications.
    channel: Option<u32>,
    posted: PhantomData<Buffer<'c>>,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// The most slots that one owner can have.
    pub const MAX_SLOTS: usize = 1 << 20;

    /// An owner with no queues yet. Each queue, XRC domain and multicast membership will take one of `slots`.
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
        let pinned = whole_pages(context, slots.len().max(1) * size_of::<CqRecord>())?;
        let records = context.allocate_pages(&PageRequest {
            placement: Placement::Unique,
            ..PageRequest::new(pinned + Table::bucket_bytes(slots.len()))
        })?;
        Ok(Self {
            context,
            // SAFETY: the pages have room for the buckets, and are freed after the table's last use.
            table: unsafe { Table::new(slots, records.bytes.byte_add(pinned).cast()) },
            doorbell: Doorbell::new(context.provider()),
            records: ManuallyDrop::new(records),
            channel: None,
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

    /// Memory for a ring and, on later pages that the card is not given, for its private part.
    /// Returns where that part starts.
    fn allocate_ring(&self, ring: usize, private: usize) -> Result<(Pages, usize), Error> {
        let pinned = whole_pages(self.context, ring)?;
        Ok((self.context.allocate_pages(&PageRequest::new(pinned + private))?, pinned))
    }

    /// Changes the count of those that use a queue or a domain, if there is one.
    fn count_user<K: Key>(&mut self, key: Option<K>, change: impl FnOnce(&mut K::Value)) {
        key.and_then(|key| self.table.get_mut(key)).map(change);
    }

    /// What cannot be destroyed stays in the table.
    fn destroy_all<K: Key>(&mut self, destroy: impl Fn(&mut Self, K) -> Result<(), Error>) {
        for index in self.table.indices() {
            let _gone_or_kept = self.table.key_in(index).map(|key| destroy(self, key));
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

/// Runs a command that pins the first `pinned` bytes of `pages`, and frees them if it fails.
///
/// # Safety
///
/// As for [`Context::execute_private`]; the pages are this context's.
unsafe fn create_on<S: Syscalls, C: Command>(
    context: &Context<'_, S>,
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
        match context.execute_private(request, private) {
            Ok(replies) => Ok((replies, pages)),
            Err(error) => {
                context.backend().free(pages);
                Err(context.explain_pin_failure(error, pinned as u64))
            }
        }
    }
}

fn whole_pages<S: Syscalls>(context: &Context<'_, S>, len: usize) -> Result<usize, Error> {
    len.checked_next_multiple_of(context.backend().page_size()).ok_or(Error::WildReply("page size"))
}

/// A pointer, as a command carries it.
fn address<T>(pointer: NonNull<T>) -> u64 {
    pointer.expose_provenance().get() as u64
}

impl<S: Syscalls> fmt::Debug for Queues<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Queues").field("slots_in_use", &self.slots_in_use()).finish_non_exhaustive()
    }
}

impl<S: Syscalls> Drop for Queues<'_, S> {
    fn drop(&mut self) {
        // A forked child has neither the rings nor the right to destroy them.
        if self.context.is_inherited() {
            return;
        }
        self.give_up_blueflame();
        self.destroy_all(|queues, qp| {
            queues.leave_all(qp).and_then(|()| queues.destroy_qp(qp, drop))
        });
        self.destroy_all(|queues, srq| queues.destroy_srq(srq, drop));
        self.destroy_all(Self::close_xrc_domain);
        self.destroy_all(Self::destroy_cq);
        let backend = self.context.backend();
        // SAFETY: the descriptor is this owner's.
        self.channel.into_iter().for_each(|channel| unsafe { backend.close(channel) });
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
