//! The requests of the connected transports: one call for each opcode.

use uverbs::sys::Syscalls;
use uverbs::{PostError, Rejected, RemoteRegion, Work};
use zerocopy::{Immutable, IntoBytes};

use super::payload::Use;
use super::send::Operation;
use super::{Acknowledged, Payload, Pieces, Requester, Sender};
use crate::hw::wqe::{AtomicSegment, MAX_READ_PIECES, RemoteAddressSegment, SendOpcode};

/// The size of what an atomic operation works on, and its alignment.
const WORD: u64 = size_of::<u64>() as u64;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct AtomicSegments(RemoteAddressSegment, AtomicSegment);

#[inline(always)]
fn rdma(opcode: SendOpcode, remote: &RemoteRegion) -> Operation<RemoteAddressSegment> {
    let segment = RemoteAddressSegment::new(remote.iova(), remote.rkey());
    Operation { max_len: remote.len(), ..Operation::new(opcode, segment) }
}

#[allow(clippy::missing_errors_doc, reason = "they are the same for all, and `Sender` has them")]
impl<'c, S: Syscalls, T: Requester> Sender<'_, 'c, S, T> {
    /// Sends a message into the peer's next receive.
    #[inline(always)]
    pub fn send<P: Payload<'c>>(
        &mut self,
        data: P,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        self.post(Operation::new(SendOpcode::Send, ()), data, work.into())
    }

    /// Sends a message, and a number that the peer finds in its completion.
    #[inline(always)]
    pub fn send_immediate<P: Payload<'c>>(
        &mut self,
        data: P,
        immediate: u32,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        let operation = Operation { immediate, ..Operation::new(SendOpcode::SendImmediate, ()) };
        self.post(operation, data, work.into())
    }

    /// Writes `data` to the start of `remote`.
    #[inline(always)]
    pub fn write<P: Payload<'c>>(
        &mut self,
        data: P,
        remote: &RemoteRegion,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        self.post(rdma(SendOpcode::Write, remote), data, work.into())
    }

    /// Writes `data` to the start of `remote`, and then completes the peer's next receive with a number.
    #[inline(always)]
    pub fn write_immediate<P: Payload<'c>>(
        &mut self,
        data: P,
        remote: &RemoteRegion,
        immediate: u32,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        let operation = Operation { immediate, ..rdma(SendOpcode::WriteImmediate, remote) };
        self.post(operation, data, work.into())
    }
}

#[allow(clippy::missing_errors_doc, reason = "they are the same for all, and `Sender` has them")]
impl<'c, S: Syscalls, T: Acknowledged> Sender<'_, 'c, S, T> {
    /// Sends a message, and invalidates the peer's key `rkey`: that of a type 2 window or of a
    /// fast-registered region.
    #[inline(always)]
    pub fn send_invalidate<P: Payload<'c>>(
        &mut self,
        data: P,
        rkey: u32,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        let operation =
            Operation { immediate: rkey, ..Operation::new(SendOpcode::SendInvalidate, ()) };
        self.post(operation, data, work.into())
    }

    /// Fills `into` from the start of `remote`.
    #[inline(always)]
    pub fn read<P: Pieces<'c>>(
        &mut self,
        into: P,
        remote: &RemoteRegion,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        if into.count() > MAX_READ_PIECES {
            return Err(Rejected { error: PostError::TooManyPieces, value: into });
        }
        let operation = Operation { usage: Use::Sink, ..rdma(SendOpcode::Read, remote) };
        self.post(operation, into, work.into())
    }

    /// Replaces the `u64` at the start of `remote` with `new` if it equals `expected`. Either way
    /// `old`, one piece of 8 bytes, gets what was there.
    #[inline(always)]
    pub fn compare_and_swap<P: Pieces<'c>>(
        &mut self,
        old: P,
        remote: &RemoteRegion,
        expected: u64,
        new: u64,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        let operands = AtomicSegment { swap_add: new.into(), compare: expected.into() };
        self.atomic(SendOpcode::CompareSwap, operands, old, remote, work.into())
    }

    /// Adds to the `u64` at the start of `remote`, wrapping. `old`, one piece of 8 bytes, gets what
    /// was there.
    #[inline(always)]
    pub fn fetch_and_add<P: Pieces<'c>>(
        &mut self,
        old: P,
        remote: &RemoteRegion,
        addend: u64,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        let operands = AtomicSegment { swap_add: addend.into(), ..AtomicSegment::ZERO };
        self.atomic(SendOpcode::FetchAdd, operands, old, remote, work.into())
    }

    #[inline(always)]
    fn atomic<P: Pieces<'c>>(
        &mut self,
        opcode: SendOpcode,
        operands: AtomicSegment,
        old: P,
        remote: &RemoteRegion,
        work: Work,
    ) -> Result<(), Rejected<P, PostError>> {
        // The smallest slot has room for one piece after these segments, and no more is allowed.
        let is_word = matches!(old.data().as_ref(), [sge] if u64::from(sge.len()) == WORD);
        if !is_word || !remote.iova().is_multiple_of(WORD) {
            core::hint::cold_path();
            return Err(Rejected { error: PostError::NotAWord, value: old });
        }
        let Operation { segments, max_len, .. } = rdma(opcode, remote);
        let operation = Operation::new(opcode, AtomicSegments(segments, operands));
        self.post(Operation { usage: Use::Sink, max_len, ..operation }, old, work)
    }
}
