//! Reading a queue pair: from the card's context back to verbs attributes.

use uverbs::abi::{Access, QpDest, QpState, QueryQpReply};
use uverbs::{Errno, Fault, LinkLayer};

use super::qp::Qp;
use super::transition::MIGRATION_STATES;
use crate::hw::MASK_24;
use crate::hw::command::Opcode;
use crate::hw::qp::{self, Path, QpMailbox, RATE_OFFSET, RemoteAccess};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::Object;

impl<P: Platform> Driver<'_, P> {
    pub(super) fn query_qp(&mut self, file: u32, handle: u32) -> Result<QueryQpReply, Fault> {
        let (handle, qp) = self.qp(file, handle)?;
        let (max_recv_wr, max_recv_sge) = qp.receive_capacity();
        let reply = QueryQpReply { max_recv_wr, max_recv_sge, ..QueryQpReply::default() };
        if qp.state == QpState::Reset {
            return Ok(reply);
        }
        let query = Command::new(Opcode::QueryQp, self.qp_number(handle, &qp));
        let QpMailbox { context, .. } = self.query(query)?;
        let card_state = qp::QpState::from_raw(context.state()).ok_or(Errno::EINVAL)?;
        let state = verbs_state(card_state);
        // Only here does the driver learn of a failed send, which the next transition starts from.
        // A card that says "reset" is not believed: that would skip taking the QP from it.
        if state != QpState::Reset {
            self.table.replace(handle, Object::Qp(Qp { state, ..qp }));
        }

        let [dest, alt_dest] = [context.path, context.alternate_path].map(|path| {
            if qp.transport.is_connected() { self.dest(&path) } else { QpDest::default() }
        });
        let rights = context.remote_access();
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, rights.contains(RemoteAccess::READ));
        access.set(Access::REMOTE_WRITE, rights.contains(RemoteAccess::WRITE));
        access.set(Access::REMOTE_ATOMIC, rights.contains(RemoteAccess::ATOMIC));
        let migration = MIGRATION_STATES.iter().position(|&it| it == context.migration_state());
        Ok(QueryQpReply {
            dest,
            alt_dest,
            qkey: context.qkey.get(),
            rq_psn: context.receive_psn(),
            sq_psn: context.send_psn.get() & MASK_24,
            dest_qp_num: context.remote_qpn.get() & MASK_24,
            qp_access_flags: access.bits(),
            pkey_index: context.path.pkey_index.into(),
            alt_pkey_index: context.alternate_path.pkey_index.into(),
            qp_state: state as u8,
            cur_qp_state: state as u8,
            path_mtu: context.mtu(),
            path_mig_state: migration.unwrap_or(0) as u8,
            sq_draining: (card_state == qp::QpState::SqDraining).into(),
            max_rd_atomic: 1 << context.log_requester_reads(),
            max_dest_rd_atomic: 1 << context.log_responder_reads(),
            min_rnr_timer: context.min_rnr_timer(),
            port_num: if state == QpState::Init { qp.port } else { context.path.port_index() + 1 },
            timeout: context.path.timeout(),
            retry_cnt: context.retry_count(),
            rnr_retry: context.rnr_retry(),
            alt_port_num: alt_dest.port_num,
            alt_timeout: context.alternate_path.timeout(),
            ..reply
        })
    }

    fn dest(&self, path: &Path) -> QpDest {
        let port_num = path.port_index() + 1;
        let is_ethernet =
            self.setup.ports.get(port_num).is_ok_and(|port| port.link == LinkLayer::Ethernet);
        let local = QpDest {
            port_num,
            dlid: path.dlid.get(),
            sl: path.service_level() >> u8::from(is_ethernet),
            src_path_bits: path.source(),
            static_rate: path.static_rate.saturating_sub(RATE_OFFSET),
            ..QpDest::default()
        };
        if !path.has_grh() {
            return local;
        }
        QpDest {
            is_global: 1,
            dgid: path.dgid,
            sgid_index: path.gid_index,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class(),
            flow_label: path.flow_label(),
            ..local
        }
    }
}

fn verbs_state(state: qp::QpState) -> QpState {
    match state {
        qp::QpState::Reset => QpState::Reset,
        qp::QpState::Init => QpState::Init,
        qp::QpState::Rtr => QpState::ReadyToReceive,
        qp::QpState::Rts => QpState::ReadyToSend,
        qp::QpState::SqDraining | qp::QpState::SqDrained => QpState::SendQueueDrained,
        qp::QpState::SqError => QpState::SendQueueError,
        qp::QpState::Error => QpState::Error,
    }
}
