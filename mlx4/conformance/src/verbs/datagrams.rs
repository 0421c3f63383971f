//! Unreliable datagrams.

use mlx4::{BufferList, Datagram, Done, Grh, Inline, ListSlot, QpConfig, QpLimits, Sge};
use uverbs::sys::Syscalls;
use uverbs::{Access, ConnectOptions, Error, PostError, QpChange, QpState};

use super::{Bench, Lab, slots, small};
use crate::Outcome;
use crate::pattern::Pattern;

pub(super) fn a_datagram_can_be_answered<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(128, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (client, server) = (lab.qp::<Datagram>(small())?, lab.qp::<Datagram>(small())?);
    let (own, needs_grh) = (lab.endpoint(client)?, bench.context.port(1)?.needs_global_route);
    for global_route in [false, true] {
        let options =
            ConnectOptions { global_route, traffic_class: 0x20, ..ConnectOptions::default() };
        lab.receiver(server)?.receive(sink.buffer(0..64)?, 0)?;
        lab.receiver(client)?.receive(sink.buffer(64..128)?, 1)?;
        let to = lab.destination(client, &lab.endpoint(server)?, &options)?;
        lab.sender(client)?.send_immediate_to(Inline(b"ping"), &to, 7, 0)?;

        let mut request = lab.received()?;
        let source = some!(request.source());
        ensure!(request.qp() == server.id() && request.immediate() == Some(7));
        ensure!(source.qpn == own.qpn.get() && source.has_grh == (global_route || needs_grh));
        let buffer = some!(request.take_buffer());
        let bytes = buffer.bytes()?;
        ensure!(&bytes[Grh::LEN..] == b"ping");
        ensure!(!source.has_grh || source.endpoint(bytes).gid == own.gid);
        let back = lab.destination(server, &source.endpoint(bytes), &options)?;
        lab.sender(server)?.send_to(Inline(b"pong"), &back, 0)?;

        let mut answer = lab.received()?;
        ensure!(answer.qp() == client.id() && some!(answer.source()).pkey_index == Some(0));
        ensure!(&some!(answer.take_buffer()).bytes()?[Grh::LEN..] == b"pong");
        ensure!([lab.sent()?, lab.sent()?] == [Done::Sent; 2]);
    }
    Ok(())
}

pub(super) fn every_size_up_to_the_mtu<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.filled(4097, Access::empty(), Pattern::Of(5))?;
    let mut sink = bench.pd.allocate(Grh::LEN + 4096, Access::LOCAL_WRITE)?;
    let mut message = [0; 170];
    Pattern::Of(5).generate(0, &mut message);
    let (mut room, mut slots) = ([const { ListSlot::new() }; 2], slots());
    let mut lab = Lab::new(bench, &mut slots)?;
    let qp = lab.qp::<Datagram>(QpConfig {
        limits: QpLimits { inline: 170, ..small().limits },
        ..small()
    })?;
    let to = lab.way(qp, qp)?;
    let too_long = source.buffer(0..to.mtu() + 1)?;
    refused!(lab.sender(qp)?.send_to(too_long, &to, 0), Error::Post(PostError::TooLong));
    let (header, payload) = (sink.buffer(0..Grh::LEN)?, sink.buffer(Grh::LEN..Grh::LEN + 4096)?);
    let mut list = BufferList::of(&mut room, [header, payload]);
    // Inline at first, for several laps of the ring, in WQEs of one to four chunks.
    for len in (0..=170).rev().step_by(2).chain([171, to.mtu()]) {
        lab.receiver(qp)?.receive(list, 0)?;
        match message.get(..len) {
            Some(bytes) => lab.sender(qp)?.send_to(Inline(bytes), &to, 0)?,
            None => lab.sender(qp)?.send_to(source.buffer(0..len)?, &to, 0)?,
        }
        ensure!(lab.sent()? == Done::Sent);
        list = some!(lab.received()?.take_list());
        ensure!(list[1].len() == len && Pattern::Of(5).matches(0, list[1].bytes()?));
    }
    Ok(())
}

pub(super) fn a_wrong_qkey_is_dropped<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(64, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (from, to) = (lab.qp::<Datagram>(small())?, lab.qp::<Datagram>(small())?);
    lab.modify_qp(to, &QpChange { qkey: Some(77), ..QpChange::default() })?;
    lab.receiver(to)?.receive(sink.buffer(0..64)?, 0)?;
    let wrong = lab.way(from, to)?;
    let right = wrong.with_qp(lab.endpoint(to)?.qpn.get(), 77);
    lab.sender(from)?.send_immediate_to((), &wrong, 1, 0)?;
    lab.sender(from)?.send_immediate_to((), &right, 2, 0)?;
    ensure!(lab.received()?.immediate() == Some(2));
    Ok(())
}

pub(super) fn a_failed_send_can_be_resumed<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(64, Access::LOCAL_WRITE)?;
    // SAFETY: the card only reads it, and refuses to, since it lies outside the region.
    let outside = unsafe { Sge::new(sink.iova() + 64, 1, sink.lkey()) };
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let qp = lab.qp::<Datagram>(small())?;
    let to = lab.way(qp, qp)?;
    lab.receiver(qp)?.receive(sink.buffer(0..64)?, 0)?;
    lab.sender(qp)?.send_to(outside, &to, 0)?;
    lab.sender(qp)?.send_to((), &to, 1)?;
    fails_with!(lab.sent(), LocalProtection);
    fails_with!(lab.sent(), Flushed);
    ensure!(lab.query_qp(qp)?.state == QpState::SendQueueError);
    lab.resume(qp)?;
    lab.sender(qp)?.send_immediate_to((), &to, 9, 2)?;
    ensure!(lab.sent()? == Done::Sent && lab.received()?.immediate() == Some(9));
    Ok(())
}
