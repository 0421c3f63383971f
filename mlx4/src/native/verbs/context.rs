//! The part of a queue pair's context that its creation settles, and the card's names for states.

use uverbs::abi::QpState;
use uverbs::{Mtu, QpType};

use super::qp::Qp;
use crate::hw::command::Opcode;
use crate::hw::qp::{self, QpContext, Service};
use crate::hw::wqe::SIZE_UNIT;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::list::NONE;

/// Linux asks for an ACK every 256 packets.
const LOG_ACK_FREQUENCY: u8 = 8;
/// The context counts strides from 16 bytes.
const LOG_STRIDE_UNIT: u8 = SIZE_UNIT.ilog2() as u8;
/// What Linux gives a UD QP. The port's MTU is what limits a datagram.
const LOG_MAX_DATAGRAM: u8 = 13;
/// The MTU code and log2 of the longest message, for a QP that sends whole frames.
const NO_LIMITS: (u8, u8) = (7, 31);

impl<P: Platform> Driver<'_, P> {
    /// Fills in a context of zeros, for the transition `opcode`.
    pub(super) fn describe_qp(
        &self,
        context: &mut QpContext,
        file: u32,
        handle: u32,
        qp: &Qp,
        opcode: Opcode,
    ) {
        let number = |handle| self.table.number(handle).into();
        context.pd = number(qp.pd);
        context.uar = number(file);
        context.local_qpn = self.qp_number(handle, qp).into();
        context.send_cqn = number(qp.send_cq);
        context.receive_cqn = number(qp.receive_cq);
        context.set_state(card_state(qp.state) as u8);
        context.set_service(service(qp.transport) as u8);
        context.set_log_sq_size(qp.send.log_slots);
        context.set_log_sq_stride(qp.send.log_stride - LOG_STRIDE_UNIT);
        if let Some(receive) = qp.receive {
            context.set_log_rq_size(receive.log_slots);
            context.set_log_rq_stride(receive.log_stride - LOG_STRIDE_UNIT);
        }
        if qp.srq != NONE {
            context.set_has_srq(true);
            context.set_srqn(self.table.number(qp.srq));
            context.set_no_credits(true);
        }
        let (mtu, log_max_message) = match qp.transport {
            QpType::Datagram => (Mtu::Bytes4096 as u8, LOG_MAX_DATAGRAM),
            QpType::RawPacket => NO_LIMITS,
            _ => (0, 0),
        };
        context.set_mtu(mtu);
        context.set_log_max_message(log_max_message);
        context.path.set_is_ethernet(qp.transport == QpType::RawPacket);
        context.set_inline_receive(qp.inline_receive);
        context.set_fast_register(self.can_fast_register());
        context.set_log_ack_frequency(LOG_ACK_FREQUENCY);
        if opcode == Opcode::Rst2InitQp {
            if qp.transport == QpType::XrcReceive {
                context.xrcd = self.domain_number(qp.pd).into();
            }
            context.set_keep_vlan(qp.transport == QpType::RawPacket);
            context.set_no_prefetch(qp.no_prefetch);
            context.pages = qp.memory.ring.buffer_pages();
            context.record_address = qp.memory.record_address.into();
        }
    }
}

fn service(transport: QpType) -> Service {
    match transport {
        QpType::Reliable => Service::Rc,
        QpType::Unreliable => Service::Uc,
        QpType::Datagram => Service::Ud,
        QpType::RawPacket => Service::Raw,
        QpType::XrcSend | QpType::XrcReceive => Service::Xrc,
    }
}

fn card_state(state: QpState) -> qp::QpState {
    match state {
        QpState::Reset => qp::QpState::Reset,
        QpState::Init => qp::QpState::Init,
        QpState::ReadyToReceive => qp::QpState::ReadyToReceive,
        QpState::ReadyToSend => qp::QpState::ReadyToSend,
        QpState::SendQueueDrained => qp::QpState::SendQueueDrained,
        QpState::SendQueueError => qp::QpState::SendQueueError,
        QpState::Error => qp::QpState::Error,
    }
}

pub(super) fn verbs_state(state: qp::QpState) -> QpState {
    match state {
        qp::QpState::Reset => QpState::Reset,
        qp::QpState::Init => QpState::Init,
        qp::QpState::ReadyToReceive => QpState::ReadyToReceive,
        qp::QpState::ReadyToSend => QpState::ReadyToSend,
        qp::QpState::SendQueueDraining | qp::QpState::SendQueueDrained => QpState::SendQueueDrained,
        qp::QpState::SendQueueError => QpState::SendQueueError,
        qp::QpState::Error => QpState::Error,
    }
}
