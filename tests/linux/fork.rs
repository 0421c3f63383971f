//! Both fork policies, with real forks.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use uverbs::linux::{self, ForkPolicy, Options};
use uverbs::{Access, Error};

use crate::card::{Loopback, MARK, Pd, Region, open, open_with};
use crate::os::{Child, Footprint, HUGE_PAGE, Mapping, PAGE, is_mapped};

const MARK_PARTIAL: Options = Options { partial_pages: true, ..MARK };

fn register<'c>(
    pd: &Pd<'c>,
    mapping: &Mapping,
    range: std::ops::Range<usize>,
) -> Result<Region<'c>, Error> {
    Ok(pd.register(mapping.memory(range), Access::READ_WRITE)?)
}

#[test]
#[ignore = "needs the guest"]
fn the_card_stays_with_the_parent_under_every_policy() {
    for (fork, marks) in
        [(ForkPolicy::Detect, false), (ForkPolicy::Leave, false), (ForkPolicy::Mark, true)]
    {
        let (mapping, context) =
            (Mapping::new(PAGE), open_with(Options { fork, ..Options::default() }));
        assert_eq!(context.backend().marks_for_fork(), marks, "{fork:?}");
        let pd = context.create_pd().unwrap();
        let mut link = Loopback::new(&pd);
        mapping.write(0, b"old");
        let region = register(&pd, &mapping, 0..PAGE).unwrap();

        let (mut parent_end, mut child_end) = UnixStream::pair().unwrap();
        let child = Child::fork(|| {
            child_end.read_exact(&mut [0]).unwrap();
            assert_eq!(is_mapped(mapping.address(0)), !marks);
            assert!(marks || mapping.read(0..3) == b"old");
        });
        // While the child lives, this write would move an unprotected page.
        mapping.write(0, b"cpu");
        assert_eq!(link.read(region.remote(), 3), b"cpu");
        link.write(region.remote(), b"dma");
        assert_eq!(mapping.read(0..3), b"dma");
        parent_end.write_all(&[0]).unwrap();
        child.join();
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_kernel_that_copies_on_fork_gets_no_marks() {
    let (mapping, context) = (Mapping::new(3 * PAGE), open());
    let (pd, before) = (context.create_pd().unwrap(), linux::fork_marks());
    let _region = register(&pd, &mapping, PAGE + 100..PAGE + 200).unwrap();
    assert_eq!(linux::fork_marks(), before);
    mapping.assert_inherited([0, PAGE, 2 * PAGE], [true; 3]);
}

#[test]
#[ignore = "needs the guest"]
fn half_a_page_is_marked_only_on_request() {
    let mapping = Mapping::new(2 * PAGE);
    let (strict, lenient) = (open_with(MARK), open_with(MARK_PARTIAL));
    let (strict, lenient) = (strict.create_pd().unwrap(), lenient.create_pd().unwrap());

    let refusal = register(&strict, &mapping, 0..PAGE / 2).unwrap_err();
    assert_eq!(refusal, Error::PartialPage { page_size: PAGE });
    assert_eq!(strict.context().slots_in_use(), 1);
    mapping.assert_inherited([0, PAGE], [true, true]);

    let _region = register(&lenient, &mapping, 0..PAGE / 2).unwrap();
    mapping.assert_inherited([0, PAGE], [false, true]);
}

#[test]
#[ignore = "needs the guest"]
fn marks_are_counted_across_contexts() {
    let mapping = Mapping::new(4 * PAGE);
    let contexts = [open_with(MARK), open_with(MARK)];
    let [one, other] = contexts.each_ref().map(|context| context.create_pd().unwrap());
    let pages = [0, PAGE, 2 * PAGE, 3 * PAGE];

    let wide = register(&one, &mapping, 0..3 * PAGE).unwrap();
    let narrow = register(&other, &mapping, PAGE..2 * PAGE).unwrap();
    mapping.assert_inherited(pages, [false, false, false, true]);
    drop(wide);
    mapping.assert_inherited(pages, [true, false, true, true]);
    drop(narrow);
    mapping.assert_inherited(pages, [true; 4]);
}

#[test]
#[ignore = "needs the guest"]
fn a_mark_on_part_of_a_huge_page_covers_all_of_it() {
    let mapping = Mapping::hugetlb(2 * HUGE_PAGE);
    let (strict, lenient) = (open_with(MARK), open_with(MARK_PARTIAL));
    let (strict, lenient) = (strict.create_pd().unwrap(), lenient.create_pd().unwrap());
    let probes = [0, HUGE_PAGE - PAGE, HUGE_PAGE];

    let refusal = register(&strict, &mapping, PAGE..2 * PAGE).unwrap_err();
    assert_eq!(refusal, Error::PartialPage { page_size: HUGE_PAGE });
    mapping.assert_inherited(probes, [true; 3]);

    let first = register(&lenient, &mapping, PAGE..2 * PAGE).unwrap();
    let second = register(&lenient, &mapping, 9 * PAGE..10 * PAGE).unwrap();
    drop(first);
    mapping.assert_inherited(probes, [false, false, true]);

    let both_pages = register(&strict, &mapping, 0..2 * HUGE_PAGE).unwrap();
    mapping.assert_inherited(probes, [false; 3]);
    drop(both_pages);
    mapping.assert_inherited(probes, [false, false, true]);
    drop(second);
    mapping.assert_inherited(probes, [true; 3]);
}

#[test]
#[ignore = "needs the guest"]
fn a_child_that_drops_what_it_inherited_harms_nothing() {
    let (mapping, context) = (Mapping::new(PAGE), open_with(MARK));
    let pd = context.create_pd().unwrap();
    let (link, own) = (Loopback::new(&pd), register(&pd, &mapping, 0..PAGE).unwrap());
    let allocated = pd.allocate(PAGE, Access::READ_WRITE).unwrap();

    let (child, (_pd, mut link, own, allocated)) =
        Child::fork_with((pd, link, own, allocated), |all| {
            let (pd, link, own, allocated) = all;
            assert!(!is_mapped(allocated.as_ptr().addr().get()));
            assert_eq!(context.create_pd().unwrap_err(), Error::Inherited);
            assert_eq!(own.deregister().unwrap_err().error, Error::Inherited);
            drop((link, allocated, pd));
            // SAFETY: the child exits without touching the original again.
            drop(unsafe { std::ptr::read(&context) });
        });
    child.join();

    for region in [own, allocated] {
        link.write(region.remote(), b"still here");
        assert_eq!(link.read(region.remote(), 10), b"still here");
        region.deregister().unwrap();
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_child_starts_with_no_marks_and_can_make_its_own() {
    let (mapping, context) = (Mapping::new(2 * PAGE), open_with(MARK));
    let _parents = register(&context.create_pd().unwrap(), &mapping, 0..PAGE).unwrap();
    Child::fork(|| {
        assert_eq!(linux::fork_marks(), 0);
        let own = open_with(MARK);
        let region = register(&own.create_pd().unwrap(), &mapping, PAGE..2 * PAGE).unwrap();
        Child::fork(|| assert!(own.is_inherited() && context.is_inherited())).join();
        mapping.assert_inherited([PAGE], [false]);
        drop(region);
        mapping.assert_inherited([PAGE], [true]);
    })
    .join();
}

#[test]
#[ignore = "needs the guest"]
fn threads_that_mark_the_same_pages_never_uncover_each_other() {
    let (mapping, context) = (Mapping::new(8 * PAGE), open_with(MARK));
    let pd = context.create_pd().unwrap();
    thread::scope(|scope| {
        for first in 0..4 {
            let (pd, mapping) = (&pd, &mapping);
            scope.spawn(move || {
                for _ in 0..10 {
                    let _region = register(pd, mapping, first * PAGE..(first + 4) * PAGE).unwrap();
                    thread::yield_now();
                    mapping.assert_inherited([first * PAGE, (first + 3) * PAGE], [false; 2]);
                }
            });
        }
    });
    mapping.assert_inherited([0, 2 * PAGE, 4 * PAGE, 6 * PAGE], [true; 4]);
}

#[test]
#[ignore = "needs the guest"]
fn cycles_of_registration_leave_no_marks_and_no_mappings() {
    let (mapping, context) = (Mapping::new(64 * PAGE), open_with(MARK));
    let pd = context.create_pd().unwrap();
    let cycle = |page: usize| {
        drop(register(&pd, &mapping, page * PAGE..(page + 2) * PAGE).unwrap());
        drop(pd.allocate(PAGE, Access::READ_WRITE).unwrap());
    };
    // The kernel merges mappings differently once their pages have been touched.
    (0..63).for_each(cycle);
    let before = Footprint::now();
    (0..250).for_each(|round| cycle(round % 63));
    assert_eq!(Footprint::now(), before);
}
