//! What a request carries: buffers, raw ranges, or inline data.

use core::ptr::NonNull;

use uverbs::{Buffer, PostError};

use super::held::Held;
use super::{BufferList, Sge, ring};
use crate::hw::wqe::{CHUNK, DataSegment};

/// The longest message that InfiniBand has.
const MAX_MESSAGE: u64 = 1 << 31;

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
    /// `offset` is no more than a chunk.
    #[doc(hidden)]
    unsafe fn place(&self, wqe: NonNull<u8>, offset: usize) -> usize;

    #[doc(hidden)]
    fn into_held(self) -> Held<'c>;
}

/// Registered memory for a request to read or fill, in order:
///
/// - one [`Buffer`], or a [`BufferList`];
/// - one [`Sge`], or a slice of them;
/// - `()`, for a message with no bytes.
pub trait Pieces<'c>: sealed::Sealed {
    #[doc(hidden)]
    fn count(&self) -> usize;

    /// Checks that the queues of `context` may use them so, and returns the bytes that count.
    #[doc(hidden)]
    fn measure(&self, context: usize, usage: Use) -> Result<u64, PostError>;

    /// The bytes that count, of each.
    #[doc(hidden)]
    fn data(&self) -> impl AsRef<[Sge]>;

    /// The room of each that has any. A count of zero would mean 2 GiB to a receive.
    #[doc(hidden)]
    fn room(&self) -> impl Iterator<Item = Sge>;

    #[doc(hidden)]
    fn held(self) -> Held<'c>;
}

pub(super) use sealed::{Bounds, Use};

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
}

/// Whose queues may use some buffers, and whether to write them.
#[derive(Clone, Copy)]
pub(super) struct Rights {
    pub(super) context: usize,
    pub(super) is_writable: bool,
}

impl Rights {
    #[inline(always)]
    pub(super) fn of(buffer: &Buffer<'_>) -> Self {
        let context = buffer.context_id();
        Self { context, is_writable: buffer.is_sink_for(context) }
    }

    #[inline(always)]
    fn why_unfit(self, context: usize) -> PostError {
        if self.context == context { PostError::NotWritable } else { PostError::ForeignBuffer }
    }
}

impl<'c, L: Pieces<'c>> Payload<'c> for L {
    #[inline(always)]
    fn check(&self, bounds: &Bounds, usage: Use) -> Result<u64, PostError> {
        // Every queue takes one piece, and one piece is shorter than a message: a constant list of
        // one compiles to neither check.
        let is_list = self.count() > 1;
        if is_list && self.count() > bounds.pieces as usize {
            return Err(PostError::TooManyPieces);
        }
        let len = self.measure(bounds.context, usage)?;
        if is_list && len > MAX_MESSAGE && usage != Use::Receive {
            return Err(PostError::TooLong);
        }
        Ok(len)
    }

    #[inline(always)]
    fn needs_no_fetch(&self) -> bool {
        self.count() == 0
    }

    #[inline(always)]
    unsafe fn place(&self, wqe: NonNull<u8>, offset: usize) -> usize {
        let sges = self.data();
        let sges = sges.as_ref();
        // The owner bit covers the WQE's first chunk.
        let (first, later) = sges.split_at(sges.len().min((CHUNK - offset) / size_of::<Sge>()));
        let (whole, last) = later.as_chunks::<{ CHUNK / size_of::<Sge>() }>();
        // SAFETY: the list is no longer than the WQE has room for.
        unsafe {
            place_few(first, wqe.add(offset));
            let mut at = wqe.add(CHUNK);
            for chunk in whole {
                place_later_chunk(chunk, at);
                at = at.add(CHUNK);
            }
            place_later_chunk(last, at);
        }
        offset + size_of_val(sges)
    }

    #[inline(always)]
    fn into_held(self) -> Held<'c> {
        self.held()
    }
}

/// # Safety
///
/// `at` has room for `sges`, which are fewer than a chunk holds, and the card does not own it.
#[inline(always)]
unsafe fn place_few(sges: &[Sge], at: NonNull<u8>) {
    // A fixed count is unrolled, where a copy of the slice would call `memcpy`.
    for nth in 0..CHUNK / size_of::<Sge>() - 1 {
        if let Some(&sge) = sges.get(nth) {
            // SAFETY: the caller's contract.
            unsafe { at.cast().add(nth).write(sge) };
        }
    }
}

/// # Safety
///
/// `sges` fit the chunk at `at`, and the card does not own it.
#[inline(always)]
unsafe fn place_later_chunk(sges: &[Sge], at: NonNull<u8>) {
    let Some((first, rest)) = sges.split_first() else { return };
    // SAFETY: the caller's contract. The first word replaces the stamp, which declares the chunk ready.
    unsafe {
        place_few(rest, at.add(size_of::<Sge>()));
        ring::publish(at, first);
    }
}

/// Writes a scatter list into a receive WQE that has room for `room` entries.
///
/// # Safety
///
/// The list is no longer than that, and the card does not own the WQE.
#[inline(always)]
pub(super) unsafe fn place_scatter_list<'c>(list: &impl Pieces<'c>, wqe: NonNull<u8>, room: u32) {
    let mut placed = 0;
    // SAFETY: the caller's contract, and the end of the list is placed only if there is room.
    unsafe {
        for sge in list.room() {
            ring::store(wqe.add(placed * size_of::<DataSegment>()), &sge);
            placed += 1;
        }
        if placed < room as usize {
            ring::store(wqe.add(placed * size_of::<DataSegment>()), &DataSegment::END_OF_LIST);
        }
    }
}

impl sealed::Sealed for Buffer<'_> {}

impl<'c> Pieces<'c> for Buffer<'c> {
    #[inline(always)]
    fn count(&self) -> usize {
        1
    }

    #[inline(always)]
    fn measure(&self, context: usize, usage: Use) -> Result<u64, PostError> {
        // One comparison passes a buffer; only a refusal needs to know why.
        let is_fit = match usage {
            Use::Source => self.is_source_for(context),
            Use::Sink | Use::Receive => self.is_sink_for(context),
        };
        if !is_fit {
            core::hint::cold_path();
            return Err(Rights::of(self).why_unfit(context));
        }
        Ok(self.len() as u64)
    }

    #[inline(always)]
    fn data(&self) -> impl AsRef<[Sge]> {
        [Sge::data_of(self)]
    }

    #[inline(always)]
    fn room(&self) -> impl Iterator<Item = Sge> {
        core::iter::once(Sge::room_of(self))
    }

    #[inline(always)]
    fn held(self) -> Held<'c> {
        Held::buffer(Some(self))
    }
}

impl sealed::Sealed for BufferList<'_> {}

impl<'c> Pieces<'c> for BufferList<'c> {
    #[inline(always)]
    fn count(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn measure(&self, context: usize, usage: Use) -> Result<u64, PostError> {
        let Some((rights, bytes)) = self.summary() else { return Ok(0) };
        let is_fit = rights.context == context && (rights.is_writable || usage == Use::Source);
        if is_fit { Ok(bytes) } else { Err(rights.why_unfit(context)) }
    }

    #[inline(always)]
    fn data(&self) -> impl AsRef<[Sge]> {
        self.sges()
    }

    #[inline(always)]
    fn room(&self) -> impl Iterator<Item = Sge> {
        self.iter().map(Sge::room_of)
    }

    #[inline(always)]
    fn held(self) -> Held<'c> {
        Held::list(self)
    }
}

macro_rules! raw_pieces {
    ($($list:ty, |$this:ident| $sges:expr;)*) => {$(
        impl sealed::Sealed for $list {}

        impl<'c> Pieces<'c> for $list {
            #[inline(always)]
            fn count(&self) -> usize {
                self.data().as_ref().len()
            }

            #[inline(always)]
            fn measure(&self, _: usize, _: Use) -> Result<u64, PostError> {
                Ok(self.data().as_ref().iter().map(|sge| u64::from(sge.len())).sum())
            }

            #[inline(always)]
            fn data(&$this) -> impl AsRef<[Sge]> {
                $sges
            }

            #[inline(always)]
            fn room(&$this) -> impl Iterator<Item = Sge> {
                $sges.iter().copied().filter(|sge| !sge.is_empty())
            }

            #[inline(always)]
            fn held(self) -> Held<'c> {
                Held::buffer(None)
            }
        }
    )*};
}

raw_pieces! {
    Sge, |self| core::slice::from_ref(self);
    &[Sge], |self| *self;
    (), |self| &[] as &[Sge];
}
