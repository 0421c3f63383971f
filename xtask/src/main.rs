//! Project automation: `cargo xtask --help`.

mod bench;
mod cargo;
mod conformance;
mod debian;
mod guest;
mod machine;
mod package;
mod soak;
mod test;
mod unikernel;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

use crate::bench::Bench;
use crate::guest::{Guest, Kernel};
use crate::machine::TimedOut;
use crate::soak::Soak;
use crate::test::Test;
use crate::unikernel::Unikernel;

/// The statuses of `timeout(1)`, which keep our own failures apart from a guest command's.
const TIMED_OUT: u8 = 124;
const FAILED: u8 = 125;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install the Debian packages that the tests need, and run every test
    Test(Test),
    /// Time the data path beside packaged peers
    Bench(Bench),
    /// Run random traffic with registration churn and faults on the card model, checking every byte
    Soak(Soak),
    /// Build the example that needs no operating system, and boot it with the card model attached
    Unikernel(Unikernel),
    /// Run rdma-core's Python suite on the card model, with InfiniBand and with Ethernet ports
    Conformance {
        /// Debian's kernel to boot
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
    },
    /// Package the crates, and run the README's example on them from outside the checkout
    Package,
    /// Run a command of this machine in a Linux guest that has the card model attached
    Guest {
        #[command(flatten)]
        guest: Guest,
        /// The program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

impl Task {
    fn run(self) -> Result<u8> {
        match self {
            Self::Test(test) => test.run(),
            Self::Soak(soak) => soak.run().map(|()| 0),
            Self::Bench(bench) => bench.run(),
            Self::Unikernel(unikernel) => unikernel.run(),
            Self::Conformance { kernel } => conformance::run(kernel).map(|()| 0),
            Self::Package => package::run().map(|()| 0),
            Self::Guest { guest, command } => {
                guest.run(&command, &mut io::stdout(), &mut io::stderr())
            }
        }
    }
}

/// Where downloads are kept, for every checkout of this user.
fn cache_directory() -> Result<PathBuf> {
    Ok(dirs::cache_dir().context("no cache directory: set HOME")?.join("mlx4-xtask"))
}

fn main() -> ExitCode {
    ExitCode::from(Task::parse().run().unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        if error.is::<TimedOut>() { TIMED_OUT } else { FAILED }
    }))
}
