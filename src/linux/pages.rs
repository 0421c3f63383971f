//! Memory for a device: zeroed, resident, kept out of forked children, and as contiguous as asked.

use core::ptr::NonNull;

use rustix::fs::CWD;
use rustix::io::{self, Errno};
use rustix::mm::{self, Advice, MapFlags};
use rustix::param;

use super::marks::Table;
use super::placement::{self, Start};
use super::{failed_to, files, numa, random, shared, vma};
use crate::Error;
use crate::sys::{Blocks, Contiguity, PageKind, PageRequest, Pages, Placement};

/// Unused bytes that are always worth it: a 2 MiB page at each end.
const TOLERATED_WASTE: usize = 4 << 20;

/// Allocates from the hugetlb pools, transparent huge pages or base pages: the first that has
/// memory and meets the request. Pages that would mostly lie unused come last.
///
/// # Errors
///
/// [`Error::NotContiguous`], [`Error::Invalid`] for a malformed request, or [`Error::System`].
pub fn allocate(request: &PageRequest) -> Result<Pages, Error> {
    let base = Layout::new(request, PageKind::Base, param::page_size())?;
    let base_will_do = base.meets(request.contiguity);
    let wants_more = request.contiguity == Contiguity::BestEffort && base.span > base.page_size;
    if base_will_do && !wants_more {
        return base.map();
    }

    let hugetlb = hugetlb_sizes();
    let sizes =
        (0..usize::BITS).rev().map(|shift| 1 << shift).filter(move |size| hugetlb & size != 0);
    let huge = sizes
        .map(|size| (PageKind::Hugetlb, size))
        // Whether files get transparent huge pages is another setting, and off by default.
        .chain(
            transparent_size()
                .filter(|_| !request.shared)
                .map(|size| (PageKind::Transparent, size)),
        )
        .filter_map(|(kind, size)| Layout::new(request, kind, size).ok())
        .filter(|layout| layout.meets(request.contiguity));
    let obtain = |layout: Layout| layout.map_verified(request.contiguity);

    match huge.clone().filter(Layout::is_frugal).find_map(obtain) {
        Some(pages) => Ok(pages),
        None if base_will_do => base.map(),
        None => (huge.rev().filter(|layout| !layout.is_frugal()).find_map(obtain))
            .ok_or(Error::NotContiguous { bytes: request.len, wanted: request.contiguity }),
    }
}

/// How contiguous `pages` are now. Transparent huge pages can be split until they are pinned.
///
/// # Errors
///
/// [`Error::System`] if `/proc` cannot be read.
pub fn blocks(pages: &Pages) -> Result<Blocks, Error> {
    let mapping = placement::addresses(pages.mapping);
    let (kind, size) = match pages.kind {
        PageKind::Hugetlb => (pages.kind, vma::page_size(mapping.start)? as usize),
        PageKind::Transparent
            if let Some(size) = transparent_size()
                && vma::is_all_huge(mapping)? =>
        {
            (pages.kind, size)
        }
        _ => (PageKind::Base, param::page_size()),
    };
    let offset = pages.bytes.addr().get().checked_rem(size).ok_or(Error::WildReply("page size"))?;
    Ok(Blocks { size, count: offset.saturating_add(pages.bytes.len()).div_ceil(size), kind })
}

/// Unmaps pages. Any that are pinned stay with the device until they are unpinned.
///
/// # Safety
///
/// They came from [`allocate`] in this process, and the CPU will not touch them again.
pub unsafe fn free(pages: Pages) {
    if let Some(table) = Table::existing() {
        table.forget_allocation(placement::addresses(pages.mapping));
    }
    // SAFETY: the caller's contract.
    unsafe {
        placement::unmap(pages.mapping);
        if let Some(file) = pages.shared.and_then(|shared| shared.descriptor) {
            io::close(file.cast_signed());
        }
    }
}

/// The sizes of the machine's hugetlb pages, ORed together.
fn hugetlb_sizes() -> usize {
    let pools = files::numbered_entries("/sys/kernel/mm/hugepages", "hugepages-", "kB");
    pools.into_iter().flatten().flatten().fold(0, |sizes, kib| sizes | (kib as usize) << 10)
}

fn transparent_size() -> Option<usize> {
    files::attribute(CWD, "/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").ok()
}

/// How a request would lie in pages of one kind.
#[derive(Clone, Copy)]
struct Layout {
    kind: PageKind,
    page_size: usize,
    start: Start,
    /// Where the bytes begin in the first page.
    offset: usize,
    len: usize,
    /// The size of all the pages.
    span: usize,
    node: Option<u16>,
    shared: bool,
}

impl Layout {
    fn new(request: &PageRequest, kind: PageKind, page_size: usize) -> Result<Self, Error> {
        let PageRequest { len, contiguity, placement, node, shared } = *request;
        if len == 0 {
            return Err(Error::Invalid("cannot allocate zero bytes"));
        }
        if matches!(contiguity, Contiguity::Blocks(size) if !size.is_power_of_two()) {
            return Err(Error::Invalid("a block size must be a power of two"));
        }
        let in_page = page_size.checked_sub(1).ok_or(Error::WildReply("page size"))?;
        let (start, offset) = match placement {
            Placement::Anywhere if kind != PageKind::Transparent => (Start::Anywhere, 0),
            Placement::Anywhere => (Start::Congruent { residue: 0, modulus: page_size }, 0),
            Placement::Unique => (Start::Random { align: page_size, seed: random()? }, 0),
            Placement::Congruent { iova, modulus } => {
                let modulus = usize::try_from(modulus).ok().filter(|m| m.is_power_of_two());
                let modulus = modulus.ok_or(Error::Invalid("a modulus must be a power of two"))?;
                let (residue, modulus) = (iova as usize & !in_page, modulus.max(page_size));
                (Start::Congruent { residue, modulus }, iova as usize & in_page)
            }
        };
        Error::check_limit("the size of an allocation", len as u64, isize::MAX as u64 / 2)?;
        let span = (offset + len + in_page) & !in_page;
        Ok(Self { kind, page_size, start, offset, len, span, node, shared })
    }

    fn meets(&self, contiguity: Contiguity) -> bool {
        let count = self.span / self.page_size;
        contiguity.is_met_by(Blocks { size: self.page_size, count, kind: self.kind })
    }

    fn is_frugal(&self) -> bool {
        self.span - self.len <= TOLERATED_WASTE.max(self.len / 4)
    }

    /// Asking for transparent huge pages succeeds even when there are none.
    fn map_verified(self, contiguity: Contiguity) -> Option<Pages> {
        let pages = self.map().ok()?;
        let is_certain = self.kind == PageKind::Hugetlb || contiguity == Contiguity::BestEffort;
        if is_certain || blocks(&pages).is_ok_and(|blocks| contiguity.is_met_by(blocks)) {
            return Some(pages);
        }
        // SAFETY: nothing has seen them.
        unsafe { free(pages) };
        None
    }

    fn map(self) -> Result<Pages, Error> {
        let failed = failed_to("allocate pages");
        let flags = match self.kind {
            PageKind::Hugetlb => MapFlags::hugetlb_with_size_log2(self.page_size.trailing_zeros())
                .ok_or(failed(Errno::INVAL))?,
            _ => MapFlags::empty(),
        };
        let huge_page = (self.kind == PageKind::Hugetlb).then_some(self.page_size);
        let file = self.shared.then(|| shared::create(self.span, huge_page));
        let file = file.transpose().map_err(&failed)?;
        let mapping = placement::map_at(self.start, self.span, |hint| match &file {
            Some(file) => shared::map(file, hint, self.span),
            None => placement::map(hint, self.span, placement::READ_WRITE, flags),
        });
        let mapping = mapping.map_err(&failed)?;
        // SAFETY: the mapping is new and ours alone, and `offset` is inside it.
        unsafe {
            let prepared = self.prepare(mapping).and_then(|()| file.map(shared::keep).transpose());
            let shared = prepared.inspect_err(|_| placement::unmap(mapping)).map_err(&failed)?;
            let bytes =
                NonNull::slice_from_raw_parts(mapping.cast::<u8>().add(self.offset), self.len);
            Ok(Pages { bytes, mapping, kind: self.kind, shared })
        }
    }

    /// # Safety
    ///
    /// `mapping` is new, and nothing else uses it.
    unsafe fn prepare(self, mapping: NonNull<[u8]>) -> io::Result<()> {
        // SAFETY: none of this advice changes a byte.
        let advise =
            |advice| unsafe { mm::madvise(mapping.as_ptr().cast(), mapping.len(), advice) };
        // First, or a fork in another thread could still make the pages copy-on-write.
        advise(Advice::LinuxDontFork)?;
        match self.kind {
            PageKind::Transparent => advise(Advice::LinuxHugepage)?,
            // It fails on a kernel that has no transparent huge pages to spend.
            PageKind::Base => advise(Advice::LinuxNoHugepage).unwrap_or(()),
            _ => {}
        }
        self.node.map_or(Ok(()), |node| numa::prefer(mapping, node))?;
        // The kernel pins rings read-only, which would get it the shared page of zeroes.
        match advise(Advice::LinuxPopulateWrite) {
            // Before Linux 5.14.
            Err(Errno::INVAL) => {
                for offset in (0..mapping.len()).step_by(param::page_size()) {
                    // SAFETY: inside the mapping, which is all zeroes.
                    unsafe { mapping.cast::<u8>().add(offset).write_volatile(0) };
                }
                Ok(())
            }
            outcome => outcome,
        }
    }
}

#[cfg(test)]
mod tests;
