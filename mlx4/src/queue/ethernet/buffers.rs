//! What the queues need from a buffer and from its allocator, and the raw layer's buffer.

use core::ptr::NonNull;
use core::slice;

use uverbs::{Buffer, PoolCache, PostError};

use crate::Sge;
use crate::queue::payload::{Pieces, Use};

/// Where a [`FrameBuffer`] lies. Unlike an [`Sge`], it cannot be posted by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The address that the card knows its first byte by.
    pub iova: u64,
    /// Its length, below 2^31.
    pub len: u32,
    /// Its region's local key.
    pub lkey: u32,
}

impl From<Sge> for Span {
    #[inline(always)]
    fn from(sge: Sge) -> Self {
        Self { iova: sge.iova(), len: sge.len(), lkey: sge.lkey() }
    }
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

/// A framework's own buffer, in a region whose iovas are the CPU's addresses.
#[derive(Debug)]
pub struct RawBuffer {
    /// The framework's own number for it, which the queues pass through.
    pub cookie: u64,
    /// The first byte after the headroom.
    start: NonNull<u8>,
    lkey: u32,
    capacity: u16,
    len: u16,
}

// SAFETY: it is the only way to its bytes, which belong to no thread.
unsafe impl Send for RawBuffer {}

impl RawBuffer {
    /// The bytes of `memory` after `headroom`, up to 65,535 of them, none of which count yet. `None`
    /// if the headroom leaves none.
    ///
    /// # Safety
    ///
    /// `memory` is initialised and lies in the region that has `lkey`, in the protection domain of
    /// every queue that it is given to. Nothing else touches or frees it until a queue has handed it
    /// back, or was destroyed with success.
    #[inline]
    pub unsafe fn new(
        memory: NonNull<[u8]>,
        headroom: usize,
        lkey: u32,
        cookie: u64,
    ) -> Option<Self> {
        let capacity = memory.len().checked_sub(headroom).filter(|&capacity| capacity != 0)?;
        // SAFETY: the headroom lies within the memory.
        let start = unsafe { memory.cast::<u8>().add(headroom) };
        Some(Self {
            cookie,
            start,
            lkey,
            capacity: capacity.try_into().unwrap_or(u16::MAX),
            len: 0,
        })
    }

    /// The bytes that count. [`fill`](FrameBuffer::fill) sets how many do.
    #[inline(always)]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the contract of `new`, and `len` is at most the capacity.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), self.len.into()) }
    }

    #[inline(always)]
    fn first(&self, len: u16) -> Span {
        Span { iova: self.start.expose_provenance().get() as u64, len: len.into(), lkey: self.lkey }
    }
}

// SAFETY: the contract of `new`.
unsafe impl FrameBuffer for RawBuffer {
    #[inline(always)]
    fn room(&self) -> Span {
        self.first(self.capacity)
    }

    #[inline(always)]
    fn fill(&mut self, len: u32) -> u32 {
        self.len = len.min(self.capacity.into()) as u16;
        self.len.into()
    }

    #[inline(always)]
    fn data(&self) -> Span {
        self.first(self.len)
    }

    #[inline(always)]
    fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: as in `bytes_mut`.
        Some(unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len.into()) })
    }
}
