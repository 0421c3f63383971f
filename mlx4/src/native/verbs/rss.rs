//! Receive work queues, their indirection tables, and the QPs that spread frames over a table.
//!
//! The card has no table: it adds the low bits of the hash to the number of a first QP. So a work
//! queue is a QP with a number from an aligned block, and a table only names such a block. A work
//! queue has no port of its own, so the card has it only while a spreading QP uses it.

use core::ops::Range;

use uverbs::abi::{
    self as verbs, CreateQp, CreateQpEx, CreateQpExReply, CreateQpReply, CreateTable,
    CreateTableReply, CreateWq, CreateWqReply, ModifyQp, ModifyWq, QpAttrMask as Mask, QpState,
};
use uverbs::{Errno, Fault, LinkLayer, QpType};
use zerocopy::FromBytes;

use super::qp::{MIN_SEND_STRIDE, Qp};
use crate::abi::{self, CreateQpRss};
use crate::ethernet::Hashed;
use crate::hw::caps::Features;
use crate::hw::command::Opcode;
use crate::hw::qp::{QpContext, QpMailbox};
use crate::hw::steering::{RssContext, RssFields};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::{Kind, Object};

const IPV4: u64 = Hashed::IPV4.bits();
const IPV6: u64 = Hashed::IPV6.bits();
const TCP: u64 = Hashed::TCP.bits();
const UDP: u64 = Hashed::UDP.bits();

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
    log_size: u8,
}

impl Block {
    pub(in crate::native) fn handles(self) -> Range<u32> {
        self.first..self.first.saturating_add(1 << self.log_size)
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Spreader {
    pub(in crate::native) pd: u32,
    pub(in crate::native) table: u32,
    block: Block,
    rss: RssContext,
    state: QpState,
    port: u8,
}

impl<P: Platform> Driver<'_, P> {
    /// The most entries of a table, or 0 if the card cannot spread frames.
    fn max_table_size(&self) -> u32 {
        let (caps, queues) = (&self.setup.caps, self.setup.profile.work_queues);
        let log = queues
            .checked_ilog2()
            .filter(|_| self.setup.ports.has_ethernet() && caps.has_toeplitz());
        log.map_or(0, |log| 1 << log.min(caps.log_max_rss_table().into()))
    }

    /// Adds the limits of RSS and of TCP segmentation.
    pub(super) fn report_ethernet(
        &self,
        neutral: &mut verbs::QueryDeviceExReply,
        private: &mut abi::QueryDeviceReply,
    ) {
        let supported_qpts = 1 << verbs::QPT_RAW_PACKET;
        if let size @ 1.. = self.max_table_size() {
            neutral.max_wq_type_rq = self.setup.profile.work_queues;
            neutral.rss_caps = verbs::RssCaps {
                supported_qpts,
                max_rwq_indirection_tables: self.setup.profile.extras,
                max_rwq_indirection_table_size: size,
                reserved: 0,
            };
            private.rss_caps.rx_hash_fields_mask = self.hashable_fields();
            private.rss_caps.rx_hash_function = abi::RX_HASH_FUNC_TOEPLITZ;
        }
        if let (log @ 1.., true) = (self.setup.caps.log_max_gso(), self.setup.ports.has_ethernet())
        {
            private.tso_caps = abi::TsoCaps { max_tso: 1 << log, supported_qpts };
        }
    }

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
        self.table.find(file, request.pd_handle, Kind::Pd)?;
        self.table.find(file, request.cq_handle, Kind::Cq)?;
        let (wq_handle, block) = self.next_wq(file, rings.log_range_size)?;
        let as_qp = CreateQp {
            pd_handle: request.pd_handle,
            send_cq_handle: request.cq_handle,
            recv_cq_handle: request.cq_handle,
            max_recv_wr: request.max_wr,
            max_recv_sge: request.max_sge,
            ..CreateQp::default()
        };
        // The card wants a send queue, so there is one of one slot.
        let (buf_addr, db_addr) = (rings.buf_addr, rings.db_addr);
        let rings = abi::CreateQp {
            buf_addr,
            db_addr,
            log_sq_stride: MIN_SEND_STRIDE,
            sq_no_prefetch: 1,
            ..Default::default()
        };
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
    fn advance(&mut self, handle: u32, qp: Qp, rss: Option<&RssContext>) -> Result<(), Fault> {
        let opcode =
            if qp.state == QpState::Init { Opcode::Rst2InitQp } else { Opcode::Init2RtrQp };
        let context = self.identity(self.table.owner(handle), handle, &qp, opcode);
        let mut mailbox = QpMailbox { context, ..QpMailbox::ZERO };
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

    fn wq(&self, handle: u32) -> Result<Wq, Errno> {
        if let Object::Wq(wq) = self.table.object(handle) { Ok(wq) } else { Err(Errno::EINVAL) }
    }

    fn change_wq(&mut self, handle: u32, change: impl FnOnce(&mut Wq)) {
        if let Ok(mut wq) = self.wq(handle) {
            change(&mut wq);
            self.table.replace(handle, Object::Wq(wq));
        }
    }

    pub(super) fn create_table(
        &mut self,
        file: u32,
        request: &CreateTable,
        tail: &[u8],
    ) -> Result<CreateTableReply, Fault> {
        let (first, _) = u32::read_from_prefix(tail).map_err(|_| Errno::ENOSPC)?;
        if self.max_table_size().unbounded_shr(request.log_ind_tbl_size) == 0 {
            return Err(Errno::EINVAL.into());
        }
        let block = Block { first, log_size: request.log_ind_tbl_size as u8 };
        let mut given = tail.as_chunks().0.iter().copied().map(u32::from_ne_bytes);
        for expected in block.handles() {
            let handle = self.table.resolve(file, given.next().ok_or(Errno::ENOSPC)?, Kind::Wq)?;
            if handle != expected
                || self.table.number(first).trailing_zeros() < request.log_ind_tbl_size
            {
                return Err(Errno::EINVAL.into());
            }
        }
        let ind_tbl_handle = self.table.vacancy(Kind::Extra)?;
        self.table.insert(file, ind_tbl_handle, Object::Table(block));
        let response_length = size_of::<CreateTableReply>() as u32;
        Ok(CreateTableReply { response_length, ind_tbl_handle, ..CreateTableReply::default() })
    }

    pub(super) fn create_spreader(
        &mut self,
        file: u32,
        request: &CreateQpEx,
        hash: &CreateQpRss,
    ) -> Result<CreateQpExReply, Fault> {
        let only_spreads = request.comp_mask == verbs::CREATE_QP_MASK_IND_TABLE
            && request.qp_type == verbs::QPT_RAW_PACKET
            && request.create_flags | request.max_send_wr | request.max_recv_wr == 0;
        let fields = self.hashed_fields(hash).filter(|_| only_spreads).ok_or(Errno::EOPNOTSUPP)?;
        let (pd, table) = (request.pd_handle, request.rwq_ind_tbl_handle);
        self.table.find(file, pd, Kind::Pd)?;
        let Object::Table(block) = self.table.find(file, table, Kind::Table)? else {
            return Err(Errno::EINVAL.into());
        };
        let first = self.table.number(block.first);
        let has_udp = fields.intersects(RssFields::UDP_IPV4 | RssFields::UDP_IPV6);
        let mut rss = RssContext {
            default_qpn: first.into(),
            hash: RssContext::TOEPLITZ,
            key: zerocopy::transmute!(hash.rx_hash_key),
            udp_base_qpn: if has_udp { first } else { 0 }.into(),
            ..RssContext::ZERO
        };
        rss.set_base_qpn(first);
        rss.set_log_size(block.log_size);
        rss.set_fields(fields);
        let qp_handle = self.table.vacancy(Kind::Qp)?;
        let spreader = Spreader { pd, table, block, rss, state: QpState::Reset, port: 0 };
        self.table.insert(file, qp_handle, Object::Spreader(spreader));
        let base =
            CreateQpReply { qp_handle, qpn: self.table.number(qp_handle), ..Default::default() };
        Ok(CreateQpExReply {
            base,
            comp_mask: 0,
            response_length: size_of::<CreateQpExReply>() as u32,
        })
    }

    /// The fields of [`CreateQpRss`] that the card can hash.
    fn hashable_fields(&self) -> u64 {
        let has_udp = self.setup.caps.features().contains(Features::UDP_RSS);
        IPV4 | IPV6 | TCP | if has_udp { UDP } else { 0 }
    }

    /// The card hashes both ends or neither, and ports only after addresses.
    fn hashed_fields(&self, hash: &CreateQpRss) -> Option<RssFields> {
        let (mut fields, mut covered) = (RssFields::empty(), 0);
        for (needed, field) in [
            (IPV4, RssFields::IPV4),
            (IPV6, RssFields::IPV6),
            (IPV4 | TCP, RssFields::TCP_IPV4),
            (IPV6 | TCP, RssFields::TCP_IPV6),
            (IPV4 | UDP, RssFields::UDP_IPV4),
            (IPV6 | UDP, RssFields::UDP_IPV6),
        ] {
            if hash.rx_hash_fields_mask & self.hashable_fields() & needed == needed {
                (fields, covered) = (fields | field, covered | needed);
            }
        }
        (covered == hash.rx_hash_fields_mask && hash.rx_hash_function == abi::RX_HASH_FUNC_TOEPLITZ)
            .then_some(fields)
    }

    pub(super) fn modify_spreader(
        &mut self,
        request: &ModifyQp,
        old: Spreader,
    ) -> Result<(), Fault> {
        const INIT: u8 = QpState::Init as u8;
        const RECEIVE: u8 = QpState::ReadyToReceive as u8;
        let (state, port, mask) = match (old.state, request.qp_state) {
            (QpState::Reset, INIT) => (QpState::Init, request.port_num, Mask::STATE | Mask::PORT),
            (QpState::Init, RECEIVE) => (QpState::ReadyToReceive, old.port, Mask::STATE),
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        let mut queues = old.block.handles().filter_map(|handle| self.wq(handle).ok());
        let has_other_port = queues.any(|wq| wq.users != 0 && wq.qp.port != port);
        if request.attr_mask != mask.bits()
            || has_other_port
            || self.setup.ports.get(port)?.link != LinkLayer::Ethernet
        {
            return Err(Errno::EINVAL.into());
        }
        // It borrows the first queue's completion queue and memory, and uses neither.
        let qp = Qp { pd: old.pd, receive: None, state, port, ..self.wq(old.block.first)?.qp };
        let mut used = old.block.first..old.block.first;
        let mut start = || {
            for handle in old.block.handles().filter(|_| state == QpState::Init) {
                let wq = self.wq(handle)?;
                self.settle_wq(handle, Wq { users: wq.users + 1, qp: Qp { port, ..wq.qp }, ..wq })?;
                used.end += 1;
            }
            self.advance(request.qp_handle, qp, Some(&old.rss))
        };
        start().inspect_err(|_| self.stop_using(used))?;
        self.table.replace(request.qp_handle, Object::Spreader(Spreader { state, port, ..old }));
        Ok(())
    }

    pub(super) fn reset_spreader(&mut self, handle: u32, spreader: &Spreader) -> Result<(), Fault> {
        if spreader.state == QpState::Reset {
            return Ok(());
        }
        self.reset_qp(handle, &Qp { state: spreader.state, ..self.wq(spreader.block.first)?.qp })?;
        self.stop_using(spreader.block.handles());
        Ok(())
    }

    fn stop_using(&mut self, queues: Range<u32>) {
        for handle in queues {
            self.change_wq(handle, |wq| wq.users -= 1);
            // No frame reaches a queue that this leaves on the card, and its own end tries again.
            let _ = self.wq(handle).map(|wq| self.settle_wq(handle, wq));
        }
    }
}
