//! Asks the kernel, over `NETLINK_RDMA`, what a fork does to pinned pages.

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{self, NetlinkAttribute, NetlinkHeader};

const SYS_GET: u16 = abi::NL_NLDEV << abi::NL_CLIENT_SHIFT | abi::NLDEV_CMD_SYS_GET;

/// Whether a fork copies pinned pages for the child at once. `None` if the kernel does not say.
pub(super) fn copies_on_fork() -> Option<bool> {
    let protocol = Some(net::netlink::RDMA);
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)
            .ok()?;
    let request = NetlinkHeader {
        nlmsg_len: size_of::<NetlinkHeader>() as u32,
        nlmsg_type: SYS_GET,
        nlmsg_flags: abi::NLM_F_REQUEST,
        ..NetlinkHeader::default()
    };
    net::send(&socket, request.as_bytes(), SendFlags::empty()).ok()?;
    // The kernel has queued its answer by the time that `send` returns.
    let mut reply = [0; 512];
    let (len, _) = net::recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    flag(reply.get(..len)?, abi::NLDEV_SYS_ATTR_COPY_ON_FORK)
}

/// The one-byte attribute `wanted` of a reply to [`SYS_GET`].
fn flag(reply: &[u8], wanted: u16) -> Option<bool> {
    let (header, mut rest) = NetlinkHeader::read_from_prefix(reply).ok()?;
    if header.nlmsg_type != SYS_GET {
        return None;
    }
    loop {
        let (attribute, after) = NetlinkAttribute::read_from_prefix(rest).ok()?;
        let len = usize::from(attribute.nla_len).checked_sub(size_of_val(&attribute))?;
        if attribute.nla_type == wanted {
            return after.get(..len)?.first().map(|&value| value != 0);
        }
        rest = after.get(len.next_multiple_of(abi::NLA_ALIGNTO)..)?;
    }
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    #[test]
    fn finds_a_flag_behind_others_and_survives_a_cut_reply() {
        #[rustfmt::skip]
        let mut reply = [
            32, 0, 0, 0,  6, 0x14, 0, 0,  0, 0, 0, 0,  0, 0, 0, 0,
            5, 0, 66, 0,  0, 0, 0, 0,
            5, 0, 93, 0,  1, 0, 0, 0,
        ];
        assert_eq!([66, 93, 94].map(|id| flag(&reply, id)), [Some(false), Some(true), None]);
        assert!((0..29).all(|len| flag(&reply[..len], 93).is_none()));
        reply[4..6].copy_from_slice(&[2, 0]); // NLMSG_ERROR
        assert_eq!(flag(&reply, 93), None);
    }
}
