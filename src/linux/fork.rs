//! Keeps registered memory out of forked children, where the kernel needs that.
//!
//! After a fork, an old kernel gives whichever process writes a page first a copy of it. If that is
//! the parent, the device goes on using the page that the child now has.

use core::ops::Range;
use core::ptr;

use rustix::io::{self, Errno};
use rustix::mm::{self, Advice};
use rustix::param;

use super::intervals::Key;
use super::marks::{Holder, Table};
use super::netlink::{self, abi};
use super::{advising, placement, vma};
use crate::Error;
use crate::sys::{ForkMark, Pages};

/// How a [`Linux`](super::Linux) treats the caller's memory. What the library allocates is always
/// kept out of children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Whether registered memory is kept out of forked children.
    pub fork: ForkPolicy,
    /// Lets a mark take whole pages from a child, with whatever else is on them, when only part of
    /// one is registered.
    pub partial_pages: bool,
}

/// Whether registered memory is kept out of forked children.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ForkPolicy {
    /// Mark, unless the kernel says that it copies pinned pages for the child.
    #[default]
    Detect,
    /// Always mark. A fork then need not copy the memory, and the child has none of it.
    Mark,
    /// Never mark: for a process that does not fork, or a kernel that is known to copy.
    Leave,
}

/// [`Options`], settled for this kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Protection {
    pub(super) marks: bool,
    partial_pages: bool,
}

impl From<Options> for Protection {
    fn from(options: Options) -> Self {
        let marks = match options.fork {
            ForkPolicy::Detect => copies_on_fork() != Some(true),
            ForkPolicy::Mark => true,
            ForkPolicy::Leave => false,
        };
        Self { marks, partial_pages: options.partial_pages }
    }
}

/// Whether a fork copies pinned pages for the child at once. `None` if the kernel does not say.
fn copies_on_fork() -> Option<bool> {
    const SYS_GET: u16 = abi::NL_NLDEV << abi::NL_CLIENT_SHIFT | abi::NLDEV_CMD_SYS_GET;
    let (protocol, mut reply) = (Some(rustix::net::netlink::RDMA), [0; 512]);
    let attributes = netlink::ask(protocol, SYS_GET, &[], &[], &mut reply).ok()?;
    let value = netlink::attribute(attributes, abi::NLDEV_SYS_ATTR_COPY_ON_FORK)?;
    value.first().map(|&value| value != 0)
}

impl Protection {
    pub(super) fn mark(self, bytes: Range<usize>) -> Result<Option<ForkMark>, Error> {
        if !self.marks || bytes.is_empty() {
            return Ok(None);
        }
        let bytes = bytes.start as u64..bytes.end as u64;
        let pages = self.widen(&bytes, Edges::base())?;
        let table = Table::get()?;
        let mark = ForkMark(table.insert(pages.clone(), Holder::Registration)?.0);
        match table.settle(&pages).and_then(|()| self.set_bit(&pages)) {
            Ok(()) => Ok(Some(mark)),
            Err(error) => {
                // A failed call may have set the bit on part of the range.
                unmark(mark);
                Err(error)
            }
        }
    }

    /// Records that the library's own pages have the bit, so that the release of a registration
    /// inside them does not clear it.
    pub(super) fn cover_allocation(self, pages: &Pages) -> Result<(), Error> {
        if self.marks {
            Table::get()?.insert(placement::addresses(pages.mapping), Holder::Allocation)?;
        }
        Ok(())
    }

    fn set_bit(self, pages: &Range<u64>) -> Result<(), Error> {
        let mut outcome = advise(pages, Advice::LinuxDontFork);
        if outcome == Err(Errno::INVAL) {
            // The kernel will not split a hugetlb page. The table keeps the narrow range all the
            // same: the page cannot be cleared in part either, so it is safe while any of it is marked.
            outcome = advise(&self.widen(pages, Edges::of(pages)?)?, Advice::LinuxDontFork);
        }
        outcome.map_err(|errno| {
            let advice = match errno {
                Errno::NOMEM => Some("part of the range is not mapped"),
                Errno::AGAIN => Some("each mark can split a mapping; raise vm.max_map_count"),
                _ => None,
            };
            advising("keep the memory out of forked children", errno, advice)
        })
    }

    fn widen(self, range: &Range<u64>, edges: Edges) -> Result<Range<u64>, Error> {
        let wide = edges.round_out(range).ok_or(Error::Invalid("the range wraps around"))?;
        if wide == *range || self.partial_pages {
            return Ok(wide);
        }
        let page_size = if wide.start == range.start { edges.last } else { edges.first };
        Err(Error::PartialPage { page_size: page_size as usize })
    }
}

/// Gives children back the pages that no other mark covers. Where the kernel refuses, they stay
/// out of children, which cannot harm the device.
pub(super) fn unmark(mark: ForkMark) {
    let Some(release) = Table::existing().and_then(|table| table.release(Key(mark.0))) else {
        return;
    };
    let mut splits_huge_page = false;
    release.for_each_gap(release.range.clone(), |gap| {
        splits_huge_page |= advise(&gap, Advice::LinuxDoFork) == Err(Errno::INVAL);
    });
    if splits_huge_page
        && let Ok(edges) = Edges::of(&release.range)
        && let Some(whole) = edges.round_out(&release.range)
    {
        release.for_each_gap(whole, |gap| {
            if let Some(pages) = Edges::of(&gap).ok().and_then(|edges| edges.round_in(&gap)) {
                let _stays_out = advise(&pages, Advice::LinuxDoFork);
            }
        });
    }
}

fn advise(pages: &Range<u64>, advice: Advice) -> io::Result<()> {
    let (start, len) = (pages.start as usize, (pages.end - pages.start) as usize);
    // SAFETY: advice about forks changes nothing that this process can see.
    unsafe { mm::madvise(ptr::without_provenance_mut(start), len, advice) }
}

/// The sizes of the first and the last page of a range.
#[derive(Clone, Copy)]
struct Edges {
    first: u64,
    last: u64,
}

impl Edges {
    fn base() -> Self {
        let size = param::page_size() as u64;
        Self { first: size, last: size }
    }

    /// `range` is not empty.
    fn of(range: &Range<u64>) -> Result<Self, Error> {
        Ok(Self { first: vma::page_size(range.start)?, last: vma::page_size(range.end - 1)? })
    }

    fn round_out(self, range: &Range<u64>) -> Option<Range<u64>> {
        let start = range.start - range.start.checked_rem(self.first)?;
        Some(start..range.end.checked_next_multiple_of(self.last)?)
    }

    fn round_in(self, range: &Range<u64>) -> Option<Range<u64>> {
        let start = range.start.checked_next_multiple_of(self.first)?;
        let end = range.end - range.end.checked_rem(self.last)?;
        (start < end).then_some(start..end)
    }
}

#[cfg(test)]
mod tests;
