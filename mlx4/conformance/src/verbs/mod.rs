//! The cases for the rest of the verbs: every transport and opcode, states, sharing and events.

mod completions;
mod datagrams;
mod multicast;
mod opcodes;
mod ports;
mod shared;
mod states;
mod xrc;

use core::ops::{Deref, DerefMut};
use core::time::Duration;

use mlx4::{
    Completion, Connected, Cq, CqConfig, Datagram, Destination, Done, Mlx4, Qp, QpConfig, QpId,
    QpLimits, QueueSlot, Queues, Transport,
};
use uverbs::sys::Syscalls;
use uverbs::{ConnectOptions, Error, EventKind, Subject};

use crate::loopback::{PATIENCE, connect};
use crate::{Case, Mlx4Driver, Outcome};

type Bench<'c, S> = crate::bench::Bench<'c, Mlx4<S>>;

/// How long a case waits for something that must not happen.
const A_WHILE: Duration = Duration::from_millis(20);

pub(crate) fn cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    case_list![Mlx4Driver, S;
        opcodes: [
            immediate_data_on_both_connections,
            atomics_fetch_the_old_value,
            a_fence_waits_for_a_read,
            impossible_reads_and_atomics_are_refused,
            short_messages_arrive_inline,
        ],
        datagrams: [
            a_datagram_can_be_answered,
            every_size_up_to_the_mtu,
            a_wrong_qkey_is_dropped,
            a_failed_send_can_be_resumed,
        ],
        multicast: [a_group_reaches_its_members, groups_come_and_go],
        states: [
            a_query_shows_the_connection,
            a_flush_returns_every_buffer,
            a_reset_queue_pair_is_as_new,
            a_paused_queue_pair_holds_requests,
            changes_follow_the_state,
            retries_run_out,
            a_responder_reports_events,
        ],
        shared: [
            receives_are_shared_and_recycled,
            a_limit_raises_one_event,
            a_queue_pair_leaves_without_losing_buffers,
            a_shared_queue_cannot_overbook,
        ],
        xrc: [one_connection_reaches_every_queue, a_queue_pair_lives_while_it_is_open],
        completions: [
            a_resize_keeps_what_waits,
            a_queue_shrinks_below_what_it_has_seen,
            an_armed_queue_notifies_once,
            moderation_holds_a_notification_back,
            timestamps_follow_the_clock,
        ],
        ports: [each_active_port_carries_traffic],
    ]
}

fn slots() -> [QueueSlot; 24] {
    [const { QueueSlot::new() }; _]
}

/// Eight requests each way, with room for short lists and inline messages.
fn small() -> QpConfig {
    let limits = QpLimits {
        send_depth: 8,
        receive_depth: 8,
        receive_pieces: 2,
        inline: 16,
        ..QpLimits::default()
    };
    QpConfig { limits, ..QpConfig::default() }
}

/// An owner whose sends complete on one queue, and whose receives on another.
struct Lab<'b, 'c, S: Syscalls> {
    bench: &'b Bench<'c, S>,
    queues: Queues<'c, S>,
    sends: Cq,
    receives: Cq,
}

impl<'b, 'c, S: Syscalls> Lab<'b, 'c, S> {
    fn new(bench: &'b Bench<'c, S>, slots: &'c mut [QueueSlot]) -> Outcome<Self> {
        Self::with(bench, slots, &CqConfig { capacity: 63, ..CqConfig::default() })
    }

    /// `config` is that of the queue for receives.
    fn with(
        bench: &'b Bench<'c, S>,
        slots: &'c mut [QueueSlot],
        config: &CqConfig,
    ) -> Outcome<Self> {
        let mut queues = Queues::new(bench.context, slots)?;
        let (sends, receives) = (queues.create_cq(63)?, queues.create_cq_with(config)?);
        Ok(Self { bench, queues, sends, receives })
    }

    fn qp<T: Transport>(&mut self, config: QpConfig) -> Result<Qp<T>, Error> {
        let config = QpConfig { receive_cq: Some(self.receives), ..config };
        self.queues.create_qp_of(&self.bench.pd, self.sends, &config)
    }

    fn couple(&mut self, one: Qp<impl Connected>, other: Qp<impl Connected>) -> Result<(), Error> {
        connect(&mut self.queues, one, other)
    }

    /// A [`small`] queue pair, and one of `config` that it is connected to.
    fn pair<T: Connected>(&mut self, config: QpConfig) -> Result<(Qp<T>, Qp<T>), Error> {
        let near = self.qp(QpConfig { attachment: config.attachment, ..small() })?;
        let far = self.qp(config)?;
        self.couple(near, far).map(|()| (near, far))
    }

    fn way(&self, from: Qp<Datagram>, to: Qp<Datagram>) -> Result<Destination, Error> {
        self.destination(from, &self.endpoint(to)?, &ConnectOptions::default())
    }

    /// What the next send did.
    fn sent(&mut self) -> Result<Done, Error> {
        Ok(self.queues.wait(self.sends, PATIENCE)?.done()?)
    }

    fn received(&mut self) -> Result<Completion<'c>, Error> {
        self.queues.wait(self.receives, PATIENCE)
    }

    fn stays_empty(&mut self, cq: Cq) -> bool {
        matches!(self.queues.wait(cq, A_WHILE), Err(Error::TimedOut(_)))
    }

    /// What the next event of this kind is about. Those of other kinds are passed over.
    fn event(&self, kind: EventKind) -> Outcome<Subject> {
        loop {
            let event = some!(self.bench.context.next_event(PATIENCE)?);
            if event.kind == kind {
                return Ok(event.subject);
            }
        }
    }

    fn qp_event(&self, kind: EventKind) -> Outcome<QpId> {
        Ok(some!(QpId::of(self.event(kind)?)))
    }
}

impl<'c, S: Syscalls> Deref for Lab<'_, 'c, S> {
    type Target = Queues<'c, S>;

    fn deref(&self) -> &Self::Target {
        &self.queues
    }
}

impl<S: Syscalls> DerefMut for Lab<'_, '_, S> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.queues
    }
}
