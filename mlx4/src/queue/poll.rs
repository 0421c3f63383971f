//! Polling a completion queue.

use core::time::Duration;

use uverbs::sys::Syscalls;
use uverbs::{Error, PostError};

use super::completion::Part;
use super::cq::CqeRing;
use super::ledger::{Entry, Ledger};
use super::table::Table;
use super::{Completion, Cq, QpId, Queues};
use crate::hw::cqe::{Cqe, ReceiveOpcode};

/// The completions that are waiting on a queue. After a `None`, more may arrive.
pub struct Completions<'q, 'c> {
    table: &'q mut Table<'c>,
    ring: CqeRing,
    index: u32,
}

impl<'c, S: Syscalls> Queues<'c, S> {
    /// The completions that are waiting on `cq`.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`].
    #[inline(always)]
    pub fn completions(&mut self, cq: Cq) -> Result<Completions<'_, 'c>, PostError> {
        let ring = self.table.cq(cq).ok_or(PostError::StaleHandle)?.ring;
        Ok(Completions { table: &mut self.table, ring, index: ring.consumer_index() })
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
        let (qp, (part, Entry { id, buffer })) = match self.table.qp_by_number(cqe.qpn()) {
            // SAFETY: the card reports on this queue, and `'c` is its owner's.
            Some((qp, pair)) => (qp, unsafe {
                if cqe.is_send() {
                    retire_send(&mut pair.send, &cqe)
                } else {
                    retire_receive(&mut pair.receive, &cqe)
                }
            }),
            None => (QpId::NONE, spurious()),
        };
        // A CQE stays at the front until everything that it releases is handed back.
        if matches!(part, Part::Last | Part::Spurious) {
            self.index = self.index.wrapping_add(1);
            self.ring.consume_until(self.index);
        }
        Some(Completion { id, buffer, qp, part, cqe })
    }
}

#[inline(always)]
fn spurious<'c>() -> (Part, Entry<'c>) {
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
            if let Some((id, buffer)) = queue.take_leading(succeeded) {
                return (
                    if earlier == 0 { Part::Leading } else { Part::Earlier },
                    Entry { id, buffer: Some(buffer) },
                );
            }
            let entry = queue.pop();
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
    if queue.outstanding() == 0 {
        return spurious();
    }
    // A write with immediate data takes a receive, but its bytes go elsewhere.
    let has_bytes =
        cqe.opcode() != Cqe::OPCODE_ERROR && cqe.opcode() != ReceiveOpcode::WriteImmediate as u8;
    let mut unplaced = if has_bytes { cqe.byte_count.get() } else { 0 };
    if queue.has_notes() {
        unplaced = unplaced.saturating_sub(queue.scattered);
        // SAFETY: the oldest receive is outstanding, and is the one that the card reports.
        if let Some((id, mut buffer)) = unsafe { queue.take_leading(false) } {
            queue.scattered += buffer.fit(unplaced);
            return (Part::Leading, Entry { id, buffer: Some(buffer) });
        }
        queue.scattered = 0;
    }
    // SAFETY: as above.
    let mut entry = unsafe { queue.pop() };
    if let Some(buffer) = &mut entry.buffer {
        buffer.fit(unplaced);
    }
    (Part::Last, entry)
}
