//! A queue pair's life between its creation and its end: connecting, pausing, flushing, resetting.

use uverbs::sys::Syscalls;
use uverbs::{ConnectOptions, Endpoint, Error, QpChange, QpStatus};

use super::{Completion, Connected, Qp, QpId, QpLimits, Queues};

impl<'c, S: Syscalls> Queues<'c, S> {
    /// What a queue pair really takes, which may be more than was asked for.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`].
    pub fn limits(&self, qp: impl Into<QpId>) -> Result<QpLimits, Error> {
        self.table.find(qp.into()).map(|pair| pair.limits)
    }

    /// What a peer needs to connect to a queue pair, or to send it datagrams.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::PortDown`], or a failed query.
    pub fn endpoint(&self, qp: impl Into<QpId>) -> Result<Endpoint, Error> {
        self.table.find(qp.into())?.control.endpoint(self.context)
    }

    /// Connects a queue pair to its peer, with options that suit one subnet.
    ///
    /// # Errors
    ///
    /// As for [`connect_with`](Self::connect_with).
    pub fn connect(&mut self, qp: Qp<impl Connected>, peer: &Endpoint) -> Result<(), Error> {
        self.connect_with(qp, peer, &ConnectOptions::default())
    }

    /// Connects a queue pair to its peer. After a failure the call can be repeated.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or those of [`QpControl::connect`](uverbs::QpControl::connect).
    pub fn connect_with(
        &mut self,
        qp: Qp<impl Connected>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        let pair = self.table.find_mut(qp.id())?;
        pair.control.connect(self.context, peer, options)?;
        pair.send.set_depth(pair.limits.send_depth);
        Ok(())
    }

    /// The first half of [`connect_with`](Self::connect_with), which can follow later: the queue
    /// pair answers its peer, but does not yet take requests.
    ///
    /// # Errors
    ///
    /// As for [`connect_with`](Self::connect_with).
    pub fn accept(
        &mut self,
        qp: Qp<impl Connected>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        self.table.find_mut(qp.id())?.control.accept(self.context, peer, options)
    }

    /// Asks the card for a queue pair's state and attributes.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or a failed command.
    pub fn query_qp(&mut self, qp: impl Into<QpId>) -> Result<QpStatus, Error> {
        self.table.find_mut(qp.into())?.control.query(self.context)
    }

    /// Changes a queue pair's attributes.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or those of [`QpControl::modify`](uverbs::QpControl::modify).
    pub fn modify_qp(&mut self, qp: impl Into<QpId>, change: &QpChange) -> Result<(), Error> {
        self.table.find_mut(qp.into())?.control.modify(self.context, change)
    }

    /// Stops a queue pair from beginning requests. It still takes them, and still receives.
    /// [`SendQueueDrained`](uverbs::EventKind::SendQueueDrained) tells when it is idle.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or those of [`QpControl::pause`](uverbs::QpControl::pause).
    pub fn pause(&mut self, qp: impl Into<QpId>) -> Result<(), Error> {
        self.table.find_mut(qp.into())?.control.pause(self.context)
    }

    /// Lets a queue pair send again after a pause, or after a failed send on an unreliable
    /// transport. Poll the requests that the failure flushed first.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or those of [`QpControl::resume`](uverbs::QpControl::resume).
    pub fn resume(&mut self, qp: impl Into<QpId>) -> Result<(), Error> {
        self.table.find_mut(qp.into())?.control.resume(self.context)
    }

    /// Puts a queue pair in the error state. Each of its requests, now and later, completes as
    /// flushed and hands back its buffers.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or a failed command.
    pub fn flush(&mut self, qp: impl Into<QpId>) -> Result<(), Error> {
        self.table.find_mut(qp.into())?.control.flush(self.context)
    }

    /// Makes a queue pair as it was when it was created, from any state. It keeps its number and
    /// its multicast groups. Its completions and its requests go as in [`destroy_qp`](Self::destroy_qp).
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or a failed command; the call can then be repeated.
    pub fn reset(
        &mut self,
        qp: impl Into<QpId>,
        mut discard: impl FnMut(Completion<'c>),
    ) -> Result<(), Error> {
        let qp = qp.into();
        let pair = self.table.find_mut(qp)?;
        pair.control.reset(self.context)?;
        // Should `discard` unwind, the send queue stays shut.
        pair.send.set_depth(0);
        let traces = pair.traces();
        // SAFETY: the card has let go of it.
        unsafe {
            self.purge(qp, traces, &mut discard);
            let pair = self.table.find_mut(qp)?;
            pair.drain(qp, &mut discard);
            pair.start(self.context)
        }
    }
}
