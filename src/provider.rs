//! What a card's user-space driver tells this crate.

use core::ops::RangeInclusive;

use zerocopy::FromZeros;

use crate::abi::{AllocPd, DriverId, GetContext, RegMr};
use crate::command::{Private, PrivateReply, PrivateRequest};
use crate::sys::Syscalls;
use crate::{Access, Errno, Error};

/// How a context came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// It was created on a freshly opened file.
    Opener,
    /// It shares the file, and so the device pages, of another context.
    Importer,
}

/// The card-specific half of a [`Context`](crate::Context): its private command data, its rules,
/// and its state.
///
/// The private requests of `get_context` and `alloc_pd` are sent as zeros.
///
/// # Safety
///
/// The constants and the answers are true of the kernel driver: memory safety rests on
/// [`iova_modulus`](Self::iova_modulus) and [`survives_failed_rereg`](Self::survives_failed_rereg).
pub unsafe trait Provider:
    Sized + Sync + Private<GetContext> + Private<AllocPd> + Private<RegMr>
{
    /// The backend that it runs on.
    type Backend: Syscalls;

    /// The kernel driver that it works with.
    const DRIVER: DriverId;

    /// The versions of that driver's private data that it understands.
    const ABI_VERSIONS: RangeInclusive<u32>;

    /// What to do when a registration runs out of something other than locked memory.
    const OUT_OF_ENTRIES_ADVICE: &'static str;

    /// What to do when a port that should carry Ethernet is InfiniBand.
    const NOT_ETHERNET_ADVICE: &'static str = "the port is InfiniBand, not Ethernet";

    /// Sets up the provider's part of a context, such as its device pages.
    ///
    /// # Errors
    ///
    /// Any; nothing may stay mapped.
    fn open(
        backend: &Self::Backend,
        reply: &PrivateReply<Self, GetContext>,
        role: Role,
    ) -> Result<Self, Error>;

    /// Undoes [`open`](Self::open).
    ///
    /// # Safety
    ///
    /// `backend` is the one that was given to `open`, and `self` is not used again.
    unsafe fn close(&mut self, backend: &Self::Backend) {
        let _ = backend;
    }

    /// The private request for a region that is to have `access`.
    fn region_request(&self, access: Access) -> PrivateRequest<Self, RegMr> {
        let _ = access;
        FromZeros::new_zeroed()
    }

    /// `Some(m)` if `reg_mr` translates correctly only when the iova equals the CPU's address modulo
    /// `m`, a power of two. A translation set by `rereg_mr` must then be right for any iova.
    fn iova_modulus(&self) -> Option<u64> {
        None
    }

    /// Whether a region is certain to be as it was after `rereg_mr` failed with `errno`. Beware of
    /// `EINVAL` and `ENOMEM`, which Linux gives both before and after a driver has changed it.
    fn survives_failed_rereg(&self, errno: Errno) -> bool;
}
