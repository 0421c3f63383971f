//! Asks the kernel what backs an address.
//!
//! Two ioctls answer in time that does not depend on the process's other mappings. Where the kernel
//! lacks them, `smaps` is read up to the mapping in question.

use core::mem;
use core::ops::Range;

use linux_raw_sys::general::{self as uapi, page_region, pm_scan_arg, procmap_query};
use rustix::fd::AsFd;
use rustix::ioctl::{Opcode, opcode};
use rustix::{io, param};

use super::{advising, files, ioctl};
use crate::Error;

/// Since Linux 6.7.
const PAGEMAP_SCAN: Opcode = opcode::read_write::<pm_scan_arg>(uapi::PROCFS_IOCTL_MAGIC, 16);
/// Since Linux 6.11.
const PROCMAP_QUERY: Opcode = opcode::read_write::<procmap_query>(uapi::PROCFS_IOCTL_MAGIC, 17);

/// The size of the page at `address`: that of a hugetlb page, or else that of a base page.
pub(super) fn page_size(address: u64) -> Result<u64, Error> {
    query_page_size(address).or_else(|_| read_page_size(address))
}

/// Whether transparent huge pages back all of `mapping`, which the kernel has merged with no other.
pub(super) fn is_all_huge(mapping: Range<u64>) -> Result<bool, Error> {
    scan_is_all_huge(mapping.clone()).or_else(|_| read_is_all_huge(mapping))
}

fn query_page_size(address: u64) -> io::Result<u64> {
    // SAFETY: it holds only integers.
    let blank = unsafe { mem::zeroed() };
    let size = size_of::<procmap_query>() as u64;
    let mut query = procmap_query { size, query_addr: address, ..blank };
    // SAFETY: the argument that it takes, with no buffer for it to fill.
    unsafe { ioctl(files::open("/proc/self/maps")?.as_fd(), PROCMAP_QUERY, &mut query) }?;
    Ok(query.vma_page_size)
}

fn scan_is_all_huge(range: Range<u64>) -> io::Result<bool> {
    let mut first_run = page_region { start: 0, end: 0, categories: 0 };
    let mut scan = pm_scan_arg {
        size: size_of::<pm_scan_arg>() as u64,
        start: range.start,
        end: range.end,
        vec: (&raw mut first_run).expose_provenance() as u64,
        vec_len: 1,
        category_mask: (uapi::PAGE_IS_PRESENT | uapi::PAGE_IS_HUGE).into(),
        // SAFETY: it holds only integers.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: the argument that it takes, with room for the one run that it may report.
    unsafe { ioctl(files::open("/proc/self/pagemap")?.as_fd(), PAGEMAP_SCAN, &mut scan) }?;
    Ok((first_run.start..first_run.end) == range)
}

fn read_page_size(address: u64) -> Result<u64, Error> {
    Ok(smaps_bytes(address, "KernelPageSize:")?.unwrap_or(param::page_size() as u64))
}

fn read_is_all_huge(mapping: Range<u64>) -> Result<bool, Error> {
    Ok(smaps_bytes(mapping.start, "AnonHugePages:")? == Some(mapping.end - mapping.start))
}

/// A figure of the mapping that holds `address`, if one does.
fn smaps_bytes(address: u64, label: &str) -> Result<Option<u64>, Error> {
    let mut is_inside = false;
    files::find_in_lines("/proc/self/smaps", |line| {
        let mut words = line.split_ascii_whitespace();
        let first = words.next()?;
        if let Some((start, end)) = first.split_once('-') {
            let hex = |digits| u64::from_str_radix(digits, 16).ok();
            is_inside = (hex(start)?..hex(end)?).contains(&address);
        }
        let kib = words.next().filter(|_| is_inside && first == label)?;
        kib.parse::<u64>().ok()?.checked_mul(1024)
    })
    .map_err(|errno| advising("find the size of a page", errno, Some("/proc must be mounted")))
}

#[cfg(test)]
mod tests {
    use rustix::fs::CWD;

    use super::super::{pages, placement};
    use super::*;
    use crate::sys::{Contiguity, PageKind, PageRequest};

    fn kernel_is_at_least(version: [u32; 2]) -> bool {
        let release: files::Text = files::attribute(CWD, "/proc/sys/kernel/osrelease").unwrap();
        release.split(['.', '-']).take(2).map(|part| part.parse::<u32>().unwrap()).ge(version)
    }

    #[test]
    fn smaps_agrees_with_the_ioctls() {
        for contiguity in [Contiguity::Pages, Contiguity::BestEffort] {
            let pages =
                pages::allocate(&PageRequest { contiguity, ..PageRequest::new(4 << 20) }).unwrap();
            let (range, blocks) =
                (placement::addresses(pages.mapping), pages::blocks(&pages).unwrap());
            let size =
                if blocks.kind == PageKind::Hugetlb { blocks.size } else { param::page_size() };
            assert_eq!(read_page_size(range.end - 1), Ok(size as u64));
            assert_eq!(read_is_all_huge(range.clone()), Ok(blocks.kind == PageKind::Transparent));
            if kernel_is_at_least([6, 11]) {
                assert_eq!(query_page_size(range.end - 1), Ok(size as u64));
                assert_eq!(scan_is_all_huge(range), Ok(blocks.kind != PageKind::Base));
            }
            // SAFETY: never used.
            unsafe { pages::free(pages) };
        }
    }
}
