//! Send queues: fetching WQEs and retiring them.

use std::time::Duration;

use mlx4::hw::MASK_24;
use mlx4::hw::cqe::{Cqe, Syndrome};
use mlx4::hw::eq::EventType;
use mlx4::hw::qp::{QpContext, QpState, Service};
use mlx4::hw::wqe::{
    CHUNK, ControlFlags, ControlSegment, MAX_SEND_SIZE, PREFETCH_WINDOW, SIZE_UNIT, STAMP,
};

use super::Card;
use super::bus::{Bus, Flagged};
use super::cq::failed;
use super::qp::{Activity, Qp};
use super::ring::Ring;
use crate::{Host, Violation};

/// Posting a receive rings no doorbell, so a QP in the error state looks for new ones this often.
const FLUSH_INTERVAL: Duration = Duration::from_millis(1);
const UNLIMITED_RNR_RETRIES: u8 = 7;

pub(crate) struct SendQueue {
    pub(crate) ring: Ring,
    /// The number of the next slot to execute.
    pub(crate) head: u32,
    /// The first slot whose stamps have not been checked.
    unchecked: u32,
    /// How often the WQE at the head has got no answer, and has found no receive.
    timeouts: u8,
    rnr_naks: u8,
}

impl SendQueue {
    pub(crate) fn new(ring: Ring) -> Self {
        Self { ring, head: 0, unchecked: 0, timeouts: 0, rnr_naks: 0 }
    }

    pub(crate) fn has_work<H: Host>(&self, bus: &mut Bus<H>) -> Result<bool, Flagged> {
        let slot = self.ring.slot(bus, self.head)?;
        Ok(is_posted(&bus.load(slot)?, &self.ring, self.head))
    }

    /// The first slot that the card may prefetch past an empty queue and that is not stamped.
    #[inline]
    fn find_unstamped<H: Host>(&mut self, bus: &mut Bus<H>) -> Result<Option<u32>, Flagged> {
        let stride = self.ring.stride;
        let window = self.ring.slots.min((PREFETCH_WINDOW / stride) as u32);
        // The driver may be writing the slot at the head just now.
        let first =
            Some(self.unchecked.wrapping_sub(self.head)).filter(|n| (1..=window).contains(n));
        self.unchecked = self.head.wrapping_add(window);
        for index in (first.unwrap_or(1)..window).map(|ahead| self.head.wrapping_add(ahead)) {
            let slot = self.ring.slot(bus, index)?;
            for chunk in (CHUNK..stride).step_by(CHUNK) {
                let word: u32 = bus.load(slot + chunk as u64)?;
                // Linux and rdma-core stamp a new ring by a size that overflows at this stride.
                let untouched = stride > MAX_SEND_SIZE && word == 0;
                if word != STAMP && !untouched && !self.has_work(bus)? {
                    return Ok(Some(index));
                }
            }
        }
        Ok(None)
    }
}

/// Linux's Ethernet driver starts with a zeroed ring, so a WQE of no size is not one.
#[inline]
fn is_posted(control: &ControlSegment, ring: &Ring, index: u32) -> bool {
    control.owner() == (index & ring.slots != 0) && control.size() != 0
}

pub(crate) struct WqeBuffer([u8; MAX_SEND_SIZE]);

impl WqeBuffer {
    pub(crate) fn new() -> Self {
        Self([0; MAX_SEND_SIZE])
    }

    /// Fetches WQE number `index`, if it has been posted. It may take up several slots.
    #[inline]
    pub(crate) fn read<H: Host>(
        &mut self,
        bus: &mut Bus<H>,
        ring: &Ring,
        index: u32,
    ) -> Result<Option<ControlSegment>, Flagged> {
        let slot = ring.slot(bus, index)?;
        // The rest is read only after the owner bit, which the driver writes last.
        let owner: mlx4::hw::U32 = bus.load(slot)?;
        if (owner.get() & ControlSegment::OWNER != 0) != (index & ring.slots != 0) {
            return Ok(None);
        }
        let control: ControlSegment = bus.load(slot)?;
        if !is_posted(&control, ring, index) {
            return Ok(None);
        }
        let size = usize::from(control.size()) * SIZE_UNIT;
        let (first, rest) = self.0[..size].split_at_mut(size.min(ring.stride));
        bus.read(slot, first)?;
        for (piece, next) in rest.chunks_mut(ring.stride).zip(1..) {
            let slot = ring.slot(bus, index.wrapping_add(next))?;
            bus.read(slot, piece)?;
        }
        Ok(Some(control))
    }

    #[inline]
    pub(crate) fn bytes(&self, control: &ControlSegment) -> &[u8] {
        &self.0[..usize::from(control.size()) * SIZE_UNIT]
    }
}

/// A WQE that has been fetched, and its QP as it was then.
pub(crate) struct Fetched {
    pub(crate) qp: QpContext,
    pub(crate) service: Service,
    pub(crate) control: ControlSegment,
    pub(crate) index: u32,
    /// Why the WQE fails whatever it says.
    pub(crate) doomed: Option<Syndrome>,
}

impl Fetched {
    #[inline]
    pub(crate) fn qpn(&self) -> u32 {
        self.qp.local_qpn.get()
    }

    #[inline]
    pub(crate) fn has(&self, flag: ControlFlags) -> bool {
        self.control.control_flags().intersects(flag)
    }

    /// How many packets, and so sequence numbers, a message of `length` bytes takes.
    #[inline]
    pub(crate) fn packets(&self, length: u32) -> u32 {
        length.div_ceil(128 << self.qp.mtu()).max(1)
    }
}

/// Why a WQE is not done.
pub(crate) enum Setback {
    /// The request got no answer.
    Timeout,
    /// The responder has no receive, and asks for this long.
    NotReady(Duration),
    Failed(Syndrome),
}

impl From<Syndrome> for Setback {
    fn from(syndrome: Syndrome) -> Self {
        Self::Failed(syndrome)
    }
}

impl<H: Host> Card<H> {
    /// Fetches the next WQE of a busy QP. If there is none, the QP is no longer busy.
    #[inline]
    pub(crate) fn fetch(&mut self, qpn: u32, wqe: &mut WqeBuffer) -> Option<Fetched> {
        let qp = self.chip.qps.get_mut(qpn)?;
        let flushing = matches!(qp.state, QpState::Error | QpState::SendQueueError);
        let fetched = if qp.state == QpState::ReadyToSend || flushing && qp.rss.is_none() {
            wqe.read(&mut self.bus, &qp.send.ring, qp.send.head)
        } else {
            Ok(None)
        };
        if let Ok(Some(control)) = fetched {
            let gave_up = qp.send.timeouts > qp.context.retry_count();
            let doomed = flushing.then_some(Syndrome::Flushed);
            let doomed = doomed.or(gave_up.then_some(Syndrome::RetryExceeded));
            let index = qp.send.head;
            return Some(Fetched { qp: qp.context, service: qp.service, control, index, doomed });
        }

        qp.activity = Activity::Idle;
        if fetched.is_err() && qp.state != QpState::Error {
            self.fail_qp(qpn, Some(EventType::QpFatal));
        } else if qp.state == QpState::Error {
            if self.flush_receives(qpn) {
                self.pause(qpn, Some(FLUSH_INTERVAL));
            }
        } else if prefetches_stamps(qp)
            && let Ok(Some(index)) = qp.send.find_unstamped(&mut self.bus)
        {
            self.bus.flag(Violation::UnstampedWqe { qpn, index });
        }
        None
    }

    /// Retires a WQE that moved `outcome` bytes, or sets it up to be tried again.
    #[inline]
    pub(crate) fn retire(&mut self, work: &Fetched, outcome: Result<u32, Setback>) {
        let qpn = work.qpn();
        let Some(qp) = self.chip.qps.get_mut(qpn) else { return };
        let outcome = match outcome {
            Ok(length) => Ok(length),
            Err(Setback::Failed(syndrome)) => Err(syndrome),
            Err(_) if qp.state == QpState::Error => Err(Syndrome::Flushed),
            Err(Setback::Timeout) => {
                qp.send.timeouts += 1;
                let exponent = Some(qp.context.path.timeout()).filter(|&timeout| timeout != 0);
                return self.pause(qpn, exponent.map(|power| Duration::from_nanos(4096 << power)));
            }
            Err(Setback::NotReady(delay)) => match qp.context.rnr_retry() {
                limit if limit != UNLIMITED_RNR_RETRIES && qp.send.rnr_naks >= limit => {
                    Err(Syndrome::RnrRetryExceeded)
                }
                _ => {
                    qp.send.rnr_naks = qp.send.rnr_naks.saturating_add(1);
                    return self.pause(qpn, Some(delay));
                }
            },
        };

        let slots = (usize::from(work.control.size()) * SIZE_UNIT).div_ceil(qp.send.ring.stride);
        qp.send.head = qp.send.head.wrapping_add(slots as u32);
        (qp.send.timeouts, qp.send.rnr_naks) = (0, 0);
        let stops_both_queues = qp.is_reliable();
        if outcome.is_err() && qp.state == QpState::ReadyToSend && !stops_both_queues {
            qp.state = QpState::SendQueueError;
        }
        self.chip.qps.ready.push(qpn);

        let cqn = work.qp.send_cqn.get();
        let cqe = Cqe {
            vlan_qpn: qpn.into(),
            byte_count: outcome.unwrap_or(0).into(),
            wqe_index: (work.index as u16).into(),
            owner_opcode: Cqe::IS_SEND | work.control.opcode(),
            ..Cqe::ZERO
        };
        match outcome {
            Ok(_) if work.has(ControlFlags::SIGNALED) => self.complete(cqn, cqe, false),
            Ok(_) => {}
            Err(syndrome) => {
                self.complete(cqn, failed(cqe, syndrome), false);
                if stops_both_queues {
                    self.fail_qp(qpn, None);
                }
            }
        }
    }

    /// Accounts for a message that has left.
    #[inline]
    pub(crate) fn count_sent(&mut self, work: &Fetched, length: u32) {
        let packets = work.packets(length);
        if let Some(qp) = self.chip.qps.get_mut(work.qpn()) {
            qp.context.send_psn = (work.qp.send_psn.get().wrapping_add(packets) & MASK_24).into();
        }
        let counter = &mut self.chip.traffic[usize::from(work.qp.path.counter_index)];
        counter.sent_frames += u64::from(packets);
        counter.sent_bytes += u64::from(length);
    }

    /// Called as a QP stops sending: whatever is posted must have been announced by now.
    pub(crate) fn check_doorbell(&mut self, qpn: u32) {
        let Some(qp) = self.chip.qps.get(qpn) else { return };
        if (qp.state, qp.activity) == (QpState::ReadyToSend, Activity::Idle)
            && qp.send.ring.slots > 1
            && matches!(qp.send.has_work(&mut self.bus), Ok(true))
        {
            self.bus.flag(Violation::MissingDoorbell { qpn, index: qp.send.head });
        }
    }
}

#[inline]
fn prefetches_stamps(qp: &Qp) -> bool {
    qp.send.ring.stride > CHUNK && qp.state == QpState::ReadyToSend && !qp.context.no_prefetch()
}
