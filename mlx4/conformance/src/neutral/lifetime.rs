//! When objects end, and what happens when they cannot.

use uverbs::abi::AllocPd;
use uverbs::command::Verb;
use uverbs::sys::PageRequest;
use uverbs::{Access, Change, Context, Errno, Error, Object, Remains, Slot};
use zerocopy::FromZeros;

use crate::bench::{Bench, SLOTS};
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

pub(super) fn handles_drop_in_any_order<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let pd = bench.context.create_pd()?;
    let mut region = pd.allocate(64, Access::READ_WRITE)?;
    let piece = region.buffer(0..64)?;
    let pd = handed_back!(pd.destroy(), Error::InUse(_));
    bench.probe.take_counts();
    drop((pd, region));
    ensure!(bench.probe.take_counts().commands == 0);
    ensure!(Pattern::Zeros.is_in(&piece, 0..64)?);
    drop(piece);
    ensure!(bench.probe.take_counts().commands == 2);
    Ok(())
}

pub(super) fn a_full_table_is_an_error<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut domains = [(); SLOTS - 1].map(|()| bench.context.create_pd().ok());
    let memory = bench.context.allocate(64)?;
    bench.probe.take_counts();
    refused!(bench.context.create_pd(), Error::TableFull { capacity: SLOTS });
    let memory =
        some!(handed_back!(bench.pd.register(memory, Access::empty()), Error::TableFull { .. }));
    ensure!(bench.probe.take_counts().calls == 0);
    domains[3] = None;
    bench.pd.register(memory, Access::empty())?;
    Ok(())
}

pub(super) fn a_failed_destroy_can_be_repeated<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let pd = bench.context.create_pd()?;
    let region = pd.allocate(64, Access::READ_WRITE)?;
    // On its own, not even EIO shows that the device has let go.
    bench.probe.fail(Verb::DeregMr, 1, Errno::EIO);
    let region = handed_back!(region.deregister(), Error::Command { verb: Verb::DeregMr, .. });
    Bench::check_reachable(&region, 1)?;
    ensure!(Pattern::Of(1).matches(0, region.deregister()?.bytes()));
    bench.probe.fail(Verb::DeallocPd, 1, Errno::EIO);
    let pd = handed_back!(pd.destroy(), Error::Command { verb: Verb::DeallocPd, .. });
    Bench::check_reachable(&pd.allocate(64, Access::READ_WRITE)?, 2)?;
    pd.destroy()?;
    bench.context.check_health()?;
    Ok(())
}

pub(super) fn a_failed_drop_keeps_the_memory<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let region = bench.filled(64, Access::READ_WRITE, Pattern::Of(1))?;
    let (remote, held) = (region.remote(), bench.probe.held());
    bench.probe.fail(Verb::DeregMr, 2, Errno::EIO);
    drop(region);
    refused!(bench.context.sweep(), Error::Command { verb: Verb::DeregMr, .. });
    ensure!(bench.probe.held() == held && bench.context.slots_in_use() == 2);
    ensure!(bench.peer_reads(&remote, Pattern::Of(1))??);
    bench.context.sweep()?;
    ensure!(bench.probe.held() == held - 1);
    fails_with!(bench.peer_reads(&remote, Pattern::Of(1))?, RemoteAccess);
    Ok(())
}

pub(super) fn a_providers_remains_wait_for_a_sweep<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (context, held) = (bench.context, bench.probe.held());
    let retire = |object| {
        let pages = context.allocate_pages(&PageRequest::new(1)).ok();
        // SAFETY: the object and the pages are new, and nothing else uses them.
        unsafe { context.retire([Remains { object, pages }, Remains::default()], None) };
    };
    // SAFETY: a new protection domain touches no memory.
    let (reply, _) = unsafe { context.execute_private(&AllocPd {}, &FromZeros::new_zeroed()) }?;
    bench.probe.fail(Verb::DeallocPd, 1, Errno::EIO);
    retire(Some(Object::Pd(reply.pd_handle)));
    ensure!(bench.probe.held() == held + 1 && context.slots_in_use() == 2);
    context.sweep()?;
    ensure!(bench.probe.held() == held && context.slots_in_use() == 1);

    // What need not wait needs no slot.
    let _domains = [(); SLOTS - 1].map(|()| context.create_pd().ok());
    retire(None);
    ensure!(bench.probe.held() == held);
    Ok(())
}

pub(super) fn objects_of_two_contexts_do_not_mix<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let mut slots = [const { Slot::new() }; 1];
    let other = Context::<P>::open((bench.open)()?, &mut slots)?;
    refused!(bench.pd.register(other.allocate(64)?, Access::empty()), Error::ForeignObject);
    let region = bench.pd.allocate(64, Access::empty())?;
    refused!(region.reregister(Change::new().pd(&other.create_pd()?)), Error::ForeignObject);
    Ok(())
}
