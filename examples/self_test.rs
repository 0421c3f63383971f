//! Runs the conformance cases that are fit for a shared machine, and prints a report to paste into
//! a bug. `cargo xtask test --device NAME` builds and runs it.

mod device;

use anyhow::ensure;
use clap::Parser;
use device::{Device, Session};
use mlx4::sys::Syscalls;
use mlx4::{Context, Error, Queues, Slot};
use mlx4_conformance::Open;

/// Tests a card through its port 1, which must be active. The report has no GUID or address.
#[derive(Parser)]
struct SelfTest {
    /// A Linux device such as `mlx4_0`, `vfio:PCI_ADDRESS`, or `sim` for the built-in model.
    #[arg(long)]
    device: Device,
}

impl Session for &SelfTest {
    fn run<S: Syscalls>(self, open: Open<'_, S>) -> anyhow::Result<()> {
        describe(open()?)?;
        let (mut passed, mut failed, mut skipped) = (0, 0, 0);
        for case in mlx4_conformance::cases() {
            match case.is_unobtrusive().then(|| case.run(open)) {
                None => skipped += 1,
                Some(Ok(())) => passed += 1,
                Some(Err(failure)) => {
                    println!("FAILED    {}: {failure}", case.name);
                    failed += 1;
                }
            }
        }
        println!("cases     {passed} passed, {failed} failed, {skipped} left out to spare others");
        ensure!(failed == 0, "please report this, with the lines above");
        Ok(())
    }
}

/// Prints what a maintainer needs to know, and fails if no case could pass.
fn describe<S: Syscalls>(backend: S) -> Result<(), Error> {
    let mut slots = [const { Slot::new() }; 1];
    let context = Context::open(backend, &mut slots)?;
    let (device, backend) = (context.device(), context.backend());
    let [major, minor, subminor] = [32, 16, 0].map(|shift| (device.fw_ver >> shift) as u16);
    println!(
        "card      part {}, revision {:#x}, firmware {major}.{minor}.{subminor}",
        device.vendor_part_id, device.hw_ver
    );
    println!(
        "context   ABI {}, {}-byte pages, {}-byte CQEs, BlueFlame {}, pin limit {:?}",
        backend.driver().abi_version,
        backend.page_size(),
        context.provider().cqe_size(),
        Queues::new(&context, &mut [])?.has_blueflame(),
        backend.pin_limit(),
    );
    for number in 1..=device.phys_port_cnt {
        let port = context.port(number)?;
        println!("port {number}    {:?}, {:?}, {:?}", port.link, port.state, port.mtu);
    }
    context.port(1)?.require_active()
}

fn main() -> anyhow::Result<()> {
    let test = SelfTest::parse();
    let system = rustix::system::uname();
    println!("mlx4      {} on {:?}", env!("CARGO_PKG_VERSION"), test.device);
    println!("system    {:?} on {:?}", system.release(), system.machine());
    test.device.run(&test)
}
