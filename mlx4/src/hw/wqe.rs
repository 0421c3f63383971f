//! Work queue entries.
//!
//! A send WQE is a [`ControlSegment`], the segments that its [`SendOpcode`] calls for, and then
//! [`DataSegment`]s or inline data. A receive WQE is a list of [`DataSegment`]s, which in a shared
//! receive queue follows a [`SrqNextSegment`].

use super::{U16, U32, U64};

/// WQE sizes count units of this many bytes.
pub const SIZE_UNIT: usize = 16;
/// The card prefetches send WQEs in chunks of this size, which is also the smallest stride.
pub const CHUNK: usize = 64;
/// The largest send WQE: 63 units.
pub const MAX_SEND_SIZE: usize = 1008;
/// The longest scatter list of an RDMA read, whose WQE may have 512 bytes.
pub const MAX_READ_PIECES: usize = 30;
/// How far past the last posted WQE the card may prefetch. Those slots must be stamped.
pub const PREFETCH_WINDOW: usize = 2048;
/// In the first word of a chunk, tells the prefetcher that the chunk is not written yet.
pub const STAMP: u32 = u32::MAX;
/// The key that ends a scatter list which is shorter than its slot.
pub const END_OF_LIST_KEY: u32 = 0x100;

codes! {
    /// What a send WQE does.
    SendOpcode: u8 {
        /// Nothing.
        Nop = 0x00,
        /// A send that invalidates a key at the receiver.
        SendInvalidate = 0x01,
        /// An RDMA write.
        Write = 0x08,
        /// An RDMA write that consumes a receive and delivers immediate data.
        WriteImmediate = 0x09,
        /// A send.
        Send = 0x0a,
        /// A send with immediate data.
        SendImmediate = 0x0b,
        /// A send that the card cuts into TCP segments.
        Lso = 0x0e,
        /// An RDMA read.
        Read = 0x10,
        /// An atomic compare-and-swap.
        CompareSwap = 0x11,
        /// An atomic fetch-and-add.
        FetchAdd = 0x12,
        /// Binds a memory window.
        Bind = 0x18,
        /// Points a free region at new pages.
        FastRegister = 0x19,
        /// Invalidates a local key.
        LocalInvalidate = 0x1b,
    }
}

flags! {
    /// The low byte of [`ControlSegment::flags`].
    ControlFlags: u32 {
        /// Deliver to this port instead of the wire.
        const FORCE_LOOPBACK = 1 << 0;
        /// Raise a solicited event at the receiver. On a raw Ethernet queue: add no ICRC.
        const SOLICITED = 1 << 1;
        /// Write a CQE when done.
        const SIGNALED = 3 << 2;
        /// Fill in the IPv4 header checksum.
        const IP_CHECKSUM = 1 << 4;
        /// Fill in the TCP or UDP checksum.
        const L4_CHECKSUM = 1 << 5;
        /// Wait for all earlier WQEs.
        const STRONG_ORDER = 1 << 7;
    }

    /// The rights that a [`BindSegment`] or a [`FastRegisterSegment`] grants.
    WqeAccess: u32 {
        /// Local read. Fast registration only.
        const LOCAL_READ = 1 << 27;
        /// Local write. Fast registration only.
        const LOCAL_WRITE = 1 << 28;
        /// Remote read.
        const REMOTE_READ = 1 << 29;
        /// Remote write.
        const REMOTE_WRITE = 1 << 30;
        /// Remote atomics.
        const ATOMIC = 1 << 31;
    }

    /// [`BindSegment::flags`].
    BindFlags: u32 {
        /// Peers address the window from 0.
        const ZERO_BASED = 1 << 30;
        /// The window is of type 2.
        const TYPE_2 = 1 << 31;
    }
}

layout! {
    /// The start of every send WQE.
    ControlSegment[16] {
        /// Bit 31 owner, bits 8..24 the WQE's index (BlueFlame only), bits 0..5 opcode. Written
        /// last, because it hands the WQE to the card.
        0x0 => owner_opcode: U32,
        /// Bit 6 fence, bits 0..6 size. The top 24 bits hold the QP number in a BlueFlame post, or
        /// a VLAN tag to insert and [`Self::INSERT_VLAN`].
        0x4 => qpn_size: U32,
        /// [`ControlFlags`] below the remote SRQ number (XRC). Raw Ethernet keeps the first two
        /// bytes of the destination MAC in the top half.
        0x8 => flags: U32,
        /// Immediate data, the key to invalidate, or the rest of the destination MAC.
        0xc => immediate: U32,
    }

    /// The remote side of an RDMA or atomic operation.
    RemoteAddressSegment[16] {
        /// The address, in the remote region's address space.
        0x0 => address: U64,
        /// The remote key.
        0x8 => key: U32,
        _reserved[4],
    }

    /// The operands of an atomic operation. Follows the [`RemoteAddressSegment`].
    AtomicSegment[16] {
        /// The value to swap in, or to add.
        0x0 => swap_add: U64,
        /// The value to compare with.
        0x8 => compare: U64,
    }

    /// The path to the destination of a datagram.
    AddressVector[32] {
        /// Bit 31 force loopback, bit 29 VLAN present, bits 24..26 port, then the PD.
        0x00 => port_pd: U32,
        _reserved0[1],
        /// Bit 7 GRH present, then the source path bits.
        0x05 => grh_path_bits: u8,
        /// The destination LID.
        0x06 => dlid: U16,
        _reserved1[1],
        /// The source GID's index.
        0x09 => gid_index: u8,
        /// 0 for the port's rate, else the verbs rate plus 5.
        0x0a => static_rate: u8,
        /// The GRH's hop limit.
        0x0b => hop_limit: u8,
        /// Service level from bit 28 (29 on Ethernet), traffic class from bit 20, flow label.
        0x0c => sl_class_flow: U32,
        /// The destination GID.
        0x10 => dgid: [u8; 16],
    }

    /// The destination of a UD send.
    DatagramSegment[48] {
        /// The path.
        0x00 => address: AddressVector,
        /// The destination QP.
        0x20 => qpn: U32,
        /// The Q_Key. With bit 31 set, the sending QP's own is used.
        0x24 => qkey: U32,
        /// RoCE: the VLAN tag.
        0x28 => vlan: U16,
        /// RoCE: the destination MAC.
        0x2a => mac: [u8; 6],
    }

    /// Binds a memory window to part of a region.
    BindSegment[32] {
        /// [`WqeAccess`].
        0x00 => access: U32,
        /// [`BindFlags`].
        0x04 => flags: U32,
        /// The window's key from now on.
        0x08 => new_key: U32,
        /// The region's key.
        0x0c => region_key: U32,
        /// Where the window starts, in the region's address space.
        0x10 => address: U64,
        /// The window's length. 0 unbinds a type 1 window.
        0x18 => length: U64,
    }

    /// Invalidates a type 2 window or a fast-registered region.
    LocalInvalidateSegment[32] {
        _reserved0[8],
        /// The key to invalidate.
        0x08 => key: U32,
        _reserved1[20],
    }

    /// Points a free region at a list of pages.
    FastRegisterSegment[48] {
        /// [`WqeAccess`].
        0x00 => access: U32,
        /// The region's key from now on.
        0x04 => key: U32,
        /// The bus address of the list of MTT entries, 64-byte aligned.
        0x08 => page_list: U64,
        /// The address of the region's first byte.
        0x10 => start: U64,
        /// The region's length.
        0x18 => length: U64,
        /// The first byte's offset in a zero-based region.
        0x20 => offset: U32,
        /// log2 of the page size.
        0x24 => page_shift: U32,
        _reserved[8],
    }

    /// Precedes the headers that an [`SendOpcode::Lso`] repeats in each segment. Header and all
    /// are padded to a [`SIZE_UNIT`].
    LsoHeader[4] {
        /// The payload bytes in each segment.
        0x0 => mss: U16,
        /// The length of the headers that follow.
        0x2 => header_length: U16,
    }

    /// Precedes a piece of inline data. A piece may not cross a [`CHUNK`] boundary.
    InlineHeader[4] {
        /// [`Self::INLINE`] and the length.
        0x0 => byte_count: U32,
    }

    /// One entry of a gather or scatter list.
    DataSegment[16] {
        /// The length. 0 means 2 GiB.
        0x0 => byte_count: U32,
        /// The local key.
        0x4 => key: U32,
        /// The address, in the region's address space.
        0x8 => address: U64,
    }

    /// The start of a shared receive queue's WQE, which links the queue into a list.
    SrqNextSegment[16] {
        _reserved0[2],
        /// The slot that the card takes after this one.
        0x2 => next_index: U16,
        _reserved1[12],
    }
}

impl ControlSegment {
    /// In `owner_opcode`: set on odd laps of the ring, and in a ring that has not been used.
    pub const OWNER: u32 = 1 << 31;
    /// In `owner_opcode`: the headers of an [`SendOpcode::Lso`] may cross a [`CHUNK`].
    pub const LARGE_HEADER: u32 = 1 << 6;
    /// In `qpn_size`: wait for earlier reads and atomics.
    pub const FENCE: u32 = 1 << 6;
    /// In `qpn_size`: insert the top 16 bits as an 802.1Q tag.
    pub const INSERT_VLAN: u32 = 1 << 14;

    /// Whether a raw Ethernet QP with this number can post by BlueFlame, which puts the number
    /// where the bits that insert a VLAN tag are.
    pub const fn suits_raw_blueflame(qpn: u32) -> bool {
        qpn & 0xc0 == 0
    }

    /// The `owner_opcode` of WQE number `index` in a ring of `slots`, a power of two.
    #[inline]
    pub const fn owner_opcode(opcode: SendOpcode, index: u32, slots: u32) -> u32 {
        opcode as u32 | if index & slots == 0 { 0 } else { Self::OWNER }
    }
}

bit_fields! {
    ControlSegment {
        /// The owner bit.
        owner, set_owner: bool = owner_opcode[31..32];
        /// The low bits of the WQE's index, in a BlueFlame post.
        blueflame_index, set_blueflame_index: u16 = owner_opcode[8..24];
        /// A [`SendOpcode`].
        opcode, set_opcode: u8 = owner_opcode[0..5];
        /// The QP number, in a BlueFlame post.
        blueflame_qpn, set_blueflame_qpn: u32 = qpn_size[8..32];
        /// The VLAN tag to insert.
        vlan_tag, set_vlan_tag: u16 = qpn_size[16..32];
        /// The WQE's size in [`SIZE_UNIT`]s.
        size, set_size: u8 = qpn_size[0..6];
        /// The flags.
        control_flags, set_control_flags: ControlFlags = flags[0..8];
        /// The SRQ that an XRC request goes to.
        remote_srqn, set_remote_srqn: u32 = flags[8..32];
    }

    AddressVector {
        /// Whether [`DatagramSegment::vlan`] is used.
        has_vlan, set_has_vlan: bool = port_pd[29..30];
        /// The port, from 1.
        port, set_port: u8 = port_pd[24..26];
        /// The protection domain, which must be the QP's.
        pd, set_pd: u32 = port_pd[0..24];
        /// Whether packets carry a GRH.
        has_grh, set_has_grh: bool = grh_path_bits[7..8];
        /// The InfiniBand service level. Ethernet keeps its priority in the top three bits.
        service_level, set_service_level: u8 = sl_class_flow[28..32];
        /// The source path bits.
        source, set_source: u8 = grh_path_bits[0..7];
        /// The GRH's traffic class.
        traffic_class, set_traffic_class: u8 = sl_class_flow[20..28];
        /// The GRH's flow label.
        flow_label, set_flow_label: u32 = sl_class_flow[0..20];
        /// The GRH's traffic class and flow label.
        class_flow, set_class_flow: u32 = sl_class_flow[0..28];
    }
}

impl InlineHeader {
    /// Tells inline data from a [`DataSegment`].
    pub const INLINE: u32 = 1 << 31;

    /// The header of a piece of `length` bytes.
    #[inline]
    pub const fn new(length: u32) -> Self {
        Self { byte_count: U32::new(Self::INLINE | length) }
    }
}

impl DataSegment {
    /// Ends a scatter list that is shorter than its slot.
    pub const END_OF_LIST: Self = Self::new(0, 0, END_OF_LIST_KEY);

    /// An entry of `length` bytes, which must not be 0.
    #[inline]
    pub const fn new(address: u64, length: u32, key: u32) -> Self {
        Self { byte_count: U32::new(length), key: U32::new(key), address: U64::new(address) }
    }
}

impl RemoteAddressSegment {
    /// The segment for `address` under `key`.
    #[inline]
    pub const fn new(address: u64, key: u32) -> Self {
        Self { address: U64::new(address), key: U32::new(key), ..Self::ZERO }
    }
}
