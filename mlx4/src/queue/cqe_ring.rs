//! The ring of a completion queue.

use core::ptr::NonNull;

use volatile::VolatilePtr;

use super::ring::{Ring, Shape};
use crate::barrier;
use crate::hw::MASK_24;
use crate::hw::cqe::{Cqe, payload_offset};
use crate::hw::uar::{Arm, CqRecord};

/// A ring of CQEs, and the record that tells the card how far they are read.
#[derive(Clone, Copy)]
pub(super) struct CqeRing {
    /// Offset so that each slot starts at its entry's [`Cqe`].
    ring: Ring,
    record: NonNull<CqRecord>,
}

/// The last byte of the entry at `cqe` with its owner bit cleared, if the card has written the entry
/// with the bit `owner`. The rest can then be read.
///
/// # Safety
///
/// `cqe` is a slot of a ring.
#[inline(always)]
pub(super) unsafe fn written_at(cqe: NonNull<Cqe>, owner: u8) -> Option<u8> {
    // SAFETY: the slot holds a CQE, whose last byte the card writes last.
    let last =
        unsafe { VolatilePtr::new(NonNull::new_unchecked(&raw mut (*cqe.as_ptr()).owner_opcode)) };
    let kind = last.read() ^ owner;
    if kind & Cqe::OWNER != 0 {
        return None;
    }
    barrier::from_device();
    Some(kind)
}

impl CqeRing {
    /// # Safety
    ///
    /// A ring of this shape lies at `start`, and it and `record` last as long as the result is used.
    pub(super) unsafe fn new(start: NonNull<u8>, shape: Shape, record: NonNull<CqRecord>) -> Self {
        // SAFETY: each entry has a CQE at that offset, and only the CQE is ever accessed.
        let ring = unsafe { Ring::new(start.add(payload_offset(shape.stride as usize)), shape) };
        Self { ring, record }
    }

    /// Notes in the record that the queue is being armed, and returns the consumer index.
    #[inline(always)]
    pub(super) fn record_arming(self, arm: Arm, sequence: u32) -> u32 {
        let index = self.consumer_index();
        let word: u32 = zerocopy::transmute!(CqRecord::arm_word(arm, sequence, index));
        // SAFETY: the record lives as long as the queue, and its words are aligned.
        unsafe { (&raw mut (*self.record.as_ptr()).arm).cast::<u32>().write_volatile(word) };
        index
    }

    #[inline(always)]
    pub(super) fn consumer_index(self) -> u32 {
        // SAFETY: the record lives as long as the queue, and the card only reads it.
        u32::from_be(unsafe { self.record.cast().read() })
    }

    /// Lets the card overwrite the entries before `index`.
    #[inline(always)]
    pub(super) fn consume_until(self, index: u32) {
        barrier::from_device();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.cast().write_volatile((index & MASK_24).to_be()) };
    }

    /// Entry number `index` with its owner bit cleared, if the card has written it.
    #[inline(always)]
    pub(super) fn peek(self, index: u32) -> Option<Cqe> {
        let cqe = self.slot(index);
        // SAFETY: it is a slot of this ring, and the card leaves an entry that it has written alone
        // until the consumer index has passed it.
        unsafe {
            let owner_opcode = written_at(cqe, Cqe::owner_at(index, self.slots()))?;
            Some(Cqe { owner_opcode, ..cqe.read() })
        }
    }

    #[inline(always)]
    pub(super) fn slot(self, index: u32) -> NonNull<Cqe> {
        self.ring.slot(index).cast()
    }

    #[inline(always)]
    pub(super) fn slots(self) -> u32 {
        self.ring.slots()
    }

    pub(super) fn stride(self) -> usize {
        self.ring.stride()
    }

    pub(super) fn capacity(self) -> u32 {
        self.ring.slots() - 1
    }

    /// # Safety
    ///
    /// `cqe` is from [`peek`](Self::peek). The card has written entry `index` or passed over it, and
    /// it is not yet consumed.
    unsafe fn replace(self, index: u32, mut cqe: Cqe) {
        cqe.owner_opcode |= Cqe::owner_at(index, self.ring.slots());
        // SAFETY: the card leaves such an entry alone.
        unsafe { self.slot(index).write(cqe) };
    }

    /// The entries that wait, oldest first.
    fn waiting(self) -> impl Iterator<Item = Cqe> {
        let first = self.consumer_index();
        (first..first + self.capacity()).map_while(move |index| self.peek(index))
    }

    /// Removes the waiting entries of a queue that the card has let go of. The others keep their
    /// order: they move towards the newest, and the consumer index follows.
    pub(super) fn purge(self, mut is_doomed: impl FnMut(&Cqe) -> bool) {
        let first = self.consumer_index();
        let mut removed = 0;
        for index in (first..first + self.waiting().count() as u32).rev() {
            match self.peek(index) {
                // SAFETY: the target is a waiting entry.
                Some(cqe) if !is_doomed(&cqe) => unsafe { self.replace(index + removed, cqe) },
                _ => removed += 1,
            }
        }
        barrier::to_device();
        self.consume_until(first + removed);
    }

    /// Moves the waiting entries to the ring that has replaced this one. The card ended this ring
    /// with a marker, which took a number, so each moves up by one.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new), and the card has switched to that ring.
    pub(super) unsafe fn move_to(self, start: NonNull<u8>, shape: Shape) -> Self {
        // SAFETY: the caller's contract.
        let new = unsafe { Self::new(start, shape, self.record) };
        let first = self.consumer_index() + 1;
        let unread = self.waiting().take_while(|cqe| cqe.opcode() != Cqe::OPCODE_RESIZE);
        for (index, cqe) in (first..first + new.capacity()).zip(unread) {
            // SAFETY: the card goes on after the marker's number.
            unsafe { new.replace(index, cqe) };
        }
        barrier::to_device();
        new.consume_until(first);
        new
    }
}
