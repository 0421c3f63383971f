//! The plain shapes, each in a loop that is compiled for it. A case times one step of a round.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::card::Card;
use super::plan::{MESSAGE, Plan, Request, Step};
use super::pool::{Buffers, Sges};
use super::{Arena, Side};
use crate::measure::{compare, time};
use crate::report::Row;

/// The requests of a round: few enough that the rings stay in the first-level cache.
pub(super) const REQUESTS: usize = 192;

pub(crate) const CASES: &[Case] = {
    use Batch::{Many, One};
    use Request::{Datagram, Inline, Receive, Write};
    &[
        Case::new("write.1", 4.0, Write, One, Timed::Post),
        Case::new("write.32", 3.0, Write, Many, Timed::Post),
        Case { blueflame: false, ..Case::new("inline.1", 4.0, Inline, One, Timed::Post) },
        Case::new("inline.bf", 4.0, Inline, One, Timed::Post),
        Case::new("inline.32", 4.0, Inline, Many, Timed::Post),
        Case::new("ud.1", 3.5, Datagram, One, Timed::Post),
        Case::new("ud.32", 2.5, Datagram, Many, Timed::Post),
        Case::new("recv.1", 4.0, Receive, One, Timed::Post),
        Case::new("recv.32", 2.0, Receive, Many, Timed::Post),
        Case::new("poll.empty", 2.0, Write, One, Timed::EmptyPoll),
        Case::new("poll.1", 4.0, Write, One, Timed::Poll),
        Case::new("poll.32", 4.0, Write, Many, Timed::Poll),
        Case::new("write+poll", 5.0, Write, One, Timed::WriteAndPoll),
        Case::new("poll.cold.32", 1.7, Write, Many, Timed::ColdPoll),
    ]
};

/// How many requests one call posts, and how many completions one call takes.
#[derive(Clone, Copy)]
pub(super) enum Batch {
    One = 1,
    Many = 32,
}

/// The step that a case times.
#[derive(Clone, Copy)]
enum Timed {
    Post,
    Poll,
    /// Polling completions that are in no cache, as after the card has written them.
    ColdPoll,
    EmptyPoll,
    /// One write and one poll, in turn.
    WriteAndPoll,
}

pub(crate) struct Case {
    name: &'static str,
    target: f64,
    request: Request,
    batch: Batch,
    timed: Timed,
    /// Whether the card offers BlueFlame registers.
    blueflame: bool,
}

/// A contender. Polling returns the sum of one more than each id.
pub(super) trait Tuned: Side {
    /// Posts a round's requests.
    fn post(&mut self, request: Request, batch: Batch) -> Result<()>;

    /// Polls as often as a round's completions need.
    fn poll(&mut self, batch: Batch) -> Result<u64>;

    /// Posts a round's writes one by one, and polls once after each.
    fn write_and_poll(&mut self) -> Result<u64>;
}

impl Case {
    const fn new(
        name: &'static str,
        target: f64,
        request: Request,
        batch: Batch,
        timed: Timed,
    ) -> Self {
        Self { name, target, request, batch, timed, blueflame: true }
    }

    fn round(&self, side: &mut dyn Tuned, card: &mut Card, steps: &[Step]) -> Result<Duration> {
        let Self { request, batch, timed, .. } = *self;
        let mut expected = (1..=REQUESTS as u64).sum();
        let (duration, sum) = match timed {
            Timed::Post | Timed::Poll | Timed::ColdPoll => {
                let (posting, posted) = time(|| side.post(request, batch));
                posted?;
                card.complete(steps);
                if let Timed::ColdPoll = timed {
                    card.flush_completions();
                }
                let (polling, sum) = time(|| side.poll(batch));
                (if let Timed::Post = timed { posting } else { polling }, sum)
            }
            Timed::EmptyPoll => {
                expected = 0;
                time(|| side.poll(batch))
            }
            Timed::WriteAndPoll => {
                // Each poll takes one completion, so none is seen before its write is posted.
                card.complete(steps);
                time(|| side.write_and_poll())
            }
        };
        ensure!(sum? == expected, "a contender lost or invented a completion");
        Ok(duration)
    }
}

impl crate::Case for Case {
    fn name(&self) -> &'static str {
        self.name
    }

    fn run(&self, samples: NonZeroUsize) -> Result<Row> {
        let plan = Plan {
            requests: std::slice::from_ref(&self.request),
            batch: self.batch as usize,
            inline: if self.request == Request::Inline { MESSAGE } else { 0 },
            blueflame: self.blueflame,
            ..Plan::WRITES
        };
        let arena = Arena::new(&plan)?;
        let steps = &arena.inputs.script;
        let costs = arena.with_sides::<Buffers, Sges, _>(|lanes| {
            let (safe, raw, [classic, extended]) = &mut lanes[0];
            let mut sides: [&mut dyn Tuned; 4] = [safe, raw, classic, extended];
            // SAFETY: the sides outlive the cards.
            let mut cards =
                unsafe { arena.cards(0, sides.each_ref().map(|side| side.qp_numbers())) }?;
            let mut each = cards.iter_mut();
            let mut rounds = sides.each_mut().map(|side| {
                let card = each.next().expect("each side has a card");
                move || self.round(*side, card, steps)
            });
            let costs = compare(rounds.each_mut().map(|round| round as _), REQUESTS, samples)?;
            sides.iter_mut().try_for_each(|side| side.post(self.request, self.batch))?;
            Card::check_same(&cards, steps).map(|()| costs)
        })?;
        Ok(super::row(self.name, self.target, costs))
    }
}
