//! The tiers of tests: what each needs, and what it runs.

use std::io;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use super::{differential, soundness, targets};
use crate::bench::{self, Bench};
use crate::guest::{self, Guest, Kernel};
use crate::soak::Soak;
use crate::unikernel::{self, Unikernel};
use crate::{cargo, conformance, debian, package};

/// What the tests that compile C need.
const HOST_PACKAGES: &[&str] = &["gcc", "libc6-dev", "libibverbs-dev", "linux-libc-dev"];

/// A group of tests that need the same things.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Tier {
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
    pub(super) fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn guest(self) -> Option<Guest> {
        let guest = Guest::default();
        match self {
            Self::Host | Self::Unikernel | Self::Targets | Self::Package => None,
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

    /// The Debian packages that it needs.
    pub(super) fn packages(self) -> Vec<&'static str> {
        let own = match self {
            Self::Host => HOST_PACKAGES,
            Self::Linux6_12 | Self::Linux6_1 | Self::Conformance => conformance::PACKAGES,
            Self::Unikernel | Self::Ethernet => unikernel::PACKAGES,
            Self::Bench => bench::PACKAGES,
            _ => &[],
        };
        [own, self.guest().map_or(&[], |_| guest::PACKAGES)].concat()
    }

    /// Fetches what the tier needs. A failure here is the machine's, not the project's.
    pub(super) fn prepare(self) -> Result<()> {
        match self {
            // Any distribution has a compiler and those headers, under names of its own.
            Self::Host => {}
            Self::Targets => drop(targets::Core::fetch()?),
            _ => debian::require(&self.packages())?,
        }
        self.guest().map_or(Ok(()), |guest| guest.prepare().map(drop))
    }

    pub(super) fn run(self) -> Result<()> {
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
            Self::Vfio => {
                self.in_guest(include_str!("vfio.sh"), &["mr_tour", "vfio", "pingpong", "devinfo"])
            }
            Self::Unikernel => {
                ensure!(Unikernel::default().run()? == 0, "the image reported a failure");
                Ok(())
            }
            Self::Conformance => conformance::run(Kernel::V6_12),
            Self::Ethernet => {
                let script =
                    [include_str!("mlx4_en.sh"), include_str!("raw_ethernet.sh")].join("\n");
                self.in_guest(&script, &["pingpong", "tcp_echo", "forward", "linux", "devinfo"])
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
