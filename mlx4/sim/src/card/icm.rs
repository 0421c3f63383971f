//! Which host page is behind each page of ICM.

use mlx4::hw::icm::{PAGE_SHIFT, PAGE_SIZE};

const PAGES_PER_LEAF: usize = 512;

/// A page table of two levels: ICM is sparse, and every use of a key looks it up.
#[derive(Default)]
pub(crate) struct Icm {
    leaves: Vec<Option<Box<[Option<u64>; PAGES_PER_LEAF]>>>,
}

#[inline]
fn split(address: u64) -> (usize, usize) {
    let page = (address.min(Icm::LIMIT) >> PAGE_SHIFT) as usize;
    (page / PAGES_PER_LEAF, page % PAGES_PER_LEAF)
}

impl Icm {
    /// The model maps nothing from this address on. Linux's largest MTT takes a quarter of it.
    pub(crate) const LIMIT: u64 = 1 << 36;

    /// Maps the page at `address`, and returns whether it was free.
    pub(crate) fn map(&mut self, address: u64, bus_address: u64) -> bool {
        let (leaf, page) = split(address);
        if self.leaves.len() <= leaf {
            self.leaves.resize_with(leaf + 1, || None);
        }
        let leaf = self.leaves[leaf].get_or_insert_with(|| Box::new([None; PAGES_PER_LEAF]));
        leaf[page].replace(bus_address).is_none()
    }

    pub(crate) fn unmap(&mut self, address: u64) {
        let (leaf, page) = split(address);
        if let Some(Some(leaf)) = self.leaves.get_mut(leaf) {
            leaf[page] = None;
        }
    }

    /// The bus address behind an ICM address.
    #[inline]
    pub(crate) fn resolve(&self, address: u64) -> Option<u64> {
        let (leaf, page) = split(address);
        Some(self.leaves.get(leaf)?.as_ref()?[page]? + address % PAGE_SIZE as u64)
    }
}
