//! The states of a queue pair, and the failures that change them.

use mlx4::{Done, Inline, Reliable, Unreliable};
use uverbs::sys::Syscalls;
use uverbs::{
    Access, ConnectOptions, Error, EventKind, Mtu, PostError, QpChange, QpState, RemoteRegion, Work,
};

use super::{Bench, Lab, PATIENCE, slots, small};
use crate::Outcome;

pub(super) fn a_query_shows_the_connection<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (qp, other) = (lab.qp::<Reliable>(small())?, lab.qp::<Reliable>(small())?);
    let (own, peer) = (lab.endpoint(qp)?, lab.endpoint(other)?);
    let options = ConnectOptions {
        max_mtu: Mtu::Bytes512,
        service_level: 3,
        global_route: true,
        hop_limit: 9,
        traffic_class: 0x40,
        flow_label: 0xabcde,
        timeout: 17,
        retries: 5,
        rnr_retries: 4,
        rnr_timer: 21,
        ..ConnectOptions::default()
    };
    ensure!(lab.query_qp(qp)?.state == QpState::Init);
    lab.accept(qp, &peer, &options)?;
    ensure!(lab.query_qp(qp)?.state == QpState::ReadyToReceive);
    refused!(lab.sender(qp)?.send((), 0), Error::Post(PostError::NotConnected));
    lab.connect_with(qp, &peer, &options)?;

    let status = lab.query_qp(qp)?;
    let (found, dest) = (status.attributes, status.attributes.dest);
    ensure!(status.state == QpState::ReadyToSend && found.path_mtu == Mtu::Bytes512 as u8);
    ensure!(
        [found.dest_qp_num, found.rq_psn, found.sq_psn]
            == [peer.qpn, peer.psn, own.psn].map(|it| it.get())
    );
    ensure!(
        [found.timeout, found.retry_cnt, found.rnr_retry, found.min_rnr_timer] == [17, 5, 4, 21]
    );
    ensure!([dest.sl, dest.hop_limit, dest.traffic_class, dest.port_num] == [3, 9, 0x40, 1]);
    ensure!((dest.dgid, dest.dlid, dest.flow_label) == (peer.gid.0, peer.lid.get(), 0xabcde));
    ensure!(found.qp_access_flags == small().attachment.access.bits());
    Ok(())
}

pub(super) fn a_flush_returns_every_buffer<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut region = bench.pd.allocate(8, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    // The peer has no receive, so the sends wait.
    let (qp, _) = lab.pair::<Reliable>(small())?;
    for id in 0..7 {
        let buffer = region.buffer(id as usize..id as usize + 1)?;
        match id {
            0..3 => lab.receiver(qp)?.receive(buffer, id)?,
            _ => lab.sender(qp)?.send(buffer, Work::unsignalled(id))?,
        }
        // The last send is posted to a queue pair that has failed.
        if id == 5 {
            lab.flush(qp)?;
        }
    }
    for id in 0..7 {
        let mut completion =
            lab.queues.wait(if id < 3 { lab.receives } else { lab.sends }, PATIENCE)?;
        fails_with!(completion.status(), Flushed);
        ensure!(
            completion.id == id && some!(completion.take_buffer()).iova() == region.iova() + id
        );
    }
    ensure!(lab.query_qp(qp)?.state == QpState::Error);
    refused!(lab.resume(qp), Error::Invalid(_));
    Ok(())
}

pub(super) fn a_reset_queue_pair_is_as_new<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(32, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, far) = lab.pair::<Reliable>(small())?;
    let number = lab.endpoint(far)?.qpn;
    for round in 0..3 {
        for id in 0..4 {
            lab.receiver(far)?.receive(sink.buffer(8 * id..8 * id + 8)?, id as u64)?;
        }
        // One receive is polled, one is left complete, and two are never used.
        for _ in 0..2 {
            lab.sender(near)?.send(Inline(&[round]), 0)?;
            ensure!(lab.sent()? == Done::Sent);
        }
        ensure!(some!(lab.received()?.take_buffer()).bytes()? == [round]);
        if round == 1 {
            lab.flush(far)?;
        }
        let mut returned = 0;
        lab.reset(far, |end| returned |= 1 << end.id)?;
        lab.reset(near, |_| returned = 0)?;
        ensure!(returned == 0b1110 && lab.queues.poll(lab.receives)?.is_none());
        ensure!(lab.endpoint(far)?.qpn == number && lab.query_qp(far)?.state == QpState::Init);
        refused!(lab.sender(near)?.send((), 0), Error::Post(PostError::NotConnected));
        lab.couple(near, far)?;
    }
    Ok(())
}

pub(super) fn a_paused_queue_pair_holds_requests<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, far) = lab.pair::<Reliable>(small())?;
    lab.receiver(far)?.receive((), 0)?;
    lab.pause(near)?;
    ensure!(lab.qp_event(EventKind::SendQueueDrained)? == near.id());
    lab.sender(near)?.send((), 0)?;
    ensure!(lab.stays_empty(lab.sends) && lab.query_qp(near)?.state == QpState::SendQueueDrained);
    lab.modify_qp(near, &QpChange { timeout: Some(19), retries: Some(2), ..QpChange::default() })?;
    lab.resume(near)?;
    ensure!(lab.sent()? == Done::Sent);
    let found = lab.query_qp(near)?.attributes;
    ensure!([found.timeout, found.retry_cnt] == [19, 2]);
    Ok(())
}

pub(super) fn changes_follow_the_state<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let target = bench.pd.allocate(8, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, far) = lab.pair::<Reliable>(small())?;
    let idle = lab.qp::<Unreliable>(small())?;
    let none = QpChange::default();
    bench.probe.take_counts();
    refused!(lab.modify_qp(near, &QpChange { timeout: Some(1), ..none }), Error::Invalid(_));
    refused!(lab.modify_qp(near, &QpChange { qkey: Some(1), ..none }), Error::Invalid(_));
    refused!(
        lab.modify_qp(near, &QpChange { rnr_timer: Some(32), ..none }),
        Error::OverLimit { .. }
    );
    refused!(lab.pause(idle), Error::Invalid(_));
    ensure!(bench.probe.take_counts().commands == 0);

    lab.sender(near)?.write(Inline(b"a"), &target.remote(), 0)?;
    ensure!(lab.sent()? == Done::Written);
    lab.modify_qp(far, &QpChange { access: Some(Access::REMOTE_READ), ..none })?;
    lab.sender(near)?.write(Inline(b"b"), &target.remote(), 0)?;
    ensure!(matches!(lab.sent(), Err(Error::Work(_))));
    let mut byte = [0];
    target.read(0, &mut byte)?;
    ensure!(byte == *b"a");
    Ok(())
}

pub(super) fn retries_run_out<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let options = ConnectOptions {
        timeout: 8,
        retries: 2,
        rnr_retries: 2,
        rnr_timer: 1,
        ..ConnectOptions::default()
    };
    let (near, far) = (lab.qp::<Reliable>(small())?, lab.qp::<Reliable>(small())?);
    let peer = lab.endpoint(far)?;
    lab.connect_with(near, &peer, &options)?;
    lab.sender(near)?.send((), 0)?;
    fails_with!(lab.sent(), RetriesExceeded);

    lab.reset(near, drop)?;
    lab.connect_with(near, &peer, &ConnectOptions { timeout: 14, ..options })?;
    let own = lab.endpoint(near)?;
    lab.connect_with(far, &own, &options)?;
    lab.sender(near)?.send((), 0)?;
    fails_with!(lab.sent(), RnrRetriesExceeded);
    ensure!(lab.query_qp(near)?.state == QpState::Error);
    Ok(())
}

pub(super) fn a_responder_reports_events<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let target = bench.pd.allocate(8, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, far) = (lab.qp::<Reliable>(small())?, lab.qp::<Reliable>(small())?);
    let (own, peer) = (lab.endpoint(near)?, lab.endpoint(far)?);
    lab.accept(far, &own, &ConnectOptions::default())?;
    lab.connect(near, &peer)?;
    lab.sender(near)?.write(Inline(b"a"), &target.remote(), 0)?;
    ensure!(lab.qp_event(EventKind::Established)? == far.id());
    let beyond = RemoteRegion::new(target.iova() + 8, 1, target.rkey());
    lab.sender(near)?.write(Inline(b"b"), &beyond, 0)?;
    ensure!(lab.qp_event(EventKind::QpAccessError)? == far.id());
    ensure!(lab.sent()? == Done::Written);
    fails_with!(lab.sent(), RemoteAccess);
    Ok(())
}
