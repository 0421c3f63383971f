//! A transmit queue whose frames go to a group of receive queues on the same port.

use mlx4::ethernet::{
    Delivery, Filter, Frame, FrameBuffer, Offload, RxConfig, RxGroup, RxQueue, Supply, TxConfig,
    TxQueue,
};
use mlx4::heapless::Vec;
use mlx4::{Contiguity, Pool, PoolCache, PoolConfig};
use uverbs::Buffer;
use uverbs::sys::Syscalls;

use super::Bench;
use super::packet::{FROM, TO};
use crate::Outcome;
use crate::loopback::PATIENCE;

pub(super) type Frames<'c> = Vec<Frame<Buffer<'c>>, 32>;

pub(super) const BUFFERS: usize = 128;

pub(super) fn rx_config() -> RxConfig {
    RxConfig { depth: 16, ..RxConfig::default() }
}

pub(super) fn tx_config() -> TxConfig {
    TxConfig { depth: 16, delivery: Delivery::Port, ..TxConfig::default() }
}

pub(super) fn pool<'c, S: Syscalls>(
    pd: &mlx4::Pd<'c, S>,
    count: usize,
    size: usize,
) -> Outcome<Pool<'c>> {
    Ok(pd.allocate_pool(&PoolConfig {
        contiguity: Contiguity::Pages,
        ..PoolConfig::new(count, size)
    })?)
}

/// Repeats `step` until it says that it is done.
#[track_caller]
pub(super) fn until<S: Syscalls>(
    bench: &Bench<'_, S>,
    mut step: impl FnMut() -> Outcome<bool>,
) -> Outcome {
    let backend = bench.context.backend();
    let deadline = backend.now() + PATIENCE;
    while !step()? {
        ensure!(backend.now() < deadline);
        backend.relax();
    }
    Ok(())
}

/// Sends all of `frames`, and waits until the card has delivered them.
pub(super) fn flush<S: Syscalls, B: FrameBuffer, const N: usize>(
    bench: &Bench<'_, S>,
    tx: &mut TxQueue<'_, S, B>,
    supply: &mut impl Supply<B>,
    frames: &mut Vec<Frame<B>, N>,
) -> Outcome {
    until(bench, || {
        Ok(tx.tx_burst(supply, frames).map(|_| frames.is_empty() && tx.outstanding() == 0)?)
    })
}

/// Appends the frames that have arrived, except those that others on the network sent.
pub(super) fn collect<'c, S: Syscalls>(
    queue: &mut RxQueue<'c, S>,
    cache: &mut PoolCache<'c>,
    frames: &mut Frames<'c>,
) -> Outcome {
    queue.rx_burst(cache, frames)?;
    let mut kept = None;
    frames.retain(|frame| {
        let is_ours = || frame.buffer.bytes().is_ok_and(|bytes| bytes.get(6..12) == Some(&FROM));
        let keep = kept.unwrap_or_else(is_ours);
        kept = frame.continues.then_some(keep);
        keep
    });
    Ok(())
}

pub(super) struct Rig<'b, 'c, S: Syscalls> {
    pub(super) bench: &'b Bench<'c, S>,
    pub(super) rx: RxGroup<'c, S>,
    pub(super) tx: TxQueue<'c, S>,
    pub(super) cache: PoolCache<'c>,
    pub(super) pool: Pool<'c>,
}

impl<'b, 'c, S: Syscalls> Rig<'b, 'c, S> {
    /// The group takes the frames for [`TO`].
    pub(super) fn new(bench: &'b Bench<'c, S>, rx: &RxConfig, tx: &TxConfig) -> Outcome<Self> {
        let pool = pool(&bench.pd, BUFFERS, 2048)?;
        let mut cache = pool.cache(8)?;
        let mut rx = RxGroup::new(&bench.pd, rx, &mut cache)?;
        rx.steer(Filter { priority: 100, ..Filter::to(TO) })?;
        Ok(Self { bench, rx, tx: TxQueue::new(&bench.pd, tx)?, cache, pool })
    }

    /// Appends a frame, cut into as many buffers as it needs.
    pub(super) fn load(
        &mut self,
        frames: &mut Frames<'c>,
        bytes: &[u8],
        offload: Offload,
    ) -> Outcome {
        let mut pieces = bytes.chunks(self.cache.buffer_size()).peekable();
        while let Some(piece) = pieces.next() {
            let mut buffer = some!(self.cache.take());
            buffer.set(piece)?;
            let frame = Frame { continues: pieces.peek().is_some(), offload, ..Frame::new(buffer) };
            ensure!(frames.push(frame).is_ok());
        }
        Ok(())
    }

    pub(super) fn flush(&mut self, frames: &mut Frames<'c>) -> Outcome {
        flush(self.bench, &mut self.tx, &mut self.cache, frames)
    }

    pub(super) fn send(&mut self, bytes: &[u8], offload: Offload) -> Outcome {
        let mut frames = Frames::new();
        self.load(&mut frames, bytes, offload)?;
        self.flush(&mut frames)
    }

    /// Waits for exactly `count` segments on the first queue.
    pub(super) fn receive(&mut self, count: usize) -> Outcome<Frames<'c>> {
        let mut frames = Frames::new();
        until(self.bench, || {
            collect(&mut self.rx[0], &mut self.cache, &mut frames).map(|()| frames.len() >= count)
        })?;
        ensure!(frames.len() == count);
        Ok(frames)
    }

    pub(super) fn receive_one(&mut self) -> Outcome<Frame<Buffer<'c>>> {
        Ok(some!(self.receive(1)?.pop()))
    }

    /// The buffers that no queue and no frame holds.
    pub(super) fn unused_buffers(&self) -> usize {
        self.cache.len() + self.pool.available()
    }

    /// Destroys the queues, and checks that the pool is whole again.
    pub(super) fn finish(mut self) -> Outcome {
        self.rx.destroy(&mut self.cache)?;
        self.tx.destroy(&mut self.cache)?;
        self.cache.flush();
        ensure!(self.pool.available() == BUFFERS);
        Ok(())
    }
}
