//! Where each of the card's tables goes in its context memory (ICM).

use super::Profile;
use super::events;
use crate::hw::U16;
use crate::hw::caps::{DeviceCaps, EntrySizes};
use crate::hw::icm::{
    CmptPart, FlowMatching, HcaFlags, InitHca, LOG_CMPT_PART, PAGE_SIZE, SteeringTable, TableBase,
};
use crate::hw::steering::GroupHeader;

/// log2 of the reads and atomics that a QP can answer at once. Linux allows the same.
pub(super) const LOG_RESPONDER_READS: u8 = 4;
/// Without system EQs, Linux backs this many EQ contexts, however few it uses.
pub(super) const LOG_EQS: u8 = 10;
/// The multicast table of Linux's smallest profile, with the shortest entries.
pub(super) const LOG_GROUPS: u8 = 8;
pub(super) const LOG_GROUP_SIZE: u8 = 7;
/// On the wire, the lowest QP numbers mean management, whatever the firmware reserves.
const MIN_RESERVED_QPS: u64 = 2;
/// The firmware writes its own MTT entries, so ours start on another cache line.
const MTTS_PER_CACHE_LINE: u64 = 16;

/// What the size of the tables depends on, apart from the profile.
#[derive(Clone, Copy)]
pub(super) struct Geometry {
    sizes: EntrySizes,
    pub(super) reserved_qps: u64,
    pub(super) reserved_srqs: u64,
    eqs: u64,
    pub(super) reserved_cqs: u64,
    pub(super) reserved_mpts: u64,
    pub(super) reserved_mtts: u64,
    /// log2 of the bytes of a steering rule.
    log_rule_size: u8,
}

impl Geometry {
    /// The figures in public logs of real cards. They serve [`Profile::dma_bytes`] alone.
    pub(super) const CONNECTX3: Self = Self {
        sizes: EntrySizes::CONNECTX3,
        reserved_qps: 64,
        reserved_srqs: 64,
        eqs: 1 << LOG_EQS,
        reserved_cqs: 128,
        reserved_mpts: 256,
        reserved_mtts: 32,
        log_rule_size: LOG_GROUP_SIZE,
    };

    pub(super) fn of(caps: &DeviceCaps) -> Self {
        let rule_size =
            size_of::<GroupHeader>() + usize::from(caps.max_qps_per_rule()) * size_of::<u32>();
        Self {
            sizes: caps.entry_sizes,
            reserved_qps: MIN_RESERVED_QPS.max(1 << caps.log_reserved_qps()),
            reserved_srqs: 1 << caps.log_reserved_srqs(),
            eqs: u64::from(caps.num_system_eqs()).max(1 << LOG_EQS),
            reserved_cqs: 1 << caps.log_reserved_cqs(),
            reserved_mpts: 1 << caps.log_reserved_mpts(),
            reserved_mtts: MTTS_PER_CACHE_LINE.max(1 << caps.log_reserved_mtts()),
            log_rule_size: LOG_GROUP_SIZE.max(rule_size.next_power_of_two().trailing_zeros() as u8),
        }
    }
}

/// One table.
#[derive(Clone, Copy)]
pub(super) struct IcmTable {
    /// Where it starts in ICM.
    pub(super) address: u64,
    /// Where it starts in the memory that backs ICM.
    pub(super) offset: u64,
    /// How much of it is backed, in whole ICM pages.
    pub(super) len: u64,
    pub(super) log_entries: u8,
}

impl IcmTable {
    fn base(self) -> TableBase {
        TableBase::new(self.address, self.log_entries)
    }
}

/// Every table. ICM is sparse, and only what the profile can use is backed.
#[derive(Clone, Copy)]
pub(super) struct IcmPlan {
    cmpts: [IcmTable; 4],
    pub(super) qps: IcmTable,
    aux: IcmTable,
    alt: IcmTable,
    rdmarc: IcmTable,
    srqs: IcmTable,
    cqs: IcmTable,
    eqs: IcmTable,
    groups: IcmTable,
    pub(super) mpts: IcmTable,
    pub(super) mtts: IcmTable,
    /// The size of ICM's address space.
    pub(super) address_space: u64,
    /// How much memory backs it.
    pub(super) backed: u64,
}

impl IcmPlan {
    pub(super) const fn new(profile: &Profile, geometry: &Geometry) -> Self {
        let sizes = &geometry.sizes;
        let qps = (geometry.reserved_qps + profile.qps as u64 + profile.work_queues as u64)
            .next_power_of_two();
        let cqs = (geometry.reserved_cqs + profile.cqs as u64).next_power_of_two();
        let mpts = (geometry.reserved_mpts + profile.regions as u64).next_power_of_two();
        let mtts =
            geometry.reserved_mtts + events::mtt_entries(profile) + profile.mtt_entries as u64;
        let srqs = (geometry.reserved_srqs + profile.srqs as u64).next_power_of_two();
        let eqs = geometry.eqs;

        let mut next =
            Cursor { address: (sizes.cmpt.get() as u64 * 4) << LOG_CMPT_PART, offset: 0 };
        Self {
            cmpts: [
                next.cmpt(CmptPart::Qp, qps, sizes.cmpt),
                next.cmpt(CmptPart::Srq, srqs, sizes.cmpt),
                next.cmpt(CmptPart::Cq, cqs, sizes.cmpt),
                next.cmpt(CmptPart::Eq, eqs, sizes.cmpt),
            ],
            qps: next.table(qps, sizes.qp),
            aux: next.table(qps, sizes.aux),
            alt: next.table(qps, sizes.alt),
            rdmarc: next.table(qps << LOG_RESPONDER_READS, sizes.rdmarc),
            srqs: next.table(srqs, sizes.srq),
            cqs: next.table(cqs, sizes.cq),
            eqs: next.table(eqs, sizes.eq),
            groups: next.table(1 << LOG_GROUPS, U16::new(1 << geometry.log_rule_size)),
            mpts: next.table(mpts, sizes.dmpt),
            mtts: next.table(mtts, sizes.mtt),
            address_space: next.address,
            backed: next.offset,
        }
    }

    pub(super) fn tables(&self) -> [&IcmTable; 14] {
        let Self { cmpts, qps, aux, alt, rdmarc, srqs, cqs, eqs, groups, mpts, mtts, .. } = self;
        let [a, b, c, d] = cmpts;
        [a, b, c, d, qps, aux, alt, rdmarc, srqs, cqs, eqs, groups, mpts, mtts]
    }

    /// Has the firmware keep steering rules where the table of groups would be.
    pub(super) fn describe_rules(&self, hca: &mut InitHca) {
        /// The link-layer addresses that Linux has the firmware provide for.
        const ADDRESSES: U16 = U16::new(8);
        let log_entry_size = (self.groups.len >> LOG_GROUPS).trailing_zeros() as u8;
        let groups = core::mem::replace(&mut hca.group_table, SteeringTable::ZERO);
        hca.flow_table = SteeringTable { log_entry_size, log_hash_size: 0, ..groups };
        let matching = FlowMatching {
            protocols: FlowMatching::TCP_AND_UDP,
            addresses: ADDRESSES,
            ..FlowMatching::ZERO
        };
        (hca.ethernet_flows, hca.infiniband_flows) = (matching, matching);
        hca.set_hca_flags(hca.hca_flags() | HcaFlags::FLOW_STEERING);
    }

    /// Tells the card where the tables are.
    pub(super) fn describe(&self, caps: &DeviceCaps, hca: &mut InitHca) {
        let [first_cmpt, ..] = self.cmpts;
        hca.cmpt_base = first_cmpt.address.into();
        hca.qps = self.qps.base();
        hca.aux_base = self.aux.address.into();
        hca.alt_base = self.alt.address.into();
        hca.rdmarc = TableBase::new(self.rdmarc.address, LOG_RESPONDER_READS);
        hca.srqs = self.srqs.base();
        hca.cqs = self.cqs.base();
        let log_eqs = match caps.num_system_eqs() {
            0 => LOG_EQS.min(caps.log_max_eqs()),
            _ => InitHca::SYSTEM_EQS,
        };
        hca.eqs = TableBase::new(self.eqs.address, log_eqs);
        hca.num_system_eqs = caps.num_system_eqs().into();
        hca.group_table.base = self.groups.address.into();
        hca.group_table.log_entry_size = LOG_GROUP_SIZE;
        hca.group_table.log_size = LOG_GROUPS;
        hca.group_table.log_hash_size = LOG_GROUPS - 1;
        hca.dmpt_base = self.mpts.address.into();
        hca.set_log_mpts(self.mpts.log_entries);
        hca.mtt_base = self.mtts.address.into();
    }
}

/// The first free byte of ICM, and of the memory behind it. Counts have 33 bits and entry sizes 16,
/// so no sum here can overflow.
struct Cursor {
    address: u64,
    offset: u64,
}

impl Cursor {
    /// The card wants each table aligned to its size.
    const fn table(&mut self, entries: u64, entry_size: U16) -> IcmTable {
        let mut table = self.back(0, entries, entry_size);
        let size = table.len.next_power_of_two();
        table.address = (self.address + size - 1) & !(size - 1);
        self.address = table.address + size;
        table
    }

    const fn cmpt(&mut self, part: CmptPart, entries: u64, entry_size: U16) -> IcmTable {
        self.back((part as u64 * entry_size.get() as u64) << LOG_CMPT_PART, entries, entry_size)
    }

    const fn back(&mut self, address: u64, entries: u64, entry_size: U16) -> IcmTable {
        let len = (entries * entry_size.get() as u64).next_multiple_of(PAGE_SIZE as u64);
        let log_entries = entries.next_power_of_two().trailing_zeros() as u8;
        let table = IcmTable { address, offset: self.offset, len, log_entries };
        self.offset += len;
        table
    }
}
