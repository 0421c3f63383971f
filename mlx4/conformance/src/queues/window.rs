//! Memory windows. The far side binds them, and the near side is the peer.

use mlx4::{Done, Grant, QpLimits, Region, Window, WindowType};
use uverbs::sys::Syscalls;
use uverbs::{Access, Change, Error, PostError, RemoteRegion, ReregError, Work};

use super::Bench;
use crate::Outcome;
use crate::loopback::{Loopback, slots};
use crate::pattern::Pattern;

const LEN: usize = 300;
const BINDABLE: Access = Access::LOCAL_WRITE.union(Access::MW_BIND);
const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// Binds `window` to bytes 100 to 200 of `region`, and waits.
fn bind<'c, S: Syscalls>(
    link: &mut Loopback<'c, S>,
    window: &mut Window<'_, S>,
    region: &mut Region<'c, S>,
    grant: impl Into<Grant>,
) -> Outcome<RemoteRegion> {
    let remote = link.queues.sender(link.far)?.bind(window, region.buffer(100..200)?, grant, 1)?;
    let mut completion = link.next_far()?;
    ensure!(completion.done()? == Done::Bound && completion.take_buffer().is_some());
    Ok(remote)
}

/// Has the near side write `pattern` over all of `remote`.
pub(super) fn write<'c, S: Syscalls>(
    bench: &Bench<'c, S>,
    link: &mut Loopback<'c, S>,
    remote: &RemoteRegion,
    pattern: Pattern,
) -> Outcome<Result<(), Error>> {
    let len = remote.len() as usize;
    let source = bench.filled(len, Access::empty(), pattern)?.buffer(0..len)?;
    link.queues.sender(link.near)?.write(source, remote, 0)?;
    Ok(link.next_near()?.status().map_err(Error::from))
}

/// Has the near side invalidate `rkey` with a send.
pub(super) fn invalidate_remotely<S: Syscalls>(link: &mut Loopback<'_, S>, rkey: u32) -> Outcome {
    link.queues.receiver(link.far)?.receive((), 0)?;
    link.queues.sender(link.near)?.send_invalidate((), rkey, 0)?;
    link.next_near()?.status()?;
    ensure!(link.next_far()?.invalidated_key() == Some(rkey));
    Ok(())
}

fn holds<S: Syscalls>(region: &Region<'_, S>, pattern: Pattern) -> Outcome<bool> {
    Ok(Pattern::Zeros.is_in(region, 0..100)?
        && pattern.is_in(region, 100..200)?
        && Pattern::Zeros.is_in(region, 200..LEN)?)
}

pub(super) fn type_1_binds_rebinds_and_unbinds<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let (mut one, mut other) =
        (bench.pd.allocate(LEN, BINDABLE)?, bench.pd.allocate(LEN, BINDABLE)?);
    let mut window = bench.pd.create_window(WindowType::One)?;
    let first = bind(link, &mut window, &mut one, REMOTE)?;
    bench.peer_writes(&first, Pattern::Of(1))??;
    for (iova, len) in [(first.iova() - 1, 2), (first.iova(), 101)] {
        let outside = RemoteRegion::new(iova, len, first.rkey());
        fails_with!(bench.peer_writes(&outside, Pattern::Of(2))?, RemoteAccess);
    }

    Pattern::Of(3).fill(&mut other, 100..200)?;
    bench.probe.take_counts();
    let second = bind(link, &mut window, &mut other, Access::REMOTE_READ)?;
    ensure!(bench.probe.take_counts().calls == 0 && second.rkey() == window.rkey());
    fails_with!(bench.peer_writes(&first, Pattern::Of(2))?, RemoteAccess);
    fails_with!(bench.peer_writes(&second, Pattern::Of(2))?, RemoteAccess);
    ensure!(bench.peer_reads(&second, Pattern::Of(3))?? && holds(&one, Pattern::Of(1))?);
    one.deregister()?;

    link.queues.sender(link.far)?.unbind(&mut window, 2)?;
    link.next_far()?.status()?;
    fails_with!(bench.peer_reads(&second, Pattern::Of(3))?, RemoteAccess);
    other.deregister()?;
    Ok(window.destroy()?)
}

pub(super) fn type_2_is_zero_based_and_invalidated<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let (mut region, mut window) =
        (bench.pd.allocate(LEN, BINDABLE)?, bench.pd.create_window(WindowType::Two)?);
    for (seed, by_peer) in [(1, false), (2, true)] {
        let (slots, mut region) = (&mut slots(), bench.pd.allocate(LEN, BINDABLE)?);
        let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
        let remote = bind(link, &mut window, &mut region, Grant::zero_based(REMOTE))?;
        ensure!(remote.iova() == 0);
        write(bench, link, &remote, Pattern::Of(seed))??;
        // Another connection is refused.
        fails_with!(bench.peer_writes(&remote, Pattern::Of(9))?, RemoteAccess);

        bench.probe.take_counts();
        if by_peer {
            invalidate_remotely(link, remote.rkey())?;
        } else {
            link.queues.sender(link.far)?.unbind(&mut window, 2)?;
            ensure!(link.next_far()?.done()? == Done::Invalidated);
        }
        ensure!(bench.probe.take_counts().calls == 0);
        fails_with!(write(bench, link, &remote, Pattern::Of(9))?, RemoteAccess);
        ensure!(holds(&region, Pattern::Of(seed))?);
        region.deregister()?;
    }

    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    // SAFETY: the region outlives the request, and is only ever copied in and out.
    let remote = unsafe {
        link.queues.sender(link.far)?.bind_raw(
            &mut window,
            (region.iova() + 100, 100, region.lkey()),
            REMOTE,
            1,
        )
    }?;
    link.next_far()?.status()?;
    write(bench, link, &remote, Pattern::Of(3))??;
    ensure!(holds(&region, Pattern::Of(3))?);
    link.queues.sender(link.far)?.bind(&mut window, region.buffer(0..1)?, REMOTE, 1)?;
    fails_with!(link.next_far()?.status(), Bind);
    Ok(())
}

pub(super) fn a_bound_region_is_refused_and_intact<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let mut window = bench.pd.create_window(WindowType::One)?;
    let mut region = bench.pd.allocate(LEN, BINDABLE)?;
    let remote = bind(link, &mut window, &mut region, REMOTE)?;
    let mut region = handed_back!(region.deregister(), Error::InUse(_));
    for (seed, change) in [(1, Region::reregister as fn(_, _) -> _), (2, Region::replace)] {
        let Err(ReregError::Unchanged { error: Error::InUse(_), region: kept, .. }) =
            change(region, Change::new().access(Access::LOCAL_WRITE))
        else {
            return Err(crate::Failure::expected("an unchanged region that is in use"));
        };
        region = kept;
        bench.peer_writes(&remote, Pattern::Of(seed))??;
        ensure!(holds(&region, Pattern::Of(seed))?);
    }

    // The leak check shows that the window's end is also the region's.
    drop(region);
    ensure!(bench.peer_reads(&remote, Pattern::Of(2))??);
    drop(window);
    fails_with!(bench.peer_reads(&remote, Pattern::Of(2))?, RemoteAccess);
    Ok(())
}

pub(super) fn a_bind_in_flight_holds_both<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    for polled in [true, false] {
        let slots = &mut slots();
        let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
        let idle = bench.context.slots_in_use();
        let mut region = bench.pd.allocate(LEN, BINDABLE)?;
        let mut window = bench.pd.create_window(WindowType::Two)?;
        let buffer = region.buffer(0..LEN)?;
        link.queues.sender(link.far)?.bind(&mut window, buffer, REMOTE, Work::unsignalled(1))?;
        drop(handed_back!(region.deregister(), Error::InUse(_)));
        drop(handed_back!(window.destroy(), Error::InUse(_)));
        ensure!(bench.context.slots_in_use() == idle + 2);
        if polled {
            link.queues.sender(link.far)?.write((), &RemoteRegion::new(0, 0, 0), 2)?;
            ensure!(link.next_far()?.done()? == Done::Returned);
        } else {
            link.queues.destroy_qp(link.far, drop)?;
        }
        ensure!(bench.context.slots_in_use() == idle);
    }
    Ok(())
}

pub(super) fn bad_binds_are_handed_back<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let slots = &mut slots();
    let link = &mut Loopback::new(&bench.pd, slots, QpLimits::default())?;
    let mut other_slots = [const { uverbs::Slot::new() }; 2];
    let other = mlx4::Context::open((bench.open)()?, &mut other_slots)?;
    let mut foreign = other.create_pd()?.create_window(WindowType::One)?;
    let mut window = bench.pd.create_window(WindowType::One)?;
    let key = window.rkey();
    for (access, len, grant, expected) in [
        (Access::READ_WRITE, 1, REMOTE.into(), PostError::NotBindable),
        (Access::MW_BIND, 1, REMOTE.into(), PostError::NotWritable),
        (BINDABLE, 0, REMOTE.into(), PostError::BadGrant),
        (BINDABLE, 1, Access::READ_WRITE.into(), PostError::BadGrant),
        (BINDABLE, 1, Grant::zero_based(REMOTE), PostError::BadGrant),
    ] {
        let mut buffer = bench.pd.allocate(LEN, access)?.buffer(0..LEN)?;
        buffer.set_len(len)?;
        let mut sender = link.queues.sender(link.far)?;
        let refusal = some!(sender.bind(&mut window, buffer, grant, 1).err());
        ensure!(refusal.error == expected && window.rkey() == key);
        refused!(
            sender.bind(&mut foreign, refusal.value, grant, 1),
            Error::Post(PostError::ForeignKey)
        );
    }
    Ok(())
}

pub(super) fn a_forgotten_window_keeps_its_region<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut context_slots = [const { uverbs::Slot::new() }; 4];
    let context = mlx4::Context::open((bench.open)()?, &mut context_slots)?;
    let (pd, slots) = (context.create_pd()?, &mut slots());
    let link = &mut Loopback::new(&pd, slots, QpLimits::default())?;
    // The older of the two, so that the file's close meets the region first.
    let mut window = pd.create_window(WindowType::One)?;
    let remote = bind(link, &mut window, &mut pd.allocate(LEN, BINDABLE)?, REMOTE)?;
    core::mem::forget(window);
    Bench::write_from(&pd, &remote, Pattern::Of(1))??;
    ensure!(Bench::read_from(&pd, &remote, Pattern::Of(1))?? && context.slots_in_use() == 3);
    Ok(())
}
