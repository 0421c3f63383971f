//! How many objects a card is brought up for, and what that costs.

use core::time::Duration;

use uverbs::LinkLayer;

use super::events;
use super::icm::{Geometry, IcmPlan};

/// The sizes of the driver's tables, and the type of each port. All of it is fixed at bring-up.
///
/// Counts are of objects that can be live at once, in all files together. What the firmware keeps
/// for itself comes on top.
///
/// ```
/// use mlx4::native::Profile;
///
/// const PROFILE: Profile = Profile { regions: 100, ..Profile::SMALLEST };
/// const DMA_BYTES: usize = PROFILE.dma_bytes(4096);
/// assert!(DMA_BYTES <= 24 << 20);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Open files. Each is one context, with a doorbell page of its own.
    pub files: u32,
    /// Protection domains.
    pub pds: u32,
    /// Completion queues.
    pub cqs: u32,
    /// Queue pairs.
    pub qps: u32,
    /// Ethernet receive queues. Each also takes a completion queue, and each group of them a queue
    /// pair and an extra.
    pub work_queues: u32,
    /// Shared receive queues.
    pub srqs: u32,
    /// Completion channels, multicast memberships, steering rules, and handles on XRC domains and
    /// on their queue pairs. An XRC domain itself takes a PD, a CQ and a region.
    pub extras: u32,
    /// Memory regions.
    pub regions: u32,
    /// Translation entries. A region or a queue takes one for each page, or for each larger block
    /// where its memory is contiguous. A rereg needs room for the old ones and the new at once.
    pub mtt_entries: u32,
    /// What each port speaks. `None` takes the firmware's suggestion.
    pub ports: [Option<LinkLayer>; 2],
    /// How long a firmware command may take before the card is given up and reset.
    pub command_timeout: Duration,
}

impl Profile {
    /// Room for most programs.
    pub const DEFAULT: Self = Self {
        files: 16,
        pds: 256,
        cqs: 512,
        qps: 512,
        work_queues: 64,
        srqs: 64,
        extras: 256,
        regions: 4096,
        mtt_entries: 1 << 19,
        ports: [None; 2],
        command_timeout: Duration::from_mins(1),
    };

    /// Room for a few connections. Fewer objects would save almost nothing, since the firmware's
    /// own memory dominates.
    pub const SMALLEST: Self = Self {
        files: 4,
        pds: 32,
        cqs: 16,
        qps: 16,
        work_queues: 16,
        srqs: 4,
        extras: 16,
        regions: 64,
        mtt_entries: 4096,
        ..Self::DEFAULT
    };

    /// How many [`CardSlot`](super::CardSlot)s the card needs.
    pub const fn slots(&self) -> usize {
        let sum = self.files as u64
            + self.pds as u64
            + self.cqs as u64
            + self.qps as u64
            + self.work_queues as u64
            + self.srqs as u64
            + self.extras as u64
            + self.regions as u64;
        saturate(sum)
    }

    /// How much memory the driver allocates from a platform with pages of `page_size` bytes. Queues
    /// and regions that the library allocates later come on top.
    ///
    /// Most of it is asked for by the firmware, so this is a budget, made from the figures in public
    /// logs of real cards. [`Card::dma_bytes`](super::Card::dma_bytes) tells what a card took.
    pub const fn dma_bytes(&self, page_size: usize) -> usize {
        const FIRMWARE_AREA: u64 = 6168 << 10;
        // A card asked for 8,620 KiB for 4.19 GiB of ICM: 8 bytes a page, and a little more.
        const ICM_BYTES_PER_AUX_BYTE: u64 = 512;
        const AUX_MARGIN: u64 = 256 << 10;
        // The mailboxes, and the rounding of the other four areas.
        const OTHER_PAGES: u64 = 6;

        let plan = IcmPlan::new(self, &Geometry::CONNECTX3);
        let aux = plan.address_space / ICM_BYTES_PER_AUX_BYTE + AUX_MARGIN;
        let other = (page_size as u64).saturating_mul(OTHER_PAGES);
        saturate(other.saturating_add(FIRMWARE_AREA + aux + plan.backed + events::ring_size(self)))
    }
}

impl Default for Profile {
    fn default() -> Self {
        Self::DEFAULT
    }
}

const fn saturate(value: u64) -> usize {
    if value > usize::MAX as u64 { usize::MAX } else { value as usize }
}
