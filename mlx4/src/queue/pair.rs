//! What an owner keeps of a queue pair.

use core::ptr::NonNull;

use uverbs::sys::{Pages, Syscalls};
use uverbs::{Error, Hold, PostError, QpControl, QpState};

use super::completion::Discard;
use super::ledger::Ledger;
use super::multicast::MembershipId;
use super::ring::Ring;
use super::{Completion, Cq, QpId, QpLimits, Srq, XrcDomain, receive, stamp};
use crate::Context;
use crate::hw::uar;

/// What the data path reads comes first.
#[repr(C)]
pub(super) struct QueuePair {
    pub(super) number: u32,
    /// What rings its doorbell, big-endian.
    pub(super) doorbell: u32,
    /// The [id](uverbs::Context::id) of its context.
    pub(super) context: usize,
    pub(super) send: Ledger,
    pub(super) inline: u32,
    /// The big-endian head of the receive queue. The card reads it only if there is such a queue.
    pub(super) record: NonNull<u32>,
    pub(super) receive: Ledger,
    pub(super) shared: Option<Srq>,
    /// XRC only: the number of the shared receive queue that the current sender's requests go to.
    pub(super) remote_srq: Option<u32>,
    pub(super) send_ring: Ring,
    /// The rings, and after them, on pages that the card is not given, the ledgers.
    pub(super) pages: Option<Pages>,
    pub(super) control: QpControl,
    pub(super) limits: QpLimits,
    pub(super) pd_number: u32,
    /// The first of its multicast groups.
    pub(super) groups: Option<MembershipId>,
    /// How many completions it can have waiting on its send and on its receive CQ.
    pub(super) reserved: Option<[(Cq, u32); 2]>,
    pub(super) parent: Parent,
}

/// What a queue pair keeps alive.
pub(super) enum Parent {
    Pd(Hold),
    Domain(XrcDomain),
}

/// Where a queue pair's completions can be waiting.
#[derive(Clone, Copy)]
pub(super) struct Traces {
    pub(super) number: u32,
    pub(super) cqs: [Option<Cq>; 2],
    pub(super) shared: Option<Srq>,
}

impl QueuePair {
    /// `record` is that of its slot.
    pub(super) fn without_rings(control: QpControl, record: NonNull<u32>, parent: Parent) -> Self {
        Self {
            number: control.number(),
            doorbell: uar::send_doorbell(control.number()).to_be(),
            context: control.context_id(),
            send: Ledger::ABSENT,
            inline: 0,
            record,
            receive: Ledger::ABSENT,
            shared: None,
            remote_srq: None,
            send_ring: Ring::ABSENT,
            pages: None,
            control,
            limits: QpLimits::NONE,
            pd_number: 0,
            groups: None,
            reserved: None,
            parent,
        }
    }

    pub(super) fn traces(&self) -> Traces {
        let cqs = self.reserved.map_or([None; 2], |reserved| reserved.map(|(cq, _)| Some(cq)));
        Traces { number: self.number, cqs, shared: self.shared }
    }

    /// Discards the requests of both its queues.
    ///
    /// # Safety
    ///
    /// The card has let go of it. See [`Ledger`].
    pub(super) unsafe fn drain<'c>(&mut self, qp: QpId, discard: Discard<'_, 'c>) {
        for (queue, is_send) in [(&mut self.send, true), (&mut self.receive, false)] {
            while queue.outstanding() != 0 {
                // SAFETY: the caller's contract, and a request is outstanding.
                discard(Completion::discarded(unsafe { queue.retire(false) }, qp, is_send));
            }
        }
    }

    /// Takes it out of reset, on empty rings.
    ///
    /// # Safety
    ///
    /// It is in reset, and holds no request.
    pub(super) unsafe fn start<S: Syscalls>(
        &mut self,
        context: &Context<'_, S>,
    ) -> Result<(), Error> {
        self.send.rewind(0);
        self.receive.rewind(if self.limits.inline_receive == 0 {
            self.limits.receive_depth
        } else {
            0
        });
        // SAFETY: the caller's contract.
        unsafe {
            receive::announce(self.record, 0);
            if self.pages.is_some() {
                stamp::disown_all(self.send_ring);
            }
        }
        self.control.init(context)?;
        if self.control.state() == QpState::ReadyToSend {
            self.send.set_depth(self.limits.send_depth);
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn why_no_send(&self) -> PostError {
        let is_open = self.send.depth() != 0 || self.control.state() == QpState::ReadyToSend;
        if is_open { PostError::Full } else { PostError::NotConnected }
    }

    #[inline(always)]
    pub(super) fn why_no_receive(&self) -> PostError {
        let is_plain = self.shared.is_none() && self.limits.inline_receive == 0;
        if is_plain { PostError::Full } else { PostError::WrongReceiver }
    }
}
