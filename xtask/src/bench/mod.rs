//! `cargo xtask bench`: builds and runs the package `bench`.

mod dpdk;
mod publish;

use std::ffi::OsString;
use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;
use xshell::{Shell, cmd};

use crate::guest::Guest;
use crate::{cargo, debian};

/// The peers, a compiler for their side of the benchmarks, and a counter of system calls.
pub(crate) const PACKAGES: &[&str] = &[
    "gcc",
    "ibverbs-providers",
    "libbsd-dev",
    "libc6-dev",
    "libibverbs-dev",
    "librte-mempool-ring23",
    "librte-net-mlx4-23",
    "libucx-dev",
    "strace",
];

/// What to time.
#[derive(Args, Default)]
#[group(skip)]
pub(crate) struct Bench {
    /// Run only the cases whose names contain this
    filter: Option<String>,
    /// Print one JSON object for each case
    #[arg(long)]
    json: bool,
    /// How many samples each median is taken from [default: 301]
    #[arg(long)]
    samples: Option<NonZeroUsize>,
    /// Run the cases that need Linux's driver instead, in a guest
    #[arg(long)]
    guest: bool,
    /// Run all cases of both kinds, and rewrite the results and the chart under docs/
    #[arg(long, conflicts_with_all = ["filter", "json", "guest"])]
    publish: bool,
}

impl Bench {
    /// Builds the benchmarks, runs them and returns their status.
    pub(crate) fn run(&self) -> Result<u8> {
        let program = Self::build()?;
        if !self.publish {
            return self.execute(&program, &mut io::stdout());
        }
        let mut rows = Vec::new();
        for guest in [false, true] {
            let part = Self { json: true, guest, samples: self.samples, ..Self::default() };
            ensure!(part.execute(&program, &mut rows)? == 0, "a benchmark failed");
        }
        publish::write(&rows).map(|()| 0)
    }

    /// Takes one sample of each case, from the build that the tests use, and runs the differential
    /// test. Its times mean nothing.
    pub(crate) fn check() -> Result<()> {
        let program = cargo::build_tested(&["--features=bench/peers", "--bin=bench"], "bench")?;
        cargo::run(&["test", "--package=bench", "--features=peers"])?;
        let samples = Some(NonZeroUsize::MIN);
        // The guest's other cases share their code with the host's, and would take a minute.
        let in_guest =
            Self { samples, guest: true, filter: Some("open".into()), ..Self::default() };
        for part in [Self { samples, ..Self::default() }, in_guest] {
            ensure!(part.execute(&program, &mut io::sink())? == 0, "a benchmark failed");
        }
        Ok(())
    }

    fn execute(&self, program: &Path, stdout: &mut dyn Write) -> Result<u8> {
        let mut command = vec![OsString::from(program)];
        command.extend(self.json.then(|| "--json".into()));
        command.extend(self.guest.then(|| "--guest".into()));
        command.extend(self.samples.map(|samples| format!("--samples={samples}").into()));
        command.extend(self.filter.iter().flat_map(|filter| ["--".into(), filter.into()]));
        if self.guest {
            return Guest { timeout: 900, ..Guest::default() }.run(
                &command,
                stdout,
                &mut io::stderr(),
            );
        }
        let mut child = Command::new(program)
            .env("DPDK_PEER", dpdk::build(program)?)
            .args(&command[1..])
            .stdout(Stdio::piped())
            .spawn()?;
        let copied = child.stdout.take().map(|mut output| io::copy(&mut output, stdout));
        let status = child.wait()?;
        copied.transpose()?;
        Ok(status.code().with_context(|| format!("the benchmark ended by {status}"))? as u8)
    }

    fn build() -> Result<PathBuf> {
        debian::require(PACKAGES)?;
        let mut build = vec!["build", "--package=bench", "--features=peers", "--release"];
        // Cargo lets a variable that is already set win over this.
        let ucx = newest_ucx()?.map(|prefix| format!("--config=env.UCX_PREFIX={}", json!(prefix)));
        build.extend(ucx.as_deref());
        cargo::build(&build, "bench")
    }
}

/// Installs conda-forge's UCX in the user's cache, unless there is no micromamba to do it with.
/// Debian's is years older, and slower.
fn newest_ucx() -> Result<Option<String>> {
    let sh = Shell::new()?;
    let prefix = dirs::cache_dir().context("no cache directory: set HOME")?.join("mlx4-xtask/ucx");
    if !prefix.join("lib/libucs.so").exists() {
        // Without its dependencies, or their libibverbs would take the place of Debian's.
        let install = cmd!(sh, "micromamba create -qy --no-deps -c conda-forge -p {prefix} ucx");
        if let Err(error) = install.read() {
            eprintln!("Comparing with Debian's UCX, since a newer one is not to be had: {error}");
            return Ok(None);
        }
    }
    Ok(Some(prefix.display().to_string()))
}
