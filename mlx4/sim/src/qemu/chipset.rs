//! What a card reaches from its PCI slot: guest memory, perhaps through an IOMMU, and interrupts.

use std::cell::RefCell;
use std::ops::Range;

use mlx4_sim::{DmaFault, Host};

use crate::iommu::{self, Access, PAGE_SIZE, ROOT_TABLE_REGISTER};
use crate::qtest::Qtest;
use crate::ram::Ram;

/// The parts of the guest that all cards share.
pub(crate) struct Chipset {
    pub(crate) ram: Ram,
    qtest: Qtest,
    has_iommu: bool,
    /// Zero until the guest has set the IOMMU up, which Linux does once.
    root_table: u64,
}

impl Chipset {
    pub(crate) fn new(qtest: Qtest, has_iommu: bool) -> Self {
        Self { ram: Ram::default(), qtest, has_iommu, root_table: 0 }
    }

    fn translate(&mut self, device: u8, address: u64, access: Access) -> Option<u64> {
        if self.has_iommu && self.root_table == 0 {
            self.root_table = self.qtest.read_u64(ROOT_TABLE_REGISTER).ok()?;
        }
        match self.root_table {
            0 => Some(address),
            root => iommu::translate(&self.ram, root, device, address, access),
        }
    }
}

/// One card's place on bus 0.
pub(crate) struct Slot<'a> {
    pub(crate) chipset: &'a RefCell<Chipset>,
    pub(crate) device: u8,
}

impl Slot<'_> {
    /// Calls `copy` for each page of a transfer, with its physical address and its part of the bytes.
    fn transfer(
        &self,
        address: u64,
        length: usize,
        access: Access,
        mut copy: impl FnMut(&Ram, u64, Range<usize>) -> Option<()>,
    ) -> Option<()> {
        let mut chipset = self.chipset.borrow_mut();
        let mut done = 0;
        while done < length {
            let address = address.checked_add(done as u64)?;
            let end = length.min(done + (PAGE_SIZE - address % PAGE_SIZE) as usize);
            let physical = chipset.translate(self.device, address, access)?;
            copy(&chipset.ram, physical, done..end)?;
            done = end;
        }
        Some(())
    }
}

impl Host for Slot<'_> {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), DmaFault> {
        self.transfer(address, bytes.len(), Access::Read, |ram, at, part| {
            ram.read(at, &mut bytes[part])
        })
        .ok_or(DmaFault)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), DmaFault> {
        self.transfer(address, bytes.len(), Access::Write, |ram, at, part| {
            ram.write(at, &bytes[part])
        })
        .ok_or(DmaFault)
    }

    fn interrupt(&mut self, address: u64, data: u32) {
        // This fails only once QEMU has gone, which the card's own socket reports.
        let _ = self.chipset.borrow_mut().qtest.write_u32(address, data);
    }
}
