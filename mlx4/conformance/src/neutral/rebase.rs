//! Regions that the card knows by another address.
//!
//! A wrong translation does not fail: it moves the wrong bytes. So these cases read a lot.

use uverbs::{Access, Allocation, Contiguity, Errno, Error, Region};

use super::contiguous::HUGE_PAGE;
use crate::bench::{Bench, lend};
use crate::pattern::Pattern;
use crate::{Link, Outcome, Testable};

/// Far from any CPU address, and each aligned to a different power of two.
const IOVAS: [u64; 5] = [0, 0x1_0000, 0x1f_0000, 0x4020_0000, 0xffff_ff00_0003_0000];

pub(super) fn a_write_lands_at_its_offset<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let memory = bench.context.allocate(bench.page_size())?;
    bench.probe.take_counts();
    let region = bench.pd.register_at(memory, Access::READ_WRITE, 0x1_0000)?;
    ensure!(bench.probe.take_counts().commands <= 2);
    let target = region.remote().slice(8..24)?;
    ensure!(target.iova() == 0x1_0008);
    bench.peer_writes(&target, Pattern::Of(1))??;
    ensure!(Pattern::Zeros.is_in(&region, 0..8)? && Pattern::Of(1).is_in(&region, 8..24)?);
    ensure!(Pattern::Zeros.is_in(&region, 24..region.len())?);
    Ok(())
}

pub(super) fn the_page_offset_must_match<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let arena = bench.arena(2 * bench.page_size())?;
    // SAFETY: the arena is left alone until the region is gone.
    let memory = unsafe { lend(&arena, 0x123..bench.page_size() + 0x200) }?;
    bench.probe.take_counts();
    let memory = handed_back!(
        bench.pd.register_at(memory, Access::READ_WRITE, 0),
        Error::PageOffset { offset: 0x123, .. }
    );
    ensure!(bench.probe.take_counts().calls == 0);
    Bench::check_reachable(&bench.pd.register_at(some!(memory), Access::READ_WRITE, 0x123)?, 1)
}

/// Checks that the card finds the CPU's bytes at the start, the middle and the end of `region`,
/// both by its remote key and by its local key.
fn check_translation<'c, P: Testable>(
    link: &mut dyn Link<'c>,
    region: &mut Region<'c, P>,
    scratch: &mut Region<'c, P>,
    seed: u32,
) -> Outcome {
    let len = scratch.len();
    for (offset, seed) in
        [0, region.len() / 2 - len / 2, region.len() - len].into_iter().zip(6 * seed..)
    {
        let range = offset..offset + len;
        Pattern::Of(seed).fill(region, range.clone())?;
        link.read(scratch.buffer(0..len)?, &region.remote().at(offset as u64)?)?;
        ensure!(Pattern::Of(seed).is_in(scratch, 0..len)?);
        Pattern::Of(seed + 3).fill(region, range.clone())?;
        link.write(region.buffer(range)?, &scratch.remote())?;
        ensure!(Pattern::Of(seed + 3).is_in(scratch, 0..len)?);
    }
    Ok(())
}

pub(super) fn scattered_pages_at_iova_zero<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    const PAGES: usize = 300;
    let page = bench.page_size();
    let arena = bench.arena(PAGES * page)?;
    let mut scratch = bench.pd.allocate(32, Access::READ_WRITE)?;
    P::with_link(&bench.pd, &mut |link| {
        for index in 0..PAGES {
            // SAFETY: the arena is left alone until the region is gone.
            let memory = unsafe { lend(&arena, index * page..(index + 1) * page) }?;
            let mut region = bench.pd.register_at(memory, Access::REMOTE_READ, 0)?;
            check_translation(link, &mut region, &mut scratch, index as u32)?;
        }
        Ok(())
    })
}

pub(super) fn huge_pages_of_the_caller<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let huge = Allocation::new(2 * HUGE_PAGE).contiguous(Contiguity::Blocks(HUGE_PAGE));
    let mut memory = Some(bench.pd.allocate(huge, Access::empty())?.deregister()?);
    let mut scratch = bench.pd.allocate(32, Access::READ_WRITE)?;
    P::with_link(&bench.pd, &mut |link| {
        let address = some!(memory.as_ref()).as_ptr().addr().get() as u64;
        // The last two agree with the CPU's address in 21 bits, which is not enough, and in 32.
        for (iova, seed) in
            IOVAS.into_iter().chain([address + HUGE_PAGE as u64, address + (1 << 32)]).zip(0..)
        {
            let mut region =
                bench.pd.register_at(some!(memory.take()), Access::REMOTE_READ, iova)?;
            check_translation(link, &mut region, &mut scratch, seed)?;
            memory = Some(region.deregister()?);
        }
        Ok(())
    })
}

pub(super) fn allocated_memory_keeps_huge_pages<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let huge = Allocation::new(HUGE_PAGE).contiguous(Contiguity::Blocks(HUGE_PAGE));
    let mut scratch = bench.pd.allocate(32, Access::READ_WRITE)?;
    P::with_link(&bench.pd, &mut |link| {
        for (iova, seed) in IOVAS.into_iter().chain([0x1_1000, 0x1_2345]).zip(0..) {
            bench.probe.take_counts();
            let mut region = bench.pd.allocate(huge.iova(iova), Access::REMOTE_READ)?;
            ensure!(bench.probe.take_counts().commands == 1);
            ensure!(region.iova() == iova && some!(region.blocks()).size >= HUGE_PAGE);
            check_translation(link, &mut region, &mut scratch, seed)?;
        }
        Ok(())
    })
}

pub(super) fn a_failure_at_any_step_returns_the_memory<P: Testable>(
    bench: &Bench<'_, P>,
) -> Outcome {
    let arena = bench.arena(bench.page_size())?;
    // SAFETY: the arena is left alone until the region is gone.
    let mut memory = unsafe { lend(&arena, 0..bench.page_size()) }?;
    let held = bench.probe.held();
    for passing in 0.. {
        bench.probe.fail_after(passing, Errno::ENOMEM);
        let outcome = bench.pd.register_at(memory, Access::READ_WRITE, 0);
        if !bench.probe.disarm() {
            ensure!(passing >= 2);
            return Bench::check_reachable(&outcome?, 1);
        }
        memory = some!(handed_back!(outcome, Error::Pin { .. } | Error::System { .. }));
        ensure!(bench.context.slots_in_use() == 1 && bench.probe.held() == held);
    }
    Ok(())
}
