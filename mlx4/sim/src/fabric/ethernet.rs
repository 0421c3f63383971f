//! Raw Ethernet: frames from a send queue to the QPs that steering picks.
//!
//! The switch floods: every other port on it sees every frame, and keeps those that it steers.

use crc::{CRC_32_ISO_HDLC, Crc};
use mlx4::hw::cqe::{PacketStatus, ReceiveOpcode, Syndrome};
use mlx4::hw::qp::Service;
use mlx4::hw::wqe::{ControlFlags, ControlSegment, LsoHeader, SendOpcode};
use zerocopy::IntoBytes;

use super::Outgoing;
use super::frame::{Frame, VLAN_TAG};
use super::transfer::{Cursor, Scratch};
use super::wire::{Endpoint, Wire};
use crate::Host;
use crate::card::Card;
use crate::card::cq::failed;
use crate::card::keys::Extent;
use crate::card::port::{MAX_ETHERNET_MTU, report_vlan};
use crate::card::steering::Headers;

static FCS: Crc<u32> = Crc::<u32>::new(&CRC_32_ISO_HDLC);
const FCS_SIZE: usize = 4;
/// Shorter frames are padded. The FCS is not counted.
const MIN_FRAME: usize = 60;

/// Whether the WQE asks that its own port see the frame too, by repeating its destination.
fn loops_back(control: &ControlSegment, frame: &Frame) -> bool {
    let repeated = control.flags.as_bytes()[..2].iter().chain(control.immediate.as_bytes());
    control.control_flags().contains(ControlFlags::FORCE_LOOPBACK)
        || repeated.eq(&frame.headers.destination)
}

impl<H: Host> Wire<H> {
    pub(super) fn send_frames(
        &mut self,
        mut outgoing: Outgoing,
        scratch: &mut Scratch,
    ) -> Result<u32, Syndrome> {
        let (limit, mss) = match outgoing.opcode {
            SendOpcode::Send => (MAX_ETHERNET_MTU.into(), None),
            SendOpcode::Lso => {
                let lso: LsoHeader = outgoing.segments.take()?;
                scratch.local.push(outgoing.segments.take_inline(lso.header_length.into())?);
                let limit = 1 << self.cards[outgoing.from.card].config.caps.log_max_gso();
                (limit, Some((usize::from(lso.header_length), usize::from(lso.mss))))
            }
            _ => return Err(Syndrome::LocalQpOperation),
        };
        let length = self.gather(&mut outgoing, limit, scratch)?;
        let frame = Frame::parse(&scratch.packet).ok_or(Syndrome::LocalLength)?;

        let Some((header_length, mss)) = mss else {
            std::mem::swap(&mut scratch.packet, &mut scratch.frame);
            // A frame that lacks the header goes out as it is.
            if outgoing.work.has(ControlFlags::IP_CHECKSUM) {
                frame.store_ip_header(&mut scratch.frame);
            }
            if outgoing.work.has(ControlFlags::L4_CHECKSUM) {
                frame.store_transport_header(&mut scratch.frame);
            }
            self.transmit(&outgoing, scratch);
            return Ok(length);
        };
        if mss == 0 {
            return Err(Syndrome::LocalQpOperation);
        }
        let payload = scratch.packet.len() - header_length;
        for (number, start) in (0..payload.max(1)).step_by(mss).enumerate() {
            let part = start..payload.min(start + mss);
            frame
                .segment(&scratch.packet, number, part, &mut scratch.frame)
                .ok_or(Syndrome::LocalQpOperation)?;
            self.transmit(&outgoing, scratch);
        }
        Ok(length)
    }

    /// Sends `scratch.frame`.
    fn transmit(&mut self, outgoing: &Outgoing, scratch: &mut Scratch) {
        let Outgoing { from, work, .. } = *outgoing;
        let bytes = &mut scratch.frame;
        if work.control.qpn_size.get() & ControlSegment::INSERT_VLAN != 0 {
            let tag = [etherparse::EtherType::VLAN_TAGGED_FRAME.0, work.control.vlan_tag()];
            bytes
                .splice(VLAN_TAG.start..VLAN_TAG.start, tag.into_iter().flat_map(u16::to_be_bytes));
        }
        bytes.resize(bytes.len().max(MIN_FRAME), 0);

        let mut taken = false;
        if let Some(frame) = Frame::parse(bytes).filter(|_| !self.loses_packet(from)) {
            if loops_back(&work.control, &frame) && self.connects(from, from) {
                taken = self.offer(from, Some(work.qpn()), &frame, scratch);
            }
            let stays_home = work.has(ControlFlags::FORCE_LOOPBACK);
            for to in self.endpoints().filter(|&to| to != from && !stays_home) {
                taken |= self.connects(from, to) && self.offer(to, None, &frame, scratch);
            }
        }
        if !taken {
            self.count_drop(from);
        }
    }

    /// Shows `scratch.frame` to a port, and returns whether it consumed a receive. `sender` is
    /// the QP that it came from, if that is on the same port.
    fn offer(
        &mut self,
        to: Endpoint,
        sender: Option<u32>,
        frame: &Frame,
        scratch: &mut Scratch,
    ) -> bool {
        let Scratch { frame: bytes, remote, recipients, .. } = scratch;
        if bytes.len() + FCS_SIZE > self.port(to).ethernet_mtu.into() {
            return false;
        }
        let card = &mut self.cards[to.card];
        card.steer(to.port, &Headers::Frame(frame.headers), recipients);
        let mut taken = false;
        for recipient in recipients.iter().filter(|to| to.loopback || Some(to.qpn) != sender) {
            taken |= card.receive_frame(to.port, recipient.qpn, frame, bytes, remote).is_some();
        }
        taken
    }
}

impl<H: Host> Card<H> {
    fn receive_frame(
        &mut self,
        port: usize,
        qpn: u32,
        frame: &Frame,
        bytes: &[u8],
        extents: &mut Vec<Extent>,
    ) -> Option<()> {
        let steered = self.chip.qps.receiver(qpn, port, Service::Raw)?;
        let (qpn, hash) = steered.rss.as_ref().map_or((qpn, 0), |rss| frame.spread(rss));
        let context = &self.chip.qps.receiver(qpn, port, Service::Raw)?.context;
        let keeps_tag = context.keep_vlan();
        let fcs = context.keep_fcs().then(|| FCS.checksum(bytes).to_le_bytes());
        let fcs = fcs.as_slice().as_flattened();
        let mut receive = self.take_receive(qpn, None)?;

        let removed = if frame.headers.vlan.is_some() && !keeps_tag { VLAN_TAG } else { 0..0 };
        let length = (bytes.len() - removed.len() + fcs.len()) as u32;
        let written = self.resolve_scatter(&receive, length, extents).and_then(|()| {
            Cursor::new(extents)
                .write_all(&mut self.bus, [&bytes[..removed.start], &bytes[removed.end..], fcs])
        });
        let cqe = &mut receive.cqe;
        match written {
            Ok(()) => {
                let status = frame.status(bytes);
                cqe.owner_opcode = ReceiveOpcode::Send as u8;
                (cqe.byte_count, cqe.immediate) = (length.into(), hash.into());
                cqe.checksum = if status.contains(PacketStatus::L4_OK) { 0xffff } else { 0 }.into();
                cqe.set_packet_status(status);
                report_vlan(cqe, frame.headers.vlan);
            }
            // Anyone can send a frame that is too long, so the queue carries on.
            Err(Syndrome::LocalLength) => *cqe = failed(*cqe, Syndrome::LocalLength),
            Err(syndrome) => {
                self.fail_receive(&receive, syndrome);
                return Some(());
            }
        }
        self.complete_receive(&receive, false);
        Some(())
    }
}
