//! RC, UC and XRC: the end that checks a request, moves its bytes and completes its receive.

use std::time::Duration;

use mlx4::hw::cqe::{ReceiveOpcode, Syndrome};
use mlx4::hw::eq::EventType;
use mlx4::hw::icm::HcaFlags;
use mlx4::hw::mpt::MptFlags;
use mlx4::hw::qp::{QpState, RemoteAccess, Service};
use mlx4::hw::wqe::{AtomicSegment, ControlFlags, SendOpcode};

use super::Outgoing;
use super::requester::{ATOMIC_SIZE, Access, Request};
use super::transfer::{CopyFault, Cursor, Scratch};
use super::wire::{Endpoint, Wire};
use crate::Host;
use crate::card::Card;
use crate::card::binding::Invalidator;
use crate::card::eq::event;
use crate::card::keys::{Accessor, Span};
use crate::card::port::Address;
use crate::card::receive_queue::Receive;
use crate::card::send_queue::Setback;

/// The QP that a request has reached.
#[derive(Clone, Copy)]
pub(super) struct Responder {
    card: usize,
    accessor: Accessor,
    allows: RemoteAccess,
    mtu: u8,
    rnr_timer: u8,
    xrc_srqn: Option<u32>,
    reliable: bool,
}

/// InfiniBand's encoding of how long a requester should wait for a receive.
fn rnr_delay(code: u8) -> Duration {
    let tens_of_microseconds = match code {
        0 => 1 << 16,
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens_of_microseconds)
}

impl<H: Host> Card<H> {
    /// Answers with a NAK, which a reliable QP does not survive. An unreliable one just drops
    /// the request.
    fn refuse(&mut self, responder: &Responder, syndrome: Syndrome) -> Setback {
        let cause = match syndrome {
            Syndrome::RemoteAccess => EventType::QpAccessError,
            Syndrome::RemoteInvalidRequest => EventType::QpInvalidRequest,
            _ => EventType::QpFatal,
        };
        if responder.reliable {
            self.fail_qp(responder.accessor.qpn, Some(cause));
        }
        syndrome.into()
    }

    /// Like [`Self::refuse`], once the request has consumed a receive that can tell the story.
    fn refuse_receive(&mut self, receive: &Receive, syndrome: Syndrome) -> Setback {
        self.fail_receive(receive, syndrome);
        Setback::Failed(match syndrome {
            Syndrome::LocalLength => Syndrome::RemoteInvalidRequest,
            Syndrome::LocalAccess => Syndrome::RemoteAccess,
            _ => Syndrome::RemoteOperation,
        })
    }

    /// Applies an atomic operation in the host's byte order, and returns the bytes it replaced.
    fn apply_atomic(
        &mut self,
        opcode: SendOpcode,
        operands: &AtomicSegment,
        address: u64,
    ) -> Option<[u8; 8]> {
        let big_endian = self.chip.hca.hca_flags().contains(HcaFlags::BIG_ENDIAN_HOST);
        let in_host_order = |value: u64| if big_endian { value.swap_bytes() } else { value };
        let bytes = self.bus.load(address).ok()?;
        let old = in_host_order(u64::from_le_bytes(bytes));
        let new = match opcode {
            SendOpcode::FetchAdd => old.wrapping_add(operands.swap_add.get()),
            _ if operands.compare == old => operands.swap_add.get(),
            _ => return Some(bytes),
        };
        self.bus.write(address, &in_host_order(new).to_le_bytes()).ok()?;
        Some(bytes)
    }
}

impl<H: Host> Wire<H> {
    /// The QP that the request reaches, expects it, and has a path back for the answer.
    #[inline]
    pub(super) fn find_responder(&mut self, outgoing: &Outgoing) -> Result<Responder, Setback> {
        let Outgoing { from, work, .. } = *outgoing;
        if self.loses_packet(from) {
            return Err(Setback::Timeout);
        }
        let Endpoint { card, port } =
            self.route(from, &Address::of(&work.qp.path)).ok_or(Setback::Timeout)?;
        let qpn = work.qp.remote_qpn.get();
        let qp =
            self.cards[card].chip.qps.receiver(qpn, port, work.service).ok_or(Setback::Timeout)?;
        let context = &qp.context;
        let in_step = context.receive_psn() == work.qp.send_psn.get()
            && context.remote_qpn == work.qp.local_qpn
            && self.port(from).answers_to(&Address::of(&context.path));
        if qp.is_reliable() && !in_step {
            return Err(Setback::Timeout);
        }
        let mut responder = Responder {
            card,
            accessor: Accessor::of(context),
            allows: context.remote_access(),
            mtu: context.mtu(),
            rnr_timer: context.min_rnr_timer(),
            xrc_srqn: (work.service == Service::Xrc).then(|| work.control.remote_srqn()),
            reliable: qp.is_reliable(),
        };
        if let Some(srqn) = responder.xrc_srqn {
            let srq = self.cards[card].chip.srqs.get(&srqn);
            match srq.filter(|srq| context.xrcd == u32::from(srq.context.xrcd)) {
                Some(srq) => {
                    responder.accessor = responder.accessor.in_domain(srq.context.pd.get())
                }
                None => {
                    return Err(self.cards[card].refuse(&responder, Syndrome::RemoteInvalidRequest));
                }
            }
        }
        Ok(responder)
    }

    #[inline]
    pub(super) fn respond(
        &mut self,
        outgoing: &Outgoing,
        request: &Request,
        responder: &Responder,
        scratch: &mut Scratch,
    ) -> Result<(), Setback> {
        let (work, qpn) = (outgoing.work, responder.accessor.qpn);
        let receive = self.admit(outgoing, request, responder, scratch)?;
        self.move_bytes(outgoing, request, responder, scratch)?;

        let (port, path) = (self.port(outgoing.from), &work.qp.path);
        let sender = port.sender(path, path.service_level(), port.vlan_tag(path));
        let card = &mut self.cards[responder.card];
        if let Some(qp) = card.chip.qps.get_mut(qpn) {
            let psn = work.qp.send_psn.get().wrapping_add(work.packets(request.length));
            qp.context.set_receive_psn(psn);
            if !std::mem::replace(&mut qp.established, true) && qp.state == QpState::ReadyToReceive
            {
                card.report(event(EventType::Established, qpn));
            }
        }
        let Some((mut receive, opcode)) = receive.zip(request.receive) else { return Ok(()) };
        if opcode == ReceiveOpcode::SendInvalidate {
            card.invalidate(responder.accessor, work.control.immediate.get(), Invalidator::Remote)
                .map_err(|_| card.refuse_receive(&receive, Syndrome::LocalAccess))?;
        }
        if opcode != ReceiveOpcode::Send {
            receive.cqe.immediate = work.control.immediate;
        }
        if responder.xrc_srqn.is_none() {
            receive.cqe.set_source_qpn(work.qpn());
        }
        receive.cqe.owner_opcode = opcode as u8;
        receive.cqe.byte_count = request.length.into();
        sender.describe(&mut receive.cqe);
        card.complete_receive(&receive, work.has(ControlFlags::SOLICITED));
        Ok(())
    }

    /// The responder's checks. Fills `scratch.remote`, and consumes a receive if one is needed.
    #[inline]
    fn admit(
        &mut self,
        outgoing: &Outgoing,
        request: &Request,
        responder: &Responder,
        scratch: &mut Scratch,
    ) -> Result<Option<Receive>, Setback> {
        let card = &mut self.cards[responder.card];
        let remote = match request.access {
            Access::Receive => None,
            Access::Write(remote) => Some((remote, RemoteAccess::WRITE, MptFlags::REMOTE_WRITE)),
            Access::Read(remote) => Some((remote, RemoteAccess::READ, MptFlags::REMOTE_READ)),
            Access::Atomic(remote, _) => Some((remote, RemoteAccess::ATOMIC, MptFlags::ATOMIC)),
        };
        let mtu = outgoing.work.qp.mtu();
        let cut_wrongly = mtu != responder.mtu && request.length > 128 << mtu.min(responder.mtu);
        let forbidden = remote.is_some_and(|(remote, operation, _)| {
            let misaligned = !remote.address.get().is_multiple_of(ATOMIC_SIZE.into());
            !responder.allows.contains(operation) || operation == RemoteAccess::ATOMIC && misaligned
        });
        if cut_wrongly || forbidden {
            return Err(card.refuse(responder, Syndrome::RemoteInvalidRequest));
        }

        scratch.remote.clear();
        // A request for no bytes is not checked against its key.
        if let Some((remote, _, right)) = remote.filter(|_| request.length > 0) {
            let (key, address) = (remote.key.get(), remote.address.get());
            let span = Span { key, address, length: request.length.into() };
            card.translate(responder.accessor, span, right, &mut scratch.remote)
                .map_err(|_| card.refuse(responder, Syndrome::RemoteAccess))?;
        }
        if request.receive.is_none() {
            return Ok(None);
        }
        let receive = card.take_receive(responder.accessor.qpn, responder.xrc_srqn);
        let receive = receive.ok_or_else(|| Setback::NotReady(rnr_delay(responder.rnr_timer)))?;
        if remote.is_none() {
            card.resolve_scatter(&receive, request.length, &mut scratch.remote)
                .map_err(|syndrome| card.refuse_receive(&receive, syndrome))?;
        }
        Ok(Some(receive))
    }

    #[inline]
    fn move_bytes(
        &mut self,
        outgoing: &Outgoing,
        request: &Request,
        responder: &Responder,
        scratch: &mut Scratch,
    ) -> Result<(), Setback> {
        let Scratch { local, remote, piece, .. } = scratch;
        let (here, there) = ((outgoing.from.card, &local[..]), (responder.card, &remote[..]));
        let wqe = outgoing.segments.wqe;
        let failed_here = match request.access {
            Access::Receive | Access::Write(_) => {
                self.copy(here, there, wqe, piece).map_err(|end| matches!(end, CopyFault::Source))
            }
            Access::Read(_) => self
                .copy(there, here, wqe, piece)
                .map_err(|end| matches!(end, CopyFault::Destination)),
            Access::Atomic(_, operands) => {
                let target = &mut self.cards[responder.card];
                let old = match remote[..] {
                    [extent] => target.apply_atomic(outgoing.opcode, &operands, extent.address),
                    _ => None,
                };
                let bus = &mut self.cards[outgoing.from.card].bus;
                old.ok_or(false)
                    .and_then(|old| Cursor::new(local).write(bus, &old).map_err(|_| true))
            }
        };
        failed_here.map_err(|here| match here {
            true => Syndrome::LocalProtection.into(),
            false => self.cards[responder.card].refuse(responder, Syndrome::RemoteOperation),
        })
    }
}
