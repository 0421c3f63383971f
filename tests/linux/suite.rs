//! The conformance suite on Linux's mlx4 driver.

use std::sync::atomic::{AtomicU32, Ordering};

use mlx4_conformance::{Case, Open, cases};
use uverbs::command::Request;
use uverbs::linux::{Linux, Options};
use uverbs::sys::{Hook, Hooked, Injector, Operation};
use uverbs::{Errno, Fault};

use crate::card::{CARD, MARK};

pub(crate) fn run<S>(cases: impl Iterator<Item = Case<S>>, open: Open<'_, S>) {
    let outcomes: Vec<_> = cases.map(|case| (case.name, case.run(open))).collect();
    let failures: Vec<_> = (outcomes.iter())
        .filter_map(|(name, outcome)| outcome.err().map(|failure| format!("{name}: {failure}")))
        .collect();
    println!("{} of {} cases passed", outcomes.len() - failures.len(), outcomes.len());
    assert!(failures.is_empty() && !outcomes.is_empty(), "{}", failures.join("\n"));
}

/// Refuses the ioctl that creates a context, as an old kernel does, so that the context uses
/// `write`. Importers cannot, and keep their ioctls.
#[derive(Default)]
struct ForceWrite {
    writes: AtomicU32,
}

impl Hook for ForceWrite {
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        match operation {
            Operation::Ioctl(Request::GetContext(_)) => return Err(Errno::ENOTTY.into()),
            Operation::Write(Request::RegMr(_)) => _ = self.writes.fetch_add(1, Ordering::Relaxed),
            _ => {}
        }
        Ok(())
    }
}

#[test]
#[ignore = "needs the guest"]
fn with_ioctl_framing() {
    run(cases(), &|| Linux::open(CARD));
}

#[test]
#[ignore = "needs the guest"]
fn with_write_framing() {
    let hook = ForceWrite::default();
    run(cases(), &|| Ok(Hooked::new(Linux::open(CARD)?, &hook)));
    assert_ne!(hook.writes.into_inner(), 0, "nothing was registered by write");
}

#[test]
#[ignore = "needs the guest"]
fn with_fork_marks() {
    run(cases(), &|| Linux::open_with(CARD, Options { partial_pages: true, ..MARK }));
}

/// The in-process sweep has every case. These add what only Linux has: descriptors and fork marks.
#[test]
#[ignore = "needs the guest"]
fn each_call_fails_in_turn() {
    let names =
        ["bytes_move_both_ways", "replace_revokes_the_old_key", "a_message_fills_a_receive"];
    let open = || Linux::open_with(CARD, Options { partial_pages: true, ..MARK });
    let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
    let (faults, mut points) = (Injector::new(), 0);
    for case in cases().filter(|case| names.iter().any(|name| case.name.ends_with(name))) {
        case.run(&open).unwrap();
        let before = descriptors();
        points += faults.sweep(Errno::ENOMEM, |call| {
            let outcome = case.survive(&open, &faults).map_err(|failure| failure.to_string());
            assert_eq!((outcome, descriptors()), (Ok(()), before), "{}, call {call}", case.name);
        });
    }
    println!("fault sweep: {points} points");
    assert!(points > 100);
}
