//! Which QP gets a packet that names none: multicast groups, flow rules and RSS.
//!
//! [`HcaFlags::FLOW_STEERING`](super::icm::HcaFlags::FLOW_STEERING) chooses between the group
//! table, a hash table that the driver maintains, and rules that the firmware maintains.

use super::{U16, U32};

/// In a group's member: do not deliver the QP's own packets to it.
pub const BLOCK_LOOPBACK: u32 = 1 << 30;
/// The opcode modifier of `WriteMcg` that writes the group for frames which match no other.
pub const WRITE_DEFAULT_GROUP: u8 = 1;

/// The low bits of [`RuleHeader::priority`], which rank the rules of one domain.
pub const MAX_PRIORITY: u16 = 0xfff;
/// The domain of the rules that programs make.
pub const USER_DOMAIN: u16 = 0x1000;
/// The domain of the rules that a driver makes, for addresses and for multicast groups.
pub const GROUP_DOMAIN: u16 = 0x5000;

codes! {
    /// What a group's key is.
    GroupProtocol: u8 {
        /// A multicast GID.
        InfiniBand = 0,
        /// An [`EthernetGroupKey`].
        Ethernet = 1,
    }

    /// Which packets a rule is for.
    RuleKind: u8 {
        /// Those that match its specs.
        Regular = 0,
        /// Those that match no regular rule.
        AllDefault = 1,
        /// Multicast ones that match no regular rule.
        MulticastDefault = 3,
    }

    /// [`SpecHeader::id`].
    SpecId: u16 {
        /// [`EthernetSpec`].
        Ethernet = 0xe001,
        /// [`Ipv4Spec`].
        Ipv4 = 0xe002,
        /// [`PortSpec`] for TCP.
        Tcp = 0xe004,
        /// [`InfiniBandSpec`].
        InfiniBand = 0xe005,
        /// [`PortSpec`] for UDP.
        Udp = 0xe006,
    }
}

flags! {
    /// The headers that RSS hashes.
    RssFields: u8 {
        /// UDP ports over IPv6.
        const UDP_IPV6 = 1 << 0;
        /// UDP ports over IPv4.
        const UDP_IPV4 = 1 << 1;
        /// TCP ports over IPv6.
        const TCP_IPV6 = 1 << 2;
        /// IPv6 addresses.
        const IPV6 = 1 << 3;
        /// TCP ports over IPv4.
        const TCP_IPV4 = 1 << 4;
        /// IPv4 addresses.
        const IPV4 = 1 << 5;
    }
}

layout! {
    /// The start of an entry of the group table. A 32-bit QP number for each member follows.
    GroupHeader[0x20] {
        /// The next entry with this hash.
        0x00 => link: U32,
        /// The protocol and the number of members.
        0x04 => membership: U32,
        _reserved[8],
        /// The group's key.
        0x10 => key: [u8; 16],
    }

    /// The key of a group for an Ethernet address.
    EthernetGroupKey[16] {
        _reserved0[5],
        /// The port, from 1.
        0x5 => port: u8,
        _reserved1[1],
        /// Whether the address is a unicast one.
        0x7 => kind: u8,
        _reserved2[2],
        /// The destination address.
        0xa => mac: [u8; 6],
    }

    /// The start of a flow rule. Its specs follow, outermost first.
    RuleHeader[16] {
        /// Of the rules that match, those with the lowest value get the packet.
        0x0 => priority: U16,
        /// A [`RuleKind`].
        0x2 => kind: u8,
        /// Whether the QP gets its own packets.
        0x3 => flags: u8,
        _reserved0[3],
        /// The port, from 1.
        0x7 => port: u8,
        /// The QP that gets the packets.
        0x8 => qpn: U32,
        _reserved1[4],
    }

    /// The start of a spec.
    SpecHeader[4] {
        /// The spec's size in words.
        0x0 => words: u8,
        _reserved[1],
        /// A [`SpecId`].
        0x2 => id: U16,
    }

    /// Matches an Ethernet header.
    EthernetSpec[0x30] {
        /// Its size and id.
        0x00 => header: SpecHeader,
        _reserved0[6],
        /// The destination address.
        0x0a => destination: [u8; 6],
        _reserved1[2],
        /// The bits of it that count.
        0x12 => destination_mask: [u8; 6],
        _reserved2[2],
        /// The source address.
        0x1a => source: [u8; 6],
        _reserved3[2],
        /// The bits of it that count.
        0x22 => source_mask: [u8; 6],
        _reserved4[1],
        /// 1 if `ether_type` counts.
        0x29 => has_ether_type: u8,
        /// The type of the payload.
        0x2a => ether_type: U16,
        /// The bits of `vlan` that count.
        0x2c => vlan_mask: U16,
        /// The VLAN tag.
        0x2e => vlan: U16,
    }

    /// Matches an IPv4 header.
    Ipv4Spec[0x18] {
        /// Its size and id.
        0x00 => header: SpecHeader,
        _reserved[4],
        /// The destination address.
        0x08 => destination: [u8; 4],
        /// The bits of it that count.
        0x0c => destination_mask: [u8; 4],
        /// The source address.
        0x10 => source: [u8; 4],
        /// The bits of it that count.
        0x14 => source_mask: [u8; 4],
    }

    /// Matches a TCP or UDP header.
    PortSpec[0x18] {
        /// Its size and id.
        0x00 => header: SpecHeader,
        _reserved0[6],
        /// The destination port.
        0x0a => destination: U16,
        _reserved1[2],
        /// The bits of it that count.
        0x0e => destination_mask: U16,
        _reserved2[2],
        /// The source port.
        0x12 => source: U16,
        _reserved3[2],
        /// The bits of it that count.
        0x16 => source_mask: U16,
    }

    /// Matches a datagram's GRH.
    InfiniBandSpec[0x30] {
        /// Its size and id.
        0x00 => header: SpecHeader,
        _reserved[12],
        /// The destination GID.
        0x10 => dgid: [u8; 16],
        /// The bits of it that count.
        0x20 => dgid_mask: [u8; 16],
    }

    /// How an RSS QP spreads frames over a block of consecutive QPs.
    RssContext[0x38] {
        /// The block's size and its first QP.
        0x00 => table: U32,
        /// The QP for frames that are not hashed.
        0x04 => default_qpn: U32,
        _reserved[2],
        /// [`Self::TOEPLITZ`].
        0x0a => hash: u8,
        /// [`RssFields`].
        0x0b => hashed: u8,
        /// The hash key.
        0x0c => key: [u8; 40],
        /// The first QP of the block for UDP.
        0x34 => udp_base_qpn: U32,
    }
}

bit_fields! {
    GroupHeader {
        /// The index of the next entry with this hash, or 0.
        next, set_next: u32 = link[6..32];
        /// A [`GroupProtocol`].
        protocol, set_protocol: u8 = membership[30..32];
        /// The number of members.
        members, set_members: u32 = membership[0..24];
    }

    EthernetGroupKey {
        /// Whether the address is a unicast one.
        is_unicast, set_is_unicast: bool = kind[1..2];
    }

    RuleHeader {
        /// Whether the QP gets its own packets.
        allows_loopback, set_allows_loopback: bool = flags[3..4];
    }

    RssContext {
        /// log2 of the QPs in the block.
        log_size, set_log_size: u8 = table[24..28];
        /// The first QP of the block.
        base_qpn, set_base_qpn: u32 = table[0..24];
        /// The headers to hash.
        fields, set_fields: RssFields = hashed[0..6];
    }
}

impl SpecHeader {
    /// The header of a spec of type `T`.
    pub const fn new<T>(id: SpecId) -> Self {
        Self { words: (size_of::<T>() / 4) as u8, id: U16::new(id as u16), ..Self::ZERO }
    }
}

impl RssContext {
    /// The value of `hash` for the Toeplitz function.
    pub const TOEPLITZ: u8 = 1;
}
