//! Contexts, and queries of the device and its ports.

crate::wire_structs! {
    /// Gives the open file its context.
    struct GetContext("ib_uverbs_get_context", 0) {}

    struct GetContextReply("ib_uverbs_get_context_resp", 8) {
        async_fd: u32,
        num_comp_vectors: u32,
    }

    /// Reads the device's identity and limits.
    struct QueryDevice("ib_uverbs_query_device", 0) {}

    /// The GUIDs are big-endian.
    struct QueryDeviceReply("ib_uverbs_query_device_resp", 176) {
        fw_ver: u64,
        node_guid: [u8; 8],
        sys_image_guid: [u8; 8],
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        max_ee: u32,
        max_rdd: u32,
        max_mw: u32,
        max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fmr: u32,
        max_map_per_fmr: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
        reserved: [u8; 4],
    }

    /// As [`QueryDevice`], with the limits that were added later.
    struct QueryDeviceEx("ib_uverbs_ex_query_device", 8) {
        comp_mask: u32,
        reserved: u32,
    }

    struct OdpCaps("ib_uverbs_odp_caps", 24) {
        general_caps: u64,
        per_transport_caps: [u32; 3],
        reserved: u32,
    }

    struct RssCaps("ib_uverbs_rss_caps", 16) {
        supported_qpts: u32,
        max_rwq_indirection_tables: u32,
        max_rwq_indirection_table_size: u32,
        reserved: u32,
    }

    struct CqModerationCaps("ib_uverbs_cq_moderation_caps", 8) {
        max_cq_moderation_count: u16,
        max_cq_moderation_period: u16,
        reserved: u32,
    }

    /// `hca_core_clock` is in kHz.
    struct QueryDeviceExReply("ib_uverbs_ex_query_device_resp", 304) {
        base: QueryDeviceReply,
        comp_mask: u32,
        response_length: u32,
        odp_caps: OdpCaps,
        timestamp_mask: u64,
        hca_core_clock: u64,
        device_cap_flags_ex: u64,
        rss_caps: RssCaps,
        max_wq_type_rq: u32,
        raw_packet_caps: u32,
        tm_caps: [u32; 6],
        cq_moderation_caps: CqModerationCaps,
        max_dm_size: u64,
        xrc_odp_caps: u32,
        reserved: u32,
    }

    /// Reads a port's state.
    struct QueryPort("ib_uverbs_query_port", 8) {
        port_num: u8,
        reserved: [u8; 7],
    }

    struct QueryPortReply("ib_uverbs_query_port_resp", 40) {
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        gid_tbl_len: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        state: u8,
        max_mtu: u8,
        active_mtu: u8,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
        reserved: u8,
    }
}

/// In [`QueryDeviceReply::device_cap_flags`]: the device takes steering rules.
pub const DEVICE_MANAGED_FLOW_STEERING: u32 = 1 << 29;

/// In [`QueryPortReply::flags`]: every packet needs a global route header.
pub const QPF_GRH_REQUIRED: u8 = 1 << 0;
