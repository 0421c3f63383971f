//! Our public API as a contender, once with [`Buffer`]s and once with raw [`Sge`]s.
//!
//! The queues pass through `black_box` before each call, as they would through the rest of a
//! program, so the compiler cannot keep their state in registers from one call to the next.

use std::hint::black_box;
use std::ops::Range;

use anyhow::{Context as _, Result, anyhow};
use mlx4::{
    Access, Allocation, Buffer, Completion, Context, Cq, Inline, Pieces, PostError, Qp, QpConfig,
    QpLimits, QueueSlot, Queues, Region, Rejected, Reliable, RemoteRegion, Sge,
};

use super::{Batch, Inputs, MESSAGE, REQUESTS, RKEY, Request, Side};
use crate::tap::Tap;

/// Where a program keeps the memory of its requests, by id.
pub(super) trait Pool<'c>: Sized {
    type Piece: Pieces<'c>;

    fn new(buffers: Vec<Buffer<'c>>) -> Self;

    fn take(&mut self, id: usize) -> Option<Self::Piece>;

    fn put_back(&mut self, completion: Completion<'c>);
}

/// The safe API: a post takes a buffer away, and its completion hands it back.
pub(super) struct Buffers<'c>([Option<Buffer<'c>>; REQUESTS]);

impl<'c> Pool<'c> for Buffers<'c> {
    type Piece = Buffer<'c>;

    fn new(buffers: Vec<Buffer<'c>>) -> Self {
        let mut buffers = buffers.into_iter();
        Self(std::array::from_fn(|_| buffers.next()))
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<Buffer<'c>> {
        self.0[id].take()
    }

    #[inline(always)]
    fn put_back(&mut self, completion: Completion<'c>) {
        self.0[completion.id as usize] = completion.buffer;
    }
}

/// The raw layer, where ranges are plain values, as they are in C.
pub(super) struct Sges([Sge; REQUESTS]);

impl<'c> Pool<'c> for Sges {
    type Piece = Sge;

    fn new(buffers: Vec<Buffer<'c>>) -> Self {
        // SAFETY: nothing touches the bytes, and the region outlives the queues.
        let sge =
            |piece: &Buffer| unsafe { Sge::new(piece.iova(), piece.len() as u32, piece.lkey()) };
        Self(std::array::from_fn(|id| sge(&buffers[id])))
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<Sge> {
        Some(self.0[id])
    }

    #[inline(always)]
    fn put_back(&mut self, _: Completion<'c>) {}
}

pub(super) struct Ours<'c, 't, P> {
    queues: Queues<'c, Tap<'t>>,
    cq: Cq,
    qp: Qp<Reliable>,
    qp_number: u32,
    pool: P,
    inputs: &'c Inputs,
    rkey: u32,
    _region: Region<'c, Tap<'t>>,
}

impl<'c, 't, P: Pool<'c>> Ours<'c, 't, P> {
    pub(super) fn new(
        context: &'c Context<'c, Tap<'t>>,
        slots: &'c mut [QueueSlot],
        inputs: &'c Inputs,
    ) -> Result<Self> {
        let shape = inputs.shape;
        let pd = context.create_pd()?;
        let allocation = Allocation::new(REQUESTS * MESSAGE).iova(shape.iova);
        let mut region = pd.allocate(allocation, Access::LOCAL_WRITE)?;
        let buffers = (0..REQUESTS).map(|id| region.buffer(id * MESSAGE..(id + 1) * MESSAGE));
        let pool = P::new(buffers.collect::<Result<_, _>>()?);

        let mut queues = Queues::new(context, slots)?;
        let cq = queues.create_cq(2 * shape.depth)?;
        let limits = QpLimits {
            send_depth: shape.depth,
            receive_depth: shape.depth,
            inline: shape.inline_limit,
            ..QpLimits::default()
        };
        let qp = queues.create_qp(&pd, cq, &QpConfig { limits, ..QpConfig::default() })?;
        let endpoint = queues.endpoint(qp)?;
        queues.connect(qp, &endpoint)?;
        let (qp_number, rkey) = (endpoint.qpn.get(), black_box(RKEY));
        Ok(Self { queues, cq, qp, qp_number, pool, inputs, rkey, _region: region })
    }

    #[inline(always)]
    fn write(&mut self, ids: Range<usize>) -> Result<()> {
        let mut sender = black_box(&mut self.queues).sender(self.qp)?;
        for id in ids {
            let remote = RemoteRegion::new(self.inputs.targets[id], MESSAGE as u64, self.rkey);
            let piece = self.pool.take(id).context(LOST)?;
            sender.write(piece, &remote, id as u64).map_err(refused)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn send_inline(&mut self, ids: Range<usize>) -> Result<()> {
        let mut sender = black_box(&mut self.queues).sender(self.qp)?;
        for id in ids {
            let data = &self.inputs.inline_data[id][..self.inputs.shape.message as usize];
            sender.send(Inline(data), id as u64).map_err(refused)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, ids: Range<usize>) -> Result<()> {
        let mut receiver = black_box(&mut self.queues).receiver(self.qp)?;
        for id in ids {
            receiver.receive(self.pool.take(id).context(LOST)?, id as u64).map_err(refused)?;
        }
        Ok(())
    }

    /// Takes up to `batch` completions, and returns the sum of one more than each id.
    #[inline(always)]
    fn reap(&mut self, batch: usize) -> Result<u64> {
        let mut sum = 0;
        for completion in black_box(&mut self.queues).completions(self.cq)?.take(batch) {
            completion.status()?;
            sum += completion.id + 1;
            self.pool.put_back(completion);
        }
        Ok(sum)
    }
}

const LOST: &str = "a buffer did not come back";

#[inline(always)]
fn refused<T>(rejected: Rejected<T, PostError>) -> anyhow::Error {
    anyhow!(rejected.error)
}

/// Calls `step` with the ids of each batch of a round, in a loop that is compiled for that batch.
macro_rules! each_batch {
    ($batch:expr, |$ids:ident| $step:expr) => {
        match $batch {
            Batch::One => each_batch!(@ Batch::One as usize, $ids, $step),
            Batch::Many => each_batch!(@ Batch::Many as usize, $ids, $step),
        }
    };
    (@ $size:expr, $ids:ident, $step:expr) => {
        for nth in 0..REQUESTS / $size {
            let $ids = nth * $size..(nth + 1) * $size;
            $step;
        }
    };
}

impl<'c, P: Pool<'c>> Side for Ours<'c, '_, P> {
    fn qp_number(&self) -> u32 {
        self.qp_number
    }

    fn post(&mut self, request: Request, batch: Batch) -> Result<()> {
        match request {
            Request::Write => each_batch!(batch, |ids| self.write(ids)?),
            Request::Inline => each_batch!(batch, |ids| self.send_inline(ids)?),
            Request::Receive => each_batch!(batch, |ids| self.receive(ids)?),
        }
        Ok(())
    }

    fn poll(&mut self, batch: Batch) -> Result<u64> {
        let mut sum = 0;
        each_batch!(batch, |ids| sum += self.reap(ids.len())?);
        Ok(sum)
    }

    fn write_and_poll(&mut self) -> Result<u64> {
        let mut sum = 0;
        for id in 0..REQUESTS {
            self.write(id..id + 1)?;
            sum += self.reap(1)?;
        }
        Ok(sum)
    }
}
