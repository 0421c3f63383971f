//! CQs, their events, and interrupts.

use std::time::Duration;

use mlx4::hw::MASK_24;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::cq::{CqChange, CqContext};
use mlx4::hw::cqe::Cqe;
use mlx4::hw::eq::EventType;
use mlx4::hw::qp::Service;
use mlx4::hw::registers::{REGISTER_BAR, UAR_BAR};
use mlx4::hw::uar::{Arm, EQ_ARM, eq_doorbell_offset};
use mlx4::hw::wqe::{ControlFlags, ControlSegment, RemoteAddressSegment, SendOpcode};
use mlx4_sim::{Config, Execution};
use zerocopy::IntoBytes;

use crate::rig::{EQN, Rig, layout};

#[test]
fn both_rings_wrap() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    for index in 0..200 {
        assert_eq!(rig.perform(&mut qp, SendOpcode::Nop, &[]).unwrap().wqe_index, index);
        assert_eq!(rig.poll(&mut qp), None);
    }
}

#[test]
fn the_producer_index_and_the_sequence_number_wrap_at_24_bits() {
    const START: u32 = MASK_24 - 5;
    let mut rig = Rig::open();
    let (mut cq, mut context) = rig.describe_cq(2);
    (context.producer_index, context.consumer_index, cq.polled) =
        (START.into(), START.into(), START);
    rig.send(Opcode::Sw2HwCq, 0, cq.number, &context).unwrap();
    let (mut qp, mut peer) = (rig.describe_qp(Service::Rc, cq), rig.qp(Service::Rc));
    qp.context.send_psn = START.into();
    peer.context.set_receive_psn(START);
    rig.connect(&mut qp, &mut peer);
    for _ in 0..12 {
        assert_eq!(rig.poll(&mut qp), None);
        rig.perform(&mut qp, SendOpcode::Write, &[RemoteAddressSegment::ZERO.as_bytes()]).unwrap();
    }
}

#[test]
fn a_64_byte_cqe_has_its_payload_in_the_second_half() {
    let mut hca = layout();
    hca.set_cqe_64(true);
    let mut rig = Rig::new(Execution::AtDoorbell);
    rig.add_open_card(Config::default(), hca);
    let (mut qp, _) = rig.pair();
    rig.post(&mut qp, SendOpcode::Nop, &[]);
    let [_, written, _, next]: [Cqe; 4] = rig.load(qp.cq.ring);
    assert_eq!((written.qpn(), written.owner_opcode), (qp.number, Cqe::IS_SEND));
    assert_eq!(next.owner_opcode, Cqe::OWNER);

    let mut rig = Rig::powered(Config::default().with_32_byte_cqes());
    rig.map_everything();
    assert_eq!(rig.send(Opcode::InitHca, 0, 0, &hca), Err(Status::BadParameter));
}

#[test]
fn an_armed_cq_reports_once_and_misses_nothing() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    let event = [(EventType::Completion, qp.cq.number)];
    rig.arm(&qp.cq, Arm::Any, 1);
    (0..2).for_each(|_| rig.post(&mut qp, SendOpcode::Nop, &[]));
    assert_eq!(rig.events(), event);
    rig.arm(&qp.cq, Arm::Any, 1);
    assert_eq!(rig.events(), []);
    rig.arm(&qp.cq, Arm::Any, 2);
    assert_eq!(rig.events(), event);
}

#[test]
fn a_cq_can_wait_for_a_solicited_message() {
    let mut rig = Rig::open();
    let ((mut sender, mut receiver), region) = (rig.pair(), rig.region());
    rig.arm(&receiver.cq, Arm::Solicited, 1);
    for (flags, events) in [(ControlFlags::empty(), 0), (ControlFlags::SOLICITED, 1)] {
        rig.receive(&mut receiver, region.at(0, 1));
        let control = ControlSegment { flags: flags.bits().into(), ..ControlSegment::ZERO };
        rig.post_with(&mut sender, SendOpcode::Send, control, &[]);
        assert_eq!(rig.events().len(), events);
    }
}

#[test]
fn moderation_holds_an_event_for_a_count_or_a_time() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    let context = CqContext { period: 50.into(), max_count: 2.into(), ..CqContext::ZERO };
    rig.send(Opcode::ModifyCq, CqChange::Moderation as u8, qp.cq.number, &context).unwrap();
    rig.arm(&qp.cq, Arm::Any, 1);
    for events in [0, 1] {
        rig.perform(&mut qp, SendOpcode::Nop, &[]).unwrap();
        assert_eq!(rig.events().len(), events);
    }
    rig.arm(&qp.cq, Arm::Any, 2);
    rig.post(&mut qp, SendOpcode::Nop, &[]);
    for events in [0, 1] {
        rig.fabric.advance(Duration::from_micros(25));
        assert_eq!(rig.events().len(), events);
    }
}

#[test]
fn a_resize_ends_the_old_ring_with_a_marker() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    (0..2).for_each(|_| rig.post(&mut qp, SendOpcode::Nop, &[]));
    let (new, context) = rig.describe_cq(1);
    let cqn = qp.cq.number;
    let resize = |rig: &mut Rig| rig.send(Opcode::ModifyCq, CqChange::Resize as u8, cqn, &context);
    assert_eq!(resize(&mut rig), Err(Status::BadSize));
    rig.completion(&mut qp);
    resize(&mut rig).unwrap();
    assert_eq!(rig.completion(&mut qp).wqe_index, 1);
    assert_eq!(rig.completion(&mut qp).opcode(), Cqe::OPCODE_RESIZE);

    (qp.cq.ring, qp.cq.entries) = (new.ring, new.entries);
    for index in 2..6 {
        assert_eq!(rig.poll(&mut qp), None);
        assert_eq!(rig.perform(&mut qp, SendOpcode::Nop, &[]).unwrap().wqe_index, index);
    }
}

#[test]
fn timestamps_follow_the_clock() {
    let mut rig = Rig::open();
    let (cq, mut context) = rig.describe_cq(2);
    context.set_timestamps(true);
    rig.send(Opcode::Sw2HwCq, 0, cq.number, &context).unwrap();
    let mut qp = rig.describe_qp(Service::Rc, cq);
    rig.start(&qp);
    // The second reading has no bits in its low part.
    for micros in [1000, 1 << 16] {
        rig.fabric.advance(Duration::from_micros(micros) - rig.fabric.now());
        assert_eq!(rig.perform(&mut qp, SendOpcode::Nop, &[]).unwrap().timestamp(), 427 * micros);
    }
}

#[test]
fn an_interrupt_waits_for_the_eq_to_be_armed_and_the_vector_unmasked() {
    const MSIX_CONTROL: usize = 0x9e;
    const TABLE: usize = 0x7_c000;
    let mut rig = Rig::open();
    rig.fabric.config_write(0, MSIX_CONTROL, &0x8000u16.to_le_bytes());
    rig.fabric.bar_write(0, REGISTER_BAR, TABLE, &0xfee0_0000u64.to_le_bytes());
    rig.fabric.bar_write(0, REGISTER_BAR, TABLE + 8, &0x31u32.to_le_bytes());
    rig.card().set_link(1, false);
    rig.fabric.bar_write(0, UAR_BAR, eq_doorbell_offset(EQN as u8), &EQ_ARM.to_be_bytes());
    assert_eq!(rig.card().host().interrupts, []);
    rig.write_register(TABLE + 12, 0);
    rig.card().set_link(1, true);
    assert_eq!(rig.card().host().interrupts, [(0xfee0_0000, 0x31)]);
}
