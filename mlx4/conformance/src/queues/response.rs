//! Provider-private response data.

use mlx4::Queues;
use uverbs::Access;
use uverbs::sys::Syscalls;

use super::Bench;
use crate::Outcome;
use crate::loopback::slots;

pub(super) fn private_replies_reach_the_caller<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let context = bench.context;
    ensure!(*context.response() != Default::default());

    // The card reserves its first numbers, so a zero is a reply that never came.
    let other_pd = context.create_pd()?;
    let (first, second) = (bench.pd.response().pdn, other_pd.response().pdn);
    ensure!(first != 0 && second != 0 && first != second);
    let mut slots = slots();
    let mut queues = Queues::new(context, &mut slots)?;
    let (first, second) = (queues.create_cq(1)?, queues.create_cq(1)?);
    let (first, second) = (queues.cq_response(first)?.cqn, queues.cq_response(second)?.cqn);
    ensure!(first != 0 && second != 0 && first != second);

    // Only a backend that declares features of its own tells how it translates a region.
    let region = bench.pd.allocate(5 * bench.page_size(), Access::empty())?;
    let translation = region.response().translation();
    ensure!(translation.is_some() == (context.response().features != 0));
    ensure!(
        translation.is_none_or(
            |found| found.page_size * u64::from(found.mtt_entries) >= region.len() as u64
        )
    );
    Ok(())
}
