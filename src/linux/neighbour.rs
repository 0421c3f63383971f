//! Finds the MAC and the VLAN of a RoCE peer in the kernel's routing and neighbour tables.

use core::net::{IpAddr, Ipv6Addr, SocketAddr, SocketAddrV6};
use core::time::Duration;

use rustix::fd::OwnedFd;
use rustix::io;
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, netdevice};
use rustix::thread::{self, Timespec};
use zerocopy::{FromBytes, IntoBytes};

use super::fault;
use super::netlink::abi::{self, LinkMessage, NeighbourMessage, RouteMessage};
use super::netlink::{ask, attribute};
use crate::command::Plain;
use crate::{Errno, Fault, Gid, Mac, NextHop};

/// The kernel sends three requests, a second apart, before it gives a neighbour up.
const PATIENCE: Duration = Duration::from_secs(3);
const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
/// The port of the service that ignores what it is sent.
const DISCARD: u16 = 9;

/// Room for the description of an interface, which has its statistics too.
type Reply = [u8; 4096];

pub(super) fn next_hop(interface: &str, peer: &Gid) -> Result<NextHop, Fault> {
    let address = Ipv6Addr::from(peer.0).to_canonical();
    // A link-local peer needs no IPv6 stack.
    let needs_ipv6 = address.is_ipv6() && peer.mac().is_none();
    let family = if needs_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    let socket =
        net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).map_err(fault)?;
    let index = netdevice::name_to_index(&socket, interface).map_err(fault)?;
    let reply = &mut [0; _];
    let own = describe(index, reply).map_err(fault)?;
    if let Some(mac) = peer.mac() {
        return Ok(NextHop { mac, ..own });
    }
    let Some(hop) = route(index, address, reply).map_err(fault)? else { return Ok(own) };
    let mac = resolve(&socket, index, hop, reply).map_err(fault)?.ok_or(Fault::advising(
        Errno::EHOSTUNREACH,
        "it did not answer on the network of this GID index; check with `ping` and `ip neigh`",
    ))?;
    Ok(NextHop { mac, ..own })
}

/// Returns the fixed part of the answer, and its attributes.
fn ask_routing<'r, T: Plain>(
    kind: u16,
    fixed: T,
    attributes: &[(u16, &[u8])],
    reply: &'r mut Reply,
) -> io::Result<(T, &'r [u8])> {
    T::read_from_prefix(ask(None, kind, fixed.as_bytes(), attributes, reply)?)
        .map_err(|_| io::Errno::PROTO)
}

fn value<T: FromBytes>(attributes: &[u8], wanted: u16) -> Option<T> {
    T::read_from_bytes(attribute(attributes, wanted)?).ok()
}

/// An interface's own MAC and VLAN.
fn describe(ifi_index: u32, reply: &mut Reply) -> io::Result<NextHop> {
    let request = LinkMessage { ifi_index, ..LinkMessage::default() };
    let (_, attributes) = ask_routing(abi::RTM_GETLINK, request, &[], reply)?;
    let vlan = attribute(attributes, abi::IFLA_LINKINFO)
        .filter(|info| attribute(info, abi::IFLA_INFO_KIND) == Some(b"vlan\0"))
        .and_then(|info| value(attribute(info, abi::IFLA_INFO_DATA)?, abi::IFLA_VLAN_ID));
    Ok(NextHop { mac: value(attributes, abi::IFLA_ADDRESS).ok_or(io::Errno::PROTO)?, vlan })
}

/// The neighbour that packets for `peer` go to, or `None` if the peer is this host.
fn route(interface: u32, peer: IpAddr, reply: &mut Reply) -> io::Result<Option<IpAddr>> {
    let (rtm_family, bytes) = on_the_wire(peer);
    let rtm_dst_len = bytes.len() as u8 * 8;
    let request = RouteMessage { rtm_family, rtm_dst_len, ..RouteMessage::default() };
    let selectors = [(abi::RTA_DST, bytes.as_slice()), (abi::RTA_OIF, interface.as_bytes())];
    let (route, attributes) = ask_routing(abi::RTM_GETROUTE, request, &selectors, reply)?;
    let gateway = (value::<[u8; 4]>(attributes, abi::RTA_GATEWAY).map(IpAddr::from))
        .or_else(|| value::<[u8; 16]>(attributes, abi::RTA_GATEWAY).map(IpAddr::from));
    Ok((route.rtm_type != abi::RTN_LOCAL).then_some(gateway.unwrap_or(peer)))
}

fn resolve(
    socket: &OwnedFd,
    interface: u32,
    hop: IpAddr,
    reply: &mut Reply,
) -> io::Result<Option<Mac>> {
    let (ndm_family, bytes) = on_the_wire(hop);
    let request = NeighbourMessage { ndm_family, ndm_ifindex: interface, ..Default::default() };
    let mut deadline = None;
    loop {
        let known = match ask_routing(abi::RTM_GETNEIGH, request, &[(abi::NDA_DST, &bytes)], reply)
        {
            Err(io::Errno::NOENT) => None,
            entry => value(entry?.1, abi::NDA_LLADDR),
        };
        if known.is_some() || deadline.is_some_and(|deadline| super::now() >= deadline) {
            return Ok(known);
        }
        if deadline.is_none() {
            // Without privileges, only a packet makes the kernel look for a neighbour.
            let to = match hop {
                IpAddr::V4(hop) => SocketAddr::from((hop, DISCARD)),
                IpAddr::V6(hop) => SocketAddrV6::new(hop, DISCARD, 0, interface).into(),
            };
            net::sendto(socket, &[], SendFlags::DONTWAIT, &to)?;
            deadline = Some(super::now() + PATIENCE);
        }
        let _cut_short_or_not = thread::nanosleep(&PAUSE);
    }
}

/// An address's family and bytes.
fn on_the_wire(address: IpAddr) -> (u8, heapless::Vec<u8, 16>) {
    match address {
        IpAddr::V4(address) => (AddressFamily::INET.as_raw() as u8, address.octets().into()),
        IpAddr::V6(address) => (AddressFamily::INET6.as_raw() as u8, address.octets().into()),
    }
}
