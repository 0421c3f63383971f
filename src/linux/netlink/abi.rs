//! What `NETLINK_RDMA` tells about the kernel, and `NETLINK_ROUTE` about the way to a RoCE peer.

#![allow(unreachable_pub, reason = "`wire_structs` makes public structs")]

pub const NLM_F_REQUEST: u16 = 1;
pub const NLA_ALIGNTO: usize = 4;

/// A message's type is its client, shifted left by this much, and then its command.
pub const NL_CLIENT_SHIFT: u16 = 10;
pub const NL_NLDEV: u16 = 5;
pub const NLDEV_CMD_SYS_GET: u16 = 6;
pub const NLDEV_SYS_ATTR_COPY_ON_FORK: u16 = 93;

crate::wire_structs! {
    /// Leads every message; the attributes follow.
    struct NetlinkHeader("nlmsghdr", 16) {
        nlmsg_len: u32,
        nlmsg_type: u16,
        nlmsg_flags: u16,
        nlmsg_seq: u32,
        nlmsg_pid: u32,
    }

    /// Leads a value. The length counts this header, but not the padding after the value.
    struct NetlinkAttribute("nlattr", 4) {
        nla_len: u16,
        nla_type: u16,
    }
}

pub const NLMSG_ERROR: u16 = 2;
pub const NLA_F_NESTED: u16 = 1 << 15;

pub const RTM_GETLINK: u16 = 18;
pub const IFLA_ADDRESS: u16 = 1;
pub const IFLA_LINKINFO: u16 = 18;
pub const IFLA_INFO_KIND: u16 = 1;
pub const IFLA_INFO_DATA: u16 = 2;
pub const IFLA_VLAN_ID: u16 = 1;

pub const RTM_GETROUTE: u16 = 26;
pub const RTA_DST: u16 = 1;
pub const RTA_OIF: u16 = 4;
pub const RTA_GATEWAY: u16 = 5;
pub const RTN_LOCAL: u8 = 2;

pub const RTM_GETNEIGH: u16 = 30;
pub const NDA_DST: u16 = 1;
pub const NDA_LLADDR: u16 = 2;

crate::wire_structs! {
    /// Follows the header of a message about a network interface.
    struct LinkMessage("ifinfomsg", 16) {
        ifi_family: u8,
        __ifi_pad: u8,
        ifi_type: u16,
        ifi_index: u32,
        ifi_flags: u32,
        ifi_change: u32,
    }

    /// Follows the header of a message about a route.
    struct RouteMessage("rtmsg", 12) {
        rtm_family: u8,
        rtm_dst_len: u8,
        rtm_src_len: u8,
        rtm_tos: u8,
        rtm_table: u8,
        rtm_protocol: u8,
        rtm_scope: u8,
        rtm_type: u8,
        rtm_flags: u32,
    }

    /// Follows the header of a message about a neighbour.
    struct NeighbourMessage("ndmsg", 12) {
        ndm_family: u8,
        ndm_pad1: u8,
        ndm_pad2: u16,
        ndm_ifindex: u32,
        ndm_state: u16,
        ndm_flags: u8,
        ndm_type: u8,
    }
}
