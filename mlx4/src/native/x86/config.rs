//! The two ways to reach PCI configuration space on x86. Both serve segment 0.

use core::ptr::NonNull;

use pci_types::{ConfigRegionAccess, PciAddress};
use spin::Mutex;
use uverbs::sys::{Mmio, Registers};
use x86_64::instructions::port::Port;

const CONFIG_ADDRESS: u16 = 0xcf8;
const CONFIG_DATA: u16 = 0xcfc;
const ENABLE: u32 = 1 << 31;

/// A function's bus, device and function numbers as one.
fn routing_id(address: PciAddress) -> u16 {
    u16::from_be_bytes([address.bus(), address.device() << 3 | address.function()])
}

/// Configuration space through I/O ports, which reach the first 256 bytes of each function.
pub struct PortIo(Mutex<()>);

impl PortIo {
    /// The ports, if the machine has them.
    ///
    /// # Safety
    ///
    /// The caller may use I/O ports, and nothing else uses these two.
    pub unsafe fn detect() -> Option<Self> {
        let mut port = Port::new(CONFIG_ADDRESS);
        // SAFETY: the caller owns the port, which only selects a register.
        let kept: u32 = unsafe {
            port.write(ENABLE);
            port.read()
        };
        (kept == ENABLE).then_some(Self(Mutex::new(())))
    }

    fn select<T>(&self, address: PciAddress, offset: u16, then: impl FnOnce(Port<u32>) -> T) -> T {
        let _selected = self.0.lock();
        let register = ENABLE | u32::from(routing_id(address)) << 8 | u32::from(offset & 0xfc);
        // SAFETY: as in `detect`.
        unsafe { Port::new(CONFIG_ADDRESS).write(register) };
        then(Port::new(CONFIG_DATA))
    }
}

impl ConfigRegionAccess for PortIo {
    unsafe fn read(&self, address: PciAddress, offset: u16) -> u32 {
        // SAFETY: the caller's contract.
        self.select(address, offset, |mut data| unsafe { data.read() })
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        // SAFETY: the caller's contract.
        self.select(address, offset, |mut data| unsafe { data.write(value) });
    }
}

/// Configuration space as memory, where ACPI's MCFG table says it is.
#[derive(Clone, Copy, Debug)]
pub struct Ecam(Mmio);

impl Ecam {
    /// The space that starts with bus 0 at `base`.
    ///
    /// # Safety
    ///
    /// The 1 MiB of every bus that will be accessed is mapped, uncached and for good.
    pub const unsafe fn new(base: NonNull<u8>) -> Self {
        Self(Mmio::new(base))
    }

    fn locate(address: PciAddress, offset: u16) -> usize {
        usize::from(routing_id(address)) << 12 | usize::from(offset & 0xffc)
    }
}

impl ConfigRegionAccess for Ecam {
    unsafe fn read(&self, address: PciAddress, offset: u16) -> u32 {
        // SAFETY: the contract of `new`, and the caller's.
        unsafe { self.0.read32(Self::locate(address, offset)) }
    }

    unsafe fn write(&self, address: PciAddress, offset: u16, value: u32) {
        // SAFETY: the contract of `new`, and the caller's.
        unsafe { self.0.write32(Self::locate(address, offset), value) }
    }
}
