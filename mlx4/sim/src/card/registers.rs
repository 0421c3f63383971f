//! Accesses to configuration space and the BARs.

use mlx4::hw::registers::{
    HCR, Hcr, OWNERSHIP, REGISTER_BAR, RESET, RESET_VALUE, SEMAPHORE, UAR_BAR,
};
use zerocopy::IntoBytes;

use super::pci::{MSIX_PENDING, MSIX_TABLE};
use super::{Card, Health};
use crate::{Host, Violation};

pub(crate) const ERROR_BUFFER: usize = 0x1_f020;
pub(crate) const ERROR_BUFFER_WORDS: usize = 16;
pub(crate) const CLEAR_INTERRUPT: usize = 0xf_0058;
pub(crate) const CLOCK: usize = 0x7_8f50;
const HCR_CONTROL: usize = HCR + std::mem::offset_of!(Hcr, control);

/// The part of `block`, a register block at `base`, that an access covers.
fn within(block: &mut [u8], base: usize, offset: usize, length: usize) -> Option<&mut [u8]> {
    block.get_mut(offset.checked_sub(base)?..)?.get_mut(..length)
}

fn is_whole_words(offset: usize, length: usize) -> bool {
    matches!(length, 4 | 8) && offset.is_multiple_of(length)
}

impl<H: Host> Card<H> {
    pub(crate) fn config_read(&self, offset: usize, bytes: &mut [u8]) {
        match self.health {
            Health::Removed => bytes.fill(0xff),
            _ => self.pci.read(offset, bytes),
        }
    }

    pub(crate) fn config_write(&mut self, offset: usize, bytes: &[u8]) {
        self.pci.write(offset, bytes);
        if self.pci.wants_function_reset() {
            self.reset();
        }
        self.bus.mastering = self.pci.is_bus_master();
        self.pci.deliver(&mut self.bus.host);
    }

    #[inline]
    fn answers(&mut self, bar: u8) -> bool {
        if self.health == Health::Removed {
            return false;
        }
        if !self.pci.decodes_memory() {
            self.bus.flag(Violation::MemoryDisabled { bar });
        }
        self.pci.decodes_memory()
    }

    pub(crate) fn bar_read(&mut self, bar: u8, offset: usize, bytes: &mut [u8]) {
        bytes.fill(0xff);
        let length = bytes.len();
        if self.answers(bar) && (bar != REGISTER_BAR || self.read_register(offset, bytes).is_none())
        {
            self.bus.flag(Violation::BadRegisterAccess { bar, offset, length });
        }
    }

    #[inline]
    pub(crate) fn bar_write(&mut self, bar: u8, offset: usize, bytes: &[u8]) {
        if !self.answers(bar) {
            return;
        }
        let decoded = match bar {
            REGISTER_BAR => self.write_register(offset, bytes),
            UAR_BAR => self.write_uar(offset, bytes),
            _ => None,
        };
        if decoded.is_none() {
            self.bus.flag(Violation::BadRegisterAccess { bar, offset, length: bytes.len() });
        }
    }

    fn read_register(&mut self, offset: usize, bytes: &mut [u8]) -> Option<()> {
        let length = bytes.len();
        let mut from = |base, block: &mut [u8]| {
            within(block, base, offset, length).map(|value| bytes.copy_from_slice(value))
        };
        let claim = |lock: &mut bool| u32::from(std::mem::replace(lock, true)).to_be_bytes();
        match offset {
            _ if !is_whole_words(offset, length) => None,
            OWNERSHIP => from(OWNERSHIP, &mut claim(&mut self.owned)),
            SEMAPHORE => from(SEMAPHORE, &mut claim(&mut self.chip.semaphore)),
            HCR.. => from(HCR, self.chip.hcr.as_mut_bytes()),
            MSIX_PENDING.. => from(MSIX_PENDING, &mut self.pci.pending_bits()),
            MSIX_TABLE.. => from(MSIX_TABLE, self.pci.vector_table()),
            CLOCK.. => from(CLOCK, &mut self.clock.read(self.now).to_be_bytes()),
            _ => {
                let mut words = [0; ERROR_BUFFER_WORDS];
                words[0] = u32::from(self.health == Health::Failed).to_be();
                from(ERROR_BUFFER, words.as_mut_bytes())
            }
        }
    }

    fn write_register(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        let length = bytes.len();
        match offset {
            _ if !is_whole_words(offset, length) => return None,
            OWNERSHIP => self.owned = bytes != [0; 4],
            SEMAPHORE => self.chip.semaphore = bytes != [0; 4],
            RESET if bytes == RESET_VALUE.to_be_bytes() => {
                if !self.chip.semaphore {
                    self.bus.flag(Violation::ResetWithoutSemaphore);
                }
                self.reset_chip();
            }
            // The card interrupts only by MSI-X, so there is never anything to clear.
            _ if offset & !4 == CLEAR_INTERRUPT => {}
            HCR..=HCR_CONTROL if self.chip.hcr.go() => {
                self.bus.flag(Violation::CommandRegisterBusy);
            }
            HCR..=HCR_CONTROL if length == 4 => {
                within(self.chip.hcr.as_mut_bytes(), HCR, offset, length)?.copy_from_slice(bytes);
                if self.chip.hcr.go() {
                    self.post_command();
                }
            }
            _ => {
                within(self.pci.vector_table(), MSIX_TABLE, offset, length)?.copy_from_slice(bytes);
                self.pci.deliver(&mut self.bus.host);
            }
        }
        Some(())
    }
}
