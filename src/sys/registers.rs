//! Device pages, and how their registers are reached.

use core::ptr::NonNull;

use volatile::VolatilePtr;

/// A page of the device, as `mmap` on its uverbs file names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RegisterPage {
    /// The file offset, in pages.
    pub index: u64,
    /// Whether it will be written.
    pub writable: bool,
}

/// A window of device registers. Values pass as they lie in memory: byte order is the caller's.
///
/// The data path is compiled against this type, so on hardware a doorbell is one store, and on a
/// model in the same process it is one call.
///
/// # Safety
///
/// Each call reaches the device as one access of its size, in program order. Clones reach the same
/// registers.
pub unsafe trait Registers: Clone + Send + Sync {
    /// Reads a register.
    ///
    /// # Safety
    ///
    /// The window is still mapped, `offset` is aligned and inside it, and whatever the device does
    /// in response is the caller's to allow.
    unsafe fn read32(&self, offset: usize) -> u32;

    /// Writes a register.
    ///
    /// # Safety
    ///
    /// As for [`read32`](Self::read32).
    unsafe fn write32(&self, offset: usize, value: u32);

    /// Writes a 64-bit register.
    ///
    /// # Safety
    ///
    /// As for [`read32`](Self::read32).
    unsafe fn write64(&self, offset: usize, value: u64);

    /// Writes 64 bytes, in ascending order and in pieces of at least 8.
    ///
    /// # Safety
    ///
    /// As for [`read32`](Self::read32); `offset` is a multiple of 64.
    #[inline(always)]
    unsafe fn write_block(&self, offset: usize, block: &[u64; 8]) {
        for (index, &word) in block.iter().enumerate() {
            // SAFETY: the caller's contract.
            unsafe { self.write64(offset + index * size_of::<u64>(), word) };
        }
    }
}

/// Registers that are mapped into the address space.
#[derive(Clone, Copy, Debug)]
pub struct Mmio(NonNull<u8>);

impl Mmio {
    /// The window that starts at `base`.
    pub const fn new(base: NonNull<u8>) -> Self {
        Self(base)
    }

    /// Where the window starts.
    pub const fn base(self) -> NonNull<u8> {
        self.0
    }

    /// # Safety
    ///
    /// As for [`Registers::read32`].
    #[inline(always)]
    unsafe fn register<T>(&self, offset: usize) -> VolatilePtr<'_, T> {
        // SAFETY: the caller keeps `offset` aligned and inside a live mapping.
        unsafe { VolatilePtr::new(self.0.add(offset).cast()) }
    }
}

// SAFETY: device memory belongs to no thread, and every access is an unsafe call.
unsafe impl Send for Mmio {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mmio {}

// SAFETY: volatile accesses are neither merged nor reordered, and on a 64-bit target not split.
unsafe impl Registers for Mmio {
    #[inline(always)]
    unsafe fn read32(&self, offset: usize) -> u32 {
        // SAFETY: the caller's contract.
        unsafe { self.register(offset) }.read()
    }

    #[inline(always)]
    unsafe fn write32(&self, offset: usize, value: u32) {
        // SAFETY: the caller's contract.
        unsafe { self.register(offset) }.write(value);
    }

    #[inline(always)]
    unsafe fn write64(&self, offset: usize, value: u64) {
        // SAFETY: the caller's contract.
        unsafe { self.register(offset) }.write(value);
    }
}
