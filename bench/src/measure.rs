//! Interleaved timing.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Result;

/// A sample adds up this many rounds, so that the clock's steps do not show.
const ROUNDS_PER_SAMPLE: u32 = 32;
/// Rounds that bring a contender's code and data back into the caches, after the others have run.
const WARM_UP_ROUNDS: u32 = 4;

/// Runs one round, and returns how long the part that counts took, as [`time`] measures it.
pub(crate) type Round<'a> = &'a mut dyn FnMut() -> Result<Duration>;

/// Nanoseconds for each operation.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub(crate) median: f64,
    /// Half the distance between the quartiles.
    pub(crate) spread: f64,
}

impl Cost {
    pub(crate) fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let [low, median, high] = [1, 2, 3].map(|quarter| samples[samples.len() * quarter / 4]);
        Self { median, spread: (high - low) / 2.0 }
    }
}

pub(crate) fn time<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let start = Instant::now();
    let result = work();
    (start.elapsed(), result)
}

/// Samples the contenders in turn, so that a change in the machine's speed hits all of them.
/// A round of each does `operations`.
pub(crate) fn compare<const N: usize>(
    mut contenders: [Round<'_>; N],
    operations: usize,
    samples: NonZeroUsize,
) -> Result<[Cost; N]> {
    let mut times = [const { Vec::new() }; N];
    let mut clock = Vec::new();
    for _ in 0..samples.get() {
        clock.push(sample(&mut || Ok(time(|| ()).0))?);
        for (round, times) in contenders.iter_mut().zip(&mut times) {
            times.push(sample(round)?);
        }
    }
    let overhead = Cost::of(clock).median;
    let each = |time: f64| (time - overhead) / operations as f64;
    Ok(times.map(|times| Cost::of(times.into_iter().map(each).collect())))
}

/// One sample in `factor`, for a case whose rounds are that much longer.
pub(crate) fn fewer(samples: NonZeroUsize, factor: usize) -> NonZeroUsize {
    NonZeroUsize::new(samples.get() / factor).unwrap_or(NonZeroUsize::MIN)
}

/// The mean nanoseconds of some rounds.
fn sample(round: Round<'_>) -> Result<f64> {
    (0..WARM_UP_ROUNDS).try_for_each(|_| round().map(drop))?;
    let total: Duration = (0..ROUNDS_PER_SAMPLE).map(|_| round()).sum::<Result<_>>()?;
    Ok(total.as_nanos() as f64 / f64::from(ROUNDS_PER_SAMPLE))
}
