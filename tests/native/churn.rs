//! The MTT allocator, under random registration and deregistration.

use std::collections::BTreeMap;

use mlx4::hw::mpt::{Mpt, Mtt};
use mlx4::native::Profile;
use mlx4_sim::Options;
use proptest::prelude::*;
use proptest::sample::Index;
use uverbs::Errno;

use crate::rig::{PAGE, Raw, address, context, errno, open, record, region, seeded, small};

const ENTRIES: u64 = 8192;
/// The longest request, in pages. Sizes are spread evenly over its powers of two.
const LOG_LONGEST: u32 = 8;

/// How many pages to register, and which regions to drop if that needs room.
fn steps() -> impl Strategy<Value = Vec<(u64, Index)>> {
    let pages = (0..=LOG_LONGEST).prop_flat_map(|log| 1..=1_u64 << log);
    prop::collection::vec((pages, any::<Index>()), 4000)
}

/// Keeps up to `load` entries in use, and returns how many requests were refused. Checks that runs
/// never overlap, that a refusal means that no gap is much longer, and that all merges at the end.
fn churn(steps: &[(u64, Index)], load: u64) -> usize {
    let profile =
        Profile { regions: ENTRIES as u32, mtt_entries: ENTRIES as u32, ..Profile::SMALLEST };
    let card = open(&Options { profile, scattered: true, ..small() });
    let context = context(&card);
    let raw = Raw(&context);
    let (pd, memory) = (raw.pd().unwrap(), context.allocate((ENTRIES * PAGE) as usize).unwrap());
    let commands = record(card.platform());
    let register = |pages| {
        let handle = raw.register(region(pd, address(&memory), pages * PAGE))?.0.mr_handle;
        let mpt: Mpt = commands().last().unwrap().layout();
        Ok((mpt.mtt_offset.get() / size_of::<Mtt>() as u64, handle))
    };

    let (first, whole) = register(ENTRIES).unwrap();
    raw.deregister(whole).unwrap();
    // By first entry: the length and the handle. Two empty runs fence the table in.
    let mut live = BTreeMap::from([(first - 1, (1, 0)), (first + ENTRIES, (0, 0))]);
    let (mut used, mut refusals) = (0, 0);
    for &(pages, victim) in steps {
        while used + pages > load {
            let start = *live.keys().nth(1 + victim.index(live.len() - 2)).unwrap();
            let (len, handle) = live.remove(&start).unwrap();
            raw.deregister(handle).unwrap();
            used -= len;
        }
        let outcome = register(pages);
        if let Ok((start, handle)) = outcome {
            let (before, (len, _)) = live.range(..start).next_back().unwrap();
            assert!(
                before + len <= start && start + pages <= *live.range(start..).next().unwrap().0
            );
            live.insert(start, (pages, handle));
            used += pages;
        } else {
            assert_eq!(errno(outcome), Errno::ENOMEM);
            let gaps = live
                .iter()
                .zip(live.keys().skip(1))
                .map(|((start, (len, _)), next)| next - start - len);
            assert!(gaps.max().unwrap() <= pages + pages / 8);
            refusals += 1;
        }
    }
    for &(_, handle) in live.values().skip(1).take(live.len() - 2) {
        raw.deregister(handle).unwrap();
    }
    raw.deregister(register(ENTRIES).unwrap().1).unwrap();
    refusals
}

proptest! {
    #![proptest_config(seeded(4))]

    #[test]
    fn a_table_that_is_three_quarters_full_never_refuses(steps in steps()) {
        prop_assert_eq!(churn(&steps, ENTRIES * 3 / 4), 0);
    }

    #[test]
    fn a_full_table_refuses_only_what_has_no_room(steps in steps()) {
        prop_assert_ne!(churn(&steps, ENTRIES), 0);
    }
}
