//! Finding the slots of a queue's ring.

use std::cell::Cell;

use mlx4::hw::cqe::Cqe;
use mlx4::hw::icm::{BufferPages, PAGE_SHIFT, PAGE_SIZE};

use super::bus::{Bus, Flagged};
use crate::Host;

/// A queue's ring in host memory. No slot crosses a page.
pub(crate) struct Ring {
    pub(crate) pages: BufferPages,
    /// Where the ring starts in its buffer.
    pub(crate) start: u64,
    pub(crate) slots: u32,
    pub(crate) stride: usize,
    /// The offset and the bus address of the 4 KiB that were used last.
    last_page: Cell<Option<(u64, u64)>>,
}

impl Ring {
    pub(crate) fn new(pages: BufferPages, log_slots: u8, stride: usize) -> Self {
        Self { pages, start: 0, slots: 1 << log_slots, stride, last_page: Cell::new(None) }
    }

    pub(crate) fn bytes(&self) -> u64 {
        u64::from(self.slots) * self.stride as u64
    }

    /// The bus address of the slot that entry number `index` falls on.
    #[inline]
    pub(crate) fn slot<H: Host>(&self, bus: &mut Bus<H>, index: u32) -> Result<u64, Flagged> {
        let offset = self.start + u64::from(index & (self.slots - 1)) * self.stride as u64;
        let in_page = offset % PAGE_SIZE as u64;
        match self.last_page.get() {
            Some((page, address)) if page == offset - in_page => Ok(address + in_page),
            _ => Ok(self.turn_page(bus, offset - in_page)? + in_page),
        }
    }

    fn turn_page<H: Host>(&self, bus: &mut Bus<H>, page: u64) -> Result<u64, Flagged> {
        let page_shift = (PAGE_SHIFT + u32::from(self.pages.log_pages())).min(u64::BITS - 1);
        let address = bus.translate(self.pages.mtt_offset(), page_shift, page)?;
        self.last_page.set(Some((page, address)));
        Ok(address)
    }

    /// Marks every CQE or EQE as not written, for a producer that stands at `next`.
    pub(crate) fn disown<H: Host>(&self, bus: &mut Bus<H>, next: u32) -> Result<(), Flagged> {
        let per_page = self.slots.min((PAGE_SIZE / self.stride) as u32);
        let mut page = vec![0; per_page as usize * self.stride];
        for first in (0..self.slots).step_by(per_page as usize) {
            for (entry, slot) in page.chunks_exact_mut(self.stride).zip(first..) {
                let index = next.wrapping_add(slot.wrapping_sub(next) & (self.slots - 1));
                let previous_lap = index.wrapping_sub(self.slots);
                entry[self.stride - 1] = Cqe::owner_at(previous_lap, self.slots);
            }
            let address = self.slot(bus, first)?;
            bus.write(address, &page)?;
        }
        Ok(())
    }
}
