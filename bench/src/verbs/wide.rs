//! Shapes that nothing is tuned for. Every contender reads what to post from a script, and a case
//! times both the posting and the polling.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::card::Card;
use super::plan::{Inputs, Plan, Request};
use super::pool::{BufferLists, Buffers, Family, FreshLists, FreshSges, SgeLists, Sges};
use super::{Arena, Scripted};
use crate::measure::{Cost, compare, fewer, time};
use crate::report::Row;

const TARGET: f64 = 2.0;

/// The rounds that two threads run side by side, for each start of the second.
const SHARED_ROUNDS: u32 = 32;

const WRITES: Plan = Plan::WRITES;

const fn inline(bytes: usize) -> Plan<'static> {
    Plan { requests: &[Request::Inline], inline: bytes, ..WRITES }
}

pub(crate) const CASES: &[Case] = {
    use Request::{Add, Datagram, Immediate, Inline, Read, Send, Shared, Write};
    &[
        Case("wide.qps.1", WRITES),
        Case("wide.qps.64", Plan { qps: 64, ..WRITES }),
        Case("wide.qps.4096", Plan { qps: 4096, ..WRITES }),
        Case("wide.mixed", Plan { requests: &[Write, Send, Read, Inline], inline: 16, ..WRITES }),
        Case("wide.immediate", Plan { requests: &[Immediate], ..WRITES }),
        Case("wide.atomic", Plan { requests: &[Add], ..WRITES }),
        Case("wide.sges.2", Plan { pieces: 2, ..WRITES }),
        Case("wide.sges.4", Plan { pieces: 4, ..WRITES }),
        Case("wide.sges.16", Plan { pieces: 16, ..WRITES }),
        Case("wide.fresh.2", Plan { pieces: 2, fresh_lists: true, ..WRITES }),
        Case("wide.fresh.16", Plan { pieces: 16, fresh_lists: true, ..WRITES }),
        Case("wide.bytes.1", inline(1)),
        Case("wide.bytes.64", inline(64)),
        Case("wide.bytes.200", inline(200)),
        Case("wide.bytes.912", inline(912)),
        Case("wide.batch.2", Plan { batch: 2, ..WRITES }),
        Case("wide.batch.7", Plan { batch: 7, round: 196, ..WRITES }),
        Case("wide.batch.200", Plan { batch: 200, round: 200, ..WRITES }),
        Case("wide.signal.16", Plan { signal_every: 16, ..WRITES }),
        Case("wide.srq", Plan { requests: &[Shared], ..WRITES }),
        Case("wide.ud.1024", Plan { requests: &[Datagram], destinations: 1024, ..WRITES }),
        Case("wide.cqe.32", Plan { small_cqes: true, ..WRITES }),
        Case("wide.threads.2", Plan { threads: 2, ..inline(16) }),
    ]
};

pub(crate) struct Case(&'static str, Plan<'static>);

/// A contender and its card, at some place in the script.
struct Player<'a> {
    side: &'a mut dyn Scripted,
    card: &'a mut Card,
    inputs: &'a Inputs,
    next: usize,
}

impl Player<'_> {
    fn round(&mut self) -> Result<Duration> {
        let Inputs { shape, script, batch, .. } = self.inputs;
        let steps = &script[self.next..][..shape.requests as usize];
        self.next = (self.next + steps.len()) % script.len();

        let (posting, posted) = time(|| self.side.follow(steps, *batch));
        posted?;
        self.card.complete(steps);
        let (polling, polled) = time(|| self.side.drain());
        // Only the safe API reports unsignalled requests, whose buffers it hands back.
        let sum = |all| {
            (1..).zip(steps).filter(|(_, step)| all || step.signalled).map(|(id, _)| id).sum()
        };
        ensure!(
            [sum(false), sum(true)].contains(&polled?),
            "a contender lost or invented a completion"
        );
        Ok(posting + polling)
    }

    /// The mean of some rounds, while `other` does the same on another thread.
    fn round_beside(&mut self, other: &mut Self) -> Result<Duration> {
        let (started, done) = (AtomicBool::new(false), AtomicBool::new(false));
        thread::scope(|scope| {
            let beside = scope.spawn(|| {
                started.store(true, Ordering::Relaxed);
                while !done.load(Ordering::Relaxed) {
                    other.round()?;
                }
                anyhow::Ok(())
            });
            while !started.load(Ordering::Relaxed) {
                thread::yield_now();
            }
            let total: Result<Duration> = (0..SHARED_ROUNDS).map(|_| self.round()).sum();
            done.store(true, Ordering::Relaxed);
            beside.join().expect("a round does not panic")?;
            Ok(total? / SHARED_ROUNDS)
        })
    }
}

fn contest<Safe: Family, Raw: Family>(plan: &Plan, samples: NonZeroUsize) -> Result<[Cost; 4]> {
    let arena = Arena::new(plan)?;
    arena.with_sides::<Safe, Raw, _>(|lanes| {
        let sides = lanes.iter_mut().map(|(safe, raw, [classic, extended])| {
            [safe as &mut dyn Scripted, raw, classic, extended]
        });
        play(&arena, sides.collect(), samples)
    })
}

fn play(
    arena: &Arena,
    mut lanes: Vec<[&mut dyn Scripted; 4]>,
    samples: NonZeroUsize,
) -> Result<[Cost; 4]> {
    let inputs = &arena.inputs;
    let mut cards = Vec::new();
    for (lane, sides) in lanes.iter().enumerate() {
        // SAFETY: the sides outlive the cards.
        cards.push(unsafe { arena.cards(lane, sides.each_ref().map(|side| side.qp_numbers())) }?);
    }
    let mut players = (lanes.iter_mut().flatten().zip(cards.iter_mut().flatten()))
        .map(|(side, card)| Player { side: *side, card, inputs, next: 0 });
    let timed = [(); 4].map(|()| players.next().expect("there is a lane"));
    let mut rounds = timed.map(|mut player| {
        let mut other = players.next();
        move || match &mut other {
            Some(other) => player.round_beside(other),
            None => player.round(),
        }
    });
    let samples = fewer(samples, if arena.threads > 1 { SHARED_ROUNDS as usize } else { 1 });
    let requests = inputs.shape.requests as usize;
    let costs = compare(rounds.each_mut().map(|round| round as _), requests, samples)?;
    let steps = &inputs.script[..requests];
    lanes[0].iter_mut().try_for_each(|side| side.follow(steps, inputs.batch))?;
    Card::check_same(&cards[0], steps).map(|()| costs)
}

impl crate::Case for Case {
    fn name(&self) -> &'static str {
        self.0
    }

    fn run(&self, samples: NonZeroUsize) -> Result<Row> {
        let costs = match self.1.pieces {
            1 => contest::<Buffers, Sges>(&self.1, samples),
            _ if self.1.fresh_lists => contest::<FreshLists, FreshSges>(&self.1, samples),
            _ => contest::<BufferLists, SgeLists>(&self.1, samples),
        };
        Ok(super::row(self.0, TARGET, costs?))
    }
}
