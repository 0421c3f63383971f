//! Re-registration and replacement.

use uverbs::abi::ReregFlags;
use uverbs::command::Verb;
use uverbs::{
    Access, Change, Errno, Error, Memory, Provider, Region, RemoteRegion, ReregError, Reregistered,
};

use crate::bench::{Bench, lend};
use crate::pattern::Pattern;
use crate::{Failure, Outcome, Testable};

const IOVA: u64 = 0x7_0000;

/// The region and the offered memory, from a change that must have failed harmlessly as `expected`.
#[track_caller]
pub(super) fn unchanged<'c, P: Provider>(
    outcome: Result<Reregistered<'c, P>, ReregError<'c, P>>,
    expected: impl FnOnce(Error) -> bool,
) -> Outcome<(Region<'c, P>, Option<Memory<'c>>)> {
    match outcome {
        Err(ReregError::Unchanged { error, region, offered }) if expected(error) => {
            Ok((region, offered))
        }
        Err(other) => Err(other.into()),
        Ok(_) => Err(Failure::expected("the change to fail")),
    }
}

fn with_errno(errno: Errno) -> impl FnOnce(Error) -> bool {
    move |error| error.errno() == Some(errno)
}

pub(super) fn every_combination<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    (1..=ReregFlags::all().bits())
        .try_for_each(|bits| combination(bench, ReregFlags::from_bits_retain(bits)))
}

fn combination<P: Testable>(bench: &Bench<'_, P>, flags: ReregFlags) -> Outcome {
    let (old_len, new_len) = (bench.page_size(), 2 * bench.page_size() + 9);
    let region =
        bench.filled(old_len, Access::LOCAL_WRITE | Access::REMOTE_READ, Pattern::Of(1))?;
    let (other_pd, old_remote) = (bench.context.create_pd()?, region.remote());
    let [moves, translates, opens] =
        [ReregFlags::PD, ReregFlags::TRANS, ReregFlags::ACCESS].map(|flag| flags.contains(flag));
    let mut change = Change::new();
    if moves {
        change = change.pd(&other_pd);
    }
    if translates {
        let mut memory = bench.context.allocate(new_len)?;
        Pattern::Of(2).generate(0, memory.bytes_mut()?);
        change = change.memory(memory).iova(IOVA);
    }
    if opens {
        change = change.access(Access::READ_WRITE);
    }

    bench.probe.take_counts();
    let outcome = region.reregister(change);
    ensure!(bench.probe.take_counts().commands == 1);
    if !P::REREGISTERS.contains(flags) {
        let (region, offered) = unchanged(outcome, with_errno(Errno::EOPNOTSUPP))?;
        ensure!(
            offered.is_some() == translates
                && bench.peer_reads(&region.remote(), Pattern::Of(1))??
        );
        return Ok(());
    }

    let Reregistered { region, released } = outcome?;
    let (home, away) = if moves { (&other_pd, &bench.pd) } else { (&bench.pd, &other_pd) };
    let (content, place) =
        if translates { (2, (IOVA, new_len)) } else { (1, (old_remote.iova(), old_len)) };
    ensure!((region.iova(), region.len()) == place && region.pd().handle() == home.handle());
    ensure!(Bench::read_from(home, &region.remote(), Pattern::Of(content))??);
    fails_with!(Bench::read_from(away, &region.remote(), Pattern::Of(content))?, RemoteAccess);
    if opens {
        Bench::check_reachable(&region, 3)?;
    } else {
        fails_with!(Bench::write_from(home, &region.remote(), Pattern::Of(3))?, RemoteAccess);
    }
    ensure!(released.is_some() == translates);
    if let Some(old) = released {
        ensure!(old.bytes().len() == old_len && Pattern::Of(1).matches(0, old.bytes()));
        let old_place = RemoteRegion::new(old_remote.iova(), 8, region.rkey());
        fails_with!(Bench::read_from(home, &old_place, Pattern::Of(1))?, RemoteAccess);
    }
    Ok(())
}

pub(super) fn a_rebased_region_keeps_its_iova<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let apply = if P::REREGISTERS.contains(ReregFlags::TRANS) {
        Region::reregister
    } else {
        Region::replace
    };
    let memory =
        || bench.context.allocate(bench.page_size()).map(|memory| Change::new().memory(memory));

    let plain = apply(bench.pd.allocate(64, Access::READ_WRITE)?, memory()?)?.region;
    ensure!(plain.iova() == plain.as_ptr().addr().get() as u64);
    let Reregistered { region: rebased, released } = apply(plain, Change::new().iova(0))?;
    ensure!(released.is_none());
    Bench::check_reachable(&rebased, 2)?;
    let moved = apply(rebased, memory()?)?.region;
    ensure!(moved.iova() == 0);
    Bench::check_reachable(&moved, 3)
}

pub(super) fn bad_changes_cost_no_call<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(64, Access::READ_WRITE)?;
    let arena = bench.arena(bench.page_size())?;
    // SAFETY: the arena is left alone until the region is gone.
    let read_only = bench
        .pd
        .register(unsafe { Memory::from_raw_read_only(arena.as_ptr()) }, Access::empty())?;
    let writable = bench.context.allocate(64)?;
    bench.probe.take_counts();
    let changes = [
        Change::new(),
        Change::new().access(Access::REMOTE_WRITE),
        Change::new().iova(1),
        Change::new().memory(&b"constant"[..]),
        // SAFETY: no bytes are lent.
        Change::new().memory(unsafe { lend(&arena, 0..0) }?),
    ];
    for change in changes {
        (region, _) = unchanged(region.reregister(change), |error| error.errno().is_none())?;
    }
    // Linux would kill the region over this one.
    let opened = Change::new().memory(writable).access(Access::LOCAL_WRITE);
    let (_read_only, offered) =
        unchanged(read_only.reregister(opened), |error| matches!(error, Error::Invalid(_)))?;
    ensure!(offered.is_some() && bench.probe.take_counts().calls == 0);
    Bench::check_reachable(&region, 1)
}

pub(super) fn a_refusal_leaves_it_unchanged<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let region = bench.pd.allocate(64, Access::READ_WRITE)?;
    let (other_pd, memory) = (bench.context.create_pd()?, bench.context.allocate(99)?);
    bench.probe.fail(Verb::ReregMr, 1, Errno::EBUSY);
    let outcome = region.reregister(Change::new().pd(&other_pd).memory(memory));
    let (region, offered) = unchanged(outcome, with_errno(Errno::EBUSY))?;
    ensure!(some!(offered).bytes().len() == 99 && region.len() == 64);
    other_pd.destroy()?;
    Bench::check_reachable(&region, 1)
}

pub(super) fn a_dead_region_gives_back_both_memories<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let region = bench.filled(64, Access::READ_WRITE, Pattern::Of(1))?;
    let remote = region.remote();
    bench.probe.fail(Verb::ReregMr, 1, Errno::EIO);
    let Err(ReregError::Dead { region, .. }) =
        region.reregister(Change::new().memory(bench.context.allocate(99)?))
    else {
        return Err(Failure::expected("a dead region"));
    };
    bench.probe.fail(Verb::DeregMr, 1, Errno::EIO);
    let (old, new) = handed_back!(region.deregister(), Error::Command { .. }).deregister()?;
    ensure!(Pattern::Of(1).matches(0, old.bytes()) && some!(new).bytes().len() == 99);
    fails_with!(bench.peer_reads(&remote, Pattern::Of(1))?, RemoteAccess);
    Ok(())
}

pub(super) fn replace_revokes_the_old_key<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let region = bench.filled(64, Access::REMOTE_READ, Pattern::Of(1))?;
    let old = region.remote();
    let Reregistered { region, released } =
        region.replace(Change::new().access(Access::READ_WRITE))?;
    ensure!(released.is_none() && bench.peer_reads(&region.remote(), Pattern::Of(1))??);
    fails_with!(bench.peer_reads(&old, Pattern::Of(1))?, RemoteAccess);
    let Reregistered { region, released } =
        region.replace(Change::new().memory(bench.context.allocate(99)?))?;
    Bench::check_reachable(&region, 2)?;
    ensure!(Pattern::Of(1).matches(0, some!(released).bytes()));
    Ok(())
}

pub(super) fn replace_fails_whole<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut region = bench.pd.allocate(64, Access::READ_WRITE)?;
    let (remote, arena) = (region.remote(), bench.arena(bench.page_size())?);
    for passing in 0.. {
        // SAFETY: the arena is left alone until the region is gone.
        let change =
            Change::new().memory(unsafe { lend(&arena, 0..bench.page_size()) }?).iova(IOVA);
        bench.probe.fail_after(passing, Errno::ENOMEM);
        let outcome = region.replace(change);
        if !bench.probe.disarm() {
            // At least the fork mark, the new registration and the old one's end can fail.
            ensure!(passing >= 3);
            return Bench::check_reachable(&outcome?.region, passing);
        }
        let offered;
        (region, offered) = unchanged(outcome, with_errno(Errno::ENOMEM))?;
        ensure!(offered.is_some() && region.remote() == remote);
        Bench::check_reachable(&region, passing)?;
    }
    Ok(())
}
