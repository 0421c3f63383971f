//! What Soft-RoCE shares with user space, from `rdma/rdma_user_rxe.h`.

#![allow(unreachable_pub, reason = "`wire_structs!` is made for a library")]

pub const CMD_POST_SEND: u32 = 28;
pub const WR_RDMA_WRITE: u32 = 0;
pub const WR_RDMA_READ: u32 = 4;
pub const SEND_SIGNALED: u32 = 1 << 1;

pub const WC_SUCCESS: u32 = 0;
pub const WC_LOC_QP_OP_ERR: u32 = 2;
pub const WC_LOC_PROT_ERR: u32 = 4;
pub const WC_WR_FLUSH_ERR: u32 = 5;
pub const WC_REM_INV_REQ_ERR: u32 = 9;
pub const WC_REM_ACCESS_ERR: u32 = 10;

uverbs::wire_structs! {
    /// Where to map a ring.
    struct MapInfo("mminfo", 16) {
        offset: u64,
        size: u32,
        pad: u32,
    }

    struct CreateQpReply("rxe_create_qp_resp", 32) {
        rq_mi: MapInfo,
        sq_mi: MapInfo,
    }

    /// Leads a ring; the entries follow.
    struct RingHeader("rxe_queue_buf", 384) {
        log2_elem_size: u32,
        index_mask: u32,
        pad_1: [u32; 30],
        producer_index: u32,
        pad_2: [u32; 31],
        consumer_index: u32,
        pad_3: [u32; 31],
    }

    /// For RDMA, the union `wr` starts with the remote address and the key.
    struct SendRequest("rxe_send_wr", 144) {
        wr_id: u64,
        reserved: u32,
        opcode: u32,
        send_flags: u32,
        ex: u32,
        wr: [u64; 15],
    }

    struct Dma("rxe_dma_info", 24) {
        length: u32,
        resid: u32,
        cur_sge: u32,
        num_sge: u32,
        sge_offset: u32,
        reserved: u32,
    }

    /// Its [`Sge`]s follow.
    struct SendWqe("rxe_send_wqe", 208) {
        wr: SendRequest,
        status: u32,
        state: u32,
        iova: u64,
        mask: u32,
        first_psn: u32,
        last_psn: u32,
        ack_length: u32,
        ssn: u32,
        has_rd_atomic: u32,
        dma: Dma,
    }

    struct Sge("rxe_sge", 16) {
        addr: u64,
        length: u32,
        lkey: u32,
    }

    struct Completion("ib_uverbs_wc", 48) {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        ex: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
        port_num: u8,
        reserved: u8,
    }

    /// With no requests, it is the doorbell.
    struct PostSend("ib_uverbs_post_send", 24) {
        response: u64,
        qp_handle: u32,
        wr_count: u32,
        sge_count: u32,
        wqe_size: u32,
    }
}
