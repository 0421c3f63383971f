//! Buffers of a pool. Each is the only owner of its cell, so its start can move within that.

use core::mem::ManuallyDrop;

use super::{Buffer, Iova, Sizes, check_range};
use crate::Error;
use crate::table::Lease;

impl<'c> Buffer<'c> {
    /// # Safety
    ///
    /// The caller owns the cell of `pool` that ends at `end` and a counted lease, and gives them up.
    /// `size` is that of the pool's buffers.
    #[inline(always)]
    pub(crate) unsafe fn from_pool(pool: &Lease<'c>, end: u64, size: u32) -> Self {
        let region = ManuallyDrop::new(Lease { slot: pool.slot });
        Self { region, iova: Iova::new(end - u64::from(size)), sizes: Sizes::new(size, size) }
    }

    /// Undoes [`from_pool`](Self::from_pool), unless the buffer is not of `pool`.
    #[inline(always)]
    pub(crate) fn into_pool(self, pool: &Lease<'c>) -> Result<u64, Self> {
        if core::ptr::eq(self.region.slot, pool.slot) {
            Ok(ManuallyDrop::new(self).end())
        } else {
            Err(self)
        }
    }

    #[inline(always)]
    pub(super) fn end(&self) -> u64 {
        self.iova() + u64::from(self.sizes.capacity())
    }

    pub(super) fn check_unpooled(&self) -> Result<(), Error> {
        match self.view().depot() {
            Some(_) => Err(Error::Invalid("the buffers of a pool cannot be split or joined")),
            None => Ok(()),
        }
    }

    /// How many bytes [`prepend`](Self::prepend) can add. Only the buffers of a pool have any.
    #[inline]
    pub fn headroom(&self) -> usize {
        self.view().depot().map_or(0, |pool| (pool.cell - self.sizes.capacity()) as usize)
    }

    /// Makes `len` bytes of the headroom the first that count, to hold a header.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] above the headroom.
    #[inline]
    pub fn prepend(&mut self, len: usize) -> Result<(), Error> {
        check_range(0, len as u64, self.headroom() as u64)?;
        self.iova = Iova::new(self.iova() - len as u64);
        self.sizes = Sizes::new(self.sizes.len() + len as u32, self.sizes.capacity() + len as u32);
        Ok(())
    }

    /// Gives up the first `len` bytes that count. In a pool's buffer, they become headroom.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] if fewer count, or if no capacity would be left.
    #[inline]
    pub fn strip(&mut self, len: usize) -> Result<(), Error> {
        check_range(0, len as u64, self.sizes.len().min(self.sizes.capacity() - 1).into())?;
        self.iova = Iova::new(self.iova() + len as u64);
        self.sizes = Sizes::new(self.sizes.len() - len as u32, self.sizes.capacity() - len as u32);
        Ok(())
    }
}
