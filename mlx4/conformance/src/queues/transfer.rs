//! Bytes through each kind of request and payload.

use mlx4::{Done, Inline, QpLimits, Sge};
use uverbs::sys::Syscalls;
use uverbs::{Access, Work};

use super::Bench;
use crate::Outcome;
use crate::loopback::{Loopback, slots};
use crate::pattern::Pattern;

pub(super) fn a_message_fills_a_receive<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    // Longer than any MTU.
    const LEN: usize = 9001;
    let mut source = bench.filled(LEN, Access::empty(), Pattern::Of(1))?;
    let mut sink = bench.pd.allocate(2 * LEN, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    link.queues.receiver(link.far)?.receive(sink.buffer(0..2 * LEN)?, 20)?;
    link.queues.sender(link.near)?.send(source.buffer(0..LEN)?, 10)?;

    let (mut sent, mut received) = (link.next_near()?, link.next_far()?);
    ensure!(
        (sent.id, sent.qp(), sent.done()?, sent.is_receive())
            == (10, link.near.id(), Done::Sent, false)
    );
    ensure!(
        (received.id, received.qp(), received.done()?)
            == (20, link.far.id(), Done::Received { len: LEN as u32 })
    );
    ensure!(some!(sent.take_buffer()).iova() == source.iova());
    let buffer = some!(received.take_buffer());
    ensure!(buffer.len() == LEN && Pattern::Of(1).matches(0, buffer.bytes()?));
    ensure!(link.queues.poll(link.near_cq)?.is_none() && link.queues.poll(link.far_cq)?.is_none());
    Ok(())
}

/// Each is posted alone, so those that fit a register go by BlueFlame.
pub(super) fn inline_data_of_every_size<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    const LARGEST: usize = 912;
    let target = bench.pd.allocate(LARGEST, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut inbox = Some(bench.pd.allocate(LARGEST, Access::LOCAL_WRITE)?.buffer(0..LARGEST)?);
    let limits = QpLimits { send_depth: 2, inline: LARGEST as u32, ..QpLimits::default() };
    let mut link = Loopback::new(&bench.pd, &mut slots, limits)?;
    let mut bytes = [0; LARGEST];
    // Long and short take turns, so that each reuses a slot which the other has written.
    for len in (0..=LARGEST / 2).flat_map(|short| [LARGEST - short, short]) {
        let pattern = Pattern::Of(len as u32);
        pattern.generate(0, &mut bytes[..len]);
        link.queues.sender(link.near)?.write(Inline(&bytes[..len]), &target.remote(), 0)?;
        link.queues.receiver(link.far)?.receive(some!(inbox.take()), 0)?;
        link.queues.sender(link.near)?.send(Inline(&bytes[..len]), 0)?;
        ensure!(
            [link.next_near()?.done()?, link.next_near()?.done()?] == [Done::Written, Done::Sent]
        );
        ensure!(pattern.is_in(&target, 0..len)?);
        let received = inbox.insert(some!(link.next_far()?.take_buffer()));
        ensure!(received.bytes()? == &bytes[..len]);
    }
    Ok(())
}

pub(super) fn raw_ranges_and_empty_messages<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let region = bench.filled(100, Access::LOCAL_WRITE, Pattern::Of(1))?;
    let mut spare = bench.pd.allocate(8, Access::LOCAL_WRITE)?.buffer(0..8)?;
    // SAFETY: the region outlives the queues, and is only read once they are idle.
    let raw = |offset: u64, len| unsafe { Sge::new(region.iova() + offset, len, region.lkey()) };
    let mut slots = slots();
    let limits = QpLimits { send_pieces: 3, receive_pieces: 3, ..QpLimits::default() };
    let mut link = Loopback::new(&bench.pd, &mut slots, limits)?;

    // An empty piece would mean 2 GiB if it were posted as it is.
    link.queues.receiver(link.far)?.receive(&[raw(50, 4), raw(0, 0), raw(54, 40)][..], 1)?;
    link.queues.sender(link.near)?.send(&[raw(0, 10), raw(99, 0), raw(10, 20)][..], 2)?;
    let (mut sent, mut received) = (link.next_near()?, link.next_far()?);
    ensure!(sent.done()? == Done::Sent && sent.take_buffer().is_none());
    ensure!(received.done()? == Done::Received { len: 30 } && received.take_buffer().is_none());
    ensure!(Pattern::Of(1).is_in(&region, 50..80)?);

    spare.set_len(0)?;
    link.queues.receiver(link.far)?.receive((), 3)?;
    link.queues.receiver(link.far)?.receive(raw(0, 0), 4)?;
    link.queues.sender(link.near)?.send((), 5)?;
    link.queues.sender(link.near)?.send(spare, 6)?;
    for id in [3, 4] {
        let received = link.next_far()?;
        ensure!(received.id == id && received.done()? == Done::Received { len: 0 });
    }
    Ok(())
}

pub(super) fn mixed_batches_lap_the_rings<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    const LEN: usize = 70;
    let mut source = bench.pd.allocate(LEN, Access::empty())?;
    let mut sink = bench.pd.allocate(2 * LEN, Access::LOCAL_WRITE)?;
    let target = bench.pd.allocate(LEN, Access::READ_WRITE)?;
    let mut slots = slots();
    let limits =
        QpLimits { send_depth: 3, receive_depth: 2, inline: LEN as u32, ..QpLimits::default() };
    let mut link = Loopback::new(&bench.pd, &mut slots, limits)?;
    for round in 0..100 {
        let (pattern, mut message) = (Pattern::Of(round), [0; LEN]);
        pattern.generate(0, &mut message);
        source.write(0, &message)?;
        link.queues.receiver(link.far)?.receive(sink.buffer(0..LEN)?, round.into())?;
        let mut batch = link.queues.sender(link.near)?;
        batch.write(source.buffer(0..LEN)?, &target.remote(), 1)?;
        batch.read(sink.buffer(LEN..2 * LEN)?, &target.remote(), 2)?;
        batch.send(Inline(&message), Work::signalled(3).fenced())?;
        drop(batch);
        for expected in [(1, Done::Written), (2, Done::Read), (3, Done::Sent)] {
            let completion = link.next_near()?;
            ensure!((completion.id, completion.done()?) == expected);
        }
        ensure!(link.next_far()?.id == round.into());
        ensure!(pattern.is_in(&sink, 0..LEN)? && pattern.is_in(&sink, LEN..2 * LEN)?);
    }
    Ok(())
}
