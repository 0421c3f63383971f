//! Memory for the library's queues and regions, as contiguous as the platform can make it.

use core::ptr::{self, NonNull};

use uverbs::sys::{
    Blocks, Contiguity, PageKind, PageRequest, Pages, Placement, Shared, SharedBytes,
};
use uverbs::{Errno, Error, Fault};

use super::Platform;
use super::dma::{self, Pin};
use super::failed_to;
use super::translation::Paging;

/// More alignment than this would waste more memory than the MTT entries that it saves.
const MAX_ALIGN: usize = 1 << 30;

pub(super) fn allocate(platform: &impl Platform, request: &PageRequest) -> Result<Pages, Error> {
    if request.node.is_some() {
        let fault = Fault::advising(Errno::EOPNOTSUPP, "the platform decides where memory lies");
        return Err(failed_to("allocate on a NUMA node")(fault));
    }
    let (iova, modulus) = match request.placement {
        Placement::Congruent { iova, modulus } => (iova, modulus),
        // Every user of a file shares one address space here.
        Placement::Anywhere | Placement::Unique => (0, 0),
    };
    let least = usize::try_from(modulus).unwrap_or(usize::MAX).max(platform.page_size());
    let attempt = |align: usize, contiguous| {
        let offset = iova as usize & (align - 1);
        let mapping =
            dma::allocate(platform, offset.saturating_add(request.len), align, contiguous)?;
        // SAFETY: the mapping holds `offset + request.len` bytes.
        let start = unsafe { mapping.cast::<u8>().add(offset) };
        let bytes = NonNull::slice_from_raw_parts(start, request.len);
        let shared = Shared { id: dma::addresses(mapping).start as u64, descriptor: None };
        Ok(Pages {
            bytes,
            mapping,
            kind: PageKind::Platform,
            shared: request.shared.then_some(shared),
        })
    };

    if request.contiguity != Contiguity::Pages {
        // The better the memory is aligned on the bus, the fewer MTT entries it takes.
        let best = request.len.min(MAX_ALIGN).next_power_of_two().max(least);
        let mut aligns = core::iter::successors(Some(best), |align| {
            Some(align / 2).filter(|&half| half >= least)
        });
        if let Some(pages) = aligns.find_map(|align| attempt(align, true).ok()) {
            return Ok(pages);
        }
    }
    match request.contiguity {
        wanted @ Contiguity::OneBlock => Err(Error::NotContiguous { bytes: request.len, wanted }),
        wanted @ Contiguity::Blocks(size) if size > platform.page_size() => {
            Err(Error::NotContiguous { bytes: request.len, wanted })
        }
        _ => attempt(least, false).map_err(failed_to("allocate DMA memory")),
    }
}

/// Every user of a file shares one address space, so nothing is mapped, and nothing is to be freed.
pub(super) fn attach(SharedBytes { id, offset, len }: SharedBytes) -> Result<Pages, Error> {
    let start = NonNull::new(ptr::with_exposed_provenance_mut((id as usize).wrapping_add(offset)));
    let start = start.ok_or(Error::DamagedToken)?;
    let [bytes, mapping] = [len, 0].map(|len| NonNull::slice_from_raw_parts(start, len));
    Ok(Pages { bytes, mapping, kind: PageKind::Platform, shared: None })
}

pub(super) fn blocks(platform: &impl Platform, pages: &Pages) -> Result<Blocks, Fault> {
    let bytes = dma::addresses(pages.bytes);
    // SAFETY: the card never learns of the pin.
    let pin = unsafe { Pin::new(platform, bytes.clone(), false) }?;
    let (size, count) = if pin.runs(platform, bytes.clone()).nth(1).is_none() {
        (pages.mapping.len(), 1)
    } else {
        let paging =
            Paging::new(platform, pin, bytes.clone(), pin.bus_address(platform, bytes.start));
        (1 << paging.shift, paging.entries())
    };
    // SAFETY: as above.
    unsafe { pin.release(platform) };
    Ok(Blocks { size, count, kind: pages.kind })
}
