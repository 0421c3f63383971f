//! The events that wait on each descriptor, kept in the slots of the objects that they are about.
//!
//! A file's descriptor is its handle, and so is a completion channel's. An object has one bit for
//! each kind of event, so nothing can overflow: a repeat merges with the event that still waits.

use uverbs::abi::{AsyncEvent, CompletionEvent};
use uverbs::{Errno, EventKind, Fault};
use zerocopy::IntoBytes;

use super::{CardSlot, Kind, Object, Table};
use crate::hw::eq::{Eqe, EventType, PortChange};
use crate::hw::qp::XRC_QPN;
use crate::native::list::{Field, Link, List, NONE};

/// The bits from here on are a file's, two for each port: it went down, and it became active.
const FIRST_PORT_BIT: u32 = 24;

/// A slot's part in this.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mail {
    /// What the object's events name it by.
    tag: u64,
    /// Of a file or a channel: the objects with events for it, oldest first.
    inbox: List,
    completion: Waiting,
    asynchronous: Waiting,
}

#[derive(Clone, Copy, Debug)]
struct Waiting {
    events: u32,
    descriptor: u32,
    link: Link,
}

impl Mail {
    pub(super) const NONE: Self = {
        let nothing = Waiting { events: 0, descriptor: NONE, link: Link::DETACHED };
        Self { tag: 0, inbox: List::EMPTY, completion: nothing, asynchronous: nothing }
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    Completion,
    Asynchronous,
}

impl Stream {
    fn of(self, slot: &mut CardSlot) -> &mut Waiting {
        match self {
            Self::Completion => &mut slot.mail.completion,
            Self::Asynchronous => &mut slot.mail.asynchronous,
        }
    }

    fn link(self) -> Field {
        match self {
            Self::Completion => |slot| &mut slot.mail.completion.link,
            Self::Asynchronous => |slot| &mut slot.mail.asynchronous.link,
        }
    }
}

impl Table {
    pub(in crate::native) fn set_tag(&mut self, handle: u32, tag: u64) {
        if let Some(slot) = self.slots.get_mut(handle as usize) {
            slot.mail.tag = tag;
        }
    }

    /// Passes one of the card's events to whoever has its object.
    pub(in crate::native) fn deliver(&mut self, eqe: &Eqe) {
        use {EventKind as To, EventType as From};
        let (kind, event) = match EventType::from_raw(eqe.event_type) {
            Some(From::Completion) => return self.notify(self.handle(Kind::Cq, eqe.number())),
            Some(From::PortChange) => return self.report_port(eqe),
            Some(From::CqError) => (Kind::Cq, To::CqError),
            Some(From::SrqError) => (Kind::Srq, To::SrqError),
            Some(From::SrqLimitReached) => (Kind::Srq, To::SrqLimitReached),
            Some(From::PathMigrated) => (Kind::Qp, To::PathMigrated),
            Some(From::PathMigrationFailed) => (Kind::Qp, To::PathMigrationFailed),
            Some(From::Established) => (Kind::Qp, To::Established),
            Some(From::SendQueueDrained) => (Kind::Qp, To::SendQueueDrained),
            Some(From::QpFatal) => (Kind::Qp, To::QpFatal),
            Some(From::QpInvalidRequest) => (Kind::Qp, To::QpInvalidRequest),
            Some(From::QpAccessError) => (Kind::Qp, To::QpAccessError),
            Some(From::LastReceiveTaken) => (Kind::Qp, To::LastReceiveTaken),
            Some(From::DeviceFatal | From::Command) | None => return,
        };
        let number = if kind == Kind::Qp { eqe.number() & !XRC_QPN } else { eqe.number() };
        let handle = self.handle(kind, number);
        if self.owner(handle) != NONE {
            return self.report(self.owner(handle), handle, event);
        }
        for reference in self.handles(Kind::Extra) {
            if matches!(self.peek(reference), Object::Reference(it) if it.target == handle) {
                self.report(self.owner(reference), reference, event);
            }
        }
    }

    pub(in crate::native) fn report(&mut self, file: u32, handle: u32, event: EventKind) {
        self.change_events(Stream::Asynchronous, file, handle, |events| events | 1 << event as u32);
    }

    fn notify(&mut self, cq: u32) {
        if let Object::Cq(queue) = self.peek(cq) {
            self.change_events(Stream::Completion, queue.channel, cq, |_| 1);
        }
    }

    fn report_port(&mut self, eqe: &Eqe) {
        let down = 1 << (FIRST_PORT_BIT + 2 * u32::from(eqe.port() == 2));
        let active = down << 1;
        // Lower bits are read first, and what is read last must be the present state.
        let (add, remove) = match PortChange::from_raw(eqe.subtype) {
            Some(PortChange::Down) => (down, active),
            _ => (active, 0),
        };
        for file in self.handles(Kind::File) {
            self.change_events(Stream::Asynchronous, file, file, |events| events & !remove | add);
        }
    }

    /// Fills `event` with the oldest that waits on a descriptor of `file`, if there is one.
    pub(in crate::native) fn take_event(
        &mut self,
        file: u32,
        descriptor: u32,
        event: &mut [u8],
    ) -> Result<bool, Fault> {
        let stream = if descriptor == file {
            Stream::Asynchronous
        } else {
            self.find(file, descriptor, Kind::Channel).map_err(|_| Errno::EBADF)?;
            Stream::Completion
        };
        let slots = &mut *self.slots;
        let handle = slots.get(descriptor as usize).map_or(NONE, |slot| slot.mail.inbox.first);
        let Some(slot) = slots.get_mut(handle as usize) else { return Ok(false) };
        let (tag, bit) = (slot.mail.tag, stream.of(slot).events.trailing_zeros());
        let written = match (stream, bit.checked_sub(FIRST_PORT_BIT)) {
            (Stream::Completion, _) => {
                CompletionEvent { cq_handle: tag }.write_to_prefix(event).ok()
            }
            (Stream::Asynchronous, port_bit) => {
                let (element, event_type) = port_bit.map_or((tag, bit), |bit| {
                    let kind =
                        if bit % 2 == 0 { EventKind::PortDown } else { EventKind::PortActive };
                    (u64::from(bit / 2 + 1), kind as u32)
                });
                AsyncEvent { element, event_type, reserved: 0 }.write_to_prefix(event).ok()
            }
        };
        written.ok_or(Errno::EINVAL)?;
        self.change_events(stream, descriptor, handle, |events| events & events.wrapping_sub(1));
        Ok(true)
    }

    /// Drops the events of an object that is going, as Linux does.
    pub(super) fn withdraw_events(&mut self, handle: u32) {
        for stream in [Stream::Completion, Stream::Asynchronous] {
            if let Some(slot) = self.slots.get_mut(handle as usize) {
                let descriptor = stream.of(slot).descriptor;
                self.change_events(stream, descriptor, handle, |_| 0);
            }
        }
        self.set_tag(handle, 0);
    }

    /// An object is in its descriptor's inbox exactly while it has events.
    fn change_events(
        &mut self,
        stream: Stream,
        descriptor: u32,
        handle: u32,
        change: impl FnOnce(u32) -> u32,
    ) {
        if !matches!(self.peek(descriptor), Object::File(_) | Object::Channel) {
            return;
        }
        let slots = &mut *self.slots;
        let mut inbox = slots.get(descriptor as usize).map_or(List::EMPTY, |slot| slot.mail.inbox);
        let Some(waiting) = slots.get_mut(handle as usize).map(|slot| stream.of(slot)) else {
            return;
        };
        let before = waiting.events;
        (waiting.events, waiting.descriptor) = (change(before), descriptor);
        match (before, waiting.events) {
            (0, 1..) => inbox.push_back(slots, stream.link(), handle),
            (1.., 0) => inbox.remove(slots, stream.link(), handle),
            _ => {}
        }
        if let Some(slot) = slots.get_mut(descriptor as usize) {
            slot.mail.inbox = inbox;
        }
    }
}
