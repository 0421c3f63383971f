//! Completion queues: resizing, notifications and timestamps.

use core::time::Duration;

use mlx4::{Arm, Clock, CqConfig, Qp, Reliable};
use uverbs::sys::Syscalls;
use uverbs::{Error, PostError, Work};

use super::{A_WHILE, Bench, Lab, PATIENCE, slots, small};
use crate::Outcome;

const NOTIFYING: CqConfig =
    CqConfig { capacity: 63, notifications: true, vector: 0, timestamps: false };

impl<S: Syscalls> Lab<'_, '_, S> {
    /// Posts a receive, and the send that takes it.
    fn post_message(&mut self, (near, far): (Qp, Qp), work: impl Into<Work>) -> Result<(), Error> {
        let work = work.into();
        self.receiver(far)?.receive((), work.id)?;
        Ok(self.sender(near)?.send((), work)?)
    }

    fn deliver(&mut self, pair: (Qp, Qp), work: impl Into<Work>) -> Result<(), Error> {
        self.post_message(pair, work)?;
        self.sent().map(drop)
    }
}

pub(super) fn a_resize_keeps_what_waits<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (pair, cq) = (lab.pair::<Reliable>(small())?, lab.receives);
    refused!(lab.resize_cq(cq, 15), Error::OverLimit { .. });
    let mut next = 0;
    for capacity in [31, 31, 1000, 31, 63, 31] {
        // Some are complete, and others may still be under way when the ring changes.
        (next..next + 4).try_for_each(|id| lab.deliver(pair, id))?;
        (next + 4..next + 7).try_for_each(|id| lab.post_message(pair, id))?;
        lab.resize_cq(cq, capacity)?;
        ensure!(lab.cq_capacity(cq)? + 1 == capacity.next_power_of_two());
        (0..3).try_for_each(|_| lab.sent().map(drop))?;
        for id in next..next + 7 {
            let completion = lab.received()?;
            ensure!(completion.id == id && completion.status().is_ok());
        }
        ensure!(lab.poll(cq)?.is_none());
        next += 7;
    }
    Ok(())
}

pub(super) fn a_queue_shrinks_below_what_it_has_seen<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (pair, cq) = (lab.pair::<Reliable>(small())?, lab.receives);
    for id in 0..45 {
        if id == 40 {
            lab.resize_cq(cq, 31)?;
        }
        lab.deliver(pair, id)?;
        ensure!(lab.received()?.id == id);
    }
    Ok(())
}

pub(super) fn an_armed_queue_notifies_once<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::with(bench, &mut slots, &NOTIFYING)?;
    let (pair, cq, silent) = (lab.pair::<Reliable>(small())?, lab.receives, lab.sends);
    refused!(lab.arm(silent, Arm::Any), Error::Post(PostError::NoNotifications));
    // More rounds than the card's two bits of sequence number count.
    for round in 0..6 {
        // Arming late must not miss what came before.
        if round % 2 == 0 {
            lab.arm(cq, Arm::Any)?;
            ensure!(lab.next_notification(A_WHILE)?.is_none());
        }
        lab.deliver(pair, 0)?;
        if round % 2 == 1 {
            lab.arm(cq, Arm::Any)?;
        }
        ensure!(lab.next_notification(PATIENCE)? == Some(cq));
        lab.deliver(pair, 1)?;
        ensure!(lab.next_notification(Duration::ZERO)?.is_none());
        ensure!([lab.received()?.id, lab.received()?.id] == [0, 1]);
    }
    lab.arm(cq, Arm::Solicited)?;
    lab.deliver(pair, 0)?;
    ensure!(lab.next_notification(A_WHILE)?.is_none());
    lab.deliver(pair, Work::signalled(1).solicited())?;
    ensure!(lab.next_notification(PATIENCE)? == Some(cq));

    // A notification goes with its queue.
    lab.arm(cq, Arm::Any)?;
    lab.destroy_qp(pair.0, drop)?;
    lab.destroy_qp(pair.1, drop)?;
    lab.destroy_cq(cq)?;
    ensure!(lab.next_notification(A_WHILE)?.is_none());
    Ok(())
}

pub(super) fn moderation_holds_a_notification_back<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    const PERIOD: Duration = Duration::from_millis(60);
    let mut slots = slots();
    let mut lab = Lab::with(bench, &mut slots, &NOTIFYING)?;
    let (pair, cq) = (lab.pair::<Reliable>(small())?, lab.receives);
    refused!(lab.moderate(cq, 4, Duration::from_millis(66)), Error::OverLimit { .. });
    lab.moderate(cq, 4, PERIOD)?;
    lab.arm(cq, Arm::Any)?;
    let start = bench.context.backend().now();
    lab.deliver(pair, 0)?;
    ensure!(lab.next_notification(PATIENCE)? == Some(cq));
    // The card's clock need not be the host's.
    ensure!(bench.context.backend().now() - start >= PERIOD / 2);
    Ok(())
}

pub(super) fn timestamps_follow_the_clock<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let clock = Clock::new(bench.context)?;
    let mut slots = slots();
    let config = CqConfig { capacity: 63, timestamps: true, ..CqConfig::default() };
    let mut lab = Lab::with(bench, &mut slots, &config)?;
    let pair = lab.pair::<Reliable>(small())?;
    let before = clock.now();
    ensure!(lab.stays_empty(lab.receives));
    lab.post_message(pair, 0)?;
    let stamp = some!(lab.received()?.timestamp());
    ensure!(lab.queues.wait(lab.sends, PATIENCE)?.timestamp().is_none());
    let whole = clock.between(before, clock.now());
    ensure!((A_WHILE / 2..=whole).contains(&clock.between(before, stamp)) && whole < PATIENCE);
    Ok(())
}
