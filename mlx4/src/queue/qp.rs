//! Creating, connecting and destroying queue pairs.

use core::ptr::NonNull;

use uverbs::abi::{CreateQp, DestroyQp, QPT_RC};
use uverbs::sys::{PageRequest, Pages, Syscalls};
use uverbs::{Buffer, ConnectOptions, Endpoint, Error, Hold, QpControl, QpState};

use super::config::Geometry;
use super::ledger::Ledger;
use super::{Cq, Qp, QpConfig, QpId, QpLimits, Queues, Reliable, send};
use crate::hw::{MASK_24, uar};
use crate::{Pd, abi};

/// What the data path reads comes first.
#[repr(C)]
pub(super) struct QueuePair {
    pub(super) number: u32,
    /// What rings its doorbell, big-endian.
    pub(super) doorbell: u32,
    pub(super) send: Ledger,
    pub(super) inline: u32,
    /// The big-endian head of the receive queue, which the card reads.
    pub(super) record: NonNull<u32>,
    pub(super) receive: Ledger,
    /// The rings, and after them, on pages that the card is not given, the ledgers.
    pub(super) pages: Pages,
    control: QpControl,
    limits: QpLimits,
    completes_on: [Cq; 2],
    pd: Hold,
}

impl QueuePair {
    #[inline(always)]
    pub(super) fn is_ready_to_send(&self) -> bool {
        self.control.state() == QpState::ReadyToSend
    }
}

/// How many completions a queue pair can have waiting on its send and on its receive CQ.
fn reservations([send_cq, receive_cq]: [Cq; 2], limits: &QpLimits) -> [(Cq, u32); 2] {
    [(send_cq, limits.send_depth), (receive_cq, limits.receive_depth)]
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Creates a reliable connected queue pair that completes on `cq`. It takes receives at once,
    /// and other requests once it is [connected](Self::connect).
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] if the device cannot meet `config`, or if a completion queue has too
    /// little room left for every request that could be outstanding; [`Error::StaleHandle`],
    /// [`Error::ForeignObject`] or [`Error::TableFull`]; or a failed allocation or command.
    pub fn create_qp(
        &mut self,
        pd: &Pd<'c, S>,
        cq: Cq,
        config: &QpConfig,
    ) -> Result<Qp<Reliable>, Error> {
        let context = self.context;
        pd.check_context(context)?;
        config.attachment.check(context)?;
        let geometry = Geometry::new(&config.limits, context.device())?;
        let completes_on = [cq, config.receive_cq.unwrap_or(cq)];
        let reserved = reservations(completes_on, &geometry.limits);
        let [send_cq_handle, recv_cq_handle] = self.check_cq_room(reserved)?;
        let vacancy = self.table.vacancy()?;

        let pinned = geometry.ring_bytes().next_multiple_of(context.backend().page_size());
        let pages = context.allocate_pages(&PageRequest::new(
            pinned + geometry.send.bytes() + geometry.receive.bytes(),
        ))?;
        let (start, (send_offset, receive_offset)) =
            (pages.bytes.cast::<u8>(), geometry.ring_offsets());
        // SAFETY: the allocation has room for both rings and both ledgers, and the card has none yet.
        let (send, receive) = unsafe {
            let (send_ledger, receive_ledger) =
                (start.add(pinned), start.add(pinned + geometry.send.bytes()));
            let mut send = Ledger::new(start.add(send_offset), send_ledger, geometry.send, 0);
            send::disown_all(&mut send);
            (
                send,
                Ledger::new(
                    start.add(receive_offset),
                    receive_ledger,
                    geometry.receive,
                    geometry.limits.receive_depth,
                ),
            )
        };
        let record = self.fresh_record(vacancy).cast::<u32>();

        let request = CreateQp {
            pd_handle: pd.handle(),
            send_cq_handle,
            recv_cq_handle,
            max_send_wr: geometry.limits.send_depth,
            max_send_sge: config.limits.send_pieces,
            // The kernel rounds these up as `Geometry` does, but checks its limits before that.
            max_recv_wr: config.limits.receive_depth.max(1),
            max_recv_sge: config.limits.receive_pieces.max(1),
            qp_type: QPT_RC,
            ..CreateQp::default()
        };
        let private = abi::CreateQp {
            buf_addr: start.expose_provenance().get() as u64,
            db_addr: record.expose_provenance().get() as u64,
            log_sq_bb_count: geometry.send.ring.slots.trailing_zeros() as u8,
            log_sq_stride: geometry.send.ring.stride.trailing_zeros() as u8,
            ..abi::CreateQp::default()
        };
        // SAFETY: the rings and the record are freed only once the queue pair is destroyed.
        let ((reply, ()), pages) = unsafe { self.create_on(pages, pinned, &request, &private) }?;

        let number = reply.qpn & MASK_24;
        let pair = QueuePair {
            number,
            doorbell: uar::send_doorbell(number).to_be(),
            send,
            inline: geometry.limits.inline,
            record,
            receive,
            pages,
            // SAFETY: it was just created on these rings, and goes with them.
            control: unsafe { QpControl::new(context, reply.qp_handle, number, config.attachment) },
            limits: geometry.limits,
            completes_on,
            pd: pd.hold(),
        };
        let qp = self.table.insert_qp(vacancy, pair);
        self.reserve_cq_room(reserved);
        if let Err(error) = self.pair_mut(qp)?.control.init(context) {
            // If this fails too, the queue pair keeps its slot until the owner is dropped.
            let _ = self.destroy_qp(qp, |_, _| {});
            return Err(error);
        }
        Ok(Qp::new(qp))
    }

    fn pair(&self, qp: QpId) -> Result<&QueuePair, Error> {
        self.table.qp(qp).ok_or(Error::StaleHandle)
    }

    fn pair_mut(&mut self, qp: QpId) -> Result<&mut QueuePair, Error> {
        self.table.qp_mut(qp).ok_or(Error::StaleHandle)
    }

    /// What a queue pair really takes, which may be more than was asked for.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn limits(&self, qp: impl Into<QpId>) -> Result<QpLimits, Error> {
        self.pair(qp.into()).map(|pair| pair.limits)
    }

    /// What a peer needs to connect to a queue pair.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::PortDown`], or a failed query.
    pub fn endpoint(&self, qp: impl Into<QpId>) -> Result<Endpoint, Error> {
        self.pair(qp.into())?.control.endpoint(self.context)
    }

    /// Connects a queue pair to its peer, with options that suit one subnet.
    ///
    /// # Errors
    ///
    /// As for [`connect_with`](Self::connect_with).
    pub fn connect(&mut self, qp: Qp<Reliable>, peer: &Endpoint) -> Result<(), Error> {
        self.connect_with(qp, peer, &ConnectOptions::default())
    }

    /// Connects a queue pair to its peer. After a failure the call can be repeated.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or those of [`QpControl::connect`].
    pub fn connect_with(
        &mut self,
        qp: Qp<Reliable>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        let context = self.context;
        let pair = self.pair_mut(qp.id())?;
        pair.control.connect(context, peer, options)?;
        pair.send.depth = pair.limits.send_depth;
        Ok(())
    }

    /// Destroys a queue pair. Its completions that were not polled are discarded, and `returned` is
    /// given every buffer that it still had, with the id of its request.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or a failed command. The queue pair then still works and keeps its
    /// buffers, and the call can be repeated.
    pub fn destroy_qp(
        &mut self,
        qp: impl Into<QpId>,
        mut returned: impl FnMut(u64, Buffer<'c>),
    ) -> Result<(), Error> {
        self.destroy_pair(qp.into(), &mut returned)
    }

    fn destroy_pair(
        &mut self,
        qp: QpId,
        returned: &mut dyn FnMut(u64, Buffer<'c>),
    ) -> Result<(), Error> {
        let request = DestroyQp { qp_handle: self.pair(qp)?.control.handle(), reserved: 0 };
        // SAFETY: the queue pair is this owner's.
        unsafe { self.context.destroy(&request) }?;
        let mut pair = self.table.remove_qp(qp).ok_or(Error::StaleHandle)?;
        for (cq, depth) in reservations(pair.completes_on, &pair.limits) {
            if let Some(cq) = self.table.cq_mut(cq) {
                cq.detach(pair.number, depth);
            }
        }
        // SAFETY: the card has let go, the pages are this backend's, and the hold is this context's.
        unsafe {
            pair.send.drain(returned);
            pair.receive.drain(returned);
            self.context.backend().free(pair.pages);
            self.context.release(pair.pd);
        }
        Ok(())
    }
}
