//! Which NUMA node a device is on, and putting memory there.

use core::ffi::c_ulong;
use core::ptr::NonNull;

use rustix::fd::BorrowedFd;
use rustix::io::{self, Errno};
use syscalls::{Sysno, syscall};

use super::files;

/// `MPOL_PREFERRED`. A strict policy would wake the out-of-memory killer when the node is full.
const PREFERRED: usize = 1;

/// The most nodes that Linux can be built for.
const MAX_NODES: usize = 1024;

/// `None` if the machine has no nodes, or the device is not on a bus.
pub(super) fn node_of(sysfs: BorrowedFd<'_>) -> Option<u16> {
    // The attribute reads -1 where the firmware does not say.
    files::attribute(sysfs, "device/numa_node").ok()
}

/// Has the pages of `mapping` that are yet to be touched come from `node`, while it has any.
pub(super) fn prefer(mapping: NonNull<[u8]>, node: u16) -> io::Result<()> {
    const BITS: usize = c_ulong::BITS as usize;
    let (mut mask, node) = ([0 as c_ulong; MAX_NODES / BITS], usize::from(node));
    *mask.get_mut(node / BITS).ok_or(Errno::INVAL)? = 1 << (node % BITS);
    let (start, mask) = (mapping.addr().get(), mask.as_ptr().expose_provenance());
    // SAFETY: a policy changes no byte. The kernel reads one bit fewer than it is told to.
    unsafe { syscall!(Sysno::mbind, start, mapping.len(), PREFERRED, mask, MAX_NODES + 1, 0) }
        .map(drop)
        .map_err(|errno| Errno::from_raw_os_error(errno.into_raw()))
}
