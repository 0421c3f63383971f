//! Memory that the library allocates. The platform must have some 8 MiB in blocks of 2 MiB.

use uverbs::{Access, Allocation, Blocks, Contiguity, Error};

use crate::bench::Bench;
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

pub(super) const HUGE_PAGE: usize = 2 << 20;

/// Allocates, checks that the memory is zeroed and reachable at both ends, and says what it got.
fn allocate<P: Testable>(
    bench: &Bench<'_, P>,
    len: usize,
    contiguity: Contiguity,
) -> Outcome<Blocks> {
    let region =
        bench.pd.allocate(Allocation::new(len).contiguous(contiguity), Access::READ_WRITE)?;
    ensure!(region.len() == len);
    for range in [0..100, len - 100..len] {
        ensure!(Pattern::Zeros.is_in(&region, range.clone())?);
        bench.peer_writes(
            &region.remote().slice(range.start as u64..range.end as u64)?,
            Pattern::Of(1),
        )??;
        ensure!(Pattern::Of(1).is_in(&region, range)?);
    }
    let blocks = some!(region.blocks());
    ensure!(blocks.count * blocks.size >= len && (blocks.count - 1) * blocks.size < len);
    Ok(blocks)
}

pub(super) fn one_block<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    for len in [200, 300_000, HUGE_PAGE] {
        ensure!(allocate(bench, len, Contiguity::OneBlock)?.count == 1);
    }
    Ok(())
}

pub(super) fn blocks_of_a_size<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    ensure!(allocate(bench, 2 * HUGE_PAGE + 1, Contiguity::Blocks(HUGE_PAGE))?.size >= HUGE_PAGE);
    let odd = Allocation::new(HUGE_PAGE).contiguous(Contiguity::Blocks(3 << 12));
    refused!(bench.pd.allocate(odd, Access::empty()), Error::Invalid(_));
    Ok(())
}

pub(super) fn best_effort_reports_what_it_got<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    ensure!(allocate(bench, 2 * HUGE_PAGE, Contiguity::BestEffort)?.size >= HUGE_PAGE);
    ensure!(bench.pd.allocate(HUGE_PAGE, Access::empty())?.blocks().is_none());
    Ok(())
}

pub(super) fn too_much_is_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let vast = Allocation::new(1 << 46).contiguous(Contiguity::OneBlock);
    refused!(bench.pd.allocate(vast, Access::empty()), Error::NotContiguous { .. });
    Ok(())
}
