//! Our public API as a contender, on any [`Pool`].
//!
//! The compiler must assume that the queues have changed before each call, as it would after the rest
//! of a program, so it cannot keep their state in registers from one call to the next.

use std::arch::asm;
use std::array;
use std::hint::black_box;
use std::ops::Range;

use anyhow::{Context as _, Result, anyhow, bail};
use mlx4::sys::Syscalls;
use mlx4::{
    Access, Allocation, ConnectOptions, Context, Cq, Datagram, Destination, Endpoint, Gid, Inline,
    PostError, Qp, QpConfig, QpLimits, QueueSlot, Queues, Region, Rejected, RemoteRegion, Srq,
    SrqConfig, Work,
};

use super::plan::{Inputs, MAX_REQUESTS, MESSAGE, RKEY, Request, Step};
use super::pool::Pool;
use super::tuned::{Batch, REQUESTS, Tuned};
use super::{Scripted, Side};

pub(crate) struct Ours<'c, S: Syscalls, P> {
    queues: Queues<'c, S>,
    cq: Cq,
    qps: Vec<Qp>,
    datagram_qp: Option<Qp<Datagram>>,
    destinations: Vec<Destination>,
    srq: Option<Srq>,
    qp_numbers: Vec<u32>,
    pool: P,
    inputs: &'c Inputs,
    /// The inline data of each request.
    messages: [&'c [u8]; MAX_REQUESTS],
    rkey: u32,
    _region: Region<'c, S>,
}

impl<'c, S: Syscalls, P: Pool<'c>> Ours<'c, S, P> {
    /// Takes a slot for each queue pair, and two more.
    pub(crate) fn new(
        context: &'c Context<'c, S>,
        slots: &'c mut [QueueSlot],
        inputs: &'c Inputs,
    ) -> Result<Self> {
        let shape = inputs.shape;
        let pd = context.create_pd()?;
        let (pieces, len) = ((shape.requests * shape.pieces) as usize, shape.message as usize);
        let allocation = Allocation::new(pieces * len).iova(shape.iova);
        let mut region = pd.allocate(allocation, Access::LOCAL_WRITE)?;
        let buffers = (0..pieces).map(|at| region.buffer(at * len..(at + 1) * len));
        let pool = P::new(buffers.collect::<Result<_, _>>()?, shape.pieces as usize);

        let mut queues = Queues::new(context, slots)?;
        let cq = queues.create_cq(2 * shape.depth * shape.qps)?;
        let limits = QpLimits {
            send_depth: shape.depth,
            receive_depth: shape.depth,
            send_pieces: shape.pieces,
            inline: shape.inline_limit,
            ..QpLimits::default()
        };
        let shared = SrqConfig { depth: shape.depth, ..SrqConfig::default() };
        let srq = shape.shared.then(|| queues.create_srq(&pd, cq, &shared)).transpose()?;
        let config = QpConfig { limits, shared_receives: srq, ..QpConfig::default() };

        let (mut qps, mut qp_numbers, mut destinations) = (Vec::new(), Vec::new(), Vec::new());
        let datagram_qp = (shape.destinations > 0).then(|| queues.create_qp_of(&pd, cq, &config));
        let datagram_qp = datagram_qp.transpose()?;
        if let Some(qp) = datagram_qp {
            qp_numbers.push(queues.endpoint(qp)?.qpn.get());
            for nth in 0..shape.destinations {
                let peer = Endpoint::at(Gid::default(), nth as u16 + 1, nth + 2);
                destinations.push(queues.destination(qp, &peer, &ConnectOptions::default())?);
            }
        }
        while qp_numbers.len() < shape.qps as usize {
            let qp = queues.create_qp(&pd, cq, &config)?;
            let endpoint = queues.endpoint(qp)?;
            queues.connect(qp, &endpoint)?;
            qps.push(qp);
            qp_numbers.push(endpoint.qpn.get());
        }
        let (rkey, _region) = (black_box(RKEY), region);
        Ok(Self {
            queues,
            cq,
            qps,
            datagram_qp,
            destinations,
            srq,
            qp_numbers,
            pool,
            inputs,
            messages: array::from_fn(|id| inputs.inline(id)),
            rkey,
            _region,
        })
    }

    /// Runs a round's `work` in a function of its own, as the peer's is.
    #[inline(never)]
    fn apart<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        work(self)
    }

    #[inline(always)]
    fn write(&mut self, qp: Qp, ids: Range<usize>, targets: &[u64; MAX_REQUESTS]) -> Result<()> {
        let rkey = self.rkey;
        let mut sender = afresh(&mut self.queues).sender(qp)?;
        for id in ids {
            let remote = RemoteRegion::new(targets[id], MESSAGE as u64, rkey);
            let piece = self.pool.take(id).context(LOST)?;
            sender.write(piece, &remote, id as u64).map_err(refused)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn send_inline(&mut self, qp: Qp, ids: Range<usize>) -> Result<()> {
        let mut sender = afresh(&mut self.queues).sender(qp)?;
        for id in ids {
            sender.send(Inline(self.messages[id]), id as u64).map_err(refused)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn receive(&mut self, qp: Qp, ids: Range<usize>) -> Result<()> {
        let mut receiver = afresh(&mut self.queues).receiver(qp)?;
        for id in ids {
            receiver.receive(self.pool.take(id).context(LOST)?, id as u64).map_err(refused)?;
        }
        Ok(())
    }

    /// Sends request `id` to destination `targets(id)`.
    #[inline(always)]
    fn send_to(
        &mut self,
        qp: Qp<Datagram>,
        ids: Range<usize>,
        targets: impl Fn(usize) -> u64,
    ) -> Result<()> {
        let destinations = self.destinations.as_slice();
        let mut sender = afresh(&mut self.queues).sender(qp)?;
        for id in ids {
            let destination = &destinations[targets(id) as usize];
            let piece = self.pool.take(id).context(LOST)?;
            sender.send_to(piece, destination, id as u64).map_err(refused)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn post_steps(&mut self, steps: &[Step], batch: usize) -> Result<()> {
        for (nth, steps) in steps.chunks_exact(batch).enumerate() {
            let qp = self.qps[usize::from(steps[0].qp)];
            if steps[0].request == Request::Receive {
                self.receive(qp, nth..nth + 1)?;
                continue;
            }
            let mut sender = afresh(&mut self.queues).sender(qp)?;
            for (id, step) in (nth * batch..).zip(steps) {
                let work = Work { signalled: step.signalled, ..Work::signalled(id as u64) };
                let remote = RemoteRegion::new(step.target, REMOTE_LEN, self.rkey);
                if step.request == Request::Inline {
                    sender.send(Inline(self.messages[id]), work).map_err(refused)?;
                    continue;
                }
                let data = self.pool.take(id).context(LOST)?;
                match step.request {
                    Request::Write => sender.write(data, &remote, work).map_err(refused)?,
                    Request::Read => sender.read(data, &remote, work).map_err(refused)?,
                    Request::Immediate => {
                        sender.write_immediate(data, &remote, self.rkey, work).map_err(refused)?
                    }
                    Request::Add => {
                        sender.fetch_and_add(data, &remote, 1, work).map_err(refused)?
                    }
                    _ => sender.send(data, work).map_err(refused)?,
                }
            }
        }
        Ok(())
    }

    /// Takes up to `batch` completions, and returns the sum of one more than each id.
    #[inline(always)]
    fn reap(&mut self, batch: usize) -> Result<u64> {
        let mut sum = 0;
        for completion in afresh(&mut self.queues).completions(self.cq)?.take(batch) {
            completion.status()?;
            sum += completion.id + 1;
            self.pool.put_back(completion);
        }
        Ok(sum)
    }
}

/// Code that the compiler cannot see may have changed the queues.
#[inline(always)]
fn afresh<T>(queues: &mut T) -> &mut T {
    // SAFETY: it is only a comment.
    unsafe { asm!("/* {} */", in(reg) &raw mut *queues, options(nostack, preserves_flags)) };
    queues
}

/// Room for the longest list of pieces.
const REMOTE_LEN: u64 = 4096;

const LOST: &str = "a buffer did not come back";

#[inline(always)]
fn refused<T>(rejected: Rejected<T, PostError>) -> anyhow::Error {
    anyhow!(rejected.error)
}

/// Adds up `step` for the ids of each batch of a round, in a loop that is compiled for that batch.
macro_rules! each_batch {
    ($ours:expr, $batch:expr, |$this:ident, $ids:ident| $step:expr) => {
        match $batch {
            Batch::One => each_batch!(@ $ours, Batch::One as usize, $this, $ids, $step),
            Batch::Many => each_batch!(@ $ours, Batch::Many as usize, $this, $ids, $step),
        }
    };
    (@ $ours:expr, $size:expr, $this:ident, $ids:ident, $step:expr) => {
        $ours.apart(move |$this| {
            let mut sum = 0;
            for nth in 0..REQUESTS / $size {
                let $ids = nth * $size..(nth + 1) * $size;
                sum += $step;
            }
            anyhow::Ok(sum)
        })
    };
}

impl<S: Syscalls, P> Side for Ours<'_, S, P> {
    fn qp_numbers(&self) -> Vec<u32> {
        self.qp_numbers.clone()
    }
}

impl<'c, S: Syscalls, P: Pool<'c> + Send> Scripted for Ours<'c, S, P> {
    fn follow(&mut self, steps: &[Step], batch: usize) -> Result<()> {
        if let Some(qp) = self.datagram_qp {
            return (0..steps.len())
                .try_for_each(|id| self.send_to(qp, id..id + 1, |id| steps[id].target));
        }
        if let Some(srq) = self.srq {
            return (0..steps.len()).try_for_each(|id| {
                let mut receiver = afresh(&mut self.queues).shared_receiver(srq)?;
                receiver.receive(self.pool.take(id).context(LOST)?, id as u64).map_err(refused)
            });
        }
        match batch {
            1 => self.apart(|ours| ours.post_steps(steps, 1)),
            _ => self.apart(|ours| ours.post_steps(steps, batch)),
        }
    }

    fn drain(&mut self) -> Result<u64> {
        self.apart(|ours| ours.reap(usize::MAX))
    }
}

impl<'c, S: Syscalls, P: Pool<'c>> Tuned for Ours<'c, S, P> {
    fn post(&mut self, request: Request, batch: Batch) -> Result<()> {
        let targets = &self.inputs.targets;
        let posted = match (request, self.qps.first().copied(), self.datagram_qp) {
            (Request::Write, Some(qp), _) => {
                each_batch!(self, batch, |ours, ids| ours.write(qp, ids, targets).map(|()| 0)?)
            }
            (Request::Inline, Some(qp), _) => {
                each_batch!(self, batch, |ours, ids| ours.send_inline(qp, ids).map(|()| 0)?)
            }
            (Request::Receive, Some(qp), _) => {
                each_batch!(self, batch, |ours, ids| ours.receive(qp, ids).map(|()| 0)?)
            }
            (Request::Datagram, _, Some(qp)) => each_batch!(self, batch, |ours, ids| {
                ours.send_to(qp, ids, |id| targets[id]).map(|()| 0)?
            }),
            _ => bail!("only scripts post that"),
        };
        posted.map(drop)
    }

    fn poll(&mut self, batch: Batch) -> Result<u64> {
        each_batch!(self, batch, |ours, ids| ours.reap(ids.len())?)
    }

    fn write_and_poll(&mut self) -> Result<u64> {
        let (qp, targets) = (self.qps[0], &self.inputs.targets);
        each_batch!(@ self, 1, ours, ids, {
            ours.write(qp, ids, targets)?;
            ours.reap(1)?
        })
    }
}
