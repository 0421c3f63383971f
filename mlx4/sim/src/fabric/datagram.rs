//! Unreliable datagrams, unicast and multicast.

use mlx4::LinkLayer;
use mlx4::hw::cqe::{ReceiveOpcode, Syndrome};
use mlx4::hw::icm::HcaFlags;
use mlx4::hw::qp::Service;
use mlx4::hw::wqe::{ControlFlags, DatagramSegment, SendOpcode};
use mlx4::hw::{MASK_24, U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Outgoing;
use super::transfer::{Cursor, Scratch};
use super::wire::{Endpoint, Wire};
use crate::Host;
use crate::card::keys::Extent;
use crate::card::port::{Address, Gid, Mac, Sender};
use crate::card::steering::Headers;

const MULTICAST_QPN: u32 = MASK_24;
/// In a WQE's Q_Key: use the QP's own.
const OWN_QKEY: u32 = 1 << 31;
const GRH_VERSION: u32 = 6 << 28;
const NEXT_HEADER_BTH: u8 = 0x1b;
/// The base and datagram transport headers, and the invariant CRC.
const TRANSPORT_OVERHEAD: usize = 12 + 8 + 4;

/// The global route header. A datagram's receive buffer always starts with room for one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Grh {
    version_class_flow: U32,
    payload_length: U16,
    next_header: u8,
    hop_limit: u8,
    source: Gid,
    pub(super) destination: Gid,
}

/// A datagram's headers.
pub(super) struct Datagram {
    pub(super) dlid: u16,
    pub(super) dmac: Mac,
    pub(super) sender: Sender,
    pub(super) grh: Option<Grh>,
    pub(super) qpn: u32,
    pub(super) source_qpn: u32,
    pub(super) qkey: u32,
    pub(super) immediate: Option<U32>,
    pub(super) solicited: bool,
}

impl<H: Host> Wire<H> {
    pub(super) fn send_datagram(
        &mut self,
        mut outgoing: Outgoing,
        scratch: &mut Scratch,
    ) -> Result<u32, Syndrome> {
        let Outgoing { from, work, .. } = outgoing;
        let immediate = match outgoing.opcode {
            SendOpcode::Send => None,
            SendOpcode::SendImmediate => Some(work.control.immediate),
            _ => return Err(Syndrome::LocalQpOperation),
        };
        let segment: DatagramSegment = outgoing.segments.take()?;
        let path = &segment.address;
        let checks_port =
            self.cards[from.card].chip.hca.hca_flags().contains(HcaFlags::UD_PORT_CHECK);
        if work.qp.pd != path.pd() || checks_port && usize::from(path.port()) != from.port + 1 {
            return Err(Syndrome::LocalQpOperation);
        }
        let length = self.gather(&mut outgoing, 128 << self.port(from).mtu, scratch)?;

        let port = self.port(from);
        let payload = (length as usize).next_multiple_of(4) + immediate.map_or(0, |_| 4);
        let grh = (path.has_grh() || port.link == LinkLayer::Ethernet).then(|| Grh {
            version_class_flow: (GRH_VERSION | path.class_flow()).into(),
            payload_length: ((TRANSPORT_OVERHEAD + payload) as u16).into(),
            next_header: NEXT_HEADER_BTH,
            hop_limit: path.hop_limit,
            source: port.gid(path.gid_index),
            destination: path.dgid,
        });
        let datagram = Datagram {
            dlid: path.dlid.get(),
            dmac: segment.mac,
            sender: port.sender(
                &work.qp.path,
                path.service_level(),
                path.has_vlan().then_some(segment.vlan.get()),
            ),
            grh,
            qpn: segment.qpn.get() & MASK_24,
            source_qpn: work.qpn(),
            qkey: if segment.qkey.get() & OWN_QKEY == 0 { segment.qkey } else { work.qp.qkey }
                .get(),
            immediate,
            solicited: work.has(ControlFlags::SOLICITED),
        };
        self.carry_datagram(from, &datagram, scratch);
        Ok(length)
    }

    /// Takes the datagram whose payload is `scratch.packet` to every QP that should get it.
    pub(super) fn carry_datagram(
        &mut self,
        from: Endpoint,
        datagram: &Datagram,
        scratch: &mut Scratch,
    ) {
        let Scratch { packet, remote, recipients, .. } = scratch;
        let dgid = datagram.grh.map(|grh| grh.destination);
        let mut taken = false;
        match dgid {
            _ if self.loses_packet(from) => {}
            Some(dgid) if datagram.qpn == MULTICAST_QPN => {
                for to in self.endpoints() {
                    if !self.connects(from, to) {
                        continue;
                    }
                    self.cards[to.card].steer(to.port, &Headers::Datagram { dgid }, recipients);
                    for member in recipients.iter() {
                        if member.loopback || (to, member.qpn) != (from, datagram.source_qpn) {
                            taken |= self.deliver((to, member.qpn), datagram, packet, remote);
                        }
                    }
                }
            }
            _ => {
                let address = Address { lid: datagram.dlid, mac: datagram.dmac, gid: dgid };
                if let Some(to) = self.route(from, &address) {
                    taken = self.deliver((to, datagram.qpn), datagram, packet, remote);
                }
            }
        }
        if !taken {
            self.count_drop(from);
        }
    }

    /// Returns whether the datagram consumed a receive.
    fn deliver(
        &mut self,
        (to, qpn): (Endpoint, u32),
        datagram: &Datagram,
        payload: &[u8],
        extents: &mut Vec<Extent>,
    ) -> bool {
        let card = &mut self.cards[to.card];
        let (number, service) = match card.chip.special_qps {
            Some(base) if qpn < 2 => (base + 2 * qpn + to.port as u32, Service::Raw),
            _ => (qpn, Service::Ud),
        };
        let Some(qp) = card.chip.qps.receiver(number, to.port, service) else { return false };
        if qpn != 0 && qp.context.qkey != datagram.qkey {
            let violations = &mut card.chip.ports[to.port].qkey_violations;
            *violations = violations.saturating_add(1);
            return false;
        }
        let Some(mut receive) = card.take_receive(number, None) else { return false };

        let length = (size_of::<Grh>() + payload.len()) as u32;
        let written = card.resolve_scatter(&receive, length, extents).and_then(|()| {
            let mut buffer = Cursor::new(extents);
            let grh = datagram.grh.as_ref().map_or(&[][..], Grh::as_bytes);
            buffer.skip(size_of::<Grh>() - grh.len());
            buffer.write_all(&mut card.bus, [grh, payload])
        });
        match written {
            Ok(()) => {
                let cqe = &mut receive.cqe;
                (cqe.owner_opcode, cqe.byte_count) = (ReceiveOpcode::Send as u8, length.into());
                if let Some(immediate) = datagram.immediate {
                    (cqe.owner_opcode, cqe.immediate) =
                        (ReceiveOpcode::SendImmediate as u8, immediate);
                }
                cqe.set_source_qpn(datagram.source_qpn);
                cqe.set_has_grh(datagram.grh.is_some());
                datagram.sender.describe(cqe);
                card.complete_receive(&receive, datagram.solicited);
            }
            Err(syndrome) => card.fail_receive(&receive, syndrome),
        }
        true
    }
}
