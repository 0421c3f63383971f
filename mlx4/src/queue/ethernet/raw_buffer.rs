//! The raw layer's buffer, for memory that a framework manages.

use core::ptr::NonNull;
use core::slice;

use super::{FrameBuffer, Span};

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
