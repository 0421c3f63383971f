//! Receive queues, private and shared.

use mlx4::hw::cqe::{Cqe, ReceiveOpcode, Syndrome};
use mlx4::hw::eq::EventType;
use mlx4::hw::mpt::MptFlags;
use mlx4::hw::srq::SrqContext;
use mlx4::hw::uar::ReceiveRecord;
use mlx4::hw::wqe::{DataSegment, END_OF_LIST_KEY, SrqNextSegment};

use super::Card;
use super::bus::{Bus, Flagged};
use super::cq::failed;
use super::eq::event;
use super::keys::{Accessor, Extent, Span};
use super::request::span_of;
use super::ring::Ring;
use crate::{Host, Table, Violation};

pub(crate) struct ReceiveQueue {
    ring: Ring,
    record_address: u64,
    pub(crate) consumed: u16,
}

impl ReceiveQueue {
    pub(crate) fn new(ring: Ring, record_address: u64) -> Self {
        Self { ring, record_address, consumed: 0 }
    }

    /// How many WQEs are posted and not consumed.
    #[inline]
    fn posted<H: Host>(&self, bus: &mut Bus<H>, table: Table, number: u32) -> Result<u16, Flagged> {
        let record: ReceiveRecord = bus.load(self.record_address)?;
        let posted = (record.head.get() as u16).wrapping_sub(self.consumed);
        if u32::from(posted) > self.ring.slots {
            return Err(bus.flag(Violation::ReceiveOverrun { table, number }));
        }
        Ok(posted)
    }

    /// Consumes a WQE, and returns its number.
    #[inline]
    fn consume(&mut self) -> u16 {
        let index = self.consumed;
        self.consumed = index.wrapping_add(1);
        index
    }
}

pub(crate) struct Srq {
    pub(crate) context: SrqContext,
    pub(crate) queue: ReceiveQueue,
    /// The slot at the head of the list.
    pub(crate) next: u16,
}

/// A receive WQE that a message has consumed.
pub(crate) struct Receive {
    accessor: Accessor,
    /// The bus addresses of its scatter list.
    list: std::ops::Range<u64>,
    /// Whether a message that fits is written over that list.
    takes_inline: bool,
    cqn: u32,
    counter_index: u8,
    /// Its completion, so far.
    pub(crate) cqe: Cqe,
}

impl Receive {
    #[inline]
    fn holds_inline(&self, length: u32) -> bool {
        self.takes_inline && (1..=self.list.end - self.list.start).contains(&length.into())
    }
}

impl<H: Host> Card<H> {
    /// Consumes a QP's next receive, if it has one. An XRC request names its own SRQ.
    #[inline]
    pub(crate) fn take_receive(&mut self, qpn: u32, xrc_srqn: Option<u32>) -> Option<Receive> {
        self.try_take_receive(qpn, xrc_srqn).unwrap_or_else(|Flagged| {
            self.fail_qp(qpn, Some(EventType::QpFatal));
            None
        })
    }

    #[inline]
    fn try_take_receive(
        &mut self,
        qpn: u32,
        xrc_srqn: Option<u32>,
    ) -> Result<Option<Receive>, Flagged> {
        let Some(qp) = self.chip.qps.get_mut(qpn) else { return Ok(None) };
        let mut receive = Receive {
            accessor: Accessor::of(&qp.context),
            list: 0..0,
            takes_inline: qp.context.inline_receive(),
            cqn: qp.context.receive_cqn.get(),
            counter_index: qp.context.path.counter_index,
            cqe: Cqe {
                vlan_qpn: qpn.into(),
                immediate: u32::from(qp.context.path.pkey_index).into(),
                ..Cqe::ZERO
            },
        };
        if let Some(srqn) = xrc_srqn.or(qp.context.has_srq().then(|| qp.context.srqn())) {
            return self.take_shared(srqn, xrc_srqn.is_some(), receive);
        }
        let Some(queue) = &mut qp.receive else { return Ok(None) };
        if queue.posted(&mut self.bus, Table::Qp, qpn)? == 0 {
            return Ok(None);
        }
        let index = queue.consume();
        let slot = queue.ring.slot(&mut self.bus, index.into())?;
        receive.list = slot..slot.saturating_add(queue.ring.stride as u64);
        receive.cqe.wqe_index = index.into();
        Ok(Some(receive))
    }

    fn take_shared(
        &mut self,
        srqn: u32,
        xrc: bool,
        mut receive: Receive,
    ) -> Result<Option<Receive>, Flagged> {
        let missing = Violation::NoSuchQueue { table: Table::Srq, number: srqn };
        let srq = self.chip.srqs.get_mut(&srqn).ok_or_else(|| self.bus.flag(missing))?;
        let Some(left) = srq.queue.posted(&mut self.bus, Table::Srq, srqn)?.checked_sub(1) else {
            return Ok(None);
        };
        srq.queue.consume();
        let slot = srq.queue.ring.slot(&mut self.bus, srq.next.into())?;
        let next = self.bus.load::<SrqNextSegment>(slot)?.next_index.get();
        receive.cqe.wqe_index = std::mem::replace(&mut srq.next, next).into();
        receive.list = slot + size_of::<SrqNextSegment>() as u64
            ..slot.saturating_add(srq.queue.ring.stride as u64);
        receive.accessor = receive.accessor.in_domain(srq.context.pd.get());
        if xrc {
            receive.cqn = srq.context.cqn.get();
            receive.cqe.set_source_qpn(srqn);
        }
        if left < srq.context.limit.get() {
            srq.context.limit = 0.into();
            self.report(event(EventType::SrqLimitReached, srqn));
        }
        Ok(Some(receive))
    }

    /// Fills `extents` with the first `length` bytes of a receive's scatter list.
    #[inline]
    pub(crate) fn resolve_scatter(
        &mut self,
        receive: &Receive,
        length: u32,
        extents: &mut Vec<Extent>,
    ) -> Result<(), Syndrome> {
        extents.clear();
        if receive.holds_inline(length) {
            extents.push(Extent {
                address: receive.list.start,
                length: length as usize,
                inline: false,
            });
            return Ok(());
        }
        let mut entries = receive.list.clone().step_by(size_of::<DataSegment>());
        let mut left = u64::from(length);
        while left > 0 {
            let entry = entries.next().ok_or(Syndrome::LocalLength)?;
            let span = span_of(&self.bus.load(entry).map_err(|_| Syndrome::LocalQpOperation)?);
            if span.key == END_OF_LIST_KEY {
                return Err(Syndrome::LocalLength);
            }
            let span = Span { length: span.length.min(left), ..span };
            self.translate(receive.accessor, span, MptFlags::LOCAL_WRITE, extents)
                .map_err(|_| Syndrome::LocalProtection)?;
            left -= span.length;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn complete_receive(&mut self, receive: &Receive, solicited: bool) {
        let counter = &mut self.chip.traffic[usize::from(receive.counter_index)];
        counter.received_frames += 1;
        counter.received_bytes += u64::from(receive.cqe.byte_count);
        let mut cqe = receive.cqe;
        let is_message = cqe.opcode() != ReceiveOpcode::WriteImmediate as u8;
        if is_message && receive.holds_inline(cqe.byte_count.get()) {
            cqe.owner_opcode |= Cqe::IS_INLINE;
        }
        self.complete(receive.cqn, cqe, solicited);
    }

    /// Completes a receive with an error, which its QP does not survive.
    pub(crate) fn fail_receive(&mut self, receive: &Receive, syndrome: Syndrome) {
        self.complete(receive.cqn, failed(receive.cqe, syndrome), false);
        self.fail_qp(receive.cqe.qpn(), None);
    }

    /// Flushes a QP's own receive queue. Returns whether more receives could be posted to it.
    pub(crate) fn flush_receives(&mut self, qpn: u32) -> bool {
        if self.chip.qps.get(qpn).is_none_or(|qp| qp.receive.is_none()) {
            return false;
        }
        loop {
            match self.try_take_receive(qpn, None) {
                Ok(Some(receive)) => self.fail_receive(&receive, Syndrome::Flushed),
                Ok(None) => return true,
                Err(Flagged) => return false,
            }
        }
    }
}
