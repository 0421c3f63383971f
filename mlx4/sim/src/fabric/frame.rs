//! What the card does to an Ethernet frame: parsing, checksums, segmentation and RSS.

use std::ops::Range;

use etherparse::{LaxPacketHeaders, LinkExtHeader, LinkHeader, NetHeaders, TransportHeader};
use mlx4::hw::cqe::PacketStatus;
use mlx4::hw::steering::{RssContext, RssFields, SpecId};

use crate::card::steering::FrameHeaders;

/// Where an 802.1Q tag goes: after the two addresses.
pub(super) const VLAN_TAG: Range<usize> = 12..16;
const ETHERNET_HEADER: usize = 14;

/// A frame's headers, and where they lie in it.
#[derive(Clone)]
pub(super) struct Frame {
    pub(super) headers: FrameHeaders,
    net: Option<NetHeaders>,
    net_offset: usize,
    /// TCP or UDP, unless the packet is a fragment.
    transport: Option<TransportHeader>,
    payload: Range<usize>,
}

impl Frame {
    pub(super) fn parse(bytes: &[u8]) -> Option<Self> {
        let packet = LaxPacketHeaders::from_ethernet(bytes).ok()?;
        let Some(LinkHeader::Ethernet2(link)) = &packet.link else { return None };
        let tag = match packet.link_exts.first() {
            Some(LinkExtHeader::Vlan(tag)) => Some(tag),
            _ => None,
        };
        let ports = match &packet.transport {
            Some(TransportHeader::Tcp(tcp)) => {
                Some((SpecId::Tcp, [tcp.source_port, tcp.destination_port]))
            }
            Some(TransportHeader::Udp(udp)) => {
                Some((SpecId::Udp, [udp.source_port, udp.destination_port]))
            }
            _ => None,
        };
        let payload = packet.payload.slice();
        let start = payload.as_ptr().addr().wrapping_sub(bytes.as_ptr().addr()).min(bytes.len());
        Some(Self {
            headers: FrameHeaders {
                destination: link.destination,
                source: link.source,
                vlan: tag.map(|tag| u16::from_be_bytes([tag.to_bytes()[0], tag.to_bytes()[1]])),
                ether_type: tag.map_or(link.ether_type, |tag| tag.ether_type).0,
                ipv4: match &packet.net {
                    Some(NetHeaders::Ipv4(ip, _)) => Some([ip.source, ip.destination]),
                    _ => None,
                },
                ports: ports.map(|(protocol, ports)| (protocol, ports.map(u16::to_be_bytes))),
            },
            net_offset: ETHERNET_HEADER
                + packet.link_exts.iter().map(LinkExtHeader::header_len).sum::<usize>(),
            payload: start..start + payload.len(),
            transport: packet.transport.filter(|_| ports.is_some()),
            net: packet.net,
        })
    }

    /// The transport header with the checksum that it should have.
    fn checksummed_transport(&self, bytes: &[u8]) -> Option<TransportHeader> {
        let (mut transport, payload) = (self.transport.clone()?, &bytes[self.payload.clone()]);
        match self.net.as_ref()? {
            NetHeaders::Ipv4(ip, _) => transport.update_checksum_ipv4(ip, payload).ok()?,
            NetHeaders::Ipv6(ip, _) => transport.update_checksum_ipv6(ip, payload).ok()?,
            NetHeaders::Arp(_) => return None,
        }
        Some(transport)
    }

    /// Writes the IP header into `bytes`, with its checksum.
    pub(super) fn store_ip_header(&self, bytes: &mut [u8]) -> Option<()> {
        let mut place = bytes.get_mut(self.net_offset..)?;
        match self.net.as_ref()? {
            NetHeaders::Ipv4(ip, _) => ip.write(&mut place).ok(),
            NetHeaders::Ipv6(ip, _) => ip.write(&mut place).ok(),
            NetHeaders::Arp(_) => None,
        }
    }

    /// Writes the TCP or UDP header into `bytes`, with its checksum.
    pub(super) fn store_transport_header(&self, bytes: &mut [u8]) -> Option<()> {
        let transport = self.checksummed_transport(bytes)?;
        let start = self.payload.start.checked_sub(transport.header_len())?;
        transport.write(&mut &mut bytes[start..]).ok()
    }

    /// Builds in `segment` the frame for `part` of the TCP payload in `bytes`, a frame whose
    /// headers are the template for all its segments. `number` counts them.
    pub(super) fn segment(
        &self,
        bytes: &[u8],
        number: usize,
        part: Range<usize>,
        segment: &mut Vec<u8>,
    ) -> Option<()> {
        let (template, payload) = bytes.split_at(self.payload.start);
        segment.clear();
        segment.extend_from_slice(template);
        segment.extend_from_slice(payload.get(part.clone())?);

        let mut frame = Self { payload: template.len()..segment.len(), ..self.clone() };
        let ip_length = segment.len() - self.net_offset;
        match frame.net.as_mut()? {
            NetHeaders::Ipv4(ip, _) => {
                ip.total_len = ip_length.try_into().ok()?;
                ip.identification = ip.identification.wrapping_add(number as u16);
            }
            NetHeaders::Ipv6(ip, _) => ip.set_payload_length(ip_length - ip.header_len()).ok()?,
            NetHeaders::Arp(_) => return None,
        }
        let tcp = frame.transport.as_mut()?.mut_tcp()?;
        let last = part.end == payload.len();
        tcp.sequence_number = tcp.sequence_number.wrapping_add(part.start as u32);
        (tcp.fin, tcp.psh, tcp.cwr) = (tcp.fin && last, tcp.psh && last, tcp.cwr && number == 0);
        frame.store_ip_header(segment)?;
        frame.store_transport_header(segment)
    }

    /// What a CQE says about the frame.
    pub(super) fn status(&self, bytes: &[u8]) -> PacketStatus {
        let mut status = PacketStatus::empty();
        match &self.net {
            Some(NetHeaders::Ipv4(ip, _)) => {
                status |= PacketStatus::IPV4;
                status.set(PacketStatus::IPV4_FRAGMENT, ip.is_fragmenting_payload());
                status.set(PacketStatus::IP_OK, ip.header_checksum == ip.calc_header_checksum());
            }
            Some(NetHeaders::Ipv6(..)) => status |= PacketStatus::IPV6 | PacketStatus::IP_OK,
            _ => {}
        }
        let has_no_checksum = match &self.transport {
            Some(TransportHeader::Udp(udp)) => {
                status |= PacketStatus::UDP;
                udp.checksum == 0 && status.contains(PacketStatus::IPV4)
            }
            Some(_) => {
                status |= PacketStatus::TCP;
                false
            }
            None => return status,
        };
        let sound = has_no_checksum || self.checksummed_transport(bytes) == self.transport;
        status.set(PacketStatus::L4_OK, sound);
        status
    }

    /// The QP that an RSS QP passes the frame to, and the frame's hash.
    pub(super) fn spread(&self, rss: &RssContext) -> (u32, u32) {
        let (addresses, [by_address, by_tcp, by_udp]): ([&[u8]; 2], _) = match &self.net {
            Some(NetHeaders::Ipv4(ip, _)) => (
                [&ip.source, &ip.destination],
                [RssFields::IPV4, RssFields::TCP_IPV4, RssFields::UDP_IPV4],
            ),
            Some(NetHeaders::Ipv6(ip, _)) => (
                [&ip.source, &ip.destination],
                [RssFields::IPV6, RssFields::TCP_IPV6, RssFields::UDP_IPV6],
            ),
            _ => return (rss.default_qpn.get(), 0),
        };
        let hashes = |fields| rss.fields().contains(fields);
        let (ports, base): (&[u8], _) = match &self.headers.ports {
            Some((SpecId::Tcp, ports)) if hashes(by_tcp) => (ports.as_flattened(), rss.base_qpn()),
            Some((SpecId::Udp, ports)) if hashes(by_udp) => {
                (ports.as_flattened(), rss.udp_base_qpn.get())
            }
            _ if hashes(by_address) => (&[], rss.base_qpn()),
            _ => return (rss.default_qpn.get(), 0),
        };
        let hash = toeplitz(&rss.key, addresses.into_iter().chain([ports]).flatten().copied());
        (base.wrapping_add(hash & ((1 << rss.log_size()) - 1)), hash)
    }
}

/// Each set bit of the input adds in the 32 bits of the key that start at its position.
fn toeplitz(key: &[u8], input: impl Iterator<Item = u8>) -> u32 {
    let mut hash = 0;
    for (byte, window) in input.zip(key.windows(5)) {
        let window = window.iter().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        for bit in (0..8).filter(|bit| byte & 0x80 >> bit != 0) {
            hash ^= (window >> (8 - bit)) as u32;
        }
    }
    hash
}
