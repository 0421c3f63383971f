//! Polling a completion queue.

use core::time::Duration;

use uverbs::sys::Syscalls;
use uverbs::{Error, PostError, WorkError};

use super::completion::{self, Part};
use super::cq::CompletionQueue;
use super::held::Held;
use super::ledger::{Ledger, Retired};
use super::pair::QueuePair;
use super::reader::Written;
use super::table::Numbered;
use super::{Completion, Cq, QpId, Queues, Srq, received, srq};
use crate::hw::cqe::Cqe;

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
        let written = self.cq.cqes.peek()?;
        // SAFETY: the card wrote the CQE, which is copied before it is consumed. `'c` is the owner's.
        let (cqe, Released { qp, part, retired, failure }) = unsafe {
            match self.release_success(written) {
                Some((qp, (part, retired))) => {
                    let cqe = *written.cqe();
                    self.cq.pass(written, part);
                    (cqe, Released { qp, part, retired, failure: None })
                }
                None => {
                    core::hint::cold_path();
                    (*written.cqe(), release_any(self.cq, self.queues.reborrow(), written))
                }
            }
        };
        let (Retired { id, held }, has_timestamp) = (retired, self.cq.has_timestamps);
        Some(Completion { id, held, qp, part, failure, cqe, has_timestamp })
    }
}

impl<'c> Completions<'_, 'c> {
    /// The next thing that a CQE releases, if that is a success of a common kind.
    ///
    /// # Safety
    ///
    /// It is the next of this queue. See [`Ledger`].
    #[inline(always)]
    unsafe fn release_success(&mut self, written: Written) -> Option<(QpId, (Part, Retired<'c>))> {
        // SAFETY: the caller's contract.
        unsafe {
            let (qp, pair) = self.queues.pair(written.cqe(), &mut self.cq.recent)?;
            if let Some(released) = release_ordinary(pair, written) {
                return Some((qp, released));
            }
            core::hint::cold_path();
            let srq = pair.shared.filter(|_| written.is_good_receive())?;
            Some((qp, (Part::Last, self.queues.shared(srq)?.ring.retire_plain(written.cqe())?)))
        }
    }
}

impl CompletionQueue {
    /// Consumes a CQE, if `part` is the last thing that it releases.
    #[inline(always)]
    fn pass(&mut self, written: Written, part: Part) {
        if part != Part::Earlier {
            self.cqes.consume(written);
        }
    }
}

/// The next thing that a CQE releases, if that is the success of an ordinary request.
///
/// # Safety
///
/// The card wrote the CQE for this queue pair. See [`Ledger`].
#[inline(always)]
unsafe fn release_ordinary<'c>(
    pair: &mut QueuePair,
    written: Written,
) -> Option<(Part, Retired<'c>)> {
    let QueuePair { send, receive, .. } = pair;
    // SAFETY: each call follows its check, and retires nothing later than what the card reports.
    unsafe {
        let cqe = written.cqe();
        if written.is_good_send() {
            if send.oldest_is_short_at(cqe.wqe_index) {
                return Some((Part::Last, send.retire_short()));
            }
            core::hint::cold_path();
            if send.oldest_is_ordinary() {
                let part = match send.requests_before(cqe.wqe_index)? {
                    0 => Part::Last,
                    _ => send.oldest_holds_something().then_some(Part::Earlier)?,
                };
                return Some((part, send.retire_ordinary()));
            }
        } else if written.is_good_receive() && receive.oldest_is_plain() {
            let mut retired = receive.retire_short();
            received::settle(&mut retired.held, cqe, None);
            return Some((Part::Last, retired));
        }
    }
    None
}

struct Released<'c> {
    retired: Retired<'c>,
    qp: QpId,
    part: Part,
    failure: Option<WorkError>,
}

/// The next thing that a CQE releases. It is out of line, so that failures, keys, scatter lists and
/// the end of a lap take no registers from the common cases.
///
/// # Safety
///
/// It is the next of `cq`. See [`Ledger`].
#[inline(never)]
unsafe fn release_any<'c>(
    cq: &mut CompletionQueue,
    mut queues: Numbered<'_, 'c>,
    written: Written,
) -> Released<'c> {
    // SAFETY: it is consumed last.
    let cqe = unsafe { written.cqe() };
    // SAFETY: the caller's contract.
    let (qp, released) = unsafe {
        match queues.pair(cqe, &mut cq.recent) {
            Some((qp, pair)) if cqe.is_send() => (qp, release_send(&mut pair.send, cqe)),
            // Receives complete one by one, in order.
            Some((qp, pair)) if pair.receive.outstanding() != 0 => {
                let inline = pair.limits.inline_receive;
                (qp, Some((Part::Last, pair.receive.retire_received(cqe, inline))))
            }
            found => {
                let (qp, srq) = found.map_or((QpId::NONE, None), |(qp, pair)| (qp, pair.shared));
                (qp, release_shared(&mut queues, srq, cqe))
            }
        }
    };
    let nothing = || (Part::Spurious, Retired { id: 0, held: Held::buffer(None) });
    let (part, retired) = released.unwrap_or_else(nothing);
    let failure = completion::failure(part, cqe);
    cq.pass(written, part);
    Released { retired, qp, part, failure }
}

/// A send CQE also retires the unsignalled requests before its own.
///
/// # Safety
///
/// The card wrote `cqe` for this queue. See [`Ledger`].
#[inline(always)]
unsafe fn release_send<'c>(queue: &mut Ledger, cqe: &Cqe) -> Option<(Part, Retired<'c>)> {
    // SAFETY: these requests are outstanding, and no later than the one that the card reports.
    unsafe {
        for _ in 0..queue.requests_before(cqe.wqe_index)? {
            let retired = queue.retire(true);
            if !retired.held.is_empty() {
                return Some((Part::Earlier, retired));
            }
        }
        Some((Part::Last, queue.retire(cqe.opcode() != Cqe::OPCODE_ERROR)))
    }
}

/// A receive from the queue that XRC names, or else from the one that its queue pair `shares`.
///
/// # Safety
///
/// The card wrote `cqe`. See [`Ledger`].
#[inline(always)]
unsafe fn release_shared<'c>(
    queues: &mut Numbered<'_, 'c>,
    shares: Option<Srq>,
    cqe: &Cqe,
) -> Option<(Part, Retired<'c>)> {
    let queue = match srq::xrc_number_in(cqe) {
        Some(number) => queues.xrc_queue(number)?,
        None => queues.shared(shares?)?,
    };
    // SAFETY: the caller's contract.
    Some((Part::Last, unsafe { queue.ring.retire(cqe) }?))
}
