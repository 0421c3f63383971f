//! The card's clock and timers. Time passes only when the fabric is told that it has.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use super::Card;
use crate::Host;

#[derive(Default)]
pub(crate) struct Clock {
    last_reading: u64,
}

impl Clock {
    pub(crate) const MHZ: u16 = 427;

    /// No two readings are equal, even if no time has passed between them.
    pub(crate) fn read(&mut self, now: Duration) -> u64 {
        let ticks = now.as_nanos() * u128::from(Self::MHZ) / 1000;
        self.last_reading = (self.last_reading + 1).max(ticks as u64);
        self.last_reading
    }
}

/// Timers are never cancelled: whoever set one checks that it still matters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Timer {
    Command,
    Moderation { cqn: u32 },
    Retry { qpn: u32 },
}

#[derive(Default)]
pub(crate) struct Timers(BinaryHeap<Reverse<(Duration, Timer)>>);

impl Timers {
    pub(crate) fn set(&mut self, deadline: Duration, timer: Timer) {
        self.0.push(Reverse((deadline, timer)));
    }

    pub(crate) fn earliest(&self) -> Option<Duration> {
        self.0.peek().map(|Reverse((deadline, _))| *deadline)
    }

    fn take_due(&mut self, now: Duration) -> Option<Timer> {
        self.earliest().filter(|&deadline| deadline <= now)?;
        self.0.pop().map(|Reverse((_, timer))| timer)
    }
}

impl<H: Host> Card<H> {
    pub(crate) fn advance_to(&mut self, now: Duration) {
        self.now = now;
        while let Some(timer) = self.chip.timers.take_due(now) {
            match timer {
                Timer::Command => self.run_command(),
                Timer::Moderation { cqn } => self.end_moderation(cqn),
                Timer::Retry { qpn } => self.chip.qps.end_wait(qpn, now),
            }
        }
    }
}
