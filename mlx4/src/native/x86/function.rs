//! Finding a card on the PCI bus, and reaching its BARs.

use core::ops::{Range, RangeInclusive};
use core::ptr::{self, NonNull};

use pci_types::{Bar, CommandRegister, ConfigRegionAccess, EndpointHeader, PciAddress, PciHeader};
use uverbs::sys::Mmio;
use uverbs::{Error, Fault};
use x86_64::VirtAddr;

use crate::native::bars::{BARS, Bars};
use crate::native::pci::identify;
use crate::native::{BarRange, failed_to};

const DEVICES_PER_BUS: u8 = 32;

/// The ConnectX-3 cards on `buses`, in bus order.
pub fn find_cards(
    config: &impl ConfigRegionAccess,
    buses: RangeInclusive<u8>,
) -> impl Iterator<Item = PciAddress> {
    // The card's physical function is always function 0.
    let devices = |bus| (0..DEVICES_PER_BUS).map(move |device| PciAddress::new(0, bus, device, 0));
    buses.flat_map(devices).filter(move |&address| check_identity(config, address).is_ok())
}

fn check_identity(config: &impl ConfigRegionAccess, address: PciAddress) -> Result<(), Error> {
    let (vendor, device) = PciHeader::new(address).id(config);
    let known = identify(u32::from(device) << 16 | u32::from(vendor));
    known.map(drop).map_err(failed_to("take the PCI function"))
}

/// A card's configuration space and BARs.
pub struct Function<C> {
    config: C,
    address: PciAddress,
    bars: Bars,
}

impl<C: ConfigRegionAccess> Function<C> {
    /// Takes the card at `address`. A BAR that the machine's firmware left without an address gets
    /// one from the start of `unused`, which may be empty where firmware does that job.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the function is no ConnectX-3. [`Error::Invalid`] if it lacks the card's
    /// BARs, or `unused` has no room for one.
    ///
    /// # Safety
    ///
    /// Nothing else uses the card. `unused` holds physical addresses that reach its bus and that no
    /// device has. Each BAR is mapped at `physical_offset` plus its address, uncached and for good.
    pub unsafe fn new(
        config: C,
        address: PciAddress,
        unused: &mut Range<u64>,
        physical_offset: VirtAddr,
    ) -> Result<Self, Error> {
        const NOT_A_CARD: Error = Error::Invalid("the PCI function lacks the BARs of a ConnectX-3");
        const NO_ROOM: Error = Error::Invalid("a BAR has no address, and there is no room for it");

        check_identity(&config, address)?;
        let mut header =
            EndpointHeader::from_header(PciHeader::new(address), &config).ok_or(NOT_A_CARD)?;
        // Sizing a BAR moves it for a moment. The driver turns decoding on again.
        header.update_command(&config, |command| command - CommandRegister::MEMORY_ENABLE);

        let mut map = |bar| {
            let (mut start, size) = match header.bar(bar, &config) {
                Some(Bar::Memory32 { address, size, .. }) => (address.into(), size.into()),
                Some(Bar::Memory64 { address, size, .. }) => (address, size),
                Some(Bar::Io { .. }) | None => return Err(NOT_A_CARD),
            };
            if start == 0 {
                start = take_aligned(unused, size).ok_or(NO_ROOM)?;
                // SAFETY: the caller says that no device has these addresses.
                unsafe { header.write_bar(bar, &config, start as usize) }.or(Err(NO_ROOM))?;
            }
            let base = physical_offset.as_u64().wrapping_add(start) as usize;
            let base = NonNull::new(ptr::with_exposed_provenance_mut(base)).ok_or(NO_ROOM)?;
            Ok((Mmio::new(base), size as usize))
        };
        let [registers, doorbells] = BARS;
        let bars = Bars([map(registers)?, map(doorbells)?]);
        Ok(Self { config, address, bars })
    }

    /// As [`Platform::read_config`](crate::native::Platform::read_config).
    pub fn read_config(&self, offset: u8) -> u32 {
        // SAFETY: the function is ours, and reading its configuration changes nothing.
        unsafe { self.config.read(self.address, offset.into()) }
    }

    /// As [`Platform::write_config`](crate::native::Platform::write_config).
    ///
    /// # Safety
    ///
    /// Whatever the card does in response is the caller's to allow.
    pub unsafe fn write_config(&self, offset: u8, value: u32) {
        // SAFETY: the caller's contract.
        unsafe { self.config.write(self.address, offset.into(), value) }
    }

    /// As [`Platform::registers`](crate::native::Platform::registers). Never write-combining.
    ///
    /// # Errors
    ///
    /// `EINVAL` if the window does not lie inside its BAR.
    pub fn registers(&self, window: BarRange) -> Result<Mmio, Fault> {
        self.bars.window(window)
    }
}

/// Takes `size` addresses, aligned to their size, from the start of `unused`.
fn take_aligned(unused: &mut Range<u64>, size: u64) -> Option<u64> {
    let start = unused.start.checked_next_multiple_of(size)?;
    unused.start = start.checked_add(size).filter(|&end| end <= unused.end)?;
    Some(start)
}
