//! The card's limits and features.

use super::{U16, U32, U64};

flags! {
    /// [`DeviceCaps::features`].
    Features: u64 {
        /// Reliable connections.
        const RC = 1 << 0;
        /// Unreliable connections.
        const UC = 1 << 1;
        /// Unreliable datagrams.
        const UD = 1 << 2;
        /// Extended reliable connections.
        const XRC = 1 << 3;
        /// Shared receive queues.
        const SRQ = 1 << 6;
        /// Counts packets with a bad P_Key.
        const BAD_PKEY_COUNTER = 1 << 8;
        /// Counts packets with a bad Q_Key.
        const BAD_QKEY_COUNTER = 1 << 9;
        /// The two ports may be of different types.
        const MIXED_PORTS = 1 << 12;
        /// Segmentation, with headers of any length.
        const SEGMENTATION = 1 << 15;
        /// Memory windows.
        const MEMORY_WINDOWS = 1 << 16;
        /// Atomic operations.
        const ATOMICS = 1 << 18;
        /// Checks an address vector's port against the QP's.
        const UD_PORT_CHECK = 1 << 20;
        /// Multicast datagrams.
        const UD_MULTICAST = 1 << 21;
        /// RDMA over Ethernet.
        const ROCE = 1 << 30;
        /// A queue can keep the FCS of its frames. Linux creates no work queue without this.
        const KEEP_FCS = 1 << 34;
        /// RSS on UDP ports.
        const UDP_RSS = 1 << 40;
        /// Steers unicast frames through the group table.
        const UNICAST_STEERING = 1 << 41;
        /// Steers multicast frames through the group table.
        const MULTICAST_STEERING = 1 << 42;
        /// Traffic counters.
        const COUNTERS = 1 << 48;
        /// 64-byte EQEs.
        const EQE_64 = 1 << 61;
        /// 64-byte CQEs.
        const CQE_64 = 1 << 62;
    }

    /// [`DeviceCaps::memory_features`].
    MemoryFeatures: u32 {
        /// Type 2 windows are of type 2B: tied to a QP and a PD.
        const WINDOW_TYPE_2B = 1 << 1;
        /// Local invalidation.
        const LOCAL_INVALIDATE = 1 << 6;
        /// Send with invalidate.
        const REMOTE_INVALIDATE = 1 << 7;
        /// Type 2 windows.
        const WINDOW_TYPE_2 = 1 << 9;
        /// [`DeviceCaps::reserved_lkey`].
        const RESERVED_LKEY = 1 << 10;
        /// Fast registration.
        const FAST_REGISTER = 1 << 11;
    }
}

layout! {
    /// The size in bytes of an entry of each ICM table.
    EntrySizes[0x14] {
        /// The state of one incoming read or atomic.
        0x00 => rdmarc: U16,
        /// A QP context.
        0x02 => qp: U16,
        /// A QP's auxiliary context.
        0x04 => aux: U16,
        /// A QP's alternate path.
        0x06 => alt: U16,
        /// An EQ context.
        0x08 => eq: U16,
        /// A CQ context.
        0x0a => cq: U16,
        /// An SRQ context.
        0x0c => srq: U16,
        /// The MPT entry of a queue's own buffer.
        0x0e => cmpt: U16,
        /// An MTT entry.
        0x10 => mtt: U16,
        /// The MPT entry of a region or a window.
        0x12 => dmpt: U16,
    }

    /// The output of `QueryDevCap`. The methods unpack the fields that hold several values.
    DeviceCaps[0x100] {
        _reserved0[16],
        /// log2 of the most WQEs in an SRQ.
        0x10 => log_max_srq_size: u8,
        /// log2 of the most WQEs in a send or receive queue.
        0x11 => log_max_qp_size: u8,
        /// How many QPs there are, and are reserved.
        0x12 => qps: U16,
        /// How many SRQs there are, and are reserved.
        0x14 => srqs: U16,
        _reserved1[2],
        /// How many EQs the firmware keeps, or 0 if only `log_reserved_eqs` says.
        0x18 => reserved_eqs: u8,
        /// log2 of the most entries in a CQ.
        0x19 => log_max_cq_size: u8,
        /// How many CQs there are, and are reserved.
        0x1a => cqs: U16,
        /// How many MPT entries there are.
        0x1c => mpts: U16,
        /// How many EQs there are, and are reserved.
        0x1e => eqs: U16,
        /// How many MTT and MPT entries are reserved.
        0x20 => reserved_translation: U32,
        /// How many EQs all functions have together.
        0x24 => system_eqs: U32,
        /// How many reads and atomics a QP can have in flight.
        0x28 => reads: U32,
        /// Segmentation and RSS.
        0x2c => offloads: U32,
        _reserved2[4],
        /// The ACK delay and the number of ports.
        0x34 => ports: U32,
        /// The longest message.
        0x38 => message: U32,
        /// A bit for each static rate that is supported.
        0x3c => static_rates: U16,
        /// Whether CQEs can have timestamps.
        0x3e => timestamps: U16,
        /// [`Features`].
        0x40 => flags: U64,
        /// The UAR pages and the smallest MTT page.
        0x48 => uars: U32,
        /// BlueFlame.
        0x4c => blueflame: U32,
        _reserved3[1],
        /// The most gather entries in a send WQE.
        0x51 => max_send_sges: u8,
        /// The largest send WQE, in bytes.
        0x52 => max_send_wqe: U16,
        _reserved4[1],
        /// The most scatter entries in a receive WQE.
        0x55 => max_receive_sges: u8,
        /// The largest receive WQE, in bytes.
        0x56 => max_receive_wqe: U16,
        _reserved5[8],
        /// Multicast groups.
        0x60 => groups: U32,
        /// How many PDs there are, and are reserved.
        0x64 => pds: U16,
        /// How many XRC domains there are, and are reserved.
        0x66 => xrcds: U16,
        /// How many traffic counters there are.
        0x68 => max_counters: U32,
        _reserved6[8],
        /// Device-managed flow steering.
        0x74 => steering: U32,
        _reserved7[8],
        /// The size of each table's entries.
        0x80 => entry_sizes: EntrySizes,
        /// [`MemoryFeatures`].
        0x94 => memory_flags: U32,
        /// The key under which a privileged QP uses bus addresses.
        0x98 => reserved_lkey: U32,
        _reserved8[4],
        /// The size of ICM's address space.
        0xa0 => max_icm_size: U64,
        _reserved9[8],
        /// Whether there is a `MadDemux` command.
        0xb0 => demux: U32,
        _reserved11[13],
        /// Whether user space may map the clock.
        0xc1 => clock: u8,
        _reserved10[62],
    }
}

bit_fields! {
    DeviceCaps {
        /// log2 of how many QPs the firmware keeps.
        log_reserved_qps, set_log_reserved_qps: u8 = qps[8..12];
        /// log2 of the most QPs.
        log_max_qps, set_log_max_qps: u8 = qps[0..5];
        /// log2 of how many SRQs the firmware keeps.
        log_reserved_srqs, set_log_reserved_srqs: u8 = srqs[12..16];
        /// log2 of the most SRQs.
        log_max_srqs, set_log_max_srqs: u8 = srqs[0..5];
        /// log2 of how many CQs the firmware keeps.
        log_reserved_cqs, set_log_reserved_cqs: u8 = cqs[8..12];
        /// log2 of the most CQs.
        log_max_cqs, set_log_max_cqs: u8 = cqs[0..5];
        /// log2 of the most MPT entries.
        log_max_mpts, set_log_max_mpts: u8 = mpts[0..6];
        /// log2 of how many EQs the firmware keeps. Those on reserved UARs are unusable too.
        log_reserved_eqs, set_log_reserved_eqs: u8 = eqs[8..12];
        /// log2 of the most EQs.
        log_max_eqs, set_log_max_eqs: u8 = eqs[0..4];
        /// log2 of how many MTT entries the firmware keeps.
        log_reserved_mtts, set_log_reserved_mtts: u8 = reserved_translation[28..32];
        /// log2 of how many MPT entries the firmware keeps.
        log_reserved_mpts, set_log_reserved_mpts: u8 = reserved_translation[8..12];
        /// If not 0, `InitHca` takes this number in place of the EQ table's size.
        num_system_eqs, set_num_system_eqs: u16 = system_eqs[0..12];
        /// log2 of the most reads and atomics that a QP can issue at once.
        log_max_requester_reads, set_log_max_requester_reads: u8 = reads[16..22];
        /// log2 of the most reads and atomics that a QP can answer at once.
        log_max_responder_reads, set_log_max_responder_reads: u8 = reads[0..6];
        /// log2 of the longest send that the card can segment, or 0.
        log_max_gso, set_log_max_gso: u8 = offloads[16..21];
        /// Whether RSS can use the Toeplitz hash.
        has_toeplitz, set_has_toeplitz: bool = offloads[12..13];
        /// log2 of the most queues in an RSS table, or 0.
        log_max_rss_table, set_log_max_rss_table: u8 = offloads[8..12];
        /// The longest that the card delays an ACK: 4.096 µs times 2 to this power.
        ack_delay, set_ack_delay: u8 = ports[16..21];
        /// The number of ports.
        num_ports, set_num_ports: u8 = ports[0..4];
        /// log2 of the longest message.
        log_max_message, set_log_max_message: u8 = message[24..29];
        /// Whether CQEs can have timestamps.
        has_timestamps, set_has_timestamps: bool = timestamps[15..16];
        /// How many UARs the firmware keeps.
        reserved_uars, set_reserved_uars: u8 = uars[28..32];
        /// log2 of the MiB of UAR pages. The BlueFlame pages follow them.
        log_uar_mib, set_log_uar_mib: u8 = uars[16..22];
        /// log2 of the smallest MTT page.
        log_min_page, set_log_min_page: u8 = uars[0..8];
        /// Whether there are BlueFlame registers.
        has_blueflame, set_has_blueflame: bool = blueflame[31..32];
        /// log2 of a BlueFlame register's size, both halves together.
        log_blueflame_size, set_log_blueflame_size: u8 = blueflame[16..21];
        /// log2 of the BlueFlame registers in a page.
        log_blueflames_per_page, set_log_blueflames_per_page: u8 = blueflame[8..14];
        /// log2 of the most QPs in a multicast group.
        log_max_group_members, set_log_max_group_members: u8 = groups[16..24];
        /// log2 of the most multicast groups.
        log_max_groups, set_log_max_groups: u8 = groups[0..8];
        /// How many PDs the firmware keeps.
        reserved_pds, set_reserved_pds: u8 = pds[12..16];
        /// log2 of the most PDs.
        log_max_pds, set_log_max_pds: u8 = pds[0..6];
        /// How many XRC domains the firmware keeps.
        reserved_xrcds, set_reserved_xrcds: u8 = xrcds[12..16];
        /// log2 of the most XRC domains.
        log_max_xrcds, set_log_max_xrcds: u8 = xrcds[0..5];
        /// Whether the firmware can manage steering rules.
        has_flow_steering, set_has_flow_steering: bool = steering[15..16];
        /// The most QPs that one steering rule can have.
        max_qps_per_rule, set_max_qps_per_rule: u8 = steering[0..8];
        /// Whether there is a `MadDemux` command.
        has_mad_demux, set_has_mad_demux: bool = demux[0..1];
        /// Whether user space may map the clock.
        has_user_clock, set_has_user_clock: bool = clock[7..8];
    }
}

impl EntrySizes {
    /// The sizes in public logs of real cards.
    pub const CONNECTX3: Self = Self {
        rdmarc: U16::new(32),
        qp: U16::new(256),
        aux: U16::new(128),
        alt: U16::new(64),
        eq: U16::new(128),
        cq: U16::new(128),
        srq: U16::new(128),
        cmpt: U16::new(64),
        mtt: U16::new(8),
        dmpt: U16::new(64),
    };
}

impl DeviceCaps {
    /// What the card can do.
    pub const fn features(&self) -> Features {
        Features::from_bits_retain(self.flags.get())
    }

    /// What the card can do with keys.
    pub const fn memory_features(&self) -> MemoryFeatures {
        MemoryFeatures::from_bits_retain(self.memory_flags.get())
    }
}
