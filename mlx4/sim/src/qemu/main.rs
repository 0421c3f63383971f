//! `mlx4-qemu`: runs QEMU with models of the card on its PCI bus.

mod cards;
mod chipset;
mod iommu;
mod proxy;
mod qtest;
mod ram;

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use clap::{Parser, value_parser};
use mlx4_sim::Config;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::cards::Cards;
use crate::chipset::{Chipset, Slot};
use crate::proxy::{Message, Proxy};
use crate::qtest::Qtest;

/// The exit status when the guest's driver broke a rule of the card.
const VIOLATED: u8 = 70;

/// The first card is 0000:00:04.0.
const FIRST_DEVICE: u8 = 4;

/// Runs QEMU with models of the ConnectX-3 on its PCI bus.
///
/// The guest's memory must be a shared memory backend. Exits with QEMU's status, or with 70 if
/// the guest broke a rule of the card; each violation is printed as it happens.
#[derive(Parser)]
#[command(name = "mlx4-qemu", version)]
struct Options {
    /// Cards to attach; two are cabled together, port to port
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(0..=2))]
    cards: u8,
    /// Translate the cards' DMA through the tables of the guest's intel-iommu device
    #[arg(long)]
    iommu: bool,
    /// Wire the ports to Ethernet switches, not to an InfiniBand one
    #[arg(long)]
    ethernet: bool,
    /// Write every firmware command, with its mailboxes, to a file
    #[arg(long, value_name = "FILE")]
    command_log: Option<PathBuf>,
    /// QEMU's command line, without the cards
    #[arg(last = true, required = true)]
    qemu: Vec<OsString>,
}

fn main() -> ExitCode {
    run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("mlx4-qemu: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(options: &Options) -> Result<ExitCode> {
    let mut qemu = Command::new(&options.qemu[0]);
    qemu.args(&options.qemu[1..]);

    let mut inherited = Vec::new();
    let mut connect = || -> Result<_> {
        let (ours, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let number = theirs.as_raw_fd();
        inherited.push(theirs);
        Ok((ours, number))
    };
    let (qtest, fd) = connect()?;
    // QEMU finds this character device by its name.
    qemu.args(["-chardev", &format!("socket,id=qtest,fd={fd}")]);
    qemu.args(["-qtest", "chardev:qtest", "-qtest-log", "none"]);

    let mut proxies = Vec::new();
    let devices = FIRST_DEVICE..FIRST_DEVICE + options.cards;
    for device in devices.clone() {
        let (socket, fd) = connect()?;
        qemu.args(["-device", &format!("x-pci-proxy-dev,addr={device},fd={fd}")]);
        proxies.push(Proxy(socket));
    }
    let chipset = RefCell::new(Chipset::new(Qtest::new(qtest), options.iommu));
    let config = if options.ethernet { Config::default().ethernet() } else { Config::default() };
    let mut cards = Cards::new(&config, devices.map(|device| Slot { chipset: &chipset, device }));
    if let Some(path) = &options.command_log {
        let file = File::create(path).with_context(|| format!("cannot create {path:?}"))?;
        cards.log_commands(&file)?;
    }

    // SAFETY: the closure makes one system call, and neither allocates nor locks.
    unsafe { qemu.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let mut qemu = qemu.spawn().with_context(|| format!("cannot start {:?}", options.qemu[0]))?;
    drop(inherited);

    if !proxies.is_empty() {
        serve(&mut proxies, &mut cards, &chipset)?;
    }
    let status = qemu.wait()?;
    if cards.violated() {
        return Ok(VIOLATED.into());
    }
    let code = status.code().with_context(|| format!("QEMU ended by {status}"))?;
    Ok(u8::try_from(code)?.into())
}

/// Answers QEMU until it goes.
fn serve(proxies: &mut [Proxy], cards: &mut Cards<'_>, chipset: &RefCell<Chipset>) -> Result<()> {
    loop {
        let timeout = cards.next_timer().map(Timespec::try_from).transpose()?;
        let mut waits: Vec<_> = proxies.iter().map(|p| PollFd::new(p, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut waits, timeout.as_ref()))?;
        let ready = waits.iter().position(|wait| !wait.revents().is_empty());

        cards.catch_up();
        if let Some(card) = ready {
            match proxies[card].receive()? {
                Message::Request(request) => proxies[card].reply(cards.answer(card, &request))?,
                Message::Memory(ram) => chipset.borrow_mut().ram = ram,
                Message::Intx => {}
                Message::Closed => return Ok(()),
            }
        }
        cards.report_violations();
    }
}
