//! The card's BARs, for platforms that map them whole.

use uverbs::sys::Mmio;
use uverbs::{Errno, Fault};

use super::BarRange;
use crate::hw::registers::{REGISTER_BAR, UAR_BAR};

/// The BARs that the card has: its registers, then its doorbells.
pub(super) const BARS: [u8; 2] = [REGISTER_BAR, UAR_BAR];

/// Where each of [`BARS`] is mapped, and its length.
pub(super) struct Bars(pub(super) [(Mmio, usize); 2]);

impl Bars {
    pub(super) fn window(&self, window: BarRange) -> Result<Mmio, Fault> {
        let end = window.offset.checked_add(window.len).ok_or(Errno::EINVAL)?;
        let mut bars = BARS.into_iter().zip(self.0);
        let found = bars.find(|&(bar, (_, len))| bar == window.bar && end <= len);
        let (_, (mapping, _)) = found.ok_or(Errno::EINVAL)?;
        // SAFETY: the offset lies inside the mapping.
        Ok(Mmio::new(unsafe { mapping.base().add(window.offset) }))
    }
}
