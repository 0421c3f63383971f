//! One entry of a gather or scatter list, in the form that the card reads.

use core::fmt;

use uverbs::Buffer;
use zerocopy::{Immutable, IntoBytes};

use crate::hw::wqe::{DataSegment, InlineHeader};

/// A range of registered memory that the caller keeps alive: the raw layer under [`Buffer`].
///
/// It is posted with the same calls, and its completions carry no buffer.
#[derive(Clone, Copy, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Sge {
    /// The two big-endian words of a [`DataSegment`].
    count_key: u64,
    iova: u64,
}

static_assertions::assert_eq_size!(Sge, DataSegment);

impl Sge {
    /// `len` bytes at `iova` in the region that has `lkey`.
    ///
    /// # Safety
    ///
    /// `len` is below 2^31. From each post of this value until the request is known to be done or
    /// its queue pair is destroyed, the card may use whatever memory the key and the range name on
    /// that queue pair: nothing else writes it, and if the card writes it, nothing else reads it.
    #[inline(always)]
    pub unsafe fn new(iova: u64, len: u32, lkey: u32) -> Self {
        Self::format(iova, count(len), lkey.into())
    }

    /// The bytes of `buffer` that count.
    #[inline(always)]
    pub(super) fn data_of(buffer: &Buffer<'_>) -> Self {
        Self::format(buffer.iova(), count(buffer.len() as u32), buffer.lkey_word())
    }

    /// The whole capacity of `buffer`, which is never zero.
    #[inline(always)]
    pub(super) fn room_of(buffer: &Buffer<'_>) -> Self {
        Self::format(buffer.iova(), buffer.capacity() as u32, buffer.lkey_word())
    }

    #[inline(always)]
    fn format(iova: u64, count: u32, lkey: u64) -> Self {
        let count = u64::from(count.to_be());
        let count = if cfg!(target_endian = "big") { count << u32::BITS } else { count };
        Self { count_key: count | lkey.to_be(), iova: iova.to_be() }
    }

    /// The address that the card knows its first byte by.
    #[inline(always)]
    pub fn iova(&self) -> u64 {
        u64::from_be(self.iova)
    }

    /// How many bytes it has.
    #[inline(always)]
    pub fn len(&self) -> u32 {
        (u64::from_be(self.count_key) >> u32::BITS) as u32 & !InlineHeader::INLINE
    }

    /// Whether it has no bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Its region's local key.
    #[inline(always)]
    pub fn lkey(&self) -> u32 {
        u64::from_be(self.count_key) as u32
    }
}

/// A count of zero would mean 2 GiB, so no bytes are sent as empty inline data.
#[inline(always)]
fn count(len: u32) -> u32 {
    if len != 0 {
        return len;
    }
    core::hint::cold_path();
    // Keeps this a branch, which costs less than a conditional move.
    core::hint::black_box(());
    InlineHeader::INLINE
}

impl fmt::Debug for Sge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Sge({} bytes at {:#x} under {:#x})", self.len(), self.iova(), self.lkey())
    }
}
