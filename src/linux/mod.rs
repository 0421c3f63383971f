//! The backend for Linux's `ib_uverbs`, from Linux 4.14 on. It needs no libc and no heap.
//!
//! [`Linux`] is one open uverbs file. [`pages`] and [`process()`] need none, so that a driver
//! over VFIO can use them too.
//!
//! [`AsFd`], [`BorrowedFd`] and [`OwnedFd`] are rustix's. They are those of `std::os::fd` once any
//! crate of your program turns on rustix's feature `std`.

mod device;
mod events;
mod files;
mod fork;
mod intervals;
mod ioctl;
mod link;
mod marks;
mod neighbour;
mod netlink;
mod numa;
pub mod pages;
mod placement;
mod process;
mod shared;
mod vma;

use core::arch::asm;
use core::ops::Range;
use core::ptr::{self, NonNull};
use core::time::Duration;

pub use device::{Device, devices};
pub use fork::{ForkPolicy, Options};
pub use ioctl::ioctl;
pub use marks::{MAX_FORK_MARKS, fork_marks};
pub use process::process;
pub use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{Access, AtFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::rand::GetRandomFlags;
use rustix::time::ClockId;
use rustix::{io, param};

use crate::sys::{
    Blocks, Descriptor, Driver, ForkMark, Mmio, PageRequest, Pages, RegisterPage, SharedBytes,
    Syscalls,
};
use crate::{Errno, Error, Fault, Gid, LinkSettings, NextHop, abi};

/// One open uverbs file.
///
/// Its descriptor ([`AsFd`]) is what another process needs to import the context. Whoever holds it
/// controls every object in the file.
#[derive(Debug)]
pub struct Linux {
    file: OwnedFd,
    /// The device's directory in sysfs. Held open, it follows a rename and shows a removal.
    sysfs: OwnedFd,
    driver: Driver,
    fork: fork::Protection,
}

impl Linux {
    /// Opens the RDMA device of that name, such as `mlx4_0`.
    ///
    /// # Errors
    ///
    /// [`Error::NoDevice`], or [`Error::System`] if it cannot be opened.
    pub fn open(name: &str) -> Result<Self, Error> {
        Self::open_with(name, Options::default())
    }

    /// Like [`open`](Self::open), with a choice of fork protection.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub fn open_with(name: &str, options: Options) -> Result<Self, Error> {
        let device = device::find(|device| device.name() == name)?.ok_or(Error::NoDevice)?;
        Self::from_fd_with(device.open()?, options)
    }

    /// Takes over an open uverbs file, such as one that was inherited or came over a socket.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is not the uverbs file of a present device, or [`Error::System`].
    pub fn from_fd(file: OwnedFd) -> Result<Self, Error> {
        Self::from_fd_with(file, Options::default())
    }

    /// Like [`from_fd`](Self::from_fd), with a choice of fork protection.
    ///
    /// # Errors
    ///
    /// As for [`from_fd`](Self::from_fd).
    pub fn from_fd_with(file: OwnedFd, options: Options) -> Result<Self, Error> {
        let device = device::behind(file.as_fd())?;
        let (sysfs, driver) = (device.open_sysfs()?, device.driver(file.as_fd()));
        // From here on `Syscalls::process` cannot fail.
        process()?;
        Ok(Self { file, sysfs, driver, fork: options.into() })
    }

    /// Whether registered memory is kept out of forked children, by choice or because this kernel
    /// needs it.
    pub fn marks_for_fork(&self) -> bool {
        self.fork.marks
    }

    /// Records that fresh pages are kept out of forked children, or else frees them.
    fn cover(&self, pages: Pages) -> Result<Pages, Error> {
        if let Err(error) = self.fork.cover_allocation(&pages) {
            // SAFETY: nothing has seen them.
            unsafe { pages::free(pages) };
            return Err(error);
        }
        Ok(pages)
    }

    /// Whether the kernel has begun to cut this file off from its device.
    fn is_disassociated(&self) -> bool {
        // Unlike a command, this works in every process and on every kernel. No driver has such a
        // page, and the core answers EIO before it asks the driver.
        let nowhere = RegisterPage { index: u32::MAX.into(), writable: false };
        // SAFETY: just mapped, and dropped at once.
        let outcome = self.map(nowhere).map(|page| unsafe { self.unmap(&page) });
        outcome.is_err_and(|fault| fault.errno == Errno::EIO)
    }
}

impl AsFd for Linux {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

// SAFETY: `file` is a uverbs file, so it is Linux that carries out the commands.
unsafe impl Syscalls for Linux {
    type Registers = Mmio;

    fn driver(&self) -> Driver {
        self.driver
    }

    fn page_size(&self) -> usize {
        param::page_size()
    }

    unsafe fn write(&self, frame: &[u8]) -> Result<(), Fault> {
        let outcome = io::write(&self.file, frame);
        // rustix tells the compiler that `write` changes no memory. This one stores a reply.
        // SAFETY: no instructions.
        unsafe { asm!("", options(nostack, preserves_flags)) };
        outcome.map(drop).map_err(fault)
    }

    unsafe fn ioctl(&self, frame: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract.
        unsafe { ioctl(self.as_fd(), abi::VERBS_IOCTL, frame) }.map(drop).map_err(fault)
    }

    fn map(&self, page: RegisterPage) -> Result<Mmio, Fault> {
        let len = self.page_size();
        let offset = page.index.checked_mul(len as u64).ok_or(Errno::EINVAL)?;
        let mut rights = ProtFlags::READ;
        rights.set(ProtFlags::WRITE, page.writable);
        // SAFETY: the kernel picks an unused address.
        let base =
            unsafe { mm::mmap(ptr::null_mut(), len, rights, MapFlags::SHARED, self, offset) };
        let base = NonNull::new(base.map_err(fault)?).ok_or(Errno::ENOMEM)?;
        let registers = Mmio::new(base.cast());
        // A child has no use for the page, and on x86 a fork fails with ENOMEM if the page's cache
        // mode is not the one on the kernel's record, as can happen to a write-combining one.
        // SAFETY: the mapping is new, and the advice changes nothing in this process.
        unsafe {
            mm::madvise(base.as_ptr(), len, Advice::LinuxDontFork)
                .inspect_err(|_| self.unmap(&registers))
                .map_err(fault)?;
        }
        Ok(registers)
    }

    unsafe fn unmap(&self, registers: &Mmio) {
        let page = NonNull::slice_from_raw_parts(registers.base(), self.page_size());
        // SAFETY: the caller's contract.
        unsafe { placement::unmap(page) }
    }

    fn allocate(&self, request: &PageRequest) -> Result<Pages, Error> {
        self.cover(pages::allocate(request)?)
    }

    unsafe fn attach(
        &self,
        bytes: SharedBytes,
        file: Option<Descriptor<'_>>,
    ) -> Result<Pages, Error> {
        self.cover(shared::attach(bytes, file)?)
    }

    fn numa_node(&self) -> Option<u16> {
        numa::node_of(self.sysfs.as_fd())
    }

    fn blocks(&self, pages: &Pages) -> Result<Blocks, Error> {
        pages::blocks(pages)
    }

    unsafe fn free(&self, pages: Pages) {
        // SAFETY: the caller's contract.
        unsafe { pages::free(pages) }
    }

    unsafe fn abandon(&self, pages: Pages) {
        // SAFETY: the CPU is done with the addresses, and the kernel's pin holds the memory.
        unsafe { pages::free(pages) }
    }

    fn now(&self) -> Duration {
        now()
    }

    fn relax(&self) {
        rustix::thread::sched_yield();
    }

    fn nonce(&self) -> Result<u64, Error> {
        random()
    }

    fn gid(&self, port: u8, index: u8) -> Result<Gid, Fault> {
        device::gid(self.sysfs.as_fd(), port, index)
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16, Fault> {
        device::pkey(self.sysfs.as_fd(), port, index)
    }

    fn link(&self, port: u8) -> Result<LinkSettings, Fault> {
        link::settings(self.sysfs.as_fd(), port)
    }

    fn set_mtu(&self, port: u8, mtu: u16) -> Result<(), Fault> {
        link::set_mtu(self.sysfs.as_fd(), port, mtu)
    }

    fn next_hop(&self, port: u8, gid_index: u8, peer: &Gid) -> Result<NextHop, Fault> {
        let interface = device::interface(self.sysfs.as_fd(), port, gid_index)?;
        neighbour::next_hop(&interface, peer)
    }

    unsafe fn read_event(
        &self,
        descriptor: u32,
        event: &mut [u8],
        timeout: Duration,
    ) -> Result<bool, Fault> {
        // SAFETY: the caller's contract.
        let file = unsafe { BorrowedFd::borrow_raw(descriptor.cast_signed()) };
        events::read(file, event, timeout).map_err(fault)
    }

    fn is_gone(&self) -> bool {
        // The kernel cuts the file off first, then destroys its objects, and only then empties the
        // directory. The second test is for a directory that went with a network namespace.
        let attribute =
            rustix::fs::accessat(&self.sysfs, "node_type", Access::EXISTS, AtFlags::empty());
        attribute == Err(io::Errno::NOENT) && self.is_disassociated()
    }

    fn share(&self) -> Result<Self, Error> {
        let dup = |descriptor| {
            io::fcntl_dupfd_cloexec(descriptor, 0).map_err(failed_to("share the file"))
        };
        Ok(Self { file: dup(&self.file)?, sysfs: dup(&self.sysfs)?, ..*self })
    }

    unsafe fn close(&self, descriptor: u32) {
        // SAFETY: the caller's contract.
        unsafe { io::close(descriptor.cast_signed()) }
    }

    fn pin_limit(&self) -> Option<u64> {
        process::pin_limit()
    }

    fn process(&self) -> u64 {
        process().unwrap_or_default()
    }

    fn mark_for_fork(&self, range: Range<usize>) -> Result<Option<ForkMark>, Error> {
        self.fork.mark(range)
    }

    unsafe fn unmark(&self, mark: ForkMark) {
        fork::unmark(mark);
    }
}

fn fault(errno: io::Errno) -> Fault {
    Errno(errno.raw_os_error() as u16).into()
}

/// For `map_err`: the error of a failed `action`.
fn failed_to(action: &'static str) -> impl Fn(io::Errno) -> Error {
    move |errno| Error::System { action, fault: fault(errno) }
}

/// The error of a failed `action`, with what to do about it.
fn advising(action: &'static str, errno: io::Errno, advice: Option<&'static str>) -> Error {
    Error::System { action, fault: Fault { advice, ..fault(errno) } }
}

fn now() -> Duration {
    rustix::time::clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default()
}

fn random() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    // A request this small is never cut short.
    io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, GetRandomFlags::empty()))
        .map_err(failed_to("get random bytes"))?;
    Ok(u64::from_ne_bytes(bytes))
}
