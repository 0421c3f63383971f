//! Ordering the CPU's accesses to memory against the card's.
//!
//! Rust's fences order only between CPUs, which on some architectures is less than a device needs.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("the DMA barriers of this architecture are not known");

/// The card sees earlier writes to memory before any later write, to memory or to a register.
#[inline(always)]
pub(crate) fn to_device() {
    #[cfg(target_arch = "x86_64")]
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    // SAFETY: a barrier changes no state.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        core::arch::asm!("dmb oshst", options(nostack, preserves_flags));
    }
}

/// Later reads see everything that the card wrote before what was just read.
#[inline(always)]
pub(crate) fn from_device() {
    #[cfg(target_arch = "x86_64")]
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
    // SAFETY: a barrier changes no state.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        core::arch::asm!("dmb oshld", options(nostack, preserves_flags));
    }
}
