//! What every case starts with, and the leak check that it ends with.

use core::cell::Cell;
use core::ops::{Deref, Range};
use core::ptr::NonNull;

use uverbs::sys::{Hook, Hooked, Syscalls};
use uverbs::{Access, Context, Error, Memory, Pd, Provider, Region, RemoteRegion, Slot};

use crate::pattern::Pattern;
use crate::probe::Probe;
use crate::{Driver, Link, Open, Outcome, Testable};

/// The slots of a case's context.
pub(crate) const SLOTS: usize = 16;

/// Lists cases as `area: [case, ...]`, where `area` is a module and `case` takes a [`Bench`].
macro_rules! case_list {
    ($driver:ty, $backend:ty; $($area:ident: [$($case:ident),* $(,)?]),* $(,)?) => {
        [$($($crate::Case::<$backend> {
            name: concat!(stringify!($area), "::", stringify!($case)),
            body: |trial| $crate::bench::run::<$driver, $backend>(trial, |bench| $area::$case(bench)),
        },)*)*].into_iter()
    };
}

pub(crate) struct Bench<'c, P: Provider> {
    pub(crate) context: &'c Context<'c, P>,
    pub(crate) pd: Pd<'c, P>,
    pub(crate) probe: &'c Probe<'c>,
    /// Opens another file of the device, under the same probe.
    pub(crate) open: Open<'c, P::Backend>,
    /// The slots that the case leaves taken on purpose.
    pub(crate) slots_kept: &'c Cell<usize>,
}

type Probed<'p, D, S> = <D as Driver>::Provider<Hooked<'p, S, Probe<'p>>>;

/// How to run a case.
pub(crate) struct Trial<'a, S> {
    pub(crate) open: Open<'a, S>,
    pub(crate) hook: &'a dyn Hook,
    /// A call may fail that the case does not expect to. Only what is left of it then counts.
    pub(crate) disturbed: bool,
}

pub(crate) fn run<D: Driver, S: Syscalls>(
    Trial { open, hook, disturbed }: Trial<'_, S>,
    case: fn(&Bench<'_, Probed<'_, D, S>>) -> Outcome,
) -> Outcome {
    let (probe, slots_kept) = (&Probe::new(hook), &Cell::new(0));
    let open = &|| open().map(|file| Hooked::new(file, probe));
    let mut slots = [const { Slot::new() }; SLOTS];
    let mut aftermath = Ok(());
    let mut attempt = || {
        let context = Context::open(open()?, &mut slots)?;
        let bench = Bench { context: &context, pd: context.create_pd()?, probe, open, slots_kept };
        case(&bench).inspect_err(|_| aftermath = bench.check_recovery())?;
        drop(bench);
        ensure!(context.slots_in_use() == slots_kept.get());
        Ok(())
    };
    let outcome = attempt();
    if disturbed {
        aftermath?
    } else {
        outcome?
    }
    ensure!(probe.held() == 0);
    Ok(())
}

/// Memory to [`lend`]. It outlasts a region whose drop failed, and that so is still registered.
pub(crate) struct Arena<'c, P: Provider> {
    memory: Memory<'c>,
    context: &'c Context<'c, P>,
}

impl<'c, P: Provider> Deref for Arena<'c, P> {
    type Target = Memory<'c>;

    fn deref(&self) -> &Memory<'c> {
        &self.memory
    }
}

impl<P: Provider> Drop for Arena<'_, P> {
    fn drop(&mut self) {
        // One call may be made to fail by the case, and one by whoever runs it.
        let _ = self.context.sweep().or_else(|_| self.context.sweep());
    }
}

impl<'c, P: Testable> Bench<'c, P> {
    pub(crate) fn page_size(&self) -> usize {
        self.context.backend().page_size()
    }

    pub(crate) fn arena(&self, len: usize) -> Outcome<Arena<'c, P>> {
        Ok(Arena { memory: self.context.allocate(len)?, context: self.context })
    }

    /// After a case has failed: checks that its context still works, unless the device is gone.
    fn check_recovery(&self) -> Outcome {
        self.probe.disarm();
        // What a queue that could not be destroyed still holds must stay.
        let _ = self.context.sweep();
        let next = || Self::check_reachable(&self.pd.allocate(64, Access::READ_WRITE)?, 1);
        next()
            .or_else(|failure| if self.context.backend().is_gone() { Ok(()) } else { Err(failure) })
    }

    /// A region of `len` bytes that holds `pattern`.
    pub(crate) fn filled(
        &self,
        len: usize,
        access: Access,
        pattern: Pattern,
    ) -> Outcome<Region<'c, P>> {
        let mut region = self.pd.allocate(len, access)?;
        pattern.fill(&mut region, 0..len)?;
        Ok(region)
    }

    /// Writes `pattern` over all of `remote`, through a fresh connection in `pd`.
    pub(crate) fn write_from(
        pd: &Pd<'c, P>,
        remote: &RemoteRegion,
        pattern: Pattern,
    ) -> Outcome<Result<(), Error>> {
        let len = remote.len() as usize;
        let mut source = pd.allocate(len, Access::empty())?;
        pattern.fill(&mut source, 0..len)?;
        once(pd, |link| link.write(source.buffer(0..len)?, remote))
    }

    /// Whether a read of all of `remote`, through a fresh connection in `pd`, gives `pattern`.
    pub(crate) fn read_from(
        pd: &Pd<'c, P>,
        remote: &RemoteRegion,
        pattern: Pattern,
    ) -> Outcome<Result<bool, Error>> {
        let len = remote.len() as usize;
        let mut sink = pd.allocate(len, Access::LOCAL_WRITE)?;
        let read = once(pd, |link| link.read(sink.buffer(0..len)?, remote))?;
        Ok(read.and_then(|()| pattern.is_in(&sink, 0..len)))
    }

    pub(crate) fn peer_writes(
        &self,
        remote: &RemoteRegion,
        pattern: Pattern,
    ) -> Outcome<Result<(), Error>> {
        Self::write_from(&self.pd, remote, pattern)
    }

    pub(crate) fn peer_reads(
        &self,
        remote: &RemoteRegion,
        pattern: Pattern,
    ) -> Outcome<Result<bool, Error>> {
        Self::read_from(&self.pd, remote, pattern)
    }

    /// Checks that a peer's write reaches exactly the bytes that the CPU sees in `region`.
    #[track_caller]
    pub(crate) fn check_reachable(region: &Region<'c, P>, seed: u32) -> Outcome {
        Self::write_from(region.pd(), &region.remote(), Pattern::Of(seed))??;
        ensure!(Pattern::Of(seed).is_in(region, 0..region.len())?);
        Ok(())
    }
}

/// Runs one request on a fresh connection, since a request that fails breaks its connection.
pub(crate) fn once<'c, P: Testable>(
    pd: &Pd<'c, P>,
    mut request: impl FnMut(&mut dyn Link<'c>) -> Result<(), Error>,
) -> Outcome<Result<(), Error>> {
    let mut result = None;
    P::with_link(pd, &mut |link| {
        result = Some(request(link));
        Ok(())
    })?;
    Ok(some!(result))
}

/// Part of `arena` as memory that the caller manages: the library treats it as it would a user's.
///
/// # Safety
///
/// `arena` outlives any registration of the result, and those bytes are not touched through it meanwhile.
pub(crate) unsafe fn lend<'c>(arena: &Memory<'_>, range: Range<usize>) -> Outcome<Memory<'c>> {
    ensure!(range.end <= arena.as_ptr().len());
    // SAFETY: the range lies in the arena; the rest is the caller's contract.
    Ok(unsafe {
        let start = arena.as_ptr().cast::<u8>().add(range.start);
        Memory::from_raw(NonNull::slice_from_raw_parts(start, range.len()))
    })
}
