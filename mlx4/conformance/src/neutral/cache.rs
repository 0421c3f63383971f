//! The registration cache.

use core::mem;
use core::ops::Range;

use uverbs::command::Verb;
use uverbs::{Access, CacheLimits, CacheSlot, Errno, Error, OwnedCache, RemoteRegion};

use crate::bench::{Bench, once};
use crate::pattern::Pattern;
use crate::{Outcome, Testable};

const PAGES: usize = 32;
const LOCAL: Access = Access::LOCAL_WRITE;

/// A cache over [`PAGES`] pages that hold `Pattern::Of(1)`.
fn cache<'c, P: Testable>(
    bench: &Bench<'c, P>,
    slots: &'c mut [CacheSlot],
    limits: CacheLimits,
) -> Outcome<OwnedCache<'c, P>> {
    let mut memory = bench.context.allocate(PAGES * bench.page_size())?;
    Pattern::Of(1).generate(0, memory.bytes_mut()?);
    Ok(OwnedCache::new(&bench.pd, memory, slots, limits)?)
}

fn slots<const N: usize>() -> [CacheSlot; N] {
    [const { CacheSlot::new() }; N]
}

fn pages<P: Testable>(bench: &Bench<'_, P>, pages: Range<usize>) -> Range<usize> {
    pages.start * bench.page_size()..pages.end * bench.page_size()
}

/// Whether a request for `range` is served without a call through the seam.
fn hits<P: Testable>(
    bench: &Bench<'_, P>,
    cache: &OwnedCache<'_, P>,
    range: Range<usize>,
    access: Access,
) -> Outcome<bool> {
    bench.probe.take_counts();
    drop(cache.get(range, access)?);
    Ok(bench.probe.take_counts().calls == 0)
}

pub(super) fn a_local_entry_serves_its_parts<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (slots, page) = (&mut slots::<4>(), bench.page_size());
    let cache = cache(bench, slots, CacheLimits::default())?;
    ensure!(!hits(bench, &cache, 100..page + 1, Access::empty())?);
    ensure!(hits(bench, &cache, 0..2 * page, Access::empty())?);
    ensure!(hits(bench, &cache, page + 7..page + 9, Access::empty())?);
    // More rights take the place of fewer, and then serve both.
    ensure!(!hits(bench, &cache, 0..2 * page, LOCAL)?);
    ensure!(hits(bench, &cache, 5..6, Access::empty())?);
    let stats = cache.stats();
    ensure!((stats.hits, stats.misses, stats.entries) == (3, 2, 1));
    ensure!(stats.pinned_bytes == 2 * page as u64);

    let (region, keys) = (bench.pd.allocate(page, Access::READ_WRITE)?, cache.get(0..page, LOCAL)?);
    once(region.pd(), |link| link.write(keys.buffer()?, &region.remote()))??;
    ensure!(Pattern::Of(1).is_in(&region, 0..page)?);
    fails_with!(bench.peer_reads(&keys.remote(), Pattern::Of(1))?, RemoteAccess);
    refused!(keys.buffer()?.read(0, &mut [0]), Error::NotMapped);
    Ok(())
}

pub(super) fn peers_get_no_byte_or_right_more<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let slots = &mut slots::<4>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    let wide = cache.get(0..300, Access::READ_WRITE)?.remote();
    let narrow = cache.get(0..200, Access::READ_WRITE)?.remote();
    let readable = cache.get(0..200, Access::REMOTE_READ)?.remote();
    ensure!(cache.stats().misses == 3 && hits(bench, &cache, 0..200, Access::READ_WRITE)?);

    let longer = RemoteRegion::new(narrow.iova(), 201, narrow.rkey());
    fails_with!(bench.peer_writes(&longer, Pattern::Of(2))?, RemoteAccess);
    fails_with!(bench.peer_writes(&readable, Pattern::Of(2))?, RemoteAccess);
    ensure!(
        bench.peer_reads(&wide, Pattern::Of(1))??
            && bench.peer_reads(&readable, Pattern::Of(1))??
    );
    bench.peer_writes(&narrow, Pattern::Of(2))??;
    let mut edge = [0; 2];
    cache.read(199, &mut edge)?;
    ensure!(edge == [Pattern::Of(2).byte(199), Pattern::Of(1).byte(200)]);
    Ok(())
}

pub(super) fn neighbours_merge_in_doubling_steps<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (slots, page) = (&mut slots::<8>(), bench.page_size() as u64);
    let cache =
        cache(bench, slots, CacheLimits { merged_bytes: 8 * page, ..CacheLimits::default() })?;
    for walked in 1..=16_usize {
        drop(cache.get(pages(bench, walked - 1..walked), LOCAL)?);
        ensure!(cache.stats().entries == walked / 8 + (walked % 8).count_ones() as usize);
    }
    ensure!(hits(bench, &cache, pages(bench, 8..16), LOCAL)?);

    drop(cache.get(pages(bench, 20..22), LOCAL)?);
    ensure!(!hits(bench, &cache, pages(bench, 21..24), LOCAL)?);
    ensure!(hits(bench, &cache, pages(bench, 20..24), LOCAL)?);
    ensure!(cache.stats().pinned_bytes == 20 * page);
    Ok(())
}

pub(super) fn the_longest_idle_goes_first<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (slots, page) = (&mut slots::<3>(), bench.page_size() as u64);
    let cache =
        cache(bench, slots, CacheLimits { pinned_bytes: 5 * page, ..CacheLimits::default() })?;
    let [a, b, c, d] = [0, 2, 4, 6].map(|page| pages(bench, page..page + 1));
    for range in [&a, &b, &c, &a, &d] {
        drop(cache.get(range.clone(), LOCAL)?);
    }
    ensure!(cache.stats().evictions == 1);
    for range in [&c, &a, &d] {
        ensure!(hits(bench, &cache, range.clone(), LOCAL)?);
    }
    // One goes for the slot, and one for the bytes.
    drop(cache.get(pages(bench, 10..14), LOCAL)?);
    ensure!(cache.stats().evictions == 3 && hits(bench, &cache, d, LOCAL)?);
    refused!(cache.get(pages(bench, 20..26), LOCAL), Error::OverLimit { .. });
    ensure!(cache.stats().entries == 2);
    Ok(())
}

pub(super) fn entries_in_use_stay<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let slots = &mut slots::<2>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    let keys = cache.get(0..10, Access::REMOTE_READ)?;
    let buffer = cache.get(pages(bench, 2..3), LOCAL)?.buffer()?;
    refused!(cache.get(pages(bench, 4..5), LOCAL), Error::CacheBusy { entries: 2, .. });
    drop(buffer);
    drop(cache.get(pages(bench, 4..5), LOCAL)?);
    ensure!(bench.peer_reads(&keys.remote(), Pattern::Of(1))??);
    Ok(())
}

pub(super) fn invalidation_retires_on_release<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let slots = &mut slots::<4>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    let [idle, untouched] =
        [20, 10].map(|len| Ok::<_, Error>(cache.get(0..len, Access::REMOTE_READ)?.remote()));
    let held = cache.get(0..30, Access::REMOTE_READ)?;
    let remote = held.remote();
    cache.invalidate(10..11)?;
    fails_with!(bench.peer_reads(&idle?, Pattern::Of(1))?, RemoteAccess);
    ensure!(
        bench.peer_reads(&untouched?, Pattern::Of(1))??
            && bench.peer_reads(&remote, Pattern::Of(1))??
    );
    ensure!(cache.get(0..30, Access::REMOTE_READ)?.remote() != remote);
    drop(held);
    fails_with!(bench.peer_reads(&remote, Pattern::Of(1))?, RemoteAccess);
    ensure!(cache.stats().entries == 2);
    Ok(())
}

pub(super) fn enomem_evicts_and_retries<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let slots = &mut slots::<8>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    let get = |page| cache.get(pages(bench, page..page + 1), LOCAL);
    let _held = get(0)?;
    drop([get(2)?, get(4)?, get(6)?]);
    bench.probe.fail(Verb::RegMr, 2, Errno::ENOMEM);
    drop(get(8)?);
    ensure!(cache.stats().evictions == 2 && hits(bench, &cache, pages(bench, 6..7), LOCAL)?);

    bench.probe.fail(Verb::RegMr, 1, Errno::EFAULT);
    ensure!(some!(get(10).err()).errno() == Some(Errno::EFAULT) && cache.stats().entries == 3);
    bench.probe.fail(Verb::RegMr, u32::MAX, Errno::ENOMEM);
    let Err(Error::Pin { fault, .. }) = get(10) else {
        return Err(crate::Failure::expected("ENOMEM"));
    };
    ensure!(some!(fault.advice).contains("in use") && cache.stats().entries == 1);
    Ok(())
}

pub(super) fn a_failed_dereg_keeps_the_memory<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let slots = &mut slots::<2>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    let remote = cache.get(0..10, Access::REMOTE_READ)?.remote();
    bench.probe.fail(Verb::DeregMr, u32::MAX, Errno::EIO);
    refused!(cache.invalidate(0..1), Error::Command { .. });
    // The key still works, so a repeat must not succeed either.
    cache.invalidate(20..30)?;
    refused!(cache.invalidate(0..1), Error::Command { .. });
    ensure!(!hits(bench, &cache, 0..10, Access::REMOTE_READ)?);
    drop(handed_back!(cache.into_memory(), Error::Command { .. }));
    bench.probe.disarm();
    ensure!(bench.peer_reads(&remote, Pattern::Of(1))??);
    bench.context.sweep()?;
    fails_with!(bench.peer_reads(&remote, Pattern::Of(1))?, RemoteAccess);
    Ok(())
}

pub(super) fn idle_entries_give_up_the_contexts_slots<P: Testable>(
    bench: &Bench<'_, P>,
) -> Outcome {
    const ENTRIES: usize = 2 * crate::bench::SLOTS;
    let slots = &mut slots::<ENTRIES>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    for len in 1..=ENTRIES {
        ensure!(cache.get(0..len, Access::REMOTE_READ)?.buffer()?.len() == len);
    }
    Ok(())
}

pub(super) fn buffers_outlive_their_cache<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let slots = &mut slots::<2>();
    let cache = cache(bench, slots, CacheLimits::default())?;
    let mut buffer = Some(cache.get(0..100, LOCAL)?.buffer()?);
    let forgotten = cache.get(0..10, Access::REMOTE_READ)?;
    let remote = forgotten.remote();
    mem::forget(forgotten);
    drop(handed_back!(cache.into_memory(), Error::InUse(_)));
    fails_with!(bench.peer_reads(&remote, Pattern::Of(1))?, RemoteAccess);

    let region = bench.pd.allocate(100, Access::READ_WRITE)?;
    once(region.pd(), |link| {
        link.write(buffer.take().ok_or(Error::StaleHandle)?, &region.remote())
    })??;
    ensure!(Pattern::Of(1).is_in(&region, 0..100)?);
    Ok(())
}

pub(super) fn bad_requests_cost_no_call<P: Testable>(bench: &Bench<'_, P>) -> Outcome {
    let (slots, end) = (&mut slots::<1>(), PAGES * bench.page_size());
    let cache = cache(bench, slots, CacheLimits::default())?;
    drop(cache.get(0..end, LOCAL)?);
    bench.probe.take_counts();
    refused!(cache.get(5..5, LOCAL), Error::Invalid(_));
    refused!(cache.get(Range { start: 6, end: 5 }, LOCAL), Error::OutOfBounds { .. });
    refused!(cache.get(1..end + 1, LOCAL), Error::OutOfBounds { .. });
    refused!(cache.get(0..1, Access::REMOTE_WRITE), Error::Invalid(_));
    refused!(cache.write(end, &[0]), Error::OutOfBounds { .. });
    ensure!(bench.probe.take_counts().calls == 0);
    let memory = cache.into_memory()?;
    ensure!(Pattern::Of(1).matches(0, memory.bytes()));
    refused!(
        OwnedCache::new(&bench.pd, memory, &mut [], CacheLimits::default()),
        Error::Invalid(_)
    );
    Ok(())
}
