//! The model's traffic for `forward`: numbered frames into each port, expected back on the other.

use std::time::{Duration, Instant};

use anyhow::{Context as _, ensure};
use mlx4::ethernet::{Filter, Frame, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::{Context, Mac, PoolConfig, Slot, heapless::Vec, sys::Syscalls};

use crate::cable;
use crate::device::Program;

const FRAMES: u64 = 100_000;
/// Fewer than a receive ring takes, so that none is dropped.
const IN_FLIGHT: u64 = 256;
const PROBE_INTERVAL: Duration = Duration::from_millis(50);
const ADDRESS: Mac = [2, 0, 0, 0, 0, 1];
/// IEEE keeps this type for experiments.
const ETHER_TYPE: [u8; 2] = [0x88, 0xb5];

fn frame(number: u64) -> std::vec::Vec<u8> {
    [&ADDRESS[..], &ADDRESS, &ETHER_TYPE, &number.to_be_bytes(), &[0; 42]].concat()
}

const BURST: usize = 32;

pub(crate) struct Traffic;

impl Program for Traffic {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()> {
        let mut slots = [const { Slot::new() }; 2];
        let context = Context::open(backend, &mut slots)?;
        let pd = context.create_pd()?;
        let count = RxConfig::default().buffers() + TxConfig::default().buffers() + 2 * BURST;
        let mut cache = pd.allocate_pool(&PoolConfig::new(count, 64))?.cache(32)?;
        for (from, to) in [(1, 2), (2, 1)] {
            let mut tx = TxQueue::new(&pd, &TxConfig { port: from, ..TxConfig::default() })?;
            let mut rx =
                RxGroup::new(&pd, &RxConfig { port: to, ..RxConfig::default() }, &mut cache)?;
            rx.steer(Filter::to(ADDRESS))?;
            let (mut outgoing, mut incoming) = (Vec::<_, BURST>::new(), Vec::<_, BURST>::new());
            let (mut sent, mut returned, mut progress) = (0, 0, Instant::now());
            while returned < FRAMES {
                ensure!(cable::is_plugged_in(), "only {returned} of {FRAMES} frames came back");
                // The first frame is repeated until the forwarder is up.
                if returned == 0 && progress.elapsed() > PROBE_INTERVAL {
                    (sent, progress) = (0, Instant::now());
                }
                let window = if returned == 0 { 1 } else { IN_FLIGHT };
                while sent < FRAMES.min(returned + window) && !outgoing.is_full() {
                    let mut buffer = cache.take().context("the pool is empty")?;
                    buffer.set(&frame(sent))?;
                    outgoing.extend([Frame::new(buffer)]);
                    sent += 1;
                }
                if tx.tx_burst(&mut cache, &mut outgoing)?
                    + rx[0].rx_burst(&mut cache, &mut incoming)?
                    == 0
                {
                    context.backend().relax();
                }
                for Frame { buffer, .. } in incoming.drain(..) {
                    if buffer.bytes()? == frame(returned) {
                        returned += 1;
                    } else {
                        ensure!(buffer.bytes()? == frame(0), "frame {returned} came back changed");
                    }
                    cache.give(buffer).map_err(mlx4::Error::from)?;
                }
            }
            println!(
                "peer: sent {FRAMES} packets to port {from}, and got them back intact from port {to}"
            );
        }
        Ok(())
    }
}
