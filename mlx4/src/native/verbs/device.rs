//! Contexts, PDs, and queries of the device and its ports.

use uverbs::abi::{
    AllocPdReply, CqModerationCaps, GetContextReply, QueryDeviceExReply, QueryDeviceReply,
};
use uverbs::{Errno, Fault};

use super::multicast::{BUCKETS, MAX_MEMBERS};
use super::qp::SGE_SIZE;
use crate::abi::{self, AllocContextReply, ContextReply, DEV_CAP_LARGE_CQE};
use crate::hw::caps::Features;
use crate::hw::command::Opcode;
use crate::hw::cqe::TIMESTAMP_MASK;
use crate::hw::firmware::{QueryFw, bar_index};
use crate::hw::icm::InitHca;
use crate::hw::uar;
use crate::hw::wqe::MAX_READ_PIECES;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::icm::LOG_RESPONDER_READS;
use crate::native::table::{Kind, Object};
use crate::native::{BarRange, Platform};

/// libmlx4 splits its table of QPs in this many parts.
const MIN_QP_TABLE: u32 = 256;

/// `ib_uverbs_device_cap_flags`.
mod capability {
    pub(super) const BAD_PKEY_CNTR: u32 = 1 << 1;
    pub(super) const BAD_QKEY_CNTR: u32 = 1 << 2;
    pub(super) const CHANGE_PHY_PORT: u32 = 1 << 5;
    pub(super) const SYS_IMAGE_GUID: u32 = 1 << 11;
    pub(super) const RC_RNR_NAK_GEN: u32 = 1 << 12;
    pub(super) const MEM_WINDOW: u32 = 1 << 17;
    pub(super) const XRC: u32 = 1 << 20;
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn get_context(
        &mut self,
        file: u32,
    ) -> Result<(GetContextReply, ContextReply), Fault> {
        let open = self.table.file(file).filter(|open| !open.has_context).ok_or(Errno::EINVAL)?;
        open.has_context = true;
        let caps = &self.setup.caps;
        let (mut bf_reg_size, mut bf_regs_per_page) = (0, 0);
        if let Some(size) = self.blueflame_size() {
            let fit = uar::PAGE_SIZE as u16 / size;
            (bf_reg_size, bf_regs_per_page) =
                (size, fit.min(1 << caps.log_blueflames_per_page().min(15)));
        }
        let linux = AllocContextReply {
            dev_caps: if caps.features().contains(Features::CQE_64) {
                DEV_CAP_LARGE_CQE
            } else {
                0
            },
            qp_tab_size: MIN_QP_TABLE.max(1 << self.setup.plan.qps.log_entries),
            bf_reg_size,
            bf_regs_per_page,
            cqe_size: self.setup.cqe_size(),
        };
        let features = (abi::Features::ANY_IOVA | abi::Features::ATOMIC_REREG).bits();
        let private = ContextReply { linux, features, reserved: 0 };
        Ok((GetContextReply { async_fd: file, num_comp_vectors: 1 }, private))
    }

    pub(in crate::native) fn blueflame_size(&self) -> Option<u16> {
        let caps = &self.setup.caps;
        let size = 1u16.checked_shl(caps.log_blueflame_size().into())?;
        (caps.has_blueflame() && usize::from(size) <= uar::PAGE_SIZE).then_some(size)
    }

    /// Limits are those of the profile, and zero for what this driver does not have.
    pub(super) fn query_device(&self) -> QueryDeviceReply {
        let (caps, node, profile) = (&self.setup.caps, &self.setup.node, &self.setup.profile);
        let flag = |feature, flag| if caps.features().contains(feature) { flag } else { 0 };
        QueryDeviceReply {
            fw_ver: self.setup.version,
            node_guid: node.node_guid.to_bytes(),
            sys_image_guid: node.system_guid.to_bytes(),
            max_mr_size: u64::MAX,
            page_size_cap: u32::MAX.unbounded_shl(caps.log_min_page().into()).into(),
            vendor_id: node.vendor_id(),
            vendor_part_id: self.hardware.firmware.function.device_id.into(),
            hw_ver: node.revision.get(),
            max_qp: profile.qps,
            max_qp_wr: self.max_work_requests(),
            device_cap_flags: capability::CHANGE_PHY_PORT
                | capability::SYS_IMAGE_GUID
                | capability::RC_RNR_NAK_GEN
                | flag(Features::MEMORY_WINDOWS, capability::MEM_WINDOW)
                | flag(Features::XRC, capability::XRC)
                | flag(Features::BAD_PKEY_COUNTER, capability::BAD_PKEY_CNTR)
                | flag(Features::BAD_QKEY_COUNTER, capability::BAD_QKEY_CNTR),
            max_sge: self.max_sges(),
            max_sge_rd: MAX_READ_PIECES as u32,
            max_cq: profile.cqs,
            max_cqe: self.max_cqes(),
            max_mr: profile.regions,
            max_mw: flag(Features::MEMORY_WINDOWS, profile.regions),
            max_pd: profile.pds,
            max_qp_rd_atom: 1 << LOG_RESPONDER_READS,
            max_res_rd_atom: profile.qps << LOG_RESPONDER_READS,
            max_qp_init_rd_atom: self.max_requester_reads(),
            atomic_cap: flag(Features::ATOMICS, 1),
            max_srq: profile.srqs,
            max_srq_wr: self.max_srq_receives(),
            max_srq_sge: self.max_srq_sges(),
            max_mcast_grp: profile.extras.min(BUCKETS),
            max_mcast_qp_attach: MAX_MEMBERS as u32,
            max_total_mcast_qp_attach: profile.extras,
            max_pkeys: self.setup.ports.iter().map(|port| port.pkeys).max().unwrap_or(0),
            local_ca_ack_delay: caps.ack_delay(),
            phys_port_cnt: caps.num_ports(),
            ..QueryDeviceReply::default()
        }
    }

    #[inline(never)]
    pub(super) fn query_device_ex(
        &mut self,
    ) -> Result<(QueryDeviceExReply, abi::QueryDeviceReply), Fault> {
        let base = self.query_device();
        let mut neutral = QueryDeviceExReply {
            base,
            response_length: size_of::<QueryDeviceExReply>() as u32,
            timestamp_mask: TIMESTAMP_MASK,
            device_cap_flags_ex: base.device_cap_flags.into(),
            cq_moderation_caps: CqModerationCaps {
                max_cq_moderation_count: u16::MAX,
                max_cq_moderation_period: u16::MAX,
                reserved: 0,
            },
            ..QueryDeviceExReply::default()
        };
        let mut private = abi::QueryDeviceReply {
            response_length: size_of::<abi::QueryDeviceReply>() as u32,
            max_inl_recv_sz: u32::from(self.setup.caps.max_receive_sges) * SGE_SIZE,
            ..abi::QueryDeviceReply::default()
        };
        self.report_ethernet(&mut neutral, &mut private);
        if self.setup.caps.has_timestamps() {
            let hca: &InitHca = self.query(Command::new(Opcode::QueryHca, 0))?;
            neutral.hca_core_clock = u64::from(hca.clock_mhz.get()) * 1000;
        }
        if let Some((_, offset)) = self.clock()? {
            private.comp_mask = abi::QUERY_DEV_RESP_MASK_CORE_CLOCK_OFFSET;
            private.hca_core_clock_offset = offset as u64;
        }
        Ok((neutral, private))
    }

    /// The page of the card's clock and its offset there, if the firmware lets it be mapped.
    pub(in crate::native) fn clock(&mut self) -> Result<Option<(BarRange, usize)>, Fault> {
        if !self.setup.caps.has_user_clock() {
            return Ok(None);
        }
        let about: &QueryFw = self.query(Command::new(Opcode::QueryFw, 0))?;
        let (bar, len) = (bar_index(about.clock_bar), uar::PAGE_SIZE);
        let (page, within) =
            (about.clock_offset.get() as usize / len, about.clock_offset.get() as usize % len);
        Ok(Some((BarRange { bar, offset: page * len, len, write_combining: false }, within)))
    }

    /// A PD is only a number: the card keeps nothing for it.
    pub(super) fn alloc_pd(
        &mut self,
        file: u32,
    ) -> Result<(AllocPdReply, abi::AllocPdReply), Fault> {
        let pd_handle = self.table.vacancy(Kind::Pd)?;
        self.table.insert(file, pd_handle, Object::Pd);
        Ok((
            AllocPdReply { pd_handle },
            abi::AllocPdReply { pdn: self.table.number(pd_handle), reserved: 0 },
        ))
    }
}
