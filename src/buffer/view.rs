//! What every buffer of a region shares: its key, and what the CPU and the card may do with it.

use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use crate::memory::Span;
use crate::pool::Depot;
use crate::{Access, Error};

/// It lives in the region's slot, and grants more or less only while no buffer is out. The fields
/// are atomics only so that it can change through a shared reference.
#[derive(Default)]
pub(crate) struct View {
    source_for: AtomicUsize,
    sink_for: AtomicUsize,
    /// Widened and big-endian, as [`Buffer::lkey_word`](super::Buffer::lkey_word) explains.
    lkey: AtomicU64,
    mapped: AtomicBool,
    writable: AtomicBool,
    copy_only: AtomicBool,
    /// Where the CPU would find iova zero.
    origin: AtomicPtr<u8>,
    /// Null unless the region is a pool.
    depot: AtomicPtr<Depot>,
    bindable: AtomicBool,
    /// Of a fast region: whether the card has confirmed that it let go of the memory.
    invalidated: AtomicBool,
    /// Of a window: one more than the slot of the region that it was last bound to, or zero.
    bound_region: AtomicUsize,
}

/// What posting a buffer needs to know.
#[derive(Clone, Copy)]
pub(super) struct Postable {
    /// The id of the context whose queues may read the region.
    pub(super) source_for: usize,
    /// The same if they may also write it, else zero. One comparison so checks owner and rights.
    pub(super) sink_for: usize,
    pub(super) lkey: u64,
}

impl View {
    pub(crate) const fn new() -> Self {
        Self {
            source_for: AtomicUsize::new(0),
            sink_for: AtomicUsize::new(0),
            lkey: AtomicU64::new(0),
            mapped: AtomicBool::new(false),
            writable: AtomicBool::new(false),
            copy_only: AtomicBool::new(false),
            origin: AtomicPtr::new(ptr::null_mut()),
            depot: AtomicPtr::new(ptr::null_mut()),
            bindable: AtomicBool::new(false),
            invalidated: AtomicBool::new(false),
            bound_region: AtomicUsize::new(0),
        }
    }

    pub(crate) fn publish(
        &self,
        context: usize,
        lkey: u32,
        iova: u64,
        access: Access,
        span: Option<Span>,
    ) {
        self.source_for.store(context, Relaxed);
        self.sink_for
            .store(if access.contains(Access::LOCAL_WRITE) { context } else { 0 }, Relaxed);
        self.lkey.store(u64::from(lkey).to_be(), Relaxed);
        self.mapped.store(span.is_some(), Relaxed);
        self.writable.store(span.is_some_and(|span| span.writable), Relaxed);
        self.copy_only.store(access.lets_peers_write(), Relaxed);
        let start = span.map_or(ptr::null_mut(), Span::start);
        self.origin.store(start.wrapping_sub(iova as usize), Relaxed);
        self.depot.store(ptr::null_mut(), Relaxed);
        self.bindable.store(access.contains(Access::MW_BIND), Relaxed);
    }

    #[inline]
    pub(crate) fn is_bindable(&self) -> bool {
        self.bindable.load(Relaxed)
    }

    pub(crate) fn is_invalidated(&self) -> bool {
        self.invalidated.load(Relaxed)
    }

    pub(crate) fn set_invalidated(&self, invalidated: bool) {
        self.invalidated.store(invalidated, Relaxed);
    }

    pub(crate) fn bound_region(&self) -> Option<usize> {
        self.bound_region.load(Relaxed).checked_sub(1)
    }

    #[inline]
    pub(crate) fn set_bound_region(&self, slot: Option<usize>) {
        self.bound_region.store(slot.map_or(0, |slot| slot + 1), Relaxed);
    }

    /// Plain reads, which unlike atomic ones the compiler drops when they are not used.
    ///
    /// # Safety
    ///
    /// A buffer is out, so nothing calls [`publish`](Self::publish).
    #[inline(always)]
    pub(super) unsafe fn postable(&self) -> Postable {
        // SAFETY: the caller's contract rules out a concurrent write.
        unsafe {
            Postable {
                source_for: *self.source_for.as_ptr(),
                sink_for: *self.sink_for.as_ptr(),
                lkey: u64::from_be(*self.lkey.as_ptr()),
            }
        }
    }

    pub(crate) fn set_depot(&self, depot: NonNull<Depot>) {
        self.depot.store(depot.as_ptr(), Relaxed);
    }

    #[inline]
    pub(crate) fn depot(&self) -> Option<&Depot> {
        // SAFETY: a view is reached through a lease, and the slot holds the depot's pages.
        unsafe { self.depot.load(Relaxed).as_ref() }
    }

    pub(crate) fn set_copy_only(&self, copy_only: bool) {
        self.copy_only.store(copy_only, Relaxed);
    }

    #[inline]
    pub(super) fn check_lendable(&self) -> Result<(), Error> {
        if self.copy_only.load(Relaxed) { Err(Error::CopyOnly) } else { Ok(()) }
    }

    /// The CPU's address of `iova`, to read.
    #[inline]
    pub(super) fn locate(&self, iova: u64) -> Result<*mut u8, Error> {
        let pointer = self.origin.load(Relaxed).wrapping_add(iova as usize);
        if self.mapped.load(Relaxed) { Ok(pointer) } else { Err(Error::NotMapped) }
    }

    /// The CPU's address of `iova`, to write.
    #[inline]
    pub(super) fn locate_mut(&self, iova: u64) -> Result<*mut u8, Error> {
        let pointer = self.locate(iova)?;
        if self.writable.load(Relaxed) { Ok(pointer) } else { Err(Error::ReadOnly) }
    }

    /// # Safety
    ///
    /// The range lies in the region, and no mutable reference or other thread's write overlaps it.
    #[inline]
    pub(crate) unsafe fn copy_out(&self, iova: u64, into: &mut [u8]) -> Result<(), Error> {
        let source = self.locate(iova)?;
        // SAFETY: the caller's contract.
        unsafe { self.copy(source, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    /// # Safety
    ///
    /// The range lies in the region, and no reference or other thread's access overlaps it.
    #[inline]
    pub(crate) unsafe fn copy_in(&self, iova: u64, from: &[u8]) -> Result<(), Error> {
        let target = self.locate_mut(iova)?;
        // SAFETY: the caller's contract.
        unsafe { self.copy(from.as_ptr(), target, from.len()) };
        Ok(())
    }

    /// # Safety
    ///
    /// As for [`ptr::copy_nonoverlapping`], except that a device may write either side.
    #[inline]
    unsafe fn copy(&self, source: *const u8, target: *mut u8, len: usize) {
        // SAFETY: the caller's contract, and nobody else writes a region that can be lent.
        unsafe {
            if self.copy_only.load(Relaxed) {
                copy_volatile(source, target, len);
            } else {
                ptr::copy_nonoverlapping(source, target, len);
            }
        }
    }
}

/// Reads and writes each byte exactly once, which `memcpy` does not promise.
///
/// # Safety
///
/// As for [`View::copy`].
unsafe fn copy_volatile(source: *const u8, target: *mut u8, len: usize) {
    /// A volatile access to a byte array would be made byte by byte.
    #[derive(Clone, Copy)]
    #[repr(C, packed)]
    struct Word(u64);

    let words = len / size_of::<Word>();
    // SAFETY: every offset is below `len`, and neither type needs alignment.
    unsafe {
        for index in 0..words {
            target
                .cast::<Word>()
                .add(index)
                .write_volatile(source.cast::<Word>().add(index).read_volatile());
        }
        for index in words * size_of::<Word>()..len {
            target.add(index).write_volatile(source.add(index).read_volatile());
        }
    }
}
