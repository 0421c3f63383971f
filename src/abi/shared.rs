//! What queue pairs share: receive queues, XRC domains and multicast groups.

crate::wire_structs! {
    /// Creates a shared receive queue of type [`SRQT_BASIC`].
    struct CreateSrq("ib_uverbs_create_srq", 24) {
        user_handle: u64,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
    }

    /// Creates a shared receive queue of any type.
    struct CreateXsrq("ib_uverbs_create_xsrq", 40) {
        user_handle: u64,
        srq_type: u32,
        pd_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        max_num_tags: u32,
        xrcd_handle: u32,
        cq_handle: u32,
    }

    struct CreateSrqReply("ib_uverbs_create_srq_resp", 16) {
        srq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        srqn: u32,
    }

    /// Sets a shared receive queue's limit, if the mask has [`SRQ_LIMIT`].
    struct ModifySrq("ib_uverbs_modify_srq", 16) {
        srq_handle: u32,
        attr_mask: u32,
        max_wr: u32,
        srq_limit: u32,
    }

    /// Reads a shared receive queue's size and limit.
    struct QuerySrq("ib_uverbs_query_srq", 8) {
        srq_handle: u32,
        reserved: u32,
    }

    struct QuerySrqReply("ib_uverbs_query_srq_resp", 16) {
        max_wr: u32,
        max_sge: u32,
        srq_limit: u32,
        reserved: u32,
    }

    /// Destroys a shared receive queue.
    struct DestroySrq("ib_uverbs_destroy_srq", 8) {
        srq_handle: u32,
        reserved: u32,
    }

    struct DestroySrqReply("ib_uverbs_destroy_srq_resp", 4) {
        events_reported: u32,
    }

    /// Opens the XRC domain of a file's inode, or a private one if `fd` is all ones.
    struct OpenXrcd("ib_uverbs_open_xrcd", 8) {
        fd: u32,
        oflags: u32,
    }

    struct OpenXrcdReply("ib_uverbs_open_xrcd_resp", 4) {
        xrcd_handle: u32,
    }

    /// Gives up a handle on an XRC domain.
    struct CloseXrcd("ib_uverbs_close_xrcd", 4) {
        xrcd_handle: u32,
    }

    /// Gets another handle on a receiving XRC queue pair. `pd_handle` is that of its domain.
    struct OpenQp("ib_uverbs_open_qp", 24) {
        user_handle: u64,
        pd_handle: u32,
        qpn: u32,
        qp_type: u8,
        reserved: [u8; 7],
    }

    /// Adds a datagram queue pair to a multicast group.
    struct AttachMcast("ib_uverbs_attach_mcast", 24) {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }

    /// Undoes [`AttachMcast`].
    struct DetachMcast("ib_uverbs_detach_mcast", 24) {
        gid: [u8; 16],
        qp_handle: u32,
        mlid: u16,
        reserved: u16,
    }
}

pub const SRQT_BASIC: u32 = 0;
pub const SRQT_XRC: u32 = 1;

/// In [`ModifySrq::attr_mask`].
pub const SRQ_MAX_WR: u32 = 1 << 0;
pub const SRQ_LIMIT: u32 = 1 << 1;

/// In [`OpenXrcd::oflags`].
pub const O_CREAT: u32 = 0o100;
pub const O_EXCL: u32 = 0o200;
