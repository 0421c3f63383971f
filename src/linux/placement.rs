//! Maps anonymous memory at an address of a wanted kind.
//!
//! Addresses are only ever hinted. A failed `MAP_FIXED` can leave a hole in a reservation, and
//! another thread may have moved into it by the time that the reservation is unmapped.

use core::ops::Range;
use core::ptr::{self, NonNull};

use rustix::io::{self, Errno};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::param;

pub(super) const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// An attempt fails only if another thread took the address in that instant.
const ATTEMPTS: usize = 64;

/// Where a mapping may start.
#[derive(Clone, Copy)]
pub(super) enum Start {
    /// On any page.
    Anywhere,
    /// At `residue` modulo `modulus`, with no mapping beside it for the kernel to merge it with.
    Congruent { residue: usize, modulus: usize },
    /// At a multiple of `align` that `seed` picks, where the kernel puts nothing by itself.
    Random { align: usize, seed: u64 },
}

/// Has `map` make a mapping of `len` bytes, at the address that it is given as a hint.
pub(super) fn map_at(
    start: Start,
    len: usize,
    map: impl Fn(usize) -> io::Result<NonNull<[u8]>>,
) -> io::Result<NonNull<[u8]>> {
    for attempt in 0..ATTEMPTS {
        let address = match start {
            Start::Anywhere => return map(0),
            Start::Congruent { residue, modulus } => find_room(len, residue, modulus)?,
            Start::Random { align, seed } => {
                remote_address(seed.rotate_left(attempt as u32)) & !(align - 1)
            }
        };
        let mapping = map(address)?;
        if mapping.addr().get() == address {
            return Ok(mapping);
        }
        // SAFETY: just mapped, and never used.
        unsafe { unmap(mapping) };
    }
    Err(Errno::AGAIN)
}

/// A congruent address where `len` bytes and a page on each side were free a moment ago.
fn find_room(len: usize, residue: usize, modulus: usize) -> io::Result<usize> {
    let margin = param::page_size();
    let room = len.checked_add(modulus).and_then(|room| room.checked_add(margin));
    let room = map(0, room.ok_or(Errno::NOMEM)?, ProtFlags::empty(), MapFlags::NORESERVE)?;
    // SAFETY: just mapped, and never used.
    unsafe { unmap(room) };
    let lowest = room.addr().get() + margin;
    Ok(lowest + (residue.wrapping_sub(lowest) & (modulus - 1)))
}

/// An address in the fourth eighth of the address space: 2^32 pages on x86-64. Programs and heaps
/// lie near its bottom or two thirds up, and mappings grow down from its top or up from a third.
fn remote_address(seed: u64) -> usize {
    let on_stack = (&raw const seed).addr();
    let eighth = on_stack.checked_next_power_of_two().unwrap_or(usize::MAX) / 8;
    3 * eighth + (seed as usize).checked_rem(eighth).unwrap_or(0)
}

/// Maps private, anonymous memory, at `hint` if that is not zero and is free.
pub(super) fn map(
    hint: usize,
    len: usize,
    rights: ProtFlags,
    flags: MapFlags,
) -> io::Result<NonNull<[u8]>> {
    let (hint, flags) = (ptr::without_provenance_mut(hint), flags | MapFlags::PRIVATE);
    // SAFETY: no caller passes `FIXED`, so nothing is replaced.
    let start = unsafe { mm::mmap_anonymous(hint, len, rights, flags) }?;
    Ok(NonNull::slice_from_raw_parts(NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len))
}

/// # Safety
///
/// `mapping` is the caller's, and is not used again.
pub(super) unsafe fn unmap(mapping: NonNull<[u8]>) {
    // SAFETY: the caller's contract. It fails only at vm.max_map_count, and then merely leaks.
    let _leaked = unsafe { mm::munmap(mapping.as_ptr().cast(), mapping.len()) };
}

pub(super) fn addresses(memory: NonNull<[u8]>) -> Range<u64> {
    let start = memory.addr().get() as u64;
    start..start.saturating_add(memory.len() as u64)
}
