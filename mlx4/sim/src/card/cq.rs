//! Completion queues: writing CQEs, arming and moderation.

use std::time::Duration;

use mlx4::hw::MASK_24;
use mlx4::hw::cq::CqContext;
use mlx4::hw::cqe::{Cqe, Syndrome, payload_offset};
use mlx4::hw::eq::{Eqe, EventType};
use mlx4::hw::uar::{Arm, CqDoorbell, CqRecord};

use super::bus::{Bus, Flagged};
use super::eq::event;
use super::ring::Ring;
use super::{Card, Timer};
use crate::{Host, Table, Violation};

pub(crate) struct Cq {
    pub(crate) context: CqContext,
    pub(crate) ring: Ring,
    /// What the driver waits for, and the sequence number that it asked with.
    armed: Option<(Arm, u8)>,
    /// The sequence number of the last event. Arming with it again is a repeat, not a request.
    fired: Option<u8>,
    /// The producer index just after the last solicited completion.
    solicited: Option<u32>,
    /// While moderation holds an event back: until when, and how many completions it covers.
    held: Option<(Duration, u16)>,
}

impl Cq {
    pub(crate) fn new(context: CqContext, ring: Ring) -> Self {
        Self { context, ring, armed: None, fired: None, solicited: None, held: None }
    }

    #[inline]
    fn written_since(&self, index: u32) -> u32 {
        self.context.producer_index.get().wrapping_sub(index) & MASK_24
    }

    /// How many CQEs the driver has yet to poll, by its doorbell record.
    pub(crate) fn unpolled<H: Host>(&mut self, bus: &mut Bus<H>) -> Result<u32, Flagged> {
        let record: CqRecord = bus.load(self.context.record_address.get())?;
        self.context.consumer_index = record.consumer_index;
        Ok(self.written_since(record.consumer_index.get()))
    }

    #[inline]
    fn is_full<H: Host>(&mut self, bus: &mut Bus<H>) -> Result<bool, Flagged> {
        let by_last_reading = self.written_since(self.context.consumer_index.get());
        Ok(by_last_reading >= self.ring.slots && self.unpolled(bus)? >= self.ring.slots)
    }

    #[inline]
    pub(crate) fn append<H: Host>(
        &mut self,
        bus: &mut Bus<H>,
        mut cqe: Cqe,
    ) -> Result<(), Flagged> {
        let index = self.context.producer_index.get();
        cqe.owner_opcode |= Cqe::owner_at(index, self.ring.slots);
        let slot = self.ring.slot(bus, index)?;
        bus.publish(slot + payload_offset(self.ring.stride) as u64, &cqe)?;
        self.context.producer_index = ((index + 1) & MASK_24).into();
        Ok(())
    }
}

/// Turns the CQE of a work request into its error CQE.
pub(crate) fn failed(mut cqe: Cqe, syndrome: Syndrome) -> Cqe {
    cqe.owner_opcode = cqe.owner_opcode & Cqe::IS_SEND | Cqe::OPCODE_ERROR;
    cqe.set_syndrome(syndrome as u8);
    cqe
}

impl<H: Host> Card<H> {
    /// Writes a CQE. If the CQ cannot take it, the QP fails.
    #[inline]
    pub(crate) fn complete(&mut self, cqn: u32, cqe: Cqe, solicited: bool) {
        if self.push_completion(cqn, cqe, solicited).is_err() {
            self.fail_qp(cqe.qpn(), Some(EventType::QpFatal));
        }
    }

    #[inline]
    pub(super) fn push_completion(
        &mut self,
        cqn: u32,
        mut cqe: Cqe,
        solicited: bool,
    ) -> Result<(), Flagged> {
        let missing = Violation::NoSuchQueue { table: Table::Cq, number: cqn };
        let cq = self.chip.cqs.get_mut(&cqn).ok_or_else(|| self.bus.flag(missing))?;
        if cq.context.status() == CqContext::OVERRUN {
            return Err(Flagged);
        }
        if cq.is_full(&mut self.bus)? {
            cq.context.set_status(CqContext::OVERRUN);
            let mut eqe = event(EventType::CqError, cqn);
            eqe.set_code(Eqe::CQ_OVERRUN);
            self.report(eqe);
            return Err(self.bus.flag(Violation::CqOverrun { cqn }));
        }
        if cq.context.timestamps() {
            cqe.set_timestamp(self.clock.read(self.now));
        }
        cq.append(&mut self.bus, cqe)?;

        let solicited = solicited || cqe.opcode() == Cqe::OPCODE_ERROR;
        if solicited {
            cq.solicited = Some(cq.context.producer_index.get());
        }
        if cq.armed.is_some_and(|(arm, _)| solicited || arm == Arm::Any) {
            self.moderate(cqn);
        }
        Ok(())
    }

    /// An armed CQ has something to report: do so now, or when moderation allows.
    fn moderate(&mut self, cqn: u32) {
        let Some(cq) = self.chip.cqs.get_mut(&cqn) else { return };
        let period = Duration::from_micros(cq.context.period.into());
        let (deadline, count) = cq.held.unwrap_or((self.now + period, 0));
        if period.is_zero() || count + 1 >= cq.context.max_count.get() {
            return self.notify(cqn);
        }
        if cq.held.replace((deadline, count + 1)).is_none() {
            self.chip.timers.set(deadline, Timer::Moderation { cqn });
        }
    }

    pub(crate) fn end_moderation(&mut self, cqn: u32) {
        let held = self.chip.cqs.get(&cqn).and_then(|cq| cq.held);
        if held.is_some_and(|(deadline, _)| deadline <= self.now) {
            self.notify(cqn);
        }
    }

    fn notify(&mut self, cqn: u32) {
        let Some(cq) = self.chip.cqs.get_mut(&cqn) else { return };
        cq.fired = cq.armed.take().map(|(_, sequence)| sequence);
        cq.held = None;
        let eqn = cq.context.eqn.into();
        _ = self.push_event(eqn, event(EventType::Completion, cqn));
    }

    pub(crate) fn arm_cq(&mut self, doorbell: CqDoorbell, uar: u32) {
        let (table, cqn, sequence) = (Table::Cq, doorbell.cqn(), doorbell.sequence());
        let Some(cq) = self.chip.cqs.get_mut(&cqn) else {
            self.bus.flag(Violation::NoSuchQueue { table, number: cqn });
            return;
        };
        if cq.context.uar() != uar {
            self.bus.flag(Violation::WrongUar { table, number: cqn, uar });
            return;
        }
        let Some(arm) = Arm::from_raw(doorbell.arm()) else { return };
        let polled = doorbell.consumer_index.get();
        let Ok(record) = self.bus.load::<CqRecord>(cq.context.record_address.get()) else { return };
        if record.arm != CqRecord::arm_word(arm, sequence.into(), polled) {
            self.bus.flag(Violation::StaleArmRecord { cqn });
        }
        if cq.fired == Some(sequence) {
            return;
        }
        // Asking for solicited completions does not cancel a request for any.
        let arm = cq.armed.map_or(arm, |(earlier, _)| earlier.max(arm));
        cq.armed = Some((arm, sequence));
        let unpolled = cq.written_since(polled);
        let missed = match arm {
            Arm::Any => unpolled > 0,
            Arm::Solicited => cq.solicited.is_some_and(|index| cq.written_since(index) < unpolled),
        };
        if missed {
            self.moderate(cqn);
        }
    }
}
