//! A frame, what the card found in it, and what the card is to do to it.

use crate::hw::cqe::{Cqe, PacketStatus};
use crate::hw::{U16, U32};

/// An Ethernet frame without its FCS, or one segment of a frame that lies in several buffers.
#[derive(Debug)]
pub struct Frame<B> {
    /// Its bytes.
    pub buffer: B,
    /// Whether the next entry of the burst holds more of the same frame.
    pub continues: bool,
    /// What the card does as it sends the frame. Only the first segment's counts.
    pub offload: Offload,
    /// What the card found as it received the frame. Each segment repeats it.
    pub received: Received,
}

impl<B> Frame<B> {
    /// A whole frame, to send as it is.
    #[inline(always)]
    pub const fn new(buffer: B) -> Self {
        Self { buffer, continues: false, offload: Offload::None, received: Received::NOTHING }
    }
}

/// The work that the card does on a frame as it sends it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Offload {
    /// None.
    #[default]
    None,
    /// Fills in the checksum of the IPv4 header.
    IpChecksum,
    /// Fills in that, and the checksum of a TCP or UDP packet over IPv4 or IPv6.
    Checksums,
    /// Cuts a TCP packet into segments, each with a copy of the headers and with its checksums.
    Segmentation {
        /// The bytes up to the end of the TCP header, which must all lie in the first buffer.
        header_len: u8,
        /// The most payload for one segment.
        mss: u16,
    },
}

/// A network protocol that the card knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Network {
    Ipv4,
    Ipv6,
}

/// A transport protocol that the card knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Transport {
    Tcp,
    Udp,
}

/// What the card found in a frame. It is decoded on demand, so a caller pays for what it reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Received {
    hash: U32,
    status: U32,
}

impl Received {
    const NOTHING: Self = Self { hash: U32::ZERO, status: U32::ZERO };

    #[inline(always)]
    pub(super) fn of(cqe: &Cqe) -> Self {
        // Older firmware has no bit for a good checksum, and reports the sum instead.
        let sums_up = if cqe.checksum == U16::MAX_VALUE { PacketStatus::L4_OK.bits() } else { 0 };
        Self { hash: cqe.immediate, status: cqe.status | U32::new(sums_up) }
    }

    #[inline(always)]
    fn has(self, status: PacketStatus) -> bool {
        PacketStatus::from_bits_retain(self.status.get()).intersects(status)
    }

    /// The Toeplitz hash of the headers that [`RxConfig::hashed`](super::RxConfig::hashed) names.
    /// It means nothing for a frame that has none of them.
    #[inline(always)]
    pub fn hash(self) -> u32 {
        self.hash.get()
    }

    /// The protocol after the Ethernet header and its VLAN tag.
    #[inline(always)]
    pub fn network(self) -> Option<Network> {
        if self.has(PacketStatus::IPV4 | PacketStatus::IPV4_FRAGMENT) {
            Some(Network::Ipv4)
        } else {
            self.has(PacketStatus::IPV6).then_some(Network::Ipv6)
        }
    }

    /// Whether it is a fragment of an IPv4 packet.
    #[inline(always)]
    pub fn is_fragment(self) -> bool {
        self.has(PacketStatus::IPV4_FRAGMENT)
    }

    /// The protocol after the IP header, unless it is a fragment.
    #[inline(always)]
    pub fn transport(self) -> Option<Transport> {
        if self.is_fragment() {
            None
        } else if self.has(PacketStatus::TCP) {
            Some(Transport::Tcp)
        } else {
            self.has(PacketStatus::UDP).then_some(Transport::Udp)
        }
    }

    /// Whether the card checked an IP header, and found it sound.
    #[inline(always)]
    pub fn is_ip_checksum_good(self) -> bool {
        self.has(PacketStatus::IP_OK)
    }

    /// Whether the card found the IP header sound, and the TCP or UDP checksum right.
    #[inline(always)]
    pub fn is_transport_checksum_good(self) -> bool {
        self.transport().is_some() && self.is_ip_checksum_good() && self.has(PacketStatus::L4_OK)
    }
}
