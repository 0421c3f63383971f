//! Queue pair contexts.

use zerocopy::{FromBytes, IntoBytes};

use super::icm::BufferPages;
use super::steering::RssContext;
use super::{U16, U32, U64};

/// In the input modifier of `Rts2SqdQp`: raise an event when the queue has drained.
pub const NOTIFY_DRAINED: u32 = 1 << 31;
/// The opcode modifier of `ToResetQp` that works from any state and has no mailbox.
pub const RESET_DIRECTLY: u8 = 2;
/// Set in the number of a receiving XRC QP, so that its CQEs show that they name an SRQ.
pub const XRC_QPN: u32 = 1 << 23;
/// What the card adds to a verbs rate.
pub const RATE_OFFSET: u8 = 5;

codes! {
    /// The state of a QP.
    QpState: u8 {
        /// Not in use.
        Reset = 0,
        /// Receives can be posted.
        Init = 1,
        /// Ready to receive.
        ReadyToReceive = 2,
        /// Ready to send.
        ReadyToSend = 3,
        /// The send queue failed, on an unreliable transport.
        SendQueueError = 4,
        /// The send queue is drained.
        SendQueueDrained = 5,
        /// Every WQE is flushed.
        Error = 6,
        /// The send queue is draining.
        SendQueueDraining = 7,
    }

    /// The transport of a QP.
    Service: u8 {
        /// Reliable connection.
        Rc = 0,
        /// Unreliable connection.
        Uc = 1,
        /// Unreliable datagram.
        Ud = 3,
        /// Extended reliable connection.
        Xrc = 6,
        /// Software builds the headers: QP0, QP1 and raw Ethernet.
        Raw = 7,
    }
}

flags! {
    /// The fields that a transition changes beyond those it always takes.
    OptionalParameters: u32 {
        /// The alternate path.
        const ALTERNATE_PATH = 1 << 0;
        /// [`RemoteAccess::READ`].
        const REMOTE_READ = 1 << 1;
        /// [`RemoteAccess::ATOMIC`].
        const REMOTE_ATOMIC = 1 << 2;
        /// [`RemoteAccess::WRITE`].
        const REMOTE_WRITE = 1 << 3;
        /// The P_Key index.
        const PKEY_INDEX = 1 << 4;
        /// The Q_Key.
        const QKEY = 1 << 5;
        /// `min_rnr_timer`.
        const RNR_TIMER = 1 << 6;
        /// The primary path.
        const PRIMARY_PATH = 1 << 7;
        /// `log_requester_reads`.
        const REQUESTER_READS = 1 << 8;
        /// `log_responder_reads`.
        const RESPONDER_READS = 1 << 9;
        /// The path migration state.
        const MIGRATION_STATE = 1 << 10;
        /// `retry_count`.
        const RETRY_COUNT = 1 << 12;
        /// `rnr_retry`.
        const RNR_RETRY = 1 << 13;
        /// The primary path's timeout.
        const ACK_TIMEOUT = 1 << 14;
        /// The primary path's port and service level.
        const SCHEDULE_QUEUE = 1 << 16;
        /// The traffic counter.
        const COUNTER_INDEX = 1 << 20;
    }

    /// What a QP lets its peer do.
    RemoteAccess: u8 {
        /// Atomics.
        const ATOMIC = 1 << 0;
        /// RDMA writes.
        const WRITE = 1 << 1;
        /// RDMA reads.
        const READ = 1 << 2;
    }
}

layout! {
    /// The path to a QP's peer.
    Path[0x2c] {
        /// Whether packets get a VLAN tag, and loopback filtering.
        0x00 => flags: u8,
        /// VLAN and loopback filtering.
        0x01 => control: u8,
        _reserved0[1],
        /// The index in the port's P_Key table.
        0x03 => pkey_index: u8,
        /// The traffic counter.
        0x04 => counter_index: u8,
        /// Whether there is a GRH, and the source path bits or the index of the source MAC.
        0x05 => grh_source: u8,
        /// The destination LID.
        0x06 => dlid: U16,
        /// The timeout and the link layer.
        0x08 => timeout_link: u8,
        /// The source GID's index.
        0x09 => gid_index: u8,
        /// 0 for the port's rate, else the verbs rate plus 5.
        0x0a => static_rate: u8,
        /// The GRH's hop limit.
        0x0b => hop_limit: u8,
        /// The GRH's traffic class, from bit 20, and flow label.
        0x0c => class_flow: U32,
        /// The destination GID.
        0x10 => dgid: [u8; 16],
        /// [`Self::DEFAULT_SCHEDULE`], the port and the service level.
        0x20 => schedule_queue: u8,
        /// The index in the port's VLAN table.
        0x21 => vlan_index: u8,
        /// Which Ethernet fields the card overrides.
        0x22 => force: u8,
        _reserved1[3],
        /// The destination MAC.
        0x26 => dmac: [u8; 6],
    }

    /// A queue pair. The methods unpack the fields that hold several values.
    QpContext[0xf8] {
        /// The state, the service and the migration state.
        0x00 => flags: U32,
        /// The protection domain.
        0x04 => pd: U32,
        /// The path MTU and the longest message.
        0x08 => mtu_message: u8,
        /// The receive queue's size and stride.
        0x09 => rq: u8,
        /// The send queue's size and stride.
        0x0a => sq: u8,
        /// Whether the reserved L_Key may be used, and the RoCE version.
        0x0b => privileges: u8,
        /// The UAR whose doorbell starts the send queue.
        0x0c => uar: U32,
        /// This QP's number.
        0x10 => local_qpn: U32,
        /// The peer's number.
        0x14 => remote_qpn: U32,
        /// The path in use.
        0x18 => path: Path,
        /// The path to migrate to.
        0x44 => alternate_path: Path,
        /// The requester's parameters.
        0x70 => requester: U32,
        _reserved0[4],
        /// The next packet sequence number to send.
        0x78 => send_psn: U32,
        /// The send queue's CQ.
        0x7c => send_cqn: U32,
        _reserved1[16],
        /// The responder's parameters.
        0x90 => responder: U32,
        /// The RNR timer and the next packet sequence number to expect.
        0x94 => rnr_psn: U32,
        /// XRC: the domain.
        0x98 => xrcd: U32,
        /// The receive queue's CQ.
        0x9c => receive_cqn: U32,
        /// The bus address of the [`ReceiveRecord`](super::uar::ReceiveRecord), or 0.
        0xa0 => record_address: U64,
        /// The Q_Key.
        0xa8 => qkey: U32,
        /// The SRQ, if there is one.
        0xac => srq: U32,
        _reserved2[4],
        /// The receive WQEs consumed.
        0xb4 => rq_counter: U16,
        /// The send queue's slots consumed.
        0xb6 => sq_counter: U16,
        _reserved3[8],
        /// Options of the receive side.
        0xc0 => receive_options: U32,
        _reserved4[4],
        /// One buffer for both queues. The larger stride goes first, the send queue on a tie.
        0xc8 => pages: BufferPages,
        _reserved5[40],
    }

    /// The input of a transition and the output of `QueryQp`.
    QpMailbox[0x100] {
        /// [`OptionalParameters`].
        0x0 => optional: U32,
        _reserved[4],
        /// The context. A transition reads only some fields.
        0x8 => context: QpContext,
    }
}

bit_fields! {
    Path {
        /// Whether packets get the tag at `vlan_index`.
        has_vlan, set_has_vlan: bool = flags[6..7];
        /// Whether packets carry a GRH.
        has_grh, set_has_grh: bool = grh_source[7..8];
        /// The source path bits. On Ethernet, the index in the port's MAC table.
        source, set_source: u8 = grh_source[0..7];
        /// How long to wait for an ACK: 4.096 µs times 2 to this power, or for ever if 0.
        timeout, set_timeout: u8 = timeout_link[3..8];
        /// Whether the port is an Ethernet port.
        is_ethernet, set_is_ethernet: bool = timeout_link[0..1];
        /// The GRH's traffic class.
        traffic_class, set_traffic_class: u8 = class_flow[20..28];
        /// The GRH's flow label.
        flow_label, set_flow_label: u32 = class_flow[0..20];
        /// The port, from 0.
        port_index, set_port_index: u8 = schedule_queue[6..7];
        /// The InfiniBand service level. Ethernet keeps its priority in the top three bits.
        service_level, set_service_level: u8 = schedule_queue[2..6];
        /// Whether the card puts the path's priority in the VLAN tag.
        force_priority, set_force_priority: bool = force[6..7];
        /// Whether the card puts the path's VLAN in the tag.
        force_vlan, set_force_vlan: bool = force[3..4];
    }

    QpContext {
        /// A [`QpState`].
        state, set_state: u8 = flags[28..32];
        /// A [`Service`].
        service, set_service: u8 = flags[16..20];
        /// Whether the QP only spreads frames over others: see [`Self::rss`].
        is_rss, set_is_rss: bool = flags[13..14];
        /// [`Self::MIGRATED`], unless an alternate path is being armed.
        migration_state, set_migration_state: u8 = flags[11..13];
        /// The path MTU is 128 times 2 to this power. 7 on raw Ethernet.
        mtu, set_mtu: u8 = mtu_message[5..8];
        /// log2 of the longest message.
        log_max_message, set_log_max_message: u8 = mtu_message[0..5];
        /// log2 of the receive queue's slots.
        log_rq_size, set_log_rq_size: u8 = rq[3..7];
        /// log2 of a receive slot's size, less 4.
        log_rq_stride, set_log_rq_stride: u8 = rq[0..3];
        /// Whether the card reads no further than the WQE that it executes.
        no_prefetch, set_no_prefetch: bool = sq[7..8];
        /// log2 of the send queue's slots.
        log_sq_size, set_log_sq_size: u8 = sq[3..7];
        /// log2 of a send slot's size, less 4.
        log_sq_stride, set_log_sq_stride: u8 = sq[0..3];
        /// Whether WQEs may use the reserved L_Key.
        reserved_lkey, set_reserved_lkey: bool = privileges[4..5];
        /// log2 of the packets between requests for an ACK.
        log_ack_frequency, set_log_ack_frequency: u8 = requester[28..32];
        /// log2 of the reads and atomics that the QP issues at once.
        log_requester_reads, set_log_requester_reads: u8 = requester[21..24];
        /// How often to retry after a timeout.
        retry_count, set_retry_count: u8 = requester[16..19];
        /// How often to retry when the peer has no receive. 7 is for ever.
        rnr_retry, set_rnr_retry: u8 = requester[13..16];
        /// Whether WQEs may fast-register.
        fast_register, set_fast_register: bool = requester[11..12];
        /// log2 of the reads and atomics that the QP answers at once.
        log_responder_reads, set_log_responder_reads: u8 = responder[21..24];
        /// What the peer may do.
        remote_access, set_remote_access: RemoteAccess = responder[13..16];
        /// Whether ACKs carry no credits, as they must with an SRQ.
        no_credits, set_no_credits: bool = responder[4..5];
        /// How long a peer should wait when there is no receive, as InfiniBand encodes it.
        min_rnr_timer, set_min_rnr_timer: u8 = rnr_psn[24..29];
        /// The next packet sequence number to expect.
        receive_psn, set_receive_psn: u32 = rnr_psn[0..24];
        /// Whether receives come from an SRQ.
        has_srq, set_has_srq: bool = srq[24..25];
        /// That SRQ's number.
        srqn, set_srqn: u32 = srq[0..24];
        /// Whether received frames keep their VLAN tag.
        keep_vlan, set_keep_vlan: bool = receive_options[30..31];
        /// Whether received frames keep their FCS.
        keep_fcs, set_keep_fcs: bool = receive_options[29..30];
        /// Whether a short message is written into its receive WQE, not its buffers.
        inline_receive, set_inline_receive: bool = receive_options[25..26];
    }

    QpMailbox {
        /// The fields that the transition changes beyond those it always takes.
        optional_parameters, set_optional_parameters: OptionalParameters = optional[0..32];
    }
}

impl Path {
    /// The `schedule_queue` of an ordinary QP on port 1, at service level 0.
    pub const DEFAULT_SCHEDULE: u8 = 0x83;
}

impl QpContext {
    /// The migration state of a QP with no alternate path.
    pub const MIGRATED: u8 = 3;
    /// An RSS QP has no use for the end of its path and what follows it.
    const RSS_OFFSET: usize = 0x3c;

    /// The settings of an RSS QP.
    pub fn rss(&self) -> Option<&RssContext> {
        let bytes = self.as_bytes().get(Self::RSS_OFFSET..).filter(|_| self.is_rss())?;
        Some(RssContext::ref_from_prefix(bytes).ok()?.0)
    }

    /// Makes this an RSS QP.
    pub fn set_rss(&mut self, rss: &RssContext) {
        self.set_is_rss(true);
        let place = self.as_mut_bytes().iter_mut().skip(Self::RSS_OFFSET);
        place.zip(rss.as_bytes()).for_each(|(to, from)| *to = *from);
    }
}
