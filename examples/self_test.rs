//! Runs the conformance cases that are fit for a shared machine, and prints a report to paste into
//! a bug. `cargo xtask test --device NAME` builds and runs it.

mod describe;
mod device;

use anyhow::ensure;
use clap::Parser;
use device::{Device, Session};
use mlx4::Context;
use mlx4::sys::Syscalls;
use mlx4_conformance::Open;

/// Tests a card through its port 1, which must be active. The report has no GUID or address.
#[derive(Parser)]
struct SelfTest {
    #[arg(long, help = device::HELP)]
    device: Device,
}

impl Session for &SelfTest {
    fn run<S: Syscalls>(self, open: Open<'_, S>) -> anyhow::Result<()> {
        let context = Context::open(open()?, &mut [])?;
        describe::card(&context)?;
        context.port(1)?.require_active()?;
        drop(context);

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

fn main() -> anyhow::Result<()> {
    let test = SelfTest::parse();
    let system = rustix::system::uname();
    println!("mlx4      {} on {:?}", env!("CARGO_PKG_VERSION"), test.device);
    println!("system    {:?} on {:?}", system.release(), system.machine());
    test.device.run(&test)
}
