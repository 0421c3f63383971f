//! The card as a PCI function: recognising it, claiming it and resetting it.

use core::time::Duration;

use uverbs::sys::Registers;
use uverbs::{Errno, Fault};

use super::{BarRange, Platform};
use crate::hw::pci::{
    BUS_MASTER, CAPABILITIES, COMMAND, DEVICE_CONTROL, EXPRESS_ID, HEADER_SIZE, IDS, LINK_CONTROL,
    MEMORY_ENABLE,
};
use crate::hw::registers::{
    DEVICE_CONNECTX3, DEVICE_CONNECTX3_PRO, DEVICE_CONNECTX3_VF, OWNERSHIP, REGISTER_BAR, RESET,
    RESET_VALUE, SEMAPHORE, VENDOR_MELLANOX,
};

/// The status register shares a word with each control register, and writing ones would clear it.
const CONTROL_HALF: u32 = 0xffff;
/// No more capabilities than this fit behind the header.
const MAX_CAPABILITIES: usize = 48;

const SEMAPHORE_TIMEOUT: Duration = Duration::from_secs(10);
const RESET_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the card must be left alone after a reset, and after its release.
const SETTLE: Duration = Duration::from_secs(1);

/// A card that this driver has claimed.
pub(super) struct Function<R> {
    registers: R,
    pub(super) device_id: u16,
}

impl<R: Registers> Function<R> {
    /// Takes ownership of the card, without disturbing it if someone else has.
    pub(super) fn claim(platform: &impl Platform<Registers = R>) -> Result<Self, Fault> {
        let device_id = identify(platform.read_config(IDS))?;
        let len = SEMAPHORE + size_of::<u32>();
        let window = BarRange { bar: REGISTER_BAR, offset: 0, len, write_combining: false };
        let function = Self { registers: platform.registers(window)?, device_id };
        set_command(platform, MEMORY_ENABLE, 0);
        if function.read(OWNERSHIP) != 0 {
            let advice = "another driver owns the card; unload it, or power-cycle after a crash";
            return Err(Fault::advising(Errno::EBUSY, advice));
        }
        Ok(function)
    }

    /// Stops the card's DMA and lets another driver claim it.
    pub(super) fn release(&self, platform: &impl Platform) {
        set_command(platform, 0, BUS_MASTER);
        self.write(OWNERSHIP, 0);
        platform.delay(SETTLE);
    }

    /// Makes the card forget everything. It can do no DMA afterwards, even if this fails, until
    /// [`allow_dma`](Self::allow_dma).
    pub(super) fn reset(&self, platform: &impl Platform) -> Result<(), Fault> {
        let outcome = self.reset_chip(platform);
        set_command(platform, 0, BUS_MASTER);
        outcome
    }

    pub(super) fn allow_dma(&self, platform: &impl Platform) {
        set_command(platform, BUS_MASTER, 0);
    }

    fn reset_chip(&self, platform: &impl Platform) -> Result<(), Fault> {
        let answers = || platform.read_config(IDS) as u16 == VENDOR_MELLANOX;
        let silent = Fault::advising(Errno::ENODEV, "the card does not answer on the PCI bus");
        if !answers() {
            return Err(silent);
        }
        let saved = save_config(platform);
        if !poll(platform, SEMAPHORE_TIMEOUT, || self.read(SEMAPHORE) == 0) {
            return Err(Fault::advising(Errno::EAGAIN, "a firmware update holds the card"));
        }
        // SAFETY: we are the driver.
        if unsafe { platform.reset() } {
            // Only the reset register is known to free it.
            self.write(SEMAPHORE, 0);
            return Ok(());
        }
        self.write(RESET, RESET_VALUE);
        platform.delay(SETTLE);
        if !poll(platform, RESET_TIMEOUT, answers) {
            return Err(silent);
        }
        for &(offset, value) in &saved {
            // SAFETY: this is what the register held, and the card has nothing left to do DMA for.
            unsafe { platform.write_config(offset, value) };
        }
        Ok(())
    }

    /// Reads a register at one of the fixed offsets.
    pub(super) fn read(&self, offset: usize) -> u32 {
        // SAFETY: the window reaches the last of those registers.
        u32::from_be(unsafe { self.registers.read32(offset) })
    }

    /// Writes a register at one of the fixed offsets.
    pub(super) fn write(&self, offset: usize, value: u32) {
        // SAFETY: as in `read`, and the card is ours to command.
        unsafe { self.registers.write32(offset, value.to_be()) };
    }
}

/// Whether `is_done` said so before `timeout` had passed.
pub(super) fn poll(
    platform: &impl Platform,
    timeout: Duration,
    mut is_done: impl FnMut() -> bool,
) -> bool {
    let deadline = platform.now().saturating_add(timeout);
    loop {
        // Read first, so that being descheduled cannot time out something that has finished.
        let late = platform.now() >= deadline;
        if is_done() {
            return true;
        }
        if late {
            return false;
        }
        platform.relax();
    }
}

pub(super) fn identify(ids: u32) -> Result<u16, Fault> {
    match (ids as u16, (ids >> 16) as u16) {
        (VENDOR_MELLANOX, device @ (DEVICE_CONNECTX3 | DEVICE_CONNECTX3_PRO)) => Ok(device),
        (VENDOR_MELLANOX, DEVICE_CONNECTX3_VF) => Err(Fault::advising(
            Errno::EOPNOTSUPP,
            "this is an SR-IOV virtual function; bind it to mlx4_core and use the Linux backend",
        )),
        _ => Err(Fault::advising(Errno::ENODEV, "this is no ConnectX-3 (15b3:1003 or 15b3:1007)")),
    }
}

fn set_command(platform: &impl Platform, set: u32, clear: u32) {
    let command = platform.read_config(COMMAND) & CONTROL_HALF;
    // SAFETY: bus mastering is only turned on for a card that was just reset.
    unsafe { platform.write_config(COMMAND, command & !clear | set) };
}

/// The words that a reset clears, in the order to write them back: the command register last.
fn save_config(platform: &impl Platform) -> heapless::Vec<(u8, u32), 18> {
    let express = find_capability(platform, EXPRESS_ID);
    let controls =
        [DEVICE_CONTROL, LINK_CONTROL].iter().filter_map(|offset| express?.checked_add(*offset));
    let header = (0..HEADER_SIZE).step_by(4).filter(|&offset| offset != COMMAND);
    let mut saved = heapless::Vec::new();
    for offset in controls.chain(header).chain([COMMAND]) {
        let mask = if offset == COMMAND || offset >= HEADER_SIZE { CONTROL_HALF } else { !0 };
        let _always_fits = saved.push((offset, platform.read_config(offset) & mask));
    }
    saved
}

fn find_capability(platform: &impl Platform, id: u8) -> Option<u8> {
    let mut next = platform.read_config(CAPABILITIES) as u8;
    for _ in 0..MAX_CAPABILITIES {
        let offset = Some(next & !3).filter(|&offset| offset >= HEADER_SIZE)?;
        let [found, following, ..] = platform.read_config(offset).to_le_bytes();
        if found == id {
            return Some(offset);
        }
        next = following;
    }
    None
}
