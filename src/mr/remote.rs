//! A region on the other side of a connection.

use core::fmt;
use core::ops::Range;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Error;
use crate::buffer::check_range;

/// The address, length and key of a peer's region, or of a part of it.
///
/// It is 20 big-endian bytes in that order, ready to send: see [`IntoBytes`] and [`FromBytes`].
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct RemoteRegion {
    iova: U64,
    len: U64,
    rkey: U32,
}

impl RemoteRegion {
    /// A region that the peer described in some other way.
    #[inline(always)]
    pub const fn new(iova: u64, len: u64, rkey: u32) -> Self {
        Self { iova: U64::new(iova), len: U64::new(len), rkey: U32::new(rkey) }
    }

    /// The address of the first byte.
    #[inline(always)]
    pub const fn iova(&self) -> u64 {
        self.iova.get()
    }

    /// The size in bytes.
    #[inline(always)]
    pub const fn len(&self) -> u64 {
        self.len.get()
    }

    /// Whether it has no bytes.
    pub const fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The remote key.
    #[inline(always)]
    pub const fn rkey(&self) -> u32 {
        self.rkey.get()
    }

    /// The part at `range`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::Invalid`] if the range runs backwards.
    #[inline]
    pub fn slice(&self, range: Range<u64>) -> Result<Self, Error> {
        let len =
            range.end.checked_sub(range.start).ok_or(Error::Invalid("the range runs backwards"))?;
        check_range(range.start, len, self.len())?;
        // A peer may describe a range that wraps; its own card refuses that.
        Ok(Self::new(self.iova().wrapping_add(range.start), len, self.rkey()))
    }

    /// The part from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`].
    #[inline]
    pub fn at(&self, offset: u64) -> Result<Self, Error> {
        self.slice(offset..self.len().max(offset))
    }
}

impl fmt::Debug for RemoteRegion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "RemoteRegion({} bytes at {:#x}, key {:#x})",
            self.len(),
            self.iova(),
            self.rkey()
        )
    }
}
