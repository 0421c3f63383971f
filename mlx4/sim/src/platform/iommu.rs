//! Which pages of this process the card may reach. Bus addresses here count pages.

use rustc_hash::FxHashMap;

use crate::DmaFault;

/// A small request touches a dozen pages, and mostly the same ones as the request before it.
const RECENT: usize = 256;

pub(super) struct Iommu {
    pages: FxHashMap<u64, Page>,
    /// Copies of entries of `pages`, each dropped when its entry changes.
    recent: Box<[Option<(u64, Page)>; RECENT]>,
}

#[derive(Clone, Copy)]
struct Page {
    address: usize,
    /// How many mappings hold it, and how many of them let the card write.
    mappings: u32,
    writable_mappings: u32,
}

impl Iommu {
    pub(super) fn new() -> Self {
        Self { pages: FxHashMap::default(), recent: Box::new([None; RECENT]) }
    }

    pub(super) fn len(&self) -> usize {
        self.pages.len()
    }

    pub(super) fn contains(&self, bus_page: u64) -> bool {
        self.pages.contains_key(&bus_page)
    }

    pub(super) fn map(&mut self, bus_page: u64, address: usize, writable: bool) {
        self.recent[bus_page as usize % RECENT] = None;
        let unused = Page { address, mappings: 0, writable_mappings: 0 };
        let page = self.pages.entry(bus_page).or_insert(unused);
        page.mappings += 1;
        page.writable_mappings += u32::from(writable);
    }

    pub(super) fn unmap(&mut self, bus_page: u64, writable: bool) {
        self.recent[bus_page as usize % RECENT] = None;
        let page = self.pages.get_mut(&bus_page).expect("only mapped pages are unmapped");
        page.mappings -= 1;
        page.writable_mappings -= u32::from(writable);
        if page.mappings == 0 {
            self.pages.remove(&bus_page);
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
        let page = *self.pages.get(&bus_page).ok_or(DmaFault)?;
        self.recent[bus_page as usize % RECENT] = Some((bus_page, page));
        Ok(page)
    }
}
