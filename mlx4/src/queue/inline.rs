//! Data that travels inside its WQE.
//!
//! It is cut so that no piece crosses a chunk, and each piece has a header.

use core::ptr::NonNull;

use uverbs::PostError;
use zerocopy::transmute;

use super::held::Held;
use super::payload::{Bounds, Payload, Use, sealed};
use crate::barrier;
use crate::hw::wqe::{CHUNK, InlineHeader, SIZE_UNIT};

const HEADER: usize = size_of::<InlineHeader>();
const PIECE: usize = CHUNK - HEADER;
/// What one move copies.
const VECTOR: usize = 16;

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
    unsafe fn place(&self, wqe: NonNull<u8>, offset: usize) -> usize {
        // SAFETY: the data is no longer than the WQE's `capacity`, which counts these same pieces.
        unsafe {
            // Two ranges, so that each leaves `place_piece` fewer lengths to tell apart.
            let (len, first) = (self.0.len(), PIECE - offset % CHUNK);
            if len.wrapping_sub(VECTOR) <= first - VECTOR {
                let size = place_last(wqe, offset, self.0);
                core::hint::assert_unchecked(size <= (offset / CHUNK + 1) * CHUNK);
                return size;
            }
            core::hint::cold_path();
            if (1..VECTOR).contains(&len) {
                return place_last(wqe, offset, self.0);
            }
            let Some((first, rest)) = self.0.split_at_checked(first) else { return offset };
            place_piece(wqe.add(offset), first);
            place_rest(wqe, offset + HEADER + first.len(), rest)
        }
    }

    #[inline(always)]
    fn into_held(self) -> Held<'c> {
        Held::buffer(None)
    }
}

/// Places what is left after the first piece, and returns the WQE's size.
///
/// # Safety
///
/// As for [`Payload::place`]. A chunk starts at `offset`, and `rest` is not empty.
#[inline(never)]
unsafe fn place_rest(wqe: NonNull<u8>, mut offset: usize, mut rest: &[u8]) -> usize {
    // SAFETY: the caller's contract.
    unsafe {
        while rest.len() > PIECE {
            place_piece(wqe.add(offset), rest.get_unchecked(..PIECE));
            (offset, rest) = (offset + CHUNK, rest.get_unchecked(PIECE..));
        }
        place_last(wqe, offset, rest)
    }
}

/// Places the last piece, and returns the WQE's size.
///
/// # Safety
///
/// As for [`place_piece`], at `offset` in `wqe`.
#[inline(always)]
unsafe fn place_last(wqe: NonNull<u8>, offset: usize, piece: &[u8]) -> usize {
    // SAFETY: the caller's contract.
    unsafe { place_piece(wqe.add(offset), piece) };
    (offset + HEADER + piece.len() + SIZE_UNIT - 1) & !(SIZE_UNIT - 1)
}

/// # Safety
///
/// `piece` has 1 to [`PIECE`] bytes, which fit after a header at `at`.
#[inline(always)]
unsafe fn place_piece(at: NonNull<u8>, piece: &[u8]) {
    // SAFETY: the caller's contract, and each copy has between `N` bytes and twice that.
    unsafe {
        let data = at.add(HEADER);
        // A call to `memcpy` would cost as much as the rest of the post.
        match piece.len() {
            VECTOR.. => {
                copy_ends::<VECTOR>(piece, data);
                if piece.len() > 2 * VECTOR {
                    let middle = piece.get_unchecked(VECTOR..(3 * VECTOR).min(piece.len()));
                    copy_ends::<VECTOR>(middle, data.add(VECTOR));
                }
            }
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
