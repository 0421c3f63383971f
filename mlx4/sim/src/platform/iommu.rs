//! Which pages of this process the card may reach. Bus addresses here count pages.

use rustc_hash::FxHashMap;

use crate::DmaFault;

/// A small request touches a dozen pages, and mostly the same ones as the request before it.
const RECENT: usize = 256;
/// Neighbours are kept together, so that mapping a large range does not miss the cache on each page.
const LEAF: u64 = 32;

pub(super) struct Iommu {
    leaves: FxHashMap<u64, Box<[Page; LEAF as usize]>>,
    /// Copies of pages that are mapped, each dropped when its original changes.
    recent: Box<[Option<(u64, Page)>; RECENT]>,
}

#[derive(Clone, Copy, Default)]
struct Page {
    address: usize,
    /// How many mappings hold it, and how many of them let the card write.
    mappings: u32,
    writable_mappings: u32,
}

impl Page {
    fn is_mapped(&self) -> bool {
        self.mappings != 0
    }
}

impl Iommu {
    pub(super) fn new() -> Self {
        Self { leaves: FxHashMap::default(), recent: Box::new([None; RECENT]) }
    }

    pub(super) fn len(&self) -> usize {
        self.leaves.values().flat_map(|leaf| leaf.iter()).filter(|page| page.is_mapped()).count()
    }

    pub(super) fn contains(&self, bus_page: u64) -> bool {
        self.page(bus_page).is_some()
    }

    pub(super) fn map(&mut self, bus_page: u64, address: usize, writable: bool) {
        self.recent[bus_page as usize % RECENT] = None;
        let page = &mut self.leaves.entry(bus_page / LEAF).or_default()[(bus_page % LEAF) as usize];
        page.address = address;
        page.mappings += 1;
        page.writable_mappings += u32::from(writable);
    }

    pub(super) fn unmap(&mut self, bus_page: u64, writable: bool) {
        const UNMAPPED: &str = "only mapped pages are unmapped";
        self.recent[bus_page as usize % RECENT] = None;
        let leaf = self.leaves.get_mut(&(bus_page / LEAF)).expect(UNMAPPED);
        let page = &mut leaf[(bus_page % LEAF) as usize];
        page.mappings = page.mappings.checked_sub(1).expect(UNMAPPED);
        page.writable_mappings -= u32::from(writable);
        // Ranges are unmapped upwards, so a page that is left is most likely the last.
        if !leaf.iter().rev().any(Page::is_mapped) {
            self.leaves.remove(&(bus_page / LEAF));
        }
    }

    /// The page's address in this process.
    #[inline(always)]
    pub(super) fn translate(&mut self, bus_page: u64, writes: bool) -> Result<usize, DmaFault> {
        let page = match self.recent[bus_page as usize % RECENT] {
            Some((known, page)) if known == bus_page => page,
            _ => self.look_up(bus_page)?,
        };
        if writes && page.writable_mappings == 0 { Err(DmaFault) } else { Ok(page.address) }
    }

    #[inline(never)]
    fn look_up(&mut self, bus_page: u64) -> Result<Page, DmaFault> {
        let page = self.page(bus_page).ok_or(DmaFault)?;
        self.recent[bus_page as usize % RECENT] = Some((bus_page, page));
        Ok(page)
    }

    fn page(&self, bus_page: u64) -> Option<Page> {
        let leaf = self.leaves.get(&(bus_page / LEAF))?;
        Some(leaf[(bus_page % LEAF) as usize]).filter(Page::is_mapped)
    }
}
