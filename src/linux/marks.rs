//! The process's table of ranges that must stay out of forked children.
//!
//! The kernel keeps one bit for a page, however many registrations share it, so the bit may be
//! cleared only in the gaps that no mark covers. The lock is never held while the kernel is asked.
//! Instead a release lists the gap that it is clearing, and a new mark there waits for that before
//! it sets the bit. No later gap can include the mark, so it waits for one system call at most.

use core::ops::Range;
use core::ptr::NonNull;
use core::time::Duration;

use rustix::mm::Advice;
use spin::mutex::SpinMutex;

use super::intervals::{Intervals, Key, Slot};
use super::process::{self, InPlace};
use crate::Error;

/// How many fork marks a process can hold. A ConnectX-3 has half as many regions.
pub const MAX_FORK_MARKS: usize = 1 << 20;

/// Far longer than one `madvise` takes.
const PATIENCE: Duration = Duration::from_secs(10);

/// How many fork marks this process holds.
pub fn fork_marks() -> usize {
    Table::existing().map_or(0, |table| table.ledger.lock().marks.len())
}

/// What a mark is there for.
#[derive(Clone, Copy, PartialEq, Eq, zerocopy::FromZeros)]
#[repr(u8)]
pub(super) enum Holder {
    Registration = 0,
    Allocation,
}

/// Only the pages of it that are used take memory.
pub(super) struct Table {
    ledger: SpinMutex<Ledger, Yield>,
    /// Borrowed by the ledger for good.
    slots: core::cell::UnsafeCell<Slots>,
}

#[derive(zerocopy::FromZeros)]
struct Slots {
    marks: [Slot<Holder>; MAX_FORK_MARKS],
    clearing: [Slot<()>; MAX_FORK_MARKS],
}

struct Ledger {
    marks: Intervals<'static, Holder>,
    clearing: Intervals<'static, ()>,
    /// Releases under way. They count against the capacity, so `clearing` has a slot for each.
    releases: usize,
}

/// The holder of the lock may be waiting for this very CPU.
struct Yield;

impl spin::RelaxStrategy for Yield {
    fn relax() {
        rustix::thread::sched_yield();
    }
}

// SAFETY: the slots are reached only through the locked ledger.
unsafe impl Sync for Table {}

// SAFETY: the slots are `FromZeros`, and `finish` writes the ledger.
unsafe impl InPlace for Table {
    const ON_FORK: Advice = Advice::LinuxDontFork;

    unsafe fn finish(zeroed: NonNull<Self>) {
        let table = zeroed.as_ptr();
        // SAFETY: the caller's contract.
        unsafe {
            let slots = &mut *(&raw mut (*table).slots).cast::<Slots>();
            (&raw mut (*table).ledger).write(SpinMutex::new(Ledger {
                marks: Intervals::new(&mut slots.marks),
                clearing: Intervals::new(&mut slots.clearing),
                releases: 0,
            }));
        }
    }
}

impl Table {
    pub(super) fn get() -> Result<&'static Self, Error> {
        process::state()?.marks.get_or_map()
    }

    pub(super) fn existing() -> Option<&'static Self> {
        process::existing_state()?.marks.get()
    }

    /// Records a mark. From now on no release starts to clear its pages.
    pub(super) fn insert(&self, range: Range<u64>, holder: Holder) -> Result<Key, Error> {
        let mut ledger = self.ledger.lock();
        if ledger.marks.len() + ledger.releases >= MAX_FORK_MARKS {
            let limit = MAX_FORK_MARKS as u64;
            return Err(Error::OverLimit {
                what: "the number of fork marks",
                asked: limit + 1,
                limit,
            });
        }
        ledger.marks.insert(range, holder)
    }

    /// Waits for the releases that were clearing part of `range` when it was inserted.
    pub(super) fn settle(&self, range: &Range<u64>) -> Result<(), Error> {
        let deadline = super::now().saturating_add(PATIENCE);
        while self.ledger.lock().clearing.next_overlap(range.clone(), None).is_some() {
            if super::now() > deadline {
                return Err(Error::TimedOut("another thread to release a fork mark"));
            }
            rustix::thread::sched_yield();
        }
        Ok(())
    }

    /// Drops the mark of an allocation, whose pages are about to be unmapped.
    pub(super) fn forget_allocation(&self, range: Range<u64>) {
        let marks = &mut self.ledger.lock().marks;
        let mark = marks.overlaps(range).find(|mark| mark.value == Holder::Allocation);
        mark.and_then(|mark| marks.remove(mark.key));
    }

    /// Drops a mark. Its pages keep their bit until the release clears it.
    pub(super) fn release(&self, key: Key) -> Option<Release<'_>> {
        let mut ledger = self.ledger.lock();
        let range = ledger.marks.remove(key)?.range;
        ledger.releases += 1;
        Some(Release { table: self, range })
    }
}

/// The right to clear the kernel's bit where no mark needs it.
pub(super) struct Release<'t> {
    table: &'t Table,
    pub(super) range: Range<u64>,
}

impl Release<'_> {
    /// Calls `clear` on each stretch of `within` that no mark covers. No mark there settles before
    /// the call returns.
    pub(super) fn for_each_gap(&self, mut within: Range<u64>, mut clear: impl FnMut(Range<u64>)) {
        while let Some((claim, gap)) = self.claim_gap(within.clone()) {
            within.start = gap.end;
            clear(gap);
            self.table.ledger.lock().clearing.remove(claim);
        }
    }

    fn claim_gap(&self, within: Range<u64>) -> Option<(Key, Range<u64>)> {
        let mut ledger = self.table.ledger.lock();
        let gap = ledger.marks.next_gap(within)?;
        Some((ledger.clearing.insert(gap.clone(), ()).ok()?, gap))
    }
}

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.table.ledger.lock().releases -= 1;
    }
}
