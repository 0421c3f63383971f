//! The commands of EQs, CQs and SRQs.

use mlx4::hw::MASK_24;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::cq::{CqChange, CqContext};
use mlx4::hw::cqe::Cqe;
use mlx4::hw::eq::{EqContext, UNMAP_EVENTS};
use mlx4::hw::icm::BufferPages;
use mlx4::hw::srq::SrqContext;
use mlx4::hw::uar::{CqRecord, ReceiveRecord};
use mlx4::hw::wqe::SIZE_UNIT;

use super::{Outcome, done, ensure, hand_back, output};
use crate::card::Card;
use crate::card::cq::Cq;
use crate::card::eq::Eq;
use crate::card::receive_queue::{ReceiveQueue, Srq};
use crate::card::ring::Ring;
use crate::{Command, Host, Table};

impl<H: Host> Card<H> {
    /// Checks the ring of a CQ or an EQ.
    fn entry_ring(&mut self, pages: BufferPages, log_size: u8, wide: bool) -> Result<Ring, Status> {
        ensure(log_size <= self.config.caps.log_max_cq_size, Status::ExceedsLimit)?;
        self.check_mtt_offset(pages.mtt_offset())?;
        Ok(Ring::new(pages, log_size, if wide { 64 } else { 32 }))
    }

    /// Checks the address of a doorbell record of type `T`.
    pub(super) fn check_record<T>(&mut self, address: u64) -> Result<(), Status> {
        self.bus.require_aligned(address, size_of::<T>() as u64).map_err(|_| Status::BadParameter)
    }

    pub(super) fn create_eq(&mut self, command: &Command) -> Outcome {
        let eqn = self.check_object(command, Table::Eq, false)?;
        let mut context: EqContext = command.layout()?;
        context.producer_index = (context.producer_index.get() & MASK_24).into();
        let ring = self.entry_ring(context.pages, context.log_size, self.chip.hca.eqe_64())?;
        ring.disown(&mut self.bus, context.producer_index.get())?;
        self.chip.eqs.insert(eqn, Eq { context, ring });
        done()
    }

    pub(super) fn map_events(&mut self, command: &Command) -> Outcome {
        let input_modifier = command.input_modifier & !UNMAP_EVENTS;
        let eqn = self.check_object(&Command { input_modifier, ..*command }, Table::Eq, true)?;
        for event_type in (0..u64::BITS as u8).filter(|bit| command.input >> bit & 1 != 0) {
            if command.input_modifier & UNMAP_EVENTS == 0 {
                self.chip.event_routes.insert(event_type, eqn);
            } else {
                self.chip.event_routes.remove(&event_type);
            }
        }
        done()
    }

    pub(super) fn query_or_destroy_eq(&mut self, command: &Command) -> Outcome {
        let eqn = self.check_object(command, Table::Eq, true)?;
        let context = self.chip.eqs[&eqn].context;
        if command.opcode == Opcode::QueryEq {
            return output(&context);
        }
        self.chip.eqs.remove(&eqn);
        self.chip.event_routes.retain(|_, routed| *routed != eqn);
        hand_back(command, &context)
    }

    pub(super) fn create_cq(&mut self, command: &Command) -> Outcome {
        let cqn = self.check_object(command, Table::Cq, false)?;
        let mut context: CqContext = command.layout()?;
        context.producer_index = (context.producer_index.get() & MASK_24).into();
        self.check_uar(context.uar())?;
        self.check_record::<CqRecord>(context.record_address.get())?;
        let ring = self.entry_ring(context.pages, context.log_size(), self.chip.hca.cqe_64())?;
        ring.disown(&mut self.bus, context.producer_index.get())?;
        self.chip.cqs.insert(cqn, Cq::new(context, ring));
        done()
    }

    pub(super) fn modify_cq(&mut self, command: &Command) -> Outcome {
        let cqn = self.check_object(command, Table::Cq, true)?;
        let wanted: CqContext = command.layout()?;
        let new_ring = match CqChange::from_raw(command.opcode_modifier).ok_or(Status::BadOpcode)? {
            CqChange::Moderation => None,
            CqChange::Resize => {
                Some(self.entry_ring(wanted.pages, wanted.log_size(), self.chip.hca.cqe_64())?)
            }
        };
        let cq = self.chip.cqs.get_mut(&cqn).ok_or(Status::BadResourceState)?;
        let Some(ring) = new_ring else {
            (cq.context.period, cq.context.max_count) = (wanted.period, wanted.max_count);
            return done();
        };
        // The marker takes an entry in the old ring, and a number in the new one.
        ensure(cq.unpolled(&mut self.bus)? < ring.slots.min(cq.ring.slots), Status::BadSize)?;
        ring.disown(&mut self.bus, cq.context.producer_index.get() + 1)?;
        cq.append(&mut self.bus, Cqe { owner_opcode: Cqe::OPCODE_RESIZE, ..Cqe::ZERO })?;
        cq.ring = ring;
        cq.context.pages = wanted.pages;
        cq.context.set_log_size(wanted.log_size());
        done()
    }

    pub(super) fn query_or_destroy_cq(&mut self, command: &Command) -> Outcome {
        let cqn = self.check_object(command, Table::Cq, true)?;
        let context = self.chip.cqs[&cqn].context;
        if command.opcode == Opcode::QueryCq {
            return output(&context);
        }
        self.chip.cqs.remove(&cqn);
        hand_back(command, &context)
    }

    pub(super) fn create_srq(&mut self, command: &Command) -> Outcome {
        let srqn = self.check_object(command, Table::Srq, false)?;
        let context: SrqContext = command.layout()?;
        let stride = SIZE_UNIT << (context.log_stride & 7);
        let caps = &self.config.caps;
        ensure(context.log_size() <= caps.log_max_srq_size, Status::ExceedsLimit)?;
        ensure(stride <= caps.max_receive_wqe.into(), Status::ExceedsLimit)?;
        self.check_mtt_offset(context.pages.mtt_offset())?;
        self.check_pd(context.pd.get())?;
        self.check_record::<ReceiveRecord>(context.record_address.get())?;
        let ring = Ring::new(context.pages, context.log_size(), stride);
        let queue = ReceiveQueue::new(ring, context.record_address.get());
        self.chip.srqs.insert(srqn, Srq { context, queue, next: 0 });
        done()
    }

    pub(super) fn arm_srq(&mut self, command: &Command) -> Outcome {
        let srqn = self.check_object(command, Table::Srq, true)?;
        let srq = self.chip.srqs.get_mut(&srqn).ok_or(Status::BadResourceState)?;
        srq.context.limit = (command.input as u16).into();
        done()
    }

    pub(super) fn query_or_destroy_srq(&mut self, command: &Command) -> Outcome {
        let srqn = self.check_object(command, Table::Srq, true)?;
        let srq = &self.chip.srqs[&srqn];
        let context = SrqContext { wqe_counter: srq.queue.consumed.into(), ..srq.context };
        if command.opcode == Opcode::QuerySrq {
            return output(&context);
        }
        self.chip.srqs.remove(&srqn);
        hand_back(command, &context)
    }
}
