//! What can go wrong, and what to do about it.

use core::fmt;

use crate::abi::DriverId;
use crate::command::Verb;
use crate::sys::Contiguity;
use crate::{Errno, Fault, LinkLayer, PortState, PostError, WorkError};

/// Why a call failed. The data path's smaller errors convert into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The kernel or the firmware refused a command.
    #[error("{verb} failed: {fault}")]
    Command {
        /// The command.
        verb: Verb,
        /// The refusal.
        fault: Fault,
    },

    /// Memory could not be pinned and translated for the device.
    #[error("{verb} failed for {bytes} bytes: {fault}{}", PinLimit(*.limit))]
    Pin {
        /// The command.
        verb: Verb,
        /// How much it had to pin.
        bytes: u64,
        /// The refusal.
        fault: Fault,
        /// The locked-memory limit, if there is one and it may be the cause.
        limit: Option<u64>,
    },

    /// Something other than a command failed in the backend.
    #[error("cannot {action}: {fault}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The refusal.
        fault: Fault,
    },

    /// There is no RDMA device of that name.
    #[error("no such RDMA device; `ls /sys/class/infiniband` lists them, once ib_uverbs is loaded")]
    NoDevice,

    /// The device belongs to another provider, or its driver speaks another version.
    #[error("this provider cannot drive the device (driver {}, ABI version {abi_version})", .id.0)]
    WrongDriver {
        /// The device's driver.
        id: DriverId,
        /// The version of its private command data.
        abi_version: u32,
    },

    /// The device was removed or reset. Its objects can still be destroyed, which frees their memory.
    #[error("the device was removed or reset; destroy its objects and open it again")]
    DeviceGone,

    /// A reply made no sense.
    #[error("the device reported an impossible {0}")]
    WildReply(&'static str),

    /// The handle was inherited through a fork.
    #[error("this handle belongs to the process that forked this one; import its context instead")]
    Inherited,

    /// Every slot that the caller supplied is taken.
    #[error(
        "no slot is free, of {capacity}; supply more: a context takes one for each domain, region \
         and window, and an owner of queues one for each queue"
    )]
    TableFull {
        /// How many slots there are.
        capacity: usize,
    },

    /// A cache has reached one of its limits, and can evict nothing.
    #[error(
        "all {entries} entries of the cache, which pin {pinned_bytes} bytes, are in use; release \
         some, or give it more slots or a higher limit"
    )]
    CacheBusy {
        /// How many registrations it holds.
        entries: usize,
        /// How much they pin.
        pinned_bytes: u64,
    },

    /// The handle's object was destroyed, or belongs to another owner.
    #[error("the handle's object was destroyed, or belongs to another owner")]
    StaleHandle,

    /// Two objects of different contexts were used together.
    #[error("the object belongs to another context")]
    ForeignObject,

    /// Other objects, or buffers, still depend on this one.
    #[error("still in use by {0}")]
    InUse(&'static str),

    /// A number is larger than the device or the library allows.
    #[error("{what} is {asked}, but the limit is {limit}")]
    OverLimit {
        /// What the number counts.
        what: &'static str,
        /// The number.
        asked: u64,
        /// The most that it may be.
        limit: u64,
    },

    /// An argument breaks the rule that is given.
    #[error("{0}")]
    Invalid(&'static str),

    /// A range reaches past the end of what it is taken from.
    #[error("{len} bytes at offset {offset} do not fit in {size} bytes")]
    OutOfBounds {
        /// Where the range starts.
        offset: u64,
        /// Its length.
        len: u64,
        /// The length of what it is taken from.
        size: u64,
    },

    /// The device keeps a byte's offset within its page, so a rebase must keep it too.
    #[error("iova {iova:#x} must have the memory's offset within its page, {offset:#x}")]
    PageOffset {
        /// The address that was asked for.
        iova: u64,
        /// The offset that it must have.
        offset: usize,
    },

    /// Write access to memory that is read-only.
    #[error("the memory is read-only")]
    ReadOnly,

    /// A reference to bytes that someone else may write.
    #[error("a peer or an importer may write these bytes, so they can only be copied in and out")]
    CopyOnly,

    /// The bytes of an imported region.
    #[error("the bytes of this region are not mapped in this process")]
    NotMapped,

    /// No memory as contiguous as the caller needs is to be had.
    #[error(
        "cannot get {bytes} bytes as {wanted:?}: ask for less, or reserve huge pages \
         (vm.nr_hugepages on Linux)"
    )]
    NotContiguous {
        /// How much was asked for.
        bytes: usize,
        /// How contiguous it had to be.
        wanted: Contiguity,
    },

    /// Fork protection works on whole pages, and the memory shares one with other data.
    #[error(
        "fork protection would hide other data on the same {page_size}-byte page from children; \
         register whole pages, or allow partial pages in the backend's options"
    )]
    PartialPage {
        /// The size of that page, which may be a huge one.
        page_size: usize,
    },

    /// An export token was changed or cut short on its way.
    #[error("the token is damaged, or was made by an incompatible version")]
    DamagedToken,

    /// The descriptor is not the one that the token was exported from.
    #[error("the token is from another context; pass the exporter's own descriptor along with it")]
    OtherContext,

    /// The export was revoked. Its handle may name another region by now.
    #[error("the exported region was revoked")]
    Revoked,

    /// The port cannot carry traffic.
    #[error("port {port} is {state:?}, not active; {}", .link.bring_up_advice())]
    PortDown {
        /// Its number.
        port: u8,
        /// Its state.
        state: PortState,
        /// What it speaks.
        link: LinkLayer,
    },

    /// A request was not posted.
    #[error(transparent)]
    Post(#[from] PostError),

    /// A request that was posted failed.
    #[error(transparent)]
    Work(#[from] WorkError),

    /// What was awaited did not happen in time.
    #[error("timed out waiting for {0}")]
    TimedOut(&'static str),
}

impl Error {
    /// The refusal, with the firmware's status, if a backend refused something.
    pub fn fault(&self) -> Option<Fault> {
        match *self {
            Self::Command { fault, .. } | Self::Pin { fault, .. } | Self::System { fault, .. } => {
                Some(fault)
            }
            _ => None,
        }
    }

    /// The errno of that [`fault`](Self::fault).
    pub fn errno(&self) -> Option<Errno> {
        self.fault().map(|fault| fault.errno)
    }

    /// Refuses `asked` if it is above `limit`.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`].
    pub fn check_limit(what: &'static str, asked: u64, limit: u64) -> Result<(), Self> {
        if asked <= limit { Ok(()) } else { Err(Self::OverLimit { what, asked, limit }) }
    }
}

struct PinLimit(Option<u64>);

impl fmt::Display for PinLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |limit| {
            write!(f, "; this process may lock {limit} bytes in all, which `ulimit -l` raises")
        })
    }
}

/// A refusal that hands back what the call was given, so that nothing is lost.
///
/// `?` turns it into an [`Error`], dropping the value. A boxed error must be `'static`, which a value
/// that borrows its context is not, so there it takes `.map_err(Error::from)?`.
pub struct Rejected<T, E = Error> {
    /// Why.
    pub error: E,
    /// What the call was given, as it was.
    pub value: T,
}

impl<T, E: Into<Error>> From<Rejected<T, E>> for Error {
    fn from(rejected: Rejected<T, E>) -> Self {
        rejected.error.into()
    }
}

impl<T, E: fmt::Debug> fmt::Debug for Rejected<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: fmt::Display> fmt::Display for Rejected<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl<T, E: core::error::Error> core::error::Error for Rejected<T, E> {}
