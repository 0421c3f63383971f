//! Buffer pools.

use uverbs::{Access, Error, PoolCache, PoolConfig, PostError};

use crate::bench::{Bench, once};
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

const COUNT: usize = 10;
const SIZE: usize = 100;

pub(super) fn buffers_are_apart_and_cost_no_call<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let pool = bench.pd.allocate_pool(&PoolConfig::new(COUNT, SIZE))?;
    let mut cache = pool.cache(3)?;
    bench.probe.take_counts();
    let mut all = [const { None }; COUNT];
    for (seed, place) in (0..).zip(&mut all) {
        Pattern::Of(seed).fill(place.insert(some!(cache.take())), 0..SIZE)?;
    }
    ensure!(cache.take().is_none() && pool.take().is_none());
    for (seed, buffer) in (0..).zip(all.into_iter().flatten()) {
        ensure!(buffer.capacity() == SIZE && Pattern::Of(seed).is_in(&buffer, 0..SIZE)?);
        cache.give(buffer)?;
        ensure!(cache.len() <= 6 && cache.len() + pool.available() == seed as usize + 1);
    }
    drop(cache);
    ensure!(pool.available() == COUNT && bench.probe.take_counts().calls == 0);
    Ok(())
}

pub(super) fn buffers_are_posted_and_come_home<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let pool = bench.pd.allocate_pool(&PoolConfig::new(1, SIZE))?;
    let region = bench.filled(SIZE, Access::READ_WRITE, Pattern::Of(1))?;
    let take = || pool.take().ok_or(Error::InUse("the last request"));
    once(&bench.pd, |link| link.read(take()?, &region.remote()))??;
    ensure!(Pattern::Of(1).is_in(&take()?, 0..SIZE)?);
    Pattern::Of(2).fill(&mut take()?, 0..SIZE)?;
    once(&bench.pd, |link| link.write(take()?, &region.remote()))??;
    ensure!(Pattern::Of(2).is_in(&region, 0..SIZE)?);
    Ok(())
}

pub(super) fn headroom_takes_a_header<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let pool = bench.pd.allocate_pool(&PoolConfig { headroom: 4, ..PoolConfig::new(2, 60) })?;
    let (mut cache, region) = (pool.cache(1)?, bench.pd.allocate(8, Access::READ_WRITE)?);
    let mut buffer = some!(cache.take());
    let start = buffer.iova();
    buffer.set(b"body")?;
    refused!(buffer.prepend(5), Error::OutOfBounds { .. });
    buffer.prepend(4)?;
    buffer.write(0, b"head")?;
    ensure!(buffer.headroom() == 0 && buffer.bytes()? == b"headbody");
    refused!(buffer.strip(9), Error::OutOfBounds { .. });
    buffer.strip(1)?;
    let mut buffer = Some(buffer);
    once(&bench.pd, |link| {
        link.write(buffer.take().ok_or(Error::StaleHandle)?, &region.remote())
    })??;
    let mut arrived = [0; 8];
    region.read(0, &mut arrived)?;
    ensure!(&arrived == b"eadbody\0");

    let again = some!(cache.take());
    ensure!(again.iova() == start && again.len() == 60 && again.headroom() == 4);
    Ok(())
}

pub(super) fn only_its_own_whole_buffers_come_back<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let config = PoolConfig::new(2, 64);
    let (pool, other) = (bench.pd.allocate_pool(&config)?, bench.pd.allocate_pool(&config)?);
    let mut cache = pool.cache(1)?;
    let foreign =
        handed_back!(cache.give(some!(other.take())), Error::Post(PostError::ForeignPool));
    other.cache(1)?.give(foreign)?;
    ensure!(cache.is_empty() && other.available() == 2);

    let (mut first, second) = (some!(pool.take()), some!(pool.take()));
    ensure!(first.iova() + 64 == second.iova());
    refused!(first.split_off(1), Error::Invalid(_));
    refused!(first.join(second), Error::Invalid(_));
    Ok(())
}

pub(super) fn buffers_outlive_their_pool<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let config = PoolConfig { access: Access::READ_WRITE, ..PoolConfig::new(COUNT, SIZE) };
    let pool = bench.pd.allocate_pool(&config)?;
    let (mut cache, remote) = (pool.cache(4)?, pool.remote());
    let buffer = some!(pool.take());
    drop(pool);
    drop(some!(cache.take()));
    drop(cache);
    bench.peer_writes(&remote, Pattern::Of(1))??;
    ensure!(Pattern::Of(1).is_in(&buffer, 0..SIZE)?);
    drop(buffer);
    fails_with!(bench.peer_writes(&remote, Pattern::Of(2))?, RemoteAccess);
    Ok(())
}

pub(super) fn bad_sizes_are_refused<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let pool = bench.pd.allocate_pool(&PoolConfig::new(1, 1))?;
    bench.probe.take_counts();
    refused!(pool.cache(0), Error::Invalid(_));
    refused!(pool.cache(PoolCache::MAX_BATCH + 1), Error::OverLimit { .. });
    for (count, size) in [(0, 1), (1, 0)] {
        refused!(bench.pd.allocate_pool(&PoolConfig::new(count, size)), Error::Invalid(_));
    }
    for (count, size) in [(usize::MAX, 1), (1, usize::MAX)] {
        refused!(bench.pd.allocate_pool(&PoolConfig::new(count, size)), Error::OverLimit { .. });
    }
    ensure!(bench.probe.take_counts().calls == 0);
    Ok(())
}
