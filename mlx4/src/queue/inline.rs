//! Data that travels inside its WQE.
//!
//! It is cut so that no piece crosses a chunk, and each piece has a header.

use core::ptr::NonNull;

use uverbs::{Buffer, PostError};
use zerocopy::transmute;

use super::payload::{Bounds, Payload, Use, sealed};
use crate::barrier;
use crate::hw::wqe::{CHUNK, InlineHeader, SIZE_UNIT};

const HEADER: usize = size_of::<InlineHeader>();
const PIECE: usize = CHUNK - HEADER;

/// Bytes that are copied into the request itself. They need no region, and are free again at once.
#[derive(Clone, Copy, Debug)]
pub struct Inline<'a>(pub &'a [u8]);

/// How much data fits from `offset` in a WQE of `size` bytes.
pub(super) const fn capacity(offset: usize, size: usize) -> usize {
    size - offset - HEADER * (size.div_ceil(CHUNK) - offset / CHUNK)
}

/// Where `len` bytes of data that start at `offset` end.
pub(super) const fn end(offset: usize, len: usize) -> usize {
    offset + len + HEADER * (offset % CHUNK + len).div_ceil(PIECE)
}

impl sealed::Sealed for Inline<'_> {}

impl<'c> Payload<'c> for Inline<'_> {
    #[inline(always)]
    fn check(&self, bounds: &Bounds, _: Use) -> Result<u64, PostError> {
        if self.0.len() <= bounds.inline as usize {
            Ok(self.0.len() as u64)
        } else {
            Err(PostError::InlineTooLong)
        }
    }

    #[inline(always)]
    fn needs_no_fetch(&self) -> bool {
        true
    }

    #[inline(always)]
    unsafe fn place(&self, wqe: NonNull<u8>, mut offset: usize) -> usize {
        let mut rest = self.0;
        let mut room = PIECE - offset % CHUNK;
        // SAFETY: the data is no longer than the WQE's `capacity`, which counts these same pieces.
        unsafe {
            while rest.len() > room {
                let piece;
                (piece, rest) = rest.split_at_unchecked(room);
                place_piece(wqe.add(offset), piece);
                (offset, room) = (offset + HEADER + room, PIECE);
            }
            if rest.is_empty() {
                core::hint::cold_path();
                return offset;
            }
            place_piece(wqe.add(offset), rest);
        }
        (offset + HEADER + rest.len() + SIZE_UNIT - 1) & !(SIZE_UNIT - 1)
    }

    #[inline(always)]
    fn into_buffers(self) -> impl Iterator<Item = Buffer<'c>> {
        core::iter::empty()
    }
}

/// # Safety
///
/// `piece` has 1 to [`PIECE`] bytes, which fit after a header at `at`.
#[inline(always)]
unsafe fn place_piece(at: NonNull<u8>, piece: &[u8]) {
    // SAFETY: the caller's contract, and each arm's length is between `N` and twice that.
    unsafe {
        let data = at.add(HEADER);
        // A call to `memcpy` would cost as much as the rest of the post.
        match piece.len() {
            33.. => copy_ends::<32>(piece, data),
            16.. => copy_ends::<16>(piece, data),
            8.. => copy_ends::<8>(piece, data),
            4.. => copy_ends::<4>(piece, data),
            2.. => copy_ends::<2>(piece, data),
            _ => copy_ends::<1>(piece, data),
        }
        // At the start of a chunk the header replaces the stamp, which declares the chunk ready.
        barrier::to_device();
        at.cast::<u32>().write_volatile(transmute!(InlineHeader::new(piece.len() as u32)));
    }
}

/// Copies the first and the last `N` bytes, which may overlap.
///
/// # Safety
///
/// `from` has at least `N` bytes, and `to` has room for it.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(from: &[u8], to: NonNull<u8>) {
    for offset in [0, from.len() - N] {
        // SAFETY: the caller's contract.
        unsafe { to.add(offset).as_ptr().copy_from_nonoverlapping(from.as_ptr().add(offset), N) };
    }
}
