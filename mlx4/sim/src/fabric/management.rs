//! Datagrams from QP0 and QP1, whose headers the driver builds itself.

use etherparse::EtherType;
use mlx4::LinkLayer;
use mlx4::hw::cqe::Syndrome;
use mlx4::hw::wqe::SendOpcode;
use mlx4::hw::{MASK_24, U16, U32};
use zerocopy::FromBytes;

use super::Outgoing;
use super::datagram::{Datagram, Grh};
use super::transfer::Scratch;
use super::wire::Wire;
use crate::Host;
use crate::card::port::{Mac, Port, Sender};

const MAX_PACKET: u64 = 4096;
const ICRC_SIZE: usize = 4;
const NEXT_IS_GRH: u8 = 3;
const SEND_WITH_IMMEDIATE: u8 = 0x65;
const SOLICITED: u8 = 0x80;

#[derive(FromBytes)]
#[repr(C)]
struct LocalRouteHeader {
    _lane_version: u8,
    level_next: u8,
    dlid: U16,
    _length_slid: [u8; 4],
}

#[derive(FromBytes)]
#[repr(C)]
struct EthernetHeader {
    destination: Mac,
    source: Mac,
    ether_type: U16,
}

/// The base transport header and the datagram's extension of it.
#[derive(FromBytes)]
#[repr(C)]
struct TransportHeaders {
    opcode: u8,
    flags: u8,
    _pkey: U16,
    qpn: U32,
    _psn: U32,
    qkey: U32,
    source_qpn: U32,
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let (header, rest) = T::read_from_prefix(bytes).ok()?;
    *bytes = rest;
    Some(header)
}

/// Takes the headers off the front of `packet`.
fn parse(packet: &mut &[u8], port: &Port) -> Option<Datagram> {
    let (dlid, dmac, sender, has_grh) = if port.link == LinkLayer::InfiniBand {
        let header: LocalRouteHeader = take(packet)?;
        let sender = Sender::InfiniBand { lid: port.lid, service_level: header.level_next >> 4 };
        (header.dlid.get(), Mac::default(), sender, header.level_next & 3 == NEXT_IS_GRH)
    } else {
        let header: EthernetHeader = take(packet)?;
        let tagged = header.ether_type == EtherType::VLAN_TAGGED_FRAME.0;
        let vlan = if tagged { Some(take::<[U16; 2]>(packet)?[0].get()) } else { None };
        (0, header.destination, Sender::Ethernet { mac: header.source, vlan }, true)
    };
    let grh = if has_grh { Some(take::<Grh>(packet)?) } else { None };
    let transport: TransportHeaders = take(packet)?;
    let immediate =
        if transport.opcode == SEND_WITH_IMMEDIATE { Some(take(packet)?) } else { None };
    Some(Datagram {
        dlid,
        dmac,
        sender,
        grh,
        qpn: transport.qpn.get() & MASK_24,
        source_qpn: transport.source_qpn.get() & MASK_24,
        qkey: transport.qkey.get(),
        immediate,
        solicited: transport.flags & SOLICITED != 0,
    })
}

impl<H: Host> Wire<H> {
    pub(super) fn send_management(
        &mut self,
        mut outgoing: Outgoing,
        scratch: &mut Scratch,
    ) -> Result<u32, Syndrome> {
        if !matches!(outgoing.opcode, SendOpcode::Send | SendOpcode::SendImmediate) {
            return Err(Syndrome::LocalQpOperation);
        }
        let length = self.gather(&mut outgoing, MAX_PACKET, scratch)?;
        // The driver leaves room for the CRC at the end.
        scratch.packet.truncate(scratch.packet.len().saturating_sub(ICRC_SIZE));
        let mut payload = scratch.packet.as_slice();
        let datagram = parse(&mut payload, self.port(outgoing.from));
        let datagram = datagram.ok_or(Syndrome::LocalQpOperation)?;
        scratch.packet.drain(..scratch.packet.len() - payload.len());
        self.carry_datagram(outgoing.from, &datagram, scratch);
        Ok(length)
    }
}
