//! What polling yields.

use core::fmt;

use uverbs::{Buffer, WorkError, WorkStatus};

use super::QpId;
use crate::hw::cqe::{Cqe, ReceiveOpcode, Syndrome};
use crate::hw::wqe::SendOpcode;

/// The end of a request, or the return of one of its buffers.
///
/// Each buffer comes back in a completion of its own, in the order of posting. A request with
/// several yields [`Done::Returned`] for all but the last, and an unsignalled request for all.
pub struct Completion<'c> {
    /// The id that the request was posted with.
    pub id: u64,
    /// A buffer of the request. After a receive, its length is that of the bytes it got.
    pub buffer: Option<Buffer<'c>>,
    pub(super) qp: QpId,
    pub(super) part: Part,
    pub(super) failure: Option<WorkError>,
    /// Decoded only on demand, so that a caller pays for the fields it reads.
    pub(super) cqe: Cqe,
    pub(super) has_timestamp: bool,
}

/// How a completion relates to the CQE that brought it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// The end of the request that the CQE reports.
    Last,
    /// A buffer of that request, before its last.
    Leading,
    /// A buffer of an unsignalled request before that one, which so succeeded.
    Earlier,
    /// The CQE reports nothing that was posted.
    Spurious,
}

/// What a request that succeeded did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Done {
    /// A message was sent.
    Sent,
    /// An RDMA write arrived.
    Written,
    /// An RDMA read filled its buffers.
    Read,
    /// A compare-and-swap fetched the old value.
    Swapped,
    /// A fetch-and-add fetched the old value.
    Added,
    /// A window was bound; one of type 1 perhaps to nothing.
    Bound,
    /// A fast region was registered.
    Registered,
    /// The key of a type 2 window or of a fast region was invalidated.
    Invalidated,
    /// A message of this many bytes arrived.
    #[allow(missing_docs)]
    Received { len: u32 },
    /// A peer wrote this many bytes, and took a receive to deliver its immediate data.
    #[allow(missing_docs)]
    Notified { len: u32 },
    /// Only a buffer comes back: its request was unsignalled, or has more to come.
    Returned,
}

impl Completion<'_> {
    /// The queue pair that the request was posted on, or that took the shared receive. An XRC
    /// receive can come through one that this owner does not have; the handle is then a stale one.
    #[inline(always)]
    pub fn qp(&self) -> QpId {
        self.qp
    }

    /// Whether the request was a receive. Unlike [`done`](Self::done), this is known after a failure.
    #[inline(always)]
    pub fn is_receive(&self) -> bool {
        !self.cqe.is_send()
    }

    /// Whether the request succeeded.
    ///
    /// # Errors
    ///
    /// Why it did not.
    #[inline(always)]
    pub fn status(&self) -> Result<(), WorkError> {
        self.failure.map_or(Ok(()), Err)
    }

    /// What the request did.
    ///
    /// # Errors
    ///
    /// As for [`status`](Self::status).
    #[inline(always)]
    pub fn done(&self) -> Result<Done, WorkError> {
        self.status()?;
        if self.part != Part::Last {
            return Ok(Done::Returned);
        }
        if self.is_receive() {
            let len = self.cqe.byte_count.get();
            return match ReceiveOpcode::from_raw(self.cqe.opcode()).ok_or(SPURIOUS)? {
                ReceiveOpcode::WriteImmediate => Ok(Done::Notified { len }),
                _ => Ok(Done::Received { len }),
            };
        }
        match SendOpcode::from_raw(self.cqe.opcode()) {
            Some(SendOpcode::Send | SendOpcode::SendImmediate | SendOpcode::SendInvalidate) => {
                Ok(Done::Sent)
            }
            Some(SendOpcode::CompareSwap) => Ok(Done::Swapped),
            Some(SendOpcode::FetchAdd) => Ok(Done::Added),
            Some(SendOpcode::Write | SendOpcode::WriteImmediate) => Ok(Done::Written),
            Some(SendOpcode::Bind) => Ok(Done::Bound),
            Some(SendOpcode::FastRegister) => Ok(Done::Registered),
            Some(SendOpcode::LocalInvalidate) => Ok(Done::Invalidated),
            Some(SendOpcode::Read) => Ok(Done::Read),
            _ => Err(SPURIOUS),
        }
    }

    /// The immediate data that came with a message, or with a peer's write.
    #[inline(always)]
    pub fn immediate(&self) -> Option<u32> {
        let opcode = self.receive_opcode()?;
        matches!(opcode, ReceiveOpcode::SendImmediate | ReceiveOpcode::WriteImmediate)
            .then_some(self.cqe.immediate.get())
    }

    /// The key that a message invalidated as it arrived.
    #[inline(always)]
    pub fn invalidated_key(&self) -> Option<u32> {
        (self.receive_opcode()? == ReceiveOpcode::SendInvalidate)
            .then_some(self.cqe.immediate.get())
    }

    /// When the card wrote it, by the low 48 bits of its [`Clock`](crate::Clock), if the queue has
    /// timestamps.
    #[inline(always)]
    pub fn timestamp(&self) -> Option<u64> {
        self.has_timestamp.then(|| self.cqe.timestamp())
    }

    /// What took the receive, if this is the end of one that succeeded.
    #[inline(always)]
    pub(super) fn receive_opcode(&self) -> Option<ReceiveOpcode> {
        ReceiveOpcode::from_raw(self.cqe.opcode())
            .filter(|_| self.is_receive() && self.part == Part::Last)
    }
}

impl fmt::Debug for Completion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Completion")
            .field("id", &self.id)
            .field("qp", &self.qp)
            .field("done", &self.done())
            .field("buffer", &self.buffer)
            .finish()
    }
}

const SPURIOUS: WorkError = WorkError { status: WorkStatus::Spurious, vendor_code: 0 };

/// Why this part of what `cqe` releases has failed, if it has.
#[inline]
pub(super) fn failure(part: Part, cqe: &Cqe) -> Option<WorkError> {
    match part {
        Part::Spurious => Some(SPURIOUS),
        Part::Last | Part::Leading if cqe.opcode() == Cqe::OPCODE_ERROR => {
            Some(decode_error(cqe.syndrome(), cqe.vendor_syndrome()))
        }
        Part::Last | Part::Leading | Part::Earlier => None,
    }
}

#[cold]
pub(super) fn decode_error(syndrome: u8, vendor_code: u8) -> WorkError {
    let status = match Syndrome::from_raw(syndrome) {
        Some(Syndrome::LocalLength) => WorkStatus::LocalLength,
        Some(Syndrome::LocalQpOperation) => WorkStatus::LocalOperation,
        Some(Syndrome::LocalProtection) => WorkStatus::LocalProtection,
        Some(Syndrome::Flushed) => WorkStatus::Flushed,
        Some(Syndrome::WindowBind) => WorkStatus::Bind,
        Some(Syndrome::BadResponse) => WorkStatus::BadResponse,
        Some(Syndrome::LocalAccess) => WorkStatus::LocalAccess,
        Some(Syndrome::RemoteInvalidRequest) => WorkStatus::RemoteInvalidRequest,
        Some(Syndrome::RemoteAccess) => WorkStatus::RemoteAccess,
        Some(Syndrome::RemoteOperation) => WorkStatus::RemoteOperation,
        Some(Syndrome::RetryExceeded) => WorkStatus::RetriesExceeded,
        Some(Syndrome::RnrRetryExceeded) => WorkStatus::RnrRetriesExceeded,
        Some(Syndrome::RemoteAborted) => WorkStatus::RemoteAborted,
        None => WorkStatus::Unknown,
    };
    WorkError { status, vendor_code }
}
