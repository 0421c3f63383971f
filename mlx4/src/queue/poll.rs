//! Polling a completion queue.

use core::slice;
use core::time::Duration;

use uverbs::sys::Syscalls;
use uverbs::{Error, PostError};

use super::completion::Part;
use super::cqe_ring::CqeRing;
use super::ledger::{Entry, Ledger};
use super::table::Table;
use super::{Completion, Cq, QpId, Queues, Srq, srq};
use crate::hw::cqe::{Cqe, ReceiveOpcode};

/// The completions that are waiting on a queue. After a `None`, more may arrive.
pub struct Completions<'q, 'c> {
    table: &'q mut Table<'c>,
    ring: CqeRing,
    index: u32,
    has_timestamps: bool,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// The completions that are waiting on `cq`.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn completions(&mut self, cq: Cq) -> Result<Completions<'_, 'c>, PostError> {
        let queue = self.table.get(cq).ok_or(PostError::StaleHandle)?;
        let (ring, has_timestamps) = (queue.ring, queue.has_timestamps);
        Ok(Completions {
            table: &mut self.table,
            ring,
            index: ring.consumer_index(),
            has_timestamps,
        })
    }

    /// The next completion on `cq`, if one is waiting.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn poll(&mut self, cq: Cq) -> Result<Option<Completion<'c>>, PostError> {
        Ok(self.completions(cq)?.next())
    }

    /// Polls `cq` until it has a completion.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], or what [`check_health`](uverbs::Context::check_health) finds by then.
    pub fn wait(&mut self, cq: Cq, timeout: Duration) -> Result<Completion<'c>, Error> {
        let backend = self.context.backend();
        let mut deadline = None;
        let mut expired = false;
        loop {
            if let Some(completion) = self.poll(cq)? {
                return Ok(completion);
            }
            // The queue is polled once more after the deadline, in case this thread was asleep.
            if expired {
                self.context.check_health()?;
                return Err(Error::TimedOut("a completion"));
            }
            backend.relax();
            let now = backend.now();
            expired = now >= *deadline.get_or_insert(now.saturating_add(timeout));
        }
    }
}

impl<'c> Iterator for Completions<'_, 'c> {
    type Item = Completion<'c>;

    #[inline(always)]
    fn next(&mut self) -> Option<Completion<'c>> {
        let cqe = self.ring.peek(self.index)?;
        // SAFETY: the card reports on the queue that the CQE names, and `'c` is its owner's.
        let (qp, (part, Entry { id, buffer })) = unsafe {
            match self.table.by_number::<QpId>(cqe.qpn()) {
                Some((qp, pair)) if cqe.is_send() => (qp, retire_send(&mut pair.send, &cqe)),
                Some((qp, pair)) if pair.receive.outstanding() != 0 => {
                    (qp, retire_receive(&mut pair.receive, &cqe))
                }
                found => {
                    let (qp, srq) =
                        found.map_or((QpId::NONE, None), |(qp, pair)| (qp, pair.shared));
                    (qp, retire_shared(self.table, srq, &cqe))
                }
            }
        };
        // A CQE stays at the front until everything that it releases is handed back.
        if matches!(part, Part::Last | Part::Spurious) {
            self.index = self.index.wrapping_add(1);
            self.ring.consume_until(self.index);
        }
        Some(Completion { id, buffer, qp, part, cqe, has_timestamp: self.has_timestamps })
    }
}

#[inline(always)]
pub(super) fn spurious<'c>() -> (Part, Entry<'c>) {
    core::hint::cold_path();
    (Part::Spurious, Entry { id: 0, buffer: None })
}

/// The next thing that a send CQE releases: it also retires every request before its own.
///
/// # Safety
///
/// The card wrote `cqe` for this queue. See [`Ledger`].
#[inline(always)]
unsafe fn retire_send<'c>(queue: &mut Ledger, cqe: &Cqe) -> (Part, Entry<'c>) {
    let mut earlier = queue.requests_before(cqe.wqe_index.get());
    if earlier >= queue.outstanding() {
        return spurious();
    }
    loop {
        // SAFETY: the oldest request is outstanding, and no later than the one that the card reports.
        unsafe {
            let succeeded = earlier != 0 || cqe.opcode() != Cqe::OPCODE_ERROR;
            if let Some((id, buffer)) = queue.take_leading(queue.tail, succeeded) {
                return (
                    if earlier == 0 { Part::Leading } else { Part::Earlier },
                    Entry { id, buffer: Some(buffer) },
                );
            }
            let entry = queue.take(queue.tail);
            queue.advance();
            if earlier == 0 {
                return (Part::Last, entry);
            }
            if entry.buffer.is_some() {
                return (Part::Earlier, entry);
            }
        }
        earlier -= 1;
    }
}

/// The next thing that a receive CQE releases. Receives complete one by one, in order.
///
/// # Safety
///
/// As for [`retire_send`], and a receive is outstanding.
#[inline(always)]
unsafe fn retire_receive<'c>(queue: &mut Ledger, cqe: &Cqe) -> (Part, Entry<'c>) {
    // SAFETY: the oldest receive is the one that the card reports.
    let (part, entry) = unsafe { release_receive(queue, queue.tail, cqe) };
    if part == Part::Last {
        queue.advance();
    }
    (part, entry)
}

/// The same for a receive from a shared queue: that of its queue pair, or the one that XRC names.
///
/// # Safety
///
/// As for [`retire_send`].
#[inline(always)]
unsafe fn retire_shared<'c>(
    table: &mut Table<'c>,
    srq: Option<Srq>,
    cqe: &Cqe,
) -> (Part, Entry<'c>) {
    let queue = match srq {
        Some(srq) => table.get_mut(srq),
        None => {
            srq::xrc_key_in(cqe).and_then(|key| table.by_number::<Srq>(key)).map(|(_, queue)| queue)
        }
    };
    // SAFETY: the caller's contract.
    queue.map_or_else(spurious, |queue| unsafe { queue.ring.retire(cqe) })
}

/// The next buffer of receive `index`, cut to the bytes that it got. After the last, the caller
/// counts the receive as retired.
///
/// # Safety
///
/// That receive is outstanding, and is the one that `cqe` reports. See [`Ledger`].
#[inline(always)]
pub(super) unsafe fn release_receive<'c>(
    queue: &mut Ledger,
    index: u32,
    cqe: &Cqe,
) -> (Part, Entry<'c>) {
    // A write with immediate data takes a receive, but its bytes go elsewhere.
    let has_bytes =
        cqe.opcode() != Cqe::OPCODE_ERROR && cqe.opcode() != ReceiveOpcode::WriteImmediate as u8;
    let mut unplaced = if has_bytes { cqe.byte_count.get() } else { 0 };
    // SAFETY: the caller's contract. The card has finished with the slot, which has `stride` bytes.
    unsafe {
        if queue.has_notes() {
            unplaced = unplaced.saturating_sub(*queue.scattered(index));
            if let Some((id, mut buffer)) = queue.take_leading(index, false) {
                *queue.scattered(index) += buffer.fit(unplaced);
                return (Part::Leading, Entry { id, buffer: Some(buffer) });
            }
            if cqe.owner_opcode & Cqe::IS_INLINE != 0 {
                let len = (unplaced as usize).min(queue.ring.stride());
                let message = slice::from_raw_parts(queue.ring.slot(index).as_ptr(), len);
                let mut entry = queue.take(index);
                let _checked_when_posted = entry.buffer.as_mut().map(|buffer| buffer.set(message));
                return (Part::Last, entry);
            }
        }
        let mut entry = queue.take(index);
        if let Some(buffer) = &mut entry.buffer {
            buffer.fit(unplaced);
        }
        (Part::Last, entry)
    }
}
