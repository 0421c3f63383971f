//! One thread's stock of a pool's buffers.

use core::fmt;

use super::depot;
use crate::table::Lease;
use crate::{Buffer, Error, PostError, Rejected};

const ROOM: usize = 2 * PoolCache::MAX_BATCH;

/// Free buffers of a [`Pool`](super::Pool) that one thread keeps. Taking one and giving one back need
/// no lock and no atomic operation, except once per batch. The last one in is the first one out,
/// while the CPU still has it cached.
///
/// Dropping it returns its buffers to the pool.
pub struct PoolCache<'c> {
    pool: Lease<'c>,
    size: u32,
    /// At most [`MAX_BATCH`](Self::MAX_BATCH).
    batch: usize,
    /// At most two batches.
    len: usize,
    /// The first `len` are buffers, with a counted lease each.
    ends: [u64; ROOM],
}

impl<'c> PoolCache<'c> {
    /// The largest batch.
    pub const MAX_BATCH: usize = 128;

    pub(super) fn new(pool: Lease<'c>, size: u32, batch: usize) -> Result<Self, Error> {
        if batch == 0 {
            return Err(Error::Invalid("a batch needs at least one buffer"));
        }
        Error::check_limit("the size of a batch", batch as u64, Self::MAX_BATCH as u64)?;
        Ok(Self { pool, size, batch, len: 0, ends: [0; ROOM] })
    }

    /// How many buffers it holds.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none, so that the next take goes to the pool.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The capacity of a buffer when it is taken.
    #[inline(always)]
    pub fn buffer_size(&self) -> usize {
        self.size as usize
    }

    /// Takes a buffer, as [`Pool::take`](super::Pool::take) does. `None` if both this cache and the
    /// pool are empty; other caches may still have some.
    #[inline(always)]
    pub fn take(&mut self) -> Option<Buffer<'c>> {
        if self.len == 0 {
            self.refill();
        }
        self.len = self.len.checked_sub(1)?;
        // SAFETY: `len` was at most `ROOM`, and the cache no longer counts that buffer.
        Some(unsafe {
            Buffer::from_pool(&self.pool, *self.ends.get_unchecked(self.len), self.size)
        })
    }

    /// Gives a buffer back, whichever thread took it.
    ///
    /// # Errors
    ///
    /// [`PostError::ForeignPool`], with the buffer handed back.
    #[inline(always)]
    pub fn give(&mut self, buffer: Buffer<'c>) -> Result<(), Rejected<Buffer<'c>, PostError>> {
        let end = buffer.into_pool(&self.pool).map_err(|value| {
            core::hint::cold_path();
            Rejected { error: PostError::ForeignPool, value }
        })?;
        if self.len == 2 * self.batch {
            self.return_oldest(self.batch);
        }
        // SAFETY: `len` is now below two batches, which is at most `ROOM`.
        unsafe { *self.ends.get_unchecked_mut(self.len) = end };
        self.len += 1;
        Ok(())
    }

    /// Returns all of its buffers to the pool, for other threads.
    pub fn flush(&mut self) {
        self.return_oldest(self.len);
    }

    #[cold]
    fn refill(&mut self) {
        let room = self.ends.get_mut(..self.batch).unwrap_or_default();
        self.len = depot::withdraw(&self.pool, room);
    }

    #[cold]
    fn return_oldest(&mut self, count: usize) {
        let held = self.ends.get_mut(..self.len).unwrap_or_default();
        if let Some(oldest) = held.get(..count) {
            // SAFETY: they are this cache's, which forgets them.
            unsafe { depot::deposit(&self.pool, oldest) };
            held.copy_within(count.., 0);
            self.len -= count;
        }
    }
}

impl Drop for PoolCache<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}

impl fmt::Debug for PoolCache<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PoolCache({} buffers, batches of {})", self.len, self.batch)
    }
}
