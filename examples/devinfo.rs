//! Lists this machine's cards, their ports and limits, and whatever will get in a program's way.

mod describe;
mod device;

use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Parser;
use device::{Device, PCI_DEVICES, Program};
use mlx4::sys::Syscalls;
use mlx4::uverbs::abi::DEVICE_MANAGED_FLOW_STEERING;
use mlx4::{Context, Error, LinkLayer, linux};
use rustix::thread::{CapabilitySet, capabilities};

/// Below this, the rings of many queue pairs or one large region use it up.
const AMPLE_LOCKED_MEMORY: u64 = 1 << 30;

/// The PCI vendor of a ConnectX-3, and the devices: the card, its virtual function, and the Pro.
const MELLANOX: &str = "0x15b3";
const CONNECTX3: [&str; 3] = ["0x1003", "0x1004", "0x1007"];

/// Lists cards, ports and limits. A line that starts with `!` is an obstacle, and has its fix.
#[derive(Parser)]
struct Devinfo {
    #[arg(long, help = format!("{} [default: each card of Linux's driver]", device::HELP))]
    device: Option<Device>,
}

fn main() -> Result<()> {
    if let Some(device) = Devinfo::parse().device {
        return survey(&device);
    }
    let mut cards = explain_unlisted_cards();
    let mut devices = linux::devices()?.collect::<Result<Vec<_>, _>>()?;
    devices.sort_by(|a, b| a.name().cmp(b.name()));
    for name in devices.iter().map(linux::Device::name) {
        println!("{name}");
        if let Err(error) = survey(&Device::Linux(name.to_owned())) {
            if let Some(Error::WrongDriver { .. }) = error.downcast_ref() {
                println!("not an mlx4 card");
                continue;
            }
            // Such as missing permissions. The error says what to do.
            obstacle(error.root_cause());
        }
        cards += 1;
    }
    if cards == 0 {
        println!("This machine has no ConnectX-3. The built-in simulator needs none:");
        println!("  cargo run --release --example devinfo -- --device sim");
        println!("  cargo run --release --example mr_tour");
    }
    Ok(())
}

fn survey(device: &Device) -> Result<()> {
    device.run(Survey { is_linux: matches!(device, Device::Linux(_)) })
}

struct Survey {
    is_linux: bool,
}

impl Program for Survey {
    fn run<S: Syscalls>(self, backend: S) -> Result<()> {
        let context = Context::open(backend, &mut [])?;
        let ports = describe::card(&context)?;
        for port in &ports {
            let gid = context.gid(port.number, 0);
            match port.require_active().and(gid) {
                Ok(gid) => println!("address   port {}: LID {}, GID {gid}", port.number, port.lid),
                Err(error) => obstacle(error),
            }
        }
        if context.backend().pin_limit().is_some_and(|limit| limit < AMPLE_LOCKED_MEMORY) {
            obstacle("rings and regions must fit in locked memory; raise it with `ulimit -l`");
        }
        if self.is_linux {
            check_huge_pages();
            if ports.iter().any(|port| port.link == LinkLayer::Ethernet) {
                check_raw_ethernet(context.device().device_cap_flags)?;
            }
        }
        Ok(())
    }
}

fn check_huge_pages() {
    let is_stocked = |pool: PathBuf| read(&pool, "free_hugepages").is_some_and(|free| free != "0");
    if !entries("/sys/kernel/mm/hugepages").any(is_stocked) {
        obstacle(
            "no huge page is free, so contiguous memory may be refused; reserve some with \
             `sysctl vm.nr_hugepages=512`",
        );
    }
}

fn check_raw_ethernet(device_flags: u32) -> Result<()> {
    if device_flags & DEVICE_MANAGED_FLOW_STEERING == 0 {
        obstacle("raw Ethernet cannot steer frames; load mlx4_core with log_num_mgm_entry_size=-1");
    }
    if !capabilities(None)?.effective.contains(CapabilitySet::NET_RAW) {
        obstacle("raw Ethernet needs CAP_NET_RAW; run as root, or `setcap cap_net_raw+ep PROGRAM`");
    }
    Ok(())
}

/// Says what to do about each card on the PCI bus that has no uverbs file, and counts them.
fn explain_unlisted_cards() -> usize {
    let is_unlisted = |card: &PathBuf| {
        read(card, "vendor").is_some_and(|vendor| vendor == MELLANOX)
            && read(card, "device").is_some_and(|id| CONNECTX3.contains(&id.as_str()))
            && entries(card.join("infiniband_verbs")).next().is_none()
    };
    let cards = Vec::from_iter(entries(PCI_DEVICES).filter(is_unlisted));
    for card in &cards {
        let address = card.file_name().unwrap_or_default().display();
        println!("{address}");
        if fs::read_link(card.join("driver")).is_ok_and(|driver| driver.ends_with("vfio-pci")) {
            println!("bound to vfio-pci; `--device vfio:{address}` resets it and drives it");
        } else {
            obstacle(
                "Linux offers no verbs on it; run `modprobe -a mlx4_ib ib_uverbs`, and see `dmesg`",
            );
        }
    }
    cards.len()
}

fn obstacle(text: impl Display) {
    println!("! {text}");
}

fn read(directory: &Path, attribute: &str) -> Option<String> {
    fs::read_to_string(directory.join(attribute)).ok().map(|text| text.trim().to_owned())
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}
