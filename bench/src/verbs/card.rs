//! The card's part in a round, played by the benchmark outside the timed steps.

use std::arch::x86_64::{_mm_clflush, _mm_mfence};
use std::sync::Mutex;
use std::{ptr, slice};

use anyhow::{Result, ensure};
use mlx4::hw::cqe::{Cqe, ReceiveOpcode, payload_offset};
use mlx4::hw::uar;
use mlx4::hw::wqe::{DataSegment, SendOpcode};
use mlx4::native::Profile;
use mlx4_sim::{Config, Options, SimCard};

use super::{MESSAGE, REQUESTS, Request, Shape};
use crate::tap::{Notes, Tap};

/// The size of the model's CQEs, which is also a cache line.
const CQE_STRIDE: usize = 64;

/// A modelled card for one contender to set itself up on.
pub(super) struct Rig {
    model: SimCard,
    notes: Mutex<Notes>,
}

impl Rig {
    pub(super) fn new(blueflame: bool) -> Result<Self> {
        let card =
            if blueflame { Config::default() } else { Config::default().without_blueflame() };
        let options = Options { card, profile: Profile::SMALLEST, ..Options::default() };
        Ok(Self { model: SimCard::open_with(&options)?, notes: Mutex::default() })
    }

    pub(super) fn tap(&self) -> Result<Tap<'_>> {
        Ok(Tap::new(self.model.file()?, &self.notes))
    }

    /// Ends the model's part, which must have found nothing wrong with the set-up.
    ///
    /// # Safety
    ///
    /// A completion queue and a queue pair of `shape` were made here, and outlive the result.
    pub(super) unsafe fn take_over(&self, qp_number: u32, shape: &Shape) -> Result<Card> {
        let violations = self.model.platform().model(mlx4_sim::Card::take_violations);
        ensure!(violations.is_empty(), "{violations:?}");
        let notes = self.notes.lock().expect("nothing panics under the lock").clone();
        let receive_bytes = shape.depth.next_power_of_two() as usize * size_of::<DataSegment>();
        Ok(Card { notes, qp_number, receive_bytes, completed: 0, has_sent: false })
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // The model heard no doorbell, and rightly says so when the queues are destroyed.
        self.model.platform().model(mlx4_sim::Card::take_violations);
    }
}

/// One contender's rings, as its card sees them.
pub(super) struct Card {
    notes: Notes,
    qp_number: u32,
    receive_bytes: usize,
    /// Counts both CQEs and WQEs, since a case uses one queue and signals every request.
    completed: u32,
    has_sent: bool,
}

impl Card {
    /// Reports success for the next round of requests.
    pub(super) fn complete_round(&mut self, request: Request) {
        let opcode = match request {
            Request::Write => Cqe::IS_SEND | SendOpcode::Write as u8,
            Request::Inline => Cqe::IS_SEND | SendOpcode::Send as u8,
            Request::Receive => ReceiveOpcode::Send as u8,
        };
        self.has_sent |= opcode & Cqe::IS_SEND != 0;
        for _ in 0..REQUESTS {
            let mut cqe = Cqe::ZERO;
            cqe.vlan_qpn = self.qp_number.into();
            cqe.byte_count = (MESSAGE as u32).into();
            cqe.wqe_index = (self.completed as u16).into();
            cqe.owner_opcode = opcode | Cqe::owner_at(self.completed, self.notes.cq.1);
            // SAFETY: the entry lies in the ring, and its last round was polled.
            unsafe { self.entry(self.completed).write_volatile(cqe) };
            self.completed = self.completed.wrapping_add(1);
        }
    }

    /// Takes the last round's completions out of every cache.
    pub(super) fn flush_completions(&self) {
        // SAFETY: the entries lie in the ring, and every x86-64 CPU has both instructions.
        unsafe {
            for age in 1..=REQUESTS as u32 {
                _mm_clflush(self.entry(self.completed.wrapping_sub(age)).cast());
            }
            _mm_mfence();
        }
    }

    fn entry(&self, index: u32) -> *mut Cqe {
        let (cq, entries) = &self.notes.cq;
        let offset = (index % entries) as usize * CQE_STRIDE + payload_offset(CQE_STRIDE);
        ptr::with_exposed_provenance_mut(cq.buf_addr as usize + offset)
    }

    /// Fails unless two contenders that ran the same rounds have told their cards the same.
    pub(super) fn check_same_as(&self, other: &Self) -> Result<()> {
        let (ours, theirs) = (self.evidence(), other.evidence());
        ensure!(ours.len() == theirs.len(), "the contenders' rings differ in size");
        for ((what, ours), (_, theirs)) in ours.into_iter().zip(theirs) {
            ensure!(ours == theirs, "{what} differs:\n{ours:02x?}\n{theirs:02x?}");
        }
        Ok(())
    }

    /// Everything that the card would read.
    fn evidence(&self) -> Vec<(&'static str, &[u8])> {
        // SAFETY: each range below is one that the contender gave to its card, and is not in use.
        let bytes = |at: u64, len| unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(at as usize), len)
        };
        let Notes { cq: (cq, _), qp, pages } = &self.notes;
        let stride = 1 << qp.log_sq_stride;
        // The ring with the larger stride comes first.
        let rings = bytes(qp.buf_addr, (stride << qp.log_sq_bb_count) + self.receive_bytes);
        let (sends, receives) = rings.split_at(stride << qp.log_sq_bb_count);

        let mut evidence = vec![
            ("the CQ's consumer index", bytes(cq.db_addr, size_of::<u32>())),
            ("the receive queue's head", bytes(qp.db_addr, size_of::<u32>())),
            ("the receive ring", receives),
        ];
        evidence
            .extend(pages.iter().map(|&at| ("a device page", bytes(at as u64, uar::PAGE_SIZE))));
        // In a slot that it never posted, libmlx4 keeps a note that the card does not read.
        if self.has_sent {
            evidence.extend(sends.chunks(stride).map(|slot| ("a send WQE", slot)));
        }
        evidence
    }
}
