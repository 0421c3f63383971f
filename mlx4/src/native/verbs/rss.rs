//! Indirection tables, and the QPs that spread frames over one.
//!
//! The card has no table: it adds the low bits of the hash to the number of a first QP. So a table
//! only names a block of work queues.

use uverbs::abi::{
    self as verbs, CreateQpEx, CreateQpExReply, CreateQpReply, CreateTable, CreateTableReply,
    ModifyQp, QpAttrMask as Mask, QpState,
};
use uverbs::{Errno, Fault, LinkLayer};
use zerocopy::FromBytes;

use super::qp::Qp;
use super::wq::Block;
use crate::abi::{self, CreateQpRss};
use crate::ethernet::Hashed;
use crate::hw::caps::Features;
use crate::hw::steering::{RssContext, RssFields};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::table::{Kind, Object};

const IPV4: u64 = Hashed::IPV4.bits();
const IPV6: u64 = Hashed::IPV6.bits();
const TCP: u64 = Hashed::TCP.bits();
const UDP: u64 = Hashed::UDP.bits();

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
    pub(super) fn max_table_size(&self) -> u32 {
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
        self.table.insert(file, ind_tbl_handle, Object::RssTable(block));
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
        self.table.resolve(file, pd, Kind::Pd)?;
        let Object::RssTable(block) = self.table.find(file, table, Kind::RssTable)? else {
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
        if request.attr_mask != mask.bits()
            || self.setup.ports.get(port)?.link != LinkLayer::Ethernet
        {
            return Err(Errno::EINVAL.into());
        }
        // It borrows the first queue's completion queue and memory, and uses neither.
        let qp = Qp { pd: old.pd, receive: None, state, port, ..self.wq(old.block.first)?.qp };
        let queues = if state == QpState::Init { old.block.handles() } else { 0..0 };
        self.start_using(queues.clone(), port)?;
        self.advance(request.qp_handle, qp, Some(&old.rss))
            .inspect_err(|_| self.stop_using(queues))?;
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
}
