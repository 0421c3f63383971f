//! `cargo xtask bench`: builds and runs the package `bench`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;
use serde_json::json;
use xshell::{Shell, cmd};

use crate::{cargo, debian};

/// The peers, and a compiler for their side of the benchmarks.
pub(crate) const PACKAGES: &[&str] =
    &["gcc", "ibverbs-providers", "libc6-dev", "libibverbs-dev", "libucx-dev"];

/// Arguments for the benchmark program, which has its own help.
#[derive(Args)]
#[group(skip)]
#[command(disable_help_flag = true)]
pub(crate) struct Bench {
    #[arg(allow_hyphen_values = true)]
    pub(crate) arguments: Vec<OsString>,
}

impl Bench {
    /// Builds the program with a cargo `profile`, runs it and returns its status.
    pub(crate) fn run(&self, profile: &str) -> Result<u8> {
        debian::require(PACKAGES)?;
        let mut build = vec!["build", "--package=bench", "--features=peers", "--profile", profile];
        // Cargo lets a variable that is already set win over this.
        let ucx = if profile == "release" { newest_ucx()? } else { None };
        let ucx = ucx.map(|prefix| format!("--config=env.UCX_PREFIX={}", json!(prefix)));
        build.extend(ucx.as_deref());
        let status = Command::new(cargo::build(&build, "bench")?).args(&self.arguments).status()?;
        Ok(status.code().with_context(|| format!("the benchmark ended by {status}"))? as u8)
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
