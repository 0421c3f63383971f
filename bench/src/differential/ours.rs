//! Our side: the same requests through `mlx4`, and its completions in libibverbs' terms.

use mlx4::{
    Acknowledged, ConnectOptions, Connected, Cq, Datagram, Destination, Done, Endpoint, Error, Gid,
    Inline, Payload, Pd, PostError, Qp, QpConfig, QpId, QpLimits, QpType, QueueSlot, Queues,
    Reliable, RemoteRegion, Requester, Sender, Sge, Srq, SrqConfig, Unreliable, Work, WorkStatus,
    XrcSend,
};

use super::peer::{FENCE, INLINE, Opcode, Outcome, Request, SIGNALED, SOLICITED, Setup};
use crate::tap::Tap;

/// `enum ibv_wc_flags`.
const GRH: u32 = 1 << 0;
const WITH_IMM: u32 = 1 << 1;
const WITH_INV: u32 = 1 << 3;

enum Link {
    Reliable(Qp<Reliable>),
    Unreliable(Qp<Unreliable>),
    Datagram(Qp<Datagram>, Destination),
    Xrc(Qp<XrcSend>),
}

pub(super) struct Ours<'c, 't> {
    queues: Queues<'c, Tap<'t>>,
    cq: Cq,
    srq: Option<Srq>,
    qp: QpId,
    link: Link,
}

fn looped<T: Connected>(queues: &mut Queues<'_, Tap<'_>>, qp: Qp<T>) -> Result<Qp<T>, Error> {
    queues.connect(qp, &queues.endpoint(qp)?).map(|()| qp)
}

impl<'c, 't> Ours<'c, 't> {
    pub(super) fn new(
        pd: &Pd<'c, Tap<'t>>,
        slots: &'c mut [QueueSlot],
        setup: &Setup,
    ) -> Result<Self, Error> {
        let Setup { depth, send_pieces, receive_pieces, inline_limit: inline, .. } = *setup;
        let mut queues = Queues::new(pd.context(), slots)?;
        let cq = queues.create_cq(2 * depth)?;
        let shared = SrqConfig { depth, pieces: receive_pieces, xrc_domain: None };
        let srq = (setup.shared != 0).then(|| queues.create_srq(pd, cq, &shared)).transpose()?;
        let limits = QpLimits {
            send_depth: depth,
            receive_depth: depth,
            send_pieces,
            receive_pieces,
            inline,
            inline_receive: 0,
        };
        let config = &QpConfig { limits, shared_receives: srq, ..QpConfig::default() };
        let (qp, link) = if setup.is(QpType::Datagram) {
            let qp = queues.create_qp_of(pd, cq, config)?;
            let options = ConnectOptions {
                service_level: setup.service_level as u8,
                global_route: setup.global != 0,
                hop_limit: setup.hop_limit as u8,
                traffic_class: setup.traffic_class as u8,
                flow_label: setup.flow_label,
                ..ConnectOptions::default()
            };
            let peer = Endpoint::at(Gid(setup.gid), setup.lid as u16, 0);
            (qp.id(), Link::Datagram(qp, queues.destination(qp, &peer, &options)?))
        } else if setup.is(QpType::Unreliable) {
            let qp = queues.create_qp_of(pd, cq, config)?;
            (qp.id(), Link::Unreliable(looped(&mut queues, qp)?))
        } else if setup.is(QpType::XrcSend) {
            let qp = queues.create_qp_of(pd, cq, config)?;
            (qp.id(), Link::Xrc(looped(&mut queues, qp)?))
        } else {
            let qp = queues.create_qp(pd, cq, config)?;
            (qp.id(), Link::Reliable(looped(&mut queues, qp)?))
        };
        Ok(Self { queues, cq, srq, qp, link })
    }

    pub(super) fn number(&self) -> u32 {
        self.queues.endpoint(self.qp).unwrap().qpn.get()
    }

    /// `inline` is the data of a request that has [`INLINE`].
    pub(super) fn send(&mut self, request: &Request, inline: &[u8]) -> Result<(), PostError> {
        match request.flags & INLINE {
            0 => self.post(request, pieces(request).as_slice()),
            _ => self.post(request, Inline(inline)),
        }
    }

    fn post(&mut self, request: &Request, data: impl Payload<'c>) -> Result<(), PostError> {
        match self.link {
            Link::Reliable(qp) => acknowledged(&mut self.queues.sender(qp)?, request, data),
            Link::Xrc(qp) => {
                acknowledged(self.queues.sender(qp)?.to(request.target), request, data)
            }
            Link::Unreliable(qp) => unacknowledged(&mut self.queues.sender(qp)?, request, data),
            Link::Datagram(qp, to) => {
                let (to, mut sender) =
                    (to.with_qp(request.target, request.key), self.queues.sender(qp)?);
                match request.opcode {
                    Opcode::Send => sender.send_to(data, &to, work(request)),
                    _ => sender.send_immediate_to(data, &to, request.immediate, work(request)),
                }
                .map_err(|rejected| rejected.error)
            }
        }
    }

    pub(super) fn receive(&mut self, request: &Request) -> Result<(), PostError> {
        let list = pieces(request);
        match self.srq {
            Some(srq) => self.queues.shared_receiver(srq)?.receive(list.as_slice(), request.id),
            None => self.queues.receiver(self.qp)?.receive(list.as_slice(), request.id),
        }
        .map_err(|rejected| rejected.error)
    }

    pub(super) fn poll(&mut self) -> Option<Outcome> {
        let completion = self.queues.poll(self.cq).unwrap()?;
        let bare = Outcome { id: completion.id, ..Outcome::default() };
        // `enum ibv_wc_opcode`.
        let (opcode, len) = match completion.done() {
            Ok(Done::Sent) => (0, 0),
            Ok(Done::Written) => (1, 0),
            Ok(Done::Read) => (2, 0),
            Ok(Done::Swapped) => (3, 0),
            Ok(Done::Added) => (4, 0),
            Ok(Done::Received { len }) => (128, len),
            Ok(Done::Notified { len }) => (129, len),
            Ok(other) => panic!("no request here is {other:?}"),
            Err(error) => {
                return Some(Outcome {
                    status: status(error.status),
                    vendor_code: error.vendor_code.into(),
                    ..bare
                });
            }
        };
        let Some(source) = completion.source() else { return Some(Outcome { opcode, ..bare }) };
        let (immediate, key) = (completion.immediate(), completion.invalidated_key());
        Some(Outcome {
            opcode,
            len,
            flags: (u32::from(source.has_grh) * GRH)
                | immediate.map_or(0, |_| WITH_IMM)
                | key.map_or(0, |_| WITH_INV),
            immediate: immediate.or(key).unwrap_or(0),
            qpn: source.qpn,
            lid: source.lid.into(),
            service_level: source.service_level.into(),
            path_bits: source.path_bits.into(),
            ..bare
        })
    }
}

fn pieces(request: &Request) -> Vec<Sge> {
    let used = request.pieces.iter().take(request.count as usize);
    // SAFETY: the card hears no doorbell, so it follows no address.
    used.map(|piece| unsafe { Sge::new(piece.address, piece.len, piece.key) }).collect()
}

fn work(request: &Request) -> Work {
    let [signalled, fenced, solicited] =
        [SIGNALED, FENCE, SOLICITED].map(|flag| request.flags & flag != 0);
    Work { id: request.id, signalled, fenced, solicited }
}

fn remote(request: &Request) -> RemoteRegion {
    RemoteRegion::new(request.address, u64::MAX, request.key)
}

fn unacknowledged<'c>(
    sender: &mut Sender<'_, 'c, Tap<'_>, impl Requester>,
    request: &Request,
    data: impl Payload<'c>,
) -> Result<(), PostError> {
    let (remote, work) = (&remote(request), work(request));
    match request.opcode {
        Opcode::Send => sender.send(data, work),
        Opcode::SendImmediate => sender.send_immediate(data, request.immediate, work),
        Opcode::Write => sender.write(data, remote, work),
        _ => sender.write_immediate(data, remote, request.immediate, work),
    }
    .map_err(|rejected| rejected.error)
}

fn acknowledged<'c>(
    sender: &mut Sender<'_, 'c, Tap<'_>, impl Acknowledged>,
    request: &Request,
    data: impl Payload<'c>,
) -> Result<(), PostError> {
    let (remote, work, list) = (&remote(request), work(request), pieces(request));
    match request.opcode {
        Opcode::Read => sender.read(list.as_slice(), remote, work),
        Opcode::FetchAdd => sender.fetch_and_add(list.as_slice(), remote, request.operand, work),
        Opcode::CompareSwap => {
            sender.compare_and_swap(list.as_slice(), remote, request.compare, request.operand, work)
        }
        Opcode::SendInvalidate => {
            return sender.send_invalidate(data, request.immediate, work).map_err(|it| it.error);
        }
        _ => return unacknowledged(sender, request, data),
    }
    .map_err(|rejected| rejected.error)
}

/// `enum ibv_wc_status`.
fn status(status: WorkStatus) -> u32 {
    match status {
        WorkStatus::LocalLength => 1,
        WorkStatus::LocalOperation => 2,
        WorkStatus::LocalProtection => 4,
        WorkStatus::Flushed => 5,
        WorkStatus::Bind => 6,
        WorkStatus::BadResponse => 7,
        WorkStatus::LocalAccess => 8,
        WorkStatus::RemoteInvalidRequest => 9,
        WorkStatus::RemoteAccess => 10,
        WorkStatus::RemoteOperation => 11,
        WorkStatus::RetriesExceeded => 12,
        WorkStatus::RnrRetriesExceeded => 13,
        WorkStatus::RemoteAborted => 16,
        WorkStatus::Unknown => 21,
        other => panic!("no CQE here is {other:?}"),
    }
}
