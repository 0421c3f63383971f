//! Exclusive pieces of a region.

mod pooled;
mod view;

use core::mem::ManuallyDrop;
use core::{fmt, slice};

pub(crate) use view::View;

use crate::table::Lease;
use crate::{Error, Rejected};

/// An exclusive piece of a region. Posting moves it into a queue, and its completion hands it back,
/// so the CPU and the card never use it at the same time.
///
/// It has a fixed [`capacity`](Self::capacity), of which the first [`len`](Self::len) bytes count:
/// those are what a send or a write takes and a read fills. A receive may fill the whole capacity,
/// and sets the length.
///
/// While it exists, its region stays registered and cannot be changed.
pub struct Buffer<'c> {
    region: ManuallyDrop<Lease<'c>>,
    /// Big-endian, as it is posted.
    iova: Iova,
    sizes: Sizes,
}

/// Not zerocopy's, whose bytes the compiler does not always move as one word.
#[derive(Clone, Copy)]
struct Iova(u64);

impl Iova {
    #[inline(always)]
    const fn new(iova: u64) -> Self {
        Self(iova.to_be())
    }
}

/// A length and a capacity in one word, so that a buffer moves in three stores.
#[derive(Clone, Copy)]
struct Sizes(u64);

impl Sizes {
    #[inline(always)]
    const fn new(len: u32, capacity: u32) -> Self {
        Self((capacity as u64) << u32::BITS | len as u64)
    }

    #[inline(always)]
    const fn len(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    const fn capacity(self) -> u32 {
        (self.0 >> u32::BITS) as u32
    }

    #[inline(always)]
    const fn with_len(self, len: u32) -> Self {
        Self::new(len, self.capacity())
    }
}

impl<'c> Buffer<'c> {
    /// The largest capacity: the length in a scatter entry has 31 bits.
    pub const MAX_CAPACITY: usize = i32::MAX as usize;

    /// # Safety
    ///
    /// The bytes lie in the region that `region` leases, and no other buffer has any of them.
    pub(crate) unsafe fn new(region: &Lease<'c>, iova: u64, len: usize) -> Result<Self, Error> {
        if len == 0 {
            return Err(Error::Invalid("a buffer cannot be empty; set its length to zero instead"));
        }
        Error::check_limit("the size of a buffer", len as u64, Self::MAX_CAPACITY as u64)?;
        let region = ManuallyDrop::new(region.clone());
        Ok(Self { region, iova: Iova::new(iova), sizes: Sizes::new(len as u32, len as u32) })
    }

    #[inline(always)]
    pub(crate) fn region(&self) -> &Lease<'c> {
        &self.region
    }

    #[inline(always)]
    fn view(&self) -> &View {
        &self.region.slot.view
    }

    #[inline(always)]
    fn postable(&self) -> view::Postable {
        // SAFETY: this buffer is out.
        unsafe { self.view().postable() }
    }

    /// How many bytes count.
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.sizes.len() as usize
    }

    /// Whether no bytes count.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.sizes.len() == 0
    }

    /// How many bytes it has; never zero.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.sizes.capacity() as usize
    }

    /// Sets how many bytes count, and touches none.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] above the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) -> Result<(), Error> {
        check_range(0, len as u64, self.sizes.capacity().into())?;
        self.sizes = self.sizes.with_len(len as u32);
        Ok(())
    }

    /// Makes as many of `len` bytes count as it has, and returns how many that is.
    #[inline(always)]
    pub fn fit(&mut self, len: u32) -> u32 {
        self.sizes = self.sizes.with_len(len.min(self.sizes.capacity()));
        self.sizes.len()
    }

    /// The address that the card knows its first byte by.
    #[inline(always)]
    pub fn iova(&self) -> u64 {
        u64::from_be(self.iova.0)
    }

    /// Its region's local key.
    #[inline(always)]
    pub fn lkey(&self) -> u32 {
        self.lkey_word() as u32
    }

    /// For providers: the same key in the low half of a word. It is kept big-endian, so a card that
    /// wants it so, after a length, gets that for one instruction.
    #[inline(always)]
    pub fn lkey_word(&self) -> u64 {
        self.postable().lkey
    }

    /// The [id](crate::Context::id) of its region's context.
    #[inline(always)]
    pub fn context_id(&self) -> usize {
        self.postable().source_for
    }

    /// Whether the queues of the context with this [id](crate::Context::id) may read it. On another
    /// card the same key and address could name someone else's memory.
    #[inline(always)]
    pub fn is_source_for(&self, context: usize) -> bool {
        self.context_id() == context
    }

    /// Whether the queues of the context with this [id](crate::Context::id) may write it.
    #[inline(always)]
    pub fn is_sink_for(&self, context: usize) -> bool {
        self.postable().sink_for == context
    }

    /// The bytes that count.
    ///
    /// # Errors
    ///
    /// [`Error::CopyOnly`] if a peer or an importer may write the region; use [`read`](Self::read).
    /// [`Error::NotMapped`] if the region is imported.
    #[inline]
    pub fn bytes(&self) -> Result<&[u8], Error> {
        let start = self.view().locate(self.iova())?;
        self.view().check_lendable()?;
        // SAFETY: the piece is ours alone, it is not posted, and nobody else may write the region.
        Ok(unsafe { slice::from_raw_parts(start, self.len()) })
    }

    /// The bytes that count, to write.
    ///
    /// # Errors
    ///
    /// As for [`bytes`](Self::bytes), or [`Error::ReadOnly`].
    #[inline]
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], Error> {
        let start = self.view().locate_mut(self.iova())?;
        self.view().check_lendable()?;
        // SAFETY: as in `bytes`, and the memory is writable.
        Ok(unsafe { slice::from_raw_parts_mut(start, self.len()) })
    }

    /// Copies out of the bytes that count, from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] or [`Error::NotMapped`].
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        check_range(offset as u64, into.len() as u64, self.sizes.len().into())?;
        // SAFETY: the range lies in this piece, which is borrowed.
        unsafe { self.view().copy_out(self.iova() + offset as u64, into) }
    }

    /// Copies into the bytes that count, from `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), or [`Error::ReadOnly`].
    #[inline]
    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
        check_range(offset as u64, from.len() as u64, self.sizes.len().into())?;
        // SAFETY: the range lies in this piece, which is borrowed exclusively.
        unsafe { self.view().copy_in(self.iova() + offset as u64, from) }
    }

    /// Copies `message` in, and makes exactly those bytes count.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write); nothing has changed.
    #[inline]
    pub fn set(&mut self, message: &[u8]) -> Result<(), Error> {
        check_range(0, message.len() as u64, self.sizes.capacity().into())?;
        // SAFETY: the range lies in this piece, which is borrowed exclusively.
        unsafe { self.view().copy_in(self.iova(), message) }?;
        self.sizes = self.sizes.with_len(message.len() as u32);
        Ok(())
    }

    /// Keeps the first `at` bytes of the capacity, and returns the rest as a buffer of its own.
    /// Each byte that counted still does.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if either piece would be empty, or if it belongs to a pool.
    pub fn split_off(&mut self, at: usize) -> Result<Self, Error> {
        self.check_unpooled()?;
        if at == 0 || at >= self.capacity() {
            return Err(Error::Invalid("a split must leave bytes on both sides"));
        }
        // SAFETY: this buffer gives those bytes up below.
        let mut rest =
            unsafe { Self::new(&self.region, self.iova() + at as u64, self.capacity() - at) }?;
        let (len, at) = (self.sizes.len(), at as u32);
        self.sizes = Sizes::new(len.min(at), at);
        rest.fit(len.saturating_sub(at));
        Ok(rest)
    }

    /// Takes back the piece that follows this one. The bytes up to the end of its length then count.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `next` is not that piece or belongs to a pool, or [`Error::OverLimit`].
    pub fn join(&mut self, next: Self) -> Result<(), Rejected<Self>> {
        let capacity = u64::from(self.sizes.capacity()) + u64::from(next.sizes.capacity());
        let follows = core::ptr::eq(self.region.slot, next.region.slot)
            && next.iova().checked_sub(self.iova()) == Some(self.sizes.capacity().into());
        let joinable = if follows {
            Error::check_limit("the size of a buffer", capacity, Self::MAX_CAPACITY as u64)
        } else {
            Err(Error::Invalid("only the piece that directly follows a buffer can join it"))
        };
        if let Err(error) = self.check_unpooled().and(joinable) {
            return Err(Rejected { error, value: next });
        }
        let len = if next.is_empty() {
            self.sizes.len()
        } else {
            self.sizes.capacity() + next.sizes.len()
        };
        self.sizes = Sizes::new(len, capacity as u32);
        Ok(())
    }
}

impl Drop for Buffer<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: this is the buffer's last use. It goes by value, so that it can stay in registers.
        unsafe { crate::pool::recover(self.region.slot, self.end()) };
    }
}

impl fmt::Debug for Buffer<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Buffer({} of {} bytes at {:#x})",
            self.sizes.len(),
            self.sizes.capacity(),
            self.iova()
        )
    }
}

/// Checks that `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn check_range(offset: u64, len: u64, size: u64) -> Result<(), Error> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::OutOfBounds { offset, len, size }),
    }
}
