//! Extended reliable connections.

use mlx4::{Done, Inline, Sharing, SrqConfig, XrcSend};
use uverbs::sys::Syscalls;
use uverbs::{Access, Attachment, Error, PostError, QpState};

use super::{Bench, Lab, slots, small};
use crate::Outcome;
use crate::pattern::Pattern;

pub(super) fn one_connection_reaches_every_queue<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(16, Access::LOCAL_WRITE)?;
    let mut copy = bench.pd.allocate(8, Access::LOCAL_WRITE)?;
    let target = bench.filled(8, Access::READ_WRITE, Pattern::Of(6))?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (domain, other) =
        (lab.open_xrc_domain(Sharing::Private)?, lab.open_xrc_domain(Sharing::Private)?);
    let mut srq_in = |domain| {
        let srq = lab.srq(SrqConfig { depth: 2, pieces: 1, xrc_domain: Some(domain) })?;
        lab.query_srq(srq).map(|status| (srq, status.number))
    };
    let (queues, (_, outsider)) = ([srq_in(domain)?, srq_in(domain)?], srq_in(other)?);
    let (near, far) =
        (lab.qp::<XrcSend>(small())?, lab.create_xrc_qp(domain, &Attachment::default())?);
    lab.couple(near, far)?;
    refused!(lab.sender(near)?.send((), 0), Error::Post(PostError::NoTarget));
    refused!(lab.close_xrc_domain(domain), Error::InUse(_));

    for (id, (srq, _)) in queues.into_iter().enumerate() {
        lab.shared_receiver(srq)?.receive(sink.buffer(8 * id..8 * id + 8)?, id as u64)?;
    }
    lab.sender(near)?.to(queues[1].1).send(Inline(b"second"), 0)?;
    let mut completion = lab.received()?;
    ensure!((completion.id, completion.qp()) == (1, far.id()));
    ensure!(some!(completion.take_buffer()).bytes()? == b"second" && lab.sent()? == Done::Sent);
    lab.sender(near)?.to(queues[0].1).read(copy.buffer(0..8)?, &target.remote(), 0)?;
    ensure!(lab.sent()? == Done::Read && Pattern::Of(6).is_in(&copy, 0..8)?);

    // A queue that goes takes its waiting completion along.
    lab.sender(near)?.to(queues[0].1).send(Inline(b"first"), 0)?;
    lab.sent()?;
    let mut returned = None;
    lab.destroy_srq(queues[0].0, |end| returned = Some(end.id))?;
    ensure!(returned == Some(0) && lab.queues.poll(lab.receives)?.is_none());
    lab.sender(near)?.to(outsider).send((), 0)?;
    fails_with!(lab.sent(), RemoteInvalidRequest);
    Ok(())
}

pub(super) fn a_queue_pair_lives_while_it_is_open<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (domain, other) =
        (lab.open_xrc_domain(Sharing::Private)?, lab.open_xrc_domain(Sharing::Private)?);
    let srq = lab.srq(SrqConfig { depth: 1, pieces: 1, xrc_domain: Some(domain) })?;
    let (near, first) =
        (lab.qp::<XrcSend>(small())?, lab.create_xrc_qp(domain, &Attachment::default())?);
    lab.couple(near, first)?;
    let (qpn, number) = (lab.endpoint(first)?.qpn.get(), lab.query_srq(srq)?.number);
    refused!(lab.open_xrc_qp(other, qpn), Error::Command { .. });
    let second = lab.open_xrc_qp(domain, qpn)?;
    lab.destroy_qp(first, drop)?;

    ensure!(lab.query_qp(second)?.state == QpState::ReadyToSend);
    lab.shared_receiver(srq)?.receive((), 0)?;
    lab.sender(near)?.to(number).send_immediate((), 5, 0)?;
    ensure!(lab.received()?.immediate() == Some(5));
    lab.destroy_qp(second, drop)?;
    refused!(lab.open_xrc_qp(domain, qpn), Error::Command { .. });
    lab.destroy_srq(srq, drop)?;
    Ok(lab.close_xrc_domain(domain)?)
}
