//! What a request carries: buffers, raw ranges, or inline data.

use core::ptr::NonNull;
use core::slice;

use uverbs::{Buffer, PostError};

use super::ring;
use crate::hw::wqe::{DataSegment, InlineHeader};

/// The longest message that InfiniBand has.
const MAX_MESSAGE: u64 = 1 << 31;

/// A range of registered memory that the caller keeps alive: the raw layer under [`Buffer`].
///
/// It is posted with the same calls, and its completions carry no buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sge {
    pub(super) iova: u64,
    pub(super) len: u32,
    pub(super) lkey: u32,
}

impl Sge {
    /// `len` bytes at `iova` in the region that has `lkey`.
    ///
    /// # Safety
    ///
    /// `len` is below 2^31. From each post of this value until the request is known to be done or
    /// its queue pair is destroyed, the card may use whatever memory the key and the range name on
    /// that queue pair: nothing else writes it, and if the card writes it, nothing else reads it.
    #[inline(always)]
    pub const unsafe fn new(iova: u64, len: u32, lkey: u32) -> Self {
        Self { iova, len, lkey }
    }
}

/// The data of a request: [`Pieces`], or [`Inline`](super::Inline) bytes.
pub trait Payload<'c>: sealed::Sealed {
    /// Checks that a queue can take it, and returns its length.
    #[doc(hidden)]
    fn check(&self, bounds: &Bounds, usage: Use) -> Result<u64, PostError>;

    /// Whether the card finds all of it in the WQE.
    #[doc(hidden)]
    fn needs_no_fetch(&self) -> bool;

    /// Writes it at `offset` in a send WQE, and returns the WQE's size.
    ///
    /// # Safety
    ///
    /// It passed [`check`](Self::check) for that WQE's queue, and the card does not own the WQE.
    #[doc(hidden)]
    unsafe fn place(&self, wqe: NonNull<u8>, offset: usize) -> usize;

    #[doc(hidden)]
    fn into_buffers(self) -> impl Iterator<Item = Buffer<'c>>;
}

/// Registered memory for a request to read or fill, in order:
///
/// - one [`Buffer`], an array of them, or a `&mut` [`heapless::Vec`] of them, which a post empties;
/// - one [`Sge`] or a slice of them;
/// - `()`, for a message with no bytes.
pub trait Pieces<'c>: sealed::Sealed {
    #[doc(hidden)]
    type Piece: Piece;

    #[doc(hidden)]
    fn pieces(&self) -> &[Self::Piece];

    #[doc(hidden)]
    fn buffers(self) -> impl Iterator<Item = Buffer<'c>>;
}

pub(super) use sealed::{Bounds, Piece, Use};

#[allow(unreachable_pub, reason = "they appear in public traits, but must not be nameable")]
pub(super) mod sealed {
    pub trait Sealed {}

    /// What a queue takes.
    pub struct Bounds {
        pub(in super::super) context: usize,
        pub(in super::super) pieces: u32,
        pub(in super::super) inline: u32,
    }

    /// What the card will do with a piece.
    #[derive(Clone, Copy, PartialEq, Eq)]
    pub enum Use {
        /// Read the bytes that count.
        Source,
        /// Write the bytes that count.
        Sink,
        /// Write up to its capacity.
        Receive,
    }

    pub trait Piece {
        /// Whether it is sure to have room for a byte.
        const HAS_CAPACITY: bool;

        fn check(&self, context: usize, usage: Use) -> Result<(), super::PostError>;

        fn sge(&self, usage: Use) -> super::Sge;
    }
}

impl Piece for Buffer<'_> {
    const HAS_CAPACITY: bool = true;

    #[inline(always)]
    fn check(&self, context: usize, usage: Use) -> Result<(), PostError> {
        if if usage == Use::Source {
            self.is_source_for(context)
        } else {
            self.is_sink_for(context)
        } {
            return Ok(());
        }
        core::hint::cold_path();
        Err(if self.is_source_for(context) {
            PostError::NotWritable
        } else {
            PostError::ForeignBuffer
        })
    }

    #[inline(always)]
    fn sge(&self, usage: Use) -> Sge {
        let len = if usage == Use::Receive { self.capacity() } else { self.len() };
        Sge { iova: self.iova(), len: len as u32, lkey: self.lkey() }
    }
}

impl Piece for Sge {
    const HAS_CAPACITY: bool = false;

    #[inline(always)]
    fn check(&self, _: usize, _: Use) -> Result<(), PostError> {
        Ok(())
    }

    #[inline(always)]
    fn sge(&self, _: Use) -> Sge {
        *self
    }
}

impl<'c, L: Pieces<'c>> Payload<'c> for L {
    #[inline(always)]
    fn check(&self, bounds: &Bounds, usage: Use) -> Result<u64, PostError> {
        let pieces = self.pieces();
        let mut len = 0;
        // Every queue takes one piece, and one piece is shorter than a message: a constant list of
        // one compiles to neither check.
        if pieces.len() > 1 && pieces.len() > bounds.pieces as usize {
            return Err(PostError::TooManyPieces);
        }
        for piece in pieces {
            piece.check(bounds.context, usage)?;
            len += u64::from(piece.sge(usage).len);
        }
        if pieces.len() > 1 && len > MAX_MESSAGE && usage != Use::Receive {
            return Err(PostError::TooLong);
        }
        Ok(len)
    }

    #[inline(always)]
    fn needs_no_fetch(&self) -> bool {
        self.pieces().is_empty()
    }

    #[inline(always)]
    unsafe fn place(&self, wqe: NonNull<u8>, offset: usize) -> usize {
        let at = |index| offset + index * size_of::<DataSegment>();
        // Last to first, since the first word of a chunk declares the whole chunk ready.
        for (index, piece) in self.pieces().iter().enumerate().rev() {
            let Sge { iova, len, lkey } = piece.sge(Use::Source);
            // A count of zero would mean 2 GiB; empty inline data means nothing.
            let mut count = len;
            if len == 0 {
                // The barrier keeps this a branch, which costs less than a conditional move.
                core::hint::cold_path();
                crate::barrier::to_device();
                count = InlineHeader::INLINE;
            }
            // SAFETY: the list is no longer than the WQE has room for.
            unsafe { ring::publish(wqe.add(at(index)), &DataSegment::new(iova, count, lkey)) };
        }
        at(self.pieces().len())
    }

    #[inline(always)]
    fn into_buffers(self) -> impl Iterator<Item = Buffer<'c>> {
        self.buffers()
    }
}

/// Writes a scatter list into a receive WQE that has room for `room` entries.
///
/// # Safety
///
/// The list is no longer than that, and the card does not own the WQE.
#[inline(always)]
pub(super) unsafe fn place_scatter_list<P: Piece>(pieces: &[P], wqe: NonNull<u8>, room: u32) {
    let mut placed = 0;
    let mut place = |segment: &DataSegment| {
        // SAFETY: the caller's contract, and the end of the list is placed only if there is room.
        unsafe { ring::store(wqe.add(placed * size_of::<DataSegment>()), segment) };
        placed += 1;
        placed
    };
    // A count of zero would mean 2 GiB, and a receive has no other way to say it.
    let filled = pieces
        .iter()
        .map(|piece| piece.sge(Use::Receive))
        .filter(|sge| P::HAS_CAPACITY || sge.len != 0);
    if filled.fold(0, |_, sge| place(&DataSegment::new(sge.iova, sge.len, sge.lkey)))
        < room as usize
    {
        place(&DataSegment::END_OF_LIST);
    }
}

macro_rules! pieces {
    ($([$($generics:tt)*] $list:ty => $piece:ty, |$this:ident| $pieces:expr, $buffers:expr;)*) => {$(
        #[allow(single_use_lifetimes, clippy::extra_unused_lifetimes, reason = "raw lists ignore 'c")]
        impl<'c, $($generics)*> sealed::Sealed for $list {}

        impl<'c, $($generics)*> Pieces<'c> for $list {
            type Piece = $piece;

            #[inline(always)]
            fn pieces(&$this) -> &[$piece] {
                $pieces
            }

            #[inline(always)]
            fn buffers($this) -> impl Iterator<Item = Buffer<'c>> {
                $buffers
            }
        }
    )*};
}

pieces! {
    [] Buffer<'c> => Buffer<'c>, |self| slice::from_ref(self), core::iter::once(self);
    [const N: usize] [Buffer<'c>; N] => Buffer<'c>, |self| self, self.into_iter();
    [const N: usize] &mut heapless::Vec<Buffer<'c>, N> => Buffer<'c>, |self| self, self.drain(..);
    [] Sge => Sge, |self| slice::from_ref(self), core::iter::empty();
    [] &[Sge] => Sge, |self| self, core::iter::empty();
    [] () => Sge, |self| &[], core::iter::empty();
}
