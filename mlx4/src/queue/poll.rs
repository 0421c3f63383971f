//! Polling a completion queue.

use core::slice;
use core::time::Duration;

use uverbs::sys::Syscalls;
use uverbs::{Error, PostError, WorkError};

use super::completion::{self, Part};
use super::cq::CompletionQueue;
use super::ledger::{Entry, Ledger};
use super::qp::QueuePair;
use super::table::{Hint, Numbered};
use super::{Completion, Cq, QpId, Queues, Srq, srq};
use crate::hw::cqe::{Cqe, ReceiveOpcode};

/// The completions that are waiting on a queue. After a `None`, more may arrive.
pub struct Completions<'q, 'c> {
    cq: &'q mut CompletionQueue,
    queues: Numbered<'q, 'c>,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// The completions that are waiting on `cq`.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn completions(&mut self, cq: Cq) -> Result<Completions<'_, 'c>, PostError> {
        let (cq, queues) = self.table.cq_and_numbered(cq).ok_or(PostError::StaleHandle)?;
        Ok(Completions { cq, queues })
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
        let cqe = self.cq.front.peek()?;
        let found = self.queues.get::<QpId>(cqe.qpn(), &mut self.cq.recent);
        // SAFETY: the card wrote the CQE, and `'c` is the owner's.
        let (qp, (part, Entry { id, buffer }), failure) = unsafe {
            match found.and_then(|(qp, pair)| Some((qp, retire::<false>(pair, &cqe)?))) {
                Some((qp, (part, entry))) => (qp, (self.cq.pass(part), entry), None),
                None => {
                    core::hint::cold_path();
                    let Unusual { qp, part, entry, failure } =
                        retire_unusual(self.cq, self.queues.reborrow());
                    (qp, (part, entry), failure)
                }
            }
        };
        Some(Completion {
            id,
            buffer,
            qp,
            part,
            failure,
            cqe,
            has_timestamp: self.cq.has_timestamps,
        })
    }
}

/// The next thing that a CQE releases from one of the queue pair's own queues. Without `UNUSUAL` it
/// leaves failures and requests with notes alone, and so compiles to very little.
///
/// # Safety
///
/// The card wrote `cqe` for this queue pair. See [`Ledger`].
#[inline(always)]
unsafe fn retire<'c, const UNUSUAL: bool>(
    pair: &mut QueuePair,
    cqe: &Cqe,
) -> Option<(Part, Entry<'c>)> {
    let is_ours =
        |queue: &Ledger| UNUSUAL || (cqe.opcode() != Cqe::OPCODE_ERROR && !queue.has_notes());
    // SAFETY: the caller's contract, and the request is outstanding.
    unsafe {
        if cqe.is_send() {
            let queue = &mut pair.send;
            let earlier = queue.requests_before(cqe.wqe_index.get());
            if is_ours(queue) && earlier < queue.outstanding() {
                // Apart, so that the usual case is compiled without the loop.
                return Some(match earlier {
                    0 => retire_send::<UNUSUAL>(queue, cqe, 0),
                    _ => retire_send::<UNUSUAL>(queue, cqe, earlier),
                });
            }
        } else if is_ours(&pair.receive) && pair.receive.outstanding() != 0 {
            return Some(retire_receive(&mut pair.receive, cqe));
        }
    }
    None
}

impl CompletionQueue {
    /// Consumes the CQE at the front, once `part` is the last thing that it releases.
    #[inline(always)]
    fn pass(&mut self, part: Part) -> Part {
        if matches!(part, Part::Last | Part::Spurious) {
            self.ring.consume(&mut self.front);
        }
        part
    }
}

struct Unusual<'c> {
    qp: QpId,
    part: Part,
    entry: Entry<'c>,
    failure: Option<WorkError>,
}

/// Out of line, so that failures, lists and shared queues take no registers from the common cases.
///
/// # Safety
///
/// The card has written the CQE at the front. See [`Ledger`].
#[inline(never)]
unsafe fn retire_unusual<'c>(
    cq: &mut CompletionQueue,
    mut queues: Numbered<'_, 'c>,
) -> Unusual<'c> {
    // SAFETY: the caller's contract.
    unsafe {
        // Read again, since passing it here would make every poll copy it to the stack.
        let cqe = cq.front.read();
        let found = queues.get::<QpId>(cqe.qpn(), &mut cq.recent);
        let (qp, own) =
            found.map_or((QpId::NONE, None), |(qp, pair)| (qp, retire::<true>(pair, &cqe)));
        let (part, entry) = own.unwrap_or_else(|| retire_shared(&mut queues, qp, &cqe));
        Unusual { qp, part: cq.pass(part), entry, failure: completion::failure(part, &cqe) }
    }
}

#[inline(always)]
pub(super) fn spurious<'c>() -> (Part, Entry<'c>) {
    core::hint::cold_path();
    (Part::Spurious, Entry { id: 0, buffer: None })
}

/// The next thing that a send CQE releases: it also retires the `earlier` requests before its own.
///
/// # Safety
///
/// The card wrote `cqe` for an outstanding request of this queue, which has no notes unless
/// `UNUSUAL`. See [`Ledger`].
#[inline(always)]
unsafe fn retire_send<'c, const UNUSUAL: bool>(
    queue: &mut Ledger,
    cqe: &Cqe,
    mut earlier: u32,
) -> (Part, Entry<'c>) {
    loop {
        // SAFETY: the oldest request is outstanding, and no later than the one that the card reports.
        unsafe {
            let succeeded = earlier != 0 || cqe.opcode() != Cqe::OPCODE_ERROR;
            if UNUSUAL && let Some((id, buffer)) = queue.take_leading(queue.tail, succeeded) {
                return (
                    if earlier == 0 { Part::Leading } else { Part::Earlier },
                    Entry { id, buffer: Some(buffer) },
                );
            }
            let entry = queue.take(queue.tail);
            queue.stamp_oldest();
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
/// As for [`retire_send`].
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
/// The card wrote `cqe`. See [`Ledger`].
unsafe fn retire_shared<'c>(
    queues: &mut Numbered<'_, 'c>,
    qp: QpId,
    cqe: &Cqe,
) -> (Part, Entry<'c>) {
    let queue = match srq::xrc_key_in(cqe) {
        Some(key) => queues.get::<Srq>(key, &mut { Hint::NONE }).map(|(_, queue)| queue),
        None => queues.shared_by(qp).filter(|_| !cqe.is_send()),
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
