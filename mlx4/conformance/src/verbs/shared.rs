//! Shared receive queues.

use mlx4::{BufferList, Datagram, Done, Grh, Inline, ListSlot, QpConfig, Reliable, Srq, SrqConfig};
use uverbs::sys::Syscalls;
use uverbs::{Access, Error, EventKind, PostError};

use super::{A_WHILE, Bench, Lab, slots, small};
use crate::Outcome;

impl<S: Syscalls> Lab<'_, '_, S> {
    pub(super) fn srq(&mut self, config: SrqConfig) -> Result<Srq, Error> {
        self.queues.create_srq(&self.bench.pd, self.receives, &config)
    }
}

fn depth(depth: u32) -> SrqConfig {
    SrqConfig { depth, ..SrqConfig::default() }
}

fn sharing(srq: Srq) -> QpConfig {
    QpConfig { shared_receives: Some(srq), ..small() }
}

pub(super) fn receives_are_shared_and_recycled<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(3 * 64, Access::LOCAL_WRITE)?;
    let (mut room, mut slots) = ([const { [const { ListSlot::new() }; 2] }; 3], slots());
    let mut lab = Lab::new(bench, &mut slots)?;
    let srq = lab.srq(SrqConfig { pieces: 2, ..depth(3) })?;
    let pairs = [lab.pair::<Reliable>(sharing(srq))?, lab.pair(sharing(srq))?];
    let datagrams = lab.qp::<Datagram>(sharing(srq))?;
    let to = lab.way(datagrams, datagrams)?;
    refused!(lab.receiver(datagrams)?.receive((), 0), Error::Post(PostError::WrongReceiver));
    for (id, room) in room.iter_mut().enumerate() {
        let list = [sink.buffer(64 * id..64 * id + 2)?, sink.buffer(64 * id + 2..64 * id + 64)?];
        let list = BufferList::of(room, list);
        lab.shared_receiver(srq)?.receive(list, id as u64)?;
    }
    refused!(lab.shared_receiver(srq)?.receive((), 0), Error::Post(PostError::Full));
    for turn in 0..20_u8 {
        let message = Inline(&[1, 2, 3, turn]);
        let (qp, skipped) = match pairs.get(usize::from(turn) * 7 % 5 / 2) {
            Some(&(near, far)) => lab.sender(near)?.send(message, 0).map(|()| (far.id(), 0))?,
            None => lab
                .sender(datagrams)?
                .send_to(message, &to, 0)
                .map(|()| (datagrams.id(), Grh::LEN))?,
        };
        lab.sent()?;
        let mut received = lab.received()?;
        ensure!(received.done()? == Done::Received { len: skipped as u32 + 4 });
        ensure!((received.qp(), received.id) == (qp, u64::from(turn % 3)));
        let list = some!(received.take_list());
        ensure!(list[0].len() == 2 && list[1].bytes()?[skipped..] == [3, turn]);
        lab.shared_receiver(srq)?.receive(list, received.id)?;
    }
    Ok(())
}

pub(super) fn a_limit_raises_one_event<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let srq = lab.srq(depth(5))?;
    let (near, _) = lab.pair::<Reliable>(sharing(srq))?;
    (0..5).try_for_each(|id| Ok::<_, Error>(lab.shared_receiver(srq)?.receive((), id)?))?;
    refused!(lab.arm_srq(srq, 6), Error::OverLimit { .. });
    lab.arm_srq(srq, 3)?;
    for left in (0..5).rev() {
        lab.sender(near)?.send((), 0)?;
        lab.received()?.status()?;
        if left == 2 {
            ensure!(Srq::of(lab.event(EventKind::SrqLimitReached)?) == Some(srq));
        }
        ensure!(lab.query_srq(srq)?.limit == if left > 2 { 3 } else { 0 });
    }
    ensure!(bench.context.next_event(A_WHILE)?.is_none());
    Ok(())
}

pub(super) fn a_queue_pair_leaves_without_losing_buffers<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let mut sink = bench.pd.allocate(6, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let srq = lab.srq(depth(6))?;
    let (doomed, kept) = (lab.pair::<Reliable>(sharing(srq))?, lab.pair::<Reliable>(sharing(srq))?);
    for id in 0..6 {
        lab.shared_receiver(srq)?.receive(sink.buffer(id..id + 1)?, id as u64)?;
    }
    for (near, _) in [doomed, kept, doomed, kept] {
        lab.sender(near)?.send(Inline(b"x"), 0)?;
        lab.sent()?;
    }
    lab.flush(doomed.1)?;
    ensure!(lab.qp_event(EventKind::LastReceiveTaken)? == doomed.1.id());
    let mut returned = 0;
    lab.destroy_qp(doomed.1, |end| returned |= 1 << end.id)?;
    ensure!(returned == 0b101 && [lab.received()?.id, lab.received()?.id] == [1, 3]);

    // The slots came back out of order, and the card must follow the list all the same.
    (6..10).try_for_each(|id| Ok::<_, Error>(lab.shared_receiver(srq)?.receive((), id)?))?;
    for id in 4..10 {
        lab.sender(kept.0)?.send((), 0)?;
        ensure!(lab.sent()? == Done::Sent && lab.received()?.id == id);
    }
    lab.shared_receiver(srq)?.receive(sink.buffer(0..1)?, 10)?;
    refused!(lab.destroy_srq(srq, drop), Error::InUse(_));
    lab.destroy_qp(kept.1, drop)?;
    lab.destroy_srq(srq, |end| returned = end.id)?;
    ensure!(returned == 10);
    refused!(lab.shared_receiver(srq), Error::Post(PostError::StaleHandle));
    Ok(())
}

pub(super) fn a_shared_queue_cannot_overbook<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (sends, receives) = (lab.sends, lab.receives);
    refused!(lab.srq(depth(64)), Error::OverLimit { .. });
    let srq = lab.srq(depth(63))?;
    refused!(lab.qp::<Reliable>(small()), Error::OverLimit { .. });
    refused!(lab.resize_cq(receives, 31), Error::OverLimit { .. });
    let elsewhere = QpConfig { receive_cq: Some(sends), ..sharing(srq) };
    refused!(lab.create_qp(&bench.pd, sends, &elsewhere), Error::Invalid(_));
    refused!(lab.destroy_cq(receives), Error::InUse(_));
    // Its users need no more room.
    lab.qp::<Reliable>(sharing(srq))?;
    lab.qp::<Datagram>(sharing(srq))?;
    Ok(())
}
