//! The seam: everything that the library asks of whatever lies beneath it.
//!
//! A backend answers uverbs commands, maps device pages and supplies memory. Linux does so with
//! system calls; a native driver does so itself. Nothing above [`Syscalls`] knows which.

mod hook;
mod hooked;
mod inject;
mod pages;
mod registers;
mod trace;

use core::num::NonZeroU32;
use core::ops::Range;
use core::ptr::NonNull;
use core::time::Duration;

pub use hook::{Hook, Operation, OperationKind};
pub use hooked::Hooked;
pub use inject::{Injector, When};
pub use pages::{
    Blocks, Contiguity, Descriptor, FastPages, PageKind, PageList, PageRequest, Pages, Placement,
    Shared, SharedBytes,
};
pub use registers::{Mmio, RegisterPage, Registers};
pub use trace::Tracer;

use crate::abi::DriverId;
use crate::{Errno, Error, Fault, Gid, LinkSettings, NextHop};

/// Which driver answers behind a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Driver {
    /// The driver.
    pub id: DriverId,
    /// The version of its private command data.
    pub abi_version: u32,
}

/// A backend's receipt for a range that it keeps out of forked children.
#[derive(Debug, PartialEq, Eq)]
pub struct ForkMark(pub NonZeroU32);

/// One open uverbs file, or something that behaves like one.
///
/// Dropping the last user of the file destroys every object that was created through it.
///
/// # Safety
///
/// The safe API believes what a backend says. An implementation may fail any call, but:
///
/// - a command that succeeds was carried out as Linux would carry it out, and its reply is true.
///   Once a destroy command succeeds, the device no longer touches that object's memory;
/// - a command that fails created nothing and destroyed nothing;
/// - each other method keeps the promise in its description.
pub unsafe trait Syscalls: Sync + Sized {
    /// How the registers of a mapped device page are reached.
    type Registers: Registers;

    /// The driver that answers commands.
    fn driver(&self) -> Driver;

    /// The size of a base page: a power of two, at least 4 KiB, that never changes.
    fn page_size(&self) -> usize;

    /// Runs a command in `write` framing.
    ///
    /// # Errors
    ///
    /// The command's.
    ///
    /// # Safety
    ///
    /// Every pointer in `frame` leads to as many initialised bytes as its length says, and what the
    /// command does to memory and to other objects is the caller's to allow.
    unsafe fn write(&self, frame: &[u8]) -> Result<(), Fault>;

    /// Runs a command in `RDMA_VERBS_IOCTL` framing. The backend may write flags into `frame`.
    ///
    /// # Errors
    ///
    /// The command's, or `ENOTTY` from a backend without this framing.
    ///
    /// # Safety
    ///
    /// As for [`write`](Self::write).
    unsafe fn ioctl(&self, frame: &mut [u8]) -> Result<(), Fault>;

    /// Maps one page of the device. It stays valid until [`unmap`](Self::unmap).
    ///
    /// # Errors
    ///
    /// `EINVAL` if the device has no such page.
    fn map(&self, page: RegisterPage) -> Result<Self::Registers, Fault>;

    /// Undoes [`map`](Self::map).
    ///
    /// # Safety
    ///
    /// `registers` came from this backend, and neither it nor a clone is used again.
    unsafe fn unmap(&self, registers: &Self::Registers);

    /// Allocates zeroed, writable, resident memory that can be registered and that a fork cannot
    /// take from the device. Nothing else refers to it.
    ///
    /// # Errors
    ///
    /// [`Error::NotContiguous`] if no backing can meet the request, or [`Error::System`].
    fn allocate(&self, request: &PageRequest) -> Result<Pages, Error>;

    /// Maps bytes that a user of this file allocated as shared. Freeing the result only unmaps it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the backend needs a descriptor and is not given the right one, or
    /// [`Error::System`].
    ///
    /// # Safety
    ///
    /// They lie in an allocation that is not freed before the result is.
    unsafe fn attach(
        &self,
        bytes: SharedBytes,
        file: Option<Descriptor<'_>>,
    ) -> Result<Pages, Error> {
        let _ = (bytes, file);
        Err(Error::System { action: "map shared memory", fault: Errno::EOPNOTSUPP.into() })
    }

    /// The NUMA node that the device is on, if the backend knows it and can allocate there.
    fn numa_node(&self) -> Option<u16> {
        None
    }

    /// How contiguous `pages` are. Asked once they are pinned, when they can no longer migrate.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the backend cannot find out.
    fn blocks(&self, pages: &Pages) -> Result<Blocks, Error>;

    /// Frees pages.
    ///
    /// # Safety
    ///
    /// They came from this backend, and neither the CPU nor the device will touch them again.
    unsafe fn free(&self, pages: Pages);

    /// Gives up pages that are still registered. They are not reused before the file's last close.
    ///
    /// # Safety
    ///
    /// They came from this backend, and the CPU will not touch them again.
    unsafe fn abandon(&self, pages: Pages) {
        let _leaked = pages;
    }

    /// A clock that never goes back.
    fn now(&self) -> Duration;

    /// Lets others run, between two looks at something that is awaited.
    fn relax(&self) {
        core::hint::spin_loop();
    }

    /// A number that no other call, on any file of any device, is likely to return.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the source of such numbers fails.
    fn nonce(&self) -> Result<u64, Error>;

    /// An entry of a port's GID table.
    ///
    /// # Errors
    ///
    /// `EINVAL` if there is no such port or entry.
    fn gid(&self, port: u8, index: u8) -> Result<Gid, Fault>;

    /// An entry of a port's partition table.
    ///
    /// # Errors
    ///
    /// As for [`gid`](Self::gid).
    fn pkey(&self, port: u8, index: u16) -> Result<u16, Fault> {
        let _ = (port, index);
        Err(Errno::EOPNOTSUPP.into())
    }

    /// The MAC and the VLAN by which an entry of a RoCE port's GID table reaches `peer`.
    ///
    /// # Errors
    ///
    /// As for [`gid`](Self::gid), or `EHOSTUNREACH`.
    fn next_hop(&self, port: u8, gid_index: u8, peer: &Gid) -> Result<NextHop, Fault> {
        let _ = (port, gid_index, peer);
        Err(Errno::EOPNOTSUPP.into())
    }

    /// The settings of an Ethernet port.
    ///
    /// # Errors
    ///
    /// `EINVAL` if there is no such port.
    fn link(&self, port: u8) -> Result<LinkSettings, Fault> {
        let _ = port;
        Err(Errno::EOPNOTSUPP.into())
    }

    /// Changes the MTU of an Ethernet port.
    ///
    /// # Errors
    ///
    /// `EINVAL` if there is no such port, or if it cannot have that MTU.
    fn set_mtu(&self, port: u8, mtu: u16) -> Result<(), Fault> {
        let _ = (port, mtu);
        Err(Errno::EOPNOTSUPP.into())
    }

    /// Fills `event` with the next one from a descriptor, waiting for at most `timeout`. Returns
    /// whether there was one.
    ///
    /// # Errors
    ///
    /// `EIO` once the device is gone and every event is taken.
    ///
    /// # Safety
    ///
    /// `descriptor` came in a command's reply, and stays open during the call.
    unsafe fn read_event(
        &self,
        descriptor: u32,
        event: &mut [u8],
        timeout: Duration,
    ) -> Result<bool, Fault> {
        let _ = (descriptor, event, timeout);
        Err(Errno::EOPNOTSUPP.into())
    }

    /// Whether the device was removed or reset, so that it will never again touch the memory of
    /// this file's objects. A failed command does not show that.
    fn is_gone(&self) -> bool;

    /// Another user of the same open file, as `dup` makes one.
    ///
    /// # Errors
    ///
    /// [`Error::System`]; with `EOPNOTSUPP` from a backend whose files cannot be shared.
    fn share(&self) -> Result<Self, Error> {
        Err(Error::System { action: "share the file", fault: Errno::EOPNOTSUPP.into() })
    }

    /// Closes a descriptor that came in a command's reply.
    ///
    /// # Safety
    ///
    /// The caller owns `descriptor` and does not use it again.
    unsafe fn close(&self, descriptor: u32) {
        let _ = descriptor;
    }

    /// Creates an empty region that work requests can point at up to `max_pages` pages. Returns its
    /// handle, which `dereg_mr` takes, and its key.
    ///
    /// # Errors
    ///
    /// `EOPNOTSUPP` from a backend without fast registration.
    ///
    /// # Safety
    ///
    /// `list` is one page from [`allocate`](Self::allocate), and is the region's until it is destroyed.
    unsafe fn create_fast_region(
        &self,
        pd_handle: u32,
        max_pages: u32,
        list: NonNull<[u8]>,
    ) -> Result<(u32, u32), Fault> {
        let _ = (pd_handle, max_pages, list);
        Err(Fault::advising(Errno::EOPNOTSUPP, "only the native backend has fast registration"))
    }

    /// Pins and lists `pages` for a fast region, in place of any that it had. It sends no command.
    ///
    /// # Errors
    ///
    /// As for `reg_mr`; nothing has changed.
    ///
    /// # Safety
    ///
    /// The device is using neither the list nor the pages that were in it. The new ones stay valid
    /// until the next call, or until the region is destroyed.
    unsafe fn list_pages(&self, handle: u32, pages: Option<FastPages>) -> Result<PageList, Fault> {
        let _ = (handle, pages);
        Err(Errno::EOPNOTSUPP.into())
    }

    /// The most bytes that this process may pin, if there is such a limit.
    fn pin_limit(&self) -> Option<u64> {
        None
    }

    /// A number that differs between a process and each descendant forked from it. It is read
    /// before every command, so it must be cheap.
    fn process(&self) -> u64 {
        0
    }

    /// Makes sure that a fork cannot part this process from the pages that the device is about to
    /// pin at `range`. `None` says that nothing had to be done.
    ///
    /// # Errors
    ///
    /// [`Error::PartialPage`] if that would take other data from a child, or [`Error::System`].
    fn mark_for_fork(&self, range: Range<usize>) -> Result<Option<ForkMark>, Error> {
        let _ = range;
        Ok(None)
    }

    /// Undoes [`mark_for_fork`](Self::mark_for_fork), except on pages that other marks cover.
    ///
    /// # Safety
    ///
    /// `mark` came from this backend in this process, and the registration that needed it is gone.
    unsafe fn unmark(&self, mark: ForkMark) {
        let _ = mark;
    }
}
