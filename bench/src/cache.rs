//! The registration cache beside UCX's. Registration itself is stubbed out for both.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::hint::black_box;
use std::num::NonZeroUsize;
use std::ptr::{self, NonNull};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use fastrand::Rng;
use mlx4::{
    Access, Cache, CacheLimits, CacheSlot, Cached, Context, Error, Memory, OwnedCache, Slot,
};
use mlx4_sim::SimCard;

use crate::measure::{compare, time};
use crate::report::Row;
use crate::tap::Tap;

const PAGE: usize = 4096;
/// The requests in a usual round.
const ROUND: usize = 1 << 10;
/// Too many requests for a branch predictor to learn.
const WORKLOAD: usize = 1 << 18;
/// log2 of the smallest and the largest buffer of mixed size.
const MIXED_SIZES: (f64, f64) = (6.0, 18.0);
const ACCESS: Access = Access::LOCAL_WRITE;

pub(crate) struct Case {
    name: &'static str,
    entries: usize,
    shape: Shape,
    /// Whether the requests cycle through four times as many buffers as there are entries.
    misses: bool,
    target: f64,
}

#[derive(Clone, Copy, PartialEq)]
enum Shape {
    /// Each buffer is a page.
    Pages,
    /// Buffers have any size and alignment.
    Mixed,
    /// The same, and each request is for a random part of its buffer.
    Parts,
}

const fn case(name: &'static str, entries: usize, shape: Shape, misses: bool, target: f64) -> Case {
    Case { name, entries, shape, misses, target }
}

pub(crate) const CASES: &[Case] = &[
    case("cache.hit.16", 16, Shape::Pages, false, 5.0),
    case("cache.hit.1k", 1 << 10, Shape::Pages, false, 5.0),
    case("cache.hit.64k", 1 << 16, Shape::Pages, false, 4.0),
    case("cache.hit.mixed", 1 << 10, Shape::Mixed, false, 5.0),
    case("cache.hit.parts", 1 << 10, Shape::Parts, false, 5.0),
    case("cache.miss", 1 << 10, Shape::Pages, true, 4.0),
    case("cache.miss.mixed", 1 << 10, Shape::Mixed, true, 4.0),
];

/// As `ucx.c` has it.
#[derive(Clone, Copy)]
#[repr(C)]
struct Range {
    start: usize,
    len: usize,
}

unsafe extern "C" {
    safe fn ucx_name() -> *const c_char;
    fn ucx_create(capacity: usize, registrations: *mut u64) -> Option<NonNull<c_void>>;
    fn ucx_round(cache: NonNull<c_void>, ranges: *const Range, count: usize) -> u64;
    fn ucs_rcache_destroy(cache: NonNull<c_void>);
}

impl Case {
    /// The buffers, in random order and at random distances, from offset zero; and where they end.
    fn buffers(&self, random: &mut Rng) -> (Vec<Range>, usize) {
        let mut end = 0;
        let mut buffers =
            Vec::from_iter((0..self.entries << (2 * u8::from(self.misses))).map(|_| {
                let (skipped, len) = if self.shape == Shape::Pages {
                    (0, PAGE)
                } else {
                    let (least, most) = MIXED_SIZES;
                    (random.usize(..PAGE), (least + random.f64() * (most - least)).exp2() as usize)
                };
                // With a gap, so that neither cache merges them.
                let start = end + random.usize(1..4) * PAGE + skipped;
                end = (start + len).next_multiple_of(PAGE);
                Range { start, len }
            }));
        random.shuffle(&mut buffers);
        (buffers, end)
    }

    fn request(&self, buffers: &[Range], serial: usize, random: &mut Rng) -> Range {
        let index = if self.misses { serial } else { random.usize(..) };
        let Range { start, len } = buffers[index % buffers.len()];
        if self.shape != Shape::Parts {
            return Range { start, len };
        }
        let skipped = random.usize(..len);
        Range { start: start + skipped, len: random.usize(1..=len - skipped) }
    }
}

/// Primes a cache with `buffers`, and gives a round that runs the next of `rounds`.
fn contender<'a>(
    buffers: &[Range],
    mut rounds: impl Iterator<Item = &'a [Range]> + 'a,
    mut run: impl FnMut(&[Range]) -> Result<u64, Error> + 'a,
) -> Result<impl FnMut() -> Result<Duration> + 'a> {
    run(buffers)?;
    Ok(move || {
        let round = rounds.next().context("there are no requests")?;
        let (elapsed, keys) = time(|| run(round));
        ensure!(keys? != 0, "a cache gave no keys");
        Ok(elapsed)
    })
}

/// Opaque, so that the compiler cannot cancel a get against its release.
#[inline(always)]
fn use_key(keys: &Cached<'_, '_, impl mlx4::sys::Syscalls>) -> u32 {
    black_box(());
    keys.lkey()
}

#[inline(never)]
fn sum_keys(ranges: &[Range], get: impl Fn(Range) -> Result<u32, Error>) -> Result<u64, Error> {
    ranges.iter().try_fold(0, |sum, &range| Ok(sum + u64::from(get(range)?)))
}

impl crate::Case for Case {
    fn name(&self) -> &'static str {
        self.name
    }

    fn run(&self, samples: NonZeroUsize) -> Result<Row> {
        let random = &mut Rng::with_seed(0);
        let (mut buffers, len) = self.buffers(random);
        // It is never touched, so it costs only address space.
        let mut memory = vec![0_u8; len + PAGE];
        let skipped = memory.as_ptr().align_offset(PAGE);
        let arena = NonNull::from(&mut memory[skipped..]);
        let base = arena.expose_provenance().get();
        buffers.iter_mut().for_each(|buffer| buffer.start += base);
        let requests =
            Vec::from_iter((0..WORKLOAD).map(|serial| self.request(&buffers, serial, random)));

        let (card, notes) = (SimCard::open()?, Mutex::default());
        let mut slots = [const { Slot::new() }; 3];
        let context = Context::open(Tap::new(card.file()?, &notes).stubbing(), &mut slots)?;
        let (pd, limits) = (context.create_pd()?, CacheLimits::default());
        let [mut safe_slots, mut raw_slots] =
            [(); 2].map(|()| vec![CacheSlot::new(); self.entries]);
        let registrations = Cell::new(0);
        // SAFETY: nothing is really registered, and the memory and the count outlive the caches.
        let (safe, raw, ucx) = unsafe {
            (
                OwnedCache::new(&pd, Memory::from_raw(arena), &mut safe_slots, limits)
                    .map_err(Error::from)?,
                Cache::new(&pd, &mut raw_slots, limits)?,
                ucx_create(self.entries, registrations.as_ptr()).context("UCX made no cache")?,
            )
        };

        // A large cache gets fewer and longer samples, so that it is warm when it is timed.
        let longer = NonZeroUsize::new(self.entries / 2 / ROUND).unwrap_or(NonZeroUsize::MIN);
        // Misses get shorter ones, so that few are interrupted.
        let round = if self.misses { ROUND / 8 } else { longer.get() * ROUND };
        let rounds = || requests.chunks(round).cycle();
        let get_safe = |Range { start, len }| {
            Ok(use_key(&safe.get(start - base..start - base + len, ACCESS)?))
        };
        let get_raw = |Range { start, len }| {
            let bytes = ptr::slice_from_raw_parts(ptr::with_exposed_provenance(start), len);
            Ok(use_key(&raw.get(bytes, ACCESS)?))
        };
        let contenders: [crate::measure::Round<'_>; 3] = [
            &mut contender(&buffers, rounds(), |ranges| sum_keys(ranges, get_safe))?,
            &mut contender(&buffers, rounds(), |ranges| sum_keys(ranges, get_raw))?,
            // SAFETY: the cache lives, and the pointer and the length are a slice's.
            &mut contender(&buffers, rounds(), |ranges| unsafe {
                Ok(ucx_round(ucx, ranges.as_ptr(), ranges.len()))
            })?,
        ];
        let [ours, raw_cost, peer] = compare(contenders, round, samples.div_ceil(longer))?;

        let stats = safe.stats();
        let expected = if self.misses { stats.hits + stats.misses } else { buffers.len() as u64 };
        let made = [stats.misses, raw.stats().misses, registrations.get()];
        ensure!(made == [expected; 3], "the caches made {made:?} registrations, not {expected}");
        // SAFETY: this is the cache's last use, and the name is a constant.
        let peer_name = unsafe {
            ucs_rcache_destroy(ucx);
            CStr::from_ptr(ucx_name()).to_str()?
        };
        Ok(Row {
            case: self.name,
            ours,
            raw: Some(raw_cost),
            peer,
            peer_name,
            target: self.target,
            note: None,
        })
    }
}
