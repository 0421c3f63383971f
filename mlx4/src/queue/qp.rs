//! Creating and destroying queue pairs.

use uverbs::abi::CreateQp;
use uverbs::sys::Syscalls;
use uverbs::{Error, Object, QpControl, QpType};

use super::completion::Discard;
use super::config::{Geometry, usual_chunks};
use super::ledger::{Ledger, LedgerShape};
use super::pair::{Parent, QueuePair, Traces};
use super::ring::Ring;
use super::table::Number;
use super::{Completion, Cq, Qp, QpConfig, QpId, Queues, Reliable, Transport};
use super::{address, create_on, whole_pages};
use crate::Pd;
use crate::hw::MASK_24;
use crate::hw::wqe::CHUNK;

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Creates a reliable connected queue pair that completes on `cq`. It takes receives at once,
    /// and other requests once it is [connected](Self::connect).
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] if the device cannot meet `config`, or if a completion queue has too
    /// little room left for every request that could be outstanding; [`Error::Invalid`],
    /// [`Error::StaleHandle`], [`Error::ForeignObject`] or [`Error::TableFull`]; or a failed
    /// allocation or command.
    pub fn create_qp(
        &mut self,
        pd: &Pd<'c, S>,
        cq: Cq,
        config: &QpConfig,
    ) -> Result<Qp<Reliable>, Error> {
        self.create_qp_of(pd, cq, config)
    }

    /// As [`create_qp`](Self::create_qp), for any transport that has queues. One that has no
    /// connection is ready to send at once.
    ///
    /// # Errors
    ///
    /// As for [`create_qp`](Self::create_qp).
    pub fn create_qp_of<T: Transport>(
        &mut self,
        pd: &Pd<'c, S>,
        cq: Cq,
        config: &QpConfig,
    ) -> Result<Qp<T>, Error> {
        const { assert!(!matches!(T::TYPE, QpType::XrcReceive), "use create_xrc_qp") };
        self.create_pair(T::TYPE, pd, cq, config).map(Qp::new)
    }

    fn create_pair(
        &mut self,
        transport: QpType,
        pd: &Pd<'c, S>,
        cq: Cq,
        config: &QpConfig,
    ) -> Result<QpId, Error> {
        let context = self.context;
        pd.check_context(context)?;
        config.attachment.check(context)?;
        let geometry = Geometry::new(transport, config, context.device())?;
        let limits = geometry.limits;
        let (receive_cq, srq_handle) = self.receive_side(transport, cq, config)?;
        let reserved = [(cq, limits.send_depth), (receive_cq, limits.receive_depth)];
        let [send_cq_handle, recv_cq_handle] = self.check_cq_room(reserved)?;
        let vacancy = self.table.vacancy()?;

        let send_bytes = geometry.send.bytes();
        let ledgers = send_bytes + geometry.receive.map_or(0, |shape| shape.bytes());
        let room = whole_pages(context, ledgers)?;
        let (pages, pinned) = self.allocate_ring(geometry.ring_bytes(), room)?;
        let (start, (send_offset, receive_offset)) =
            (pages.bytes.cast::<u8>(), geometry.ring_offsets());
        // The ledgers of many queue pairs would compete for the same cache sets, so they start at
        // different places in their pages.
        let spare_chunks = (room - ledgers) / CHUNK;
        let private = pinned + vacancy.index() % (spare_chunks + 1) * CHUNK;
        // SAFETY: the allocation has room for both rings and both ledgers, and a send slot for its
        // header and one piece.
        let ((send_ring, send), receive) = unsafe {
            let queue = |offset, private, LedgerShape { ring, pieces }, usual_chunks| {
                let ring = Ring::new(start.add(offset), ring);
                (ring, Ledger::new(ring, start.add(private), pieces, usual_chunks))
            };
            let receive = geometry
                .receive
                .map(|shape| queue(receive_offset, private + send_bytes, shape, 0).1);
            (
                queue(send_offset, private, geometry.send, usual_chunks(transport)),
                receive.unwrap_or(Ledger::ABSENT),
            )
        };
        let record = self.fresh_record(vacancy).cast::<u32>();

        let request = CreateQp {
            user_handle: vacancy.tag(),
            pd_handle: pd.handle(),
            send_cq_handle,
            recv_cq_handle,
            srq_handle: srq_handle.unwrap_or(0),
            is_srq: srq_handle.is_some().into(),
            max_send_wr: limits.send_depth,
            max_send_sge: config.limits.send_pieces,
            // The kernel rounds these up as `Geometry` does, but checks its limits before that.
            max_recv_wr: geometry.receive.map_or(0, |_| limits.receive_depth.max(1)),
            max_recv_sge: geometry.receive.map_or(0, |_| config.limits.receive_pieces.max(1)),
            qp_type: transport as u8,
            ..CreateQp::default()
        };
        let private = geometry.describe(address(start), address(record));
        // SAFETY: the rings and the record are freed only once the queue pair is destroyed.
        let ((reply, ()), pages) =
            unsafe { create_on(self.context, pages, pinned, &request, &private) }?;

        let number = reply.qpn & MASK_24;
        // SAFETY: it was just created on these rings, and goes with them.
        let control = unsafe {
            QpControl::new(context, reply.qp_handle, number, transport, config.attachment)
        };
        let pair = QueuePair {
            send,
            inline: limits.inline,
            receive,
            shared: config.shared_receives,
            send_ring,
            pages: Some(pages),
            limits,
            pd_number: pd.response().pdn,
            reserved: Some(reserved),
            ..QueuePair::without_rings(control, record, Parent::Pd(pd.hold()))
        };
        let qp = self.table.insert_numbered(vacancy, Number::of_pair(number), pair);
        self.reserve_cq_room(reserved);
        self.count_user(config.shared_receives, |queue| queue.users += 1);
        self.start_or_destroy(qp)
    }

    /// Where a queue pair's receives will complete, and the handle of the queue that it shares.
    fn receive_side(
        &self,
        transport: QpType,
        cq: Cq,
        config: &QpConfig,
    ) -> Result<(Cq, Option<u32>), Error> {
        let Some(srq) = config.shared_receives else {
            return Ok((config.receive_cq.unwrap_or(cq), None));
        };
        let queue = self.table.find(srq)?;
        if transport == QpType::XrcSend || queue.config.xrc_domain.is_some() {
            Err(Error::Invalid("under XRC it is each request that names a shared receive queue"))
        } else if config.receive_cq.is_some_and(|cq| cq != queue.cq) {
            Err(Error::Invalid("shared receives complete on the queue that they were created with"))
        } else {
            Ok((queue.cq, Some(queue.handle)))
        }
    }

    pub(super) fn start_or_destroy(&mut self, new: QpId) -> Result<QpId, Error> {
        // SAFETY: a new queue pair is in reset.
        let started = unsafe { self.table.find_mut(new)?.start(self.context) };
        self.keep_or_destroy(new, started)
    }

    pub(super) fn keep_or_destroy(
        &mut self,
        new: QpId,
        set_up: Result<(), Error>,
    ) -> Result<QpId, Error> {
        set_up.map(|()| new).inspect_err(|_| {
            // If this fails too, the queue pair keeps its slot until the owner is dropped.
            let _ = self.destroy_qp(new, drop);
        })
    }

    /// Destroys a queue pair, and removes its completions that were not polled. Each request that it
    /// still had goes to `discard` with its buffers, as [`Discarded`](uverbs::WorkStatus::Discarded).
    /// Pass `drop` if nothing is wanted back.
    ///
    /// A shared receive that it was in the middle of stays out until its queue is destroyed. To avoid
    /// that, [`flush`](Self::flush) first, and wait for
    /// [`LastReceiveTaken`](uverbs::EventKind::LastReceiveTaken).
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::InUse`] while it is in a multicast group, or a failed
    /// command. The queue pair then still works and keeps its buffers, and the call can be repeated.
    pub fn destroy_qp(
        &mut self,
        qp: impl Into<QpId>,
        mut discard: impl FnMut(Completion<'c>),
    ) -> Result<(), Error> {
        self.destroy_pair(qp.into(), &mut discard)
    }

    fn destroy_pair(&mut self, qp: QpId, discard: Discard<'_, 'c>) -> Result<(), Error> {
        let pair = self.table.find_mut(qp)?;
        if pair.groups.is_some() {
            return Err(Error::InUse("multicast groups"));
        }
        // SAFETY: the queue pair is this owner's.
        unsafe { self.context.destroy_object(Object::Qp(pair.control.handle())) }?;
        // It leaves the table before `discard` can unwind, since its handle may be another's by now.
        let mut pair = self.table.remove(qp)?;
        self.release_cq_room(pair.reserved.into_iter().flatten());
        self.count_user(pair.shared, |queue| queue.users -= 1);
        // SAFETY: the card has let go, the pages are this backend's, and the hold is this context's.
        unsafe {
            self.purge(qp, pair.traces(), discard);
            pair.drain(qp, discard);
            pair.pages.into_iter().for_each(|pages| self.context.backend().free(pages));
            match pair.parent {
                Parent::Pd(hold) => self.context.release(hold),
                Parent::Domain(domain) => self.count_user(Some(domain), |domain| domain.users -= 1),
            }
        }
        Ok(())
    }

    /// Discards a queue pair's waiting completions, and hands back the shared receives among them.
    ///
    /// # Safety
    ///
    /// The card has let go of the queue pair.
    pub(super) unsafe fn purge(&mut self, qp: QpId, of: Traces, discard: Discard<'_, 'c>) {
        let mut has_recalled = false;
        for cq in of.cqs.into_iter().flatten() {
            let Some((cq, mut queues)) = self.table.cq_and_numbered(cq) else { continue };
            let mut shared = of.shared.and_then(|srq| queues.shared(srq));
            cq.cqes.purge(|cqe| {
                let is_own = cqe.qpn() == of.number;
                if let Some(queue) = shared.as_mut().filter(|_| is_own && !cqe.is_send()) {
                    // SAFETY: the card has reported that slot done.
                    unsafe { queue.ring.recall(cqe.wqe_index.get().into()) };
                    has_recalled = true;
                }
                is_own
            });
        }
        // Only now, so that the rings are whole if `discard` unwinds.
        if let Some(queue) =
            of.shared.filter(|_| has_recalled).and_then(|srq| self.table.get_mut(srq))
        {
            // SAFETY: `'c` is this owner's.
            unsafe { queue.ring.hand_back(qp, discard) };
        }
    }
}
