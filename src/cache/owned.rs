//! A cache over memory of its own, which nobody can unmap behind its back.

use core::fmt;
use core::ops::Range;

use super::entry::Request;
use super::{Cache, CacheLimits, CacheSlot, CacheStats, Cached};
use crate::buffer::check_range;
use crate::memory::Span;
use crate::{Access, Error, Memory, Pd, Provider, Rejected};

/// A [`Cache`] for parts of one large [`Memory`], named by their offsets. It pins only what is asked
/// for, and shows peers only that.
///
/// The card may be writing any part, so the bytes can only be copied in and out.
///
/// ```
#[doc = crate::mr::on_the_model!()]
/// let mut entries = [const { CacheSlot::new() }; 16];
/// let memory = context.allocate(1 << 20)?;
/// let cache = OwnedCache::new(&pd, memory, &mut entries, CacheLimits::default())?;
/// let key = cache.get(0..8192, Access::LOCAL_WRITE)?.lkey();
/// assert_eq!(cache.get(100..200, Access::empty())?.lkey(), key);
/// assert_eq!((cache.stats().misses, cache.stats().hits), (1, 1));
/// # Ok::<(), Error>(())
/// ```
pub struct OwnedCache<'c, P: Provider> {
    cache: Cache<'c, P>,
    arena: Span,
}

impl<'c, P: Provider> OwnedCache<'c, P> {
    /// A cache with an entry for each of `slots`. It takes one of the context's slots.
    ///
    /// # Errors
    ///
    /// As for [`Cache::new`], or [`Error::ForeignObject`].
    pub fn new(
        pd: &Pd<'c, P>,
        memory: impl Into<Memory<'c>>,
        slots: &'c mut [CacheSlot],
        limits: CacheLimits,
    ) -> Result<Self, Rejected<Memory<'c>>> {
        let memory = memory.into();
        let span = memory.span();
        // SAFETY: it registers only the arena, which its home slot holds until no entry is left, and
        // to which there is no reference meanwhile.
        let made = memory
            .check_context(pd.context)
            .and_then(|()| unsafe { Cache::new(pd, slots, limits) });
        let mut cache = match made {
            Ok(cache) => cache,
            Err(error) => return Err(Rejected { error, value: memory }),
        };
        cache.arena = Some(span);
        cache.home.update(|holdings| holdings.main.backing = Some(memory.into_backing()));
        cache.home.slot.view.publish(0, 0, span.address(), Access::READ_WRITE, Some(span));
        Ok(Self { cache, arena: span })
    }

    fn address_of(&self, offset: usize, len: usize) -> Result<u64, Error> {
        check_range(offset as u64, len as u64, self.arena.len())?;
        Ok(self.arena.address() + offset as u64)
    }

    /// Keys for the bytes at `range`.
    ///
    /// # Errors
    ///
    /// As for [`Cache::get`], or [`Error::OutOfBounds`] or [`Error::ReadOnly`].
    #[inline(always)]
    pub fn get(&self, range: Range<usize>, access: Access) -> Result<Cached<'_, 'c, P>, Error> {
        // No entry reaches outside the arena, so the bounds need checking only on a miss. That
        // goes for a range that runs backwards too, which starts or ends outside it.
        let start = self.arena.address().wrapping_add(range.start as u64);
        let len = range.end.wrapping_sub(range.start) as u64;
        self.cache.serve(Request { start, len, access })
    }

    /// As [`Cache::invalidate`]. Here it only revokes keys and unpins pages.
    ///
    /// # Errors
    ///
    /// As there, or [`Error::OutOfBounds`].
    pub fn invalidate(&self, range: Range<usize>) -> Result<(), Error> {
        let start = self.address_of(range.start, range.len())?;
        self.cache.invalidate_range(start..start + range.len() as u64)
    }

    /// What it has done and holds.
    pub fn stats(&self) -> CacheStats {
        self.cache.stats()
    }

    /// Copies out of the memory, from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`].
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let iova = self.address_of(offset, into.len())?;
        // SAFETY: the range lies in the arena, which the CPU reaches only through this thread's cache.
        unsafe { self.cache.home.slot.view.copy_out(iova, into) }
    }

    /// Copies into the memory, from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`] or [`Error::ReadOnly`].
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<(), Error> {
        let iova = self.address_of(offset, from.len())?;
        // SAFETY: as in `read`.
        unsafe { self.cache.home.slot.view.copy_in(iova, from) }
    }

    /// Deregisters every entry, and hands back the memory.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a buffer is out or a use was forgotten, or a failed command. The cache
    /// then still works, and the call can be repeated.
    pub fn into_memory(mut self) -> Result<Memory<'c>, Rejected<Self>> {
        let cache = &mut self.cache;
        let backing = cache.clear().and_then(|()| {
            if cache.stats().entries != 0 || !cache.home.is_sole() {
                return Err(Error::InUse("buffers or keys of the cache"));
            }
            cache.home.update(|holdings| holdings.main.backing.take()).ok_or(Error::StaleHandle)
        });
        match backing {
            Ok(backing) => Ok(Memory::adopt(backing, self.cache.pd.context)),
            Err(error) => Err(Rejected { error, value: self }),
        }
    }
}

impl<P: Provider> fmt::Debug for OwnedCache<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cache.fmt(f)
    }
}
