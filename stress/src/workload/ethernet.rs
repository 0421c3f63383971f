//! Raw frames, looped back through the card's second port.

use mlx4::command::Verb;
use mlx4::ethernet::{Delivery, Frame, Rule, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::sys::Syscalls;
use mlx4::{Buffer, Errno, Error, Pool, PoolCache, heapless};

use super::{BUFFER_SIZE, DEPTH, Trust, Workload};
use crate::Noise;

const PORT: u8 = 2;
/// Two addresses, and the type for local experiments. The frame's number follows.
const HEADER: &[u8] = b"\x02\0\0\0\0\x01\x02\0\0\0\0\x02\x88\xb5";
/// The card pads a frame that is shorter.
const SHORTEST: usize = 60;

pub(super) struct Lane<'c, S: Syscalls> {
    rx: Option<RxGroup<'c, S>>,
    tx: Option<TxQueue<'c, S>>,
    unsent: heapless::Vec<Frame<Buffer<'c>>, 8>,
    cache: PoolCache<'c>,
    /// A queue's creation has failed. If its undoing failed too, it stays until the file closes.
    pub(super) may_be_littered: bool,
}

impl<'c, S: Syscalls> Lane<'c, S> {
    pub(super) fn new(pool: &Pool<'c>) -> Result<Self, Error> {
        let (unsent, cache) = (heapless::Vec::new(), pool.cache(2)?);
        Ok(Self { rx: None, tx: None, unsent, cache, may_be_littered: false })
    }

    pub(super) fn take_down(&mut self) -> Result<(), Error> {
        self.unsent.clear();
        if let Some(tx) = self.tx.take()
            && let Err(refused) = tx.destroy(&mut self.cache)
        {
            self.tx = Some(refused.value);
            return Err(refused.error);
        }
        if let Some(rx) = self.rx.take()
            && let Err(refused) = rx.destroy(&mut self.cache)
        {
            self.rx = Some(refused.value);
            return Err(refused.error);
        }
        self.cache.flush();
        Ok(())
    }
}

impl<'c, S: Syscalls> Workload<'c, S> {
    /// Sends a frame and takes those that have arrived, or now and then starts afresh.
    pub(super) fn exchange_frames(&mut self, noise: &mut Noise<'_>) -> Result<(), Error> {
        let number = self.flights.new_number();
        let len = SHORTEST + (noise.below(BUFFER_SIZE + 400) >> noise.below(8));
        let mut bytes = [HEADER, &number.to_ne_bytes(), &self.bytes(len)].concat();
        bytes.truncate(len);
        let buffers = self.take();
        let Lane { rx: Some(rx), tx: Some(tx), unsent, cache, .. } = &mut self.lane else {
            return self.rebuild_lane(noise);
        };
        if noise.one_in(64) {
            return self.lane.take_down();
        }
        if let Some(buffers) = buffers.filter(|_| unsent.len() + 2 <= unsent.capacity()) {
            let pieces = bytes.chunks(BUFFER_SIZE).zip(buffers).enumerate();
            unsent.extend(pieces.map(|(nth, (piece, mut buffer))| {
                buffer.set(piece).unwrap();
                Frame { continues: nth == 0 && len > BUFFER_SIZE, ..Frame::new(buffer) }
            }));
            self.flights.messages.insert(number, bytes);
        }
        if noise.one_in(2) {
            tx.tx_burst(cache, unsent)?;
        }

        let (mut arrived, mut frame) = (heapless::Vec::<_, 4>::new(), Vec::new());
        rx[0].rx_burst(cache, &mut arrived)?;
        for Frame { buffer, continues, received, .. } in arrived {
            let _any_cqe_will_do = (received.transport(), received.network(), received.hash());
            frame.extend(buffer.bytes()?);
            if !continues {
                self.check_frame(&std::mem::take(&mut frame));
            }
        }
        Ok(())
    }

    fn check_frame(&mut self, frame: &[u8]) {
        if self.trust != Trust::None {
            self.check_message(frame, HEADER.len());
            self.counts.frames += 1;
        }
    }

    fn rebuild_lane(&mut self, noise: &mut Noise<'_>) -> Result<(), Error> {
        let lane = &mut self.lane;
        lane.take_down()?;
        let (queues, segments) = (1 + noise.below(2), 1 + noise.below(2) as u32);
        let rx = RxConfig { port: PORT, queues, depth: DEPTH / 2, segments, ..RxConfig::default() };
        let (inline, delivery) = (noise.pick(&[0, 100]), Delivery::Port);
        let tx =
            TxConfig { port: PORT, depth: DEPTH, segments: 2, inline, delivery, ..<_>::default() };
        let mut build = || {
            lane.rx
                .insert(RxGroup::new(&self.pd, &rx, &mut lane.cache)?)
                .steer(Rule::Promiscuous)?;
            TxQueue::new(&self.pd, &tx)
        };
        match build() {
            Ok(tx) => lane.tx = Some(tx),
            // A work queue that was left behind keeps its block of numbers open, as under Linux.
            Err(Error::Pin { verb: Verb::CreateWq, fault, .. })
                if lane.may_be_littered && fault.errno == Errno::EINVAL => {}
            Err(error) => {
                lane.may_be_littered = true;
                return Err(error);
            }
        }
        Ok(())
    }
}
