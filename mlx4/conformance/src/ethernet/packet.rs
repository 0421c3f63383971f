//! Frames to send, built by smoltcp and so independent of both the driver and the card.

use core::net::{Ipv4Addr, SocketAddrV4};

use mlx4::ethernet::Transport;
use mlx4::heapless::Vec;
use smoltcp::wire::{
    EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, TcpSeqNumber, UdpPacket,
};
use uverbs::Mac;

/// Locally administered, so that no real port has them.
pub(super) const FROM: Mac = [2, 0, 0, 0, 0, 1];
pub(super) const TO: Mac = [2, 0, 0, 0, 0, 2];

pub(super) const ETHERNET: usize = 14;
pub(super) const IPV4: usize = 20;
pub(super) const TCP: usize = 20;
const UDP: usize = 8;
const VLAN_TAG: u16 = 0x8100;

pub(super) type Bytes = Vec<u8, 9100>;

#[derive(Clone, Copy)]
pub(super) struct Packet {
    pub(super) mac: Mac,
    pub(super) vlan: Option<u16>,
    pub(super) source: SocketAddrV4,
    pub(super) destination: SocketAddrV4,
    pub(super) transport: Transport,
    /// Without a VLAN tag.
    pub(super) len: usize,
    /// The position of the payload in a pattern, and the TCP sequence number.
    pub(super) position: usize,
    pub(super) has_checksums: bool,
}

impl Packet {
    pub(super) const SMALL: Self = Self {
        mac: TO,
        vlan: None,
        source: SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 1), 1000),
        destination: SocketAddrV4::new(Ipv4Addr::new(192, 0, 2, 2), 2000),
        transport: Transport::Udp,
        len: 64,
        position: 0,
        has_checksums: true,
    };

    pub(super) fn bytes(&self) -> Bytes {
        let mut bytes = Bytes::from_iter(core::iter::repeat_n(0, self.len));
        let mut frame = EthernetFrame::new_unchecked(&mut bytes[..]);
        frame.set_dst_addr(smoltcp::wire::EthernetAddress(self.mac));
        frame.set_src_addr(smoltcp::wire::EthernetAddress(FROM));
        frame.set_ethertype(EthernetProtocol::Ipv4);
        let mut ip = Ipv4Packet::new_unchecked(frame.payload_mut());
        ip.set_version(4);
        ip.set_header_len(IPV4 as u8);
        ip.set_total_len((self.len - ETHERNET) as u16);
        ip.set_hop_limit(64);
        ip.set_src_addr(*self.source.ip());
        ip.set_dst_addr(*self.destination.ip());
        let protocol = self.write_transport(ip.payload_mut());
        ip.set_next_header(protocol);
        if self.has_checksums {
            ip.fill_checksum();
        }
        let (addresses, rest) = bytes.split_at(2 * size_of::<Mac>());
        let tag = self.vlan.into_iter().flat_map(|id| [VLAN_TAG, id]).flat_map(u16::to_be_bytes);
        addresses.iter().copied().chain(tag).chain(rest.iter().copied()).collect()
    }

    fn write_transport(&self, bytes: &mut [u8]) -> IpProtocol {
        let (from, to, len) =
            (&(*self.source.ip()).into(), &(*self.destination.ip()).into(), bytes.len());
        let header = if self.transport == Transport::Tcp { TCP } else { UDP };
        bytes[header..]
            .iter_mut()
            .zip(self.position..)
            .for_each(|(byte, at)| *byte = (at % 251) as u8);
        if self.transport == Transport::Tcp {
            let mut tcp = TcpPacket::new_unchecked(bytes);
            tcp.set_src_port(self.source.port());
            tcp.set_dst_port(self.destination.port());
            tcp.set_seq_number(TcpSeqNumber(self.position as i32));
            tcp.set_header_len(TCP as u8);
            self.has_checksums.then(|| tcp.fill_checksum(from, to));
            IpProtocol::Tcp
        } else {
            let mut udp = UdpPacket::new_unchecked(bytes);
            udp.set_src_port(self.source.port());
            udp.set_dst_port(self.destination.port());
            udp.set_len(len as u16);
            self.has_checksums.then(|| udp.fill_checksum(from, to));
            IpProtocol::Udp
        }
    }
}
