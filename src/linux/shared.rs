//! Memory that other processes can map: a sealed file that has no name.
//!
//! It lasts for as long as any process has it open or mapped, however the others end.

use core::ptr::{self, NonNull};

use rustix::fd::{AsFd, AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags};

use super::failed_to;
use super::placement::{self, READ_WRITE};
use crate::Error;
use crate::sys::{Descriptor, PageKind, Pages, Shared, SharedBytes};

impl<'a> From<BorrowedFd<'a>> for Descriptor<'a> {
    fn from(file: BorrowedFd<'a>) -> Self {
        // SAFETY: the borrow keeps it open.
        unsafe { Self::borrow_raw(file.as_raw_fd().cast_unsigned()) }
    }
}

impl AsFd for Descriptor<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: a descriptor is open for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.raw().cast_signed()) }
    }
}

/// A file of `len` zero bytes, on hugetlb pages if their size is given.
pub(super) fn create(len: usize, huge_page: Option<usize>) -> io::Result<OwnedFd> {
    let huge = huge_page.map_or(MemfdFlags::empty(), |size| {
        let size = size.trailing_zeros() << linux_raw_sys::general::MFD_HUGE_SHIFT;
        MemfdFlags::HUGETLB | MemfdFlags::from_bits_retain(size)
    });
    let file = fs::memfd_create(c"uverbs", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING | huge)?;
    fs::ftruncate(&file, len as u64)?;
    // If one process could shrink it, the others would die of SIGBUS.
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Hands `file` over to the pages that map it.
pub(super) fn keep(file: OwnedFd) -> io::Result<Shared> {
    let id = fs::fstat(&file)?.st_ino;
    Ok(Shared { id, descriptor: Some(file.into_raw_fd().cast_unsigned()) })
}

/// Maps the start of `file`, at `hint` if that is not zero and is free.
pub(super) fn map(file: impl AsFd, hint: usize, len: usize) -> io::Result<NonNull<[u8]>> {
    let hint = ptr::without_provenance_mut(hint);
    // SAFETY: nothing is replaced.
    let start = unsafe { mm::mmap(hint, len, READ_WRITE, MapFlags::SHARED, file, 0) }?;
    Ok(NonNull::slice_from_raw_parts(NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len))
}

pub(super) fn attach(wanted: SharedBytes, file: Option<Descriptor<'_>>) -> Result<Pages, Error> {
    let failed = failed_to("map the shared memory");
    let file = file.ok_or(Error::Invalid("pass the region's descriptor along with its token"))?;
    let status = fs::fstat(file).map_err(&failed)?;
    let is_sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let size = status.st_size as usize;
    if status.st_ino != wanted.id || !is_sealed || wanted.offset.saturating_add(wanted.len) > size {
        return Err(Error::Invalid("the descriptor is not that of the region's memory"));
    }
    let mapping = map(file, 0, size).map_err(&failed)?;
    // SAFETY: the mapping is new and holds the bytes, and the advice changes none of them.
    unsafe {
        mm::madvise(mapping.as_ptr().cast(), size, Advice::LinuxDontFork)
            .inspect_err(|_| placement::unmap(mapping))
            .map_err(&failed)?;
        let bytes =
            NonNull::slice_from_raw_parts(mapping.cast::<u8>().add(wanted.offset), wanted.len);
        Ok(Pages { bytes, mapping, kind: PageKind::Base, shared: None })
    }
}
