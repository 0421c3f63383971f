//! Creating, arming and destroying shared receive queues.

use uverbs::abi::{self as verbs, CreateXsrq, DestroySrq, ModifySrq, QuerySrq};
use uverbs::sys::{Pages, Syscalls};
use uverbs::{Error, Hold};

use super::config::MAX_DEPTH;
use super::ledger::Entry;
use super::ring::{Ring, Shape};
use super::shared::SharedRing;
use super::table::Number;
use super::{Completion, Cq, QpId, Queues, Srq, XrcDomain, create_on};
use crate::hw::MASK_24;
use crate::hw::cqe::Cqe;
use crate::hw::qp::XRC_QPN;
use crate::hw::wqe::DataSegment;
use crate::{Pd, abi};

/// What a shared receive queue is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SrqConfig {
    /// Outstanding receives.
    pub depth: u32,
    /// The least pieces in the list of one.
    pub pieces: u32,
    /// Makes it a queue of that domain, which XRC requests name by its number. Otherwise it serves
    /// the queue pairs that name it in [`QpConfig::shared_receives`](super::QpConfig::shared_receives).
    pub xrc_domain: Option<XrcDomain>,
}

impl Default for SrqConfig {
    fn default() -> Self {
        Self { depth: 256, pieces: 1, xrc_domain: None }
    }
}

/// A shared receive queue, as it was when it was queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SrqStatus {
    /// What an XRC peer passes to [`Sender::to`](super::Sender::to).
    pub number: u32,
    /// What it really takes.
    pub config: SrqConfig,
    /// The limit that it is armed with, or 0.
    pub limit: u32,
}

pub(super) struct SharedQueue {
    pub(super) ring: SharedRing,
    pub(super) pages: Pages,
    pub(super) handle: u32,
    number: u32,
    pub(super) config: SrqConfig,
    pub(super) cq: Cq,
    /// The queue pairs that name it.
    pub(super) users: u32,
    pd: Hold,
}

/// The number of the queue that an XRC receive came from.
#[inline(always)]
pub(super) fn xrc_number_in(cqe: &Cqe) -> Option<u32> {
    (cqe.qpn() & XRC_QPN != 0 && !cqe.is_send()).then(|| cqe.source_qpn())
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Creates a receive queue for many queue pairs to share. Its receives complete on `cq`, which
    /// needs room for its depth once, however many they are.
    ///
    /// # Errors
    ///
    /// As for [`create_qp`](Self::create_qp).
    pub fn create_srq(&mut self, pd: &Pd<'c, S>, cq: Cq, config: &SrqConfig) -> Result<Srq, Error> {
        pd.check_context(self.context)?;
        let device = self.context.device();
        let max_depth = device.max_srq_wr.min(MAX_DEPTH - 1);
        Error::check_limit(
            "the depth of a shared receive queue",
            config.depth.into(),
            max_depth.into(),
        )?;
        let max_pieces = device.max_srq_sge.min(u8::MAX.into());
        Error::check_limit(
            "the number of receive pieces",
            config.pieces.into(),
            max_pieces.into(),
        )?;
        let domain = config.xrc_domain.map(|domain| self.table.find(domain)).transpose()?;
        let reserved = [(cq, config.depth)];
        let [cq_handle] = self.check_cq_room(reserved)?;
        let vacancy = self.table.vacancy()?;

        // The kernel works out the same ring: a link takes one entry of each slot, and one slot stays free.
        let entries = (config.pieces.max(1) + 1).next_power_of_two();
        let slots = (config.depth.max(1) + 1).next_power_of_two();
        let ring = Shape { slots, stride: entries * size_of::<DataSegment>() as u32 };
        let pieces = entries - 1;
        let request = CreateXsrq {
            user_handle: vacancy.tag(),
            srq_type: if domain.is_some() { verbs::SRQT_XRC } else { verbs::SRQT_BASIC },
            pd_handle: pd.handle(),
            max_wr: config.depth.max(1),
            max_sge: config.pieces,
            xrcd_handle: domain.map_or(0, |domain| domain.handle),
            cq_handle,
            ..CreateXsrq::default()
        };
        let (pages, pinned) = self.allocate_ring(ring.bytes(), Entry::bytes_for(slots))?;
        let (start, record) = (pages.bytes.cast::<u8>(), self.fresh_record(vacancy).cast::<u32>());
        // SAFETY: the allocation has room for the ring and its entries.
        let ring = unsafe {
            let (ring, entries) = (Ring::new(start, ring), start.add(pinned).cast());
            SharedRing::new(ring, entries, record, config.depth, pieces)
        };
        let private =
            abi::CreateSrq { buf_addr: super::address(start), db_addr: super::address(record) };
        // SAFETY: the ring and the record are freed only once the queue is destroyed.
        let ((reply, response), pages) =
            unsafe { create_on(self.context, pages, pinned, &request, &private) }?;

        let (handle, number) = (reply.srq_handle, response.srqn & MASK_24);
        let config = SrqConfig { pieces, ..*config };
        let queue =
            SharedQueue { ring, pages, handle, number, config, cq, users: 0, pd: pd.hold() };
        let srq = self.table.insert_numbered(vacancy, Number::of_xrc_queue(number), queue);
        self.reserve_cq_room(reserved);
        self.count_user(config.xrc_domain, |domain| domain.users += 1);
        Ok(srq)
    }

    /// Asks for [`SrqLimitReached`](uverbs::EventKind::SrqLimitReached), once, when fewer than `limit`
    /// receives are left.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::OverLimit`] above its depth, or a failed command.
    pub fn arm_srq(&mut self, srq: Srq, limit: u32) -> Result<(), Error> {
        let queue = self.table.find(srq)?;
        Error::check_limit(
            "the limit of a shared receive queue",
            limit.into(),
            queue.config.depth.into(),
        )?;
        let request = ModifySrq {
            srq_handle: queue.handle,
            attr_mask: verbs::SRQ_LIMIT,
            max_wr: 0,
            srq_limit: limit,
        };
        // SAFETY: the queue is this owner's.
        unsafe { self.context.execute(&request) }
    }

    /// Asks the card about a shared receive queue.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or a failed command.
    pub fn query_srq(&self, srq: Srq) -> Result<SrqStatus, Error> {
        let queue = self.table.find(srq)?;
        // SAFETY: a query changes nothing.
        let reply =
            unsafe { self.context.execute(&QuerySrq { srq_handle: queue.handle, reserved: 0 }) }?;
        Ok(SrqStatus { number: queue.number, config: queue.config, limit: reply.srq_limit })
    }

    /// Destroys a shared receive queue. Its completions and its receives go as in
    /// [`destroy_qp`](Self::destroy_qp).
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a queue pair names it; otherwise as for [`destroy_qp`](Self::destroy_qp).
    pub fn destroy_srq(
        &mut self,
        srq: Srq,
        mut discard: impl FnMut(Completion<'c>),
    ) -> Result<(), Error> {
        let queue = self.table.find(srq)?;
        if queue.users != 0 {
            return Err(Error::InUse("queue pairs"));
        }
        // SAFETY: the queue is this owner's.
        unsafe { self.context.destroy(&DestroySrq { srq_handle: queue.handle, reserved: 0 }) }?;
        let mut queue = self.table.remove(srq)?;
        let cq = self.table.find_mut(queue.cq)?;
        cq.cqes.purge(|cqe| xrc_number_in(cqe) == Some(queue.number));
        self.release_cq_room([(queue.cq, queue.config.depth)]);
        self.count_user(queue.config.xrc_domain, |domain| domain.users -= 1);
        // SAFETY: the card has let go, the pages are this backend's, and the hold is this context's.
        unsafe {
            (0..queue.ring.slots()).for_each(|slot| queue.ring.recall(slot));
            queue.ring.hand_back(QpId::NONE, &mut discard);
            self.context.backend().free(queue.pages);
            self.context.release(queue.pd);
        }
        Ok(())
    }
}
