//! This process's memory, as a card behind an IOMMU sees it.

use std::alloc::{self, Layout};
use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{Ordering, fence};

use mlx4::native::{BusRun, DmaRange};
use mlx4::uverbs::Errno;

use super::Options;
use super::iommu::Iommu;
use crate::{DmaFault, Host};

/// Added to an address to make its bus address, so that a CPU address given to the card faults.
const CONTIGUOUS_BUS: u64 = 1 << 60;
/// The same for scattered pages, which also swap places with their neighbour.
const SCATTERED_BUS: u64 = 1 << 61;
/// The largest allocation. A sanitizer takes a request near a terabyte for a bug.
const LARGEST: usize = 1 << 39;
/// The size from which an allocation is padded.
const EXACT_BELOW: usize = 1 << 18;

/// The memory of an in-process machine. DMA outside what is mapped faults.
pub struct SimHost {
    page_size: usize,
    scattered: bool,
    sandbox: Option<usize>,
    /// By the address of their first byte.
    allocations: BTreeMap<usize, Allocation>,
    iommu: Iommu,
    pub(super) requests_until_refusal: Option<usize>,
}

struct Allocation {
    /// What the allocator gave, with room to align.
    block: (NonNull<u8>, Layout),
    len: usize,
    contiguous: bool,
}

// SAFETY: it is the only owner of its block.
unsafe impl Send for Allocation {}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the block was allocated with this layout.
        unsafe { alloc::dealloc(self.block.0.as_ptr(), self.block.1) };
    }
}

impl SimHost {
    pub(super) fn new(&Options { page_size, scattered, sandbox, .. }: &Options) -> Self {
        Self {
            page_size,
            scattered,
            sandbox,
            allocations: BTreeMap::new(),
            iommu: Iommu::new(),
            requests_until_refusal: None,
        }
    }

    /// How much memory has been allocated and not freed.
    pub fn allocated_bytes(&self) -> usize {
        self.allocations.values().map(|allocation| allocation.len).sum()
    }

    /// How many pages the card can reach.
    pub fn mapped_pages(&self) -> usize {
        self.iommu.len()
    }

    fn admit_request(&mut self) -> Result<(), Errno> {
        let Some(left) = self.requests_until_refusal else { return Ok(()) };
        self.requests_until_refusal = left.checked_sub(1);
        if left == 0 { Err(Errno::ENOMEM) } else { Ok(()) }
    }

    pub(super) fn allocate(&mut self, layout: Layout, contiguous: bool) -> Option<NonNull<u8>> {
        self.admit_request().ok()?;
        if layout.size() > self.sandbox.map_or(LARGEST, |limit| limit - self.allocated_bytes()) {
            return None;
        }
        // Asked for no alignment, the allocator hands out untouched pages and need not clear them.
        // Small blocks are exact instead, so that a sanitizer sees an access just past a ring.
        let padded = if (1..EXACT_BELOW).contains(&layout.size()) {
            layout
        } else {
            Layout::array::<u8>(layout.size().checked_add(layout.align())?).ok()?
        };
        // SAFETY: the size is not zero.
        let block = NonNull::new(unsafe { alloc::alloc_zeroed(padded) })?;
        // SAFETY: the padding has room for any alignment.
        let start = unsafe { block.add(block.align_offset(layout.align())) };
        let allocation = Allocation { block: (block, padded), len: layout.size(), contiguous };
        self.allocations.insert(start.as_ptr().expose_provenance(), allocation);
        Some(start)
    }

    pub(super) fn free(&mut self, memory: NonNull<[u8]>) {
        let range = DmaRange { start: memory.addr().get(), len: memory.len(), writable: false };
        let is_mapped = self.pages(range).any(|page| self.iommu.contains(self.bus_page(page)));
        assert!(!is_mapped, "{memory:?} was freed while the card could reach it");
        let freed = self.allocations.remove(&range.start).map(|allocation| allocation.len);
        assert_eq!(freed, Some(range.len), "{memory:?} was freed and never allocated");
    }

    /// # Safety
    ///
    /// As for [`Platform::map_dma`](mlx4::native::Platform::map_dma).
    pub(super) unsafe fn map(&mut self, range: DmaRange) -> Result<(), Errno> {
        self.admit_request()?;
        let is_ours = self.allocation_at(range.start).is_some_and(|(rest, _)| range.len <= rest);
        if !is_ours {
            self.sandbox.map_or_else(|| probe(range), |_| Err(Errno::EFAULT))?;
        }
        for address in self.pages(range) {
            self.iommu.map(self.bus_page(address), address, range.writable);
        }
        Ok(())
    }

    pub(super) fn unmap(&mut self, range: DmaRange) {
        for address in self.pages(range) {
            self.iommu.unmap(self.bus_page(address), range.writable);
        }
    }

    pub(super) fn bus_run(&self, address: usize) -> BusRun {
        let contiguous = |len| BusRun { bus_address: CONTIGUOUS_BUS + address as u64, len };
        if !self.scattered {
            return contiguous(usize::MAX - address);
        }
        match self.allocation_at(address) {
            Some((rest, allocation)) if allocation.contiguous => contiguous(rest),
            _ => BusRun {
                bus_address: SCATTERED_BUS + (address ^ self.page_size) as u64,
                len: self.page_size,
            },
        }
    }

    /// The allocation that holds `address`, and how much of it is left from there.
    fn allocation_at(&self, address: usize) -> Option<(usize, &Allocation)> {
        let (start, allocation) = self.allocations.range(..=address).next_back()?;
        let rest = (start + allocation.len).checked_sub(address).filter(|&rest| rest > 0)?;
        Some((rest, allocation))
    }

    fn bus_page(&self, address: usize) -> u64 {
        self.bus_run(address).bus_address >> self.page_size.trailing_zeros()
    }

    fn pages(&self, range: DmaRange) -> impl Iterator<Item = usize> + use<> {
        (range.start..range.start + range.len).step_by(self.page_size)
    }

    /// Calls `copy` with where each page's share of a DMA is in memory, and which bytes it is.
    #[inline(always)]
    fn transfer(
        &mut self,
        bus_address: u64,
        len: usize,
        writes: bool,
        mut copy: impl FnMut(*mut u8, Range<usize>),
    ) -> Result<(), DmaFault> {
        let mut done = 0;
        while done < len {
            let at = bus_address.checked_add(done as u64).ok_or(DmaFault)?;
            let page = self.iommu.translate(at >> self.page_size.trailing_zeros(), writes)?;
            let offset = at as usize & (self.page_size - 1);
            // Apart, so that a small copy of a known length needs no call.
            if len <= self.page_size - offset && done == 0 {
                copy(ptr::with_exposed_provenance_mut(page + offset), 0..len);
                break;
            }
            let end = len.min(done + self.page_size - offset);
            copy(ptr::with_exposed_provenance_mut(page + offset), done..end);
            done = end;
        }
        Ok(())
    }
}

impl Host for SimHost {
    #[inline(always)]
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), DmaFault> {
        fence(Ordering::Acquire);
        self.transfer(address, bytes.len(), false, |memory, part| {
            let part = &mut bytes[part];
            // SAFETY: whoever mapped the page keeps it valid.
            unsafe { memory.copy_to(part.as_mut_ptr(), part.len()) };
        })
    }

    #[inline(always)]
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), DmaFault> {
        fence(Ordering::Release);
        self.transfer(address, bytes.len(), true, |memory, part| {
            let part = &bytes[part];
            // SAFETY: whoever mapped the page for writing keeps it valid and allows this.
            unsafe { memory.copy_from(part.as_ptr(), part.len()) };
        })
    }

    /// The native driver polls.
    fn interrupt(&mut self, _: u64, _: u32) {}
}

/// Faults the pages in as a pin would, which fails if they are absent or read-only.
#[cfg(target_os = "linux")]
fn probe(range: DmaRange) -> Result<(), Errno> {
    use rustix::mm::{Advice, madvise};
    let advice =
        if range.writable { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: this advice changes no byte, whatever the range is.
    unsafe { madvise(ptr::without_provenance_mut(range.start), range.len, advice) }
        .map_err(|_| Errno::EFAULT)
}

/// Other systems have no harmless probe, so the caller is believed.
#[cfg(not(target_os = "linux"))]
fn probe(_: DmaRange) -> Result<(), Errno> {
    Ok(())
}
