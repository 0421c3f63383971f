//! The machine: QEMU's microvm or q35, as `boot.s` leaves it. A port starts by replacing this file.

use core::arch::global_asm;
use core::fmt::Write;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr::{self, NonNull};

use mlx4::Error;
use mlx4::native::x86::pci_types::ConfigRegionAccess;
use mlx4::native::x86::x86_64::VirtAddr;
use mlx4::native::x86::x86_64::instructions::{hlt, port::Port};
use mlx4::native::x86::x86_64::registers::control::Cr3;
use mlx4::native::x86::x86_64::structures::paging::OffsetPageTable;
use mlx4::native::x86::{
    AddressSpace, BareMetal, Ecam, Function, PagePool, PortIo, Tsc, find_cards,
};
use uart_16550::SerialPort;

global_asm!(include_str!("boot.s"), main = sym crate::main, options(att_syntax));
#[cfg(target_os = "linux")]
global_asm!(include_str!("libc.s"), options(att_syntax));

const SERIAL_PORT: u16 = 0x3f8;
const EXIT_PORT: u16 = 0xf4;
const MICROVM_ECAM: usize = 0xe000_0000;
/// microvm's firmware assigns no BARs, and leaves these addresses for them.
const MICROVM_BARS: Range<u64> = 0xc000_0000..0xe000_0000;

/// The first serial port.
pub fn console() -> impl Write {
    // SAFETY: the board has this port, and one CPU with interrupts off uses it.
    unsafe { SerialPort::new(SERIAL_PORT) }
}

/// Ends QEMU, with a status that it never has otherwise.
pub fn exit(passed: bool) -> ! {
    // SAFETY: the port is QEMU's `isa-debug-exit` device, or nothing.
    unsafe { Port::<u32>::new(EXIT_PORT).write(if passed { 0x10 } else { 0x11 }) };
    loop {
        hlt();
    }
}

/// Finds the first card, and calls `user` with a platform for it that allocates from `memory`.
///
/// # Safety
///
/// This is called once.
pub unsafe fn with_card<E: From<Error>>(
    memory: &'static mut [MaybeUninit<u8>],
    user: impl FnOnce(BareMetal<&(dyn ConfigRegionAccess + Sync), OffsetPageTable>) -> Result<(), E>,
) -> Result<(), E> {
    // SAFETY: nothing else runs, so the chipset, the card and the page tables are ours. `boot.s`
    // maps all memory and devices to their own addresses, and nothing changes that.
    unsafe {
        let ports = PortIo::detect();
        let ecam =
            Ecam::new(NonNull::new_unchecked(ptr::with_exposed_provenance_mut(MICROVM_ECAM)));
        let (config, mut unused): (&(dyn ConfigRegionAccess + Sync), _) = match &ports {
            Some(ports) => (ports, 0..0),
            None => (&ecam, MICROVM_BARS),
        };
        let card = find_cards(&config, 0..=255).next();
        let address = card.ok_or(Error::Invalid("there is no ConnectX-3 on the PCI bus"))?;

        let level_4 = Cr3::read().0.start_address().as_u64() as usize;
        let level_4 = &mut *ptr::with_exposed_provenance_mut(level_4);
        user(BareMetal {
            function: Function::new(config, address, &mut unused, VirtAddr::zero())?,
            address_space: AddressSpace::new(OffsetPageTable::new(level_4, VirtAddr::zero())),
            pool: PagePool::new(memory),
            clock: Tsc::calibrate()?,
        })
    }
}
