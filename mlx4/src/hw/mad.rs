//! Subnet management packets, through which `MadIfc` reads an InfiniBand port's attributes.

use super::{U16, U32, U64};

/// The opcode modifier of `MadIfc` that skips the management key checks.
pub const IGNORE_KEYS: u8 = 3;
/// The opcode modifier of `MadDemux` that returns, for the class in the input modifier, what the
/// firmware wants to answer. Modifier 0 takes that mailbox and makes it so.
pub const QUERY_DEMUX: u8 = 2;
/// The GUIDs in one block of [`Attribute::GuidInfo`].
pub const GUIDS_PER_BLOCK: usize = 8;
/// The P_Keys in one block of [`Attribute::PkeyTable`].
pub const PKEYS_PER_BLOCK: usize = 32;
/// Full membership of the default partition, which is the only one on Ethernet.
pub const DEFAULT_PKEY: u16 = 0xffff;

codes! {
    /// What an [`Smp`] is about.
    Attribute: u16 {
        /// 64 bytes of text.
        NodeDescription = 0x10,
        /// [`NodeInfo`].
        NodeInfo = 0x11,
        /// The block of 64-bit GUIDs that the modifier names.
        GuidInfo = 0x14,
        /// [`PortInfo`] of the port that the modifier names.
        PortInfo = 0x15,
        /// The block of 16-bit P_Keys that the modifier names.
        PkeyTable = 0x16,
        /// The virtual lane of each service level.
        SlToVl = 0x17,
        /// [`ExtendedPortInfo`].
        ExtendedPortInfo = 0xff90,
    }

    /// [`PortInfo::physical_state`].
    PhysicalState: u8 {
        /// The port looks for a peer.
        Polling = 2,
        /// The port is turned off.
        Disabled = 3,
        /// The link is trained.
        LinkUp = 5,
    }

    /// The lanes of a link.
    LinkWidth: u8 {
        /// One.
        X1 = 1,
        /// Four.
        X4 = 2,
    }

    /// The speed of a lane, as verbs report it. [`PortInfo::active_speed`] goes up to QDR.
    LinkSpeed: u8 {
        /// 2.5 Gb/s.
        Sdr = 1,
        /// 5 Gb/s.
        Ddr = 2,
        /// 10 Gb/s.
        Qdr = 4,
        /// 10 Gb/s, with FDR's encoding.
        Fdr10 = 8,
        /// 14 Gb/s.
        Fdr = 16,
        /// 25 Gb/s.
        Edr = 32,
    }
}

layout! {
    /// A subnet management packet.
    Smp[0x100] {
        /// 1.
        0x00 => base_version: u8,
        /// [`Self::LID_ROUTED`] or [`Self::DIRECTED_ROUTE`].
        0x01 => class: u8,
        /// 1.
        0x02 => class_version: u8,
        /// [`Self::GET`], or [`Self::RESPONSE`].
        0x03 => method: u8,
        /// 0, or why there is no answer.
        0x04 => status: U16,
        _reserved0[10],
        /// An [`Attribute`].
        0x10 => attribute: U16,
        _reserved1[2],
        /// Which instance of the attribute.
        0x14 => modifier: U32,
        _reserved2[40],
        /// The attribute.
        0x40 => data: [u8; 64],
        _reserved3[128],
    }

    /// The card's identity.
    NodeInfo[0x40] {
        /// The management packet version.
        0x00 => base_version: u8,
        /// The subnet management class version.
        0x01 => class_version: u8,
        /// 1 for a channel adapter.
        0x02 => node_type: u8,
        /// The number of ports.
        0x03 => num_ports: u8,
        /// The system image GUID.
        0x04 => system_guid: U64,
        /// The node GUID.
        0x0c => node_guid: U64,
        /// The GUID of the port that was asked.
        0x14 => port_guid: U64,
        /// The size of the P_Key table.
        0x1c => partition_cap: U16,
        /// The device id.
        0x1e => device_id: U16,
        /// The hardware revision.
        0x20 => revision: U32,
        /// The port that was asked, and the vendor's OUI.
        0x24 => port_vendor: U32,
        _reserved[24],
    }

    /// Mellanox's additions to [`PortInfo`].
    ExtendedPortInfo[0x40] {
        _reserved0[15],
        /// Bit 0: what `PortInfo` calls QDR is FDR10.
        0x0f => active_speed: u8,
        _reserved1[48],
    }

    /// A port's state. The methods unpack the fields that hold several values.
    PortInfo[0x40] {
        _reserved0[8],
        /// The top half of the port's GIDs.
        0x08 => gid_prefix: U64,
        /// The port's first LID.
        0x10 => lid: U16,
        /// The subnet manager's LID.
        0x12 => sm_lid: U16,
        /// The capability mask.
        0x14 => capabilities: U32,
        _reserved1[4],
        /// The port's number.
        0x1c => port: u8,
        _reserved2[2],
        /// A [`LinkWidth`].
        0x1f => active_width: u8,
        /// The states, the LMC and the speed.
        0x20 => link: U32,
        /// The MTU in use, the subnet manager's service level and the lanes.
        0x24 => lanes: U32,
        /// The largest MTU.
        0x28 => limits: U32,
        _reserved3[2],
        /// The packets dropped for their P_Key.
        0x2e => pkey_violations: U16,
        /// The packets dropped for their Q_Key.
        0x30 => qkey_violations: U16,
        /// The size of the GUID table.
        0x32 => guid_cap: u8,
        /// The subnet's timeout.
        0x33 => timeouts: u8,
        _reserved4[10],
        /// The speeds above QDR.
        0x3e => extended_speeds: U16,
    }
}

bit_fields! {
    NodeInfo {
        /// The port that was asked.
        port, set_port: u8 = port_vendor[24..32];
        /// The vendor's OUI.
        vendor_id, set_vendor_id: u32 = port_vendor[0..24];
    }

    PortInfo {
        /// A [`PortState`](uverbs::PortState).
        state, set_state: u8 = link[24..28];
        /// A [`PhysicalState`].
        physical_state, set_physical_state: u8 = link[20..24];
        /// log2 of the port's LIDs.
        lmc, set_lmc: u8 = link[8..11];
        /// A [`LinkSpeed`].
        active_speed, set_active_speed: u8 = link[4..8];
        /// The MTU in use is 128 times 2 to this power.
        active_mtu, set_active_mtu: u8 = lanes[28..32];
        /// The subnet manager's service level.
        sm_service_level, set_sm_service_level: u8 = lanes[24..28];
        /// 1 more than log2 of the virtual lanes.
        lane_cap, set_lane_cap: u8 = lanes[20..24];
        /// What the port asks of the subnet manager.
        init_type_reply, set_init_type_reply: u8 = limits[20..24];
        /// The largest MTU is 128 times 2 to this power.
        max_mtu, set_max_mtu: u8 = limits[16..20];
        /// The subnet's longest delay: 4.096 µs times 2 to this power.
        subnet_timeout, set_subnet_timeout: u8 = timeouts[0..5];
        /// [`Self::EXTENDED_FDR`], [`Self::EXTENDED_EDR`] or 0. Valid with [`Self::EXTENDED_SPEEDS`].
        extended_speed, set_extended_speed: u8 = extended_speeds[12..16];
    }
}

impl Smp {
    /// The class of packets that are routed by LID.
    pub const LID_ROUTED: u8 = 0x01;
    /// The class of packets that carry their route.
    pub const DIRECTED_ROUTE: u8 = 0x81;
    /// The method that reads an attribute.
    pub const GET: u8 = 0x01;
    /// The method of the answer.
    pub const RESPONSE: u8 = 0x81;
    /// The status for a method or attribute that the agent does not have.
    pub const UNSUPPORTED: u16 = 0x0c;

    /// A request to read `attribute`.
    pub const fn get(attribute: Attribute, modifier: u32) -> Self {
        Self {
            base_version: 1,
            class: Self::LID_ROUTED,
            class_version: 1,
            method: Self::GET,
            attribute: U16::new(attribute as u16),
            modifier: U32::new(modifier),
            ..Self::ZERO
        }
    }
}

impl PortInfo {
    /// In `capabilities`: `extended_speed` is valid.
    pub const EXTENDED_SPEEDS: u32 = 1 << 14;
    /// The `extended_speed` of FDR.
    pub const EXTENDED_FDR: u8 = 1;
    /// The `extended_speed` of EDR.
    pub const EXTENDED_EDR: u8 = 2;
}
