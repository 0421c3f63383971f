//! Contiguous memory, as the machine has hugetlb pages, transparent ones or neither.

use uverbs::{Access, Allocation, Blocks, Contiguity, Error, PageKind};

use crate::card::{Loopback, open};
use crate::os::{Footprint, HUGE_PAGE, PAGE, Setting, figure};

fn hugetlb_pool(pages: &str) -> Setting {
    Setting::change("/proc/sys/vm/nr_hugepages", pages)
}

fn transparent_huge_pages(when: &str) -> Setting {
    Setting::change("/sys/kernel/mm/transparent_hugepage/enabled", when)
}

/// Allocates, checks the report against the kernel's accounts, moves bytes through the end of the
/// region, and checks that nothing is left of it.
fn obtain(len: usize, contiguity: Contiguity) -> Result<Blocks, Error> {
    let huge_kib = || {
        ["AnonHugePages:", "Private_Hugetlb:"].map(|label| figure("/proc/self/smaps_rollup", label))
    };
    let context = open();
    let pd = context.create_pd().unwrap();
    let mut link = Loopback::new(&pd);
    let (before, [transparent, hugetlb]) = (Footprint::now(), huge_kib());

    let outcome = pd.allocate(Allocation::new(len).contiguous(contiguity), Access::READ_WRITE).map(
        |region| {
            let blocks = region.blocks().unwrap();
            let kib_of =
                |kind| if blocks.kind == kind { blocks.size * blocks.count / 1024 } else { 0 };
            assert_eq!(
                huge_kib(),
                [transparent + kib_of(PageKind::Transparent), hugetlb + kib_of(PageKind::Hugetlb)]
            );

            let mut tail = [0; 4];
            link.write(region.remote().at(len as u64 - 4).unwrap(), b"tail");
            region.read(len - 4, &mut tail).unwrap();
            assert_eq!(&tail, b"tail");
            blocks
        },
    );
    assert_eq!(Footprint::now(), before);
    outcome
}

fn assert_huge_pages_come_from(kind: PageKind) {
    let huge = |count| Ok(Blocks { size: HUGE_PAGE, count, kind });
    assert_eq!(obtain(HUGE_PAGE / 2, Contiguity::OneBlock), huge(1));
    assert_eq!(obtain(2 * HUGE_PAGE + 1, Contiguity::Blocks(1 << 16)), huge(3));
    assert_eq!(obtain(2 * HUGE_PAGE, Contiguity::BestEffort), huge(2));
    let (bytes, wanted) = (HUGE_PAGE + 1, Contiguity::OneBlock);
    assert_eq!(obtain(bytes, wanted), Err(Error::NotContiguous { bytes, wanted }));
}

#[test]
#[ignore = "needs the guest"]
fn the_hugetlb_pool_comes_first() {
    assert_huge_pages_come_from(PageKind::Hugetlb);
}

#[test]
#[ignore = "needs the guest"]
fn transparent_huge_pages_stand_in_for_an_empty_pool() {
    let _settings = (hugetlb_pool("0"), transparent_huge_pages("madvise"));
    assert_huge_pages_come_from(PageKind::Transparent);
}

#[test]
#[ignore = "needs the guest"]
fn with_too_few_huge_pages_only_best_effort_succeeds() {
    let _settings = (hugetlb_pool("1"), transparent_huge_pages("never"));
    let (bytes, wanted) = (2 * HUGE_PAGE, Contiguity::Blocks(HUGE_PAGE));
    assert_eq!(obtain(bytes, wanted), Err(Error::NotContiguous { bytes, wanted }));
    let base = Blocks { size: PAGE, count: bytes / PAGE, kind: PageKind::Base };
    assert_eq!(obtain(bytes, Contiguity::BestEffort), Ok(base));
}
