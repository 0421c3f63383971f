//! A receive queue and its creation. `burst` is its data path.

mod burst;
mod config;
mod counters;
mod group;
mod rule;
mod steering;

use uverbs::abi::{CreateWq, ModifyWq, WQ_ATTR_STATE, WQS_RDY, WQT_RQ};
use uverbs::sys::Syscalls;
use uverbs::{Buffer, Error, Object};

pub use self::config::{Hashed, RxConfig};
pub use self::counters::RxCounters;
pub use self::group::RxGroup;
pub use self::rule::{Filter, Rule};
pub use self::steering::{Flow, Steering};
use super::FrameBuffer;
use super::rings::{Plan, Rings};
use crate::hw::wqe::{CHUNK, DataSegment};
use crate::queue::address;
use crate::queue::ring::Shape;
use crate::{Pd, abi};

/// One receive queue of an [`RxGroup`]. It shares nothing with the others, not even
/// a cache line.
#[repr(align(128))]
pub struct RxQueue<'c, S: Syscalls, B = Buffer<'c>> {
    rings: Rings<'c, S, B>,
    /// The receives from `tail` to `head` are posted. Each brings one CQE, so `tail` counts those too.
    head: u32,
    tail: u32,
    counters: RxCounters,
}

impl<'c, S: Syscalls, B: FrameBuffer> RxQueue<'c, S, B> {
    /// An empty queue, and its handle. It starts a block of `1 << log_range_size` queue numbers,
    /// unless it continues one.
    fn new(pd: &Pd<'c, S>, config: &RxConfig, log_range_size: u8) -> Result<(Self, u32), Error> {
        let (depth, segments) = config.rounded();
        let ring = Shape { slots: depth, stride: segments * size_of::<DataSegment>() as u32 };
        // A work queue has a send ring of one slot, and the ring with the larger stride goes first.
        let offset = if ring.stride as usize > CHUNK { 0 } else { CHUNK };
        let pinned = ring.bytes() + CHUNK;
        let mut rings =
            Rings::new(pd, &Plan { ring, offset, pinned, depth, segments, node: config.node })?;

        let request = CreateWq {
            wq_type: WQT_RQ,
            pd_handle: pd.handle(),
            cq_handle: rings.cq_handle,
            max_wr: config.depth,
            max_sge: config.segments,
            ..CreateWq::default()
        };
        let (buf_addr, db_addr) = (address(rings.start), address(rings.record));
        let private = abi::CreateWq { buf_addr, db_addr, log_range_size, ..Default::default() };
        let context = rings.context;
        // SAFETY: the ring and the record are freed only once the work queue is destroyed.
        let (reply, ()) = unsafe { context.execute_private(&request, &private) }
            .map_err(|error| context.explain_pin_failure(error, pinned as u64))?;
        let wq_handle = reply.wq_handle;
        rings.queue = Some(Object::Wq(wq_handle));
        let ready = ModifyWq {
            attr_mask: WQ_ATTR_STATE,
            wq_handle,
            wq_state: WQS_RDY,
            ..Default::default()
        };
        // SAFETY: the work queue is ours, and has no receive yet.
        unsafe { context.execute_private(&ready, &Default::default()) }?;
        Ok((Self { rings, head: 0, tail: 0, counters: RxCounters::default() }, wq_handle))
    }

    /// How many receives the ring takes.
    pub fn depth(&self) -> u32 {
        self.rings.places.wqes.slots()
    }

    /// How many buffers each receive has, and so the most that a frame can lie in.
    pub fn segments(&self) -> usize {
        self.rings.segments
    }

    /// How many receives are posted, or done and not yet collected.
    pub fn posted(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// What it has seen.
    pub fn counters(&self) -> &RxCounters {
        &self.counters
    }
}
