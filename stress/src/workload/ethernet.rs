//! Raw frames, looped back through the card's second port.

use mlx4::ethernet::{Delivery, Frame, Rule, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::sys::Syscalls;
use mlx4::{Buffer, Error, Pool, PoolCache, heapless};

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
}

impl<'c, S: Syscalls> Lane<'c, S> {
    pub(super) fn new(pool: &Pool<'c>) -> Result<Self, Error> {
        let (unsent, cache) = (heapless::Vec::new(), pool.cache(2)?);
        Ok(Self { rx: None, tx: None, unsent, cache })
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
        // A work queue that a failed undo left keeps its block of numbers open, as under Linux.
        self.pd.context().sweep()?;
        let (queues, segments) = (1 + noise.below(2), 1 + noise.below(2) as u32);
        let rx = RxConfig { port: PORT, queues, depth: DEPTH / 2, segments, ..RxConfig::default() };
        let (inline, delivery) = (noise.pick(&[0, 100]), Delivery::Port);
        let tx =
            TxConfig { port: PORT, depth: DEPTH, segments: 2, inline, delivery, ..<_>::default() };
        lane.rx.insert(RxGroup::new(&self.pd, &rx, &mut lane.cache)?).steer(Rule::Promiscuous)?;
        lane.tx = Some(TxQueue::new(&self.pd, &tx)?);
        Ok(())
    }
}

/// From each call in turn, every call fails: those that make queues, and those that would undo them.
#[test]
fn a_sweep_ends_the_queues_that_a_drop_could_not() {
    use mlx4::sys::{Injector, When};

    use crate::rig;

    let (model, faults) =
        (mlx4_sim::SimPlatform::new(&rig::options(&mut Noise(&[]))), Injector::new());
    let trial = |card: &rig::Card<'_>, passing| {
        rig::with_context(card, &faults, |context| {
            let pd = context.create_pd()?;
            let pool = pd.allocate_pool(&mlx4::PoolConfig::new(32, BUFFER_SIZE))?;
            let held = || (card.slots_in_use(), model.model(|card| card.host().allocated_bytes()));
            let (mut cache, before) = (pool.cache(2)?, held());
            faults.fail(When::Calls(passing..u64::MAX), mlx4::Errno::EIO);
            let rx = RxConfig { port: PORT, queues: 2, depth: DEPTH, ..RxConfig::default() };
            drop(RxGroup::<_>::new(&pd, &rx, &mut cache).and_then(|mut group| {
                group.steer(Rule::Promiscuous)?;
                TxQueue::<_>::new(&pd, &TxConfig { port: PORT, depth: DEPTH, ..<_>::default() })
            }));
            let failures = faults.disarm();
            context.sweep()?;
            assert_eq!(held(), before, "after {passing} calls");
            Ok(failures)
        })
    };
    let trials = |card: &rig::Card<'_>| (0..).take_while(|&n| trial(card, n).unwrap() != 0).count();
    assert!(rig::with_card(&model, &mlx4::native::CommandInjector::new(), trials).unwrap() > 20);
    assert_eq!(model.model(|card| card.take_violations()), []);
}
