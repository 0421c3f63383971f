//! Sleeping until a completion queue has something.

use core::time::Duration;

use uverbs::abi::{self as verbs, CompletionEvent, CqModeration, CreateCompChannel, ModifyCq};
use uverbs::sys::Syscalls;
use uverbs::{Error, PostError};

use super::handle::Handle;
use super::table::Key;
use super::{Cq, Queues};
use crate::hw::uar::{Arm, CqDoorbell};

impl<S: Syscalls> Queues<'_, S> {
    /// Asks for one notification, when `cq` has such a completion. One that is already waiting
    /// counts, so none is missed between the last poll and this call.
    ///
    /// # Errors
    ///
    /// [`PostError::StaleHandle`], or [`PostError::NoNotifications`].
    #[inline]
    pub fn arm(&mut self, cq: Cq, arm: Arm) -> Result<(), PostError> {
        let queue = self.table.get_mut(cq).ok_or(PostError::StaleHandle)?;
        let sequence = queue.sequence.ok_or(PostError::NoNotifications)?;
        let index = queue.cqes.write_record().record_arming(arm, sequence);
        // SAFETY: the queue is this owner's.
        unsafe { self.doorbell.arm(CqDoorbell::new(arm, sequence, queue.response.cqn, index)) };
        Ok(())
    }

    /// The next queue that was armed and has such a completion, waiting for at most `timeout`.
    /// It is then no longer armed. Notifications need no acknowledgement.
    ///
    /// Linux puts the thread to sleep. The native driver polls the card's event queue.
    ///
    /// # Errors
    ///
    /// [`PostError::NoNotifications`] if no queue was created with them, or those of
    /// [`read_event`](uverbs::Context::read_event).
    pub fn next_notification(&mut self, timeout: Duration) -> Result<Option<Cq>, Error> {
        let channel = self.channel.ok_or(PostError::NoNotifications)?;
        // SAFETY: the channel is open until this owner is dropped.
        let event = unsafe { self.context.read_event(channel, timeout) }?;
        let Some(CompletionEvent { cq_handle }) = event else { return Ok(None) };
        let cq = <Cq as Key>::new(Handle::from_tag(cq_handle));
        // Destroying a queue withdraws its events, so this one exists.
        let queue = self.table.get_mut(cq).ok_or(Error::WildReply("completion event"))?;
        queue.sequence = queue.sequence.map(|sequence| sequence.wrapping_add(1));
        Ok(Some(cq))
    }

    /// Has the card hold a notification back until `count` completions wait, or for `period`, whichever
    /// is sooner. A period of zero turns that off.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::OverLimit`] above 65,535 µs, or a failed command.
    pub fn moderate(&mut self, cq: Cq, count: u16, period: Duration) -> Result<(), Error> {
        let micros = period.as_nanos().div_ceil(1000).try_into().unwrap_or(u64::MAX);
        Error::check_limit("the moderation period in microseconds", micros, u16::MAX.into())?;
        let request = ModifyCq {
            cq_handle: self.table.find(cq)?.handle,
            attr_mask: verbs::CQ_ATTR_MODERATE,
            attr: CqModeration { cq_count: count, cq_period: micros as u16 },
            reserved: 0,
        };
        // SAFETY: the queue is this owner's.
        unsafe { self.context.execute(&request) }
    }

    /// The one channel of this owner's queues, which is made when the first needs it.
    pub(super) fn channel(&mut self) -> Result<u32, Error> {
        if let Some(channel) = self.channel {
            return Ok(channel);
        }
        // SAFETY: a channel touches no memory.
        let reply = unsafe { self.context.execute(&CreateCompChannel {}) }?;
        Ok(*self.channel.insert(reply.fd))
    }
}

#[cfg(feature = "linux")]
impl Queues<'_, uverbs::linux::Linux> {
    /// For `epoll`: readable while [`next_notification`](Self::next_notification) has something.
    /// There is one once a queue was created with notifications.
    pub fn notification_fd(&self) -> Option<uverbs::linux::BorrowedFd<'_>> {
        // SAFETY: under Linux it is a file descriptor, which stays open until this owner is dropped.
        let borrow = |fd: u32| unsafe { uverbs::linux::BorrowedFd::borrow_raw(fd.cast_signed()) };
        self.channel.map(borrow)
    }
}
