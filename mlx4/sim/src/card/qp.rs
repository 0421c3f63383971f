//! Queue pairs, and which of them have work to do.

use std::time::Duration;

use mlx4::hw::eq::EventType;
use mlx4::hw::qp::{QpContext, QpState, Service};
use mlx4::hw::steering::RssContext;
use mlx4::hw::wqe::SIZE_UNIT;
use rustc_hash::FxHashMap;

use super::eq::event;
use super::receive_queue::ReceiveQueue;
use super::ring::Ring;
use super::send_queue::SendQueue;
use super::{Card, Timer};
use crate::Host;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Activity {
    /// Waiting for a doorbell.
    Idle,
    /// On the ready list, or being served.
    Busy,
    /// Waiting to try a WQE again.
    Waiting { until: Duration },
}

pub(crate) struct Qp {
    /// Every field that the transitions have set so far.
    pub(crate) context: QpContext,
    pub(crate) state: QpState,
    pub(crate) service: Service,
    pub(crate) activity: Activity,
    pub(crate) send: SendQueue,
    pub(crate) receive: Option<ReceiveQueue>,
    pub(crate) rss: Option<RssContext>,
    /// Whether a packet has arrived since the QP was reset.
    pub(crate) established: bool,
}

impl Qp {
    pub(crate) fn new(context: QpContext, service: Service) -> Self {
        let ring =
            |log_slots, log_stride| Ring::new(context.pages, log_slots, SIZE_UNIT << log_stride);
        let mut send = ring(context.log_sq_size(), context.log_sq_stride());
        let mut receive = ring(context.log_rq_size(), context.log_rq_stride());
        let has_receive_queue = !(context.has_srq() || context.is_rss() || service == Service::Xrc);
        if has_receive_queue && receive.stride > send.stride {
            send.start = receive.bytes();
        } else {
            receive.start = send.bytes();
        }
        let record = context.record_address.get();
        Self {
            context,
            state: QpState::Init,
            service,
            activity: Activity::Idle,
            send: SendQueue::new(send),
            receive: (has_receive_queue && record != 0).then(|| ReceiveQueue::new(receive, record)),
            rss: context.rss().copied(),
            established: false,
        }
    }

    #[inline]
    pub(crate) fn is_reliable(&self) -> bool {
        matches!(self.service, Service::Rc | Service::Xrc)
    }

    #[inline]
    pub(crate) fn can_receive(&self) -> bool {
        !matches!(self.state, QpState::Reset | QpState::Init | QpState::Error)
    }

    #[inline]
    pub(crate) fn port(&self) -> usize {
        self.context.path.port_index().into()
    }
}

/// The QPs that are not in the reset state.
#[derive(Default)]
pub(crate) struct Qps {
    by_index: FxHashMap<u32, Box<Qp>>,
    /// A QP number's bits above the table's size are the driver's to use.
    pub(crate) index_mask: u32,
    /// The numbers of the QPs whose send queue may have work.
    pub(crate) ready: Vec<u32>,
}

impl Qps {
    #[inline]
    pub(crate) fn get(&self, qpn: u32) -> Option<&Qp> {
        self.by_index.get(&(qpn & self.index_mask)).map(Box::as_ref)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, qpn: u32) -> Option<&mut Qp> {
        self.by_index.get_mut(&(qpn & self.index_mask)).map(Box::as_mut)
    }

    /// The QP that a packet for `qpn` on `port` reaches, if it is ready for one.
    #[inline]
    pub(crate) fn receiver(&self, qpn: u32, port: usize, service: Service) -> Option<&Qp> {
        self.get(qpn).filter(|qp| {
            qp.context.local_qpn == qpn
                && qp.port() == port
                && qp.service == service
                && qp.can_receive()
        })
    }

    pub(crate) fn len(&self) -> usize {
        self.by_index.len()
    }

    pub(crate) fn insert(&mut self, qpn: u32, qp: Qp) {
        self.by_index.insert(qpn & self.index_mask, Box::new(qp));
    }

    pub(crate) fn remove(&mut self, qpn: u32) {
        let mask = self.index_mask;
        if self.by_index.remove(&(qpn & mask)).is_some_and(|qp| qp.activity == Activity::Busy) {
            self.ready.retain(|ready| ready & mask != qpn & mask);
        }
    }

    /// Has the send queue looked at. A WQE that waits to be tried again goes on waiting.
    #[inline]
    pub(crate) fn wake(&mut self, qpn: u32) {
        self.wake_if(qpn, |qp| qp.activity == Activity::Idle || qp.state != QpState::ReadyToSend);
    }

    pub(crate) fn end_wait(&mut self, qpn: u32, now: Duration) {
        self.wake_if(qpn, |qp| matches!(qp.activity, Activity::Waiting { until } if until <= now));
    }

    #[inline]
    fn wake_if(&mut self, qpn: u32, condition: impl FnOnce(&Qp) -> bool) {
        let Some(qp) = self.get_mut(qpn) else { return };
        if qp.activity != Activity::Busy && condition(qp) {
            qp.activity = Activity::Busy;
            let qpn = qp.context.local_qpn.get();
            self.ready.push(qpn);
        }
    }
}

impl<H: Host> Card<H> {
    /// Whether this is QP0 or QP1 of a port.
    pub(crate) fn is_special(&self, qpn: u32) -> bool {
        self.chip.special_qps.is_some_and(|base| (base..base + 4).contains(&qpn))
    }

    /// Has a busy QP looked at again after `delay`, or never.
    pub(crate) fn pause(&mut self, qpn: u32, delay: Option<Duration>) {
        let Some(qp) = self.chip.qps.get_mut(qpn) else { return };
        let until = delay.map(|delay| self.now + delay);
        qp.activity = Activity::Waiting { until: until.unwrap_or(Duration::MAX) };
        if let Some(until) = until {
            self.chip.timers.set(until, Timer::Retry { qpn });
        }
    }

    /// Moves a QP to the error state, which flushes its queues. `cause` is for a failure that no
    /// CQE reports.
    pub(crate) fn fail_qp(&mut self, qpn: u32, cause: Option<EventType>) {
        let Some(qp) = self.chip.qps.get_mut(qpn) else { return };
        if std::mem::replace(&mut qp.state, QpState::Error) == QpState::Error {
            return;
        }
        let last_wqe = qp.context.has_srq().then_some(EventType::LastReceiveTaken);
        for event_type in cause.into_iter().chain(last_wqe) {
            self.report(event(event_type, qpn));
        }
        self.chip.qps.wake(qpn);
    }
}
