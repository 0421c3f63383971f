//! What kind of card to model.

use std::time::Duration;

use mlx4::LinkLayer;
use mlx4::hw::caps::{DeviceCaps, EntrySizes, Features, MemoryFeatures};
use mlx4::hw::firmware::QueryFunc;
use mlx4::hw::registers::DEVICE_CONNECTX3;

/// A card's profile. The default has the figures of a real dual-port ConnectX-3.
#[derive(Clone, Debug)]
pub struct Config {
    /// What `QueryDevCap` reports. The card also holds the driver to it.
    pub caps: DeviceCaps,
    /// What `QueryFunc` reports, if `caps` has system EQs.
    pub function: QueryFunc,
    /// The PCI device id.
    pub device_id: u16,
    /// The size of the firmware area, in 4 KiB pages.
    pub firmware_pages: u16,
    /// How long each firmware command takes.
    pub command_latency: Duration,
    /// Port 1 and port 2.
    pub ports: [PortConfig; 2],
}

/// A port, and what it is plugged into.
#[derive(Clone, Copy, Debug)]
pub struct PortConfig {
    /// The link layer that the firmware suggests. The driver's last `SetPort` decides.
    pub link: LinkLayer,
    /// Ports that name the same switch reach each other. `None` has no cable.
    pub switch: Option<u8>,
    /// Without a subnet manager, an InfiniBand port stays in the init state.
    pub subnet_manager: bool,
}

impl Config {
    /// Both ports are Ethernet. Port N of every such card is on switch N.
    #[must_use]
    pub fn ethernet(mut self) -> Self {
        for (port, switch) in self.ports.iter_mut().zip(1..) {
            *port = PortConfig { link: LinkLayer::Ethernet, switch: Some(switch), ..*port };
        }
        self
    }

    /// The card has only 32-byte CQEs and EQEs, so Linux offers version 3 of its ABI.
    #[must_use]
    pub fn with_32_byte_cqes(mut self) -> Self {
        let features = self.caps.features() - Features::CQE_64 - Features::EQE_64;
        self.caps.flags = features.bits().into();
        self
    }

    /// The firmware shares its EQs out among functions, so the driver asks for its share with
    /// `QueryFunc`. The figures are made up.
    #[must_use]
    pub fn with_system_eqs(mut self) -> Self {
        self.caps.set_num_system_eqs(2048);
        self.function = QueryFunc {
            reserved_eqs: 44.into(),
            max_eqs: 128.into(),
            reserved_uars: 8,
            ..QueryFunc::ZERO
        };
        self
    }

    /// The card has no BlueFlame registers.
    #[must_use]
    pub fn without_blueflame(mut self) -> Self {
        self.caps.set_has_blueflame(false);
        self
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            caps: real_caps(),
            function: QueryFunc::ZERO,
            device_id: DEVICE_CONNECTX3,
            firmware_pages: 6168 / 4,
            command_latency: Duration::ZERO,
            ports: [PortConfig {
                link: LinkLayer::InfiniBand,
                switch: Some(0),
                subnet_manager: true,
            }; 2],
        }
    }
}

fn real_caps() -> DeviceCaps {
    let features = Features::RC
        | Features::UC
        | Features::UD
        | Features::XRC
        | Features::SRQ
        | Features::BAD_PKEY_COUNTER
        | Features::BAD_QKEY_COUNTER
        | Features::MIXED_PORTS
        | Features::SEGMENTATION
        | Features::MEMORY_WINDOWS
        | Features::ATOMICS
        | Features::UD_PORT_CHECK
        | Features::UD_MULTICAST
        | Features::ROCE
        | Features::KEEP_FCS
        | Features::UDP_RSS
        | Features::UNICAST_STEERING
        | Features::MULTICAST_STEERING
        | Features::COUNTERS
        | Features::EQE_64
        | Features::CQE_64;
    let memory_features = MemoryFeatures::WINDOW_TYPE_2B
        | MemoryFeatures::LOCAL_INVALIDATE
        | MemoryFeatures::REMOTE_INVALIDATE
        | MemoryFeatures::WINDOW_TYPE_2
        | MemoryFeatures::RESERVED_LKEY
        | MemoryFeatures::FAST_REGISTER;
    let mut caps = DeviceCaps {
        log_max_srq_size: 14,
        log_max_qp_size: 14,
        log_max_cq_size: 22,
        static_rates: 0xffff.into(),
        flags: features.bits().into(),
        max_send_sges: 62,
        max_send_wqe: 1008.into(),
        max_receive_sges: 32,
        max_receive_wqe: 512.into(),
        max_counters: 256.into(),
        entry_sizes: EntrySizes::CONNECTX3,
        memory_flags: memory_features.bits().into(),
        reserved_lkey: 0x8000.into(),
        max_icm_size: (1 << 52).into(),
        ..DeviceCaps::ZERO
    };
    caps.set_log_max_qps(24);
    caps.set_log_reserved_qps(6);
    caps.set_log_max_srqs(24);
    caps.set_log_reserved_srqs(6);
    caps.set_log_max_cqs(24);
    caps.set_log_reserved_cqs(7);
    caps.set_log_max_eqs(9);
    caps.set_log_reserved_eqs(2);
    caps.set_log_max_mpts(24);
    caps.set_log_reserved_mpts(8);
    caps.set_log_reserved_mtts(5);
    caps.set_log_max_pds(17);
    caps.set_reserved_pds(4);
    caps.set_log_max_xrcds(16);
    caps.set_log_max_requester_reads(7);
    caps.set_log_max_responder_reads(7);
    caps.set_log_max_gso(17);
    caps.set_has_toeplitz(true);
    caps.set_log_max_rss_table(8);
    caps.set_ack_delay(15);
    caps.set_num_ports(2);
    caps.set_log_max_message(30);
    caps.set_has_timestamps(true);
    caps.set_has_user_clock(true);
    caps.set_reserved_uars(1);
    caps.set_log_uar_mib(2);
    caps.set_log_min_page(9);
    caps.set_has_blueflame(true);
    caps.set_log_blueflame_size(9);
    caps.set_log_blueflames_per_page(3);
    caps.set_log_max_group_members(8);
    caps.set_log_max_groups(16);
    caps.set_has_flow_steering(true);
    caps.set_max_qps_per_rule(24);
    caps
}
