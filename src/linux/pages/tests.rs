//! What holds on any machine. The guest's tests control which huge pages there are.

extern crate std;

use std::collections::HashSet;

use super::*;

const GIB: usize = 1 << 30;

/// Allocates, checks that the memory is zeroed and writable, and frees it.
fn probe(len: usize, contiguity: Contiguity, placement: Placement) -> (usize, Blocks) {
    let mut pages =
        allocate(&PageRequest { contiguity, placement, ..PageRequest::new(len) }).unwrap();
    // SAFETY: the allocation is ours.
    let bytes = unsafe { pages.bytes.as_mut() };
    assert!(bytes.len() == len && bytes.iter().all(|&byte| byte == 0));
    bytes.fill(1);
    let outcome = (pages.bytes.addr().get(), blocks(&pages).unwrap());
    // SAFETY: not used again.
    unsafe { free(pages) };
    outcome
}

#[test]
fn no_huge_page_is_spent_where_base_pages_do() {
    let size = param::page_size();
    for (len, contiguity, count) in [
        (4 << 20, Contiguity::Pages, (4 << 20) / size),
        (size + 1, Contiguity::Blocks(size), 2),
        (size, Contiguity::OneBlock, 1),
        (1, Contiguity::BestEffort, 1),
    ] {
        let (address, blocks) = probe(len, contiguity, Placement::Anywhere);
        assert_eq!((address % size, blocks), (0, Blocks { size, count, kind: PageKind::Base }));
    }
}

#[test]
fn congruent_memory_shares_the_low_bits_of_its_iova() {
    for contiguity in [Contiguity::Pages, Contiguity::BestEffort] {
        for iova in [0, 0x11000, 0x1f_fff8, 0xffff_ffff_ffe0_0123] {
            let placement = Placement::Congruent { iova, modulus: 1 << 32 };
            let (address, blocks) = probe(0x3000, contiguity, placement);
            assert_eq!(address as u32, iova as u32);
            assert_eq!(blocks.count, (iova as usize % blocks.size + 0x3000).div_ceil(blocks.size));
        }
    }
}

#[test]
fn unique_addresses_are_not_reused_after_a_free() {
    let addresses = (0..20).map(|_| probe(1, Contiguity::Pages, Placement::Unique).0);
    assert_eq!(addresses.collect::<HashSet<_>>().len(), 20);
}

#[test]
fn a_gibibyte_page_is_frugal_only_when_most_of_it_is_used() {
    let is_frugal = |len, page_size| {
        Layout::new(&PageRequest::new(len), PageKind::Hugetlb, page_size).unwrap().is_frugal()
    };
    assert!(is_frugal(8192, 2 << 20) && is_frugal(GIB - (100 << 20), GIB));
    assert!(!is_frugal(64 << 20, GIB) && !is_frugal(GIB + 1, GIB));
}

#[test]
fn impossible_requests_are_refused() {
    let refusal = |len, contiguity, placement| {
        allocate(&PageRequest { contiguity, placement, ..PageRequest::new(len) }).unwrap_err()
    };
    let (anywhere, odd) = (Placement::Anywhere, Placement::Congruent { iova: 0, modulus: 0x3000 });
    assert!(matches!(refusal(0, Contiguity::Pages, anywhere), Error::Invalid(_)));
    assert!(matches!(refusal(1, Contiguity::Blocks(3), anywhere), Error::Invalid(_)));
    assert!(matches!(refusal(1, Contiguity::Pages, odd), Error::Invalid(_)));
    assert!(matches!(refusal(usize::MAX, Contiguity::Pages, anywhere), Error::OverLimit { .. }));
    assert_eq!(
        refusal(64 * GIB, Contiguity::OneBlock, anywhere),
        Error::NotContiguous { bytes: 64 * GIB, wanted: Contiguity::OneBlock }
    );
}
