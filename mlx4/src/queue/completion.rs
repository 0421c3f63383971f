//! What polling yields.

use core::fmt;

use uverbs::{Buffer, WorkError, WorkStatus};

use super::held::Held;
use super::ledger::Retired;
use super::{BufferList, QpId};
use crate::hw::cqe::{Cqe, ReceiveOpcode, Syndrome};
use crate::hw::wqe::SendOpcode;

/// The end of a request, which hands back what the request held.
///
/// An unsignalled request has one only if it holds something: [`Done::Returned`], before the next
/// completion of its queue.
pub struct Completion<'c> {
    /// The id that the request was posted with.
    pub id: u64,
    pub(super) held: Held<'c>,
    pub(super) qp: QpId,
    pub(super) part: Part,
    pub(super) failure: Option<WorkError>,
    /// Decoded only on demand, so that a caller pays for the fields it reads.
    pub(super) cqe: Cqe,
    pub(super) has_timestamp: bool,
}

/// Takes the requests that a reset or a destruction discards.
pub(super) type Discard<'f, 'c> = &'f mut dyn FnMut(Completion<'c>);

/// How a completion relates to the CQE that brought it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Part {
    /// The end of the request that the CQE reports.
    Last,
    /// The end of an unsignalled request before that one, which so succeeded.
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
    /// An unsignalled request hands back its buffer or its list.
    Returned,
}

impl<'c> Completion<'c> {
    /// For a request whose queue was reset or destroyed under it.
    pub(super) fn discarded(retired: Retired<'c>, qp: QpId, is_send: bool) -> Self {
        let Retired { id, held } = retired;
        let side = if is_send { Cqe::IS_SEND } else { 0 };
        let cqe = Cqe { owner_opcode: side | Cqe::OPCODE_ERROR, ..Cqe::ZERO };
        let failure = Some(WorkError { status: WorkStatus::Discarded, vendor_code: 0 });
        Self { id, held, qp, part: Part::Last, failure, cqe, has_timestamp: false }
    }

    /// Takes the buffer that the request was posted with, whether it succeeded or not. After a
    /// receive, its length is that of the bytes it got.
    #[inline(always)]
    pub fn take_buffer(&mut self) -> Option<Buffer<'c>> {
        self.held.as_buffer()?.take()
    }

    /// As [`take_buffer`](Self::take_buffer), for a request that was posted with a list.
    #[inline(always)]
    pub fn take_list(&mut self) -> Option<BufferList<'c>> {
        self.held.take_list()
    }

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
            .finish_non_exhaustive()
    }
}

const SPURIOUS: WorkError = WorkError { status: WorkStatus::Spurious, vendor_code: 0 };

/// Why this part of what `cqe` releases has failed, if it has.
#[inline]
pub(super) fn failure(part: Part, cqe: &Cqe) -> Option<WorkError> {
    match part {
        Part::Spurious => Some(SPURIOUS),
        Part::Last if cqe.opcode() == Cqe::OPCODE_ERROR => {
            Some(decode_error(cqe.syndrome(), cqe.vendor_syndrome()))
        }
        Part::Last | Part::Earlier => None,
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
