//! The types of queue pair, and the attributes that each takes with each change of state.

use crate::abi::{self, QpAttrMask as Mask, QpState};

/// The transport of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum QpType {
    /// Reliable connected (RC).
    Reliable = abi::QPT_RC,
    /// Unreliable connected (UC).
    Unreliable = abi::QPT_UC,
    /// Unreliable datagram (UD).
    Datagram = abi::QPT_UD,
    /// Whole Ethernet frames.
    RawPacket = abi::QPT_RAW_PACKET,
    /// The requesting end of an extended reliable connection (XRC).
    XrcSend = abi::QPT_XRC_INI,
    /// The answering end of one.
    XrcReceive = abi::QPT_XRC_TGT,
}

/// The attributes that a change of state must have, and those that it may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transition {
    /// Without these it is refused.
    pub required: Mask,
    /// These may come with it.
    pub optional: Mask,
}

impl Transition {
    /// Whether it can be made with exactly these attributes.
    pub fn takes(&self, mask: Mask) -> bool {
        mask.contains(self.required) && (self.required | self.optional | Mask::STATE).contains(mask)
    }
}

impl QpType {
    /// Whether it has one peer, which it must be connected to.
    pub const fn is_connected(self) -> bool {
        !matches!(self, Self::Datagram | Self::RawPacket)
    }

    /// What a change of state takes, if InfiniBand allows the change.
    pub fn transition(self, from: QpState, to: QpState) -> Option<Transition> {
        use QpState::*;
        let none = Mask::empty();
        let only = |condition, mask| if condition { mask } else { none };
        let is_raw = self == Self::RawPacket;
        let connected = |mask| only(self.is_connected(), mask);
        let requests = matches!(self, Self::Reliable | Self::XrcSend);
        let answers = matches!(self, Self::Reliable | Self::XrcReceive);

        let rights = connected(Mask::ACCESS_FLAGS) | only(self == Self::Datagram, Mask::QKEY);
        let local = rights | only(!is_raw, Mask::PKEY_INDEX);
        let peer = connected(Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | Mask::RQ_PSN);
        let responder = only(answers, Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER);
        let requester = only(requests || answers, Mask::TIMEOUT)
            | only(requests, Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC);
        let paths = connected(Mask::ALT_PATH | Mask::PATH_MIG_STATE);
        let restart = rights | only(!is_raw, Mask::CUR_STATE);
        let running = restart | paths | (responder & Mask::MIN_RNR_TIMER);

        let (required, optional) = match (from, to) {
            (Reset, Error) => return None,
            (_, Reset | Error) => (none, none),
            (Reset, Init) => (local | Mask::PORT, none),
            (Init, Init) => (none, local | only(!is_raw, Mask::PORT)),
            (Init, ReadyToReceive) => (peer | responder, local | (paths & Mask::ALT_PATH)),
            (ReadyToReceive, ReadyToSend) => (requester | only(!is_raw, Mask::SQ_PSN), running),
            (ReadyToSend | SendQueueDrained, ReadyToSend) => (none, running),
            (ReadyToSend, SendQueueDrained) => (none, only(!is_raw, Mask::EN_SQD_ASYNC_NOTIFY)),
            (SendQueueDrained, SendQueueDrained) => {
                let route = connected(Mask::AV) | only(requests || answers, Mask::PORT);
                (none, local | route | paths | responder | requester)
            }
            (SendQueueError, ReadyToSend) => (none, only(!requests && !answers, restart)),
            _ => return None,
        };
        Some(Transition { required, optional })
    }
}
