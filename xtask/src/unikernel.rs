//! `cargo xtask unikernel`: the example that runs with no operating system.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use xshell::{Shell, cmd};

use crate::machine::{Channel, MICROVM, Machine, QEMU_PACKAGE};
use crate::{cargo, debian};

/// What building, measuring and booting the image needs.
pub(crate) const PACKAGES: &[&str] = &[QEMU_PACKAGE, "binutils"];

/// QEMU's statuses for the two codes that the image writes to `isa-debug-exit`.
const PASSED: i32 = 0x10 << 1 | 1;
const FAILED: i32 = 0x11 << 1 | 1;

const MEMORY_MIB: u32 = 128;
const TIMEOUT: Duration = Duration::from_mins(1);

/// The machine to boot on.
#[derive(Clone, Copy, Default, ValueEnum)]
enum Board {
    /// Configuration space is memory, and the image assigns the BARs
    #[default]
    Microvm,
    /// Configuration space is behind I/O ports, and firmware assigns the BARs. Needs QEMU 7.2
    Q35,
}

/// How to boot the image.
#[derive(Args, Default)]
#[group(skip)]
pub(crate) struct Unikernel {
    /// The machine to boot on
    #[arg(long, value_enum, default_value_t)]
    board: Board,
    /// Run the conformance suite after the tour
    #[arg(long)]
    pub(crate) conformance: bool,
}

impl Unikernel {
    /// Builds and boots the image, and returns 0 if it says that it passed.
    pub(crate) fn run(&self) -> Result<u8> {
        let image = build(if self.conformance { "conformance" } else { "" })?;

        let sh = Shell::new()?;
        let sections = cmd!(sh, "size --format=sysv {image}").read()?;
        let kib = |name| {
            let size = sections.lines().find_map(|line| line.strip_prefix(name));
            let bytes = size.and_then(|size| size.split_whitespace().next()?.parse::<f64>().ok());
            bytes.map(|bytes| bytes / 1024.0).with_context(|| format!("the image has no {name}"))
        };
        println!(
            "image: {:.1} KiB of code, {:.1} KiB of constants",
            kib(".text")?,
            kib(".rodata")?
        );

        let mut console = Channel::new()?;
        let board = match self.board {
            Board::Microvm => MICROVM,
            Board::Q35 => "q35",
        };
        let status =
            machine(board, image, &console).run(TIMEOUT, || console.drain(&mut io::stdout()))?;
        match status.code() {
            Some(PASSED) => Ok(0),
            Some(FAILED) => Ok(1),
            _ => bail!("the machine stopped without a result (QEMU's {status})"),
        }
    }
}

/// A machine whose image answers three pings on Ethernet, and then stops.
pub(crate) fn ping_responder(console: &Channel) -> Result<Machine> {
    Ok(machine(MICROVM, build("ping")?, console))
}

fn build(features: &str) -> Result<PathBuf> {
    debian::require(PACKAGES)?;
    let manifest = "--manifest-path=examples/unikernel/Cargo.toml";
    cargo::build(&["build", "--release", manifest, "--features", features], "unikernel")
}

fn machine(board: &str, image: PathBuf, console: &Channel) -> Machine {
    let mut machine = Machine::new(board, MEMORY_MIB, console);
    machine.qemu(["-device", "isa-debug-exit,iobase=0xf4,iosize=4", "-kernel"]).qemu([image]);
    machine
}
