//! `cargo xtask test`: every test of the project, tier by tier.

mod differential;
mod parallel;
mod soundness;
mod targets;
mod tier;

use std::collections::BTreeSet;
use std::env;
use std::process::Command;

use anyhow::Result;
use clap::{Args, ValueEnum};

use self::tier::Tier;
use crate::{cargo, debian};

/// Which tests to run.
#[derive(Args)]
#[group(skip)]
pub(crate) struct Test {
    /// The tiers to run [default: all]
    #[arg(ignore_case = true)]
    tiers: Vec<Tier>,
    /// Test a real card instead, and print a report: `mlx4_0`, its PCI address, or `vfio:PCI_ADDRESS`
    #[arg(long, conflicts_with = "tiers")]
    device: Option<String>,
    /// Only install and download what the tiers need
    #[arg(long, conflicts_with = "device")]
    prepare: bool,
}

impl Test {
    /// Returns the exit status.
    pub(crate) fn run(&self) -> Result<u8> {
        if env::var_os(cargo::IN_TIER).is_some() {
            return self.tiers.iter().try_for_each(|tier| tier.run()).map(|()| 0);
        }
        let Some(device) = &self.device else { return Ok(self.run_tiers()) };
        let self_test = cargo::build(&["build", "--example=self_test"], "self_test")?;
        let status = Command::new(self_test).arg(format!("--device={device}")).status()?;
        Ok((!status.success()).into())
    }

    /// Runs the tiers and sums them up.
    fn run_tiers(&self) -> u8 {
        let tiers = if self.tiers.is_empty() { Tier::value_variants() } else { &self.tiers };
        // Nobody reads the warning in CI, and whoever names a tier wants it run.
        let may_skip = self.tiers.is_empty() && !env::var("CI").is_ok_and(|ci| ci == "true");

        // All at once, since each install first updates apt's lists.
        let packages =
            Vec::from_iter(BTreeSet::from_iter(tiers.iter().flat_map(|tier| tier.packages())));
        if !packages.is_empty() {
            println!("The tests need these Debian packages: {}", packages.join(" "));
            if let Err(error) = debian::require(&packages) {
                eprintln!("warning: {error:#}");
            }
        }

        // One by one, since apt allows no more.
        let mut verdicts = Vec::new();
        let mut ready = Vec::new();
        for tier in tiers {
            match tier.prepare() {
                Ok(()) if self.prepare => verdicts.push((tier.name(), true, "ready".to_owned())),
                Ok(()) => ready.push(tier.name()),
                Err(error) => {
                    verdicts.push((
                        tier.name(),
                        may_skip,
                        format!("*** COULD NOT RUN *** {error:#}"),
                    ));
                }
            }
        }
        verdicts.extend(parallel::run(&ready).into_iter().zip(ready).map(|(result, name)| {
            match result {
                Ok(took) => (name, true, format!("ok in {took:.0?}")),
                Err(error) => (name, false, format!("FAILED: {error:#}")),
            }
        }));

        println!("\n==== summary ====");
        verdicts.iter().for_each(|(name, _, verdict)| println!("{name:<14}{verdict}"));
        verdicts.iter().any(|(_, passes, _)| !passes).into()
    }
}
