//! One region, cut into equal buffers that are taken and given back in constant time.

mod cache;
mod depot;

use core::fmt;
use core::ops::Deref;

pub use cache::PoolCache;
pub(crate) use depot::{Depot, recover};

use crate::sys::Blocks;
use crate::{Access, Allocation, Buffer, Contiguity, Error, Extent, Pd, Provider};

/// Buffers never share a cache line, so threads that hold neighbours do not slow each other.
const CACHE_LINE: usize = 64;

/// What [`Pd::allocate_pool`] is to provide.
///
/// ```
/// # use uverbs::PoolConfig;
/// let frames = PoolConfig { headroom: 128, ..PoolConfig::new(4096, 2048) };
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolConfig {
    /// How many buffers.
    pub count: usize,
    /// The capacity of a buffer when it is taken.
    pub size: usize,
    /// The bytes in front of each, for [`Buffer::prepend`].
    pub headroom: usize,
    /// What the card may do with the region.
    pub access: Access,
    /// How contiguous the region must be.
    pub contiguity: Contiguity,
    /// As for [`Allocation::node`].
    pub node: Option<u16>,
}

impl PoolConfig {
    /// Buffers to send from and receive into, with no headroom, on the largest pages to be had.
    pub const fn new(count: usize, size: usize) -> Self {
        let (access, contiguity) = (Access::LOCAL_WRITE, Contiguity::BestEffort);
        Self { count, size, headroom: 0, access, contiguity, node: None }
    }

    /// The distance from one buffer to the next.
    fn stride(&self) -> Result<usize, Error> {
        if self.count == 0 || self.size == 0 {
            return Err(Error::Invalid("a pool needs at least one buffer of at least one byte"));
        }
        let cell = self.size.saturating_add(self.headroom);
        Error::check_limit("the size of a buffer", cell as u64, Buffer::MAX_CAPACITY as u64)?;
        Error::check_limit("the number of buffers", self.count as u64, u32::MAX.into())?;
        Ok(cell.next_multiple_of(CACHE_LINE))
    }
}

/// Equal [`Buffer`]s of one region. Its keys, address and rights are those of its [`Extent`].
///
/// Threads share the pool, and each takes from it through a [`PoolCache`] of its own. A buffer may
/// go back through any cache of its pool, or simply be dropped, which is slower. It is a value that
/// moves, so it cannot go back twice:
///
/// ```compile_fail,E0382
/// fn twice<'c>(cache: &mut uverbs::PoolCache<'c>, buffer: uverbs::Buffer<'c>) {
///     let _ = cache.give(buffer);
///     let _ = cache.give(buffer);
/// }
/// ```
///
/// The region ends with the last of the pool, its caches and its buffers.
pub struct Pool<'c> {
    extent: Extent<'c>,
    blocks: Option<Blocks>,
    config: PoolConfig,
}

impl<'c, P: Provider> Pd<'c, P> {
    /// Allocates and registers a pool, which takes one slot.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`] for the sizes; else as for
    /// [`allocate`](Self::allocate).
    pub fn allocate_pool(&self, config: &PoolConfig) -> Result<Pool<'c>, Error> {
        let stride = config.stride()?;
        let allocation = Allocation::new(stride * config.count).contiguous(config.contiguity);
        let region = self.allocate(allocation.node(config.node), config.access)?;
        let (blocks, mut extent) = (region.blocks(), region.into_extent());
        let first_end = extent.iova() + (config.headroom + config.size) as u64;
        let ends = (0..config.count).map(|index| first_end + (index * stride) as u64);
        // Apart from the region, where no peer can reach it.
        let memory = self.context.allocate(Depot::bytes_for(config.count))?;
        Depot::install(extent.lease_mut(), memory, config, ends);
        Ok(Pool { extent, blocks, config: *config })
    }
}

impl<'c> Pool<'c> {
    /// What it was made from.
    pub fn config(&self) -> &PoolConfig {
        &self.config
    }

    /// The blocks that the region really got, unless base pages were asked for.
    pub fn blocks(&self) -> Option<Blocks> {
        self.blocks
    }

    /// How many buffers are neither out nor in a cache.
    pub fn available(&self) -> usize {
        Depot::of(self.extent.lease()).map_or(0, Depot::len)
    }

    /// Takes a buffer under the pool's lock. All of its capacity counts, and its bytes are those
    /// that its last user left.
    pub fn take(&self) -> Option<Buffer<'c>> {
        let (lease, mut end) = (self.extent.lease(), [0]);
        // SAFETY: the depot gave up the buffer, and counted a lease for it.
        (depot::withdraw(lease, &mut end) == 1)
            .then(|| unsafe { Buffer::from_pool(lease, end[0], self.config.size as u32) })
    }

    /// A cache for one thread. It takes `batch` buffers from the pool when it is empty, and returns
    /// as many when it holds twice that.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for zero, or [`Error::OverLimit`] above [`PoolCache::MAX_BATCH`].
    pub fn cache(&self, batch: usize) -> Result<PoolCache<'c>, Error> {
        PoolCache::new(self.extent.lease().clone(), self.config.size as u32, batch)
    }
}

impl<'c> Deref for Pool<'c> {
    type Target = Extent<'c>;

    fn deref(&self) -> &Extent<'c> {
        &self.extent
    }
}

impl fmt::Debug for Pool<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pool").field(&self.config).finish()
    }
}
