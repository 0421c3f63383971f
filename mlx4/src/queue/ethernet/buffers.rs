//! What the queues need from a buffer and from its allocator.

use uverbs::{Buffer, PoolCache, PostError};

use crate::queue::payload::{Pieces, Use};

/// Where a [`FrameBuffer`] lies. Unlike an [`Sge`](crate::Sge), it cannot be posted by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The address that the card knows its first byte by.
    pub iova: u64,
    /// Its length, below 2^31.
    pub len: u32,
    /// Its region's local key.
    pub lkey: u32,
}

/// Registered memory that holds a frame, or a segment of one. A queue keeps the value itself while
/// the card has the memory, so a pointer to a framework's own descriptor will do.
///
/// # Safety
///
/// The value is the only way to the bytes that [`room`](Self::room) and [`data`](Self::data) name,
/// and they stay allocated and registered until it is dropped, however long that takes. The room is
/// not empty. The answers change only through `&mut self`, and no method panics.
pub unsafe trait FrameBuffer {
    /// Where the card may put a frame: all of the buffer after its headroom.
    fn room(&self) -> Span;

    /// Records that up to `len` bytes of the room were filled, and returns how many fit.
    fn fill(&mut self, len: u32) -> u32;

    /// The bytes to send.
    fn data(&self) -> Span;

    /// The same bytes, if the CPU may read them. Without them nothing is inlined or segmented.
    fn bytes(&self) -> Option<&[u8]>;

    /// Checks that the context with this [id](crate::Context::id) may read it, or write it too.
    ///
    /// # Errors
    ///
    /// Why it may not.
    #[inline(always)]
    fn check(&self, context: usize, writes: bool) -> Result<(), PostError> {
        let _ = (context, writes);
        Ok(())
    }
}

/// Where a queue gets empty buffers, and leaves those that it is done with.
pub trait Supply<B> {
    /// An empty buffer, if there is one just now.
    fn take(&mut self) -> Option<B>;

    /// Takes a buffer back.
    fn give(&mut self, buffer: B);
}

// SAFETY: a buffer is an exclusive piece of a region that it keeps registered, and `check` refuses
// it on any other context.
unsafe impl FrameBuffer for Buffer<'_> {
    #[inline(always)]
    fn room(&self) -> Span {
        Span { len: self.capacity() as u32, ..FrameBuffer::data(self) }
    }

    #[inline(always)]
    fn fill(&mut self, len: u32) -> u32 {
        self.fit(len)
    }

    #[inline(always)]
    fn data(&self) -> Span {
        Span { iova: self.iova(), len: self.len() as u32, lkey: self.lkey() }
    }

    #[inline(always)]
    fn bytes(&self) -> Option<&[u8]> {
        Buffer::bytes(self).ok()
    }

    #[inline(always)]
    fn check(&self, context: usize, writes: bool) -> Result<(), PostError> {
        self.measure(context, if writes { Use::Receive } else { Use::Source }).map(drop)
    }
}

impl<'c> Supply<Buffer<'c>> for PoolCache<'c> {
    #[inline(always)]
    fn take(&mut self) -> Option<Buffer<'c>> {
        PoolCache::take(self)
    }

    #[inline(always)]
    fn give(&mut self, buffer: Buffer<'c>) {
        // A buffer from elsewhere finds its own way home when it is dropped.
        let _ = PoolCache::give(self, buffer);
    }
}

/// A stack of free buffers. It must have room for them all, or it drops what it is given.
impl<B, const N: usize> Supply<B> for heapless::Vec<B, N> {
    #[inline(always)]
    fn take(&mut self) -> Option<B> {
        self.pop()
    }

    #[inline(always)]
    fn give(&mut self, buffer: B) {
        let _ = self.push(buffer);
    }
}
