//! Walks every memory-region path on one card and checks the bytes. The tour itself is in
//! `tour/mod.rs`.

mod device;
mod tour;

use clap::Parser;
use device::{Device, Program};
use mlx4::sys::Syscalls;

/// Registers, re-registers, rebases, imports and allocates memory regions, and moves bytes through each.
#[derive(Parser)]
struct Tour {
    /// `sim` for the built-in model, a Linux device such as `mlx4_0`, or `vfio:PCI_ADDRESS`.
    #[arg(long, default_value = "sim")]
    device: Device,
}

impl Program for &Tour {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()> {
        let memory = Box::leak(Box::new(tour::OwnMemory([0; _])));
        Ok(tour::run(backend, memory, &mut |line| println!("{line}"))?)
    }
}

fn main() -> anyhow::Result<()> {
    let tour = Tour::parse();
    tour.device.run(&tour)
}
