//! Posting to a send queue.

use core::marker::PhantomData;
use core::ptr::NonNull;

use uverbs::sys::{Registers, Syscalls};
use uverbs::{PostError, QpType, Rejected, Work};
use zerocopy::{Immutable, IntoBytes, transmute};

use super::config::usual_chunks;
use super::doorbell::{self, Doorbell};
use super::hints::side_path;
use super::ledger::Head;
use super::pair::QueuePair;
use super::payload::{Bounds, Payload, Use};
use super::{Qp, Queues, Reliable, Transport, ring};
use crate::hw::U32;
use crate::hw::wqe::{CHUNK, ControlFlags, ControlSegment, MAX_SEND_SIZE, SIZE_UNIT, SendOpcode};

/// Posts requests on one queue pair, and rings its doorbell once, when it is dropped.
///
/// So `queues.sender(qp)?.send(buffer, id)?;` posts one request, and a sender that is kept for
/// several calls posts a batch.
///
/// Every call hands its data back if it fails, with one of the reasons in [`PostError`].
pub struct Sender<'q, 'c, S: Syscalls, T = Reliable> {
    pub(super) pair: &'q mut QueuePair,
    head: Head,
    doorbell: &'q mut Doorbell<S::Registers>,
    /// A copy of the queue pair's, which keeps `drop` short.
    doorbell_value: u32,
    /// The weight of the new WQEs: see [`ALONE`](doorbell::ALONE).
    pending: usize,
    least_weight: usize,
    owner: PhantomData<(&'q mut Queues<'c, S>, T)>,
}

/// The parts of a request that its opcode decides.
pub(super) struct Operation<H> {
    pub(super) opcode: SendOpcode,
    /// The segments between the control segment and the data.
    pub(super) segments: H,
    /// Added to [`ControlSegment::flags`], of which they may fill all 32 bits.
    pub(super) flags: ControlFlags,
    /// [`ControlSegment::immediate`].
    pub(super) immediate: u32,
    pub(super) usage: Use,
    /// The most bytes that the other side takes or gives.
    pub(super) max_len: u64,
}

/// The segments of an [`Operation`]: made for it, or [`Prepared`] long before.
pub(super) trait Segments {
    const LEN: usize;

    /// # Safety
    ///
    /// As for [`ring::store`].
    unsafe fn place(&self, at: NonNull<u8>);
}

impl<T: IntoBytes + Immutable> Segments for T {
    const LEN: usize = size_of::<T>();

    #[inline(always)]
    unsafe fn place(&self, at: NonNull<u8>) {
        // SAFETY: the caller's contract.
        unsafe { ring::store(at, self) };
    }
}

/// Segments that are copied whole from where they are kept.
pub(super) struct Prepared<'a, T>(pub(super) &'a T);

impl<T: IntoBytes + Immutable> Segments for Prepared<'_, T> {
    const LEN: usize = size_of::<T>();

    #[inline(always)]
    unsafe fn place(&self, at: NonNull<u8>) {
        // SAFETY: the caller's contract.
        unsafe { at.as_ptr().copy_from_nonoverlapping(self.0.as_bytes().as_ptr(), Self::LEN) };
    }
}

impl<H> Operation<H> {
    /// A request that reads its data, of any length.
    #[inline(always)]
    pub(super) fn new(opcode: SendOpcode, segments: H) -> Self {
        let flags = ControlFlags::empty();
        Self { opcode, segments, flags, immediate: 0, usage: Use::Source, max_len: u64::MAX }
    }
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// Starts to post on a queue pair's send queue.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn sender<T: Transport>(&mut self, qp: Qp<T>) -> Result<Sender<'_, 'c, S, T>, PostError> {
        let pair = self.table.get_mut(qp.id()).ok_or(PostError::StaleHandle)?;
        // Generations wrap, and a datagram's WQE would overflow another transport's slot.
        if T::TYPE == QpType::Datagram && pair.control.transport() != T::TYPE {
            return Err(PostError::StaleHandle);
        }
        if T::TYPE == QpType::XrcSend {
            pair.remote_srq = None;
        }
        Ok(Sender {
            doorbell_value: pair.doorbell,
            head: pair.send.head(),
            pair,
            least_weight: self.doorbell.least_weight(),
            doorbell: &mut self.doorbell,
            pending: 0,
            owner: PhantomData,
        })
    }
}

impl<'c, S: Syscalls, T: Transport> Sender<'_, 'c, S, T> {
    /// How many more requests the queue takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.pair.send.room()
    }

    #[inline(always)]
    pub(super) fn check_room(&self) -> Result<(), PostError> {
        if T::TYPE == QpType::XrcSend && self.pair.remote_srq.is_none() {
            return Err(PostError::NoTarget);
        }
        if self.room() == 0 { Err(self.pair.why_no_send()) } else { Ok(()) }
    }

    #[inline(always)]
    pub(super) fn post<H: Segments, P: Payload<'c>>(
        &mut self,
        operation: Operation<H>,
        data: P,
        mut work: Work,
    ) -> Result<(), Rejected<P, PostError>> {
        // Only the first chunk is covered by the owner bit, and every slot has that much.
        const { assert!(size_of::<ControlSegment>() + H::LEN <= CHUNK) };
        let wqe = match self.admit(&operation, &data, &mut work) {
            Ok(wqe) => wqe,
            Err(error) => {
                core::hint::cold_path();
                return Err(Rejected { error, value: data });
            }
        };
        let self_contained = data.needs_no_fetch() || operation.opcode == SendOpcode::Read;
        // SAFETY: the queue has room and the data fits. Its buffers stay in the ledger until the card
        // reports the request done, and the owner bit is stored after everything that it covers.
        unsafe {
            operation.segments.place(wqe.add(size_of::<ControlSegment>()));
            let size = data.place(wqe, size_of::<ControlSegment>() + H::LEN);
            self.head.push(work.id, data.into_held(), size, usual_chunks(T::TYPE));
            // The card may begin before the doorbell, and this sender may be forgotten.
            self.pair.send.commit(self.head);
            core::hint::assert_unchecked(size <= MAX_SEND_SIZE);
            let mut control = control_segment(size, work, &operation);
            if T::TYPE == QpType::XrcSend {
                control.set_remote_srqn(self.pair.remote_srq.unwrap_or(0));
            }
            let [first, second]: [u64; 2] = transmute!(control);
            ring::publish(wqe, &[first | self.pair.send.owner(), second]);
        }
        self.pending += if self_contained { self.least_weight } else { doorbell::ALONE + 1 };
        Ok(())
    }

    /// Checks a request, and returns the WQE that it must then be posted in.
    #[inline(always)]
    fn admit<H>(
        &mut self,
        operation: &Operation<H>,
        data: &impl Payload<'c>,
        work: &mut Work,
    ) -> Result<NonNull<u8>, PostError> {
        if T::TYPE == QpType::XrcSend {
            self.check_room()?;
        }
        let bounds = Bounds {
            context: self.pair.context,
            pieces: self.pair.send.pieces,
            inline: self.pair.inline,
        };
        if data.check(&bounds, operation.usage)? > operation.max_len {
            return Err(PostError::TooLong);
        }
        // SAFETY: this sender borrows the ledger.
        if let Some(wqe) = unsafe { self.head.wqe() } {
            return Ok(wqe);
        }
        side_path();
        self.check_room()?;
        // Only a completion frees slots, so the request that fills the queue must have one.
        let before_last = self.room() - 1;
        work.signalled |= before_last == 0;
        let wqe;
        // SAFETY: that is no more than the queue has room for.
        (self.head, wqe) = unsafe { self.pair.send.clear(before_last.max(1)) };
        Ok(wqe)
    }
}

impl<S: Syscalls, T> Drop for Sender<'_, '_, S, T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Kept tiny: were it not inlined on unwinding paths too, the whole sender would live in memory.
        // SAFETY: the queue pair is this owner's, and `pending` describes its new WQEs.
        unsafe {
            match self.pending {
                0 => {}
                doorbell::ALONE => post_newest(self.doorbell, self.pair),
                _ => self.doorbell.ring(self.doorbell_value),
            }
        }
    }
}

/// Posts the one new WQE by BlueFlame, if its size allows.
///
/// # Safety
///
/// As for [`Doorbell::blueflame`], but for the size.
#[inline(never)]
unsafe fn post_newest<R: Registers>(doorbell: &mut Doorbell<R>, pair: &QueuePair) {
    // SAFETY: the caller's contract, and a slot that is cleared is always posted.
    unsafe {
        let wqe = pair.send.newest_wqe();
        let size = usize::from(wqe.cast::<ControlSegment>().as_ref().size()) * SIZE_UNIT;
        if doorbell.blueflame_takes(size) {
            doorbell.blueflame(wqe, size, pair.number, pair.send.posted().wrapping_sub(1));
        } else {
            doorbell.ring(pair.doorbell);
        }
    }
}

#[inline(always)]
fn control_segment<H>(size: usize, work: Work, operation: &Operation<H>) -> ControlSegment {
    let mut flags = ControlFlags::empty();
    flags.set(ControlFlags::SIGNALED, work.signalled);
    flags.set(ControlFlags::SOLICITED, work.solicited);
    let fence = if work.fenced { ControlSegment::FENCE } else { 0 };
    ControlSegment {
        owner_opcode: U32::new(operation.opcode as u32),
        qpn_size: U32::new((size / SIZE_UNIT) as u32 | fence),
        flags: U32::new((flags | operation.flags).bits()),
        immediate: U32::new(operation.immediate),
    }
}
