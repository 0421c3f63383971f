//! Counts the calls through the seam, and fails the ones that a case picks.

use spin::Mutex;
use uverbs::command::{Reply, Verb};
use uverbs::sys::{Hook, Injector, Operation, When};
use uverbs::{Errno, Fault};

pub(crate) struct Probe<'a> {
    /// The hook of whoever runs the case.
    outer: &'a dyn Hook,
    faults: Injector,
    counts: Mutex<Counts>,
    /// Pages, mappings and fork marks that have not been given back.
    held: Mutex<isize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    /// Every call, commands included.
    pub(crate) calls: u32,
    pub(crate) commands: u32,
}

impl<'a> Probe<'a> {
    pub(crate) fn new(outer: &'a dyn Hook) -> Self {
        Self { outer, faults: Injector::new(), counts: Mutex::default(), held: Mutex::new(0) }
    }

    /// What passed the seam since the last time this was asked.
    pub(crate) fn take_counts(&self) -> Counts {
        core::mem::take(&mut self.counts.lock())
    }

    pub(crate) fn held(&self) -> isize {
        *self.held.lock()
    }

    /// Fails the next `times` commands of this kind.
    pub(crate) fn fail(&self, verb: Verb, times: u32, errno: Errno) {
        self.faults.fail_only(verb, When::next(times.into()), errno);
    }

    /// Lets `passing` calls of any kind through, and fails the one after.
    pub(crate) fn fail_after(&self, passing: u32, errno: Errno) {
        self.faults.fail(When::after(passing.into()), errno);
    }

    /// Stops failing calls, and says whether it had failed any.
    pub(crate) fn disarm(&self) -> bool {
        self.faults.disarm() != 0
    }
}

impl Hook for Probe<'_> {
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        let mut counts = self.counts.lock();
        counts.calls += 1;
        counts.commands += u32::from(operation.request().is_some());
        self.faults.before(operation).and_then(|()| self.outer.before(operation))
    }

    fn after(&self, operation: &Operation, outcome: Result<Option<&Reply>, Fault>) {
        let acquires = matches!(
            operation,
            Operation::Map(_) | Operation::Allocate(_) | Operation::MarkForFork { .. }
        );
        *self.held.lock() += isize::from(acquires && outcome.is_ok());
        self.outer.after(operation, outcome);
    }

    fn released(&self) {
        *self.held.lock() -= 1;
        self.outer.released();
    }
}
