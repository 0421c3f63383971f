//! Bursts of Ethernet frames beside DPDK's mlx4 driver.

mod card;
mod dpdk;

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use mlx4::ethernet::{
    Frame, FrameBuffer, RawBuffer, RxConfig, RxGroup, RxQueue, Supply, TxConfig, TxQueue,
};
use mlx4::{Access, Context, Error, Pd, PoolConfig, Slot, heapless};

use self::card::{Card, Rig};
use crate::measure::{compare, time};
use crate::report::Row;
use crate::tap::Tap;

/// As in `dpdk.c`.
const BURST: usize = 32;
const FRAME: u32 = 64;
const DEPTH: u32 = 512;
const BUFFERS: usize = 2047;
const BUFFER_SIZE: usize = 2048;
const HEADROOM: usize = 128;

const BURSTS: usize = 6;
const ROUND: usize = BURSTS * BURST;

#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
enum Work {
    Receive,
    Transmit,
    Forward,
}

pub(crate) struct Case(&'static str, Work);

pub(crate) const CASES: &[Case] = &[
    Case("eth.rx.32", Work::Receive),
    Case("eth.tx.32", Work::Transmit),
    Case("eth.forward.32", Work::Forward),
];

/// Does what `dpdk_round` does.
#[inline(never)]
fn round<'c, B: FrameBuffer>(
    work: Work,
    rx: &mut RxQueue<'c, Tap<'_>, B>,
    tx: &mut TxQueue<'c, Tap<'_>, B>,
    supply: &mut impl Supply<B>,
) -> Result<u64, Error> {
    let (mut frames, mut bytes) = (heapless::Vec::<_, BURST>::new(), 0);
    for _ in 0..BURSTS {
        if work != Work::Transmit {
            black_box(&mut *rx).rx_burst(supply, &mut frames)?;
        } else {
            frames.extend((0..BURST).map_while(|_| supply.take()).map(|mut buffer| {
                buffer.fill(FRAME);
                Frame::new(buffer)
            }));
        }
        if work != Work::Receive {
            bytes += u64::from(FRAME) * black_box(&mut *tx).tx_burst(supply, &mut frames)? as u64;
        } else {
            for Frame { buffer, .. } in frames.drain(..) {
                bytes += buffer.bytes().map_or(0, |bytes| bytes.len() as u64);
                supply.give(buffer);
            }
        }
    }
    Ok(bytes)
}

/// Times `round` between the card's two parts, and checks that it moved every frame.
fn timed(
    work: Work,
    card: &mut Card,
    round: impl FnOnce() -> Result<u64, Error>,
) -> Result<Duration> {
    if work != Work::Transmit {
        card.deliver()?;
    }
    let (elapsed, bytes) = time(round);
    ensure!(bytes? == u64::from(FRAME) * ROUND as u64, "a contender moved too few frames");
    if work != Work::Receive {
        card.transmit()?;
    }
    Ok(elapsed)
}

fn contender<'c, 't, B: FrameBuffer, U: Supply<B>>(
    work: Work,
    rig: &Rig,
    pd: &Pd<'c, Tap<'t>>,
    mut supply: U,
) -> Result<impl FnMut() -> Result<Duration> + use<'c, 't, B, U>> {
    let mut tx = TxQueue::new(pd, &TxConfig { depth: DEPTH, ..TxConfig::default() })?;
    let mut rx = RxGroup::new(pd, &RxConfig { depth: DEPTH, ..RxConfig::default() }, &mut supply)?;
    // SAFETY: the queues were made in that order, and go with the card.
    let mut card = unsafe { rig.take_over() }?;
    Ok(move || timed(work, &mut card, || round(work, &mut rx[0], &mut tx, &mut supply)))
}

impl crate::Case for Case {
    fn name(&self) -> &'static str {
        self.0
    }

    fn run(&self, samples: NonZeroUsize) -> Result<Row> {
        let (work, safe_rig, raw_rig) = (self.1, Rig::new()?, Rig::new()?);
        let [mut safe_slots, mut raw_slots] = [(); 2].map(|()| [const { Slot::new() }; 2]);
        let safe = Context::open(safe_rig.tap()?, &mut safe_slots)?;
        let raw = Context::open(raw_rig.tap()?, &mut raw_slots)?;
        let (safe, raw) = (safe.create_pd()?, raw.create_pd()?);

        let pool = PoolConfig { headroom: HEADROOM, ..PoolConfig::new(BUFFERS, BUFFER_SIZE) };
        let cache = safe.allocate_pool(&pool)?.cache(mlx4::PoolCache::MAX_BATCH)?;
        let cell = HEADROOM + BUFFER_SIZE;
        let region = raw.allocate(BUFFERS * cell, Access::LOCAL_WRITE)?;
        let stack = (0..BUFFERS).map(|index| {
            let start = ptr::with_exposed_provenance_mut(region.iova() as usize + index * cell);
            let memory = NonNull::new(ptr::slice_from_raw_parts_mut(start, cell))?;
            // SAFETY: the cells are apart, and the region outlives the queues.
            unsafe { RawBuffer::new(memory, HEADROOM, region.lkey(), index as u64) }
        });
        let stack = stack.collect::<Option<heapless::Vec<_, BUFFERS>>>().context("no buffer")?;

        let dpdk = dpdk::start()?;
        let [ours, raw, peer] = compare(
            [
                &mut contender(work, &safe_rig, &safe, cache)?,
                &mut contender(work, &raw_rig, &raw, stack)?,
                &mut || dpdk.round(work),
            ],
            ROUND,
            samples,
        )?;
        Ok(Row {
            case: self.0,
            ours,
            raw: Some(raw),
            peer,
            peer_name: dpdk.name,
            target: 2.0,
            note: None,
        })
    }
}
