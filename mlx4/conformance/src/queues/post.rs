//! Signalling, back-pressure, and requests that are refused or fail.

use core::time::Duration;

use mlx4::{Context, Done, Inline, QpConfig, QpLimits, Queues};
use uverbs::sys::Syscalls;
use uverbs::{Access, Error, PostError, Slot, Work};

use super::Bench;
use crate::Outcome;
use crate::loopback::{Loopback, PATIENCE, slots};
use crate::pattern::Pattern;

pub(super) fn unsignalled_buffers_come_back_in_order<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.filled(50, Access::empty(), Pattern::Of(1))?;
    let target = bench.pd.allocate(60, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    let mut batch = link.queues.sender(link.near)?;
    for id in 0..5 {
        let start = 10 * id as usize;
        batch.write(
            source.buffer(start..start + 10)?,
            &target.remote().at(10 * id)?,
            Work::unsignalled(id),
        )?;
        // It holds no buffer, so nothing reports it.
        batch.write(Inline(b"-"), &target.remote().at(59)?, Work::unsignalled(99))?;
    }
    batch.write((), &target.remote(), 5)?;
    drop(batch);
    for id in 0..5 {
        let mut returned = link.next_near()?;
        ensure!((returned.id, returned.done()?) == (id, Done::Returned));
        ensure!(some!(returned.take_buffer()).iova() == source.iova() + 10 * id);
    }
    let last = link.next_near()?;
    ensure!((last.id, last.done()?) == (5, Done::Written) && Pattern::Of(1).is_in(&target, 0..50)?);
    Ok(())
}

pub(super) fn a_full_queue_has_a_completion_coming<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut target = bench.pd.allocate(1, Access::READ_WRITE)?;
    let remote = target.remote();
    let mut slots = slots();
    let limits = QpLimits { send_depth: 31, receive_depth: 3, ..QpLimits::default() };
    let mut link = Loopback::new(&bench.pd, &mut slots, limits)?;
    for _ in 0..3 {
        let mut batch = link.queues.sender(link.near)?;
        for id in 0..31 {
            ensure!(u64::from(batch.room()) == 31 - id);
            batch.write(Inline(b"x"), &remote, Work::unsignalled(id))?;
        }
        refused!(batch.write(Inline(b"x"), &remote, 31), Error::Post(PostError::Full));
        drop(batch);
        ensure!(link.next_near()?.id == 30);
    }
    let mut receives = link.queues.receiver(link.far)?;
    for id in 0..3 {
        ensure!(u64::from(receives.room()) == 3 - id);
        receives.receive((), id)?;
    }
    ensure!(
        handed_back!(receives.receive(target.buffer(0..1)?, 3), Error::Post(PostError::Full))
            .capacity()
            == 1
    );
    Ok(())
}

pub(super) fn bad_requests_are_handed_back<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut other_slots = [const { Slot::new() }; 2];
    let other = Context::open((bench.open)()?, &mut other_slots)?;
    let foreign = other.create_pd()?.allocate(8, Access::LOCAL_WRITE)?.buffer(0..8)?;
    let mut read_only = bench.filled(65, Access::empty(), Pattern::Of(1))?;
    let target = bench.pd.allocate(64, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    let limits = link.queues.limits(link.near)?;

    let mut receives = link.queues.receiver(link.far)?;
    let buffer = handed_back!(
        receives.receive(read_only.buffer(0..65)?, 0),
        Error::Post(PostError::NotWritable)
    );
    let foreign = handed_back!(receives.receive(foreign, 0), Error::Post(PostError::ForeignBuffer));
    drop(receives);

    let (mut sender, remote) = (link.queues.sender(link.near)?, target.remote());
    refused!(sender.write(foreign, &remote, 0), Error::Post(PostError::ForeignBuffer));
    let mut buffer =
        handed_back!(sender.write(buffer, &remote, 0), Error::Post(PostError::TooLong));
    buffer.set_len(64)?;
    let buffer = handed_back!(sender.read(buffer, &remote, 0), Error::Post(PostError::NotWritable));
    refused!(
        sender.send(Inline(&[0; 64][..limits.inline as usize + 1]), 0),
        Error::Post(PostError::InlineTooLong)
    );

    ensure!(sender.room() == limits.send_depth);
    sender.write(buffer, &remote, 0)?;
    drop(sender);
    link.next_near()?.status()?;
    ensure!(Pattern::Of(1).is_in(&target, 0..64)?);
    Ok(())
}

pub(super) fn a_failure_flushes_every_buffer<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut region = bench.pd.allocate(100, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    let mut receives = link.queues.receiver(link.far)?;
    receives.receive(region.buffer(0..4)?, 0)?;
    receives.receive(region.buffer(4..20)?, 1)?;
    drop(receives);
    let mut batch = link.queues.sender(link.near)?;
    batch.send(region.buffer(20..25)?, Work::unsignalled(2))?;
    batch.send(region.buffer(25..26)?, Work::unsignalled(3))?;
    drop(batch);

    let ends = [link.next_far()?, link.next_far()?, link.next_near()?, link.next_near()?];
    fails_with!(ends[0].done(), LocalLength);
    fails_with!(ends[1].done(), Flushed);
    fails_with!(ends[2].done(), RemoteInvalidRequest);
    fails_with!(ends[3].done(), Flushed);
    for (id, mut end) in (0..).zip(ends) {
        ensure!(end.id == id && end.is_receive() == (id < 2));
        ensure!(some!(end.take_buffer()).is_empty() == (id < 2));
    }
    region.deregister()?;
    Ok(())
}

pub(super) fn an_empty_wait_times_out<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    refused!(link.queues.wait(link.near_cq, Duration::from_millis(2)), Error::TimedOut(_));
    Ok(())
}

/// The card is told late how far a completion queue is read, which must never overrun it.
pub(super) fn a_completion_queue_fills_from_any_place<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let target = bench.pd.allocate(1, Access::READ_WRITE)?;
    for depth in [1, 4, 6, 7] {
        let mut slots = slots();
        let mut queues = Queues::new(bench.context, &mut slots)?;
        let (cq, clock) = (queues.create_cq(7)?, queues.create_cq(7)?);
        let limits = QpLimits { send_depth: depth, receive_depth: depth, ..QpLimits::default() };
        let qp = queues.create_qp(
            &bench.pd,
            cq,
            &QpConfig { limits, receive_cq: Some(clock), ..QpConfig::default() },
        )?;
        queues.connect(qp, &queues.endpoint(qp)?)?;
        let mut posted = 0;
        for polled in 0..20 {
            while queues.sender(qp)?.room() != 0 {
                queues.receiver(qp)?.receive((), posted)?;
                queues.sender(qp)?.write_immediate((), &target.remote(), 0, posted)?;
                // The receive shows that the write is done, without polling it.
                ensure!(queues.wait(clock, PATIENCE)?.id == posted);
                posted += 1;
            }
            let completion = queues.wait(cq, PATIENCE)?;
            ensure!((completion.id, completion.done()?) == (polled, Done::Written));
        }
    }
    Ok(())
}
