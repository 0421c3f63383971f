//! Querying and configuring a port.

use super::{U16, U32, U64};

/// The opcode modifier of `SetPort` that takes [`SetInfiniBandPort`].
pub const SET_INFINIBAND: u8 = 0;
/// The opcode modifier of `SetPort` that takes an [`EthernetSetting`].
pub const SET_ETHERNET: u8 = 1;
/// The entries in a port's MAC, VLAN and GID tables.
pub const TABLE_SIZE: usize = 128;
/// In an entry of the MAC table: it is in use.
pub const MAC_VALID: u64 = 1 << 63;
/// In an entry of the VLAN table: it is in use.
pub const VLAN_VALID: u32 = 1 << 31;

codes! {
    /// What `SetPort` changes on an Ethernet port.
    EthernetSetting: u8 {
        /// Takes [`SetEthernetPort`].
        General = 0,
        /// Takes [`TABLE_SIZE`] 64-bit entries: a MAC and [`MAC_VALID`].
        MacTable = 2,
        /// Takes [`TABLE_SIZE`] 32-bit entries: a VLAN id and [`VLAN_VALID`].
        VlanTable = 3,
        /// Takes [`TABLE_SIZE`] GIDs.
        GidTable = 5,
    }

    /// [`QueryPort::link_speed`] on Ethernet, where that is more than 20 Gb/s.
    EthernetSpeed: u8 {
        /// 56 Gb/s.
        FiftySix = 0x20,
        /// 40 Gb/s.
        Forty = 0x40,
    }
}

impl EthernetSetting {
    /// The input modifier of `SetPort`.
    pub const fn input_modifier(self, port: u8) -> u32 {
        (self as u32) << 8 | port as u32
    }
}

layout! {
    /// The output of `QueryPort`.
    QueryPort[0x100] {
        /// The link's state and the port's types.
        0x00 => link: u8,
        /// The largest InfiniBand MTU.
        0x01 => infiniband: u8,
        /// The largest Ethernet frame.
        0x02 => ethernet_mtu: U16,
        _reserved0[1],
        /// An [`EthernetSpeed`].
        0x05 => link_speed: u8,
        /// The InfiniBand widths supported.
        0x06 => widths: u8,
        /// The sizes of the GID and P_Key tables.
        0x07 => tables: u8,
        _reserved1[2],
        /// The sizes of the VLAN and MAC tables.
        0x0a => ethernet_tables: u8,
        /// The traffic classes and virtual lanes.
        0x0b => lanes: u8,
        _reserved2[6],
        /// The port's own MAC.
        0x12 => mac: [u8; 6],
        _reserved3[232],
    }

    /// The input of `SetPort` for an InfiniBand port.
    SetInfiniBandPort[0x100] {
        /// The MTU and lanes, and which of them to change.
        0x0 => settings: U32,
        /// The capability mask that `PortInfo` shows.
        0x4 => capabilities: U32,
        _reserved[248],
    }

    /// The input of `SetPort` for [`EthernetSetting::General`].
    SetEthernetPort[0x100] {
        /// Which settings to change.
        0x0 => valid: U32,
        _reserved0[2],
        /// The longest frame, with its header, a VLAN tag and the FCS.
        0x6 => mtu: U16,
        /// Whether to send pause frames.
        0x8 => transmit_pause: U32,
        /// Whether to obey pause frames.
        0xc => receive_pause: U32,
        _reserved1[240],
    }

    /// The output of `QueryIfStat`: the traffic of the QPs that name one counter.
    TrafficCounter[0x30] {
        _reserved[16],
        /// Frames received.
        0x10 => received_frames: U64,
        /// Bytes received.
        0x18 => received_bytes: U64,
        /// Frames sent.
        0x20 => sent_frames: U64,
        /// Bytes sent.
        0x28 => sent_bytes: U64,
    }
}

bit_fields! {
    QueryPort {
        /// Whether the link is up.
        link_up, set_link_up: bool = link[7..8];
        /// Whether a port that can be either should be Ethernet.
        suggests_ethernet, set_suggests_ethernet: bool = link[3..4];
        /// Whether the port can be Ethernet.
        supports_ethernet, set_supports_ethernet: bool = link[1..2];
        /// Whether the port can be InfiniBand.
        supports_infiniband, set_supports_infiniband: bool = link[0..1];
        /// The largest InfiniBand MTU is 128 times 2 to this power.
        max_mtu, set_max_mtu: u8 = infiniband[0..4];
        /// log2 of the GIDs.
        log_gids, set_log_gids: u8 = tables[4..8];
        /// log2 of the P_Keys.
        log_pkeys, set_log_pkeys: u8 = tables[0..4];
        /// log2 of the VLANs.
        log_vlans, set_log_vlans: u8 = ethernet_tables[4..8];
        /// log2 of the MACs.
        log_macs, set_log_macs: u8 = ethernet_tables[0..4];
        /// The most virtual lanes.
        max_lanes, set_max_lanes: u8 = lanes[0..4];
    }

    SetInfiniBandPort {
        /// Whether to take `mtu`.
        change_mtu, set_change_mtu: bool = settings[22..23];
        /// Whether to take `lanes`.
        change_lanes, set_change_lanes: bool = settings[21..22];
        /// The largest MTU to offer is 128 times 2 to this power.
        mtu, set_mtu: u8 = settings[12..16];
        /// How many virtual lanes to offer. Too many for the MTU gives `BadSize`.
        lanes, set_lanes: u8 = settings[4..8];
        /// Whether to clear the count of Q_Key violations.
        reset_qkey_violations, set_reset_qkey_violations: bool = settings[0..1];
    }

    SetEthernetPort {
        /// Bit 0: take `obeys_pause`. Bit 1: take `sends_pause`.
        change_pause, set_change_pause: u8 = valid[1..3];
        /// Whether to take `mtu`.
        change_mtu, set_change_mtu: bool = valid[0..1];
        /// Whether to send pause frames.
        sends_pause, set_sends_pause: bool = transmit_pause[31..32];
        /// Whether to obey pause frames.
        obeys_pause, set_obeys_pause: bool = receive_pause[31..32];
    }
}
