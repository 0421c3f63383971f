//! Frames of every shape, and what happens when there is no room for them.

use core::ptr::NonNull;

use mlx4::ethernet::{
    Filter, Frame, FrameBuffer, Offload, RawBuffer, RxConfig, RxGroup, TxConfig, TxQueue,
};
use mlx4::heapless::Vec;
use uverbs::sys::Syscalls;
use uverbs::{Access, Context, Error, PostError, Slot};

use super::Bench;
use super::packet::{Bytes, Packet, TO};
use super::rig::{BUFFERS, Frames, Rig, flush, pool, rx_config, tx_config, until};
use crate::Outcome;

pub(super) fn frames_lap_the_rings<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let (mut count, mut bytes) = (0, 0);
    for burst in (1..=16).chain([16; 4]) {
        let packet =
            |nth| Packet { len: 60 + (count + nth) * 7, position: count + nth, ..Packet::SMALL };
        let mut frames = Frames::new();
        (0..burst)
            .try_for_each(|nth| rig.load(&mut frames, &packet(nth).bytes(), Offload::None))?;
        bench.probe.take_counts();
        rig.flush(&mut frames)?;
        for (nth, frame) in rig.receive(burst)?.into_iter().enumerate() {
            ensure!(!frame.continues && frame.buffer.bytes()? == packet(nth).bytes());
            bytes += frame.buffer.len() as u64;
        }
        ensure!(bench.probe.take_counts().calls == 0);
        count += burst;
    }
    let (received, sent) = (rig.rx[0].counters(), rig.tx.counters());
    ensure!(
        [received.frames, sent.frames] == [count as u64; 2]
            && [received.bytes, sent.bytes] == [bytes; 2]
    );
    rig.finish()
}

pub(super) fn inline_frames_of_every_size<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    const INLINE: usize = 200;
    let mut rig =
        Rig::new(bench, &rx_config(), &TxConfig { inline: INLINE as u32, ..tx_config() })?;
    // A frame that is alone goes by BlueFlame.
    for (len, burst) in (60..INLINE + 8).zip([1, 2].into_iter().cycle()) {
        let (bytes, mut frames) =
            (Packet { len, position: len, ..Packet::SMALL }.bytes(), Frames::new());
        (0..burst).try_for_each(|_| rig.load(&mut frames, &bytes, Offload::None))?;
        let free = rig.unused_buffers();
        ensure!(rig.tx.tx_burst(&mut rig.cache, &mut frames)? == burst);
        ensure!(rig.unused_buffers() - free == if len <= INLINE { burst } else { 0 });
        rig.flush(&mut frames)?;
        ensure!(rig.receive(burst)?.iter().all(|frame| frame.buffer.bytes() == Ok(&bytes)));
    }
    rig.finish()
}

pub(super) fn a_jumbo_frame_lies_in_segments<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let usual = bench.context.link(1)?.mtu;
    bench.context.set_mtu(1, 9000)?;
    let exchange = || {
        ensure!(bench.context.link(1)?.mtu == 9000);
        until(bench, || Ok(bench.context.port(1)?.require_active().is_ok()))?;
        let rx = RxConfig { depth: 3, segments: 5, ..rx_config() };
        let mut rig = Rig::new(bench, &rx, &TxConfig { segments: 5, ..tx_config() })?;
        ensure!((rig.rx[0].depth(), rig.rx[0].segments()) == (4, 8));
        ensure!(rig.unused_buffers() == BUFFERS - rx.buffers());
        for len in [9014, 64, 2048, 2049, 4096, 9000, 1500, 6145] {
            let bytes = Packet { len, position: len, ..Packet::SMALL }.bytes();
            rig.send(&bytes, Offload::None)?;
            let frames = rig.receive(len.div_ceil(2048))?;
            ensure!(frames.iter().position(|frame| !frame.continues) == Some(frames.len() - 1));
            let pieces = frames.iter().flat_map(|frame| frame.buffer.bytes().unwrap_or_default());
            ensure!(pieces.copied().collect::<Bytes>() == bytes);
        }
        refused!(rig.rx[0].rx_burst(&mut rig.cache, &mut Vec::<_, 7>::new()), Error::Invalid(_));
        rig.finish()
    };
    let outcome = exchange();
    // Twice, since whoever runs the case may make one call fail, and the port must be put back.
    bench.context.set_mtu(1, usual).or_else(|_| bench.context.set_mtu(1, usual))?;
    until(bench, || Ok(bench.context.port(1)?.require_active().is_ok()))?;
    outcome
}

pub(super) fn a_full_ring_and_an_empty_pool_lose_no_buffer<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let tx = TxConfig { depth: 5, ..tx_config() };
    let mut rig = Rig::new(bench, &rx_config(), &tx)?;
    let (mut frames, numbered) =
        (Frames::new(), |position| Packet { position, ..Packet::SMALL }.bytes());
    (0..12).try_for_each(|nth| rig.load(&mut frames, &numbered(nth), Offload::None))?;
    ensure!(rig.tx.tx_burst(&mut rig.cache, &mut frames)? == 5);
    ensure!(frames.len() == 12 - tx.buffers());
    ensure!(rig.tx.room() == 0 && rig.tx.counters().full == 1);
    rig.flush(&mut frames)?;

    let hoard: Vec<_, BUFFERS> = core::iter::from_fn(|| rig.cache.take()).collect();
    let received = rig.receive(12)?;
    ensure!(
        received.iter().enumerate().all(|(nth, frame)| frame.buffer.bytes() == Ok(&numbered(nth)))
    );
    ensure!(rig.rx[0].posted() == 4 && rig.rx[0].counters().starved != 0);
    drop((hoard, received));
    rig.receive(0)?;
    ensure!(rig.rx[0].posted() == 16);
    rig.finish()
}

pub(super) fn runt_and_oversize_frames_are_counted<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let too_long = Packet { len: usize::from(rig.tx.mtu()) + 19, ..Packet::SMALL }.bytes();
    let (good, mut frames) = (Packet::SMALL.bytes(), Frames::new());
    for bytes in [&good[..16], &good, &too_long] {
        rig.load(&mut frames, bytes, Offload::None)?;
    }
    // The last frame is dropped, and the one before it must still be reported done.
    rig.flush(&mut frames)?;
    let sent = rig.tx.counters();
    ensure!([sent.frames, sent.runts, sent.oversize] == [1; 3]);
    ensure!(rig.receive_one()?.buffer.bytes()? == good);

    // With no buffer to spare, only those that a dropped frame leaves can take the next.
    let mut small = pool(&bench.pd, 2, 128)?.cache(2)?;
    let mut narrow = RxGroup::new(&bench.pd, &RxConfig { depth: 2, ..rx_config() }, &mut small)?;
    narrow.steer(Filter::to(TO))?;
    for count in 1..=5 {
        rig.send(&Packet { len: 129, ..Packet::SMALL }.bytes(), Offload::None)?;
        until(bench, || {
            Ok(narrow[0]
                .rx_burst(&mut small, &mut frames)
                .map(|_| narrow[0].counters().oversize == count)?)
        })?;
    }
    rig.send(&good, Offload::None)?;
    until(bench, || Ok(narrow[0].rx_burst(&mut small, &mut frames)? != 0))?;
    ensure!(frames.len() == 1 && frames[0].buffer.bytes()? == good);
    rig.finish()
}

pub(super) fn unsendable_frames_are_handed_back<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = [const { Slot::new() }; 2];
    let other = Context::open((bench.open)()?, &mut slots)?;
    let mut foreign = pool::<S>(&other.create_pd()?, 2, 64)?.cache(1)?;
    refused!(
        RxGroup::new(&bench.pd, &rx_config(), &mut foreign),
        Error::Post(PostError::ForeignBuffer)
    );

    let mut cache = pool(&bench.pd, 4, 64)?.cache(4)?;
    let (mut tx, mut frames) = (TxQueue::new(&bench.pd, &tx_config())?, Frames::new());
    frames.extend(
        [cache.take(), foreign.take(), cache.take(), cache.take()]
            .into_iter()
            .flatten()
            .map(Frame::new),
    );
    refused!(tx.tx_burst(&mut cache, &mut frames), Error::Post(PostError::ForeignBuffer));
    ensure!(tx.counters().frames == 1 && frames.remove(0).buffer.is_source_for(other.id()));

    frames[0].continues = true;
    refused!(tx.tx_burst(&mut cache, &mut frames), Error::Post(PostError::TooManyPieces));
    frames[1].continues = true;
    refused!(tx.tx_burst(&mut cache, &mut frames), Error::Invalid(_));
    (frames[0].continues, frames[1].continues) = (false, false);
    frames[0].offload = Offload::Segmentation { header_len: 54, mss: 1000 };
    refused!(tx.tx_burst(&mut cache, &mut frames), Error::OverLimit { asked: 54, limit: 0, .. });
    ensure!(frames.len() == 2 && tx.counters().frames == 1);
    frames.clear();
    flush(bench, &mut tx, &mut cache, &mut frames)
}

pub(super) fn raw_buffers_keep_their_cookies_and_headroom<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    const CELL: usize = 256;
    const HEADROOM: usize = 128;
    let region = bench.pd.allocate(8 * CELL, Access::LOCAL_WRITE)?;
    let start =
        some!(NonNull::new(core::ptr::with_exposed_provenance_mut::<u8>(region.iova() as usize)));
    // SAFETY: the cells are apart, and the region outlives the queues.
    let cell = |cookie: usize| unsafe {
        let memory = NonNull::slice_from_raw_parts(start.add(cookie * CELL), CELL);
        RawBuffer::new(memory, HEADROOM, region.lkey(), cookie as u64)
    };
    let mut free: Vec<_, 8> = (0..8).filter_map(cell).collect();
    let mut rx = RxGroup::new(&bench.pd, &RxConfig { depth: 2, ..rx_config() }, &mut free)?;
    let mut tx = TxQueue::new(&bench.pd, &tx_config())?;
    rx.steer(Filter::to(TO))?;

    let (bytes, mut buffer) = (Packet::SMALL.bytes(), some!(free.pop()));
    buffer.fill(bytes.len() as u32);
    buffer.bytes_mut().copy_from_slice(&bytes);
    let mut frames = Vec::<_, 1>::from([Frame::new(buffer)]);
    flush(bench, &mut tx, &mut free, &mut frames)?;
    ensure!(free.last().is_some_and(|buffer| buffer.cookie == 5));
    until(bench, || Ok(rx[0].rx_burst(&mut free, &mut frames)? == 1))?;
    ensure!(frames[0].buffer.cookie == 7 && frames[0].buffer.bytes() == Some(&bytes));

    rx.destroy(&mut free)?;
    tx.destroy(&mut free)?;
    let mut last_cell = [0xff; HEADROOM + 64];
    region.read(7 * CELL, &mut last_cell)?;
    ensure!(
        free.len() == 7
            && last_cell[..HEADROOM] == [0; HEADROOM]
            && last_cell[HEADROOM..] == *bytes
    );
    Ok(())
}
