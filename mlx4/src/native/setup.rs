//! What bring-up learns about a card, and whether a profile fits it.

use uverbs::Error;

use super::events::{self, EventQueue};
use super::icm::{Geometry, IcmPlan};
use super::port::{Ports, Roce};
use super::{Platform, Profile};
use crate::hw::caps::{DeviceCaps, Features};
use crate::hw::mad::NodeInfo;
use crate::hw::mpt::Mtt;
use crate::hw::qp::XRC_QPN;
use crate::hw::uar;

/// Keys, and the numbers of queues and PDs, have room for indices of this many bits.
const INDEX_BITS: u8 = 24;

/// What bring-up found out and set up.
pub(super) struct Setup<R> {
    pub(super) profile: Profile,
    pub(super) version: u64,
    pub(super) caps: DeviceCaps,
    pub(super) node: NodeInfo,
    pub(super) plan: IcmPlan,
    pub(super) first: Numbers,
    pub(super) events: EventQueue<R>,
    pub(super) ports: Ports,
    /// Whether the card steers by rules, as Ethernet needs, and so has no table of groups.
    pub(super) has_rules: bool,
    pub(super) roce: Roce,
    /// A bit for each entry in use in the second half of the multicast table.
    pub(super) chained_groups: u128,
}

impl<R> Setup<R> {
    /// The bytes of UAR pages, which the BlueFlame pages follow.
    pub(super) fn uar_bytes(&self) -> u64 {
        uar_count(&self.caps) * uar::PAGE_SIZE as u64
    }

    pub(super) fn cqe_size(&self) -> u32 {
        if self.caps.features().contains(Features::CQE_64) { 64 } else { 32 }
    }
}

/// A number or an index of each kind that the card has.
#[derive(Clone, Copy)]
pub(super) struct Numbers {
    pub(super) uar: u32,
    pub(super) pd: u32,
    pub(super) cq: u32,
    pub(super) qp: u32,
    pub(super) srq: u32,
    pub(super) mpt: u32,
    pub(super) mtt: u32,
}

pub(super) fn uar_count(caps: &DeviceCaps) -> u64 {
    const LOG_UARS_PER_MIB: u8 = 8;
    1 << (caps.log_uar_mib() + LOG_UARS_PER_MIB).min(INDEX_BITS)
}

/// The first number of each kind that is not the firmware's, if the profile fits behind them.
pub(super) fn first_numbers(
    profile: &Profile,
    caps: &DeviceCaps,
    geometry: &Geometry,
) -> Result<Numbers, Error> {
    let fit = |what, count: u32, first: u64, end: u64| {
        Error::check_limit(what, count.into(), end.saturating_sub(first)).map(|()| first as u32)
    };
    let end = |log_max: u8| 1 << log_max.min(INDEX_BITS);
    let first_uar = uar::FIRST_QUEUE_UAR.max(caps.reserved_uars().into());
    let first_mtt = geometry.reserved_mtts + events::mtt_entries(profile);
    Ok(Numbers {
        uar: fit("Profile::files", profile.files, first_uar.into(), uar_count(caps))?,
        pd: fit("Profile::pds", profile.pds, caps.reserved_pds().into(), end(caps.log_max_pds()))?,
        cq: fit("Profile::cqs", profile.cqs, geometry.reserved_cqs, end(caps.log_max_cqs()))?,
        qp: fit(
            "Profile::qps with work_queues",
            profile.qps.saturating_add(profile.work_queues),
            geometry.reserved_qps,
            end(caps.log_max_qps()).min(XRC_QPN.into()),
        )?,
        srq: fit("Profile::srqs", profile.srqs, geometry.reserved_srqs, end(caps.log_max_srqs()))?,
        mpt: fit(
            "Profile::regions",
            profile.regions,
            geometry.reserved_mpts,
            end(caps.log_max_mpts()),
        )?,
        mtt: fit("Profile::mtt_entries", profile.mtt_entries, first_mtt, 1 << 31)?,
    })
}

/// Refuses a card that this driver cannot run, or that has no room for the plan.
pub(super) fn check_card(
    platform: &impl Platform,
    caps: &DeviceCaps,
    plan: &IcmPlan,
) -> Result<(), Error> {
    let impossible = if u32::from(caps.log_min_page()) > platform.page_size().trailing_zeros() {
        "smallest page"
    } else if usize::from(caps.entry_sizes.mtt.get()) != size_of::<Mtt>() {
        "MTT entry size"
    } else if plan.tables().iter().any(|table| table.len == 0) {
        "context size"
    } else {
        let what = "the profile's context address space";
        return Error::check_limit(what, plan.address_space, caps.max_icm_size.get());
    };
    Err(Error::WildReply(impossible))
}
