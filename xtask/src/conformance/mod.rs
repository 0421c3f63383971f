//! `cargo xtask conformance`: rdma-core's Python suite, as Debian ships it, on the card model.

mod skips;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::{fmt, io, thread};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Deserializer, Value};
use xshell::{Shell, cmd};

use self::skips::Reason;
use crate::debian;
use crate::guest::{Guest, Kernel};

/// rdma-core's Python suite and the bindings that it is written on.
pub(crate) const PACKAGES: &[&str] = &["python3-pyverbs", "rdma-core"];
const SUITE: &str = "/usr/share/doc/rdma-core/tests";
const PYTHON: &str = "/usr/bin/python3";
/// Fewer passes than this mean that the suite did not really run.
const MIN_PASSED: usize = 70;
/// The tests of memory windows, which may not be skipped for any reason.
const WINDOW_TESTS: &str = "test_mr.MWTest.";

/// The connection manager's tests need its module and an IP address.
const ETHERNET_SETUP: &str = "modprobe rdma_ucm && ip address add 192.0.2.1/24 dev eth0";

/// A test's verdict. Of the verdicts in the two port modes, the greater one counts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    Skipped(Reason),
    Passed,
    Failed,
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: usize,
    skipped: BTreeMap<Reason, usize>,
}

impl Tally {
    fn add(&mut self, verdict: Verdict) {
        *match verdict {
            Verdict::Passed => &mut self.passed,
            Verdict::Failed => &mut self.failed,
            Verdict::Skipped(reason) => self.skipped.entry(reason).or_default(),
        } += 1;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let skipped: usize = self.skipped.values().sum();
        write!(f, "{} passed, {} failed, {skipped} skipped", self.passed, self.failed)
    }
}

/// Runs the suite with InfiniBand ports and with Ethernet ports, and prints the tally.
pub(crate) fn run(kernel: Kernel) -> Result<()> {
    debian::require(PACKAGES)?;
    let infiniband = Guest { kernel, ..Guest::default() };
    infiniband.prepare()?;
    // Flow rules need device-managed steering. The other guest covers the group table.
    let parameters = vec!["mlx4_core.log_num_mgm_entry_size=-1".to_owned()];
    let ethernet = Guest { ethernet: true, parameters, ..infiniband.clone() };
    let directory = tempfile::tempdir()?;
    let suite = &directory.path().join("tests");
    unpack(suite)?;

    let modes = [("InfiniBand", infiniband, "true"), ("Ethernet", ethernet, ETHERNET_SETUP)];
    let reports = thread::scope(|scope| {
        let runs =
            modes.each_ref().map(|(_, guest, setup)| scope.spawn(|| boot(guest, setup, suite)));
        runs.map(|run| run.join().unwrap_or_else(|_| Err(anyhow!("the guest's thread panicked"))))
    });

    let mut overall = BTreeMap::new();
    for ((mode, ..), records) in modes.iter().zip(reports) {
        let mut tally = Tally::default();
        for record in records.with_context(|| format!("with {mode} ports"))? {
            let test = record["test"].as_str().context("a verdict names no test")?;
            let verdict = judge(&record).unwrap_or_else(|problem| {
                println!("FAILED with {mode} ports: {test}\n{problem}");
                Verdict::Failed
            });
            tally.add(verdict);
            let greatest = overall.entry(test.to_owned()).or_insert(verdict);
            *greatest = verdict.max(*greatest);
        }
        println!("{mode} ports: {tally}");
    }

    let windows = Vec::from_iter(overall.iter().filter(|(test, _)| test.starts_with(WINDOW_TESTS)));
    let passed = windows.iter().filter(|(_, verdict)| **verdict == Verdict::Passed).count();
    println!("Memory windows: {passed} of {} passed", windows.len());
    ensure!(passed != 0 && passed == windows.len(), "not every memory-window test passed");

    let mut tally = Tally::default();
    overall.into_values().for_each(|verdict| tally.add(verdict));
    println!("Skipped in both modes, as on a real ConnectX-3:");
    for (reason, count) in &tally.skipped {
        println!("{count:5}  {reason}");
    }
    println!("{tally}");
    ensure!(tally.failed == 0, "rdma-core's suite failed");
    ensure!(tally.passed >= MIN_PASSED, "fewer than {MIN_PASSED} tests passed");
    Ok(())
}

/// Copies the suite, which Debian partly compresses, and compiles it on the faster CPU.
fn unpack(suite: &Path) -> Result<()> {
    let sh = Shell::new()?;
    cmd!(sh, "cp -r {SUITE} {suite}").quiet().run()?;
    cmd!(sh, "gunzip -r {suite}").quiet().run()?;
    cmd!(sh, "{PYTHON} -m compileall -q {suite}").quiet().run()?;
    Ok(())
}

/// Runs the suite in `guest`, and returns the runner's records.
fn boot(guest: &Guest, setup: &str, suite: &Path) -> Result<Vec<Value>> {
    // Unless it is given a GID, the suite starts two processes for each one, before each test.
    let script = format!(r#"{setup} && cd "$1" && exec {PYTHON} -c "$2" --dev mlx4_0 --gid 0"#);
    let [shell, option, script, name, runner] =
        ["sh", "-c", &script, "conformance", include_str!("runner.py")].map(OsStr::new);
    let mut report = Vec::new();
    let command = [shell, option, script, name, suite.as_os_str(), runner];
    let status = guest.run(&command, &mut report, &mut io::stderr())?;
    ensure!(status == 0, "the suite's runner ended with status {status}");
    Ok(Deserializer::from_slice(&report).into_iter().collect::<Result<_, _>>()?)
}

/// A skip that a real card would not share is a failure too.
fn judge(record: &Value) -> Result<Verdict, String> {
    if let Some(trace) = record["failed"].as_str() {
        return Err(trace.to_owned());
    }
    let Some(message) = record["skipped"].as_str() else { return Ok(Verdict::Passed) };
    let reason = Reason::of(message).ok_or(format!("skipped for no known reason: {message}"))?;
    Ok(Verdict::Skipped(reason))
}
