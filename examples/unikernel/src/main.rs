//! A bootable image with no operating system, allocator or libc. It finds the card on the PCI bus,
//! brings it up and runs the memory-region tour. `cargo xtask unikernel` boots it on the model.

#![no_std]
#![no_main]

mod board;

use core::fmt::Write;
use core::mem::MaybeUninit;
use core::panic::PanicInfo;
use core::time::Duration;

use mlx4::native::x86::PAGE_SIZE;
use mlx4::native::{Card, Platform, Profile, Slot};
use mlx4::uverbs::Error;

const PROFILE: Profile = Profile::SMALLEST;

/// What the driver needs, and room for the tour's queues and regions.
const POOL_BYTES: usize = PROFILE.dma_bytes(PAGE_SIZE) + (16 << 20);
static mut POOL: [MaybeUninit<u8>; POOL_BYTES] = [MaybeUninit::uninit(); POOL_BYTES];

fn run(platform: impl Platform) -> Result<(), Error> {
    let mut slots = [Slot::EMPTY; PROFILE.slots()];
    let card = Card::open(platform, &PROFILE, &mut slots)?;
    card.wait_for_port(1, Duration::from_secs(30))?;
    let _ =
        writeln!(board::console(), "card: up, with {} KiB of DMA memory", card.dma_bytes() >> 10);
    card.close()
}

extern "C" fn main() -> ! {
    let pool = &raw mut POOL;
    // SAFETY: `boot.s` calls this function once, and nothing else names `POOL`.
    let result = unsafe { board::with_card(&mut *pool, |platform| run(platform)) };
    if let Err(error) = result {
        let _ = writeln!(board::console(), "error: {error}");
    }
    board::exit(result.is_ok())
}

#[panic_handler]
fn panic(info: &PanicInfo) -> ! {
    let _ = writeln!(board::console(), "{info}");
    board::exit(false)
}
