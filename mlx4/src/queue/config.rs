//! How large a queue pair is to be, and the rings that follow from that.

use uverbs::abi::QueryDeviceReply;
use uverbs::{Attachment, Error, QpType};

use super::inline;
use super::ledger::LedgerShape;
use super::ring::Shape;
use crate::abi;
use crate::hw::wqe::{
    CHUNK, ControlSegment, DataSegment, DatagramSegment, MAX_SEND_SIZE, PREFETCH_WINDOW,
    RemoteAddressSegment,
};

/// The size of an entry of a list.
const ENTRY: u32 = size_of::<DataSegment>() as u32;

/// A CQE names its WQE in 16 bits, so a ring cannot tell more requests apart.
pub(super) const MAX_DEPTH: u32 = 1 << 15;

/// How much a queue pair takes at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpLimits {
    /// Outstanding requests on the send queue.
    pub send_depth: u32,
    /// Outstanding receives.
    pub receive_depth: u32,
    /// Pieces in the list of one request on the send queue.
    pub send_pieces: u32,
    /// Pieces in the list of one receive.
    pub receive_pieces: u32,
    /// Bytes of [`Inline`](super::Inline) data in one request.
    pub inline: u32,
    /// Messages of up to this many bytes arrive in the receive ring, which saves the card a write to
    /// another page. If it is not 0, post with [`inline_receiver`](super::Queues::inline_receiver).
    pub inline_receive: u32,
}

impl QpLimits {
    pub(super) const NONE: Self = Self {
        send_depth: 0,
        receive_depth: 0,
        send_pieces: 0,
        receive_pieces: 0,
        inline: 0,
        inline_receive: 0,
    };
}

impl Default for QpLimits {
    /// 64 requests each way, in the smallest WQEs that the card has.
    fn default() -> Self {
        Self { send_depth: 64, receive_depth: 64, send_pieces: 1, receive_pieces: 1, ..Self::NONE }
    }
}

/// What a queue pair is to be.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpConfig {
    /// The least that it must take. [`Queues::limits`](super::Queues::limits) tells what it got.
    pub limits: QpLimits,
    /// Its port, and what its peer may do.
    pub attachment: Attachment,
    /// Where receives complete, if not with the sends.
    pub receive_cq: Option<super::Cq>,
    /// Takes its receives from this queue, and has no queue of its own. They complete where that
    /// queue's do.
    pub shared_receives: Option<super::Srq>,
}

impl QpConfig {
    /// The room that such a queue pair takes on the completion queue that it is created with.
    pub fn completions(&self) -> u32 {
        let QpLimits { send_depth, receive_depth, .. } = self.limits;
        let receives_too = self.receive_cq.is_none() && self.shared_receives.is_none();
        send_depth.saturating_add(if receives_too { receive_depth } else { 0 })
    }
}

/// The rings of a queue pair. They share one buffer, which the kernel divides by the same rules.
pub(super) struct Geometry {
    pub(super) send: LedgerShape,
    pub(super) receive: Option<LedgerShape>,
    pub(super) limits: QpLimits,
}

impl Geometry {
    pub(super) fn new(
        transport: QpType,
        config: &QpConfig,
        device: &QueryDeviceReply,
    ) -> Result<Self, Error> {
        let receives = transport != QpType::XrcSend && config.shared_receives.is_none();
        let wanted = &match config.limits {
            limits if receives => limits,
            limits => QpLimits { receive_depth: 0, receive_pieces: 0, inline_receive: 0, ..limits },
        };
        let header = longest_header(transport);
        let max_depth = device.max_qp_wr.min(MAX_DEPTH);
        let max_pieces = device.max_sge.min(pieces_in(MAX_SEND_SIZE - header));
        let checks = [
            ("the send depth", wanted.send_depth, max_depth),
            ("the receive depth", wanted.receive_depth, max_depth),
            ("the number of send pieces", wanted.send_pieces, max_pieces),
            ("the number of receive pieces", wanted.receive_pieces, max_pieces),
            ("the inline size", wanted.inline, inline::capacity(header, MAX_SEND_SIZE) as u32),
            ("the inline receive size", wanted.inline_receive, max_pieces * ENTRY),
        ];
        for (what, asked, limit) in checks {
            Error::check_limit(what, asked.into(), limit.into())?;
        }

        let list_end = header + wanted.send_pieces.max(1) as usize * size_of::<DataSegment>();
        let stride = list_end
            .max(inline::end(header, wanted.inline as usize))
            .max(CHUNK)
            .next_power_of_two();
        let wqe_size = stride.min(MAX_SEND_SIZE);
        // The slots that the card may prefetch are never posted.
        let headroom = (PREFETCH_WINDOW / stride + 1) as u32;
        let ring = Shape {
            slots: (wanted.send_depth + headroom).next_power_of_two(),
            stride: stride as u32,
        };
        let send =
            LedgerShape { ring, pieces: pieces_in(wqe_size - header).min(max_pieces).max(1) };

        let pieces =
            wanted.receive_pieces.max(wanted.inline_receive.div_ceil(ENTRY)).next_power_of_two();
        let ring =
            Shape { slots: wanted.receive_depth.next_power_of_two(), stride: pieces * ENTRY };
        let receive = receives.then_some(LedgerShape { ring, pieces });

        // The depths stay as asked, so that callers can size their completion queues from them.
        let inline = inline::capacity(header, wqe_size) as u32;
        Ok(Self {
            send,
            receive,
            limits: QpLimits {
                send_pieces: send.pieces,
                receive_pieces: if receives { pieces } else { 0 },
                inline_receive: if wanted.inline_receive == 0 { 0 } else { ring.stride },
                inline,
                ..*wanted
            },
        })
    }

    /// The private request for a queue pair with these rings, at `buf_addr`.
    pub(super) fn describe(&self, buf_addr: u64, db_addr: u64) -> abi::CreateQp {
        abi::CreateQp {
            buf_addr,
            db_addr,
            log_sq_bb_count: self.send.ring.slots.trailing_zeros() as u8,
            log_sq_stride: self.send.ring.stride.trailing_zeros() as u8,
            inl_recv_sz: self.limits.inline_receive,
            ..abi::CreateQp::default()
        }
    }

    /// The bytes that the card uses.
    pub(super) fn ring_bytes(&self) -> usize {
        self.send.ring.bytes() + self.receive.map_or(0, |receive| receive.ring.bytes())
    }

    /// Where the send and the receive ring start: the one with the larger stride goes first.
    pub(super) fn ring_offsets(&self) -> (usize, usize) {
        match self.receive {
            Some(LedgerShape { ring, .. }) if ring.stride > self.send.ring.stride => {
                (ring.bytes(), 0)
            }
            _ => (0, self.send.ring.bytes()),
        }
    }
}

/// The most bytes that come before the data of a request with a list.
#[inline(always)]
fn longest_header(transport: QpType) -> usize {
    size_of::<ControlSegment>()
        + match transport {
            QpType::Datagram => size_of::<DatagramSegment>(),
            QpType::RawPacket => 0,
            _ => size_of::<RemoteAddressSegment>(),
        }
}

/// The chunks after the first that nearly every request takes. A datagram's data starts in the second.
#[inline(always)]
pub(super) fn usual_chunks(transport: QpType) -> u8 {
    (longest_header(transport) / CHUNK) as u8
}

fn pieces_in(bytes: usize) -> u32 {
    (bytes / size_of::<DataSegment>()) as u32
}
