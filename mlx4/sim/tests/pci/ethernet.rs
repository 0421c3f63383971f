//! Raw Ethernet between two cards.

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use mlx4::hw::command::Opcode;
use mlx4::hw::cqe::{Cqe, PacketStatus, Syndrome};
use mlx4::hw::icm::{HcaFlags, InitHca, SteeringTable};
use mlx4::hw::qp::Service;
use mlx4::hw::steering::{
    EthernetGroupKey, GroupHeader, GroupProtocol, PortSpec, RssContext, RssFields, RuleHeader,
    RuleKind, SpecHeader, SpecId,
};
use mlx4::hw::wqe::{ControlFlags, ControlSegment, LsoHeader, SendOpcode};
use mlx4_sim::{Config, Execution};
use zerocopy::IntoBytes;

use crate::rig::{Qp, Region, Rig, layout};

const MACS: [[u8; 6]; 2] = [[2, 0, 0, 0, 0, 1], [2, 0, 0, 0, 0, 2]];
const TCP_HEADERS: usize = 54;

/// Card 0 sends, and card 1 takes every frame on `receiver` unless a test adds a rule.
struct Cable {
    rig: Rig,
    sender: Qp,
    outbox: Region,
    receiver: Qp,
    inbox: Region,
}

fn attach(rig: &mut Rig, kind: RuleKind, qp: &Qp, specs: &[u8]) -> u64 {
    let header =
        RuleHeader { kind: kind as u8, port: 1, qpn: qp.number.into(), ..RuleHeader::ZERO };
    let rule = [header.as_bytes(), specs].concat();
    rig.send(Opcode::AttachFlow, 0, rule.len() as u32 / 4, rule.as_slice()).unwrap()
}

impl Cable {
    fn new() -> Self {
        let mut hca = layout();
        hca.set_hca_flags(HcaFlags::FLOW_STEERING);
        let mut cable = Self::unsteered(hca);
        attach(&mut cable.rig, RuleKind::AllDefault, &cable.receiver, &[]);
        cable
    }

    fn unsteered(hca: InitHca) -> Self {
        let mut rig = Rig::new(Execution::AtDoorbell);
        let [(sender, outbox), (receiver, inbox)] = [(); 2].map(|()| {
            rig.add_open_card(Config::default().ethernet(), hca);
            let qp = rig.qp(Service::Raw);
            rig.start(&qp);
            (qp, rig.region())
        });
        Self { rig, sender, outbox, receiver, inbox }
    }

    fn send(&mut self, opcode: SendOpcode, control: ControlSegment, prefix: &[u8], frame: &[u8]) {
        self.rig.current = 0;
        self.rig.store(self.outbox.address, frame);
        let data = self.outbox.at(0, frame.len() as u32);
        self.rig.post_with(&mut self.sender, opcode, control, &[prefix, data.as_bytes()]);
        self.rig.completion(&mut self.sender);
        self.rig.current = 1;
    }

    fn carry(&mut self, control: ControlSegment, frame: &[u8]) -> (Cqe, Vec<u8>) {
        self.rig.receive(&mut self.receiver, self.inbox.at(0, 2048));
        self.send(SendOpcode::Send, control, &[], frame);
        let cqe = self.rig.completion(&mut self.receiver);
        (cqe, self.rig.bytes(self.inbox.address, cqe.byte_count.get() as usize))
    }
}

fn tcp_frame(addresses: [[u8; 4]; 2], ports: [u16; 2], payload: &[u8]) -> Vec<u8> {
    let ip = PacketBuilder::ethernet2(MACS[0], MACS[1]).ipv4(addresses[0], addresses[1], 64);
    let mut frame = Vec::new();
    ip.tcp(ports[0], ports[1], 1000, 512).psh().write(&mut frame, payload).unwrap();
    frame
}

fn frame_to_port(port: u16, payload: &[u8]) -> Vec<u8> {
    tcp_frame([[10, 0, 0, 1], [10, 0, 0, 2]], [1, port], payload)
}

#[test]
fn checksums_are_filled_in_on_request_and_checked() {
    let mut cable = Cable::new();
    let sound = frame_to_port(80, b"some payload");
    let mut blank = sound.clone();
    [24, 25, 50, 51].into_iter().for_each(|checksum_byte| blank[checksum_byte] = 0);
    let kind = PacketStatus::IPV4 | PacketStatus::TCP;

    let (cqe, frame) = cable.carry(ControlSegment::ZERO, &blank);
    assert_eq!((cqe.packet_status(), frame), (kind, blank.clone()));
    let flags = (ControlFlags::IP_CHECKSUM | ControlFlags::L4_CHECKSUM).bits().into();
    let (cqe, frame) = cable.carry(ControlSegment { flags, ..ControlSegment::ZERO }, &blank);
    assert_eq!(
        (cqe.packet_status(), frame),
        (kind | PacketStatus::IP_OK | PacketStatus::L4_OK, sound)
    );
}

#[test]
fn a_tag_is_inserted_and_stripped_and_a_short_frame_is_padded() {
    let mut cable = Cable::new();
    let sent = frame_to_port(80, &[]);
    let mut control =
        ControlSegment { qpn_size: ControlSegment::INSERT_VLAN.into(), ..ControlSegment::ZERO };
    control.set_vlan_tag(0x6005);
    let (cqe, frame) = cable.carry(control, &sent);
    assert_eq!(
        (cqe.vlan_qpn.get() & Cqe::VLAN_PRESENT, cqe.sl_vid.get()),
        (Cqe::VLAN_PRESENT, 0x6005)
    );
    assert_eq!(frame, [&sent[..], &[0; 2]].concat());
}

#[test]
fn a_frame_that_does_not_fit_fails_its_receive_and_not_the_queue() {
    let mut cable = Cable::new();
    let frame = frame_to_port(80, &[1; 100]);
    cable.rig.receive(&mut cable.receiver, cable.inbox.at(0, 64));
    cable.send(SendOpcode::Send, ControlSegment::ZERO, &[], &frame);
    assert_eq!(cable.rig.poll(&mut cable.receiver), Some(Err(Syndrome::LocalLength)));
    assert_eq!(cable.carry(ControlSegment::ZERO, &frame).1, frame);
}

#[test]
fn a_large_send_is_cut_into_segments() {
    let mut cable = Cable::new();
    let payload: Vec<u8> = (0..2500u32).map(|byte| byte as u8).collect();
    let lso = LsoHeader { mss: 1000.into(), header_length: (TCP_HEADERS as u16).into() };
    let prefix = [lso.as_bytes(), &frame_to_port(80, &payload)[..TCP_HEADERS], &[0; 6]].concat();
    (0..3)
        .for_each(|slot| cable.rig.receive(&mut cable.receiver, cable.inbox.at(2048 * slot, 2048)));
    cable.send(SendOpcode::Lso, ControlSegment::ZERO, &prefix, &payload);

    for (part, number) in payload.chunks(1000).zip(0..) {
        let cqe = cable.rig.completion(&mut cable.receiver);
        assert!(cqe.packet_status().contains(PacketStatus::IP_OK | PacketStatus::L4_OK));
        let frame = cable.rig.bytes(cable.inbox.address + 2048 * number, TCP_HEADERS + part.len());
        let Some(TransportSlice::Tcp(tcp)) = SlicedPacket::from_ethernet(&frame).unwrap().transport
        else {
            panic!("segment {number} is not TCP");
        };
        assert_eq!((tcp.payload(), tcp.psh()), (part, number == 2));
        assert_eq!(u64::from(tcp.sequence_number()), 1000 + 1000 * number);
    }
}

#[test]
fn a_rule_takes_its_frames_from_the_default_queue_until_it_is_detached() {
    let mut cable = Cable::new();
    let mut web = cable.rig.qp(Service::Raw);
    cable.rig.start(&web);
    let spec = PortSpec {
        header: SpecHeader::new::<PortSpec>(SpecId::Tcp),
        destination: 80.into(),
        destination_mask: 0xffff.into(),
        ..PortSpec::ZERO
    };
    let rule = attach(&mut cable.rig, RuleKind::Regular, &web, spec.as_bytes());
    (0..2).for_each(|_| cable.rig.receive(&mut web, cable.inbox.at(2048, 2048)));

    cable.carry(ControlSegment::ZERO, &frame_to_port(81, &[]));
    cable.send(SendOpcode::Send, ControlSegment::ZERO, &[], &frame_to_port(80, &[]));
    cable.rig.completion(&mut web);
    cable.rig.command(Opcode::DetachFlow, 0, 0, rule).unwrap();
    cable.carry(ControlSegment::ZERO, &frame_to_port(80, &[]));
    assert_eq!(cable.rig.poll(&mut web), None);
}

#[test]
fn the_group_table_steers_unicast_frames_only_if_the_driver_turns_that_on() {
    for (mode, arrives) in [(0, false), (SteeringTable::UNICAST, true)] {
        let mut hca = layout();
        hca.group_table.mode = mode;
        let mut cable = Cable::unsteered(hca);
        let mut key = EthernetGroupKey { port: 1, mac: MACS[1], ..EthernetGroupKey::ZERO };
        key.set_is_unicast(true);
        let mut header = GroupHeader { key: zerocopy::transmute!(key), ..GroupHeader::ZERO };
        header.set_protocol(GroupProtocol::Ethernet as u8);
        header.set_members(1);
        let entry = [header.as_bytes(), &cable.receiver.number.to_be_bytes()].concat();
        let slot = cable.rig.send(Opcode::MgidHash, 0, 0, &key).unwrap() as u32;
        cable.rig.send(Opcode::WriteMcg, 0, slot, entry.as_slice()).unwrap();

        cable.rig.receive(&mut cable.receiver, cable.inbox.at(0, 2048));
        cable.send(SendOpcode::Send, ControlSegment::ZERO, &[], &frame_to_port(80, &[]));
        assert_eq!(cable.rig.poll(&mut cable.receiver).is_some(), arrives);
    }
}

/// The key and the hashes are those of Microsoft's RSS verification suite.
#[test]
fn rss_gives_the_published_toeplitz_hashes() {
    let key = [
        0x6d5a56da,
        0x255b0ec2,
        0x4167253d,
        0x43a38fb0,
        0xd0ca2bcb,
        0xae7b30b4,
        0x77cb2da3,
        0x8030f20c,
        0x6a42b73b,
        0xbeac01fa_u32,
    ];
    let ipv6 = ["3ffe:2501:200:1fff::7", "3ffe:2501:200:3::1"]
        .map(|text| text.parse::<std::net::Ipv6Addr>().unwrap().octets());
    let mut ipv6_frame = Vec::new();
    let ip = PacketBuilder::ethernet2(MACS[0], MACS[1]).ipv6(ipv6[0], ipv6[1], 64);
    ip.tcp(2794, 1766, 0, 0).write(&mut ipv6_frame, &[]).unwrap();
    let vectors = [
        (
            tcp_frame([[66, 9, 149, 187], [161, 142, 100, 80]], [2794, 1766], &[]),
            [0x323e8fc2, 0x51ccc178],
        ),
        (
            tcp_frame([[199, 92, 111, 2], [65, 69, 140, 83]], [14230, 4739], &[]),
            [0xd718262a, 0xc626b0ea],
        ),
        (ipv6_frame, [0x2cc18cd5, 0x40207d3d_u32]),
    ];

    for (column, fields) in
        [RssFields::IPV4 | RssFields::IPV6, RssFields::all()].into_iter().enumerate()
    {
        let mut cable = Cable::new();
        let mut queues = [(); 4].map(|()| cable.rig.qp(Service::Raw));
        for (qp, number) in queues.iter_mut().zip(512..) {
            qp.number = number;
            cable.rig.start(qp);
        }
        let key = zerocopy::transmute!(key.map(u32::to_be));
        let mut rss = RssContext { hash: RssContext::TOEPLITZ, key, ..RssContext::ZERO };
        rss.set_base_qpn(512);
        rss.set_log_size(2);
        rss.set_fields(fields);
        let mut spreader = cable.rig.qp(Service::Raw);
        spreader.context.set_rss(&rss);
        cable.rig.start(&spreader);
        attach(&mut cable.rig, RuleKind::Regular, &spreader, &[]);

        for (frame, hashes) in &vectors {
            let queue = &mut queues[hashes[column] as usize % 4];
            cable.rig.receive(queue, cable.inbox.at(0, 2048));
            cable.send(SendOpcode::Send, ControlSegment::ZERO, &[], frame);
            assert_eq!(cable.rig.completion(queue).immediate, hashes[column]);
        }
    }
}
