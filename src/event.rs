//! Events: what a device reports outside its completion queues.

use core::time::Duration;

use zerocopy::{IntoBytes, TryFromBytes};

use crate::abi::{AsyncEvent, EventKind};
use crate::command::Plain;
use crate::sys::Syscalls;
use crate::{Context, Errno, Error, Provider};

/// Something that happened to the device, to a port or to a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// What happened.
    pub kind: EventKind,
    /// What it happened to.
    pub subject: Subject,
}

/// What an [`Event`] is about. A queue is named by the tag that its provider created it with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    /// The device as a whole.
    Device,
    /// The port of that number.
    Port(u8),
    /// A completion queue.
    Cq(u64),
    /// A queue pair.
    Qp(u64),
    /// A shared receive queue.
    Srq(u64),
    /// A work queue, which receives raw Ethernet.
    Wq(u64),
}

impl Event {
    fn parse(AsyncEvent { element, event_type, .. }: AsyncEvent) -> Result<Self, Error> {
        use EventKind::*;
        let kind = EventKind::try_read_from_bytes(event_type.as_bytes())
            .map_err(|_| Error::WildReply("kind of event"))?;
        let subject = match kind {
            DeviceFatal => Subject::Device,
            PortActive | PortDown | LidChanged | PkeysChanged | SubnetManagerChanged
            | ClientReregister | GidsChanged => Subject::Port(element as u8),
            CqError => Subject::Cq(element),
            QpFatal | QpInvalidRequest | QpAccessError | Established | SendQueueDrained
            | PathMigrated | PathMigrationFailed | LastReceiveTaken => Subject::Qp(element),
            SrqError | SrqLimitReached => Subject::Srq(element),
            WqFatal => Subject::Wq(element),
        };
        Ok(Self { kind, subject })
    }
}

impl<P: Provider> Context<'_, P> {
    /// Takes the next event, waiting for at most `timeout`. Events need no acknowledgement.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] on an imported context, whose events go to the opener;
    /// [`Error::DeviceGone`] after [`EventKind::DeviceFatal`]; [`Error::Inherited`].
    pub fn next_event(&self, timeout: Duration) -> Result<Option<Event>, Error> {
        let descriptor = (self.event_descriptor())
            .ok_or(Error::Invalid("events go to the context that opened the file"))?;
        // SAFETY: the context keeps the descriptor open.
        unsafe { self.read_event(descriptor, timeout) }?.map(Event::parse).transpose()
    }

    /// For providers: takes an event of type `T` from a descriptor, waiting for at most `timeout`.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceGone`], [`Error::Inherited`] or [`Error::System`].
    ///
    /// # Safety
    ///
    /// `descriptor` came in a reply to this context, and stays open during the call.
    pub unsafe fn read_event<T: Plain>(
        &self,
        descriptor: u32,
        timeout: Duration,
    ) -> Result<Option<T>, Error> {
        // A child would take its parent's events.
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        let mut event = T::new_zeroed();
        // SAFETY: the caller's contract.
        match unsafe { self.backend().read_event(descriptor, event.as_mut_bytes(), timeout) } {
            Ok(arrived) => Ok(arrived.then_some(event)),
            Err(fault) if fault.errno == Errno::EIO => Err(Error::DeviceGone),
            Err(fault) => Err(Error::System { action: "read an event", fault }),
        }
    }
}

#[cfg(all(feature = "linux", target_os = "linux"))]
impl<P: Provider<Backend = crate::linux::Linux>> Context<'_, P> {
    /// For `epoll`: readable while [`next_event`](Self::next_event) has something. An imported
    /// context has none.
    pub fn event_fd(&self) -> Option<crate::linux::BorrowedFd<'_>> {
        // SAFETY: under Linux it is a file descriptor, which the context keeps open.
        let borrow = |fd: u32| unsafe { crate::linux::BorrowedFd::borrow_raw(fd.cast_signed()) };
        self.event_descriptor().map(borrow)
    }
}
