//! What the driver holds of a claimed card, from the first step of bring-up to the last of shutdown.

use uverbs::Fault;
use uverbs::sys::Registers;

use super::area::Area;
use super::firmware::Firmware;
use super::pci::Function;
use super::{Platform, Profile};

/// The card and the memory that it has been given. Areas are empty until bring-up reaches them, so
/// [`release`](Self::release) unwinds any number of steps.
pub(super) struct Hardware<R> {
    pub(super) firmware: Firmware<R>,
    pub(super) firmware_area: Area,
    pub(super) aux: Area,
    pub(super) icm: Area,
    pub(super) event_ring: Area,
}

impl<R: Registers> Hardware<R> {
    pub(super) fn claim(
        platform: &impl Platform<Registers = R>,
        profile: &Profile,
    ) -> Result<Self, Fault> {
        Ok(Self {
            firmware: Firmware::new(Function::claim(platform)?, profile.command_timeout),
            firmware_area: Area::EMPTY,
            aux: Area::EMPTY,
            icm: Area::EMPTY,
            event_ring: Area::EMPTY,
        })
    }

    pub(super) fn dma_bytes(&mut self) -> usize {
        self.areas().map(|area| area.addresses().len()).iter().sum()
    }

    /// Gives the card back, and frees its memory.
    ///
    /// # Safety
    ///
    /// The firmware has been shut down or halted, or was never given memory.
    pub(super) unsafe fn release(&mut self, platform: &impl Platform) {
        self.firmware.function.release(platform);
        for area in self.areas() {
            // SAFETY: the caller's contract.
            unsafe { area.free(platform) };
        }
    }

    fn areas(&mut self) -> [&mut Area; 5] {
        let Self { firmware, firmware_area, aux, icm, event_ring } = self;
        [event_ring, icm, aux, firmware_area, &mut firmware.mailboxes]
    }
}
