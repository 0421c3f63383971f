//! Whole pages, handed out from one block of memory.

use core::alloc::Layout;
use core::mem::MaybeUninit;
use core::ptr::NonNull;

use spin::Mutex;
use uverbs::{Errno, Fault};

use super::PAGE_SIZE;

const EXHAUSTED: Fault = Fault::advising(Errno::ENOMEM, "give the page pool more memory");

/// A first-fit allocator of pages.
pub struct PagePool {
    first_page: NonNull<u8>,
    /// A flag for each page. They live in the block, ahead of the pages.
    taken: Mutex<&'static mut [bool]>,
}

// SAFETY: the pool owns its memory, and the lock decides who gets which page.
unsafe impl Send for PagePool {}
// SAFETY: as for `Send`.
unsafe impl Sync for PagePool {}

impl PagePool {
    /// A pool of `memory`, less a byte for each page and the rounding to whole pages.
    pub fn new(memory: &'static mut [MaybeUninit<u8>]) -> Self {
        let (flags, rest) = memory.split_at_mut(memory.len() / PAGE_SIZE);
        let padding = rest.as_ptr().align_offset(PAGE_SIZE);
        let pages = rest.get_mut(padding..).unwrap_or_default();
        let count = flags.len().min(pages.len() / PAGE_SIZE);
        flags.fill(MaybeUninit::new(0));
        // SAFETY: at least `count` bytes are ours for good, and zero is `false`.
        let taken = unsafe { core::slice::from_raw_parts_mut(flags.as_mut_ptr().cast(), count) };
        Self { first_page: NonNull::from(pages).cast(), taken: Mutex::new(taken) }
    }

    /// Zeroed pages that nothing else refers to.
    ///
    /// # Errors
    ///
    /// `ENOMEM` if no free run is long enough.
    pub fn allocate(&self, layout: Layout) -> Result<NonNull<u8>, Fault> {
        let first = self.take(layout).ok_or(EXHAUSTED)?;
        // SAFETY: the pages lie inside the block, and were free.
        unsafe {
            let memory = self.first_page.add(first * PAGE_SIZE);
            memory.write_bytes(0, layout.size());
            Ok(memory)
        }
    }

    /// Takes pages back.
    ///
    /// # Safety
    ///
    /// `memory` is one allocation of this pool, and neither the CPU nor the card uses it again.
    pub unsafe fn free(&self, memory: NonNull<[u8]>) {
        let first = memory.addr().get().wrapping_sub(self.first_page.addr().get()) / PAGE_SIZE;
        let mut taken = self.taken.lock();
        for flag in taken.iter_mut().skip(first).take(memory.len().div_ceil(PAGE_SIZE)) {
            *flag = false;
        }
    }

    /// Marks the first free run that fits, and returns the index of its first page.
    fn take(&self, layout: Layout) -> Option<usize> {
        let base = self.first_page.addr().get() / PAGE_SIZE;
        let (count, align) =
            (layout.size().div_ceil(PAGE_SIZE), layout.align().div_ceil(PAGE_SIZE));
        let mut taken = self.taken.lock();
        let mut first = 0;
        loop {
            first = (base + first).checked_next_multiple_of(align)? - base;
            let run = taken.get_mut(first..)?.get_mut(..count)?;
            match run.iter().rposition(|&taken| taken) {
                Some(obstacle) => first += obstacle + 1,
                None => {
                    run.fill(true);
                    return Some(first);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;
    use std::{iter, vec};

    use super::*;

    fn pool(bytes: usize) -> PagePool {
        PagePool::new(vec![MaybeUninit::new(0xff); bytes].leak())
    }

    fn pages(count: usize, align: usize) -> Layout {
        Layout::from_size_align(count * PAGE_SIZE, align * PAGE_SIZE).unwrap()
    }

    #[test]
    fn freed_neighbours_join_and_come_back_zeroed_and_aligned() {
        let pool = pool(18 * PAGE_SIZE);
        let all: Vec<_> = iter::from_fn(|| pool.allocate(pages(1, 1)).ok()).collect();
        assert!((16..=17).contains(&all.len()));
        assert!(all.windows(2).all(|two| two[1].addr().get() == two[0].addr().get() + PAGE_SIZE));

        for &page in &all[1..8] {
            // SAFETY: the page is ours until it is freed.
            unsafe {
                page.write_bytes(7, PAGE_SIZE);
                pool.free(NonNull::slice_from_raw_parts(page, PAGE_SIZE));
            }
        }
        assert_eq!(pool.allocate(pages(8, 1)), Err(EXHAUSTED));
        let block = pool.allocate(pages(4, 4)).unwrap();
        assert!(all[1..5].contains(&block) && block.addr().get().is_multiple_of(4 * PAGE_SIZE));
        // SAFETY: the block is ours.
        let bytes = unsafe { NonNull::slice_from_raw_parts(block, 4 * PAGE_SIZE).as_ref() };
        assert!(bytes.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn a_block_without_a_whole_page_is_an_empty_pool() {
        for bytes in [0, 1, PAGE_SIZE] {
            assert_eq!(pool(bytes).allocate(pages(1, 1)), Err(EXHAUSTED));
        }
    }
}
