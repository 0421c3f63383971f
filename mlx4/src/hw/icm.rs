//! Context memory (ICM): host pages that hold the card's tables, in an address space of its own.

use super::{U16, U32, U64};

/// log2 of [`PAGE_SIZE`].
pub const PAGE_SHIFT: u32 = 12;
/// The unit in which ICM, its auxiliary area and the firmware area are mapped.
pub const PAGE_SIZE: usize = 1 << PAGE_SHIFT;
/// log2 of the entries in each of the four parts of the cMPT table.
pub const LOG_CMPT_PART: u32 = 24;

codes! {
    /// The parts of the cMPT table, which describes the queues' own buffers.
    CmptPart: u8 {
        /// Indexed by QP number.
        Qp = 0,
        /// Indexed by SRQ number.
        Srq = 1,
        /// Indexed by CQ number.
        Cq = 2,
        /// Indexed by EQ number.
        Eq = 3,
    }
}

flags! {
    /// [`InitHca::flags`].
    HcaFlags: u32 {
        /// Check an address vector's port against the QP's.
        const UD_PORT_CHECK = 1 << 0;
        /// The host is big-endian.
        const BIG_ENDIAN_HOST = 1 << 1;
        /// Enable the traffic counters.
        const COUNTERS = 1 << 4;
        /// Steer by [`InitHca::flow_table`] instead of [`InitHca::group_table`].
        const FLOW_STEERING = 1 << 6;
    }
}

layout! {
    /// One block of host memory for `MapFa`, `MapIcmAux` or `MapIcm`.
    MapEntry[16] {
        /// `MapIcm` only: where the block goes.
        0x0 => icm_address: U64,
        /// The bus address, aligned to the block's size, and log2 of its pages.
        0x8 => block: U64,
    }

    /// A table's address in ICM, aligned to its size, and log2 of its entries.
    TableBase[8] {
        /// Both.
        0x0 => word: U64,
    }

    /// Where the pages of a queue's buffer are listed.
    BufferPages[8] {
        /// The page size and the offset in the MTT table.
        0x0 => word: U64,
    }

    /// The multicast group table, or the table of steering rules.
    SteeringTable[0x20] {
        /// Its address in ICM.
        0x00 => base: U64,
        _reserved0[11],
        /// log2 of an entry's size.
        0x13 => log_entry_size: u8,
        _reserved1[3],
        /// log2 of the entries that a hash can pick. The others are for chains.
        0x17 => log_hash_size: u8,
        /// [`Self::UNICAST`].
        0x18 => mode: u8,
        _reserved2[2],
        /// log2 of the entries.
        0x1b => log_size: u8,
        _reserved3[4],
    }

    /// Which headers the steering rules of one link layer may match.
    FlowMatching[4] {
        _reserved[1],
        /// [`Self::TCP_AND_UDP`].
        0x1 => protocols: u8,
        /// How many link-layer addresses to provide for.
        0x2 => addresses: U16,
    }

    /// The input of `InitHca` and the output of `QueryHca`.
    InitHca[0x200] {
        /// [`Self::VERSION`].
        0x000 => version: u8,
        _reserved0[11],
        /// `QueryHca` only: the clock's frequency.
        0x00c => clock_mhz: U16,
        /// The host's cache line size.
        0x00e => cache_line: u8,
        _reserved1[5],
        /// [`HcaFlags`].
        0x014 => flags: U32,
        _reserved2[24],
        /// The QP contexts.
        0x030 => qps: TableBase,
        _reserved3[16],
        /// The SRQ contexts.
        0x048 => srqs: TableBase,
        /// The CQ contexts.
        0x050 => cqs: TableBase,
        /// The sizes of CQEs and EQEs.
        0x058 => entry_sizes: U32,
        _reserved4[4],
        /// The alternate paths, one for each QP.
        0x060 => alt_base: U64,
        _reserved5[8],
        /// The auxiliary contexts, one for each QP.
        0x070 => aux_base: U64,
        _reserved6[8],
        /// The EQ contexts. Its size is [`Self::SYSTEM_EQS`] where `num_system_eqs` is used.
        0x080 => eqs: TableBase,
        _reserved7[2],
        /// See [`DeviceCaps::num_system_eqs`](super::caps::DeviceCaps::num_system_eqs).
        0x08a => num_system_eqs: U16,
        _reserved8[4],
        /// The state of incoming reads and atomics. Its size counts the entries of one QP.
        0x090 => rdmarc: TableBase,
        _reserved9[40],
        /// The multicast groups.
        0x0c0 => group_table: SteeringTable,
        _reserved10[16],
        /// The MPT entries of regions and windows.
        0x0f0 => dmpt_base: U64,
        /// Whether windows are on, and the size of that table.
        0x0f8 => dmpt: U32,
        _reserved11[4],
        /// The MTT entries.
        0x100 => mtt_base: U64,
        /// The four [`CmptPart`]s.
        0x108 => cmpt_base: U64,
        _reserved12[26],
        /// log2 of the number of UARs.
        0x12a => log_uars: u8,
        /// log2 of a UAR's size, less 12.
        0x12b => log_uar_pages: u8,
        _reserved13[164],
        /// The steering rules.
        0x1d0 => flow_table: SteeringTable,
        /// What Ethernet rules may match.
        0x1f0 => ethernet_flows: FlowMatching,
        /// What InfiniBand rules may match.
        0x1f4 => infiniband_flows: FlowMatching,
        _reserved14[8],
    }
}

bit_fields! {
    MapEntry {
        /// log2 of the block's size in pages.
        log_pages, set_log_pages: u8 = block[0..6];
    }

    TableBase {
        /// log2 of the table's entries.
        log_size, set_log_size: u8 = word[0..5];
    }

    BufferPages {
        /// log2 of the page size, less 12.
        log_pages, set_log_pages: u8 = word[56..62];
        /// The byte offset in the MTT table of the first page's entry.
        mtt_offset, set_mtt_offset: u64 = word[0..40];
    }

    InitHca {
        /// log2 of the host's cache line size, less 4.
        log_cache_line, set_log_cache_line: u8 = cache_line[5..8];
        /// Whether `log_cache_line` is given.
        has_cache_line, set_has_cache_line: bool = cache_line[4..5];
        /// The flags.
        hca_flags, set_hca_flags: HcaFlags = flags[0..32];
        /// Whether CQEs take 64 bytes.
        cqe_64, set_cqe_64: bool = entry_sizes[30..31];
        /// Whether EQEs take 64 bytes.
        eqe_64, set_eqe_64: bool = entry_sizes[29..30];
        /// Whether memory windows can be used.
        windows, set_windows: bool = dmpt[31..32];
        /// log2 of the MPT entries.
        log_mpts, set_log_mpts: u8 = dmpt[0..6];
    }
}

impl MapEntry {
    /// The entry for `1 << log_pages` pages at `bus_address`.
    pub const fn new(icm_address: u64, bus_address: u64, log_pages: u8) -> Self {
        let block = U64::new(bus_address | log_pages as u64);
        Self { icm_address: U64::new(icm_address), block }
    }

    /// The block's bus address.
    pub const fn bus_address(&self) -> u64 {
        self.block.get() >> PAGE_SHIFT << PAGE_SHIFT
    }
}

impl TableBase {
    /// A table of `1 << log_size` entries at `base`.
    pub const fn new(base: u64, log_size: u8) -> Self {
        Self { word: U64::new(base | log_size as u64) }
    }

    /// The table's address in ICM.
    pub const fn base(&self) -> u64 {
        self.word.get() & !0x1f
    }
}

impl BufferPages {
    /// Pages of `PAGE_SIZE << log_pages` bytes, listed from byte `mtt_offset` of the MTT table.
    pub fn new(mtt_offset: u64, log_pages: u8) -> Self {
        let mut pages = Self::ZERO;
        pages.set_mtt_offset(mtt_offset);
        pages.set_log_pages(log_pages);
        pages
    }
}

impl SteeringTable {
    /// In `mode`: the group table steers unicast frames too.
    pub const UNICAST: u8 = 1 << 3;
}

impl FlowMatching {
    /// In `protocols`: rules may name TCP and UDP ports.
    pub const TCP_AND_UDP: u8 = 0b110;
}

impl InitHca {
    /// The version of this layout.
    pub const VERSION: u8 = 2;
    /// The `log_size` of `eqs` that defers to `num_system_eqs`.
    pub const SYSTEM_EQS: u8 = 0x1f;
}
