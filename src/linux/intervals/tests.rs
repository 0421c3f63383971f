extern crate std;

use std::vec;
use std::vec::Vec;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

/// Checks the balance and the cached figures of every node.
fn check_shape<T: Copy>(set: &Intervals<'_, T>, tree: Option<Key>) {
    let Some((_, slot)) = set.node(tree) else { return };
    let (left, right) = (slot.left(), slot.right());
    assert!(set.height(left).abs_diff(set.height(right)) <= 1);
    assert_eq!(slot.height, 1 + set.height(left).max(set.height(right)));
    assert_eq!(slot.reach, slot.end.max(set.reach(left)).max(set.reach(right)));
    check_shape(set, left);
    check_shape(set, right);
}

fn range() -> impl Strategy<Value = Range<u64>> {
    (0..200u64, prop_oneof![4 => 1..6u64, 1 => 1..80u64]).prop_map(|(at, len)| at..at + len)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn agrees_with_a_plain_list(
        steps in prop::collection::vec((range(), prop::option::weighted(0.4, any::<Index>())), 0..200),
    ) {
        const CAPACITY: usize = 40;
        let mut slots = [Slot::vacant(0); CAPACITY];
        let mut set = Intervals::new(&mut slots);
        let mut list: Vec<Entry<usize>> = Vec::new();

        for (value, (range, victim)) in steps.into_iter().enumerate() {
            let overlaps = |entry: &&Entry<_>| entry.range.start < range.end && range.start < entry.range.end;
            let expected: Vec<_> = list.iter().filter(overlaps).cloned().collect();
            prop_assert_eq!(set.overlaps(range.clone()).collect::<Vec<_>>(), expected);

            let is_bare = |point: &u64| !list.iter().any(|entry| entry.range.contains(point));
            let gap = range.clone().find(is_bare).map(|start| {
                start..(start..range.end).find(|point| !is_bare(point)).unwrap_or(range.end)
            });
            prop_assert_eq!(set.next_gap(range.clone()), gap);

            match victim {
                Some(victim) if !list.is_empty() => {
                    let entry = list.remove(victim.index(list.len()));
                    prop_assert_eq!(set.remove(entry.key), Some(entry.clone()));
                    prop_assert_eq!(set.remove(entry.key), None);
                }
                _ if list.len() == CAPACITY => {
                    prop_assert_eq!(set.insert(range, value), Err(Error::TableFull { capacity: CAPACITY }));
                }
                _ => list.push(Entry { key: set.insert(range.clone(), value)?, range, value }),
            }
            list.sort_by_key(|entry| (entry.range.start, entry.key));
            prop_assert_eq!(set.len(), list.len());
            check_shape(&set, set.root);
        }
    }
}

#[test]
fn sorted_and_equal_ranges_leave_the_tree_shallow() {
    for stride in [0, 1] {
        let mut slots = vec![Slot::vacant(()); 10_000];
        let mut set = Intervals::new(&mut slots);
        for i in 0..10_000 {
            set.insert(i * stride..u64::MAX, ()).unwrap();
        }
        assert_eq!(set.height(set.root), 14);
    }
}

#[test]
fn a_walk_goes_on_from_a_removed_entry() {
    let mut slots = [Slot::vacant(0); 3];
    let mut set = Intervals::new(&mut slots);
    let keys = [1, 2, 3].map(|value| set.insert(0..9, value).unwrap());
    let first = set.remove(keys[0]).unwrap();
    assert_eq!(set.next_overlap(0..1, Some(&first)).unwrap().value, 2);
}

#[test]
fn empty_ranges_and_keys_of_an_earlier_set_are_refused() {
    let mut slots = [Slot::vacant(()); 1];
    let old = Intervals::new(&mut slots).insert(0..9, ()).unwrap();
    let mut set = Intervals::new(&mut slots);
    assert_eq!(set.remove(old), None);
    assert!(matches!(set.insert(5..5, ()), Err(Error::Invalid(_))));
    set.insert(0..9, ()).unwrap();
    assert_eq!((set.next_overlap(5..5, None), set.next_gap(20..20)), (None, None));
}
