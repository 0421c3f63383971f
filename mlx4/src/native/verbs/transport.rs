//! What differs between the types of queue pair, and which transitions each allows.

use uverbs::Errno;
use uverbs::abi::{QPT_RC, QpAttrMask as Mask, QpState};

use crate::hw::command::Opcode;
use crate::hw::qp::Service;

/// The types that Linux's mlx4 has and this driver lacks: UC, UD, raw, both ends of XRC, and its own.
const OTHER_TYPES: [u8; 6] = [3, 4, 8, 9, 10, 0xff];

#[derive(Clone, Copy, Debug)]
pub(super) enum Transport {
    Rc,
}

/// The attributes that a transition must have, and those that it may have.
struct Attributes {
    required: Mask,
    optional: Mask,
}

impl Transport {
    pub(super) fn of(qp_type: u8) -> Result<Self, Errno> {
        match qp_type {
            QPT_RC => Ok(Self::Rc),
            other if OTHER_TYPES.contains(&other) => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn service(self) -> Service {
        match self {
            Self::Rc => Service::Rc,
        }
    }

    /// The command for a transition, if InfiniBand allows it with these attributes.
    pub(super) fn transition(self, from: QpState, to: QpState, mask: Mask) -> Option<Opcode> {
        let opcode = opcode(from, to)?;
        let Attributes { required, optional } = match self {
            Self::Rc => reliable_connection(opcode),
        };
        (mask.contains(required) && (required | optional | Mask::STATE).contains(mask))
            .then_some(opcode)
    }
}

fn opcode(from: QpState, to: QpState) -> Option<Opcode> {
    use QpState::*;
    Some(match (from, to) {
        (_, Reset) => Opcode::ToResetQp,
        (Reset, Error) => return None,
        (_, Error) => Opcode::ToErrorQp,
        (Reset, Init) => Opcode::Rst2InitQp,
        (Init, Init) => Opcode::Init2InitQp,
        (Init, ReadyToReceive) => Opcode::Init2RtrQp,
        (ReadyToReceive, ReadyToSend) => Opcode::Rtr2RtsQp,
        (ReadyToSend, ReadyToSend) => Opcode::Rts2RtsQp,
        (ReadyToSend, SendQueueDrained) => Opcode::Rts2SqdQp,
        (SendQueueDrained, SendQueueDrained) => Opcode::Sqd2SqdQp,
        (SendQueueDrained, ReadyToSend) => Opcode::Sqd2RtsQp,
        (SendQueueError, ReadyToSend) => Opcode::SqErr2RtsQp,
        _ => return None,
    })
}

fn reliable_connection(opcode: Opcode) -> Attributes {
    let none = Mask::empty();
    let local = Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS;
    let peer = Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN;
    let responder = Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let requester = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    let paths = Mask::ALT_PATH | Mask::PATH_MIG_STATE;
    let running = paths | Mask::CUR_STATE | Mask::ACCESS_FLAGS | Mask::MIN_RNR_TIMER;
    let (required, optional) = match opcode {
        Opcode::Rst2InitQp => (local, none),
        Opcode::Init2InitQp => (none, local),
        Opcode::Init2RtrQp => {
            (peer | responder, Mask::ALT_PATH | Mask::ACCESS_FLAGS | Mask::PKEY_INDEX)
        }
        Opcode::Rtr2RtsQp => (requester | Mask::SQ_PSN, running),
        Opcode::Rts2RtsQp | Opcode::Sqd2RtsQp => (none, running),
        Opcode::Rts2SqdQp => (none, Mask::EN_SQD_ASYNC_NOTIFY),
        Opcode::Sqd2SqdQp => (none, local | responder | requester | paths | Mask::AV),
        _ => (none, none),
    };
    Attributes { required, optional }
}
