//! The cache, pools and shared regions, where they meet the kernel.

use std::fs;
use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};
use uverbs::linux::AsFd;
use uverbs::sys::Syscalls;
use uverbs::{
    Access, Allocation, Cache, CacheLimits, CacheSlot, Contiguity, Errno, Error, PageKind,
    PoolConfig,
};

use crate::card::{Loopback, MARK, Pd, open, open_with};
use crate::import::{Peer, import};
use crate::os::{Child, Footprint, HUGE_PAGE, PAGE};

/// Maps fresh pages full of `byte`: anywhere if `at` is null, else in place of what is there.
fn map_filled(at: *mut u8, len: usize, byte: u8) -> *mut [u8] {
    let fixed = if at.is_null() { MapFlags::empty() } else { MapFlags::FIXED };
    let rights = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: `at` is null or an earlier result, and the new mapping has `len` bytes.
    unsafe {
        let start = mm::mmap_anonymous(at.cast(), len, rights, MapFlags::PRIVATE | fixed).unwrap();
        start.cast::<u8>().write_bytes(byte, len);
        ptr::slice_from_raw_parts_mut(start.cast(), len)
    }
}

fn cache<'c>(pd: &Pd<'c>) -> Cache<'c, mlx4::Mlx4<uverbs::linux::Linux>> {
    // SAFETY: the tests invalidate what they map anew, and make no references to it.
    unsafe { Cache::new(pd, vec![CacheSlot::new(); 64].leak(), CacheLimits::default()) }.unwrap()
}

#[test]
#[ignore = "needs the guest"]
fn after_an_invalidation_a_peer_reads_the_new_mapping() {
    let context = open();
    let pd = context.create_pd().unwrap();
    let (cache, mut link) = (cache(&pd), Loopback::new(&pd));
    let mut bytes = map_filled(ptr::null_mut(), PAGE, 1);
    for byte in 1..4 {
        let remote = cache.get(bytes, Access::REMOTE_READ).unwrap().remote();
        assert_eq!(link.read(remote, 8), [byte; 8]);
        cache.invalidate(bytes).unwrap();
        bytes = map_filled(bytes.cast(), PAGE, byte + 1);
    }
}

#[test]
#[ignore = "needs the guest"]
fn rounding_and_merging_hide_no_neighbour_from_a_fork() {
    let context = open_with(MARK);
    let pd = context.create_pd().unwrap();
    let (cache, start) = (cache(&pd), map_filled(ptr::null_mut(), 2 * PAGE, 0).cast::<u8>());
    let part = |offset, len| ptr::slice_from_raw_parts(start.wrapping_add(offset), len);
    let marks = uverbs::linux::fork_marks();
    drop(cache.get(part(0, PAGE), Access::empty()).unwrap());
    for (offset, len) in [(PAGE + 8, PAGE - 8), (PAGE, 8)] {
        let refusal = cache.get(part(offset, len), Access::empty()).unwrap_err();
        assert_eq!(refusal, Error::PartialPage { page_size: PAGE });
    }
    drop(cache.get(part(0, 2 * PAGE), Access::empty()).unwrap());
    assert_eq!(uverbs::linux::fork_marks(), marks + 1);
    drop(cache);
    assert_eq!(uverbs::linux::fork_marks(), marks);
}

#[test]
#[ignore = "needs the guest"]
fn the_locked_memory_limit_evicts() {
    const CHUNK: usize = 16 * PAGE;
    Child::fork(|| {
        let context = open();
        let pd = context.create_pd().unwrap();
        crate::limits::limit_locked_memory(&context, 3 * CHUNK as u64);
        let cache = cache(&pd);
        let chunks = [(); 6].map(|()| map_filled(ptr::null_mut(), CHUNK, 0));
        let get = |chunk: usize| cache.get(chunks[chunk], Access::REMOTE_READ);
        (0..6).for_each(|chunk| drop(get(chunk).unwrap()));
        assert_eq!((cache.stats().entries, cache.stats().evictions), (3, 3));

        // No eviction can make room for this, so none is tried.
        let too_large = cache.get(map_filled(ptr::null_mut(), 4 * CHUNK, 0), Access::empty());
        assert_eq!(
            (too_large.unwrap_err().errno(), cache.stats().entries),
            (Some(Errno::ENOMEM), 3)
        );

        let _held = [3, 4, 5].map(|chunk| get(chunk).unwrap());
        let message = get(0).unwrap_err().to_string();
        assert!(message.contains("in use") && message.contains("ulimit -l"), "{message}");
    })
    .join();
}

#[test]
#[ignore = "needs the guest"]
fn a_forked_child_drops_caches_and_pools_harmlessly() {
    let context = open();
    let pd = context.create_pd().unwrap();
    let (cache, pool) = (cache(&pd), pd.allocate_pool(&PoolConfig::new(4, 64)).unwrap());
    let remote =
        cache.get(map_filled(ptr::null_mut(), PAGE, 7), Access::REMOTE_READ).unwrap().remote();
    let mut stock = pool.cache(2).unwrap();
    let mut inherited = Some((stock.take(), stock, cache));
    Child::fork(|| {
        drop(inherited.take());
        assert!(pool.take().is_none());
    })
    .join();
    assert_eq!(pool.available(), 2);
    assert_eq!(Loopback::new(&pd).read(remote, 4), [7; 4]);
}

#[test]
#[ignore = "needs the guest"]
fn a_pool_prefers_the_node_that_it_is_given() {
    let context = open();
    let pd = context.create_pd().unwrap();
    let on = |node| pd.allocate_pool(&PoolConfig { node: Some(node), ..PoolConfig::new(4, 64) });
    let pool = on(context.backend().numa_node().unwrap_or(0)).unwrap();
    let policies = fs::read_to_string("/proc/self/numa_maps").unwrap();
    assert!(policies.contains(&format!("{:x} prefer:0 ", pool.iova())), "{policies}");
    assert_eq!(on(900).unwrap_err().errno(), Some(Errno::EINVAL));
}

#[test]
#[ignore = "needs the guest"]
fn fast_registration_is_unsupported() {
    let context = open();
    let refusal = context.create_pd().unwrap().create_fast_region(1).unwrap_err();
    assert_eq!((refusal.errno(), context.slots_in_use()), (Some(Errno::EOPNOTSUPP), 0));
}

#[test]
#[ignore = "needs the guest"]
fn a_shared_region_survives_the_killing_of_its_exporter() {
    drop(open());
    let ([exporter, importer], before) = (Peer::pair(), Footprint::now());
    let doomed = Child::fork(|| {
        let context = open();
        let huge = Allocation::new(HUGE_PAGE).contiguous(Contiguity::OneBlock).shared();
        let mut region = context.create_pd().unwrap().allocate(huge, Access::READ_WRITE).unwrap();
        assert_eq!(region.blocks().unwrap().kind, PageKind::Hugetlb);
        region.write(0, b"legacy").unwrap();
        let token = region.export().unwrap();
        exporter.send_file(context.backend().as_fd(), &token);
        exporter.send_file(region.descriptor().unwrap().as_fd(), &token);
        // Nobody answers this.
        exporter.meet();
    });

    let ((file, token), (memory, _)) = (importer.receive_context(), importer.receive_context());
    let context = import(file, &token);
    for wrong in [None, Some(context.backend().as_fd().into())] {
        assert!(matches!(context.import_shared(&token, wrong), Err(Error::Invalid(_))));
    }
    let mut early = context.import_shared(&token, Some(memory.as_fd().into())).unwrap();
    doomed.kill();
    let late = context.import_shared(&token, Some(memory.as_fd().into())).unwrap();
    drop(memory);

    let mut link = Loopback::new(late.pd());
    early.write(6, b" lives").unwrap();
    link.write(late.remote().at(12).unwrap(), b" on");
    let mut seen = [0; 15];
    late.read(0, &mut seen).unwrap();
    assert_eq!(&seen, b"legacy lives on");
    assert_eq!(link.read(early.remote(), 15), seen);
    drop((link, early, late));
    drop(context);
    assert_eq!(Footprint::now(), before);
}
