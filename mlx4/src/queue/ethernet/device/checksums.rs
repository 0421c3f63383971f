//! Which checksums of a frame the card takes over from smoltcp.

use smoltcp::wire::{EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet};

use crate::queue::ethernet::{Offload, Received};

/// Where an IPv6 header and the options after it name what follows. smoltcp's own view of them
/// would force its IPv6 on every user.
const IPV6_NEXT_HEADER: usize = 6;
const HOP_BY_HOP_NEXT_HEADER: usize = 40;

/// The checksums of a frame that the stack leaves to the card.
#[derive(Default)]
struct Sums {
    ipv4: bool,
    transport: bool,
    is_fragment: bool,
}

impl Sums {
    fn of(frame: &[u8]) -> Option<Self> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        let is_summed = |protocol| matches!(protocol, IpProtocol::Tcp | IpProtocol::Udp);
        match frame.ethertype() {
            EthernetProtocol::Ipv4 => {
                let packet = Ipv4Packet::new_checked(frame.payload()).ok()?;
                let is_fragment = packet.more_frags() || packet.frag_offset() != 0;
                Some(Self { ipv4: true, transport: is_summed(packet.next_header()), is_fragment })
            }
            EthernetProtocol::Ipv6 => {
                let protocol_at =
                    |offset: usize| frame.payload().get(offset).map(|&byte| IpProtocol::from(byte));
                let protocol = match protocol_at(IPV6_NEXT_HEADER)? {
                    IpProtocol::HopByHop => protocol_at(HOP_BY_HOP_NEXT_HEADER)?,
                    protocol => protocol,
                };
                Some(Self { transport: is_summed(protocol), ..Self::default() })
            }
            _ => None,
        }
    }
}

pub(super) fn is_vouched_for(frame: &[u8], received: Received) -> bool {
    let Sums { ipv4, transport, .. } = Sums::of(frame).unwrap_or_default();
    (!ipv4 || received.is_ip_checksum_good())
        && (!transport || received.is_transport_checksum_good())
}

pub(super) fn offload_for(frame: &[u8]) -> Offload {
    match Sums::of(frame).unwrap_or_default() {
        Sums { transport: true, is_fragment: false, .. } => Offload::Checksums,
        Sums { ipv4: true, .. } => Offload::IpChecksum,
        Sums { .. } => Offload::None,
    }
}
