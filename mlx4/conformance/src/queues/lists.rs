//! Lists of buffers.

use mlx4::{BufferList, Context, Done, ListSlot, QpLimits};
use uverbs::sys::Syscalls;
use uverbs::{Access, Error, PostError, Slot, Work};

use super::Bench;
use crate::Outcome;
use crate::loopback::{Loopback, slots};
use crate::pattern::Pattern;

pub(super) fn lists_gather_and_scatter<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    const MOST: usize = 16;
    let mut source = bench.filled(MOST * 10, Access::REMOTE_READ, Pattern::Of(1))?;
    let mut sink = bench.pd.allocate(4 * 50, Access::LOCAL_WRITE)?;
    let (mut gather, mut scatter) =
        ([const { ListSlot::new() }; MOST], [const { ListSlot::new() }; 4]);
    let mut slots = slots();
    let limits = QpLimits {
        send_depth: 1,
        send_pieces: MOST as u32,
        receive_pieces: 4,
        ..QpLimits::default()
    };
    let mut link = Loopback::new(&bench.pd, &mut slots, limits)?;
    let [a, b, c, d] = [0, 50, 100, 150].map(|start| sink.buffer(start..start + 50));
    let mut scatter = BufferList::of(&mut scatter, [a?, b?, c?, d?]);
    let mut gather = BufferList::new(&mut gather)?;
    for count in (0..=MOST).rev() {
        (0..count).try_for_each(|nth| {
            Ok::<_, Error>(gather.push(source.buffer(10 * nth..10 * nth + 10)?)?)
        })?;
        link.queues.receiver(link.far)?.receive(scatter, 2)?;
        link.queues.sender(link.near)?.send(gather, 1)?;

        let mut sent = link.next_near()?;
        ensure!((sent.id, sent.done()?) == (1, Done::Sent) && sent.take_buffer().is_none());
        gather = some!(sent.take_list());
        let starts = (0..count as u64).map(|nth| source.iova() + 10 * nth);
        ensure!(
            gather.drain().map(|buffer| buffer.iova()).eq(starts) && sent.take_list().is_none()
        );

        let mut received = link.next_far()?;
        ensure!((received.id, received.done()?) == (2, Done::Received { len: 10 * count as u32 }));
        scatter = some!(received.take_list());
        for (buffer, start) in scatter.iter().zip([0, 50, 100, 150]) {
            ensure!(buffer.len() == (10 * count).saturating_sub(start).min(50));
            ensure!(Pattern::Of(1).matches(start, buffer.bytes()?));
        }
    }
    // The last receive left every length at zero, so a read fills only those that are set.
    scatter.edit(|buffers| buffers[1].set_len(3).and(buffers[3].set_len(7)))?;
    link.queues.sender(link.near)?.read(scatter, &source.remote().at(5)?, 3)?;
    let read = some!(link.next_near()?.take_list());
    ensure!(
        Pattern::Of(1).matches(5, read[1].bytes()?) && Pattern::Of(1).matches(8, read[3].bytes()?)
    );
    Ok(())
}

pub(super) fn a_list_is_checked_as_it_stands<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let (mut room, mut slots) = ([const { ListSlot::new() }; 3], slots());
    let mut other_slots = [const { Slot::new() }; 2];
    let other = Context::open((bench.open)()?, &mut other_slots)?;
    let mut spare = other.create_pd()?.allocate(8, Access::LOCAL_WRITE)?.buffer(0..8)?;
    let mut writable = bench.filled(24, Access::LOCAL_WRITE, Pattern::Of(1))?;
    let mut read_only = bench.filled(16, Access::empty(), Pattern::Of(1))?;
    let target = bench.pd.allocate(15, Access::READ_WRITE)?;
    refused!(BufferList::new(&mut [const { ListSlot::new() }; 256]), Error::OverLimit { .. });
    let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
    let (mut sender, remote) = (link.queues.sender(link.near)?, target.remote());

    let buffers = [writable.buffer(0..8)?, read_only.buffer(8..16)?, writable.buffer(8..16)?];
    let mut list = BufferList::of(&mut room, buffers);
    refused!(list.push(writable.buffer(16..24)?), Error::TableFull { capacity: 3 });
    list = handed_back!(sender.send(list, 0), Error::Post(PostError::TooManyPieces));
    let mut buffers = list.drain();
    let (first, second) = (some!(buffers.next()), some!(buffers.next()));
    drop(buffers);
    list.push(first)?;
    list.push(second)?;
    list = handed_back!(sender.write(list, &remote, 0), Error::Post(PostError::TooLong));
    list.edit(|buffers| buffers[1].set_len(7))?;
    list = handed_back!(sender.read(list, &remote, 0), Error::Post(PostError::NotWritable));
    for nth in 0..2 {
        list.edit(|buffers| core::mem::swap(&mut buffers[nth], &mut spare));
        list = handed_back!(sender.send(list, 0), Error::Post(PostError::ForeignBuffer));
        list.edit(|buffers| core::mem::swap(&mut buffers[nth], &mut spare));
    }
    sender.write(list, &remote, 0)?;
    drop(sender);
    link.next_near()?.status()?;
    ensure!(Pattern::Of(1).is_in(&target, 0..15)?);
    // The drained buffer that nobody asked for, and the list in the completion, were dropped.
    writable.deregister()?;
    Ok(())
}

pub(super) fn lists_come_back_however_they_end<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut region = bench.pd.allocate(8, Access::LOCAL_WRITE)?;
    let target = bench.pd.allocate(2, Access::READ_WRITE)?;
    let (mut room, mut slots) = ([const { [const { ListSlot::new() }; 2] }; 4], slots());
    let limits = QpLimits { receive_pieces: 2, ..QpLimits::default() };
    let mut link = Loopback::new(&bench.pd, &mut slots, limits)?;
    let (start, mut room) = (region.iova(), room.iter_mut().zip((0..).step_by(2)));
    let mut list = || {
        let (slots, at) = some!(room.next());
        Outcome::Ok(BufferList::of(
            slots,
            [region.buffer(at..at + 1)?, region.buffer(at + 1..at + 2)?],
        ))
    };
    link.queues.sender(link.near)?.write(list()?, &target.remote(), Work::unsignalled(0))?;
    link.queues.sender(link.near)?.write(list()?, &target.remote(), 1)?;
    link.queues.receiver(link.far)?.receive(list()?, 2)?;
    link.queues.receiver(link.near)?.receive(list()?, 3)?;

    let (unsignalled, signalled) = (link.next_near()?, link.next_near()?);
    ensure!((unsignalled.done()?, signalled.done()?) == (Done::Returned, Done::Written));
    link.queues.flush(link.far)?;
    let (flushed, mut discarded) = (link.next_far()?, None);
    fails_with!(flushed.done(), Flushed);
    link.queues.destroy_qp(link.near, |completion| discarded = Some(completion))?;
    let discarded = some!(discarded);
    fails_with!(discarded.done(), Discarded);
    ensure!(discarded.is_receive() && discarded.qp() == link.near.id());
    for (id, mut end) in (0..).zip([unsignalled, signalled, flushed, discarded]) {
        let list = some!(end.take_list());
        ensure!(
            end.id == id
                && list.iter().map(|buffer| buffer.iova() - start).eq([2 * id, 2 * id + 1])
        );
    }
    Ok(())
}
