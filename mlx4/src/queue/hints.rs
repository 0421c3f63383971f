//! Hints to the CPU and to the compiler. None changes what the code does.

/// Starts to load the cache line at `at + AHEAD`. It is only a hint, so any address will do.
#[inline(always)]
pub(super) fn prefetch<const AHEAD: usize>(at: *const u8) {
    // SAFETY: a prefetch neither faults nor changes anything.
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    unsafe {
        core::arch::asm!(
            #[cfg(target_arch = "x86_64")]
            "prefetcht0 [{at} + {ahead}]",
            #[cfg(target_arch = "aarch64")]
            "prfm pldl1keep, [{at}, #{ahead}]",
            at = in(reg) at,
            ahead = const AHEAD,
            options(nostack, preserves_flags, readonly),
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = at;
}

/// Marks the start of a rarer path, which then loads what it needs itself. Otherwise the usual path
/// keeps those values in registers for it.
#[inline(always)]
pub(super) fn side_path() {
    core::hint::cold_path();
    core::sync::atomic::compiler_fence(core::sync::atomic::Ordering::SeqCst);
}
