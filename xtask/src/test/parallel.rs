//! Runs tiers side by side, since a guest keeps only one core busy.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::process::{self, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{iter, thread};

use anyhow::{Context, Result, ensure};

use crate::cargo::IN_TIER;
use crate::machine::dependent;

/// Each guest takes a gigabyte.
const MAX_JOBS: usize = 4;

/// Runs each tier in a process of its own, and returns how long it took if it passed. Its output is
/// shown when it ends, or as it comes if it is the only one.
pub(super) fn run(tiers: &[String]) -> Vec<Result<Duration>> {
    let jobs = thread::available_parallelism().map_or(1, |cores| cores.get().min(MAX_JOBS));
    let mut results: Vec<_> = tiers.iter().map(|_| Ok(Duration::ZERO)).collect();
    let waiting = Mutex::new(tiers.iter().zip(&mut results));
    let work = || {
        for (tier, result) in iter::from_fn(|| waiting.lock().ok()?.next()) {
            *result = run_one(tier, jobs > 1 && tiers.len() > 1);
        }
    };
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));
    results
}

fn run_one(tier: &str, buffered: bool) -> Result<Duration> {
    // Not by its path, where a tier's build may have put another xtask.
    let mut command = dependent(format!("/proc/{}/exe", process::id()));
    command.args(["test", tier]).env(IN_TIER, "1").stdin(Stdio::null());
    let log = buffered.then(tempfile::tempfile).transpose()?;
    if let Some(log) = &log {
        command.stdout(log.try_clone()?).stderr(log.try_clone()?);
    }
    println!("==== {tier} starts ====");
    let start = Instant::now();
    let status = command.status().context("cannot start setpriv, of util-linux")?;
    let took = start.elapsed();
    log.map_or(Ok(()), |log| show(tier, log))?;
    ensure!(status.success(), "its output is above");
    Ok(took)
}

fn show(tier: &str, mut log: File) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    writeln!(stdout, "\n==== {tier} ====")?;
    log.rewind()?;
    io::copy(&mut log, &mut stdout).map(drop)
}
