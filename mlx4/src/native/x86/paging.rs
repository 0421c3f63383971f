//! Bus addresses from the page tables, where no IOMMU stands between the card and memory.

use core::alloc::Layout;

use uverbs::{Errno, Fault};
use x86_64::VirtAddr;
use x86_64::structures::paging::mapper::TranslateResult;
use x86_64::structures::paging::{PageTableFlags, Translate};

use crate::native::{BusRun, DmaRange};

/// The kernel's page tables, as the card sees them.
pub struct AddressSpace<T>(T);

impl<T: Translate> AddressSpace<T> {
    /// Wraps `tables`, such as an `OffsetPageTable`.
    ///
    /// # Safety
    ///
    /// They are the tables in use, a bus address is a physical address, and a page keeps its frame
    /// while it is mapped for DMA. A read-only page is read-only in its last-level entry.
    pub const unsafe fn new(tables: T) -> Self {
        Self(tables)
    }

    /// The rest of the page, of any size, that holds `address`; `None` if it is absent.
    pub fn run(&self, address: usize) -> Option<BusRun> {
        self.page(address).map(|(run, _)| run)
    }

    /// Whether every page of `range` is present, and writable if it must be.
    ///
    /// # Errors
    ///
    /// `EFAULT` if not.
    pub fn check(&self, range: DmaRange) -> Result<(), Fault> {
        let allowed = |_, _, writable| writable || !range.writable;
        self.all_pages(range.start, range.len, allowed).then_some(()).ok_or(Errno::EFAULT.into())
    }

    /// Whether the memory at `start` is one run of bus addresses, with the alignment of `layout`.
    pub fn is_one_block(&self, start: usize, layout: Layout) -> bool {
        self.run(start).is_some_and(|BusRun { bus_address: first, .. }| {
            let follows = |offset, bus, _| first.checked_add(offset as u64) == Some(bus);
            first.is_multiple_of(layout.align() as u64)
                && self.all_pages(start, layout.size(), follows)
        })
    }

    /// Whether `test` holds for the offset, bus address and writability of each page of a range.
    fn all_pages(&self, start: usize, len: usize, test: impl Fn(usize, u64, bool) -> bool) -> bool {
        let mut offset = 0;
        while offset < len {
            match start.checked_add(offset).and_then(|address| self.page(address)) {
                Some((run, writable)) if test(offset, run.bus_address, writable) => {
                    offset = offset.saturating_add(run.len);
                }
                _ => return false,
            }
        }
        true
    }

    fn page(&self, address: usize) -> Option<(BusRun, bool)> {
        let address = VirtAddr::try_new(address as u64).ok()?;
        let TranslateResult::Mapped { frame, offset, flags } = self.0.translate(address) else {
            return None;
        };
        let bus_address = frame.start_address().as_u64().checked_add(offset)?;
        let run = BusRun { bus_address, len: frame.size().checked_sub(offset)? as usize };
        // The walk reports a last-level entry that is in use, even if it is not present.
        let present = flags.contains(PageTableFlags::PRESENT);
        present.then_some((run, flags.contains(PageTableFlags::WRITABLE)))
    }
}

#[cfg(test)]
mod tests {
    use x86_64::PhysAddr;
    use x86_64::structures::paging::PhysFrame;
    use x86_64::structures::paging::mapper::MappedFrame;

    use super::*;

    const PAGE: usize = 4096;

    /// Pages 0 and 1 are adjacent, 2 is elsewhere and read-only, 3 is swapped out, 4 is absent.
    struct Tables;

    impl Translate for Tables {
        fn translate(&self, address: VirtAddr) -> TranslateResult {
            let writable = PageTableFlags::PRESENT | PageTableFlags::WRITABLE;
            let (frame, flags) = match address.as_u64() / 4096 {
                0 => (0x6000, writable),
                1 => (0x7000, writable),
                2 => (0x1000, PageTableFlags::PRESENT),
                3 => (0x2000, PageTableFlags::WRITABLE),
                _ => return TranslateResult::NotMapped,
            };
            let frame = MappedFrame::Size4KiB(PhysFrame::containing_address(PhysAddr::new(frame)));
            TranslateResult::Mapped { frame, offset: address.as_u64() % 4096, flags }
        }
    }

    const SPACE: AddressSpace<Tables> = AddressSpace(Tables);

    #[test]
    fn a_range_must_be_present_and_as_writable_as_asked() {
        let check = |start, pages, writable| {
            SPACE.check(DmaRange { start, len: pages * PAGE, writable }).is_ok()
        };
        assert!(check(0, 2, true) && check(0, 3, false));
        assert!(!check(0, 3, true));
        assert!(!check(0, 4, false) && !check(4 * PAGE, 1, false) && !check(1 << 47, 1, false));
    }

    #[test]
    fn a_block_must_be_adjacent_and_aligned_on_the_bus() {
        let layout = |pages, align| Layout::from_size_align(pages * PAGE, align * PAGE).unwrap();
        assert_eq!(SPACE.run(PAGE + 16), Some(BusRun { bus_address: 0x7010, len: PAGE - 16 }));
        assert!(SPACE.is_one_block(0, layout(2, 2)));
        assert!(!SPACE.is_one_block(0, layout(2, 4)));
        assert!(!SPACE.is_one_block(0, layout(3, 1)));
    }
}
