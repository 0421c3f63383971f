//! The commands of QPs. Each transition takes only some fields of its mailbox.

use mlx4::hw::MASK_24;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::eq::EventType;
use mlx4::hw::qp::{
    NOTIFY_DRAINED, OptionalParameters, Path, QpContext, QpMailbox, QpState, RemoteAccess, Service,
};
use mlx4::hw::uar::{FIRST_QUEUE_UAR, ReceiveRecord};

use super::{Outcome, done, ensure, output};
use crate::card::Card;
use crate::card::eq::event;
use crate::card::qp::{Activity, Qp};
use crate::{Command, Host, Table, Violation};

/// The state that a transition starts from, the one that it ends in, and what it always takes.
fn transition(opcode: Opcode) -> (QpState, QpState, OptionalParameters) {
    use {OptionalParameters as Takes, QpState::*};
    let path = Takes::PRIMARY_PATH | Takes::SCHEDULE_QUEUE | Takes::COUNTER_INDEX;
    let retries = Takes::ACK_TIMEOUT | Takes::RETRY_COUNT | Takes::RNR_RETRY;
    match opcode {
        Opcode::Init2InitQp => (Init, Init, Takes::empty()),
        Opcode::Init2RtrQp => {
            (Init, ReadyToReceive, path | Takes::RESPONDER_READS | Takes::RNR_TIMER)
        }
        Opcode::Rtr2RtsQp => (ReadyToReceive, ReadyToSend, retries | Takes::REQUESTER_READS),
        Opcode::SqErr2RtsQp => (SendQueueError, ReadyToSend, Takes::empty()),
        // A WQE runs from start to end at once, so a queue drains at once.
        Opcode::Rts2SqdQp => (ReadyToSend, SendQueueDrained, Takes::empty()),
        Opcode::Sqd2SqdQp => (SendQueueDrained, SendQueueDrained, Takes::empty()),
        Opcode::Sqd2RtsQp => (SendQueueDrained, ReadyToSend, Takes::empty()),
        _ => (ReadyToSend, ReadyToSend, Takes::empty()),
    }
}

fn take_parameter(context: &mut QpContext, new: &QpContext, parameter: OptionalParameters) {
    use OptionalParameters as Takes;
    let mut take_right = |right| {
        context
            .set_remote_access((context.remote_access() - right) | (new.remote_access() & right));
    };
    match parameter {
        Takes::REMOTE_READ => take_right(RemoteAccess::READ),
        Takes::REMOTE_WRITE => take_right(RemoteAccess::WRITE),
        Takes::REMOTE_ATOMIC => take_right(RemoteAccess::ATOMIC),
        Takes::PRIMARY_PATH => {
            let old = context.path;
            let Path { pkey_index, counter_index, schedule_queue, .. } = old;
            context.path = Path { pkey_index, counter_index, schedule_queue, ..new.path };
            context.path.set_timeout(old.timeout());
        }
        Takes::ALTERNATE_PATH => context.alternate_path = new.alternate_path,
        Takes::PKEY_INDEX => context.path.pkey_index = new.path.pkey_index,
        Takes::COUNTER_INDEX => context.path.counter_index = new.path.counter_index,
        Takes::SCHEDULE_QUEUE => context.path.schedule_queue = new.path.schedule_queue,
        Takes::ACK_TIMEOUT => context.path.set_timeout(new.path.timeout()),
        Takes::QKEY => context.qkey = new.qkey,
        Takes::RNR_TIMER => context.set_min_rnr_timer(new.min_rnr_timer()),
        Takes::REQUESTER_READS => context.set_log_requester_reads(new.log_requester_reads()),
        Takes::RESPONDER_READS => context.set_log_responder_reads(new.log_responder_reads()),
        Takes::MIGRATION_STATE => context.set_migration_state(new.migration_state()),
        Takes::RETRY_COUNT => context.set_retry_count(new.retry_count()),
        Takes::RNR_RETRY => context.set_rnr_retry(new.rnr_retry()),
        _ => {}
    }
}

impl<H: Host> Card<H> {
    fn qp_number(&mut self, command: &Command) -> Result<u32, Status> {
        let qpn = command.input_modifier & MASK_24;
        self.check_index(Table::Qp, qpn & self.chip.qps.index_mask)?;
        Ok(qpn)
    }

    /// Checks the UAR of a QP or a CQ.
    pub(super) fn check_uar(&self, uar: u32) -> Result<(), Status> {
        let uars = FIRST_QUEUE_UAR..1 << self.chip.hca.log_uars.min(24);
        ensure(uars.contains(&uar), Status::BadParameter)
    }

    pub(super) fn create_qp(&mut self, command: &Command) -> Outcome {
        let qpn = self.qp_number(command)?;
        if self.chip.qps.get(qpn).is_some() {
            return Err(self.wrong_state(command, Status::BadQpState));
        }
        let context = QpContext { local_qpn: qpn.into(), ..command.layout::<QpMailbox>()?.context };
        let qp =
            Qp::new(context, Service::from_raw(context.service()).ok_or(Status::BadParameter)?);
        self.check_uar(context.uar.get())?;
        self.check_pd(context.pd.get())?;
        if qp.rss.is_none() {
            ensure(
                context.log_sq_size() <= self.config.caps.log_max_qp_size,
                Status::ExceedsLimit,
            )?;
            self.check_mtt_offset(context.pages.mtt_offset())?;
        }
        if qp.receive.is_some() {
            ensure(
                context.log_rq_size() <= self.config.caps.log_max_qp_size,
                Status::ExceedsLimit,
            )?;
            self.check_record::<ReceiveRecord>(context.record_address.get())?;
        }
        for number in [context.send_cqn.get(), context.receive_cqn.get()] {
            if qp.service != Service::Xrc && !self.chip.cqs.contains_key(&number) {
                self.bus.flag(Violation::NoSuchQueue { table: Table::Cq, number });
                return Err(Status::BadResource);
            }
        }
        self.chip.qps.insert(qpn, qp);
        done()
    }

    pub(super) fn move_qp(&mut self, command: &Command) -> Outcome {
        let qpn = self.qp_number(command)?;
        let (from, to, always) = transition(command.opcode);
        let qp = match self.chip.qps.get_mut(qpn) {
            Some(qp) if qp.state == from => qp,
            // A QP can fail at any moment, so the driver may not know yet.
            Some(qp) if matches!(qp.state, QpState::Error | QpState::SendQueueError) => {
                return Err(Status::BadQpState);
            }
            _ => return Err(self.wrong_state(command, Status::BadQpState)),
        };
        if let Ok(mailbox) = command.layout::<QpMailbox>() {
            let (context, new) = (&mut qp.context, &mailbox.context);
            for parameter in (always | mailbox.optional_parameters()).iter() {
                take_parameter(context, new, parameter);
            }
            if command.opcode == Opcode::Init2RtrQp {
                (context.mtu_message, context.remote_qpn) = (new.mtu_message, new.remote_qpn);
                context.set_receive_psn(new.receive_psn());
            } else if command.opcode == Opcode::Rtr2RtsQp {
                context.send_psn = (new.send_psn.get() & MASK_24).into();
            }
        }
        qp.state = to;
        // What was posted while the queue was drained, or was waiting then, runs now.
        if (from, to) == (QpState::SendQueueDrained, QpState::ReadyToSend) {
            if qp.activity != Activity::Busy {
                qp.activity = Activity::Idle;
            }
            self.chip.qps.wake(qpn);
        }
        if command.opcode == Opcode::Rts2SqdQp && command.input_modifier & NOTIFY_DRAINED != 0 {
            self.report(event(EventType::SendQueueDrained, qpn));
        }
        done()
    }

    pub(super) fn stop_qp(&mut self, command: &Command) -> Outcome {
        let qpn = self.qp_number(command)?;
        self.check_doorbell(qpn);
        if command.opcode == Opcode::ToResetQp {
            self.chip.qps.remove(qpn);
        } else if self.chip.qps.get(qpn).is_some() {
            self.fail_qp(qpn, None);
        } else {
            return Err(self.wrong_state(command, Status::BadQpState));
        }
        done()
    }

    pub(super) fn query_qp(&mut self, command: &Command) -> Outcome {
        let qpn = self.qp_number(command)?;
        let mut mailbox = QpMailbox::ZERO;
        if let Some(qp) = self.chip.qps.get(qpn) {
            mailbox.context = QpContext {
                sq_counter: (qp.send.head as u16).into(),
                rq_counter: qp.receive.as_ref().map_or(0, |queue| queue.consumed).into(),
                ..qp.context
            };
            mailbox.context.set_state(qp.state as u8);
        }
        output(&mailbox)
    }

    pub(super) fn configure_special_qps(&mut self, command: &Command) -> Outcome {
        let base = command.input_modifier & MASK_24;
        ensure(base.is_multiple_of(8), Status::BadParameter)?;
        self.chip.special_qps = Some(base).filter(|&base| base != 0);
        done()
    }
}
