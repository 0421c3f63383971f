//! Marks on plain memory, checked against the kernel's own flags. Real forks and hugetlb pages are
//! in the guest's tests.

extern crate std;

use std::sync::atomic::{AtomicBool, Ordering};
use std::vec::Vec;
use std::{format, fs, thread, vec};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use rustix::mm::MapFlags;

use super::super::pages;
use super::*;
use crate::sys::PageRequest;

const WHOLE: Protection = Protection { marks: true, partial_pages: false };

/// Pages of a test's own.
#[derive(Clone, Copy)]
struct Arena {
    start: usize,
    pages: usize,
}

impl Arena {
    fn new(pages: usize) -> Self {
        let len = pages * param::page_size();
        let mapping = placement::map(0, len, placement::READ_WRITE, MapFlags::empty()).unwrap();
        Self { start: mapping.addr().get(), pages }
    }

    fn bytes(self, pages: Range<usize>) -> Range<usize> {
        self.start + pages.start * param::page_size()..self.start + pages.end * param::page_size()
    }

    fn mark(self, pages: Range<usize>) -> ForkMark {
        WHOLE.mark(self.bytes(pages)).unwrap().unwrap()
    }

    /// Which pages a child would lack.
    fn hidden(self) -> Vec<bool> {
        let (mut hidden, mut mapping) = (vec![false; self.pages], 0..0);
        for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
            if let Some((start, end)) = line.split(' ').next().unwrap().split_once('-') {
                let hex = |digits| usize::from_str_radix(digits, 16).unwrap();
                mapping = hex(start)..hex(end);
            } else if line.starts_with("VmFlags:") && line.contains(" dc") {
                for (page, is_hidden) in hidden.iter_mut().enumerate() {
                    *is_hidden |= mapping.contains(&self.bytes(page..page).start);
                }
            }
        }
        hidden
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn exactly_the_marked_pages_are_hidden(
        steps in prop::collection::vec((0..12usize, 1..5usize, any::<Option<Index>>()), 30),
    ) {
        let (arena, mut live) = (Arena::new(16), Vec::<(Range<usize>, ForkMark)>::new());
        for (start, len, victim) in steps {
            match victim {
                Some(victim) if !live.is_empty() => unmark(live.remove(victim.index(live.len())).1),
                _ => live.push((start..start + len, arena.mark(start..start + len))),
            }
            let marked = (0..16).map(|page| live.iter().any(|(pages, _)| pages.contains(&page)));
            prop_assert_eq!(arena.hidden(), marked.collect::<Vec<_>>());
        }
    }
}

#[test]
fn part_of_a_page_is_marked_only_on_request() {
    let (arena, page_size) = (Arena::new(3), param::page_size());
    let page = arena.bytes(1..2);
    for part in [page.start + 1..page.end, page.start..page.end - 1] {
        assert_eq!(WHOLE.mark(part.clone()), Err(Error::PartialPage { page_size }));
        assert_eq!(arena.hidden(), [false; 3]);

        let mark = Protection { partial_pages: true, ..WHOLE }.mark(part).unwrap().unwrap();
        assert_eq!(arena.hidden(), [false, true, false]);
        unmark(mark);
    }
}

#[test]
fn a_failed_mark_leaves_nothing_hidden() {
    let request = PageRequest { placement: crate::sys::Placement::Unique, ..PageRequest::new(1) };
    let lone_page =
        Arena { start: pages::allocate(&request).unwrap().bytes.addr().get(), pages: 1 };
    unmark(lone_page.mark(0..1));

    let error = WHOLE.mark(lone_page.bytes(0..2)).unwrap_err();
    assert!(format!("{error}").contains("not mapped"), "{error}");
    assert_eq!(lone_page.hidden(), [false]);
    assert_eq!(WHOLE.mark(0..usize::MAX), Err(Error::Invalid("the range wraps around")));
}

#[test]
fn a_release_inside_an_allocation_leaves_it_hidden() {
    let pages = pages::allocate(&PageRequest::new(1)).unwrap();
    let arena = Arena { start: pages.bytes.addr().get(), pages: 1 };
    WHOLE.cover_allocation(&pages).unwrap();
    unmark(arena.mark(0..1));
    assert_eq!(arena.hidden(), [true]);
}

#[test]
fn a_mark_outlasts_a_release_that_was_already_clearing_its_pages() {
    let (arena, is_marked) = (Arena::new(1), AtomicBool::new(false));
    let release = Table::get().unwrap().release(Key(arena.mark(0..1).0)).unwrap();
    thread::scope(|scope| {
        release.for_each_gap(release.range.clone(), |gap| {
            scope.spawn(|| {
                let _kept = arena.mark(0..1);
                is_marked.store(true, Ordering::SeqCst);
            });
            thread::sleep(core::time::Duration::from_millis(50));
            assert!(!is_marked.load(Ordering::SeqCst));
            advise(&gap, Advice::LinuxDoFork).unwrap();
        });
    });
    assert!(is_marked.into_inner());
    assert_eq!(arena.hidden(), [true]);
}
