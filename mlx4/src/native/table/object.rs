//! What a slot can hold, and what each kind of object depends on.

use core::ops::Range;

use crate::native::list::{List, NONE};
use crate::native::verbs::{
    Block, Cq, Domain, FastRegion, Flow, Membership, Qp, Reference, Region, Spreader, Srq, Wq,
};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) enum Object {
    Free,
    File(OpenFile),
    Pd,
    Cq(Cq),
    Qp(Qp),
    Srq(Srq),
    Wq(Wq),
    /// An indirection table.
    RssTable(Block),
    /// A QP that only spreads frames over one.
    Spreader(Spreader),
    Flow(Flow),
    Channel,
    Membership(Membership),
    Domain(Domain),
    Reference(Reference),
    Region(Region),
    FastRegion(FastRegion),
    Window {
        pd: u32,
    },
    /// Pages that are freed when the file closes. They take the slot of a region.
    Abandoned {
        address: usize,
        len: usize,
    },
}

impl Object {
    /// The handles of the objects that must outlive this one.
    pub(in crate::native) fn dependencies(&self) -> [u32; 4] {
        match self {
            Self::Qp(qp) | Self::Wq(Wq { qp, .. }) => [qp.pd, qp.send_cq, qp.receive_cq, qp.srq],
            Self::RssTable(block) => [block.first, NONE, NONE, NONE],
            Self::Spreader(spreader) => [spreader.pd, spreader.table, NONE, NONE],
            Self::Flow(flow) => [flow.qp, NONE, NONE, NONE],
            Self::Srq(srq) => [srq.pd, srq.cq, srq.domain, NONE],
            Self::Cq(cq) => [cq.channel, cq.backing, NONE, NONE],
            Self::Membership(membership) => [membership.qp, NONE, NONE, NONE],
            Self::Domain(domain) => [domain.cq, NONE, NONE, NONE],
            Self::Reference(reference) => [reference.target, reference.domain, NONE, NONE],
            Self::Region(region) => [region.pd, NONE, NONE, NONE],
            Self::FastRegion(FastRegion { pd, .. }) | Self::Window { pd } => {
                [*pd, NONE, NONE, NONE]
            }
            _ => [NONE; 4],
        }
    }

    /// The work queues of a table, which has more dependencies than a list has room for.
    pub(super) fn members(&self) -> Range<u32> {
        if let Self::RssTable(block) = self { block.handles() } else { 0..0 }
    }

    pub(super) fn kind(&self) -> Option<Kind> {
        match self {
            Self::Pd => Some(Kind::Pd),
            Self::Cq(_) => Some(Kind::Cq),
            Self::Qp(_) | Self::Spreader(_) => Some(Kind::Qp),
            Self::Wq(_) => Some(Kind::Wq),
            Self::RssTable(_) => Some(Kind::RssTable),
            Self::Flow(_) => Some(Kind::Flow),
            Self::Srq(_) => Some(Kind::Srq),
            Self::Channel => Some(Kind::Channel),
            Self::Domain(_) => Some(Kind::Domain),
            Self::Membership(_) | Self::Reference(_) => Some(Kind::Extra),
            Self::Region(_) | Self::FastRegion(_) => Some(Kind::Region),
            Self::Window { .. } => Some(Kind::Window),
            Self::Free | Self::File(_) | Self::Abandoned { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct OpenFile {
    pub(in crate::native) users: u32,
    pub(in crate::native) has_context: bool,
    /// In an order in which they can be destroyed.
    pub(super) objects: List,
}

impl OpenFile {
    pub(in crate::native) const NEW: Self =
        Self { users: 1, has_context: false, objects: List::EMPTY };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::native) enum Kind {
    File,
    Pd,
    Cq,
    Qp,
    Wq,
    Srq,
    /// What the card has no number for.
    Extra,
    Region,
    /// It takes the slot of a region.
    Window,
    /// It takes the slot of an extra.
    Channel,
    /// It takes the slot of a PD.
    Domain,
    /// It takes the slot of an extra.
    RssTable,
    /// It takes the slot of an extra.
    Flow,
}
