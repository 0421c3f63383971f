//! Every conformance case, with each call beneath it failing in turn. `bringup` does the same for
//! starting and stopping the card.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use mlx4::hw::command::Status;
use mlx4::native::{CommandInjector, Hook as _, Profile, Verdict};
use mlx4_conformance::Case;
use mlx4_sim::{Config, Model, Options, SimCard, SimPlatform};
use uverbs::command::Reply;
use uverbs::sys::{Hook, Injector, Operation, OperationKind, Syscalls};
use uverbs::{Errno, Fault};

use crate::rig::{File, memory_held, open};

/// Notes whether a command that ends a queue has failed. If that was in a drop, nobody is left to
/// try again, and the queue is knowingly kept until its file closes.
#[derive(Default)]
struct Kept(AtomicBool);

impl Hook for Kept {
    fn after(&self, operation: &Operation, outcome: Result<Option<&Reply>, Fault>) {
        let ends_queue =
            |name: &str| ["close_", "destroy_", "detach_"].iter().any(|p| name.starts_with(p));
        if matches!(operation.kind(), OperationKind::Command(verb) if ends_queue(verb.name())) {
            self.0.fetch_or(outcome.is_err(), Relaxed);
        }
    }
}

/// Everything that can leak beneath the seam.
#[derive(Debug, PartialEq, Eq)]
struct Census {
    driver_slots: usize,
    firmware_objects: usize,
    bytes_and_mapped_pages: (usize, usize),
}

/// A card that is replaced whenever a fault has killed it.
struct Subject {
    config: Config,
    card: SimCard,
    idle: Census,
}

impl Subject {
    fn new(config: Config) -> Self {
        // The model answers at once, or never.
        let command_timeout = Duration::ZERO;
        let profile = Profile { command_timeout, files: 8, ..Profile::SMALLEST };
        let card = open(&Options { card: config.clone(), profile, ..Options::default() });
        Self { idle: census(&card, 0), config, card }
    }

    /// Runs one case, and says whether it had cleaned up before its files closed or had a reason
    /// not to. After that, nothing at all may be left.
    fn run(&mut self, index: usize, hook: &dyn Hook, trial: &str) -> bool {
        let case = cases().nth(index).unwrap();
        let trial = format!("{}, {trial}", case.name);
        let (card, files, kept) = (&self.card, RefCell::new(Vec::new()), Kept::default());
        let open = || card.file().inspect(|file| files.borrow_mut().push(file.share().unwrap()));
        if let Err(failure) = case.survive(&open, &(&kept, hook)) {
            panic!("{trial}: {failure}");
        }
        let tidy = census(card, files.borrow().len()) == self.idle || kept.0.into_inner();
        drop(files);

        let violations = card.platform().model(|card| card.take_violations());
        assert_eq!(violations, [], "{trial}");
        if card.file().is_ok() {
            assert_eq!(census(card, 0), self.idle, "{trial}");
            return tidy;
        }
        let platform = card.platform().clone();
        assert_eq!(memory_held(&platform), self.idle.bytes_and_mapped_pages, "{trial}");
        *self = Self::new(self.config.clone());
        assert_eq!(memory_held(&platform), (0, 0), "{trial}");
        true
    }
}

fn cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    mlx4_conformance::cases().chain(mlx4_conformance::ethernet_cases())
}

fn census(card: &SimCard, open_files: usize) -> Census {
    Census {
        driver_slots: card.slots_in_use() - open_files,
        firmware_objects: card.platform().model(|card| card.objects()),
        bytes_and_mapped_pages: memory_held(card.platform()),
    }
}

/// A run of a case: what to do to the model first, the hook to run under, and the failing call.
type Trial<'a> = &'a mut dyn FnMut(&dyn Fn(&mut Model<'_>), &dyn Hook, u64) -> SimPlatform;

/// `points` makes the trials of one case, and returns how many calls it failed.
fn sweep(what: &str, points: impl Fn(Trial<'_>) -> u64) {
    let (mut subject, mut total) = (Subject::new(Config::default()), 0);
    for (index, Case { name, .. }) in cases::<File>().enumerate() {
        if index == mlx4_conformance::cases::<File>().count() {
            subject = Subject::new(Config::default().ethernet());
        }
        // Exports and forgotten handles last until their file closes, on purpose.
        let is_tidy = subject.run(index, &(), "undisturbed");
        total += points(&mut |prepare, hook, call| {
            let platform = subject.card.platform().clone();
            platform.model(prepare);
            let trial = format!("{what} {call}");
            assert!(subject.run(index, hook, &trial) || !is_tidy, "{name}, {trial}: a leak");
            platform
        });
    }
    let cases = cases::<File>().count() as u64;
    assert!(total > cases, "hardly anything was failed");
    // Past the test harness's capture, so that every run shows the figure.
    let line = format!("fault sweep: {total} points in {cases} cases, each a {what}\n");
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

#[test]
fn each_call_through_the_seam_fails() {
    let faults: Injector = Injector::new();
    sweep("failed call", |trial| {
        faults.sweep(Errno::EIO, |call| drop(trial(&|_| (), &faults, call)))
    });
}

fn sweep_firmware(what: &str, verdict: Verdict) {
    let faults = Arc::new(CommandInjector::new());
    let prepare = |card: &mut Model<'_>| {
        let faults = Arc::clone(&faults);
        card.on_command(move |command| faults.before(command));
    };
    sweep(what, |trial| faults.sweep(verdict, |call| drop(trial(&prepare, &(), call))));
}

#[test]
fn each_firmware_command_is_refused() {
    sweep_firmware("refused firmware command", Status::InternalError.into());
}

#[test]
fn each_firmware_command_hangs() {
    sweep_firmware("hung firmware command", Verdict::Hang);
}

#[test]
fn each_request_for_memory_is_refused() {
    sweep("refused request for memory", |trial| {
        let reached = (0..).take_while(|&granted| {
            let platform = trial(&|card| card.refuse_memory_after(granted), &(), granted as u64);
            !platform.model(|card| card.grant_all_memory())
        });
        reached.count() as u64
    });
}
