//! What `NETLINK_RDMA` tells about the kernel.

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
