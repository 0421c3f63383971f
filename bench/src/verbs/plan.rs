//! What a case sets up and posts. `libmlx4.c` has the same [`Request`], [`Shape`] and [`Step`].

use std::hint::black_box;

/// The most requests in a round.
pub(super) const MAX_REQUESTS: usize = 200;
/// The bytes in a piece.
pub(super) const MESSAGE: usize = 32;
pub(super) const RKEY: u32 = 0x1234_5678;

/// More than any WQE holds.
const MAX_INLINE: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub(crate) enum Request {
    Write,
    /// A send of inline data.
    Inline,
    Receive,
    Send,
    Read,
    /// A send of one piece on a datagram queue pair.
    Datagram,
    /// A receive on a shared queue.
    Shared,
    /// A write whose immediate data is the key.
    Immediate,
    /// An atomic addition of 1.
    Add,
}

/// The queues and the memory of a contender.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Shape {
    /// In a round.
    pub(super) requests: u32,
    /// Of every queue. More than a round needs, so that no round meets a full queue.
    pub(super) depth: u32,
    pub(super) message: u32,
    pub(super) inline_limit: u32,
    pub(super) pieces: u32,
    pub(super) qps: u32,
    /// If there are any, the queue pair is for datagrams. Number `n` is queue pair `n + 2` at LID `n + 1`.
    pub(super) destinations: u32,
    /// Whether receives go to a shared queue.
    pub(super) shared: bool,
    pub(super) fresh_lists: bool,
    /// Of the one region, which has pieces for each request.
    pub(super) iova: u64,
}

/// One request.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Step {
    pub(super) request: Request,
    pub(super) qp: u16,
    pub(super) signalled: bool,
    /// Its remote address, or the number of its destination.
    pub(super) target: u64,
}

/// What a case does.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    /// Requests of these kinds are posted, in a seeded random order unless there are just two.
    pub(crate) requests: &'a [Request],
    /// The requests in a round; a multiple of `batch`.
    pub(crate) round: usize,
    /// The requests that one call posts.
    pub(crate) batch: usize,
    pub(crate) pieces: usize,
    /// Whether each contender writes a request's list just before it posts it.
    pub(crate) fresh_lists: bool,
    /// The bytes of an inline request.
    pub(crate) inline: usize,
    /// One request in this many is signalled.
    pub(crate) signal_every: usize,
    /// The queue pairs on the one completion queue; a power of two.
    pub(crate) qps: usize,
    /// The destinations that datagrams go to in turn; a power of two.
    pub(crate) destinations: usize,
    /// The threads that do the same on one context, each with its own queues.
    pub(crate) threads: usize,
    pub(crate) blueflame: bool,
    pub(crate) small_cqes: bool,
}

/// What the contenders post, from memory that the compiler knows nothing about.
pub(crate) struct Inputs {
    pub(super) shape: Shape,
    pub(super) batch: usize,
    /// Whole rounds, which repeat.
    pub(crate) script: Vec<Step>,
    /// The first round's targets.
    pub(super) targets: [u64; MAX_REQUESTS],
    inline_data: [u8; MAX_REQUESTS + MAX_INLINE],
}

impl Plan<'_> {
    /// Signalled RDMA writes of one piece, one to a call.
    pub(crate) const WRITES: Self = Self {
        requests: &[Request::Write],
        round: super::tuned::REQUESTS,
        batch: 1,
        pieces: 1,
        fresh_lists: false,
        inline: 0,
        signal_every: 1,
        qps: 1,
        destinations: 1,
        threads: 1,
        blueflame: true,
        small_cqes: false,
    };

    pub(crate) fn inputs(&self) -> Inputs {
        let mut random = fastrand::Rng::with_seed(1);
        let mut qps: Vec<_> = (0..self.qps as u16).collect();
        random.shuffle(&mut qps);
        let datagrams = self.requests == [Request::Datagram];
        // An odd stride visits every destination, in an order that no prefetcher follows.
        let target = |nth: usize| match datagrams {
            true => (nth * 389 % self.destinations) as u64,
            false => (7 << 40) + 4096 * (nth % self.round) as u64,
        };
        let step = |nth: usize| Step {
            request: match self.requests {
                [_, _] => self.requests[nth % 2],
                kinds => kinds[random.usize(..kinds.len())],
            },
            qp: qps[nth / self.batch % self.qps],
            signalled: (nth + 1).is_multiple_of(self.signal_every),
            target: target(nth),
        };
        let shape = Shape {
            requests: self.round as u32,
            depth: (self.round.div_ceil(self.qps) + 8) as u32,
            message: if self.requests == [Request::Add] { u64::BITS / 8 } else { MESSAGE as u32 },
            inline_limit: self.inline as u32,
            pieces: self.pieces as u32,
            qps: self.qps as u32,
            destinations: if datagrams { self.destinations as u32 } else { 0 },
            shared: self.requests == [Request::Shared],
            fresh_lists: self.fresh_lists,
            iova: 1 << 32,
        };
        black_box(Inputs {
            shape,
            batch: self.batch,
            script: (0..self.qps.max(self.destinations).next_multiple_of(self.round))
                .map(step)
                .collect(),
            targets: std::array::from_fn(target),
            inline_data: std::array::from_fn(|at| at as u8),
        })
    }
}

impl Inputs {
    /// The inline data of request `id`.
    #[inline(always)]
    pub(super) fn inline(&self, id: usize) -> &[u8] {
        &self.inline_data[id..id + self.shape.inline_limit as usize]
    }
}
