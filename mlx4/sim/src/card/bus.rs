//! The card's way to memory: by bus address, through ICM, and through the MTT.

use mlx4::hw::mpt::Mtt;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::icm::Icm;
use crate::{Host, Table, Violation};

/// A driver that has gone wrong can cause violations without end. Only the first ones explain it.
const MAX_VIOLATIONS: usize = 1024;
pub(crate) const MTT_SIZE: u64 = size_of::<Mtt>() as u64;

/// An operation failed, and the [`Violation`] that says why has been recorded.
pub(crate) struct Flagged;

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
    pub(crate) fn flag(&mut self, violation: Violation) -> Flagged {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(violation);
        }
        Flagged
    }

    #[inline]
    pub(crate) fn require_aligned(&mut self, address: u64, alignment: u64) -> Result<(), Flagged> {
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
    fn dma_failed(&mut self, address: u64, length: usize) -> Flagged {
        let refused = Violation::DmaFault { address, length };
        self.flag(if self.mastering { refused } else { Violation::NotBusMaster })
    }

    // These are inlined into each caller, so that the host copies a length that it knows.
    #[inline(always)]
    pub(crate) fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Flagged> {
        let done = self.may_start(address, bytes.len()) && self.host.read(address, bytes).is_ok();
        if done { Ok(()) } else { Err(self.dma_failed(address, bytes.len())) }
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Flagged> {
        let done = self.may_start(address, bytes.len()) && self.host.write(address, bytes).is_ok();
        if done { Ok(()) } else { Err(self.dma_failed(address, bytes.len())) }
    }

    #[inline(always)]
    pub(crate) fn load<T: FromBytes + IntoBytes>(&mut self, address: u64) -> Result<T, Flagged> {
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
    ) -> Result<(), Flagged> {
        let (body, owner) = entry.as_bytes().split_at(size_of::<T>() - 1);
        self.write(address, body)?;
        self.write(address + body.len() as u64, owner)
    }

    /// The bus address of an MTT entry.
    #[inline]
    pub(crate) fn mtt_entry(&mut self, index: u64) -> Result<u64, Flagged> {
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
    ) -> Result<u64, Flagged> {
        let index = (mtt_offset / MTT_SIZE).wrapping_add(offset >> page_shift);
        let entry = self.mtt_entry(index)?;
        let page = self.load::<Mtt>(entry)?.bus_address();
        let page = page.ok_or_else(|| self.flag(Violation::PageNotPresent { index }))?;
        self.require_aligned(page, 1 << page_shift)?;
        Ok(page + (offset & ((1 << page_shift) - 1)))
    }
}
