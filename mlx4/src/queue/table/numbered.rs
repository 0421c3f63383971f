//! Finding a queue by the number in a CQE.

use core::ptr::NonNull;

use super::{Key, QueueSlot, Table};
use crate::hw::cqe::Cqe;
use crate::queue::pair::QueuePair;
use crate::queue::srq::SharedQueue;
use crate::queue::{QpId, Srq};

/// What CQEs name a queue by. Equal numbers are of the same kind of queue.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::queue) struct Number(u64);

impl Number {
    pub(super) const NONE: Self = Self(u64::MAX);
    const XRC: u64 = 1 << u32::BITS;

    /// As the first word of a CQE has it, unless that has flags too.
    #[inline(always)]
    pub(in crate::queue) fn of_pair(qpn: u32) -> Self {
        Self(qpn.to_be().into())
    }

    #[inline(always)]
    pub(in crate::queue) fn of_xrc_queue(srqn: u32) -> Self {
        Self(Self::of_pair(srqn).0 | Self::XRC)
    }

    /// The card numbers queues mostly in sequence, so the low bits are a good hash.
    #[inline(always)]
    pub(super) fn hash(self) -> u32 {
        u32::from_be(self.0 as u32)
    }
}

/// The slot where a search of one table last ended. Whatever has become of it, it can be looked at.
#[derive(Clone, Copy)]
pub(in crate::queue) struct Hint(NonNull<QueueSlot>);

impl Hint {
    pub(in crate::queue) const NONE: Self = {
        static UNNUMBERED: QueueSlot = QueueSlot::new();
        Self(NonNull::from_ref(&UNNUMBERED))
    };
}

/// The queues that CQEs name.
pub(in crate::queue) struct Numbered<'t, 'c>(pub(super) &'t mut Table<'c>);

impl<'c> Numbered<'_, 'c> {
    #[inline(always)]
    pub(in crate::queue) fn reborrow(&mut self) -> Numbered<'_, 'c> {
        Numbered(self.0)
    }

    /// The queue pair that `cqe` names. It is found sooner if `hint` last led to it.
    #[inline(always)]
    pub(in crate::queue) fn pair(
        &mut self,
        cqe: &Cqe,
        hint: &mut Hint,
    ) -> Option<(QpId, &mut QueuePair)> {
        // SAFETY: a hint leads to a slot of this table, or to one that has no number. Only a slot
        // with the number of a queue pair is borrowed.
        unsafe {
            if (*hint.0.as_ptr()).number != Number::of_pair(cqe.vlan_qpn.get()) {
                core::hint::cold_path();
                hint.0 = self.search(Number::of_pair(cqe.qpn()))?;
                // Among many queue pairs, the next post on this one would wait for memory.
                QpId::view(&hint.0.as_ref().queue).unwrap_unchecked().send.prefetch_head();
            }
            let QueueSlot { handle, queue, .. } = hint.0.as_mut();
            Some((QpId(*handle), QpId::view_mut(queue).unwrap_unchecked()))
        }
    }

    #[inline(always)]
    pub(in crate::queue) fn xrc_queue(&mut self, srqn: u32) -> Option<&mut SharedQueue> {
        let mut slot = self.search(Number::of_xrc_queue(srqn))?;
        // SAFETY: it has the number of a shared queue.
        Srq::view_mut(unsafe { &mut slot.as_mut().queue })
    }

    #[inline(always)]
    fn search(&self, number: Number) -> Option<NonNull<QueueSlot>> {
        let table = &*self.0;
        // SAFETY: the table is borrowed, and no reference to a slot is made.
        unsafe {
            let mut slot = table.locate(table.bucket_of(number).read())?;
            while (*slot.as_ptr()).number != number {
                core::hint::cold_path();
                slot = table.locate((*slot.as_ptr()).next)?;
            }
            Some(slot)
        }
    }

    #[inline(always)]
    pub(in crate::queue) fn shared(&mut self, srq: Srq) -> Option<&mut SharedQueue> {
        self.0.get_mut(srq)
    }
}
