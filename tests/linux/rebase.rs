//! Rebasing on the physical pages that Linux really hands out. Each test has a control: the same
//! memory, registered with a plain `hca_va`, must read wrong, or the test would prove nothing.

use uverbs::abi::{DeregMr, RegMr};
use uverbs::{Access, Allocation, Contiguity, PageKind, RemoteRegion};

use crate::card::{Loopback, Pd, open};
use crate::os::{HUGE_PAGE, Mapping, PAGE};

/// Bytes that are nowhere else in memory, after any earlier test too.
fn signature(mapping: &Mapping, offset: usize) -> Vec<u8> {
    format!("{:016x}", mapping.address(offset)).into_bytes()
}

/// Signs each block of `size` bytes, and has the card read it at `iova`. Returns how many read
/// wrong through the library, and how many through a plain `hca_va`.
fn count_wrong(mapping: &Mapping, size: usize, count: usize, iova: u64) -> (usize, usize) {
    let context = open();
    let pd = context.create_pd().unwrap();
    let mut link = Loopback::new(&pd);
    // In this order, neighbours do not get neighbouring physical pages.
    let mut offsets: Vec<_> = (0..count).map(|block| block * size).collect();
    offsets.sort_by_key(|offset| offset.reverse_bits());
    offsets.iter().for_each(|&offset| mapping.write(offset, &signature(mapping, offset)));

    let (mut ours, mut plain) = (0, 0);
    for offset in offsets {
        let mut is_wrong =
            |remote| usize::from(link.read(remote, 16) != signature(mapping, offset));
        let region = pd
            .register_at(mapping.memory(offset..offset + size), Access::REMOTE_READ, iova)
            .unwrap();
        ours += is_wrong(region.remote());
        plain += with_plain_hca_va(&pd, mapping.address(offset), size, iova, is_wrong);
    }
    println!("of {count} blocks of {size} bytes, {ours} read wrong; with a plain hca_va, {plain}");
    (ours, plain)
}

fn with_plain_hca_va<T>(
    pd: &Pd<'_>,
    start: usize,
    len: usize,
    hca_va: u64,
    body: impl FnOnce(RemoteRegion) -> T,
) -> T {
    let (start, length, access_flags) = (start as u64, len as u64, Access::REMOTE_READ.bits());
    let request = RegMr { start, length, hca_va, pd_handle: pd.handle(), access_flags };
    // SAFETY: wherever the region really points, the card can only read there.
    let (reply, _) = unsafe { pd.context().execute_private(&request, &()) }.unwrap();
    let outcome = body(RemoteRegion::new(hca_va, length, reply.rkey));
    // SAFETY: the region is ours, and idle.
    unsafe { pd.context().execute(&DeregMr { mr_handle: reply.mr_handle }) }.unwrap();
    outcome
}

#[test]
#[ignore = "needs the guest"]
fn scattered_base_pages_read_right_at_iova_zero() {
    let (ours, plain) = count_wrong(&Mapping::new(300 * PAGE), PAGE, 300, 0);
    assert!(ours == 0 && plain > 0);
}

#[test]
#[ignore = "needs the guest"]
fn huge_pages_read_right_at_an_odd_iova() {
    let (ours, plain) = count_wrong(&Mapping::hugetlb(24 * HUGE_PAGE), HUGE_PAGE, 24, 0x11000);
    assert!(ours == 0 && plain > 0);
}

#[test]
#[ignore = "needs the guest"]
fn allocated_memory_keeps_its_huge_pages_at_any_iova() {
    let context = open();
    let pd = context.create_pd().unwrap();
    let mut link = Loopback::new(&pd);
    for iova in [0, 0x11000, 0x1f_fff8, 0xdead_beef_0123] {
        let allocation = Allocation::new(HUGE_PAGE).contiguous(Contiguity::BestEffort).iova(iova);
        let mut region = pd.allocate(allocation, Access::READ_WRITE).unwrap();
        assert_eq!((region.iova(), region.blocks().unwrap().kind), (iova, PageKind::Hugetlb));
        for offset in [0, HUGE_PAGE / 2, HUGE_PAGE - 16] {
            let bytes = format!("{:16x}", iova + offset as u64).into_bytes();
            region.write(offset, &bytes).unwrap();
            assert_eq!(link.read(region.remote().at(offset as u64).unwrap(), 16), bytes);
        }
    }
}
