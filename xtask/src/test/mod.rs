//! `cargo xtask test`: every test of the project, tier by tier.

mod differential;
mod parallel;
mod soundness;
mod targets;

use std::path::PathBuf;
use std::process::Command;
use std::{env, io};

use anyhow::{Result, ensure};
use clap::{Args, ValueEnum};

use crate::bench::{self, Bench};
use crate::guest::{self, Guest, Kernel};
use crate::soak::Soak;
use crate::unikernel::{self, Unikernel};
use crate::{cargo, conformance, debian, package};

/// What the tests that compile C need.
const HOST_PACKAGES: &[&str] = &["gcc", "libc6-dev", "libibverbs-dev", "linux-libc-dev"];

/// A group of tests that need the same things.
#[derive(Clone, Copy, ValueEnum)]
enum Tier {
    /// `cargo test`, with the model in-process
    Host,
    /// The in-process tests again, under AddressSanitizer
    Sanitizer,
    /// A link that fails if the data path or a memory-region path can panic
    NoPanic,
    /// A few seconds of `cargo xtask soak`
    Soak,
    /// Linux 6.12's driver on the model, and Soft-RoCE
    #[value(name = "linux-6.12")]
    Linux6_12,
    /// The same on Linux 6.1, with 32-byte CQEs
    #[value(name = "linux-6.1")]
    Linux6_1,
    /// The contexts that Linux and our own driver give the card for the same verbs
    Differential,
    /// Our own driver in a Linux process, behind an IOMMU
    Vfio,
    /// Our own driver with no operating system, which also proves that it needs no heap
    Unikernel,
    /// rdma-core's Python suite on the model
    Conformance,
    /// Linux's Ethernet driver between cabled cards, and our raw Ethernet against it
    Ethernet,
    /// One sample of each benchmark, to see that they run and that their rings agree
    Bench,
    /// The driver builds for x86-64 and Arm with no operating system
    Targets,
    /// `cargo xtask package`, and each feature alone
    Package,
    /// `cargo xtask guest` itself
    Harness,
}

impl Tier {
    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn guest(self) -> Option<Guest> {
        let guest = Guest::default();
        match self {
            Self::Host | Self::Unikernel => None,
            Self::Targets | Self::Package => None,
            Self::Sanitizer | Self::NoPanic | Self::Soak => None,
            Self::Linux6_12 => Some(Guest { rxe: true, ..guest }),
            Self::Linux6_1 => Some(Guest { kernel: Kernel::V6_1, rxe: true, cqe32: true, ..guest }),
            Self::Vfio => Some(Guest { vfio: true, cards: 2, ..guest }),
            // Two CPUs, so that the driver spreads frames over two rings.
            Self::Ethernet => {
                Some(Guest { ethernet: true, unikernel: true, cards: 2, cpus: 2, ..guest })
            }
            Self::Conformance | Self::Differential | Self::Bench | Self::Harness => Some(guest),
        }
    }

    /// Fetches what the tier needs. A failure here is the machine's, not the project's.
    fn prepare(self) -> Result<()> {
        match self {
            Self::Linux6_12 | Self::Linux6_1 | Self::Conformance => {
                debian::require(conformance::PACKAGES)?
            }
            Self::Targets => drop(targets::Core::fetch()?),
            Self::Package => {}
            Self::Bench => debian::require(bench::PACKAGES)?,
            Self::Unikernel => debian::require(unikernel::PACKAGES)?,
            Self::Sanitizer | Self::NoPanic | Self::Soak => {}
            Self::Host | Self::Differential | Self::Vfio | Self::Ethernet | Self::Harness => {}
        }
        self.guest().map_or(Ok(()), |guest| guest.prepare().map(drop))
    }

    fn run(self) -> Result<()> {
        match self {
            Self::Host => {
                cargo::test(&["--no-fail-fast"])?;
                for name in ["zero_copy", "firmware_harness"] {
                    let example = cargo::build_tested(&["--tests", "--examples"], name)?;
                    ensure!(Command::new(example).status()?.success(), "the example {name} failed");
                }
                Ok(())
            }
            Self::Linux6_12 | Self::Linux6_1 => self.in_guest(
                include_str!("linux.sh"),
                &["mr_tour", "vfio", "linux", "devinfo", "self_test", "pingpong"],
            ),
            Self::Sanitizer => soundness::sanitized(),
            Self::NoPanic => soundness::panic_free(),
            Self::Soak => Soak { seconds: 3, seed: 100 }.run(),
            Self::Differential => differential::run(),
            Self::Vfio => self.in_guest(include_str!("vfio.sh"), &["mr_tour", "vfio", "pingpong"]),
            Self::Unikernel => {
                ensure!(Unikernel::default().run()? == 0, "the image reported a failure");
                Ok(())
            }
            Self::Conformance => conformance::run(Kernel::V6_12),
            Self::Ethernet => {
                let script =
                    [include_str!("mlx4_en.sh"), include_str!("raw_ethernet.sh")].join("\n");
                self.in_guest(&script, &["pingpong", "tcp_echo", "forward", "linux"])
            }
            Self::Bench => Bench::check(),
            Self::Targets => targets::run(),
            Self::Package => package::run().and_then(|()| package::check_features()),
            Self::Harness => cargo::test(&["--test=guest", "--", "--ignored"]),
        }
    }

    /// Runs a script of `check` lines in one boot, with the paths of the named test binaries and
    /// examples as its arguments.
    fn in_guest(self, script: &str, programs: &[&str]) -> Result<()> {
        let script =
            [include_str!("check.sh"), include_str!("pingpong.sh"), script, "exit $failed"]
                .join("\n");
        let mut command = ["sh", "-c", &script, "checks"].map(PathBuf::from).to_vec();
        for program in programs {
            command.push(cargo::build_tested(&["--tests", "--examples"], program)?);
        }
        let guest = self.guest().unwrap_or_default();
        let status = guest.run(&command, &mut io::stdout(), &mut io::stderr())?;
        ensure!(status == 0, "a check failed in the guest");
        Ok(())
    }
}

/// Which tests to run.
#[derive(Args)]
#[group(skip)]
pub(crate) struct Test {
    /// The tiers to run [default: all]
    tiers: Vec<Tier>,
    /// Test a real card instead, such as `mlx4_0` or `vfio:PCI_ADDRESS`, and print a report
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

        let mut packages = [
            HOST_PACKAGES,
            guest::PACKAGES,
            conformance::PACKAGES,
            unikernel::PACKAGES,
            bench::PACKAGES,
        ]
        .concat();
        packages.sort_unstable();
        packages.dedup();
        println!("The tests need these Debian packages: {}", packages.join(" "));
        if let Err(error) = debian::require(&packages) {
            eprintln!("warning: {error:#}");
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
