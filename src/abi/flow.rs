//! Steering rules, and the receive work queues that RSS spreads frames over.

crate::wire_structs! {
    /// `size` and `num_of_specs` describe the specs that follow.
    struct FlowAttr("ib_uverbs_flow_attr", 16) {
        r#type: u32,
        size: u16,
        priority: u16,
        num_of_specs: u8,
        reserved: [u8; 2],
        port: u8,
        flags: u32,
    }

    /// Steers frames to a queue pair. Its tail holds the specs, outermost first.
    struct CreateFlow("ib_uverbs_create_flow", 24) {
        comp_mask: u32,
        qp_handle: u32,
        flow_attr: FlowAttr,
    }

    struct CreateFlowReply("ib_uverbs_create_flow_resp", 8) {
        comp_mask: u32,
        flow_handle: u32,
    }

    /// Removes a steering rule.
    struct DestroyFlow("ib_uverbs_destroy_flow", 8) {
        comp_mask: u32,
        flow_handle: u32,
    }

    /// `size` counts the whole spec.
    struct FlowSpecHeader("ib_uverbs_flow_spec_hdr", 8) {
        r#type: u32,
        size: u16,
        reserved: u16,
    }

    /// In network byte order, like the filters that follow.
    struct EthernetFilter("ib_uverbs_flow_eth_filter", 16) {
        dst_mac: [u8; 6],
        src_mac: [u8; 6],
        ether_type: [u8; 2],
        vlan_tag: [u8; 2],
    }

    struct Ipv4Filter("ib_uverbs_flow_ipv4_filter", 12) {
        src_ip: [u8; 4],
        dst_ip: [u8; 4],
        proto: u8,
        tos: u8,
        ttl: u8,
        flags: u8,
    }

    struct PortFilter("ib_uverbs_flow_tcp_udp_filter", 4) {
        dst_port: [u8; 2],
        src_port: [u8; 2],
    }

    /// Creates a receive work queue.
    struct CreateWq("ib_uverbs_ex_create_wq", 40) {
        comp_mask: u32,
        wq_type: u32,
        user_handle: u64,
        pd_handle: u32,
        cq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        create_flags: u32,
        reserved: u32,
    }

    struct CreateWqReply("ib_uverbs_ex_create_wq_resp", 24) {
        comp_mask: u32,
        response_length: u32,
        wq_handle: u32,
        max_wr: u32,
        max_sge: u32,
        wqn: u32,
    }

    /// Changes the state of a work queue, if the mask has [`WQ_ATTR_STATE`].
    struct ModifyWq("ib_uverbs_ex_modify_wq", 24) {
        attr_mask: u32,
        wq_handle: u32,
        wq_state: u32,
        curr_wq_state: u32,
        flags: u32,
        flags_mask: u32,
    }

    /// Destroys a work queue.
    struct DestroyWq("ib_uverbs_ex_destroy_wq", 8) {
        comp_mask: u32,
        wq_handle: u32,
    }

    struct DestroyWqReply("ib_uverbs_ex_destroy_wq_resp", 16) {
        comp_mask: u32,
        response_length: u32,
        events_reported: u32,
        reserved: u32,
    }

    /// Creates an indirection table. Its tail holds the handle of each entry's work queue.
    struct CreateTable("ib_uverbs_ex_create_rwq_ind_table", 8) {
        comp_mask: u32,
        log_ind_tbl_size: u32,
    }

    struct CreateTableReply("ib_uverbs_ex_create_rwq_ind_table_resp", 16) {
        comp_mask: u32,
        response_length: u32,
        ind_tbl_handle: u32,
        ind_tbl_num: u32,
    }

    /// Destroys an indirection table.
    struct DestroyTable("ib_uverbs_ex_destroy_rwq_ind_table", 8) {
        comp_mask: u32,
        ind_tbl_handle: u32,
    }
}

/// The type of a [`FlowAttr`]: the frames that match its specs.
pub const FLOW_ATTR_NORMAL: u32 = 0;
/// The frames that match no such rule.
pub const FLOW_ATTR_ALL_DEFAULT: u32 = 1;
/// The multicast ones among those.
pub const FLOW_ATTR_MC_DEFAULT: u32 = 2;

/// The type of a spec: a [`FlowSpecHeader`], a filter with the values, and one with their masks.
pub const FLOW_SPEC_ETH: u32 = 0x20;
pub const FLOW_SPEC_IPV4: u32 = 0x30;
pub const FLOW_SPEC_TCP: u32 = 0x40;
pub const FLOW_SPEC_UDP: u32 = 0x41;

pub const WQT_RQ: u32 = 0;
pub const WQ_ATTR_STATE: u32 = 1 << 0;
pub const WQS_RESET: u32 = 0;
pub const WQS_RDY: u32 = 1;
