//! Counts the calls through the seam, and fails the ones that a case picks.

use core::ops::Range;

use spin::Mutex;
use uverbs::command::Verb;
use uverbs::sys::{Hook, Operation};
use uverbs::{Errno, Fault};

#[derive(Default)]
pub(crate) struct Probe(Mutex<State>);

#[derive(Default)]
struct State {
    counts: Counts,
    /// Pages, mappings and fork marks that have not been given back.
    held: isize,
    injection: Option<Injection>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    /// Every call, commands included.
    pub(crate) calls: u32,
    pub(crate) commands: u32,
}

struct Injection {
    /// The calls that count; all if `None`.
    verb: Option<Verb>,
    seen: u32,
    failing: Range<u32>,
    errno: Errno,
}

impl Probe {
    /// What passed the seam since the last time this was asked.
    pub(crate) fn take_counts(&self) -> Counts {
        core::mem::take(&mut self.0.lock().counts)
    }

    pub(crate) fn held(&self) -> isize {
        self.0.lock().held
    }

    /// Fails the next `times` commands of this kind.
    pub(crate) fn fail(&self, verb: Verb, times: u32, errno: Errno) {
        self.0.lock().injection =
            Some(Injection { verb: Some(verb), seen: 0, failing: 0..times, errno });
    }

    /// Lets `passing` calls of any kind through, and fails the one after.
    pub(crate) fn fail_after(&self, passing: u32, errno: Errno) {
        self.0.lock().injection =
            Some(Injection { verb: None, seen: 0, failing: passing..passing + 1, errno });
    }

    /// Stops failing calls, and says whether it had failed any.
    pub(crate) fn disarm(&self) -> bool {
        self.0
            .lock()
            .injection
            .take()
            .is_some_and(|injection| injection.seen > injection.failing.start)
    }
}

impl Hook for Probe {
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        let verb = operation.request().map(|request| request.verb());
        let State { counts, injection, .. } = &mut *self.0.lock();
        counts.calls += 1;
        counts.commands += u32::from(verb.is_some());
        match injection {
            Some(injection) if injection.verb.is_none() || injection.verb == verb => {
                injection.seen += 1;
                if injection.failing.contains(&(injection.seen - 1)) {
                    Err(injection.errno.into())
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }

    fn after(&self, operation: &Operation, failure: Option<Fault>) {
        let acquires = matches!(
            operation,
            Operation::Map(_) | Operation::Allocate(_) | Operation::MarkForFork { .. }
        );
        self.0.lock().held += isize::from(acquires && failure.is_none());
    }

    fn released(&self) {
        self.0.lock().held -= 1;
    }
}
