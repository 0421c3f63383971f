//! The private data that mlx4 adds to uverbs commands, in native byte order.
//!
//! Most of it is Linux's, from `rdma/mlx4-abi.h`. The native backend also answers with
//! [`ContextReply::features`] and [`RegionReply`], where Linux leaves the zeros that it was given.

#![allow(missing_docs, reason = "fields are the kernel's, under its names")]

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// The version that Linux reports when its CQEs have 32 bytes.
pub const NO_DEV_CAPS_ABI_VERSION: u32 = 3;
/// The version that Linux reports otherwise, and that the native backend always does.
pub const ABI_VERSION: u32 = 4;

/// In [`AllocContextReply::dev_caps`]: `cqe_size` is valid.
pub const DEV_CAP_LARGE_CQE: u32 = 1 << 0;

/// In [`QueryDeviceReply::comp_mask`]: the clock is at that offset in [`CLOCK_PAGE`].
pub const QUERY_DEV_RESP_MASK_CORE_CLOCK_OFFSET: u32 = 1 << 0;

uverbs::wire_structs! {
    struct AllocContextReplyV3("mlx4_ib_alloc_ucontext_resp_v3", 8) {
        qp_tab_size: u32,
        bf_reg_size: u16,
        bf_regs_per_page: u16,
    }

    struct AllocContextReply("mlx4_ib_alloc_ucontext_resp", 16) {
        dev_caps: u32,
        qp_tab_size: u32,
        bf_reg_size: u16,
        bf_regs_per_page: u16,
        cqe_size: u32,
    }

    struct AllocPdReply("mlx4_ib_alloc_pd_resp", 8) {
        pdn: u32,
        reserved: u32,
    }

    struct CreateCq("mlx4_ib_create_cq", 16) {
        buf_addr: u64,
        db_addr: u64,
    }

    struct CreateCqReply("mlx4_ib_create_cq_resp", 8) {
        cqn: u32,
        reserved: u32,
    }

    struct ResizeCq("mlx4_ib_resize_cq", 8) {
        buf_addr: u64,
    }

    struct CreateSrq("mlx4_ib_create_srq", 16) {
        buf_addr: u64,
        db_addr: u64,
    }

    struct CreateSrqReply("mlx4_ib_create_srq_resp", 8) {
        srqn: u32,
        reserved: u32,
    }

    struct CreateWq("mlx4_ib_create_wq", 24) {
        buf_addr: u64,
        db_addr: u64,
        log_range_size: u8,
        reserved: [u8; 3],
        comp_mask: u32,
    }

    struct ModifyWq("mlx4_ib_modify_wq", 8) {
        comp_mask: u32,
        reserved: u32,
    }

    struct CreateQpRss("mlx4_ib_create_qp_rss", 64) {
        rx_hash_fields_mask: u64,
        rx_hash_function: u8,
        reserved: [u8; 7],
        rx_hash_key: [[u8; 8]; 5],
        comp_mask: u32,
        reserved1: u32,
    }

    struct RssCaps("mlx4_ib_rss_caps", 16) {
        rx_hash_fields_mask: u64,
        rx_hash_function: u8,
        reserved: [u8; 7],
    }

    struct TsoCaps("mlx4_ib_tso_caps", 8) {
        max_tso: u32,
        supported_qpts: u32,
    }

    struct QueryDeviceReply("mlx4_uverbs_ex_query_device_resp", 48) {
        comp_mask: u32,
        response_length: u32,
        hca_core_clock_offset: u64,
        max_inl_recv_sz: u32,
        reserved: u32,
        rss_caps: RssCaps,
        tso_caps: TsoCaps,
    }

    struct CreateQp("mlx4_ib_create_qp", 24) {
        buf_addr: u64,
        db_addr: u64,
        log_sq_bb_count: u8,
        log_sq_stride: u8,
        sq_no_prefetch: u8,
        reserved: u8,
        inl_recv_sz: u32,
    }
}

/// In [`CreateQpRss::rx_hash_function`]: the Toeplitz hash.
pub const RX_HASH_FUNC_TOEPLITZ: u8 = 1 << 0;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the source IPv4 address.
pub const RX_HASH_SRC_IPV4: u64 = 1 << 0;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the destination IPv4 address.
pub const RX_HASH_DST_IPV4: u64 = 1 << 1;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the source IPv6 address.
pub const RX_HASH_SRC_IPV6: u64 = 1 << 2;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the destination IPv6 address.
pub const RX_HASH_DST_IPV6: u64 = 1 << 3;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the source TCP port.
pub const RX_HASH_SRC_PORT_TCP: u64 = 1 << 4;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the destination TCP port.
pub const RX_HASH_DST_PORT_TCP: u64 = 1 << 5;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the source UDP port.
pub const RX_HASH_SRC_PORT_UDP: u64 = 1 << 6;
/// In [`CreateQpRss::rx_hash_fields_mask`]: the destination UDP port.
pub const RX_HASH_DST_PORT_UDP: u64 = 1 << 7;

/// The `mmap` offset, in pages, of the context's doorbells.
pub const UAR_PAGE: u64 = 0;
/// The `mmap` offset, in pages, of the context's BlueFlame registers.
pub const BLUEFLAME_PAGE: u64 = 1;
/// The `mmap` offset, in pages, of the card's clock, which is read-only.
pub const CLOCK_PAGE: u64 = 3;

/// The private reply to `get_context`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct ContextReply {
    /// Under ABI version 3, these bytes start with an [`AllocContextReplyV3`] instead.
    pub linux: AllocContextReply,
    /// [`Features`].
    pub features: u32,
    /// Zero.
    pub reserved: u32,
}

bitflags::bitflags! {
    /// Where a backend does better than Linux's driver.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Features: u32 {
        /// `reg_mr` translates correctly for any iova.
        const ANY_IOVA = 1 << 0;
        /// A `rereg_mr` that fails with anything but `EIO` leaves the region as it was.
        const ATOMIC_REREG = 1 << 1;
    }
}

/// The private reply to `reg_mr` and `rereg_mr`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct RegionReply {
    /// log2 of the bytes that each MTT entry translates.
    pub page_shift: u32,
    /// The MTT entries that the region takes.
    pub mtt_entries: u32,
}

/// How the card translates a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Translation {
    /// The bytes that each entry covers.
    pub page_size: u64,
    /// The entries of the memory translation table that the region takes.
    pub mtt_entries: u32,
}

impl RegionReply {
    /// How the card translates the region. Unknown under Linux, which does not tell.
    pub fn translation(&self) -> Option<Translation> {
        let page_size = 1_u64.checked_shl(self.page_shift)?;
        (self.mtt_entries != 0).then_some(Translation { page_size, mtt_entries: self.mtt_entries })
    }
}
