//! A transmit queue, from its creation to its end. `burst` is its data path.

mod burst;
mod config;
mod front;
mod wqe;

use uverbs::abi::{CreateQp, QPT_RAW_PACKET};
use uverbs::sys::Syscalls;
use uverbs::{Attachment, Buffer, Errno, Error, Object, QpControl, QpType, Rejected};

pub use self::config::{Delivery, TxConfig};
use self::wqe::Encoder;
use super::rings::{Plan, Rings};
use super::{FrameBuffer, Supply, explain};
use crate::Pd;
use crate::hw::MASK_24;
use crate::hw::wqe::ControlSegment;
use crate::queue::doorbell::Doorbell;
use crate::queue::{address, stamp};

/// What a [`TxQueue`] has done. The buffers of the frames that it drops go back to the supply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct TxCounters {
    /// Frames given to the card. One that it cuts up counts once.
    pub frames: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Frames dropped for having fewer than 17 bytes. The card pads longer ones to 60.
    pub runts: u64,
    /// Frames dropped for being longer than the MTU, or than the card can cut up.
    pub oversize: u64,
    /// Frames that the card failed to send.
    pub errors: u64,
    /// Bursts that left frames behind because the ring was full.
    pub full: u64,
}

/// A queue that sends frames. It shares nothing with any other.
///
/// Dropping it destroys it, and drops the buffers that are still posted.
#[repr(align(128))]
pub struct TxQueue<'c, S: Syscalls, B = Buffer<'c>> {
    rings: Rings<'c, S, B>,
    /// The WQEs from `tail` to `head` are outstanding, at most `depth` of them.
    head: u32,
    tail: u32,
    depth: u32,
    number: u32,
    encoder: Encoder,
    doorbell: Doorbell<S::Registers>,
    counters: TxCounters,
}

impl<'c, S: Syscalls, B: FrameBuffer> TxQueue<'c, S, B> {
    /// Creates a queue that is ready to send. If it inlines frames, it leases one of the context's
    /// BlueFlame registers, if one is left.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`] for `config`, or a failed allocation or command. A
    /// port in InfiniBand mode and a missing `CAP_NET_RAW` are each named with their fix.
    pub fn new(pd: &Pd<'c, S>, config: &TxConfig) -> Result<Self, Error> {
        let context = pd.context();
        let (geometry, encoder) = config.plan(context)?;
        let TxConfig { depth, segments, node, port, .. } = *config;
        let (ring, (offset, _), pinned) =
            (geometry.send.ring, geometry.ring_offsets(), geometry.ring_bytes());
        let mut rings = Rings::new(pd, &Plan { ring, offset, pinned, depth, segments, node })?;
        let request = CreateQp {
            pd_handle: pd.handle(),
            send_cq_handle: rings.cq_handle,
            recv_cq_handle: rings.cq_handle,
            max_send_wr: depth,
            max_send_sge: segments,
            // It never gets a receive, but Linux wants a queue for them.
            max_recv_wr: 1,
            max_recv_sge: 1,
            qp_type: QPT_RAW_PACKET,
            ..CreateQp::default()
        };
        let private = geometry.describe(address(rings.start), address(rings.record));
        // SAFETY: the card has no ring yet, and they are freed only once the queue pair is destroyed.
        let mut control = unsafe {
            stamp::disown_all(rings.places.wqes);
            let (reply, ()) = context.execute_private(&request, &private).map_err(|error| {
                match error.errno() {
                    Some(Errno::ENOMEM) => context.explain_pin_failure(error, pinned as u64),
                    _ => explain(error),
                }
            })?;
            rings.queue = Some(Object::Qp(reply.qp_handle));
            let attachment = Attachment { port, ..Attachment::default() };
            QpControl::new(
                context,
                reply.qp_handle,
                reply.qpn & MASK_24,
                QpType::RawPacket,
                attachment,
            )
        };
        control.init(context)?;
        let mut doorbell = Doorbell::new(context.provider());
        if config.inline == 0 || !ControlSegment::suits_raw_blueflame(control.number()) {
            doorbell.give_up_blueflame(context.provider());
        }
        let (number, counters) = (control.number(), TxCounters::default());
        Ok(Self { rings, head: 0, tail: 0, depth, number, encoder, doorbell, counters })
    }

    /// The longest payload of a frame: the port's MTU when the queue was created.
    pub fn mtu(&self) -> u16 {
        self.encoder.mtu
    }

    /// How many frames are on their way, as far as the last burst or [`reclaim`](Self::reclaim) knew.
    #[inline(always)]
    pub fn outstanding(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// How many more it takes.
    #[inline(always)]
    pub fn room(&self) -> u32 {
        self.depth - self.outstanding()
    }

    /// What it has done.
    pub fn counters(&self) -> &TxCounters {
        &self.counters
    }

    /// Destroys it now, gives its buffers to `supply`, and says whether that worked; a drop does not.
    /// Frames that are still [`outstanding`](Self::outstanding) may not be sent.
    ///
    /// # Errors
    ///
    /// A failed command. It then keeps what the card may still use, and the call can be repeated.
    pub fn destroy(mut self, supply: &mut impl Supply<B>) -> Result<(), Rejected<Self>> {
        // SAFETY: after a success the queue is only dropped.
        let closed = unsafe { self.rings.close(|buffer| supply.give(buffer)) };
        if closed.is_err() && self.rings.queue.is_none() {
            // Only its completion queue is left: it takes no more frames, and reports none.
            (self.depth, self.tail) = (0, self.head);
            self.rings.places.cqes.purge(|_| true);
        }
        closed.map_err(|error| Rejected { error, value: self })
    }
}

impl<S: Syscalls, B> Drop for TxQueue<'_, S, B> {
    fn drop(&mut self) {
        self.doorbell.give_up_blueflame(self.rings.context.provider());
    }
}
