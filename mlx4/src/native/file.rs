//! An open file of a card: the native backend's side of the seam.

use core::ptr::NonNull;
use core::sync::atomic::{AtomicU64, Ordering};
use core::time::Duration;

use uverbs::abi::DriverId;
use uverbs::command::decode::{self, Call};
use uverbs::sys::{
    Blocks, Descriptor, Driver, FastPages, PageList, PageRequest, Pages, RegisterPage, SharedBytes,
    Syscalls,
};
use uverbs::{Errno, Error, Fault, Gid, LinkSettings, NextHop};

use super::card::Shared;
use super::failed_to;
use super::table::{Kind, Object};
use super::{BarRange, Platform, dma, pages};
use crate::abi::{ABI_VERSION, BLUEFLAME_PAGE, CLOCK_PAGE, UAR_PAGE};
use crate::hw::registers::UAR_BAR;
use crate::hw::uar;

/// What an open `/dev/infiniband/uverbsN` is under Linux. [`Card::file`](super::Card::file) opens
/// one. When its last user is dropped, so is every object that was created through it.
pub struct File<'card, P: Platform> {
    card: &'card Shared<P>,
    handle: u32,
}

impl<'card, P: Platform> File<'card, P> {
    pub(super) fn new(card: &'card Shared<P>, handle: u32) -> Self {
        Self { card, handle }
    }

    /// # Safety
    ///
    /// As for [`Syscalls::write`].
    unsafe fn answer(&self, call: &Call) -> Result<(), Fault> {
        // SAFETY: the caller's contract.
        self.card.lock(|driver| unsafe { driver.answer(self.handle, call) })
    }
}

// SAFETY: commands have Linux's effects, and an object's memory is released only after the firmware
// has given the object back or the card was stopped. The rest rests on `Platform`'s contract.
unsafe impl<P: Platform> Syscalls for File<'_, P> {
    type Registers = P::Registers;

    fn driver(&self) -> Driver {
        Driver { id: DriverId::MLX4, abi_version: ABI_VERSION }
    }

    fn page_size(&self) -> usize {
        self.card.platform.page_size()
    }

    unsafe fn write(&self, frame: &[u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract.
        unsafe { self.answer(&decode::write(frame)?) }
    }

    unsafe fn ioctl(&self, frame: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract.
        unsafe { self.answer(&decode::ioctl(frame, DriverId::MLX4)?) }
    }

    fn map(&self, page: RegisterPage) -> Result<P::Registers, Fault> {
        let window = self.card.lock(|driver| {
            driver.check_health()?;
            driver.require_context(self.handle)?;
            let base = match page.index {
                UAR_PAGE => 0,
                CLOCK_PAGE if page.writable => return Err(Errno::EPERM.into()),
                CLOCK_PAGE => return Ok(driver.clock()?.ok_or(Errno::EOPNOTSUPP)?.0),
                BLUEFLAME_PAGE if driver.blueflame_size().is_some() => {
                    driver.setup.uar_bytes() as usize
                }
                _ => return Err(Fault::from(Errno::EINVAL)),
            };
            let offset = base + driver.table.number(self.handle) as usize * uar::PAGE_SIZE;
            let write_combining = page.index == BLUEFLAME_PAGE;
            Ok(BarRange { bar: UAR_BAR, offset, len: uar::PAGE_SIZE, write_combining })
        })?;
        self.card.platform.registers(window)
    }

    /// Windows last as long as the platform.
    unsafe fn unmap(&self, _: &P::Registers) {}

    fn allocate(&self, request: &PageRequest) -> Result<Pages, Error> {
        pages::allocate(&self.card.platform, request)
    }

    unsafe fn attach(&self, bytes: SharedBytes, _: Option<Descriptor<'_>>) -> Result<Pages, Error> {
        pages::attach(bytes)
    }

    fn blocks(&self, pages: &Pages) -> Result<Blocks, Error> {
        pages::blocks(&self.card.platform, pages).map_err(failed_to("find pages on the bus"))
    }

    unsafe fn free(&self, pages: Pages) {
        if !pages.mapping.is_empty() {
            // SAFETY: the caller's contract.
            unsafe { self.card.platform.free(pages.mapping) };
        }
    }

    /// The note of the pages takes a region's slot. If there is none, they are never freed.
    unsafe fn abandon(&self, pages: Pages) {
        let (address, len) = (dma::addresses(pages.mapping).start, pages.mapping.len());
        if len == 0 {
            return;
        }
        let _leaked = self.card.lock(|driver| {
            let handle = driver.table.vacancy(Kind::Region)?;
            driver.table.insert(self.handle, handle, Object::Abandoned { address, len });
            Ok(())
        });
    }

    unsafe fn create_fast_region(
        &self,
        pd_handle: u32,
        max_pages: u32,
        list: NonNull<[u8]>,
    ) -> Result<(u32, u32), Fault> {
        let (file, list) = (self.handle, dma::addresses(list));
        // SAFETY: the caller's contract.
        self.card
            .lock(|driver| unsafe { driver.create_fast_region(file, pd_handle, max_pages, list) })
    }

    unsafe fn list_pages(&self, handle: u32, pages: Option<FastPages>) -> Result<PageList, Fault> {
        // SAFETY: the caller's contract.
        self.card.lock(|driver| unsafe { driver.list_pages(self.handle, handle, pages) })
    }

    fn now(&self) -> Duration {
        self.card.platform.now()
    }

    fn relax(&self) {
        self.card.platform.relax();
    }

    /// A count sets calls in one program apart; the card's GUID and the clock set programs apart.
    fn nonce(&self) -> Result<u64, Error> {
        static CALLS: AtomicU64 = AtomicU64::new(1);
        /// 2⁶⁴ divided by the golden ratio: its multiples lie far apart.
        const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
        let guid = self.card.lock(|driver| Ok(driver.setup.node.node_guid.get()));
        let guid = guid.map_err(failed_to("read the card's GUID"))?;
        let spread = CALLS.fetch_add(1, Ordering::Relaxed).wrapping_mul(SPREAD);
        Ok(spread ^ guid.rotate_left(32) ^ self.now().as_nanos() as u64)
    }

    fn gid(&self, port: u8, index: u8) -> Result<Gid, Fault> {
        self.card.lock(|driver| driver.gid(port, index))
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16, Fault> {
        self.card.lock(|driver| driver.pkey(port, index))
    }

    fn link(&self, port: u8) -> Result<LinkSettings, Fault> {
        self.card.lock(|driver| {
            let port = driver.setup.ports.get(port)?;
            Ok(LinkSettings { mac: port.mac, mtu: port.mtu })
        })
    }

    fn set_mtu(&self, port: u8, mtu: u16) -> Result<(), Fault> {
        self.card.lock(|driver| driver.set_mtu(port, mtu))
    }

    fn next_hop(&self, port: u8, gid_index: u8, peer: &Gid) -> Result<NextHop, Fault> {
        self.card.lock(|driver| {
            driver.setup.roce.next_hop(driver.setup.ports.get(port)?, gid_index, peer)
        })
    }

    /// The card raises no interrupts here, so this polls its event queue.
    unsafe fn read_event(
        &self,
        descriptor: u32,
        event: &mut [u8],
        timeout: Duration,
    ) -> Result<bool, Fault> {
        let deadline = self.now().saturating_add(timeout);
        loop {
            let expired = self.now() >= deadline;
            let health = self.card.lock(|driver| driver.check_health());
            let arrived =
                self.card.lock(|driver| driver.table.take_event(self.handle, descriptor, event));
            if arrived == Ok(true) || health.and(arrived)? || expired {
                return arrived;
            }
            self.relax();
        }
    }

    unsafe fn close(&self, descriptor: u32) {
        // A file's own descriptor is not a channel, and one that a CQ still uses ends with the file.
        let _closed_or_kept =
            self.card.lock(|driver| driver.destroy(self.handle, descriptor, Kind::Channel));
    }

    fn is_gone(&self) -> bool {
        self.card.lock(|driver| Ok(driver.check_health().is_err())) == Ok(true)
    }

    fn process(&self) -> u64 {
        self.card.platform.process()
    }

    fn share(&self) -> Result<Self, Error> {
        let shared = self.card.lock(|driver| {
            let open = driver.table.file(self.handle).ok_or(Errno::EBADF)?;
            open.users = open.users.checked_add(1).ok_or(Errno::ENFILE)?;
            Ok(Self::new(self.card, self.handle))
        });
        shared.map_err(failed_to("share the file"))
    }
}

impl<P: Platform> Drop for File<'_, P> {
    fn drop(&mut self) {
        let _refused_in_a_child = self.card.lock(|driver| {
            match driver.table.file(self.handle) {
                Some(open) if open.users > 1 => open.users -= 1,
                _ => driver.close_file(self.handle),
            }
            Ok(())
        });
    }
}
