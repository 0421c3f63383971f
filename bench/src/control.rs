//! The control path, which must grow no faster than its job. Each case is its own peer: the same
//! call at the smallest size.

use std::collections::VecDeque;
use std::iter;
use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::time::Duration;

use anyhow::{Context as _, Result};
use mlx4::native::Profile;
use mlx4::sys::Syscalls;
use mlx4::{Access, Change, Context, Error, Memory, Pd, Region, Slot};
use mlx4_sim::{Options, SimCard};

use crate::measure::{Cost, compare, fewer, time};
use crate::report::Row;

const PAGE: usize = 4096;
/// The calls in a round.
pub(crate) const CALLS: usize = 8;
/// A call may cost three times as much at the largest size.
const TARGET: f64 = 1.0 / 3.0;

pub(crate) const CASES: &[Case] = &[
    Case("control.register", Some(Call::Register)),
    Case("control.rereg", Some(Call::Rereg)),
    Case("control.import", Some(Call::Import)),
    Case("control.dereg", Some(Call::Dereg)),
    Case("control.size", None),
];

/// A call among many live regions, or else registration by size.
pub(crate) struct Case(&'static str, Option<Call>);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Call {
    Register,
    Rereg,
    Import,
    Dereg,
}

/// Address space that is registered but never touched, so most of it takes no memory.
pub(crate) struct Space(Vec<u8>);

impl Space {
    pub(crate) fn new(bytes: usize) -> Self {
        Self(vec![0; bytes + PAGE])
    }

    /// The `nth` run of `len` bytes; they wrap around.
    fn memory<'c>(&'c self, nth: usize, len: usize) -> Memory<'c> {
        let pages = &self.0[self.0.as_ptr().align_offset(PAGE)..];
        let run = &pages[nth % (pages.len() / len) * len..][..len];
        // SAFETY: the bytes outlive the region, and nothing writes them.
        unsafe { Memory::from_raw_read_only(NonNull::from(run)) }
    }
}

/// One-page regions, of which each round replaces the oldest, so that it finds them in no cache.
pub(crate) struct Population<'c, S: Syscalls> {
    pd: Pd<'c, S>,
    regions: VecDeque<Region<'c, S>>,
    space: &'c Space,
    made: usize,
}

impl<'c, S: Syscalls> Population<'c, S> {
    pub(crate) fn new(context: &'c Context<'c, S>, space: &'c Space, size: usize) -> Result<Self> {
        let mut new = Self { pd: context.create_pd()?, regions: VecDeque::new(), space, made: 0 };
        (0..size).try_for_each(|_| new.register())?;
        Ok(new)
    }

    fn next_page(&mut self) -> Memory<'c> {
        self.made += 1;
        // Every other page, so that no two fork marks join.
        self.space.memory(2 * self.made, PAGE)
    }

    fn register(&mut self) -> Result<(), Error> {
        let page = self.next_page();
        self.regions.push_back(self.pd.register(page, Access::REMOTE_READ)?);
        Ok(())
    }

    /// Makes [`CALLS`] calls of a kind, and returns how long they took.
    pub(crate) fn round(&mut self, call: Call) -> Result<Duration> {
        let mut oldest: Vec<_> = self.regions.drain(..CALLS).collect();
        let (took, outcome) = match call {
            Call::Rereg => time(|| {
                for region in oldest {
                    let change = Change::new().memory(self.next_page());
                    self.regions.push_back(region.reregister(change)?.region);
                }
                Ok(())
            }),
            Call::Import => {
                let tokens =
                    oldest.iter_mut().map(Region::export).collect::<Result<Vec<_>, _>>()?;
                let context = self.pd.context();
                let timed = time(|| {
                    tokens.iter().try_for_each(|token| context.import_region(token).map(drop))
                });
                // SAFETY: the imports are gone.
                oldest.iter_mut().try_for_each(|region| unsafe { region.revoke() })?;
                self.regions.extend(oldest);
                timed
            }
            Call::Register | Call::Dereg => {
                let dereg = time(|| {
                    oldest
                        .into_iter()
                        .try_for_each(|region| region.deregister().map(drop).map_err(Error::from))
                });
                let register = time(|| (0..CALLS).try_for_each(|_| self.register()));
                (if call == Call::Dereg { dereg.0 } else { register.0 }, dereg.1.and(register.1))
            }
        };
        Ok(outcome.map(|()| took)?)
    }
}

/// Slots for a context with a [`Population`] of `size`.
pub(crate) fn slots(size: usize) -> Vec<Slot> {
    iter::repeat_with(Slot::new).take(size + 8).collect()
}

/// Compares the dearest of the larger sizes with the first. `costs` has each size's name.
pub(crate) fn growth(
    case: &'static str,
    peer_name: &'static str,
    costs: &[(&str, Cost)],
) -> Result<Row> {
    let ((_, peer), larger) = costs.split_first().context("no sizes")?;
    let dearest = larger.iter().map(|(_, cost)| *cost).max_by(|a, b| a.median.total_cmp(&b.median));
    let each: Vec<_> =
        costs.iter().map(|(size, cost)| format!("{size}: {:.0}", cost.median)).collect();
    let (ours, note) = (dearest.context("one size")?, Some(each.join(", ")));
    Ok(Row { case, ours, raw: None, peer: *peer, peer_name, target: TARGET, note })
}

fn by_population(case: &'static str, call: Call, samples: NonZeroUsize) -> Result<Row> {
    const SIZES: [usize; 3] = [100, 10_000, 500_000];
    let space = Space::new(2 * PAGE * (SIZES[2] + CALLS));
    let profile = Profile { regions: 510_000, mtt_entries: 1 << 20, ..Profile::SMALLEST };
    let card = || SimCard::open_with(&Options { profile, ..Options::default() });
    let cards = [card()?, card()?, card()?];
    let mut slots = SIZES.map(slots);
    let contexts =
        cards.iter().zip(&mut slots).map(|(card, slots)| Context::open(card.file()?, slots));
    let contexts = contexts.collect::<Result<Vec<_>, _>>()?;

    let populate = |nth: usize| Population::new(&contexts[nth], &space, SIZES[nth]);
    let mut rounds =
        [populate(0)?, populate(1)?, populate(2)?].map(|mut all| move || all.round(call));
    let [few, more, most] =
        compare(rounds.each_mut().map(|round| round as _), CALLS, fewer(samples, 4))?;
    growth(case, "ours among 100 regions", &[("100", few), ("10,000", more), ("500,000", most)])
}

/// The cost of each MTT entry, on a machine where no two pages are neighbours on the bus.
fn by_size(case: &'static str, samples: NonZeroUsize) -> Result<Row> {
    const LARGEST: usize = 4 << 30;
    let space = Space::new(LARGEST);
    let profile = Profile { mtt_entries: 1 << 21, ..Profile::SMALLEST };
    let card = SimCard::open_with(&Options { profile, scattered: true, ..Options::default() })?;
    let mut slots = slots(1);
    let context = Context::open(card.file()?, &mut slots)?;
    let pd = context.create_pd()?;

    let once = |len| {
        let (took, region) = time(|| pd.register(space.memory(0, len), Access::REMOTE_READ));
        let translation = region.map_err(Error::from)?.response().translation();
        let entries = translation.context("the driver did not count its entries")?.mtt_entries;
        Ok(took.as_nanos() as f64 / f64::from(entries))
    };
    let cost =
        |len| (0..fewer(samples, 30).get()).map(|_| once(len)).collect::<Result<_>>().map(Cost::of);
    // One page shows what a registration costs before its entries do.
    let one_page = cost(PAGE)?.median;
    let costs =
        [("4 MiB", cost(4 << 20)?), ("128 MiB", cost(128 << 20)?), ("4 GiB", cost(LARGEST)?)];
    let row = growth(case, "ours at 4 MiB", &costs)?;
    Ok(Row { note: row.note.map(|rest| format!("4 KiB: {one_page:.0}, {rest}")), ..row })
}

impl crate::Case for Case {
    fn name(&self) -> &'static str {
        self.0
    }

    fn run(&self, samples: NonZeroUsize) -> Result<Row> {
        self.1.map_or_else(|| by_size(self.0, samples), |call| by_population(self.0, call, samples))
    }
}
