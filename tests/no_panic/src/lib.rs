//! The panic handler calls a function that does not exist, so this library links only if the
//! optimiser has removed every path to a panic.
//!
//! Each call is the body of a function of its own, whose arguments the optimiser knows nothing about.

#![no_std]

#[cfg(not(feature = "planted"))]
#[macro_use]
mod keep;
#[cfg(not(feature = "planted"))]
mod queues;
#[cfg(not(feature = "planted"))]
mod regions;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        safe fn a_panic_is_reachable() -> !;
    }
    a_panic_is_reachable()
}

#[cfg(feature = "planted")]
#[unsafe(no_mangle)]
fn planted(buffer: &mlx4::Buffer<'_>) -> u8 {
    buffer.bytes().map_or(0, |bytes| bytes[0])
}
