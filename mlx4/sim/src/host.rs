//! The machine that a card is plugged into.

/// A card's view of its machine: memory by bus address, and interrupts.
///
/// A range may cross pages. Writes must become visible in the order of the calls, because the
/// card hands over a CQE by writing its last byte.
pub trait Host {
    /// Fills `bytes` from `address`.
    ///
    /// # Errors
    /// Part of the range is not memory that the card may read.
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), DmaFault>;

    /// Stores `bytes` at `address`.
    ///
    /// # Errors
    /// Part of the range is not memory that the card may write.
    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), DmaFault>;

    /// Delivers an MSI-X message.
    fn interrupt(&mut self, address: u64, data: u32);
}

/// The host refused a DMA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the address is not mapped for DMA")]
pub struct DmaFault;
