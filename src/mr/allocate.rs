//! Regions whose memory the library allocates, contiguous if asked, protects from forks and frees.

use super::{Region, check_request};
use crate::memory::Backing;
use crate::sys::{Blocks, Contiguity, PageRequest, Pages, Placement, Syscalls};
use crate::{Access, Error, Memory, Pd, Provider};

/// What [`Pd::allocate`] is to provide. A bare length converts into one.
///
/// ```
/// # use uverbs::{Allocation, Contiguity};
/// let ring = Allocation::new(1 << 21).contiguous(Contiguity::OneBlock).iova(0);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Allocation {
    request: PageRequest,
    iova: Option<u64>,
}

impl Allocation {
    /// `len` bytes of base pages, which the card knows by the CPU's address.
    pub const fn new(len: usize) -> Self {
        Self { request: PageRequest::new(len), iova: None }
    }

    /// Asks for physically contiguous memory, which takes fewer translation entries on the card.
    pub const fn contiguous(self, contiguity: Contiguity) -> Self {
        Self { request: PageRequest { contiguity, ..self.request }, ..self }
    }

    /// Takes the memory from a NUMA node, for as long as that has any. The card's own is
    /// [`Syscalls::numa_node`].
    pub const fn node(self, node: Option<u16>) -> Self {
        Self { request: PageRequest { node, ..self.request }, ..self }
    }

    /// Lets importers [map](crate::Context::import_shared) the memory. Under Linux it then has no
    /// transparent huge pages, only reserved ones.
    pub const fn shared(self) -> Self {
        Self { request: PageRequest { shared: true, ..self.request }, ..self }
    }

    /// Has the card know the first byte as `iova`. The memory is placed to suit, so any value will
    /// do and huge pages are kept.
    pub const fn iova(self, iova: u64) -> Self {
        Self { iova: Some(iova), ..self }
    }
}

impl From<usize> for Allocation {
    fn from(len: usize) -> Self {
        Self::new(len)
    }
}

impl<'c, P: Provider> Pd<'c, P> {
    /// Allocates zeroed memory and registers it. [`Region::blocks`] tells how contiguous it is.
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// let plain = pd.allocate(4096, Access::LOCAL_WRITE)?;
    /// let wanted = Allocation::new(1 << 16).contiguous(Contiguity::OneBlock).iova(0);
    /// let ring = pd.allocate(wanted, Access::READ_WRITE)?;
    /// assert_eq!(ring.blocks().map(|blocks| blocks.count), Some(1));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register), or [`Error::NotContiguous`]. Nothing stays allocated.
    pub fn allocate(
        &self,
        allocation: impl Into<Allocation>,
        access: Access,
    ) -> Result<Region<'c, P>, Error> {
        self.allocate_region(allocation.into(), access)
    }

    fn allocate_region(
        &self,
        allocation: Allocation,
        access: Access,
    ) -> Result<Region<'c, P>, Error> {
        let (context, Allocation { request, iova }) = (self.context, allocation);
        let PageRequest { len, contiguity, .. } = request;
        check_request(context, iova.unwrap_or(0), len as u64, access)?;
        if matches!(contiguity, Contiguity::Blocks(size) if !size.is_power_of_two()) {
            return Err(Error::Invalid("a block size must be a power of two"));
        }
        let placement = iova.map_or(Placement::Anywhere, |iova| context.placement_for(iova));
        let pages = context.allocate_pages(&PageRequest { placement, ..request })?;
        let description = Pages { ..pages };
        let memory = Memory::adopt(Backing::Allocated(pages), context);
        let mut region = self.register_memory(memory, access, iova)?;
        if contiguity != Contiguity::Pages {
            // Until the pin, the kernel was free to split or move huge pages.
            let blocks = context.backend().blocks(&description)?;
            if !contiguity.is_met_by(blocks) {
                return Err(Error::NotContiguous { bytes: len, wanted: contiguity });
            }
            region.blocks = Some(blocks);
        }
        Ok(region)
    }
}

impl<P: Provider> Region<'_, P> {
    /// The blocks that the region really got, if it was allocated as contiguous memory and has not
    /// been pinned anew since.
    pub fn blocks(&self) -> Option<Blocks> {
        self.blocks
    }
}
