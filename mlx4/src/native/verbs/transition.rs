//! Changing a queue pair: from verbs attributes to the card's context.

use uverbs::abi::{Access, ModifyQp, QpAttrMask as Mask, QpDest, QpState};
use uverbs::{Errno, Fault, LinkLayer, Mtu, QpType};
use zerocopy::TryFromBytes;

use super::qp::Qp;
use crate::hw::MASK_24;
use crate::hw::command::Opcode;
use crate::hw::qp::{
    self, NOTIFY_DRAINED, OptionalParameters as Optional, Path, QpContext, QpMailbox, RATE_OFFSET,
    RemoteAccess, Service,
};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::icm::LOG_RESPONDER_READS;
use crate::native::list::NONE;
use crate::native::table::Object;

/// Linux asks for an ACK every 256 packets.
const LOG_ACK_FREQUENCY: u8 = 8;
/// The context counts strides from 16 bytes.
const LOG_STRIDE_UNIT: u8 = 4;
/// What Linux gives a UD QP. The port's MTU is what limits a datagram.
const LOG_MAX_DATAGRAM: u8 = 13;
/// The MTU code and log2 of the longest message, for a QP that sends whole frames.
const NO_LIMITS: (u8, u8) = (7, 31);
/// The verbs rate of 2.5 Gb/s.
const SLOWEST_RATE: u8 = 2;
/// The card's migration states, in the order of the verbs ones: migrated, rearm, armed.
pub(super) const MIGRATION_STATES: [u8; 3] = [QpContext::MIGRATED, 1, 0];

const ALL_REMOTE_ACCESS: Optional =
    Optional::REMOTE_READ.union(Optional::REMOTE_WRITE).union(Optional::REMOTE_ATOMIC);

/// The attributes that the card takes only when it is told to.
const OPTIONAL: [(Mask, Optional); 12] = [
    (Mask::PATH_MIG_STATE, Optional::MIGRATION_STATE),
    (Mask::PKEY_INDEX, Optional::PKEY_INDEX),
    (Mask::AV, Optional::PRIMARY_PATH.union(Optional::SCHEDULE_QUEUE)),
    (Mask::TIMEOUT, Optional::ACK_TIMEOUT),
    (Mask::ALT_PATH, Optional::ALTERNATE_PATH),
    (Mask::RNR_RETRY, Optional::RNR_RETRY),
    (Mask::RETRY_CNT, Optional::RETRY_COUNT),
    (Mask::MAX_QP_RD_ATOMIC, Optional::REQUESTER_READS),
    (Mask::MAX_DEST_RD_ATOMIC, Optional::RESPONDER_READS.union(ALL_REMOTE_ACCESS)),
    (Mask::ACCESS_FLAGS, ALL_REMOTE_ACCESS),
    (Mask::MIN_RNR_TIMER, Optional::RNR_TIMER),
    (Mask::QKEY, Optional::QKEY),
];

/// A request, and the attributes in it that count.
struct Change<'a> {
    request: &'a ModifyQp,
    mask: Mask,
}

impl Change<'_> {
    fn given<T>(&self, attribute: Mask, value: T) -> Option<T> {
        self.mask.contains(attribute).then_some(value)
    }

    /// The value, or zero if the request does not give it.
    fn field<T: Default>(&self, attribute: Mask, value: T) -> T {
        self.given(attribute, value).unwrap_or_default()
    }

    fn state(&self, attribute: Mask, value: u8, otherwise: QpState) -> Result<QpState, Errno> {
        let state =
            self.given(attribute, [value]).map(|value| QpState::try_read_from_bytes(&value).ok());
        state.unwrap_or(Some(otherwise)).ok_or(Errno::EINVAL)
    }
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn modify_qp(&mut self, file: u32, request: &ModifyQp) -> Result<(), Fault> {
        let change =
            Change { request, mask: Mask::from_bits(request.attr_mask).ok_or(Errno::EOPNOTSUPP)? };
        let (handle, old) = self.qp(file, request.qp_handle)?;
        let from = change.state(Mask::CUR_STATE, request.cur_qp_state, old.state)?;
        let state = change.state(Mask::STATE, request.qp_state, from)?;
        let rule = old.transport.transition(from, state);
        rule.filter(|rule| rule.takes(change.mask)).ok_or(Errno::EINVAL)?;
        let opcode = opcode(from, state);
        // A new path takes a drained QP to that path's port.
        let path_port =
            change.given(Mask::AV, request.dest.port_num).filter(|_| opcode == Opcode::Sqd2SqdQp);
        let access = Access::from_bits_retain(request.qp_access_flags);
        let qp = Qp {
            state,
            port: change.given(Mask::PORT, request.port_num).or(path_port).unwrap_or(old.port),
            access: change.given(Mask::ACCESS_FLAGS, access).unwrap_or(old.access),
            responder_reads: (change.given(Mask::MAX_DEST_RD_ATOMIC, request.max_dest_rd_atomic))
                .unwrap_or(old.responder_reads),
            ..old
        };

        if opcode == Opcode::ToResetQp {
            self.reset_qp(handle, &old)?;
        } else {
            let mut mailbox =
                QpMailbox { context: self.identity(file, handle, &qp, opcode), ..QpMailbox::ZERO };
            let named = OPTIONAL.iter().filter(|(attribute, _)| change.mask.contains(*attribute));
            let mut optional: Optional = named.map(|&(_, parameter)| parameter).collect();
            self.set_paths(&mut mailbox.context, &qp, &change)?;
            self.set_connection(&mut mailbox.context, &qp, &change)?;
            if opcode == Opcode::Sqd2SqdQp && change.mask & (Mask::PORT | Mask::AV) == Mask::PORT {
                mailbox.context.path.set_port_index(qp.port.wrapping_sub(1));
                optional |= Optional::SCHEDULE_QUEUE;
            }
            if opcode == Opcode::Init2RtrQp && !qp.transport.is_connected() {
                optional |= self.set_own_port(&mut mailbox.context.path, &qp)?;
            }
            mailbox.set_optional_parameters(optional);
            let notify = change.field(Mask::EN_SQD_ASYNC_NOTIFY, request.en_sqd_async_notify != 0);
            let modifier = self.qp_number(handle, &qp) | if notify { NOTIFY_DRAINED } else { 0 };
            self.run(Command::new(opcode, modifier).mailbox(&mailbox))?;
        }
        self.table.replace(handle, Object::Qp(qp));
        Ok(())
    }

    /// The part of the context that creation settled.
    pub(super) fn identity(&self, file: u32, handle: u32, qp: &Qp, opcode: Opcode) -> QpContext {
        let number = |handle| self.table.number(handle).into();
        let mut context = QpContext {
            pd: number(qp.pd),
            uar: number(file),
            local_qpn: self.qp_number(handle, qp).into(),
            send_cqn: number(qp.send_cq),
            receive_cqn: number(qp.receive_cq),
            ..QpContext::ZERO
        };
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
        context
    }

    /// With no connection, a path names only the port. Returns what the card must be told to take.
    pub(super) fn set_own_port(&self, path: &mut Path, qp: &Qp) -> Result<Optional, Errno> {
        let port = self.setup.ports.get(qp.port)?;
        path.schedule_queue = Path::DEFAULT_SCHEDULE;
        path.set_port_index(port.number - 1);
        match (qp.transport, port.link) {
            (QpType::RawPacket, LinkLayer::InfiniBand) => Err(Errno::EINVAL),
            (QpType::Datagram, LinkLayer::Ethernet) => {
                path.set_is_ethernet(true);
                path.set_has_grh(true);
                Ok(Optional::PRIMARY_PATH)
            }
            _ => Ok(Optional::empty()),
        }
    }

    /// Where packets go.
    fn set_paths(&self, context: &mut QpContext, qp: &Qp, change: &Change) -> Result<(), Fault> {
        let request = change.request;
        if let Some(dest) = change.given(Mask::AV, &request.dest) {
            context.path = self.path(dest, qp.port)?;
        }
        context.path.pkey_index =
            self.pkey_index(qp.port, change.field(Mask::PKEY_INDEX, request.pkey_index))?;
        context.path.set_timeout(change.field(Mask::TIMEOUT, request.timeout));
        if let Some(dest) = change.given(Mask::ALT_PATH, &request.alt_dest) {
            if self.setup.ports.get(qp.port)?.link == LinkLayer::Ethernet {
                return Err(Fault::advising(Errno::EOPNOTSUPP, "RoCE has no alternate paths"));
            }
            context.alternate_path = self.path(dest, request.alt_port_num)?;
            context.alternate_path.pkey_index =
                self.pkey_index(request.alt_port_num, request.alt_pkey_index)?;
            context.alternate_path.set_timeout(request.alt_timeout);
        }
        let migration = usize::from(change.field(Mask::PATH_MIG_STATE, request.path_mig_state));
        context.set_migration_state(*MIGRATION_STATES.get(migration).ok_or(Errno::EINVAL)?);
        context.remote_qpn = (change.field(Mask::DEST_QPN, request.dest_qp_num) & MASK_24).into();
        context.qkey = change.field(Mask::QKEY, request.qkey).into();
        Ok(())
    }

    /// How the two ends talk.
    fn set_connection(
        &self,
        context: &mut QpContext,
        qp: &Qp,
        change: &Change,
    ) -> Result<(), Errno> {
        let request = change.request;
        if let Some(mtu) = change.given(Mask::PATH_MTU, request.path_mtu) {
            context.set_mtu(Mtu::try_read_from_bytes(&[mtu]).map_err(|_| Errno::EINVAL)? as u8);
            context.set_log_max_message(self.setup.caps.log_max_message());
        }
        context.send_psn = (change.field(Mask::SQ_PSN, request.sq_psn) & MASK_24).into();
        context.set_retry_count(change.field(Mask::RETRY_CNT, request.retry_cnt));
        context.set_rnr_retry(change.field(Mask::RNR_RETRY, request.rnr_retry));
        let reads = change.field(Mask::MAX_QP_RD_ATOMIC, request.max_rd_atomic);
        context.set_log_requester_reads(log_reads(reads, self.max_requester_reads())?);

        context.set_receive_psn(change.field(Mask::RQ_PSN, request.rq_psn));
        context.set_min_rnr_timer(change.field(Mask::MIN_RNR_TIMER, request.min_rnr_timer));
        let reads = change.field(Mask::MAX_DEST_RD_ATOMIC, request.max_dest_rd_atomic);
        context.set_log_responder_reads(log_reads(reads, 1 << LOG_RESPONDER_READS)?);
        if change.mask.intersects(Mask::ACCESS_FLAGS | Mask::MAX_DEST_RD_ATOMIC) {
            context.set_remote_access(remote_access(qp));
        }
        Ok(())
    }

    fn pkey_index(&self, port: u8, index: u16) -> Result<u8, Errno> {
        let pkeys = self.setup.ports.get(port)?.pkeys;
        u8::try_from(index).ok().filter(|_| index < pkeys).ok_or(Errno::EINVAL)
    }

    fn path(&self, dest: &QpDest, port: u8) -> Result<Path, Fault> {
        let port = self.setup.ports.get(port)?;
        let is_global = dest.is_global != 0;
        if dest.port_num != port.number || is_global && u16::from(dest.sgid_index) >= port.gids {
            return Err(Errno::EINVAL.into());
        }
        let mut path = Path {
            dlid: dest.dlid.into(),
            static_rate: self.static_rate(dest.static_rate),
            schedule_queue: Path::DEFAULT_SCHEDULE,
            ..Path::ZERO
        };
        path.set_port_index(port.number - 1);
        path.set_service_level(dest.sl);
        path.set_source(dest.src_path_bits);
        if is_global {
            path.set_has_grh(true);
            (path.dgid, path.gid_index, path.hop_limit) =
                (dest.dgid, dest.sgid_index, dest.hop_limit);
            path.set_traffic_class(dest.traffic_class);
            path.set_flow_label(dest.flow_label);
        }
        match port.link {
            LinkLayer::InfiniBand => {}
            LinkLayer::Ethernet if is_global => self.setup.roce.complete_path(port, &mut path)?,
            LinkLayer::Ethernet => return Err(Errno::EINVAL.into()),
        }
        Ok(path)
    }

    /// The nearest code at or below the rate that the card has. 0 is the port's own rate.
    fn static_rate(&self, rate: u8) -> u8 {
        if rate == 0 {
            return 0;
        }
        let (wanted, slowest) = (rate.saturating_add(RATE_OFFSET), SLOWEST_RATE + RATE_OFFSET);
        let supported = self.setup.caps.static_rates.get();
        let is_supported = |code: &u8| supported.unbounded_shr((*code).into()) & 1 != 0;
        (slowest..=wanted).rev().find(is_supported).unwrap_or(slowest.min(wanted))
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

/// The command for a transition that is allowed.
fn opcode(from: QpState, to: QpState) -> Opcode {
    use QpState::*;
    match (from, to) {
        (_, Reset) => Opcode::ToResetQp,
        (_, Error | SendQueueError) => Opcode::ToErrorQp,
        (Reset, Init) => Opcode::Rst2InitQp,
        (_, Init) => Opcode::Init2InitQp,
        (_, ReadyToReceive) => Opcode::Init2RtrQp,
        (ReadyToReceive, ReadyToSend) => Opcode::Rtr2RtsQp,
        (SendQueueDrained, ReadyToSend) => Opcode::Sqd2RtsQp,
        (SendQueueError, ReadyToSend) => Opcode::SqErr2RtsQp,
        (_, ReadyToSend) => Opcode::Rts2RtsQp,
        (ReadyToSend, SendQueueDrained) => Opcode::Rts2SqdQp,
        (_, SendQueueDrained) => Opcode::Sqd2SqdQp,
    }
}

fn card_state(state: QpState) -> qp::QpState {
    match state {
        QpState::Reset => qp::QpState::Reset,
        QpState::Init => qp::QpState::Init,
        QpState::ReadyToReceive => qp::QpState::Rtr,
        QpState::ReadyToSend => qp::QpState::Rts,
        QpState::SendQueueDrained => qp::QpState::SqDrained,
        QpState::SendQueueError => qp::QpState::SqError,
        QpState::Error => qp::QpState::Error,
    }
}

fn log_reads(reads: u8, limit: u32) -> Result<u8, Errno> {
    let reads = Some(u32::from(reads)).filter(|&reads| reads <= limit).ok_or(Errno::EINVAL)?;
    Ok(reads.next_power_of_two().trailing_zeros() as u8)
}

/// The card has no way to say "no reads in flight" but to refuse them.
fn remote_access(qp: &Qp) -> RemoteAccess {
    let answers = qp.responder_reads != 0;
    let mut access = RemoteAccess::empty();
    access.set(RemoteAccess::WRITE, qp.access.contains(Access::REMOTE_WRITE));
    access.set(RemoteAccess::READ, answers && qp.access.contains(Access::REMOTE_READ));
    access.set(RemoteAccess::ATOMIC, answers && qp.access.contains(Access::REMOTE_ATOMIC));
    access
}
