//! A registration cache: any address range in, keys out.

mod admit;
mod entry;
mod evict;
mod index;
mod owned;

use core::cell::Cell;
use core::fmt;

pub use owned::OwnedCache;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use self::entry::{Entries, Entry, Id, Links, Request};
use self::index::{HintPair, Index};
use crate::memory::Span;
use crate::sys::Syscalls;
use crate::table::Lease;
use crate::{Access, Buffer, Error, Pd, Provider, RemoteRegion};

/// Room for one entry of a [`Cache`], and for its share of the index.
#[derive(Clone, FromBytes, IntoBytes)]
#[repr(C, align(64))]
pub struct CacheSlot([u8; 3 * size_of::<Entry>()]);

impl CacheSlot {
    /// An empty slot.
    pub const fn new() -> Self {
        Self([0; _])
    }
}

impl Default for CacheSlot {
    fn default() -> Self {
        Self::new()
    }
}

/// How much a [`Cache`] may register. Its slots limit the number of entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheLimits {
    /// The most that its entries may pin. Each counts in whole pages, as Linux counts it. One that
    /// is invalidated while a buffer of it is out stays pinned for that buffer, and no longer counts.
    pub pinned_bytes: u64,
    /// The largest entry that merging may make. Zero turns merging off.
    pub merged_bytes: u64,
}

impl Default for CacheLimits {
    fn default() -> Self {
        Self { pinned_bytes: u64::MAX, merged_bytes: 2 << 20 }
    }
}

/// What a [`Cache`] has done and holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheStats {
    /// Requests that an entry served.
    pub hits: u64,
    /// Valid requests that none did.
    pub misses: u64,
    /// Entries that were deregistered to make room.
    pub evictions: u64,
    /// Entries that were replaced by one with more bytes or rights.
    pub merges: u64,
    /// The registrations that it holds.
    pub entries: usize,
    /// What those pin.
    pub pinned_bytes: u64,
}

#[derive(Default)]
struct Counters {
    /// Whether an entry may be out of the index but still registered, after a failed command.
    has_stranded: Cell<bool>,
    hits: Cell<u64>,
    misses: Cell<u64>,
    evictions: Cell<u64>,
    merges: Cell<u64>,
    entries: Cell<usize>,
    pinned_bytes: Cell<u64>,
}

/// Keeps registrations after their use, so that the next use of the same memory costs no command.
///
/// - A request for local rights alone is served by any entry that covers it. Such entries are whole
///   pages, and idle neighbours are merged into new ones.
/// - A request for remote rights is served only by an entry of exactly those bytes and rights. Its
///   key works until the entry is evicted or [invalidated](Self::invalidate), not just while in use.
/// - When room is short, the entry that has been idle longest goes first.
///
/// It belongs to one thread at a time, so a hit takes no lock, no atomic operation and no system
/// call. Dropping it deregisters its entries.
pub struct Cache<'c, P: Provider> {
    entries: Entries<'c>,
    index: Index<'c>,
    counters: Counters,
    limits: CacheLimits,
    /// The bits of an address that lie within a page.
    in_page: u64,
    pd: Pd<'c, P>,
    /// Holds the protection domain, and the memory if that is the cache's own.
    home: Lease<'c>,
    /// All that may be registered, if the memory is the cache's own.
    arena: Option<Span>,
}

// SAFETY: the cells that it refers to lie in slots that it borrows exclusively.
unsafe impl<P: Provider> Send for Cache<'_, P> {}

impl<'c, P: Provider> Cache<'c, P> {
    /// The most slots that a cache can have.
    pub const MAX_SLOTS: usize = (1 << index::ID_BITS) - 1;

    /// A cache for any memory of the program, with an entry for each of `slots`. It takes one of the
    /// context's slots. [`OwnedCache`] is the safe kind.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for no slots, [`Error::OverLimit`] or [`Error::TableFull`].
    ///
    /// # Safety
    ///
    /// An entry pins the pages that were there when it was made, and nothing tells the cache when
    /// others take their place. So for each range that the cache is asked for:
    ///
    /// - before any of it is unmapped, remapped or freed, the caller [invalidates](Self::invalidate)
    ///   it, and no key or buffer for it is still in use. Forgetting the cache does not end this;
    /// - the card may use it as the rights allow: for local rights while a request that names it is
    ///   in flight, and for remote rights until it is invalidated. No reference covers bytes while
    ///   the card may write them.
    pub unsafe fn new(
        pd: &Pd<'c, P>,
        slots: &'c mut [CacheSlot],
        limits: CacheLimits,
    ) -> Result<Self, Error> {
        let count = slots.len();
        Error::check_limit("the number of slots", count as u64, Self::MAX_SLOTS as u64)?;
        let (entries, links, hints, buckets) =
            carve(slots).ok_or(Error::Invalid("a cache needs at least one slot"))?;
        let mut home = pd.context.lease()?;
        home.update(|holdings| holdings.main.pd = Some(pd.hold()));
        // SAFETY: the tables are fresh, and the ids in them and in `index` all come from `entries`.
        let (entries, index) =
            unsafe { (Entries::new(entries, links), Index::new(hints, buckets)) };
        let counters = Counters::default();
        let in_page = pd.context.backend().page_size() as u64 - 1;
        Ok(Self { entries, index, counters, limits, in_page, pd: pd.share(), home, arena: None })
    }

    /// Keys for `bytes`, which the card knows by the CPU's address. Their entry is in use, and so
    /// stays registered, until the result is dropped.
    ///
    /// # Errors
    ///
    /// [`Error::CacheBusy`]; [`Error::OverLimit`] for more than the cache may pin; else as for
    /// [`Pd::register`]. Idle entries are evicted before `ENOMEM` is given up on.
    #[inline(always)]
    pub fn get(&self, bytes: *const [u8], access: Access) -> Result<Cached<'_, 'c, P>, Error> {
        self.serve(Request {
            start: bytes.expose_provenance() as u64,
            len: bytes.len() as u64,
            access,
        })
    }

    #[inline(always)]
    fn serve(&self, request: Request) -> Result<Cached<'_, 'c, P>, Error> {
        let mut id = self.index.guess(request);
        if self.entries.get(id).serves(request) {
            self.counters.hits.update(|hits| hits.wrapping_add(1));
        } else {
            core::hint::cold_path();
            id = self.find_or_admit(request.start, request.len, request.access)?;
        }
        let entry = self.entries.get(id);
        entry.uses.update(|uses| uses.wrapping_add(1));
        Ok(Cached { cache: self, entry, id, request })
    }

    /// What it has done and holds.
    pub fn stats(&self) -> CacheStats {
        let Counters { hits, misses, evictions, merges, entries, pinned_bytes, .. } =
            &self.counters;
        CacheStats {
            hits: hits.get(),
            misses: misses.get(),
            evictions: evictions.get(),
            merges: merges.get(),
            entries: entries.get(),
            pinned_bytes: pinned_bytes.get(),
        }
    }
}

type Tables<'s> = (&'s [Entry], &'s [Links], &'s [HintPair], &'s [Cell<Id>]);

/// Cuts the slots' bytes into zeroed tables, none of them empty. Each is dense, so that a hit
/// touches few cache lines.
fn carve(slots: &mut [CacheSlot]) -> Option<Tables<'_>> {
    let count = slots.len();
    slots.zero();
    let (entries, rest) =
        <[Entry]>::mut_from_prefix_with_elems(slots.as_mut_bytes(), count + 1).ok()?;
    let (links, rest) = <[Links]>::mut_from_prefix_with_elems(rest, count + 1).ok()?;
    // An entry needs a hint for each page that requests start in. More hints are displaced less, but
    // in a large table they are also slower to reach.
    let pairs = (rest.len() / 2 / size_of::<HintPair>()).min(2 * count + (1 << 15));
    let (hints, rest) = <[HintPair]>::mut_from_prefix_with_elems(rest, pairs).ok()?;
    Some((entries, links, hints, <[Cell<Id>]>::mut_from_bytes(rest).ok()?))
}

impl<P: Provider> fmt::Debug for Cache<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Cache").field(&self.stats()).finish()
    }
}

/// One use of a cache's entry, for the bytes and rights that were asked for.
#[must_use = "the entry can be evicted as soon as this is dropped"]
pub struct Cached<'a, 'c, P: Provider> {
    cache: &'a Cache<'c, P>,
    entry: &'a Entry,
    id: Id,
    request: Request,
}

impl<'c, P: Provider> Cached<'_, 'c, P> {
    /// The address that the card knows the first byte by.
    #[inline(always)]
    pub fn iova(&self) -> u64 {
        self.request.start
    }

    /// The key for local requests.
    #[inline(always)]
    pub fn lkey(&self) -> u32 {
        self.entry.lkey.get()
    }

    /// What a peer needs to reach the bytes. It allows nothing unless remote rights were asked for.
    #[inline(always)]
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.request.start, self.request.len, self.entry.rkey.get())
    }

    /// The bytes as a buffer for the safe data path, which keeps the entry in use too. It can be
    /// posted, but not read or written, so the buffers of a cache may overlap.
    ///
    /// An entry's first buffer takes one of the context's slots, until the entry goes.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`]; [`Error::OverLimit`] above [`Buffer::MAX_CAPACITY`];
    /// [`Error::StaleHandle`] if the entry was invalidated.
    pub fn buffer(&self) -> Result<Buffer<'c>, Error> {
        if !self.entry.is_indexed() {
            return Err(Error::StaleHandle);
        }
        let lease = self.cache.lease_for(self.entry)?;
        // SAFETY: the bytes lie in the entry, and the CPU cannot reach them through any buffer.
        unsafe { Buffer::new(&lease, self.request.start, self.request.len as usize) }
    }
}

impl<P: Provider> Drop for Cached<'_, '_, P> {
    #[inline(always)]
    fn drop(&mut self) {
        self.entry.uses.update(|uses| uses.wrapping_sub(1));
        self.cache.entries.renew(self.id);
        if !self.entry.is_indexed() {
            self.cache.retire_released(self.id);
        }
    }
}

impl<P: Provider> fmt::Debug for Cached<'_, '_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cached({} bytes at {:#x})", self.request.len, self.request.start)
    }
}
