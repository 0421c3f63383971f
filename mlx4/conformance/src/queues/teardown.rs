//! Destroying queues, and forgetting to.

use mlx4::{BufferList, Inline, ListSlot, QpConfig, QpLimits, Queues};
use uverbs::command::Verb;
use uverbs::sys::Syscalls;
use uverbs::{Access, Errno, Error, PostError};

use super::Bench;
use crate::Outcome;
use crate::loopback::{Loopback, PATIENCE, slots};
use crate::pattern::Pattern;

pub(super) fn a_posted_buffer_holds_its_region<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.pd.allocate(8, Access::empty())?;
    let mut sink = bench.pd.allocate(16, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    link.queues.receiver(link.far)?.receive(sink.buffer(0..8)?, 0)?;
    link.queues.receiver(link.far)?.receive(sink.buffer(8..16)?, 0)?;
    link.queues.sender(link.near)?.send(source.buffer(0..8)?, 0)?;
    let source = handed_back!(source.deregister(), Error::InUse(_));
    link.next_near()?.status()?;
    source.deregister()?;

    refused!(sink.read(8, &mut [0]), Error::InUse(_));
    let sink = handed_back!(sink.deregister(), Error::InUse(_));
    drop(link);
    sink.deregister()?;
    Ok(())
}

pub(super) fn destroy_returns_buffers_and_purges<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.pd.allocate(6, Access::empty())?;
    let mut slots = slots();
    let mut queues = Queues::new(bench.context, &mut slots)?;
    // Receives complete elsewhere, and show that a send is done without polling it.
    let (cq, clock) = (queues.create_cq(7)?, queues.create_cq(7)?);
    let limits = QpLimits { send_depth: 3, receive_depth: 3, ..QpLimits::default() };
    let config = QpConfig { limits, receive_cq: Some(clock), ..QpConfig::default() };
    let kept = queues.create_qp(&bench.pd, cq, &config)?;
    queues.connect(kept, &queues.endpoint(kept)?)?;
    // Each round starts further round the ring, so some purge across its end.
    for _ in 0..5 {
        let doomed = queues.create_qp(&bench.pd, cq, &config)?;
        queues.connect(doomed, &queues.endpoint(doomed)?)?;
        for (id, qp) in (0..).zip([kept, doomed, kept, doomed, doomed, kept]) {
            queues.receiver(qp)?.receive((), 0)?;
            let mut empty = source.buffer(id as usize..id as usize + 1)?;
            empty.set_len(0)?;
            queues.sender(qp)?.send(empty, id)?;
            queues.wait(clock, PATIENCE)?.status()?;
        }
        let mut returned = 0;
        queues.destroy_qp(doomed, |mut end| {
            let iova = end.take_buffer().map(|buffer| buffer.iova());
            returned |= u64::from(iova == Some(source.iova() + end.id)) << end.id
        })?;
        ensure!(returned == 0b01_1010);
        for id in [0, 2, 5] {
            let completion = queues.wait(cq, PATIENCE)?;
            ensure!(completion.id == id && completion.status().is_ok());
        }
        ensure!(queues.poll(cq)?.is_none());
    }
    Ok(())
}

pub(super) fn a_failed_destroy_can_be_repeated<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(8, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    link.queues.receiver(link.far)?.receive(sink.buffer(0..8)?, 0)?;
    bench.probe.fail(Verb::DestroyQp, 1, Errno::EIO);
    refused!(link.queues.destroy_qp(link.far, drop), Error::Command { .. });
    link.queues.sender(link.near)?.send(Inline(b"alive"), 0)?;
    ensure!(some!(link.next_far()?.take_buffer()).bytes()? == b"alive");
    link.queues.destroy_qp(link.far, drop)?;
    bench.probe.fail(Verb::DestroyCq, 1, Errno::EIO);
    refused!(link.queues.destroy_cq(link.far_cq), Error::Command { .. });
    link.queues.destroy_cq(link.far_cq)?;
    ensure!(link.queues.slots_in_use() == 2);
    Ok(())
}

pub(super) fn stale_handles_are_refused<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let (mut slots, mut other_slots) = (slots(), slots());
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    let other = Loopback::new(&bench.pd, &mut other_slots, QpLimits::default())?;
    link.queues.destroy_qp(link.far, drop)?;
    link.queues.destroy_cq(link.far_cq)?;
    // These take the slots that were just freed.
    let cq = link.queues.create_cq(QpConfig::default().completions())?;
    link.queues.create_qp(&bench.pd, cq, &QpConfig::default())?;
    for (qp, cq) in [(link.far, link.far_cq), (other.near, other.near_cq)] {
        refused!(link.queues.sender(qp), Error::Post(PostError::StaleHandle));
        refused!(link.queues.receiver(qp), Error::Post(PostError::StaleHandle));
        refused!(link.queues.poll(cq), Error::Post(PostError::StaleHandle));
        refused!(link.queues.destroy_qp(qp, drop), Error::StaleHandle);
        refused!(link.queues.create_qp(&bench.pd, cq, &QpConfig::default()), Error::StaleHandle);
    }
    Ok(())
}

pub(super) fn a_forgotten_batch_loses_nothing<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.filled(16, Access::empty(), Pattern::Of(1))?;
    let target = bench.pd.allocate(16, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    let mut forgotten = link.queues.sender(link.near)?;
    forgotten.write(source.buffer(0..8)?, &target.remote(), 1)?;
    core::mem::forget(forgotten);
    link.queues.sender(link.near)?.write(source.buffer(8..16)?, &target.remote().at(8)?, 2)?;
    ensure!([link.next_near()?.id, link.next_near()?.id] == [1, 2]);
    ensure!(Pattern::Of(1).is_in(&target, 0..16)?);
    Ok(())
}

pub(super) fn forgotten_receives_are_never_filled<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(8, Access::LOCAL_WRITE)?;
    let (mut room, mut slots) = ([ListSlot::new()], slots());
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    // A list counts at once, with the receives before it. The last is overwritten.
    let mut forgotten = link.queues.receiver(link.far)?;
    forgotten.receive(sink.buffer(0..2)?, 0)?;
    forgotten.receive(BufferList::of(&mut room, [sink.buffer(2..4)?]), 1)?;
    forgotten.receive((), 99)?;
    core::mem::forget(forgotten);
    link.queues.receiver(link.far)?.receive(sink.buffer(4..6)?, 2)?;
    for id in 0..3 {
        link.queues.sender(link.near)?.send(Inline(b"ok"), id)?;
        let mut received = link.next_far()?;
        let buffer = received.take_buffer().or_else(|| received.take_list()?.drain().next());
        ensure!(received.id == id && some!(buffer).iova() == sink.iova() + 2 * id);
    }
    Ok(())
}
