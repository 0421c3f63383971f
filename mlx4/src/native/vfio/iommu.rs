//! The card's address space.
//!
//! Every mapping gets addresses of its own, even over pages that are mapped already, so each has
//! exactly its own rights and can go at any time. The kernel's record of them is the only one: we
//! propose a range, and skip ahead when the kernel says that a range is taken.

use core::ops::Range;
use core::sync::atomic::{AtomicU64, Ordering};

use rustix::fd::OwnedFd;
use rustix::io::Errno as Refusal;
use uverbs::{Errno, Error, Fault};
use zerocopy::{FromBytes, IntoBytes};

use super::abi::{self, Capability, DmaMap, DmaUnmap, IommuInfo, IovaRange, IovaRanges};
use super::{fault, system};
use crate::native::DmaRange;

/// A mapping keeps its alignment up to this, which lets the card use its largest pages.
pub(super) const MAX_ALIGNMENT: u64 = 1 << 32;

/// Mappings from this size on are large: pinning one takes far longer than searching for its place.
const LARGE: u64 = 16 << 20;

/// A search skips at most this part of its zone at a time.
const STEPS_PER_ZONE: u64 = 1024;

const NO_ADDRESSES: Fault = Fault::advising(Errno::ENOMEM, "the IOMMU has no free range that long");
const PIN_LIMIT: Fault =
    Fault::advising(Errno::ENOMEM, "VFIO locks what it maps, so raise `ulimit -l`");
const MAPPING_LIMIT: Fault =
    Fault::advising(Errno::ENOMEM, "raise dma_entry_limit of the module vfio_iommu_type1");

/// A VFIO container that has its IOMMU.
pub(super) struct Iommu {
    container: OwnedFd,
    addresses: Addresses,
}

impl Iommu {
    pub(super) fn new(container: OwnedFd) -> Result<Self, Error> {
        let mut info = IommuInfo::new();
        // SAFETY: the request fills `info`, within the size that it states.
        unsafe { abi::call(&container, abi::IOMMU_GET_INFO, &raw mut info) }
            .map_err(system("query the IOMMU"))?;
        let window = widest_range(&info).ok_or(Error::WildReply("range of IOMMU addresses"))?;
        Ok(Self { container, addresses: Addresses::new(window) })
    }

    /// Pins and maps `range`, and returns its bus address.
    ///
    /// # Safety
    ///
    /// The card's access to the pages is the caller's to allow.
    pub(super) unsafe fn map(&self, range: DmaRange) -> Result<u64, Fault> {
        let (address, len) = (range.start as u64, range.len as u64);
        let flags = abi::DMA_READ | if range.writable { abi::DMA_WRITE } else { 0 };
        self.addresses.claim(address, len, |iova| {
            let mut map = DmaMap { size: abi::size::<DmaMap>(), flags, address, iova, len };
            // SAFETY: the request reads `map`; the rest is the caller's contract.
            match unsafe { abi::call(&self.container, abi::IOMMU_MAP_DMA, &raw mut map) } {
                Ok(_) => Ok(true),
                Err(Refusal::EXIST) => Ok(false),
                Err(Refusal::NOMEM) => Err(PIN_LIMIT),
                Err(Refusal::NOSPC) => Err(MAPPING_LIMIT),
                Err(refusal) => Err(fault(refusal)),
            }
        })
    }

    /// Undoes one call of [`map`](Self::map).
    pub(super) fn unmap(&self, iova: u64, len: usize) {
        let mut unmap = DmaUnmap { size: abi::size::<DmaUnmap>(), flags: 0, iova, len: len as u64 };
        // SAFETY: the request updates `unmap`, and only takes memory away from the card.
        // It fails only for a range that would split a mapping.
        let _ = unsafe { abi::call(&self.container, abi::IOMMU_UNMAP_DMA, &raw mut unmap) };
    }
}

/// The largest run of addresses that the IOMMU can map and the machine has not reserved.
fn widest_range(info: &IommuInfo) -> Option<Range<u64>> {
    let mut offset = info.capabilities;
    let capability = loop {
        let bytes = info.as_bytes().get(offset as usize..).filter(|_| offset > 0)?;
        let (header, _) = Capability::read_from_prefix(bytes).ok()?;
        if header.id == abi::CAPABILITY_IOVA_RANGE {
            break bytes;
        }
        offset = Some(header.next).filter(|&next| next > offset)?;
    };
    let (list, ranges) = IovaRanges::read_from_prefix(capability).ok()?;
    let ranges = ranges.chunks(size_of::<IovaRange>()).take(list.count as usize);
    let ranges = ranges.filter_map(|bytes| IovaRange::read_from_bytes(bytes).ok());
    let widest = ranges.max_by_key(|range| range.last.saturating_sub(range.first))?;
    // Address zero stays unmapped, so that DMA through an empty field faults.
    Some(widest.first.max(1)..widest.last)
}

/// Proposes bus addresses.
///
/// Small mappings go round the first eighth of the window, so the next place is nearly always free.
/// Large ones are packed into the rest, which keeps room for the largest.
struct Addresses {
    window: Range<u64>,
    next_small: AtomicU64,
}

impl Addresses {
    fn new(window: Range<u64>) -> Self {
        Self { next_small: AtomicU64::new(window.start), window }
    }

    /// Offers `take` places for the `len` bytes at `address`, until it says that one was free.
    fn claim(
        &self,
        address: u64,
        len: u64,
        mut take: impl FnMut(u64) -> Result<bool, Fault>,
    ) -> Result<u64, Fault> {
        let Range { start, end } = self.window;
        let border = start + end.saturating_sub(start) / 8;
        if len < LARGE {
            for zone in [self.next_small.load(Ordering::Relaxed)..border, start..border] {
                if let Some(iova) = search(zone, address, len, &mut take)? {
                    self.next_small.store(iova + len, Ordering::Relaxed);
                    return Ok(iova);
                }
            }
        }
        match search(border..end, address, len, &mut take)? {
            Some(iova) => Ok(iova),
            None => search(start..end, address, len, &mut take)?.ok_or(NO_ADDRESSES),
        }
    }
}

/// The first place in `zone` that `take` accepts, of those that share the alignment of `address`.
fn search(
    zone: Range<u64>,
    address: u64,
    len: u64,
    take: &mut impl FnMut(u64) -> Result<bool, Fault>,
) -> Result<Option<u64>, Fault> {
    let span = len.checked_next_power_of_two().unwrap_or(MAX_ALIGNMENT);
    let own_alignment = address & address.wrapping_neg();
    let modulus = span.max(own_alignment).min(MAX_ALIGNMENT);
    let place = |from: u64| {
        let iova = from.checked_add(address.wrapping_sub(from) & (modulus - 1))?;
        (iova.checked_add(len)? <= zone.end).then_some(iova)
    };

    let longest_skip = modulus.max(zone.end.saturating_sub(zone.start) / STEPS_PER_ZONE);
    let (mut from, mut skip) = (zone.start, modulus);
    while let Some(iova) = place(from) {
        if take(iova)? {
            return Ok(Some(iova));
        }
        from = iova.saturating_add(skip);
        skip = skip.saturating_mul(2).min(longest_skip);
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    const PAGE: u64 = 4096;

    fn claim(addresses: &Addresses, live: &[Range<u64>], address: u64, len: u64) -> Option<u64> {
        let free =
            |iova| Ok(live.iter().all(|range| range.end <= iova || iova + len <= range.start));
        addresses.claim(address, len, free).ok()
    }

    #[test]
    fn churn_passes_over_what_is_still_mapped_and_leaves_room_for_a_huge_region() {
        let window = 0xfef0_0000..1 << 39;
        let addresses = Addresses::new(window.clone());
        let mut live = Vec::new();
        for round in 0..10_000_u64 {
            let len = PAGE << (round % 21);
            let address = 0x7f00_0000_0000 + round * 37 * PAGE;
            let iova = claim(&addresses, &live, address, len).unwrap();
            assert!(window.start <= iova && iova + len <= window.end);
            assert_eq!(iova % len, address % len, "large pages need the same offset");
            if round % 100 == 0 {
                live.push(iova..iova + len);
            }
        }
        assert!(claim(&addresses, &live, 0x7000_0000_0000, 200 << 30).is_some());
    }

    #[test]
    fn one_page_finds_the_end_of_a_window_that_is_nearly_full() {
        let taken = [PAGE..100 << 30, 100 << 30..500 << 30];
        let iova = claim(&Addresses::new(PAGE..512 << 30), &taken, PAGE, PAGE);
        assert!(iova.unwrap() >= 500 << 30);
    }

    #[test]
    fn a_full_window_is_an_error() {
        let window = PAGE..1 << 30;
        let addresses = Addresses::new(window.clone());
        assert_eq!(claim(&addresses, &[], PAGE, 2 << 30), None);
        assert_eq!(claim(&addresses, &[window], PAGE, PAGE), None);
    }
}
