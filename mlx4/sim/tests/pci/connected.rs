//! RC, UC and XRC traffic.

use std::time::Duration;

use mlx4::hw::command::Opcode;
use mlx4::hw::cqe::{ReceiveOpcode, Syndrome};
use mlx4::hw::eq::EventType;
use mlx4::hw::qp::{NOTIFY_DRAINED, QpMailbox, QpState, RemoteAccess, Service};
use mlx4::hw::srq::SrqContext;
use mlx4::hw::wqe::{
    AtomicSegment, ControlSegment, InlineHeader, RemoteAddressSegment, SendOpcode, SrqNextSegment,
};
use mlx4_sim::{Config, Execution};
use zerocopy::IntoBytes;

use crate::rig::{PAGE, PD, Region, Rig, UAR, layout};

fn remote(region: Region, offset: u64) -> RemoteAddressSegment {
    RemoteAddressSegment::new(region.address + offset, region.key)
}

#[test]
fn bytes_cross_between_two_cards() {
    let mut rig = Rig::open();
    let (mut near, here) = (rig.qp(Service::Rc), rig.region());
    let message: Vec<u8> = (0..10_000u32).map(|byte| (byte % 251) as u8).collect();
    rig.store(here.address + 1, message.as_slice());
    rig.add_open_card(Config::default(), layout());
    let (mut far, there) = (rig.qp(Service::Rc), rig.region());
    rig.connect(&mut near, &mut far);

    rig.receive(&mut far, there.at(7, 10_000));
    let control = ControlSegment { immediate: 42.into(), ..ControlSegment::ZERO };
    let gather = [here.at(1, 5_000), here.at(5_001, 5_000)];
    rig.post_with(&mut near, SendOpcode::SendImmediate, control, &[gather.as_bytes()]);
    assert!(rig.completion(&mut near).is_send());
    let received = rig.completion(&mut far);
    assert_eq!(received.opcode(), ReceiveOpcode::SendImmediate as u8);
    assert_eq!((received.byte_count.get(), received.immediate.get()), (10_000, 42));
    assert_eq!(rig.bytes(there.address + 7, 10_000), message);

    let segments = [remote(there, 8), zerocopy::transmute!(here.at(3 * PAGE, 100))];
    assert_eq!(
        rig.perform(&mut near, SendOpcode::Read, &[segments.as_bytes()]).unwrap().byte_count,
        100
    );
    assert_eq!(rig.bytes(here.address + 3 * PAGE, 100), message[1..101]);
}

#[test]
fn a_blueflame_post_may_arrive_backwards() {
    let mut rig = Rig::open();
    let ((mut qp, _), region) = (rig.pair(), rig.region());
    let mut control = ControlSegment::ZERO;
    control.set_blueflame_qpn(qp.number);
    let (target, header) = (remote(region, 0), InlineHeader::new(28));
    let copy = rig.write_wqe(
        &mut qp,
        SendOpcode::Write,
        control,
        &[target.as_bytes(), header.as_bytes(), &[9; 28]],
    );
    for (position, piece) in copy.chunks(8).enumerate().rev() {
        assert_eq!(rig.poll(&mut qp), None);
        rig.write_uar(1024 + UAR, 256 + 8 * position, piece);
    }
    rig.completion(&mut qp);
    assert_eq!(rig.bytes(region.address, 28), [9; 28]);
    assert_eq!((rig.card().counters().blueflame_posts, rig.card().counters().doorbells), (1, 0));
}

#[test]
fn atomics_return_the_old_value_and_must_be_aligned() {
    let mut rig = Rig::open();
    let ((mut qp, _), region) = (rig.pair(), rig.region());
    rig.store(region.address, &5u64.to_le());
    let mut atomic = |opcode, offset, swap_add: u64, compare: u64| {
        let operands = AtomicSegment { swap_add: swap_add.into(), compare: compare.into() };
        let (target, result) = (remote(region, offset), region.at(64, 8));
        rig.perform(&mut qp, opcode, &[target.as_bytes(), operands.as_bytes(), result.as_bytes()])?;
        Ok([64, 0].map(|offset| u64::from_le(rig.load(region.address + offset))))
    };
    assert_eq!(atomic(SendOpcode::FetchAdd, 0, 2, 0), Ok([5, 7]));
    assert_eq!(atomic(SendOpcode::CompareSwap, 0, 9, 6), Ok([7, 7]));
    assert_eq!(atomic(SendOpcode::CompareSwap, 0, 9, 7), Ok([7, 9]));
    assert_eq!(atomic(SendOpcode::FetchAdd, 4, 1, 0), Err(Syndrome::RemoteInvalidRequest));
}

#[test]
fn a_send_waits_for_a_receive_and_then_gives_up() {
    let mut rig = Rig::open();
    let ((mut sender, mut receiver), region) = (rig.pair(), rig.region());
    rig.post(&mut sender, SendOpcode::Send, &[]);
    assert_eq!(rig.fabric.next_timer(), Some(Duration::from_micros(1280)));
    rig.receive(&mut receiver, region.at(0, 8));
    assert_eq!(rig.poll(&mut sender), None);
    rig.fabric.make_progress();
    rig.completion(&mut sender);

    rig.post(&mut sender, SendOpcode::Send, &[]);
    rig.fabric.make_progress();
    assert_eq!(rig.poll(&mut sender), None);
    rig.fabric.make_progress();
    assert_eq!(rig.poll(&mut sender), Some(Err(Syndrome::RnrRetryExceeded)));
}

#[test]
fn lost_packets_are_retried_up_to_the_limit() {
    for (lost, outcome) in [(2, Ok(())), (3, Err(Syndrome::RetryExceeded))] {
        let mut rig = Rig::open();
        let (mut qp, _) = rig.pair();
        rig.card().lose_packets(lost);
        rig.post(&mut qp, SendOpcode::Write, &[RemoteAddressSegment::ZERO.as_bytes()]);
        (0..lost).for_each(|_| rig.fabric.make_progress());
        assert_eq!(rig.fabric.now(), Duration::from_nanos(4096 << 10) * lost);
        assert_eq!(rig.poll(&mut qp).unwrap().map(drop), outcome);
    }
}

#[test]
fn a_responder_that_expects_another_sequence_number_or_gid_is_silent() {
    let mistakes: [fn(&mut mlx4::hw::qp::QpContext); 2] =
        [|context| context.send_psn = 1.into(), |context| context.path.set_has_grh(true)];
    for mistake in mistakes {
        let mut rig = Rig::open();
        let (mut qp, _) = rig.pair_with(Service::Rc, |qp, _| mistake(&mut qp.context));
        rig.post(&mut qp, SendOpcode::Write, &[RemoteAddressSegment::ZERO.as_bytes()]);
        (0..3).for_each(|_| rig.fabric.make_progress());
        assert_eq!(rig.poll(&mut qp), Some(Err(Syndrome::RetryExceeded)));
    }
}

#[test]
fn a_message_that_is_too_long_fails_both_ends_and_flushes_the_rest() {
    let mut rig = Rig::open();
    let ((mut sender, mut receiver), region) = (rig.pair(), rig.region());
    (0..2).for_each(|_| rig.receive(&mut receiver, region.at(0, 8)));
    let mut send = || rig.perform(&mut sender, SendOpcode::Send, &[region.at(64, 9).as_bytes()]);
    assert_eq!([send(), send()], [Err(Syndrome::RemoteInvalidRequest), Err(Syndrome::Flushed)]);
    assert_eq!(rig.poll(&mut receiver), Some(Err(Syndrome::LocalLength)));
    assert_eq!(rig.poll(&mut receiver), Some(Err(Syndrome::Flushed)));

    rig.receive(&mut receiver, region.at(0, 8));
    rig.fabric.advance(Duration::from_millis(1));
    assert_eq!(rig.poll(&mut receiver), Some(Err(Syndrome::Flushed)));
}

#[test]
fn an_operation_that_the_qp_forbids_is_refused_on_rc_and_dropped_on_uc() {
    let cases = [
        (Service::Rc, Err(Syndrome::RemoteInvalidRequest), QpState::Error),
        (Service::Uc, Ok(()), QpState::ReadyToSend),
    ];
    for (service, outcome, state) in cases {
        let mut rig = Rig::open();
        let (mut qp, peer) =
            rig.pair_with(service, |_, peer| peer.context.set_remote_access(RemoteAccess::READ));
        let region = rig.region();
        let (target, header) = (remote(region, 0), InlineHeader::new(1));
        let segments = [target.as_bytes(), header.as_bytes(), &[1]];
        assert_eq!(rig.perform(&mut qp, SendOpcode::Write, &segments).map(drop), outcome);
        assert_eq!((rig.bytes(region.address, 1), rig.state(&peer)), (vec![0], state));
    }
}

#[test]
fn a_drained_queue_holds_its_work_until_it_is_restarted() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    rig.command(Opcode::Rts2SqdQp, 0, qp.number | NOTIFY_DRAINED, 0).unwrap();
    assert_eq!(rig.events(), [(EventType::SendQueueDrained, qp.number)]);
    rig.post(&mut qp, SendOpcode::Nop, &[]);
    assert_eq!(rig.poll(&mut qp), None);
    rig.send(Opcode::Sqd2RtsQp, 0, qp.number, &QpMailbox::ZERO).unwrap();
    rig.completion(&mut qp);
}

#[test]
fn a_shared_queue_follows_its_list_and_reports_its_limit() {
    for service in [Service::Rc, Service::Xrc] {
        let mut rig = Rig::open();
        let (region, ring, record, srqn) = (rig.region(), rig.pages(1), rig.pages(1), rig.index());
        let (mut sender, mut receiver) = rig.pair_with(service, |_, receiver| {
            receiver.context.set_has_srq(service == Service::Rc);
            receiver.context.set_srqn(srqn);
        });
        let mut srq = SrqContext {
            log_stride: 1,
            cqn: receiver.cq.number.into(),
            pages: rig.list(ring, 1),
            pd: PD.into(),
            record_address: record.into(),
            ..SrqContext::ZERO
        };
        srq.set_log_size(2);
        rig.send(Opcode::Sw2HwSrq, 0, srqn, &srq).unwrap();
        rig.command(Opcode::ArmSrq, 0, srqn, 1).unwrap();
        rig.store(ring, &SrqNextSegment { next_index: 3.into(), ..SrqNextSegment::ZERO });
        [0, 3].into_iter().for_each(|slot| rig.store(ring + 32 * slot + 16, &region.at(slot, 1)));
        rig.store(record, &2u32.to_be_bytes());

        let mut control = ControlSegment::ZERO;
        control.set_remote_srqn(srqn);
        for (slot, events) in [(0, vec![]), (3, vec![(EventType::SrqLimitReached, srqn)])] {
            rig.post_with(
                &mut sender,
                SendOpcode::Send,
                control,
                &[InlineHeader::new(1).as_bytes(), &[7]],
            );
            assert_eq!(rig.completion(&mut receiver).wqe_index, slot);
            assert_eq!(rig.events(), events);
        }
        assert_eq!(rig.bytes(region.address, 4), [7, 0, 0, 7]);
    }
}

/// Has four QPs each write their number to one byte, and returns the numbers as they land.
fn deferred_order(seed: u64) -> Vec<u8> {
    let mut rig = Rig::new(Execution::Deferred { seed });
    rig.add_open_card(Config::default(), layout());
    let region = rig.region();
    for number in 1..=4 {
        let (mut qp, _) = rig.pair();
        let (target, header) = (remote(region, 0), InlineHeader::new(1));
        rig.post(&mut qp, SendOpcode::Write, &[target.as_bytes(), header.as_bytes(), &[number]]);
    }
    assert_eq!(rig.bytes(region.address, 1), [0]);
    std::iter::from_fn(|| rig.fabric.step().then(|| rig.load(region.address))).collect()
}

#[test]
fn deferred_work_runs_when_stepped_in_an_order_that_the_seed_decides() {
    let mut order = deferred_order(1);
    assert_eq!(order, deferred_order(1));
    assert!((2..5).any(|seed| deferred_order(seed) != order));
    order.sort_unstable();
    assert_eq!(order, [1, 2, 3, 4]);
}
