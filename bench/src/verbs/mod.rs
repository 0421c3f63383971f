//! Posting and polling, beside libmlx4.
//!
//! Each contender has a card of its own, so all get the same keys and queue pair numbers. In a
//! round it posts [`REQUESTS`] signalled requests, [`Card`] writes their completions, and it polls
//! them. A case times one of those steps. Afterwards all contenders' rings must be equal.

mod card;
mod libmlx4;
mod ours;

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::{Result, ensure};
use mlx4::{Context, QueueSlot, Slot};

use self::card::{Card, Rig};
use self::libmlx4::{CqApi, Libmlx4};
use self::ours::{Buffers, Ours, Sges};
use crate::measure::{compare, time};
use crate::report::Row;

/// The requests of a round: few enough that the rings stay in the first-level cache.
const REQUESTS: usize = 192;
/// The bytes in each.
const MESSAGE: usize = 32;
const RKEY: u32 = 0x1234_5678;

pub(crate) const CASES: &[Case] = {
    use Batch::{Many, One};
    use Request::{Inline, Receive, Write};
    &[
        Case::new("write.1", 4.0, Write, One, Timed::Post),
        Case::new("write.32", 3.0, Write, Many, Timed::Post),
        Case { blueflame: false, ..Case::new("inline.1", 4.0, Inline, One, Timed::Post) },
        Case::new("inline.bf", 4.0, Inline, One, Timed::Post),
        Case::new("inline.32", 4.0, Inline, Many, Timed::Post),
        Case::new("recv.1", 4.0, Receive, One, Timed::Post),
        Case::new("recv.32", 2.0, Receive, Many, Timed::Post),
        Case::new("poll.empty", 2.0, Write, One, Timed::EmptyPoll),
        Case::new("poll.1", 4.0, Write, One, Timed::Poll),
        Case::new("poll.32", 4.0, Write, Many, Timed::Poll),
        Case::new("write+poll", 5.0, Write, One, Timed::WriteAndPoll),
        Case::new("poll.cold.32", 1.7, Write, Many, Timed::ColdPoll),
    ]
};

/// What is posted. `libmlx4.c` has the same list.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
enum Request {
    /// An RDMA write of one piece.
    Write,
    /// A send of inline data.
    Inline,
    /// A receive into one piece.
    Receive,
}

/// How many requests one call posts, and how many completions one call takes.
#[derive(Clone, Copy)]
enum Batch {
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

/// What every contender sets up. `libmlx4.c` has the same struct.
#[derive(Clone, Copy)]
#[repr(C)]
struct Shape {
    requests: u32,
    /// Of both queues. A little more than a round, so that no round meets a full queue.
    depth: u32,
    message: u32,
    inline_limit: u32,
    /// Of the one region, which has a piece for each request.
    iova: u64,
}

/// What the contenders post, from memory that the compiler knows nothing about.
struct Inputs {
    shape: Shape,
    /// The remote address of each write.
    targets: [u64; REQUESTS],
    inline_data: [[u8; MESSAGE]; REQUESTS],
}

/// A contender. Request `n` of a round has id `n`. Polling returns the sum of one more than each id.
trait Side {
    fn qp_number(&self) -> u32;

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

    fn inputs(&self) -> Inputs {
        let (requests, message) = (REQUESTS as u32, MESSAGE as u32);
        let inline_limit = if self.request == Request::Inline { message } else { 0 };
        black_box(Inputs {
            shape: Shape { requests, depth: requests + 8, message, inline_limit, iova: 1 << 32 },
            targets: std::array::from_fn(|id| (7 << 40) + 4096 * id as u64),
            inline_data: std::array::from_fn(|id| std::array::from_fn(|at| (id + at) as u8)),
        })
    }

    fn round(&self, side: &mut dyn Side, card: &mut Card) -> Result<Duration> {
        let Self { request, batch, timed, .. } = *self;
        let mut expected = (1..=REQUESTS as u64).sum();
        let (duration, sum) = match timed {
            Timed::Post | Timed::Poll | Timed::ColdPoll => {
                let (posting, posted) = time(|| side.post(request, batch));
                posted?;
                card.complete_round(request);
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
                card.complete_round(request);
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
        let inputs = &self.inputs();
        let rig = || Rig::new(self.blueflame);
        let rigs = [rig()?, rig()?, rig()?, rig()?];

        let [mut safe_slots, mut raw_slots] = [const { [const { Slot::new() }; 4] }; 2];
        let [mut safe_queues, mut raw_queues] = [const { [const { QueueSlot::new() }; 2] }; 2];
        let safe_context = Context::open(rigs[0].tap()?, &mut safe_slots)?;
        let raw_context = Context::open(rigs[1].tap()?, &mut raw_slots)?;
        let sides: [&mut dyn Side; 4] = [
            &mut Ours::<Buffers>::new(&safe_context, &mut safe_queues, inputs)?,
            &mut Ours::<Sges>::new(&raw_context, &mut raw_queues, inputs)?,
            &mut Libmlx4::new(rigs[2].tap()?, inputs, self, CqApi::Classic)?,
            &mut Libmlx4::new(rigs[3].tap()?, inputs, self, CqApi::Extended)?,
        ];

        let mut cards = Vec::new();
        for (rig, side) in rigs.iter().zip(&sides) {
            // SAFETY: the side has made its queues on this rig, and outlives `cards`.
            cards.push(unsafe { rig.take_over(side.qp_number(), &inputs.shape) }?);
        }
        let mut contenders = cards.iter_mut();
        let mut rounds = sides.map(|side| {
            let card = contenders.next().expect("each side has a card");
            move || self.round(side, card)
        });
        let [ours, raw, classic, extended] =
            compare(rounds.each_mut().map(|round| round as _), REQUESTS, samples)?;
        cards.iter().try_for_each(|card| card.check_same_as(&cards[2]))?;

        let peer = if extended.median < classic.median { extended } else { classic };
        Ok(Row { case: self.name, ours, raw, peer, peer_name: "libmlx4", target: self.target })
    }
}
