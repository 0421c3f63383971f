//! Asks the kernel questions over netlink.

pub(super) mod abi;

use rustix::io::{self, Errno};
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, IntoBytes};

use self::abi::{NetlinkAttribute, NetlinkHeader};

/// Sends a request, and returns what follows the header of the answer. Each attribute's value is a
/// whole number of words.
pub(super) fn ask<'r>(
    protocol: Option<Protocol>,
    nlmsg_type: u16,
    fixed: &[u8],
    attributes: &[(u16, &[u8])],
    reply: &'r mut [u8],
) -> io::Result<&'r [u8]> {
    let mut body = heapless::Vec::<u8, 64>::from_slice(fixed).map_err(|_| Errno::TOOBIG)?;
    for &(nla_type, value) in attributes {
        let nla_len = (size_of::<NetlinkAttribute>() + value.len()) as u16;
        for part in [NetlinkAttribute { nla_len, nla_type }.as_bytes(), value] {
            body.extend_from_slice(part).map_err(|_| Errno::TOOBIG)?;
        }
    }
    let header = NetlinkHeader {
        nlmsg_len: (size_of::<NetlinkHeader>() + body.len()) as u32,
        nlmsg_type,
        nlmsg_flags: abi::NLM_F_REQUEST,
        ..NetlinkHeader::default()
    };
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?;
    let parts = [header.as_bytes(), &body].map(io::IoSlice::new);
    net::sendmsg(&socket, &parts, &mut Default::default(), SendFlags::empty())?;
    // The kernel has queued its answer by the time that `sendmsg` returns.
    let (len, _) = net::recv(&socket, &mut *reply, RecvFlags::DONTWAIT)?;
    payload(reply.get(..len).unwrap_or_default())
}

fn payload(reply: &[u8]) -> io::Result<&[u8]> {
    let (header, rest) = NetlinkHeader::read_from_prefix(reply).map_err(|_| Errno::PROTO)?;
    if header.nlmsg_type != abi::NLMSG_ERROR {
        return Ok(rest);
    }
    match i32::read_from_prefix(rest) {
        Ok((negated @ -4095..0, _)) => Err(Errno::from_raw_os_error(-negated)),
        _ => Err(Errno::PROTO),
    }
}

/// The value of one attribute in a run of them.
pub(super) fn attribute(mut rest: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let (attribute, after) = NetlinkAttribute::read_from_prefix(rest).ok()?;
        let len = usize::from(attribute.nla_len).checked_sub(size_of_val(&attribute))?;
        if attribute.nla_type & !abi::NLA_F_NESTED == wanted {
            return after.get(..len);
        }
        rest = after.get(len.next_multiple_of(abi::NLA_ALIGNTO)..)?;
    }
}

#[cfg(all(test, target_endian = "little"))]
mod tests {
    use super::*;

    fn flag(reply: &[u8], wanted: u16) -> Option<bool> {
        Some(attribute(payload(reply).ok()?, wanted)? != [0])
    }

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
