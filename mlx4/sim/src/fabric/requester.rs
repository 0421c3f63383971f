//! RC, UC and XRC: the end that makes a request of a WQE, and learns its outcome.
//!
//! A message travels whole. Both ends check every key before a byte moves.

use mlx4::hw::cqe::{ReceiveOpcode, Syndrome};
use mlx4::hw::mpt::MptFlags;
use mlx4::hw::qp::Service;
use mlx4::hw::wqe::{AtomicSegment, MAX_READ_PIECES, RemoteAddressSegment, SendOpcode};

use super::Outgoing;
use super::transfer::Scratch;
use super::wire::Wire;
use crate::Host;
use crate::card::send_queue::Setback;

pub(super) const ATOMIC_SIZE: u32 = 8;

/// What a request does with the responder's memory.
#[derive(Clone, Copy)]
pub(super) enum Access {
    /// It fills a receive.
    Receive,
    Write(RemoteAddressSegment),
    Read(RemoteAddressSegment),
    Atomic(RemoteAddressSegment, AtomicSegment),
}

pub(super) struct Request {
    pub(super) access: Access,
    /// How the receive that it consumes completes, if it consumes one.
    pub(super) receive: Option<ReceiveOpcode>,
    pub(super) length: u32,
}

impl<H: Host> Wire<H> {
    #[inline]
    pub(super) fn send_connected(
        &mut self,
        mut outgoing: Outgoing,
        scratch: &mut Scratch,
    ) -> Result<u32, Setback> {
        let request = self.prepare(&mut outgoing, scratch)?;
        let responder = self.find_responder(&outgoing);
        let outcome =
            responder.and_then(|responder| self.respond(&outgoing, &request, &responder, scratch));
        if matches!(outcome, Err(Setback::Timeout | Setback::NotReady(_))) {
            self.count_drop(outgoing.from);
        }
        match outcome {
            Err(Setback::Failed(Syndrome::LocalProtection)) => {
                Err(Syndrome::LocalProtection.into())
            }
            // Nothing comes back on an unreliable connection.
            Err(_) if outgoing.work.service == Service::Uc => Ok(request.length),
            outcome => outcome.map(|()| request.length),
        }
    }

    /// Reads the WQE, and fills `scratch.local` with the memory that it names.
    #[inline]
    fn prepare(
        &mut self,
        outgoing: &mut Outgoing,
        scratch: &mut Scratch,
    ) -> Result<Request, Syndrome> {
        let Outgoing { from, work, opcode, segments } = outgoing;
        let reliable = work.service != Service::Uc;
        let (access, receive) = match opcode {
            SendOpcode::Send => (Access::Receive, Some(ReceiveOpcode::Send)),
            SendOpcode::SendImmediate => (Access::Receive, Some(ReceiveOpcode::SendImmediate)),
            SendOpcode::SendInvalidate => (Access::Receive, Some(ReceiveOpcode::SendInvalidate)),
            SendOpcode::Write => (Access::Write(segments.take()?), None),
            SendOpcode::WriteImmediate => {
                (Access::Write(segments.take()?), Some(ReceiveOpcode::WriteImmediate))
            }
            SendOpcode::Read if reliable => (Access::Read(segments.take()?), None),
            SendOpcode::CompareSwap | SendOpcode::FetchAdd if reliable => {
                (Access::Atomic(segments.take()?, segments.take()?), None)
            }
            _ => return Err(Syndrome::LocalQpOperation),
        };
        let right = match access {
            Access::Receive | Access::Write(_) => MptFlags::LOCAL_READ,
            Access::Read(_) | Access::Atomic(..) => MptFlags::LOCAL_WRITE,
        };
        let card = &mut self.cards[from.card];
        let limit = 1 << work.qp.log_max_message().min(card.config.caps.log_max_message());
        let length = card.resolve_data(work, segments, right, limit, &mut scratch.local)?;
        // The control and the address segment take a unit each, and so does each piece.
        if matches!(access, Access::Read(_))
            && usize::from(work.control.size()) > 2 + MAX_READ_PIECES
        {
            return Err(Syndrome::LocalQpOperation);
        }
        if matches!(access, Access::Atomic(..)) && length != ATOMIC_SIZE {
            return Err(Syndrome::LocalLength);
        }
        Ok(Request { access, receive, length })
    }
}
