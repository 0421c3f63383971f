//! Reading a queue pair: from the card's context back to verbs attributes.

use uverbs::abi::{Access, QpDest, QpState, QueryQpReply};
use uverbs::{Errno, Fault};

use super::context::verbs_state;
use super::qp::Qp;
use super::transition::MIGRATION_STATES;
use crate::hw::MASK_24;
use crate::hw::command::Opcode;
use crate::hw::qp::{self, QpMailbox, RemoteAccess};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::Object;

impl<P: Platform> Driver<'_, P> {
    #[inline(never)]
    pub(super) fn query_qp(&mut self, file: u32, handle: u32) -> Result<QueryQpReply, Fault> {
        let (handle, &qp) = self.qp(file, handle)?;
        let (max_recv_wr, max_recv_sge) = qp.receive_capacity();
        let reply = QueryQpReply { max_recv_wr, max_recv_sge, ..QueryQpReply::default() };
        if qp.state == QpState::Reset {
            return Ok(reply);
        }
        let query = Command::new(Opcode::QueryQp, self.qp_number(handle, &qp));
        let context = self.query::<QpMailbox>(query)?.context;
        let card_state = qp::QpState::from_raw(context.state()).ok_or(Errno::EINVAL)?;
        let state = verbs_state(card_state);
        // Only here does the driver learn of a failed send, which the next transition starts from.
        // A card that says "reset" is not believed: that would skip taking the QP from it.
        if state != QpState::Reset {
            self.table.replace(handle, Object::Qp(Qp { state, ..qp }));
        }

        let dest =
            |path| if qp.transport.is_connected() { self.dest(path) } else { QpDest::default() };
        let (dest, alt_dest) = (dest(&context.path), dest(&context.alternate_path));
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
            sq_draining: (card_state == qp::QpState::SendQueueDraining).into(),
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
}
