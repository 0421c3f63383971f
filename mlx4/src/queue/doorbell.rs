//! Telling the card about new send WQEs.

use core::ptr::NonNull;

use uverbs::sys::{Registers, Syscalls};
use zerocopy::transmute;

use crate::barrier;
use crate::hw::uar::{self, CqDoorbell};
use crate::hw::wqe::{CHUNK, ControlSegment};
use crate::provider::{BlueFlameLease, Mlx4};

/// What a WQE weighs if it may go by BlueFlame; any other weighs more. A post only adds up weights,
/// and a batch of this weight is one such WQE alone.
pub(super) const ALONE: usize = 1;

/// An owner's registers. It borrows their context, which keeps them mapped.
pub(super) struct Doorbell<R> {
    uar: R,
    blueflame: Option<BlueFlameLease<R>>,
    /// The longest WQE that its register takes, or zero without one.
    blueflame_size: usize,
    /// [`ALONE`] with a register, else more.
    least_weight: usize,
}

impl<R: Registers> Doorbell<R> {
    pub(super) fn new<S: Syscalls<Registers = R>>(provider: &Mlx4<S>) -> Self {
        let blueflame = provider.lease_blueflame();
        let blueflame_size = blueflame.as_ref().map_or(0, |register| register.half);
        let least_weight = ALONE + usize::from(blueflame.is_none());
        Self { uar: provider.uar().clone(), blueflame, blueflame_size, least_weight }
    }

    pub(super) fn has_blueflame(&self) -> bool {
        self.blueflame.is_some()
    }

    pub(super) fn give_up_blueflame<S: Syscalls<Registers = R>>(&mut self, provider: &Mlx4<S>) {
        (self.blueflame_size, self.least_weight) = (0, ALONE + 1);
        if let Some(lease) = self.blueflame.take() {
            provider.return_blueflame(&lease);
        }
    }

    /// Has the card fetch the new WQEs of a queue pair.
    ///
    /// # Safety
    ///
    /// `value` is [`uar::send_doorbell`], big-endian, for a queue pair of this owner.
    #[inline(always)]
    pub(super) unsafe fn ring(&self, value: u32) {
        // The last store to a WQE is that of its owner bit, and it is volatile.
        barrier::volatile_to_device();
        // SAFETY: the page is mapped, and the card only runs WQEs that were posted.
        unsafe { self.uar.write32(uar::SEND_DOORBELL, value) };
    }

    /// Arms a completion queue, whose record already says the same.
    ///
    /// # Safety
    ///
    /// The queue is this owner's.
    #[inline(always)]
    pub(super) unsafe fn arm(&self, doorbell: CqDoorbell) {
        barrier::to_device();
        // SAFETY: the page is mapped, and arming touches no memory.
        unsafe { self.uar.write64(uar::CQ_DOORBELL, transmute!(doorbell)) };
    }

    /// What a WQE weighs for which the card need not fetch data.
    #[inline(always)]
    pub(super) fn least_weight(&self) -> usize {
        self.least_weight
    }

    /// Whether a WQE of `size` bytes has more than a control segment, and there is a register that it fits.
    #[inline(always)]
    pub(super) fn blueflame_takes(&self, size: usize) -> bool {
        size <= self.blueflame_size && size > size_of::<ControlSegment>()
    }

    /// Writes a WQE into the card, in place of a doorbell.
    ///
    /// # Safety
    ///
    /// `wqe` has a `size` that [`blueflame_takes`](Self::blueflame_takes), and is number `index` and
    /// the only new one of queue pair `qpn`.
    #[inline(always)]
    pub(super) unsafe fn blueflame(&mut self, wqe: NonNull<u8>, size: usize, qpn: u32, index: u16) {
        let Some(register) = &mut self.blueflame else { return };
        let words = wqe.cast::<u64>();
        // SAFETY: slots are whole chunks, so the copy stays in the WQE's, and in the half register.
        unsafe {
            let mut added = ControlSegment::ZERO;
            added.set_blueflame_index(index);
            added.set_blueflame_qpn(qpn);
            let [added, _]: [u64; 2] = transmute!(added);
            words.write_volatile(words.read() | added);
            // The card falls back on the WQE in the ring if the copy arrives in pieces.
            barrier::flush_combined_writes();
            let mut copied = 0;
            while copied < size {
                register
                    .page
                    .write_block(register.offset + copied, wqe.add(copied).cast().as_ref());
                copied += CHUNK;
            }
        }
        barrier::flush_combined_writes();
        // The halves take turns, so that one WQE can drain while the next is written.
        register.offset ^= register.half;
    }
}
