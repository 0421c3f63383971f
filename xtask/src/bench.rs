//! `cargo xtask bench`: builds and runs the package `bench`.

use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;

use crate::{cargo, debian};

/// The peers, and a compiler for their side of the benchmarks.
pub(crate) const PACKAGES: &[&str] = &["gcc", "ibverbs-providers", "libc6-dev", "libibverbs-dev"];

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
        let build = ["build", "--package=bench", "--features=peers", "--profile", profile];
        let status = Command::new(cargo::build(&build, "bench")?).args(&self.arguments).status()?;
        Ok(status.code().with_context(|| format!("the benchmark ended by {status}"))? as u8)
    }
}
