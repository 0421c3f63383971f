//! Rings of equal slots, and the stores that fill them.

use core::ptr::NonNull;

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The shape of a ring: both numbers are powers of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) slots: u32,
    pub(super) stride: u32,
}

impl Shape {
    pub(super) fn bytes(self) -> usize {
        self.slots as usize * self.stride as usize
    }
}

/// A ring that the card reads or writes. Indices count for ever and wrap at 2^32.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    start: NonNull<u8>,
    mask: u32,
    stride: u32,
}

impl Ring {
    /// Stands for a ring that a queue pair lacks. Its one slot has no bytes.
    pub(super) const ABSENT: Self = Self { start: NonNull::dangling(), mask: 0, stride: 0 };

    /// # Safety
    ///
    /// `start` is aligned to 16, and a ring of this shape lies there for as long as the result is used.
    pub(super) unsafe fn new(start: NonNull<u8>, shape: Shape) -> Self {
        Self { start, mask: shape.slots - 1, stride: shape.stride }
    }

    #[inline(always)]
    pub(super) fn slots(self) -> u32 {
        self.mask + 1
    }

    #[inline(always)]
    pub(super) fn stride(self) -> usize {
        self.stride as usize
    }

    #[inline(always)]
    pub(super) fn position(self, index: u32) -> usize {
        (index & self.mask) as usize
    }

    #[inline(always)]
    pub(super) fn slot(self, index: u32) -> NonNull<u8> {
        // SAFETY: the position is below the number of slots.
        unsafe { self.start.add(self.position(index) * self.stride()) }
    }
}

/// Stores `segments` at `at`, eight bytes at a time. Left to itself, the compiler stores each field.
///
/// # Safety
///
/// `at` is aligned to 8 and valid for the write, and the card does not own those bytes yet.
#[inline(always)]
pub(super) unsafe fn store<T: IntoBytes + Immutable>(at: NonNull<u8>, segments: &T) {
    const { assert!(size_of::<T>().is_multiple_of(size_of::<u64>())) };
    for (index, word) in segments.as_bytes().as_chunks().0.iter().enumerate() {
        // SAFETY: the caller's contract.
        unsafe { at.cast::<u64>().add(index).write_volatile(u64::from_ne_bytes(*word)) };
    }
}

/// Stores a 16-byte segment whose first word tells the card that it, and what came before, is ready.
///
/// # Safety
///
/// As for [`store`].
#[inline(always)]
pub(super) unsafe fn publish<T: IntoBytes + Immutable>(at: NonNull<u8>, segment: &T) {
    const { assert!(size_of::<T>() == size_of::<[u64; 2]>()) };
    let [first, second] = <[u64; 2]>::read_from_bytes(segment.as_bytes()).unwrap_or_default();
    // SAFETY: the caller's contract.
    unsafe {
        store(at.add(size_of::<u64>()), &second);
        crate::barrier::to_device();
        store(at, &first);
    }
}
