//! What a group of receive queues is to be.

use uverbs::Error;
use uverbs::sys::Syscalls;

use crate::{Context, abi};

bitflags::bitflags! {
    /// The headers that the card hashes to pick a queue: both addresses, or both ports.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Hashed: u64 {
        /// IPv4 addresses.
        const IPV4 = abi::RX_HASH_SRC_IPV4 | abi::RX_HASH_DST_IPV4;
        /// IPv6 addresses.
        const IPV6 = abi::RX_HASH_SRC_IPV6 | abi::RX_HASH_DST_IPV6;
        /// TCP ports, after the addresses.
        const TCP = abi::RX_HASH_SRC_PORT_TCP | abi::RX_HASH_DST_PORT_TCP;
        /// UDP ports, after the addresses.
        const UDP = abi::RX_HASH_SRC_PORT_UDP | abi::RX_HASH_DST_PORT_UDP;
    }
}

/// What an [`RxGroup`](super::RxGroup) is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RxConfig {
    /// The port, from 1.
    pub port: u8,
    /// How many queues: a power of two, since the low bits of the hash index the card's table.
    pub queues: usize,
    /// The least number of receives in each ring.
    pub depth: u32,
    /// The least number of buffers for each receive. Together they must hold the longest frame.
    pub segments: u32,
    /// What to hash. A frame that has none of it goes to the first queue.
    pub hashed: Hashed,
    /// The key of the Toeplitz hash. Whoever knows it can aim every frame at one queue.
    pub key: [u8; 40],
    /// The NUMA node for the rings, such as the card's [`numa_node`](Syscalls::numa_node).
    pub node: Option<u16>,
}

impl RxConfig {
    /// The most queues of a group.
    pub const MAX_QUEUES: usize = 64;

    /// The key of Microsoft's RSS specification, which most drivers start with.
    pub const STANDARD_KEY: [u8; 40] = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\
        \x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\
        \xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";

    /// How many buffers the rings of such a group hold once they are full.
    pub fn buffers(&self) -> usize {
        let (depth, segments) = self.rounded();
        (depth as usize).saturating_mul(segments as usize).saturating_mul(self.queues)
    }

    /// The depth and the segments that a ring gets.
    pub(super) fn rounded(&self) -> (u32, u32) {
        let round = |least: u32| least.checked_next_power_of_two().unwrap_or(u32::MAX);
        (round(self.depth), round(self.segments))
    }

    pub(super) fn check<S: Syscalls>(&self, context: &Context<'_, S>) -> Result<(), Error> {
        context.require_ethernet(self.port)?;
        if !self.queues.is_power_of_two() {
            return Err(Error::Invalid("the number of receive queues must be a power of two"));
        }
        if self.depth == 0 || self.segments == 0 {
            return Err(Error::Invalid("a receive queue needs a depth and a segment"));
        }
        if !self.hashed.is_empty() && !self.hashed.intersects(Hashed::IPV4 | Hashed::IPV6) {
            return Err(Error::Invalid(
                "ports are hashed only together with IPv4 or IPv6 addresses",
            ));
        }
        let (device, _) = context.device_ex()?;
        let queues = device.rss_caps.max_rwq_indirection_table_size.min(Self::MAX_QUEUES as u32);
        Error::check_limit("the number of receive queues", self.queues as u64, queues.into())?;
        Error::check_limit("the receive depth", self.depth.into(), device.base.max_qp_wr.into())?;
        Error::check_limit(
            "the number of segments",
            self.segments.into(),
            device.base.max_sge.into(),
        )
    }
}

impl Default for RxConfig {
    /// One queue of 512 frames on port 1, each in one buffer.
    fn default() -> Self {
        let (hashed, key) = (Hashed::all(), Self::STANDARD_KEY);
        Self { port: 1, queues: 1, depth: 512, segments: 1, hashed, key, node: None }
    }
}
