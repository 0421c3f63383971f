//! `cargo xtask soak`: builds and runs the program of the package `stress`.

use std::process::Command;

use anyhow::{Result, ensure};
use clap::Args;

use crate::cargo;

/// How long to soak.
#[derive(Args)]
#[group(skip)]
pub(crate) struct Soak {
    /// Start no new round after this long
    #[arg(long, default_value_t = 20)]
    pub(crate) seconds: u64,
    /// The seed of the first round; each round has the next
    #[arg(long, default_value_t = 0)]
    pub(crate) seed: u64,
}

impl Soak {
    pub(crate) fn run(&self) -> Result<()> {
        // Not a release build: overflow checks are part of the test.
        let soak = cargo::build_program(&["--package=stress"], "soak")?;
        let status =
            Command::new(soak).args([self.seconds, self.seed].map(|n| n.to_string())).status()?;
        ensure!(status.success(), "the soak failed");
        Ok(())
    }
}
