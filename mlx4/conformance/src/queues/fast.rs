//! Fast registration. A backend without it must say so plainly, and leave nothing behind.

use mlx4::{Done, FastRegion, QpLimits};
use uverbs::sys::Syscalls;
use uverbs::{Access, Errno, Error, PostError, Work};

use super::Bench;
use super::window::{invalidate_remotely, write};
use crate::Outcome;
use crate::loopback::{Loopback, slots};
use crate::pattern::Pattern;

const PAGES: usize = 3;

fn create<'c, S: Syscalls>(bench: &Bench<'c, S>) -> Outcome<Option<FastRegion<'c, S>>> {
    match bench.pd.create_fast_region(PAGES as u32) {
        Err(error) if error.errno() == Some(Errno::EOPNOTSUPP) => Ok(None),
        created => Ok(Some(created?)),
    }
}

pub(super) fn each_cycle_has_a_fresh_key<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let Some(mut region) = create(bench)? else { return Ok(()) };
    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let mut stale = None;
    for (seed, by_peer) in [(1, false), (2, true), (3, false)] {
        let memory = bench.context.allocate(seed as usize * bench.page_size() - 5)?;
        bench.probe.take_counts();
        let remote = region.stage(memory, Access::READ_WRITE)?;
        link.queues.sender(link.far)?.fast_register(&mut region, 1)?;
        let mut other_queue = link.queues.sender(link.near)?;
        refused!(other_queue.invalidate(&mut region, 0), Error::Post(PostError::OutOfTurn));
        drop(other_queue);
        ensure!(link.next_far()?.done()? == Done::Registered);
        ensure!(bench.probe.take_counts().commands == 0);
        write(bench, link, &remote, Pattern::Of(seed))??;
        if let Some(stale) = stale.replace(remote) {
            ensure!(stale.rkey() != remote.rkey());
            fails_with!(bench.peer_writes(&stale, Pattern::Of(9))?, RemoteAccess);
        }
        if by_peer {
            invalidate_remotely(link, remote.rkey())?;
            fails_with!(bench.peer_writes(&remote, Pattern::Of(9))?, RemoteAccess);
        }

        refused!(region.release(), Error::InUse(_));
        bench.probe.take_counts();
        link.queues.sender(link.far)?.invalidate(&mut region, 2)?;
        refused!(region.release(), Error::InUse(_));
        ensure!(link.next_far()?.done()? == Done::Invalidated);
        let memory = region.release()?;
        ensure!(bench.probe.take_counts().commands == 0);
        fails_with!(bench.peer_writes(&remote, Pattern::Of(9))?, RemoteAccess);
        ensure!(Pattern::Of(seed).matches(0, memory.bytes()));
    }
    ensure!(region.deregister()?.is_none());
    Ok(())
}

pub(super) fn one_batch_registers_uses_and_invalidates<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let Some(mut region) = create(bench)? else { return Ok(()) };
    let (slots, len) = (&mut slots(), PAGES * bench.page_size());
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let target = bench.pd.allocate(len, Access::READ_WRITE)?;
    let mut memory = bench.context.allocate(len)?;
    Pattern::Of(1).generate(0, memory.bytes_mut()?);
    region.stage(memory, Access::empty())?;

    let mut batch = link.queues.sender(link.near)?;
    batch.fast_register(&mut region, Work::unsignalled(1))?;
    batch.write(region.buffer(0..len)?, &target.remote(), Work::unsignalled(2))?;
    batch.invalidate(&mut region, 3)?;
    drop(batch);
    let buffer = link.next_near()?.take_buffer();
    ensure!(link.next_near()?.done()? == Done::Invalidated);
    refused!(region.release(), Error::InUse(_));
    drop(buffer);
    region.release()?;
    ensure!(Pattern::Of(1).is_in(&target, 0..len)?);
    Ok(())
}

pub(super) fn a_flushed_invalidation_frees_nothing<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let Some(mut region) = create(bench)? else { return Ok(()) };
    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let remote =
        region.stage(bench.context.allocate(100)?, Access::LOCAL_WRITE | Access::REMOTE_READ)?;
    link.queues.sender(link.near)?.fast_register(&mut region, 1)?;
    let mut region = handed_back!(region.deregister(), Error::InUse(_));
    link.next_near()?.status()?;
    fails_with!(write(bench, link, &remote, Pattern::Of(1))?, RemoteAccess);
    link.queues.sender(link.near)?.invalidate(&mut region, 2)?;
    fails_with!(link.next_near()?.status(), Flushed);

    refused!(region.release(), Error::InUse(_));
    ensure!(bench.peer_reads(&remote, Pattern::Zeros)??);
    ensure!(some!(region.deregister()?).bytes().len() == 100);
    fails_with!(bench.peer_reads(&remote, Pattern::Zeros)?, RemoteAccess);
    Ok(())
}

pub(super) fn steps_out_of_turn_are_refused<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let Some(mut region) = create(bench)? else { return Ok(()) };
    for max_pages in [0, 512] {
        ensure!(some!(bench.pd.create_fast_region(max_pages).err()).errno() == Some(Errno::EINVAL));
    }
    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let mut sender = link.queues.sender(link.near)?;
    refused!(sender.fast_register(&mut region, 1), Error::Post(PostError::OutOfTurn));
    refused!(region.release(), Error::Invalid(_));
    refused!(region.stage(b"constant".as_slice(), Access::LOCAL_WRITE), Error::ReadOnly);

    let first = region.stage(bench.context.allocate(1)?, Access::empty())?;
    refused!(sender.invalidate(&mut region, 1), Error::Post(PostError::OutOfTurn));
    refused!(region.stage(bench.context.allocate(1)?, Access::empty()), Error::InUse(_));
    // The card never saw that key, so it is not used up.
    let memory = region.release()?;
    ensure!(region.extent().is_none() && region.stage(memory, Access::empty())? == first);
    sender.fast_register(&mut region, 1)?;
    refused!(sender.fast_register(&mut region, 2), Error::Post(PostError::OutOfTurn));
    Ok(())
}
