//! Work requests and their outcomes, as every provider's data path has them.

use core::fmt;

/// How a work request is posted. A bare id converts into a signalled one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Work {
    /// The caller's own number, which the completion repeats.
    pub id: u64,
    /// Whether the card reports its success. A failure is always reported.
    pub signalled: bool,
    /// Whether it waits for earlier reads and atomics.
    pub fenced: bool,
    /// Whether its arrival wakes a peer that waits for solicited completions.
    pub solicited: bool,
}

impl Work {
    /// A request that is reported when it is done.
    #[inline(always)]
    pub const fn signalled(id: u64) -> Self {
        Self { id, signalled: true, fenced: false, solicited: false }
    }

    /// A request whose success the card does not report. Its buffers come back along with the next
    /// completion of its queue.
    #[inline(always)]
    pub const fn unsignalled(id: u64) -> Self {
        Self { signalled: false, ..Self::signalled(id) }
    }

    /// Has it wait for earlier reads and atomics.
    #[inline(always)]
    pub const fn fenced(self) -> Self {
        Self { fenced: true, ..self }
    }

    /// Has it wake a peer that waits for solicited completions.
    #[inline(always)]
    pub const fn solicited(self) -> Self {
        Self { solicited: true, ..self }
    }
}

impl From<u64> for Work {
    #[inline(always)]
    fn from(id: u64) -> Self {
        Self::signalled(id)
    }
}

/// Why a request was not posted. The queue is as it was.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum PostError {
    #[error("the queue is full; poll for completions first")]
    Full,
    #[error("the queue pair is not connected")]
    NotConnected,
    #[error("the handle's queue was destroyed, or belongs to another owner")]
    StaleHandle,
    #[error("the list has more pieces than the queue was created for, or than the 30 of a read")]
    TooManyPieces,
    #[error("the inline data is longer than the queue pair was created for")]
    InlineTooLong,
    #[error("the data is longer than the remote range, a datagram's MTU or a message's 2 GiB")]
    TooLong,
    #[error("an atomic operation needs 8 bytes here, and 8 at an aligned remote address")]
    NotAWord,
    #[error("an XRC request needs the number of a shared receive queue; call `to` first")]
    NoTarget,
    #[error("the queue pair takes receives only through its shared queue or its inline receiver")]
    WrongReceiver,
    #[error("an inline receive needs a mapped buffer that is no smaller than the inline size")]
    NoRoomForInline,
    #[error("the completion queue was created without notifications")]
    NoNotifications,
    #[error("the buffer belongs to another context")]
    ForeignBuffer,
    #[error("the buffer was not taken from this pool")]
    ForeignPool,
    #[error("the window or the fast region belongs to another context")]
    ForeignKey,
    #[error("a bind needs some bytes and only remote rights; only type 2 can be zero-based")]
    BadGrant,
    #[error("no window can be bound to the buffer: its region lacks MW_BIND")]
    NotBindable,
    #[error("a fast region is staged, registered, invalidated and released, in that order")]
    OutOfTurn,
    #[error("the card may not write the buffer: its region lacks LOCAL_WRITE")]
    NotWritable,
}

/// Why a request that was posted failed. Its queue pair is then in the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says it")]
pub enum WorkStatus {
    #[error("the message is longer than its receive buffers, or than the port allows")]
    LocalLength,
    #[error("the request is not allowed on this queue pair")]
    LocalOperation,
    #[error("a local key, range, right or protection domain is wrong")]
    LocalProtection,
    #[error("flushed, because the queue pair is in the error state")]
    Flushed,
    #[error("its queue was reset or destroyed; it may or may not have been carried out")]
    Discarded,
    #[error("a memory window or key could not be bound or invalidated")]
    Bind,
    #[error("the peer's response made no sense")]
    BadResponse,
    #[error("a peer's write with immediate data was refused")]
    LocalAccess,
    #[error("the peer found the request invalid")]
    RemoteInvalidRequest,
    #[error("the peer refused the remote key, range or right")]
    RemoteAccess,
    #[error("the peer failed to carry out the request")]
    RemoteOperation,
    #[error("the peer did not answer; check its address, and that it is connected")]
    RetriesExceeded,
    #[error("the peer had no receive posted")]
    RnrRetriesExceeded,
    #[error("the peer aborted the operation")]
    RemoteAborted,
    #[error("the card reported an unknown error")]
    Unknown,
    #[error("the card reported a request that was never posted")]
    Spurious,
}

/// A failed work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkError {
    /// What went wrong.
    pub status: WorkStatus,
    /// The firmware's own code, for its vendor.
    pub vendor_code: u8,
}

impl fmt::Display for WorkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (vendor code {:#04x})", self.status, self.vendor_code)
    }
}

impl core::error::Error for WorkError {}
