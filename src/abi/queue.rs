//! Completion queues and queue pairs.

crate::wire_structs! {
    /// Creates a completion queue. `comp_channel` is -1 for none.
    struct CreateCq("ib_uverbs_create_cq", 24) {
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        reserved: u32,
    }

    struct CreateCqReply("ib_uverbs_create_cq_resp", 8) {
        cq_handle: u32,
        cqe: u32,
    }

    /// As [`CreateCq`], with flags such as [`CQ_FLAGS_TIMESTAMP_COMPLETION`].
    struct CreateCqEx("ib_uverbs_ex_create_cq", 32) {
        user_handle: u64,
        cqe: u32,
        comp_vector: u32,
        comp_channel: i32,
        comp_mask: u32,
        flags: u32,
        reserved: u32,
    }

    struct CreateCqExReply("ib_uverbs_ex_create_cq_resp", 16) {
        base: CreateCqReply,
        comp_mask: u32,
        response_length: u32,
    }

    /// Moves a completion queue to a ring of another size.
    struct ResizeCq("ib_uverbs_resize_cq", 8) {
        cq_handle: u32,
        cqe: u32,
    }

    struct ResizeCqReply("ib_uverbs_resize_cq_resp", 8) {
        cqe: u32,
        reserved: u32,
    }

    /// The period is in microseconds.
    struct CqModeration("ib_uverbs_cq_moderation", 4) {
        cq_count: u16,
        cq_period: u16,
    }

    /// Sets how long a completion event may be held back. The mask is [`CQ_ATTR_MODERATE`].
    struct ModifyCq("ib_uverbs_ex_modify_cq", 16) {
        cq_handle: u32,
        attr_mask: u32,
        attr: CqModeration,
        reserved: u32,
    }

    /// Destroys a completion queue.
    struct DestroyCq("ib_uverbs_destroy_cq", 8) {
        cq_handle: u32,
        reserved: u32,
    }

    struct DestroyCqReply("ib_uverbs_destroy_cq_resp", 8) {
        comp_events_reported: u32,
        async_events_reported: u32,
    }

    /// Creates a queue pair.
    struct CreateQp("ib_uverbs_create_qp", 48) {
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
    }

    struct CreateQpReply("ib_uverbs_create_qp_resp", 32) {
        qp_handle: u32,
        qpn: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        reserved: u32,
    }

    /// Creates a queue pair that, with [`CREATE_QP_MASK_IND_TABLE`], only spreads frames over a table.
    struct CreateQpEx("ib_uverbs_ex_create_qp", 64) {
        user_handle: u64,
        pd_handle: u32,
        send_cq_handle: u32,
        recv_cq_handle: u32,
        srq_handle: u32,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        sq_sig_all: u8,
        qp_type: u8,
        is_srq: u8,
        reserved: u8,
        comp_mask: u32,
        create_flags: u32,
        rwq_ind_tbl_handle: u32,
        source_qpn: u32,
    }

    struct CreateQpExReply("ib_uverbs_ex_create_qp_resp", 40) {
        base: CreateQpReply,
        comp_mask: u32,
        response_length: u32,
    }

    /// The path to a peer.
    struct QpDest("ib_uverbs_qp_dest", 32) {
        dgid: [u8; 16],
        flow_label: u32,
        dlid: u16,
        reserved: u16,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }

    /// Changes the attributes of a queue pair that its [`QpAttrMask`] names.
    struct ModifyQp("ib_uverbs_modify_qp", 112) {
        dest: QpDest,
        alt_dest: QpDest,
        qp_handle: u32,
        attr_mask: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        en_sqd_async_notify: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        reserved: [u8; 2],
    }

    /// Reads the attributes of a queue pair.
    struct QueryQp("ib_uverbs_query_qp", 8) {
        qp_handle: u32,
        attr_mask: u32,
    }

    struct QueryQpReply("ib_uverbs_query_qp_resp", 128) {
        dest: QpDest,
        alt_dest: QpDest,
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        pkey_index: u16,
        alt_pkey_index: u16,
        qp_state: u8,
        cur_qp_state: u8,
        path_mtu: u8,
        path_mig_state: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        sq_sig_all: u8,
        reserved: [u8; 5],
    }

    /// Destroys a queue pair.
    struct DestroyQp("ib_uverbs_destroy_qp", 8) {
        qp_handle: u32,
        reserved: u32,
    }

    struct DestroyQpReply("ib_uverbs_destroy_qp_resp", 4) {
        events_reported: u32,
    }
}

pub const CQ_FLAGS_TIMESTAMP_COMPLETION: u32 = 1 << 0;
pub const CREATE_QP_MASK_IND_TABLE: u32 = 1 << 0;
pub const CQ_ATTR_MODERATE: u32 = 1 << 0;

/// In [`CreateQp::qp_type`], like those that follow. See [`QpType`](crate::QpType).
pub const QPT_RC: u8 = 2;
pub const QPT_UC: u8 = 3;
pub const QPT_UD: u8 = 4;
pub const QPT_RAW_PACKET: u8 = 8;
pub const QPT_XRC_INI: u8 = 9;
pub const QPT_XRC_TGT: u8 = 10;

bitflags::bitflags! {
    /// What a [`ModifyQp`] changes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct QpAttrMask: u32 {
        const STATE = 1 << 0;
        const CUR_STATE = 1 << 1;
        const EN_SQD_ASYNC_NOTIFY = 1 << 2;
        const ACCESS_FLAGS = 1 << 3;
        const PKEY_INDEX = 1 << 4;
        const PORT = 1 << 5;
        const QKEY = 1 << 6;
        const AV = 1 << 7;
        const PATH_MTU = 1 << 8;
        const TIMEOUT = 1 << 9;
        const RETRY_CNT = 1 << 10;
        const RNR_RETRY = 1 << 11;
        const RQ_PSN = 1 << 12;
        const MAX_QP_RD_ATOMIC = 1 << 13;
        const ALT_PATH = 1 << 14;
        const MIN_RNR_TIMER = 1 << 15;
        const SQ_PSN = 1 << 16;
        const MAX_DEST_RD_ATOMIC = 1 << 17;
        const PATH_MIG_STATE = 1 << 18;
        const CAP = 1 << 19;
        const DEST_QPN = 1 << 20;
    }
}

/// The state of a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, zerocopy::TryFromBytes)]
#[repr(u8)]
pub enum QpState {
    /// The device does not know it.
    Reset = 0,
    /// It takes receives, and ignores packets.
    Init = 1,
    /// It answers its peer (RTR).
    ReadyToReceive = 2,
    /// It takes every request (RTS).
    ReadyToSend = 3,
    /// It is paused, and begins no request (SQD).
    SendQueueDrained = 4,
    /// A send failed on an unreliable transport. It still receives (SQE).
    SendQueueError = 5,
    /// Every request completes as flushed.
    Error = 6,
}
