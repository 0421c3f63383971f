//! Walks every memory-region path on one card and checks the bytes. The tour itself is in
//! `tour/mod.rs`.

mod device;
mod tour;

use std::fmt;

use clap::Parser;
use device::{Device, Program};
use mlx4::native::{self, vfio::Vfio};
use mlx4::sys::{Hooked, Syscalls, Tracer};
use mlx4_sim::{Options, SimPlatform};

/// Registers, re-registers, rebases, imports and allocates memory regions, and moves bytes through each.
#[derive(Parser)]
struct Tour {
    #[arg(long, default_value = "sim", help = device::HELP)]
    device: Device,
    /// Also print each uverbs command and, where we drive the card ourselves, each firmware command.
    #[arg(long)]
    trace: bool,
}

type Trace = Tracer<fn(fmt::Arguments<'_>)>;

impl Program for &Trace {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()> {
        let memory = Box::leak(Box::new(tour::OwnMemory([0; _])));
        Ok(tour::run(Hooked::new(backend, self), memory, &mut |line| println!("{line}"))?)
    }
}

fn main() -> anyhow::Result<()> {
    let Tour { device, trace } = Tour::parse();
    let tracer: &Trace = &Tracer(if trace { |line| println!("    {line}") } else { |_| () });
    match device {
        Device::Simulator if trace => {
            let platform = SimPlatform::new(&Options::default());
            device::drive(native::Hooked::new(platform, tracer), tracer)
        }
        Device::Vfio(address) if trace => {
            device::drive(native::Hooked::new(Vfio::open(address)?, tracer), tracer)
        }
        _ => device.run(tracer),
    }
}
