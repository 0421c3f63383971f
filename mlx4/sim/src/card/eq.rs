//! Event queues.

use mlx4::hw::MASK_24;
use mlx4::hw::cqe::payload_offset;
use mlx4::hw::eq::{EqContext, EqState, Eqe, EventType};
use mlx4::hw::uar::EQ_ARM;

use super::Card;
use super::bus::Flagged;
use super::ring::Ring;
use crate::{Host, Table, Violation};

pub(crate) struct Eq {
    pub(crate) context: EqContext,
    pub(crate) ring: Ring,
}

impl Eq {
    fn unread(&self) -> u32 {
        self.context.producer_index.get().wrapping_sub(self.context.consumer_index.get()) & MASK_24
    }

    /// The vector to raise, if the queue is armed and holds events.
    fn fire(&mut self) -> Option<u8> {
        match EqState::from_raw(self.context.state()).filter(|_| self.unread() > 0)? {
            EqState::Fired => return None,
            EqState::Armed => self.context.set_state(EqState::Fired as u8),
            EqState::AlwaysArmed => {}
        }
        Some(self.context.vector)
    }
}

pub(crate) fn event(event_type: EventType, number: u32) -> Eqe {
    Eqe { event_type: event_type as u8, object: number.into(), ..Eqe::ZERO }
}

impl<H: Host> Card<H> {
    /// Sends an event to the EQ that its type is mapped to, if there is one.
    pub(crate) fn report(&mut self, eqe: Eqe) {
        if let Some(&eqn) = self.chip.event_routes.get(&eqe.event_type) {
            _ = self.push_event(eqn, eqe);
        }
    }

    pub(crate) fn push_event(&mut self, eqn: u32, mut eqe: Eqe) -> Result<(), Flagged> {
        let missing = Violation::NoSuchQueue { table: Table::Eq, number: eqn };
        let eq = self.chip.eqs.get_mut(&eqn).ok_or_else(|| self.bus.flag(missing))?;
        if eq.unread() >= eq.ring.slots {
            return Err(self.bus.flag(Violation::EqOverrun { eqn }));
        }
        let index = eq.context.producer_index.get();
        eqe.set_owner(index & eq.ring.slots != 0);
        let slot = eq.ring.slot(&mut self.bus, index)?;
        self.bus.publish(slot + payload_offset(eq.ring.stride) as u64, &eqe)?;
        eq.context.producer_index = ((index + 1) & MASK_24).into();
        if let Some(vector) = eq.fire() {
            self.pci.raise(vector, &mut self.bus.host);
        }
        Ok(())
    }

    pub(crate) fn ring_eq_doorbell(&mut self, eqn: u32, value: u32) {
        // An interrupt handler may still be running when its queue is taken back.
        let Some(eq) = self.chip.eqs.get_mut(&eqn) else { return };
        eq.context.consumer_index = (value & MASK_24).into();
        if value & EQ_ARM == 0 {
            return;
        }
        if eq.context.state() == EqState::Fired as u8 {
            eq.context.set_state(EqState::Armed as u8);
        }
        if let Some(vector) = eq.fire() {
            self.pci.raise(vector, &mut self.bus.host);
        }
    }
}
