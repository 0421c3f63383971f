//! The card's way to memory: by bus address, through ICM, and through the MTT.

use std::cell::Cell;

use mlx4::hw::cqe::Cqe;
use mlx4::hw::icm::{BufferPages, PAGE_SHIFT, PAGE_SIZE};
use mlx4::hw::mpt::Mtt;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::icm::Icm;
use crate::{Host, Table, Violation};

/// A driver that has gone wrong can cause violations without end. Only the first ones explain it.
const MAX_VIOLATIONS: usize = 1024;
pub(crate) const MTT_SIZE: u64 = size_of::<Mtt>() as u64;

/// An operation failed, and a [`Violation`] says why.
pub(crate) struct Fault;

pub(crate) struct Bus<H> {
    pub(crate) host: H,
    pub(crate) mastering: bool,
    pub(crate) icm: Icm,
    pub(crate) mtt_base: u64,
    pub(crate) violations: Vec<Violation>,
}

impl<H: Host> Bus<H> {
    pub(crate) fn new(host: H) -> Self {
        let icm = Icm::default();
        Self { host, mastering: false, icm, mtt_base: 0, violations: Vec::new() }
    }

    #[cold]
    pub(crate) fn flag(&mut self, violation: Violation) -> Fault {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(violation);
        }
        Fault
    }

    #[inline]
    pub(crate) fn require_aligned(&mut self, address: u64, alignment: u64) -> Result<(), Fault> {
        if address & (alignment - 1) == 0 {
            return Ok(());
        }
        Err(self.flag(Violation::Misaligned { address, alignment }))
    }

    #[inline]
    fn may_start(&self, address: u64, length: usize) -> bool {
        self.mastering && address.checked_add(length as u64).is_some()
    }

    #[cold]
    fn dma_failed(&mut self, address: u64, length: usize) -> Fault {
        let refused = Violation::DmaFault { address, length };
        self.flag(if self.mastering { refused } else { Violation::NotBusMaster })
    }

    // These are inlined into each caller, so that the host copies a length that it knows.
    #[inline(always)]
    pub(crate) fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        let done = self.may_start(address, bytes.len()) && self.host.read(address, bytes).is_ok();
        if done { Ok(()) } else { Err(self.dma_failed(address, bytes.len())) }
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        let done = self.may_start(address, bytes.len()) && self.host.write(address, bytes).is_ok();
        if done { Ok(()) } else { Err(self.dma_failed(address, bytes.len())) }
    }

    #[inline(always)]
    pub(crate) fn load<T: FromBytes + IntoBytes>(&mut self, address: u64) -> Result<T, Fault> {
        let mut value = T::new_zeroed();
        self.read(address, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Writes a CQE or an EQE. Its last byte hands it to the driver, so that goes last.
    #[inline]
    pub(crate) fn publish<T: IntoBytes + Immutable>(
        &mut self,
        address: u64,
        entry: &T,
    ) -> Result<(), Fault> {
        let (body, owner) = entry.as_bytes().split_at(size_of::<T>() - 1);
        self.write(address, body)?;
        self.write(address + body.len() as u64, owner)
    }

    /// The bus address of an MTT entry.
    #[inline]
    pub(crate) fn mtt_entry(&mut self, index: u64) -> Result<u64, Fault> {
        self.icm
            .resolve(self.mtt_base.wrapping_add(index.wrapping_mul(MTT_SIZE)))
            .ok_or_else(|| self.flag(Violation::UnmappedIcm { table: Table::Mtt, index }))
    }

    /// The bus address of byte `offset` of the pages that are listed from `mtt_offset`.
    #[inline]
    pub(crate) fn translate(
        &mut self,
        mtt_offset: u64,
        page_shift: u32,
        offset: u64,
    ) -> Result<u64, Fault> {
        let index = (mtt_offset / MTT_SIZE).wrapping_add(offset >> page_shift);
        let entry = self.mtt_entry(index)?;
        let page = self.load::<Mtt>(entry)?.bus_address();
        let page = page.ok_or_else(|| self.flag(Violation::PageNotPresent { index }))?;
        self.require_aligned(page, 1 << page_shift)?;
        Ok(page + (offset & ((1 << page_shift) - 1)))
    }
}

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
    pub(crate) fn slot<H: Host>(&self, bus: &mut Bus<H>, index: u32) -> Result<u64, Fault> {
        let offset = self.start + u64::from(index & (self.slots - 1)) * self.stride as u64;
        let in_page = offset % PAGE_SIZE as u64;
        match self.last_page.get() {
            Some((page, address)) if page == offset - in_page => Ok(address + in_page),
            _ => Ok(self.turn_page(bus, offset - in_page)? + in_page),
        }
    }

    fn turn_page<H: Host>(&self, bus: &mut Bus<H>, page: u64) -> Result<u64, Fault> {
        let page_shift = (PAGE_SHIFT + u32::from(self.pages.log_pages())).min(u64::BITS - 1);
        let address = bus.translate(self.pages.mtt_offset(), page_shift, page)?;
        self.last_page.set(Some((page, address)));
        Ok(address)
    }

    /// Marks every CQE or EQE as not written, for a producer that stands at `next`.
    pub(crate) fn disown<H: Host>(&self, bus: &mut Bus<H>, next: u32) -> Result<(), Fault> {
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
