//! The requests that are in flight, and the checks on each as it ends.

use std::collections::{BTreeMap, BTreeSet};

use mlx4::sys::Syscalls;
use mlx4::{Buffer, Completion, QpId};

use super::{Trust, Workload};

/// What a request is for.
pub(super) enum Goal {
    /// To send the message with this number.
    Send { message: u64, reliably: bool },
    /// To take a message, which starts after `skip` bytes.
    Receive { skip: usize },
    /// To leave `new` at `offset` of a target, and perhaps to fetch what was there.
    Access { target: usize, offset: usize, new: Vec<u8>, fetches: bool },
    /// To prepare a key for the request behind it.
    Key,
}

pub(super) struct Flight {
    /// `None` for a shared receive.
    qp: Option<QpId>,
    goal: Goal,
    /// The buffers that are to come back, in order.
    buffers: Vec<u64>,
    landed: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Flights {
    by_id: BTreeMap<u64, Flight>,
    /// The pool's buffers that are posted.
    posted: BTreeSet<u64>,
    /// The messages that were sent and have not arrived. Each holds its number.
    pub(super) messages: BTreeMap<u64, Vec<u8>>,
    last_id: u64,
}

/// What tells a buffer from others, however it is cut.
fn identity(buffer: &Buffer<'_>) -> u64 {
    buffer.iova() + buffer.capacity() as u64
}

impl Flights {
    pub(super) fn new_number(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Records a request that is about to be posted, and returns its id.
    pub(super) fn launch(&mut self, qp: Option<QpId>, goal: Goal, buffers: &[Buffer<'_>]) -> u64 {
        let buffers = Vec::from_iter(buffers.iter().map(identity));
        if !matches!(goal, Goal::Key) {
            assert!(buffers.iter().all(|&end| self.posted.insert(end)), "a buffer has two owners");
        }
        self.last_id += 1;
        self.by_id.insert(self.last_id, Flight { qp, goal, buffers, landed: Vec::new() });
        self.last_id
    }
}

impl<'c, S: Syscalls> Workload<'c, S> {
    pub(super) fn complete(&mut self, completion: Completion<'c>) {
        // Whatever the CQE holds, it can be asked about.
        let _ = (completion.source(), completion.immediate(), completion.timestamp());
        let done = completion.done();
        if done.is_err() && self.give_up_on(completion.qp()) {
            assert!(self.trust != Trust::Full, "a request failed for no reason: {completion:?}");
        }
        self.take_back(completion);
    }

    /// Takes the requests of a queue that is gone, and ends whatever else was posted on it.
    pub(super) fn cut_off(&mut self, qp: Option<QpId>, discarded: Vec<Completion<'c>>) {
        discarded.into_iter().for_each(|completion| self.take_back(completion));
        let rest = Vec::from_iter(self.flights.by_id.extract_if(.., |_, flight| flight.qp == qp));
        for (id, flight) in rest {
            assert!(flight.buffers.is_empty(), "request {id} never returned a buffer");
            self.land(flight, false);
        }
    }

    pub(super) fn take_back(&mut self, mut completion: Completion<'c>) {
        let (id, mut buffers) = (completion.id, Vec::from_iter(completion.take_buffer()));
        if let Some(mut list) = completion.take_list() {
            buffers.extend(list.drain());
            self.spare_lists.push(list);
        }
        let Some(mut flight) = self.flights.by_id.remove(&id) else {
            assert!(buffers.is_empty(), "request {id} returned a buffer after its end");
            assert!(self.trust == Trust::None, "request {id} ended twice");
            return;
        };
        assert_eq!(Vec::from_iter(buffers.iter().map(identity)), flight.buffers, "request {id}");
        for buffer in buffers.into_iter().filter(|_| !matches!(flight.goal, Goal::Key)) {
            assert!(self.flights.posted.remove(&identity(&buffer)), "a buffer came back twice");
            assert!(buffer.len() <= buffer.capacity());
            flight.landed.extend(buffer.bytes().unwrap());
        }
        self.land(flight, completion.done().is_ok());
    }

    /// Checks a message that has arrived, and has its number at this offset.
    pub(super) fn check_message(&mut self, message: &[u8], number_at: usize) {
        let number = u64::from_ne_bytes(*message[number_at..].first_chunk().unwrap());
        let sent = self.flights.messages.remove(&number);
        assert_eq!(sent.as_deref(), Some(message), "a message changed, or came twice");
        self.counts.bytes_checked += message.len() as u64;
    }

    fn land(&mut self, Flight { qp, goal, landed, .. }: Flight, succeeded: bool) {
        *if succeeded { &mut self.counts.requests } else { &mut self.counts.failed_requests } += 1;
        match goal {
            Goal::Access { target, offset, new, fetches } => {
                let fetched = (fetches && succeeded).then_some(&landed[..]);
                self.end_access(target, offset, &new, succeeded, fetched);
            }
            _ if self.trust == Trust::None || !succeeded => {}
            Goal::Receive { skip } => self.check_message(&landed[skip..], 0),
            // The model completes a receive before its send, and both share a queue here.
            Goal::Send { message, reliably: true } => {
                let works =
                    self.links.iter().flatten().any(|link| link.ends[0] == qp && link.works());
                assert!(!works || !self.flights.messages.contains_key(&message), "a lost message");
            }
            Goal::Send { .. } | Goal::Key => {}
        }
    }
}
