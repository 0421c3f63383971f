//! Unreliable datagrams.

use mlx4::hw::MASK_24;
use mlx4::hw::command::Opcode;
use mlx4::hw::cqe::Syndrome;
use mlx4::hw::qp::{QpMailbox, QpState, Service};
use mlx4::hw::steering::{BLOCK_LOOPBACK, GroupHeader};
use mlx4::hw::wqe::{DatagramSegment, InlineHeader, SendOpcode};
use zerocopy::IntoBytes;

use crate::rig::{PD, Qp, Region, Rig};

const QKEY: u32 = 0x1234;

/// A started QP with one receive posted.
fn listener(rig: &mut Rig) -> (Qp, Region) {
    let (mut qp, region) = (rig.qp(Service::Ud), rig.region());
    qp.context.qkey = QKEY.into();
    rig.start(&qp);
    rig.receive(&mut qp, region.at(0, 64));
    (qp, region)
}

fn destination(rig: &mut Rig, qpn: u32) -> DatagramSegment {
    let mut segment =
        DatagramSegment { qpn: qpn.into(), qkey: QKEY.into(), ..DatagramSegment::ZERO };
    segment.address.set_pd(PD);
    segment.address.set_port(1);
    segment.address.dlid = rig.port_info().lid;
    segment
}

fn send(rig: &mut Rig, qp: &mut Qp, to: &DatagramSegment) {
    rig.perform(qp, SendOpcode::Send, &[to.as_bytes(), InlineHeader::new(2).as_bytes(), b"hi"])
        .unwrap();
}

#[test]
fn a_datagram_needs_the_qkey_and_lands_after_the_room_for_a_grh() {
    let mut rig = Rig::open();
    let ((mut sender, _), (mut receiver, region)) = (listener(&mut rig), listener(&mut rig));
    let to = destination(&mut rig, receiver.number);
    send(&mut rig, &mut sender, &DatagramSegment { qkey: 1.into(), ..to });
    assert_eq!(rig.poll(&mut receiver), None);
    assert_eq!(rig.port_info().qkey_violations, 1);
    assert_eq!(rig.card().counters().dropped_packets, 1);

    send(&mut rig, &mut sender, &to);
    let cqe = rig.completion(&mut receiver);
    assert_eq!(
        (cqe.source_qpn(), cqe.slid, cqe.has_grh()),
        (sender.number, to.address.dlid, false)
    );
    assert_eq!((cqe.byte_count.get(), rig.bytes(region.address + 40, 2)), (42, b"hi".to_vec()));
}

#[test]
fn a_multicast_reaches_each_member_but_a_sender_that_blocks_loopback() {
    let mut rig = Rig::open();
    let (mut sender, _) = listener(&mut rig);
    let [member, (mut outsider, _)] = [listener(&mut rig), listener(&mut rig)];
    let (mut member, region) = member;
    let mut to = destination(&mut rig, MASK_24);
    to.address.dgid = [0xff; 16];
    to.address.set_has_grh(true);

    let mut header = GroupHeader { key: to.address.dgid, ..GroupHeader::ZERO };
    header.set_members(2);
    let members = [member.number, sender.number | BLOCK_LOOPBACK].map(u32::to_be);
    let slot = rig.send(Opcode::MgidHash, 0, 0, &header.key).unwrap() as u32;
    rig.send(
        Opcode::WriteMcg,
        0,
        slot,
        [header.as_bytes(), members.as_bytes()].concat().as_slice(),
    )
    .unwrap();

    send(&mut rig, &mut sender, &to);
    assert!(rig.completion(&mut member).has_grh());
    assert_eq!(rig.bytes(region.address + 24, 18), [&header.key[..], b"hi"].concat());
    assert_eq!([rig.poll(&mut sender), rig.poll(&mut outsider)], [None, None]);
}

#[test]
fn an_oversize_datagram_stops_only_the_send_queue() {
    let mut rig = Rig::open();
    let (mut qp, region) = listener(&mut rig);
    let to = destination(&mut rig, qp.number);
    let outcome =
        rig.perform(&mut qp, SendOpcode::Send, &[to.as_bytes(), region.at(0, 4097).as_bytes()]);
    assert_eq!((outcome, rig.state(&qp)), (Err(Syndrome::LocalLength), QpState::SendQueueError));

    rig.send(Opcode::SqErr2RtsQp, 0, qp.number, &QpMailbox::ZERO).unwrap();
    send(&mut rig, &mut qp, &to);
    assert!(rig.completion(&mut qp).is_send());
}
