//! Registration, and the accesses that a region must refuse.

use uverbs::{Access, Error, Memory, RemoteRegion};

use crate::bench::{Bench, lend, once};
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

pub(super) fn bytes_move_both_ways<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let page = bench.page_size();
    let arena = bench.arena(4 * page)?;
    // Both ends are off a page boundary.
    let range = 123..3 * page + 45;
    // SAFETY: the arena is left alone until the region is gone.
    let region = bench.pd.register(unsafe { lend(&arena, range.clone()) }?, Access::READ_WRITE)?;
    ensure!(region.len() == range.len() && region.iova() == region.as_ptr().addr().get() as u64);
    bench.peer_writes(&region.remote(), Pattern::Of(1))??;
    ensure!(bench.peer_reads(&region.remote(), Pattern::Of(1))??);
    drop(region.deregister()?);
    ensure!(Pattern::Zeros.matches(0, &arena.bytes()[..range.start]));
    ensure!(Pattern::Of(1).matches(0, &arena.bytes()[range.clone()]));
    ensure!(Pattern::Zeros.matches(0, &arena.bytes()[range.end..]));
    Ok(())
}

pub(super) fn each_verb_is_one_command<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let one_command = || bench.probe.take_counts().commands == 1;
    let memory = bench.context.allocate(1)?;
    bench.probe.take_counts();
    let pd = bench.context.create_pd()?;
    ensure!(one_command());
    let region = pd.register(memory, Access::READ_WRITE)?;
    ensure!(one_command());
    region.deregister()?;
    ensure!(one_command());
    pd.destroy()?;
    ensure!(one_command());
    Ok(())
}

pub(super) fn bad_arguments_cost_no_call<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (pd, page) = (&bench.pd, bench.page_size());
    let mut memory = bench.context.allocate(2 * page)?;
    bench.probe.take_counts();
    for access in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC, Access::from_bits_retain(1 << 7)] {
        memory = some!(handed_back!(pd.register(memory, access), Error::Invalid(_)));
        refused!(pd.allocate(page, access), Error::Invalid(_));
    }
    // SAFETY: no bytes are lent.
    refused!(pd.register(unsafe { lend(&memory, 1..1) }?, Access::empty()), Error::Invalid(_));
    refused!(pd.allocate(0, Access::empty()), Error::Invalid(_));
    refused!(pd.allocate(usize::MAX - 1, Access::empty()), Error::OverLimit { .. });
    let last_page = u64::MAX - (page as u64 - 1);
    refused!(pd.register_at(memory, Access::empty(), last_page), Error::Invalid(_));
    refused!(pd.register(&b"constant"[..], Access::LOCAL_WRITE), Error::ReadOnly);
    refused!(bench.context.port(0), Error::Invalid(_));
    refused!(bench.context.port(9), Error::OverLimit { .. });
    ensure!(bench.probe.take_counts().calls == 0);
    Ok(())
}

pub(super) fn missing_rights_are_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let readable = bench.filled(64, Access::LOCAL_WRITE | Access::REMOTE_READ, Pattern::Of(1))?;
    fails_with!(bench.peer_writes(&readable.remote(), Pattern::Of(2))?, RemoteAccess);
    ensure!(bench.peer_reads(&readable.remote(), Pattern::Of(1))??);
    let writable = bench.pd.allocate(64, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
    fails_with!(bench.peer_reads(&writable.remote(), Pattern::Zeros)?, RemoteAccess);
    Bench::check_reachable(&writable, 3)
}

pub(super) fn a_byte_past_either_end_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let arena = bench.arena(256)?;
    // SAFETY: the arena is left alone until the region is gone.
    let region = bench.pd.register(unsafe { lend(&arena, 64..128) }?, Access::READ_WRITE)?;
    refused!(region.remote().slice(1..65), Error::OutOfBounds { .. });
    for iova in [region.iova() - 1, region.iova() + 1] {
        let shifted = RemoteRegion::new(iova, 64, region.rkey());
        fails_with!(bench.peer_writes(&shifted, Pattern::Of(1))?, RemoteAccess);
    }
    drop(region);
    ensure!(Pattern::Zeros.matches(0, arena.bytes()));
    Ok(())
}

pub(super) fn another_domain_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut stranger = bench.context.create_pd()?.allocate(64, Access::READ_WRITE)?;
    fails_with!(bench.peer_writes(&stranger.remote(), Pattern::Of(1))?, RemoteAccess);
    ensure!(Pattern::Zeros.is_in(&stranger, 0..64)?);
    let target = bench.filled(64, Access::READ_WRITE, Pattern::Of(2))?;
    let write = once(&bench.pd, |link| link.write(stranger.buffer(0..64)?, &target.remote()))?;
    ensure!(matches!(write, Err(Error::Work(e)) if P::BAD_SOURCE_STATUSES.contains(&e.status)));
    ensure!(Pattern::Of(2).is_in(&target, 0..64)?);
    Ok(())
}

pub(super) fn a_deregistered_key_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let region = bench.filled(64, Access::READ_WRITE, Pattern::Of(1))?;
    let remote = region.remote();
    let memory = region.deregister()?;
    fails_with!(bench.peer_writes(&remote, Pattern::Of(2))?, RemoteAccess);
    ensure!(Pattern::Of(1).matches(0, memory.bytes()));
    Ok(())
}

pub(super) fn read_only_memory_is_a_source<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    #[repr(align(4096))]
    struct Page([u8; 4096]);
    static CONSTANT: Page = Page({
        let (mut bytes, mut position) = ([0; 4096], 0);
        while position < bytes.len() {
            bytes[position] = Pattern::Of(7).byte(position);
            position += 1;
        }
        bytes
    });

    let len = CONSTANT.0.len();
    let mut source = bench.pd.register(Memory::from(&CONSTANT.0[..]), Access::REMOTE_READ)?;
    let target = bench.pd.allocate(len, Access::READ_WRITE)?;
    once(&bench.pd, |link| link.write(source.buffer(0..len)?, &target.remote()))??;
    ensure!(Pattern::Of(7).is_in(&target, 0..len)?);
    ensure!(bench.peer_reads(&source.remote(), Pattern::Of(7))??);
    refused!(source.write(0, b"x"), Error::ReadOnly);
    refused!(source.buffer(0..1)?.bytes_mut(), Error::ReadOnly);
    Ok(())
}
