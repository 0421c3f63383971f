//! Choosing which calls fail. The same choice on the same calls always gives the same faults.

use core::num::NonZeroU32;
use core::ops::Range;

use spin::Mutex;

use super::{Hook, Operation, OperationKind};
use crate::Fault;

/// Which of the calls that an [`Injector`] counts are to fail. They count from zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum When {
    /// Those with these numbers.
    Calls(Range<u64>),
    /// Each with a chance of one in `one_in`.
    Randomly {
        /// The same seed picks the same calls.
        seed: u64,
        /// How many calls there are for each that fails, on average.
        one_in: NonZeroU32,
    },
}

impl When {
    /// Every call.
    pub const ALWAYS: Self = Self::Calls(0..u64::MAX);

    /// The call after `passing` others.
    pub const fn after(passing: u64) -> Self {
        Self::Calls(passing..passing.saturating_add(1))
    }

    /// The next `count` calls.
    pub const fn next(count: u64) -> Self {
        Self::Calls(0..count)
    }

    fn is_due(&mut self, call: u64) -> bool {
        match self {
            Self::Calls(failing) => failing.contains(&call),
            Self::Randomly { seed, one_in } => {
                let mut rng = fastrand::Rng::with_seed(*seed);
                let is_due = rng.u32(..) % *one_in == 0;
                *seed = rng.get_seed();
                is_due
            }
        }
    }
}

/// Answers chosen calls of kind `K` with the effect `E`. As it stands, it is a [`Hook`] that fails
/// calls through the seam.
///
/// ```
/// use uverbs::{Errno, command::Verb, sys::{Injector, When}};
///
/// let faults: Injector = Injector::new();
/// faults.fail_only(Verb::RegMr, When::after(2), Errno::ENOMEM);
/// let hit = [(); 4].map(|()| faults.decide(Verb::RegMr).is_some());
/// assert_eq!(hit, [false, false, true, false]);
/// ```
pub struct Injector<K = OperationKind, E = Fault>(Mutex<Option<Rule<K, E>>>);

struct Rule<K, E> {
    kind: Option<K>,
    when: When,
    effect: E,
    seen: u64,
    injected: u64,
}

impl<K: PartialEq, E: Copy> Injector<K, E> {
    /// One that lets everything through.
    pub const fn new() -> Self {
        Self(Mutex::new(None))
    }

    /// Counts every call from now on, and fails those that `when` picks. Replaces the last rule.
    pub fn fail(&self, when: When, effect: impl Into<E>) {
        self.arm(None, when, effect.into());
    }

    /// As [`fail`](Self::fail), but counts only the calls of one kind.
    pub fn fail_only(&self, kind: impl Into<K>, when: When, effect: impl Into<E>) {
        self.arm(Some(kind.into()), when, effect.into());
    }

    fn arm(&self, kind: Option<K>, when: When, effect: E) {
        *self.0.lock() = Some(Rule { kind, when, effect, seen: 0, injected: 0 });
    }

    /// How many calls the rule has failed.
    pub fn injected(&self) -> u64 {
        self.0.lock().as_ref().map_or(0, |rule| rule.injected)
    }

    /// Drops the rule, and says how many calls it failed.
    pub fn disarm(&self) -> u64 {
        self.0.lock().take().map_or(0, |rule| rule.injected)
    }

    /// Counts a call, and gives the effect if that call is to fail.
    pub fn decide(&self, kind: impl Into<K>) -> Option<E> {
        let (kind, mut rule) = (kind.into(), self.0.lock());
        let rule =
            rule.as_mut().filter(|rule| rule.kind.as_ref().is_none_or(|only| *only == kind))?;
        let is_due = rule.when.is_due(rule.seen);
        rule.seen += 1;
        rule.injected += u64::from(is_due);
        is_due.then_some(rule.effect)
    }

    /// Runs `trial` with its first call failing, then with its second, and so on, until a run ends
    /// before its fault. Returns how many calls were failed.
    pub fn sweep(&self, effect: impl Into<E>, mut trial: impl FnMut(u64)) -> u64 {
        let (effect, mut passing) = (effect.into(), 0);
        loop {
            self.fail(When::after(passing), effect);
            trial(passing);
            if self.disarm() == 0 {
                return passing;
            }
            passing += 1;
        }
    }
}

impl<K: PartialEq, E: Copy> Default for Injector<K, E> {
    fn default() -> Self {
        Self::new()
    }
}

impl Hook for Injector {
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        self.decide(operation.kind()).map_or(Ok(()), Err)
    }
}
