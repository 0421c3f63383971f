//! A bootable image with no operating system, allocator or libc. It finds the card on the PCI bus,
//! brings it up and runs the memory-region tour. `cargo xtask unikernel` boots it on the model.

#![no_std]
#![no_main]

mod board;
#[cfg(feature = "ping")]
mod ping;
#[path = "../../tour/mod.rs"]
mod tour;

use core::fmt::{self, Write};
use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::time::Duration;

use mlx4::native::x86::PAGE_SIZE;
use mlx4::native::{Card, CardSlot, Platform, Profile};

use crate::tour::{Failure, OwnMemory};

const PROFILE: Profile = Profile::SMALLEST;

/// What the driver needs, and room for queues and regions.
const POOL_BYTES: usize = PROFILE.dma_bytes(PAGE_SIZE) + (64 << 20);
static mut POOL: [MaybeUninit<u8>; POOL_BYTES] = [MaybeUninit::uninit(); POOL_BYTES];

static mut OWN_MEMORY: OwnMemory = OwnMemory([0; _]);

fn say(line: fmt::Arguments<'_>) {
    // The serial port takes everything.
    let _ = writeln!(board::console(), "{line}");
}

fn run(platform: impl Platform, memory: &'static mut OwnMemory) -> Result<(), Failure> {
    let mut slots = [const { CardSlot::new() }; PROFILE.slots()];
    let card = Card::open(platform, &PROFILE, &mut slots)?;
    card.wait_for_port(1, Duration::from_mins(1))?;
    say(format_args!("card        up, with {} KiB of DMA memory", card.dma_bytes() >> 10));
    tour::run(card.file()?, memory, &mut say)?;
    #[cfg(feature = "ping")]
    ping::answer(card.file()?, &mut say)?;
    #[cfg(feature = "conformance")]
    conform(&card)?;
    Ok(card.close()?)
}

/// What a port to a new machine runs once the tour passes.
#[cfg(feature = "conformance")]
fn conform(card: &Card<'_, impl Platform>) -> Result<(), Failure> {
    let (mut passed, mut failed) = (0, 0);
    for case in mlx4_conformance::cases() {
        match case.run(&|| card.file()) {
            Ok(()) => passed += 1,
            Err(failure) => {
                say(format_args!("{}: {failure}", case.name));
                failed += 1;
            }
        }
    }
    say(format_args!("conformance {passed} passed, {failed} failed"));
    if failed == 0 { Ok(()) } else { Err(Failure::Mismatch("a conformance case failed")) }
}

extern "C" fn main() -> ! {
    let (pool, memory) = (&raw mut POOL, &raw mut OWN_MEMORY);
    // SAFETY: `boot.s` calls this function once, and nothing else names the two statics.
    let result = unsafe { board::with_card(&mut *pool, |platform| run(platform, &mut *memory)) };
    if let Err(error) = &result {
        say(format_args!("error: {error}"));
    }
    board::exit(result.is_ok())
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    say(format_args!("{info}"));
    board::exit(false)
}
