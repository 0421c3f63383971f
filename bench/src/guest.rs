//! The cases that need Linux's driver: `cargo xtask bench --guest`. There the CPU is emulated and
//! the card is a model, so only the ratios mean anything.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};
use std::{env, os};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use mlx4::linux::{ForkPolicy, Linux, Options};
use mlx4::{Context, QueueSlot};
use xshell::{Shell, cmd};

use crate::control::{self, CALLS, Call, Population, Space};
use crate::measure::{Cost, compare, fewer};
use crate::report::Row;
use crate::verbs::Scripted;
use crate::verbs::libmlx4::{CqApi, Libmlx4, Origin};
use crate::verbs::ours::Ours;
use crate::verbs::plan::{Plan, Request};
use crate::verbs::pool::Buffers;

const DEVICE: &str = "mlx4_0";
const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) const CASES: &[Case] = &[
    Case("guest.open", None),
    Case("guest.register", Some(Call::Register)),
    Case("guest.rereg", Some(Call::Rereg)),
    Case("guest.import", Some(Call::Import)),
    Case("guest.dereg", Some(Call::Dereg)),
];

/// A call among regions with fork marks, or else the start of a program.
pub(crate) struct Case(&'static str, Option<Call>);

/// Whose start is timed.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Library {
    Ours,
    Libibverbs,
}

/// Finds the card, opens it, registers memory, connects a queue pair to itself and sends on it.
/// Prints the nanoseconds until the first completion. Each run needs a new process.
pub(crate) fn start(library: Library) -> Result<()> {
    let requests = &[Request::Receive, Request::Inline];
    let inputs = &Plan { requests, round: 2, inline: 16, ..Plan::WRITES }.inputs();
    let (mut slots, mut queue_slots) = (control::slots(1), [const { QueueSlot::new() }; 2]);

    mark_in_trace();
    let began = Instant::now();
    let complete = |side: &mut dyn Scripted| {
        side.follow(&inputs.script, 1)?;
        while side.drain()? == 0 {
            ensure!(began.elapsed() < PATIENCE, "the send did not complete");
        }
        let took = began.elapsed();
        mark_in_trace();
        println!("{}", took.as_nanos());
        Ok(())
    };
    match library {
        Library::Ours => {
            let context = Context::open(Linux::open(DEVICE)?, &mut slots)?;
            complete(&mut Ours::<_, Buffers>::new(&context, &mut queue_slots, inputs)?)
        }
        Library::Libibverbs => complete(&mut Libmlx4::new(Origin::Linux, inputs, CqApi::Classic)?),
    }
}

/// Makes a system call that neither library makes.
fn mark_in_trace() {
    let _ = os::unix::process::parent_id();
}

fn by_library(case: &'static str, samples: NonZeroUsize) -> Result<Row> {
    let (sh, program) = (Shell::new()?, &env::current_exe()?);
    let libraries = ["ours", "libibverbs"];
    let mut times = [Vec::new(), Vec::new()];
    // The first run of each only fills the guest's file cache.
    for _ in 0..=fewer(samples, 20).get() {
        for (library, times) in libraries.iter().zip(&mut times) {
            times.push(cmd!(sh, "{program} --start {library}").read()?.parse()?);
        }
    }
    let [ours, peer] = times.map(|mut times| Cost::of(times.split_off(1)));

    let count = |library: &str| {
        let trace = cmd!(sh, "strace -e trace=!clock_gettime {program} --start {library}")
            .ignore_stdout()
            .read_stderr()?;
        let is_mark = |line: &&str| line.starts_with("getppid(");
        let after = trace.lines().skip_while(|line| !is_mark(line)).skip(1);
        anyhow::Ok(after.take_while(|line| !is_mark(line)).count())
    };
    let note =
        Some(format!("{} system calls against {}", count(libraries[0])?, count(libraries[1])?));
    Ok(Row { case, ours, raw: None, peer, peer_name: "libibverbs", target: 2.0, note })
}

/// One size after the other, since all of a process's marks share one table.
fn by_population(case: &'static str, call: Call, samples: NonZeroUsize) -> Result<Row> {
    let cost = |size| {
        let (space, mut slots) = (Space::new(96 << 20), control::slots(size));
        let options = Options { fork: ForkPolicy::Mark, ..Options::default() };
        let context = Context::open(Linux::open_with(DEVICE, options)?, &mut slots)?;
        let mut population = Population::new(&context, &space, size)?;
        let [cost] = compare([&mut || population.round(call)], CALLS, fewer(samples, 60))?;
        anyhow::Ok(cost)
    };
    control::growth(
        case,
        "ours among 100 regions",
        &[("100", cost(100)?), ("10,000", cost(10_000)?)],
    )
}

impl crate::Case for Case {
    fn name(&self) -> &'static str {
        self.0
    }

    fn run(&self, samples: NonZeroUsize) -> Result<Row> {
        self.1.map_or_else(
            || by_library(self.0, samples),
            |call| by_population(self.0, call, samples),
        )
    }
}
