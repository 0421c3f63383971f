//! Receive work queues.
//!
//! A work queue is a QP with a number from an aligned block. It has no port of its own, so the card
//! has it only while a spreading QP uses it.

use core::ops::Range;

use uverbs::abi::{self as verbs, CreateQp, CreateWq, CreateWqReply, ModifyWq, QpState};
use uverbs::{Errno, Fault, QpType};

use super::qp::{Qp, silent_rings};
use crate::abi;
use crate::hw::command::Opcode;
use crate::hw::qp::{QpContext, QpMailbox};
use crate::hw::steering::RssContext;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::{Kind, Object};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Wq {
    pub(in crate::native) qp: Qp,
    /// The handles that its block keeps for the same file.
    block: Block,
    /// Whether the file's next work queue follows this one.
    is_newest: bool,
    is_ready: bool,
    /// The spreading QPs that have left reset.
    users: u32,
}

/// Work queues with consecutive handles.
#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Block {
    pub(in crate::native) first: u32,
    pub(super) log_size: u8,
}

impl Block {
    pub(in crate::native) fn handles(self) -> Range<u32> {
        self.first..self.first.saturating_add(1 << self.log_size)
    }
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn create_wq(
        &mut self,
        file: u32,
        request: &CreateWq,
        rings: &abi::CreateWq,
    ) -> Result<CreateWqReply, Fault> {
        let is_known = request.wq_type == verbs::WQT_RQ
            && request.comp_mask | request.create_flags | rings.comp_mask == 0;
        if !is_known || self.max_table_size().unbounded_shr(rings.log_range_size.into()) == 0 {
            return Err(Errno::EOPNOTSUPP.into());
        }
        self.table.resolve(file, request.pd_handle, Kind::Pd)?;
        self.table.resolve(file, request.cq_handle, Kind::Cq)?;
        let (wq_handle, block) = self.next_wq(file, rings.log_range_size)?;
        let as_qp = CreateQp {
            pd_handle: request.pd_handle,
            send_cq_handle: request.cq_handle,
            recv_cq_handle: request.cq_handle,
            max_recv_wr: request.max_wr,
            max_recv_sge: request.max_sge,
            ..CreateQp::default()
        };
        let rings = silent_rings(rings.buf_addr, rings.db_addr);
        let qp = self.new_qp(QpType::RawPacket, &as_qp, &rings)?;
        if wq_handle != block.first {
            self.change_wq(wq_handle - 1, |wq| wq.is_newest = false);
        }
        let is_newest = block.handles().contains(&(wq_handle + 1));
        self.table.insert(
            file,
            wq_handle,
            Object::Wq(Wq { qp, block, is_newest, is_ready: false, users: 0 }),
        );
        let ((max_wr, max_sge), wqn) = (qp.receive_capacity(), self.table.number(wq_handle));
        let response_length = size_of::<CreateWqReply>() as u32;
        Ok(CreateWqReply { comp_mask: 0, response_length, wq_handle, max_wr, max_sge, wqn })
    }

    /// As under Linux, a file fills its last block before it starts another.
    fn next_wq(&self, file: u32, log_size: u8) -> Result<(u32, Block), Fault> {
        let handles = self.table.handles(Kind::Wq);
        let live = handles.clone().filter_map(|handle| Some((handle, self.wq(handle).ok()?)));
        if let Some((handle, wq)) =
            live.clone().find(|(handle, wq)| wq.is_newest && self.table.owner(*handle) == file)
        {
            return if log_size == 0 {
                Ok((handle + 1, wq.block))
            } else {
                Err(Errno::EINVAL.into())
            };
        }
        let base = self.table.number(handles.start).wrapping_sub(handles.start);
        let aligned = |handle: u32| {
            handle + (base.wrapping_add(handle).wrapping_neg() & ((1 << log_size) - 1))
        };
        let mut block = Block { first: aligned(handles.start), log_size };
        // Blocks come in order, so one pass finds the first gap.
        for taken in live.map(|(_, wq)| wq.block.handles()) {
            if taken.start < block.handles().end && block.first < taken.end {
                block.first = aligned(taken.end);
            }
        }
        let fits = block.handles().end <= handles.end;
        fits.then_some((block.first, block))
            .ok_or(Fault::advising(Errno::ENOMEM, "raise Profile::work_queues"))
    }

    pub(super) fn modify_wq(&mut self, file: u32, request: &ModifyWq) -> Result<(), Fault> {
        let handle = self.table.resolve(file, request.wq_handle, Kind::Wq)?;
        let is_ready = match (request.attr_mask, request.wq_state) {
            (verbs::WQ_ATTR_STATE, verbs::WQS_RDY) => true,
            (verbs::WQ_ATTR_STATE, verbs::WQS_RESET) => false,
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        self.settle_wq(handle, Wq { is_ready, ..self.wq(handle)? })
    }

    /// Gives the card a work queue or takes it back, as `wq` calls for, and then records `wq`.
    fn settle_wq(&mut self, handle: u32, mut wq: Wq) -> Result<(), Fault> {
        if !wq.is_ready || wq.users == 0 {
            self.reset_qp(handle, &wq.qp)?;
            wq.qp.state = QpState::Reset;
        } else if wq.qp.state != QpState::ReadyToReceive {
            if wq.qp.state == QpState::Reset {
                self.advance(handle, Qp { state: QpState::Init, ..wq.qp }, None)?;
                self.change_wq(handle, |old| old.qp = Qp { state: QpState::Init, ..wq.qp });
            }
            wq.qp.state = QpState::ReadyToReceive;
            self.advance(handle, wq.qp, None)?;
        }
        self.table.replace(handle, Object::Wq(wq));
        Ok(())
    }

    /// Takes a work queue or a spreading QP one step towards receiving, to `qp.state`.
    pub(super) fn advance(
        &mut self,
        handle: u32,
        qp: Qp,
        rss: Option<&RssContext>,
    ) -> Result<(), Fault> {
        let opcode =
            if qp.state == QpState::Init { Opcode::Rst2InitQp } else { Opcode::Init2RtrQp };
        let mut mailbox = QpMailbox::ZERO;
        self.describe_qp(&mut mailbox.context, self.table.owner(handle), handle, &qp, opcode);
        mailbox.context.set_migration_state(QpContext::MIGRATED);
        if opcode == Opcode::Init2RtrQp {
            self.set_own_port(&mut mailbox.context.path, &qp)?;
        }
        if let Some(rss) = rss {
            mailbox.context.record_address = 0.into();
            mailbox.context.set_rss(rss);
        }
        self.run(Command::new(opcode, self.table.number(handle)).mailbox(&mailbox))
    }

    pub(super) fn wq(&self, handle: u32) -> Result<Wq, Errno> {
        if let Object::Wq(wq) = self.table.object(handle) { Ok(wq) } else { Err(Errno::EINVAL) }
    }

    fn change_wq(&mut self, handle: u32, change: impl FnOnce(&mut Wq)) {
        if let Ok(mut wq) = self.wq(handle) {
            change(&mut wq);
            self.table.replace(handle, Object::Wq(wq));
        }
    }

    /// Adds a spreading QP on `port` to the users of `queues`. If this fails, it uses none.
    pub(super) fn start_using(&mut self, queues: Range<u32>, port: u8) -> Result<(), Fault> {
        let mut live = queues.clone().filter_map(|handle| self.wq(handle).ok());
        if live.any(|wq| wq.users != 0 && wq.qp.port != port) {
            return Err(Errno::EINVAL.into());
        }
        for handle in queues.clone() {
            let wq = self.wq(handle)?;
            self.settle_wq(handle, Wq { users: wq.users + 1, qp: Qp { port, ..wq.qp }, ..wq })
                .inspect_err(|_| self.stop_using(queues.start..handle))?;
        }
        Ok(())
    }

    pub(super) fn stop_using(&mut self, queues: Range<u32>) {
        for handle in queues {
            self.change_wq(handle, |wq| wq.users -= 1);
            // No frame reaches a queue that this leaves on the card, and its own end tries again.
            let _ = self.wq(handle).map(|wq| self.settle_wq(handle, wq));
        }
    }
}
