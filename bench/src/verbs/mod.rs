//! Posting and polling, beside libmlx4.
//!
//! There are four contenders: our safe API, our raw layer, and libmlx4 with each of its ways to
//! poll. Each has a card of its own, so all get the same keys and queue pair numbers. In a round it
//! posts requests, whose ids count from 0, [`Card`] writes their completions, and it polls them.
//! Afterwards each posts one more round, and their cards must find the same in their rings.

mod card;
pub(crate) mod libmlx4;
pub(crate) mod ours;
pub(crate) mod plan;
pub(crate) mod pool;
pub(crate) mod tuned;
pub(crate) mod wide;

use std::iter;

use anyhow::Result;
use mlx4::{Context, QueueSlot, Slot};

use self::card::{Card, Rig};
use self::libmlx4::{CqApi, Libmlx4, Origin};
use self::ours::Ours;
use self::plan::{Inputs, Plan, Step};
use self::pool::Family;
use crate::measure::Cost;
use crate::report::Row;
use crate::tap::Tap;

/// A contender.
pub(crate) trait Side {
    fn qp_numbers(&self) -> Vec<u32>;
}

/// A contender that can post any shape.
pub(crate) trait Scripted: Side + Send {
    /// Posts one round's steps, `batch` to a call.
    fn follow(&mut self, steps: &[Step], batch: usize) -> Result<()>;

    /// Polls until the queue is empty, and returns the sum of one more than each id.
    fn drain(&mut self) -> Result<u64>;
}

/// The four contenders of one thread.
type Lane<'c, 't, Safe, Raw> = (
    Ours<'c, Tap<'t>, <Safe as Family>::Pool<'c>>,
    Ours<'c, Tap<'t>, <Raw as Family>::Pool<'c>>,
    [Libmlx4<'c>; 2],
);

/// The contenders' cards, and what they post.
struct Arena {
    rigs: [Rig; 4],
    inputs: Inputs,
    threads: usize,
}

impl Arena {
    fn new(plan: &Plan) -> Result<Self> {
        let rig = || Rig::new(plan);
        Ok(Self {
            rigs: [rig()?, rig()?, rig()?, rig()?],
            inputs: plan.inputs(),
            threads: plan.threads,
        })
    }

    /// Sets the contenders up for `contest`, with a lane for each thread on the same contexts.
    fn with_sides<Safe: Family, Raw: Family, T>(
        &self,
        contest: impl FnOnce(&mut [Lane<'_, '_, Safe, Raw>]) -> Result<T>,
    ) -> Result<T> {
        let (inputs, [safe, raw, classic, extended]) = (&self.inputs, &self.rigs);
        let [mut safe_slots, mut raw_slots] = [const { [const { Slot::new() }; 8] }; 2];
        let safe = Context::open(safe.tap()?, &mut safe_slots)?;
        let raw = Context::open(raw.tap()?, &mut raw_slots)?;
        let (classic, extended) = (classic.tap()?, extended.tap()?);

        let per_side = inputs.shape.qps as usize + 2;
        let mut slots: Vec<_> =
            iter::repeat_with(QueueSlot::new).take(2 * per_side * self.threads).collect();
        let mut lanes: Vec<Lane<Safe, Raw>> = Vec::new();
        for slots in slots.chunks_mut(2 * per_side) {
            let peers = match lanes.last() {
                None => [
                    Libmlx4::new(Origin::Tap(&classic), inputs, CqApi::Classic)?,
                    Libmlx4::new(Origin::Tap(&extended), inputs, CqApi::Extended)?,
                ],
                // SAFETY: the first lane is kept last, so it is dropped last.
                Some((_, _, [classic, extended])) => unsafe {
                    [classic.sibling()?, extended.sibling()?]
                },
            };
            let (safe_slots, raw_slots) = slots.split_at_mut(per_side);
            lanes.insert(
                0,
                (Ours::new(&safe, safe_slots, inputs)?, Ours::new(&raw, raw_slots, inputs)?, peers),
            );
        }
        contest(&mut lanes)
    }

    /// The cards of the contenders in a lane, which have these queue pairs.
    ///
    /// # Safety
    ///
    /// The contenders outlive the result.
    unsafe fn cards(&self, lane: usize, qp_numbers: [Vec<u32>; 4]) -> Result<Vec<Card>> {
        let made = self.threads - 1 - lane;
        // SAFETY: the caller's contract.
        let card =
            |(rig, numbers): (&Rig, _)| unsafe { rig.take_over(made, numbers, &self.inputs.shape) };
        self.rigs.iter().zip(qp_numbers).map(card).collect()
    }
}

fn row(case: &'static str, target: f64, [ours, raw, classic, extended]: [Cost; 4]) -> Row {
    let peer = if extended.median < classic.median { extended } else { classic };
    Row { case, ours, raw: Some(raw), peer, peer_name: "libmlx4", target, note: None }
}
