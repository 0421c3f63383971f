//! Memory of the driver's own: mailboxes, the event ring, and what the firmware is given.

use core::ops::Range;
use core::ptr::NonNull;

use uverbs::{Errno, Fault};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Platform;
use super::dma::{Pin, addresses, allocate};

/// Whole pages, allocated and pinned.
pub(super) struct Area {
    memory: NonNull<[u8]>,
    pub(super) pin: Pin,
}

// SAFETY: the area is the only owner of its memory, which belongs to no thread.
unsafe impl Send for Area {}

impl Area {
    /// An area that has not been allocated yet.
    pub(super) const EMPTY: Self =
        Self { memory: NonNull::slice_from_raw_parts(NonNull::dangling(), 0), pin: Pin::NOTHING };

    /// Gives an empty area its memory.
    pub(super) fn allocate(&mut self, platform: &impl Platform, len: u64) -> Result<(), Fault> {
        let len = usize::try_from(len).map_err(|_| Errno::ENOMEM)?;
        let memory = allocate(platform, len, platform.page_size(), false)?;
        // SAFETY: `free` releases the pin before the memory.
        let pin = unsafe { Pin::new(platform, addresses(memory), true) };
        // SAFETY: nothing has seen the memory.
        self.pin = pin.inspect_err(|_| unsafe { platform.free(memory) })?;
        self.memory = memory;
        Ok(())
    }

    /// # Safety
    ///
    /// The card no longer uses the area.
    pub(super) unsafe fn free(&mut self, platform: &impl Platform) {
        let Self { memory, pin } = core::mem::replace(self, Self::EMPTY);
        if !memory.is_empty() {
            // SAFETY: the caller's contract, and the area is empty from now on.
            unsafe {
                pin.release(platform);
                platform.free(memory);
            }
        }
    }

    pub(super) fn addresses(&self) -> Range<usize> {
        addresses(self.memory)
    }

    /// The addresses of the bytes at these offsets.
    pub(super) fn part(&self, offsets: Range<u64>) -> Range<usize> {
        let start = self.addresses().start;
        start + offsets.start as usize..start + offsets.end as usize
    }

    /// Where the card finds the byte at `offset`.
    pub(super) fn bus_address(&self, platform: &impl Platform, offset: usize) -> u64 {
        self.pin.bus_address(platform, self.addresses().start + offset)
    }

    /// Reads a value that the card may be writing. Outside the area there are only zeros.
    pub(super) fn read<T: FromBytes>(&self, offset: usize) -> T {
        // SAFETY: the place is inside the area, and any bytes make a `T`.
        self.place(offset).map_or_else(T::new_zeroed, |place| unsafe { place.read_volatile() })
    }

    /// Writes a value for the card to read. Outside the area it is lost.
    pub(super) fn write<T: IntoBytes + Immutable>(&mut self, offset: usize, value: T) {
        if let Some(place) = self.place(offset) {
            // SAFETY: the place is inside the area.
            unsafe { place.write_volatile(value) };
        }
    }

    /// # Safety
    ///
    /// The card does not touch the area while the slice lives.
    pub(super) unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours, and by the caller's contract not the card's.
        unsafe { self.memory.as_mut() }
    }

    fn place<T>(&self, offset: usize) -> Option<NonNull<T>> {
        self.memory.len().checked_sub(offset).filter(|&room| room >= size_of::<T>())?;
        // SAFETY: `offset` is inside the allocation.
        Some(unsafe { self.memory.cast::<u8>().add(offset) }.cast()).filter(|at| at.is_aligned())
    }
}
