//! Changing a queue pair: from verbs attributes to the card's context.

use uverbs::abi::{Access, ModifyQp, QpAttrMask as Mask, QpState};
use uverbs::{Errno, Fault, LinkLayer, Mtu};
use zerocopy::TryFromBytes;

use super::qp::Qp;
use crate::hw::MASK_24;
use crate::hw::command::Opcode;
use crate::hw::qp::{
    NOTIFY_DRAINED, OptionalParameters as Optional, QpContext, QpMailbox, RemoteAccess,
};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::icm::LOG_RESPONDER_READS;
use crate::native::table::Object;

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
    #[inline(never)]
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
        let mut qp = *old;
        if opcode == Opcode::ToResetQp {
            self.reset_qp(handle, &qp)?;
        }
        let access = Access::from_bits_retain(request.qp_access_flags);
        let responder_reads = change.given(Mask::MAX_DEST_RD_ATOMIC, request.max_dest_rd_atomic);
        qp.state = state;
        qp.port = change.given(Mask::PORT, request.port_num).or(path_port).unwrap_or(qp.port);
        qp.access = change.given(Mask::ACCESS_FLAGS, access).unwrap_or(qp.access);
        qp.responder_reads = responder_reads.unwrap_or(qp.responder_reads);

        if opcode != Opcode::ToResetQp {
            let mut mailbox = QpMailbox::ZERO;
            self.describe_qp(&mut mailbox.context, file, handle, &qp, opcode);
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

    /// Where packets go.
    fn set_paths(&self, context: &mut QpContext, qp: &Qp, change: &Change) -> Result<(), Fault> {
        let request = change.request;
        if let Some(dest) = change.given(Mask::AV, &request.dest) {
            self.set_path(&mut context.path, dest, qp.port)?;
        }
        context.path.pkey_index =
            self.pkey_index(qp.port, change.field(Mask::PKEY_INDEX, request.pkey_index))?;
        context.path.set_timeout(change.field(Mask::TIMEOUT, request.timeout));
        if let Some(dest) = change.given(Mask::ALT_PATH, &request.alt_dest) {
            if self.setup.ports.get(qp.port)?.link == LinkLayer::Ethernet {
                return Err(Fault::advising(Errno::EOPNOTSUPP, "RoCE has no alternate paths"));
            }
            self.set_path(&mut context.alternate_path, dest, request.alt_port_num)?;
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
