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
use std::process::{Child, Command, ExitCode};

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
    /// A word of the command line of a second QEMU, whose one card is on the same switches
    #[arg(long, value_name = "WORD", allow_hyphen_values = true)]
    neighbour: Vec<OsString>,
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

/// A QEMU that is yet to start, and our ends of its sockets.
struct Machine {
    command: Command,
    /// QEMU's ends, which it inherits.
    sockets: Vec<UnixStream>,
    chipset: RefCell<Chipset>,
    proxies: Vec<Proxy>,
}

impl Machine {
    fn new(command_line: &[OsString], cards: u8, iommu: bool) -> Result<Self> {
        let mut command = Command::new(&command_line[0]);
        command.args(&command_line[1..]);
        let mut sockets = Vec::new();
        let mut connect = || -> Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            let number = theirs.as_raw_fd();
            sockets.push(theirs);
            Ok((ours, number))
        };
        let (qtest, fd) = connect()?;
        // QEMU finds this character device by its name.
        command.args(["-chardev", &format!("socket,id=qtest,fd={fd}")]);
        command.args(["-qtest", "chardev:qtest", "-qtest-log", "none"]);

        let mut proxies = Vec::new();
        for device in FIRST_DEVICE..FIRST_DEVICE + cards {
            let (socket, fd) = connect()?;
            command.args(["-device", &format!("x-pci-proxy-dev,addr={device},fd={fd}")]);
            proxies.push(Proxy(socket));
        }
        Ok(Self {
            command,
            sockets,
            chipset: RefCell::new(Chipset::new(Qtest::new(qtest), iommu)),
            proxies,
        })
    }

    /// QEMU dies with this process.
    fn start(&mut self) -> Result<Child> {
        let sockets = std::mem::take(&mut self.sockets);
        sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
        let qemu = &mut self.command;
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { qemu.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        qemu.spawn().with_context(|| format!("cannot start {:?}", qemu.get_program()))
    }
}

/// A card's socket and its place, until its machine stops.
struct Attached<'a> {
    card: usize,
    proxy: &'a mut Proxy,
    chipset: &'a RefCell<Chipset>,
}

fn run(options: &Options) -> Result<ExitCode> {
    let mut machines = vec![Machine::new(&options.qemu, options.cards, options.iommu)?];
    if !options.neighbour.is_empty() {
        machines.push(Machine::new(&options.neighbour, 1, false)?);
    }
    let log = options
        .command_log
        .as_ref()
        .map(|path| File::create(path).with_context(|| format!("cannot create {path:?}")));
    let log = log.transpose()?;
    let mut children = machines.iter_mut().map(Machine::start).collect::<Result<Vec<_>>>()?;

    let (mut slots, mut attached) = (Vec::new(), Vec::new());
    for Machine { chipset, proxies, .. } in &mut machines {
        for (proxy, device) in proxies.iter_mut().zip(FIRST_DEVICE..) {
            attached.push(Attached { card: slots.len(), proxy, chipset });
            slots.push(Slot { chipset, device });
        }
    }
    let config = if options.ethernet { Config::default().ethernet() } else { Config::default() };
    let mut cards = Cards::new(&config, slots.into_iter());
    log.map(|file| cards.log_commands(&file)).transpose()?;

    if options.cards != 0 {
        serve(attached, &mut cards, options.cards.into())?;
    }
    let status = children[0].wait()?;
    if cards.violated() {
        return Ok(VIOLATED.into());
    }
    let code = status.code().with_context(|| format!("QEMU ended by {status}"))?;
    Ok(u8::try_from(code)?.into())
}

/// Answers every QEMU until the one with the first `main_cards` goes.
fn serve(mut attached: Vec<Attached<'_>>, cards: &mut Cards<'_>, main_cards: usize) -> Result<()> {
    loop {
        let timeout = cards.next_timer().map(Timespec::try_from).transpose()?;
        let mut waits: Vec<_> =
            attached.iter().map(|it| PollFd::new(&*it.proxy, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| poll(&mut waits, timeout.as_ref()))?;
        let ready = waits.iter().position(|wait| !wait.revents().is_empty());

        cards.catch_up();
        if let Some(index) = ready {
            let Attached { card, proxy, chipset } = &mut attached[index];
            match proxy.receive()? {
                Message::Request(request) => proxy.reply(cards.answer(*card, &request))?,
                Message::Memory(ram) => chipset.borrow_mut().ram = ram,
                Message::Intx => {}
                Message::Closed if *card < main_cards => return Ok(()),
                Message::Closed => _ = attached.remove(index),
            }
        }
        cards.report_violations();
    }
}
