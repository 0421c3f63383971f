//! Orders the CPU's accesses as the card sees them.
//!
//! Rust's own fences order only what other CPUs see, which on Arm is not enough.

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64", target_arch = "riscv64")))]
compile_error!("the DMA barriers of this architecture are not known");

#[cfg(target_arch = "x86_64")]
use core::sync::atomic::{Ordering::Acquire, Ordering::Release, compiler_fence};

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn sfence() {
    // SAFETY: a barrier changes no register and no memory.
    unsafe { core::arch::asm!("sfence", options(nostack, preserves_flags)) };
}

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86_64:expr, $aarch64:literal, $riscv64:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name() {
            #[cfg(target_arch = "x86_64")]
            $x86_64;
            #[cfg(not(target_arch = "x86_64"))]
            // SAFETY: a barrier changes no register and no memory.
            unsafe {
                #[cfg(target_arch = "aarch64")]
                core::arch::asm!($aarch64, options(nostack, preserves_flags));
                #[cfg(target_arch = "riscv64")]
                core::arch::asm!($riscv64, options(nostack, preserves_flags));
            }
        }
    )*};
}

// All but one are barriers to the compiler too, which keeps volatile accesses in order anyway.
// x86 keeps stores in order, and loads from write-back memory too, as Linux's `dma_rmb` assumes.
barriers! {
    /// Earlier stores reach the card before later ones, to memory or to a register.
    to_device: compiler_fence(Release), "dmb oshst", "fence ow,ow";
    /// As [`to_device`], if the earlier stores and the later ones are all volatile.
    volatile_to_device: {}, "dmb oshst", "fence ow,ow";
    /// Earlier loads of what the card wrote happen before later loads and stores.
    from_device: compiler_fence(Acquire), "dmb oshld", "fence ir,iorw";
    /// As [`to_device`], for write-combining mappings too, whose buffers it empties.
    flush_combined_writes: sfence(), "dsb st", "fence ow,ow";
}
