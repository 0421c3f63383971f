//! `mlx4-qemu`: runs QEMU with models of the card on its PCI bus.

mod cards;
mod chipset;
mod iommu;
mod machine;
mod proxy;
mod qtest;
mod ram;

use std::cell::RefCell;
use std::ffi::OsString;
use std::fs::File;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Parser, value_parser};
use mlx4_sim::Config;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::cards::Cards;
use crate::chipset::{Chipset, Slot};
use crate::machine::{FIRST_DEVICE, Machine};
use crate::proxy::{Message, Proxy};

/// The exit status when the guest's driver broke a rule of the card.
const VIOLATED: u8 = 70;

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
