//! The card's part in a round, played by the benchmark outside the timed steps.

use std::arch::x86_64::{_mm_clflush, _mm_mfence};
use std::ops::Range;
use std::sync::Mutex;
use std::{ptr, slice};

use anyhow::{Result, ensure};
use mlx4::abi::{CreateCq, CreateQp, CreateSrq};
use mlx4::hw::cqe::{Cqe, ReceiveOpcode, payload_offset};
use mlx4::hw::wqe::{DataSegment, SIZE_UNIT, SendOpcode};
use mlx4::hw::{MASK_24, uar};
use mlx4::native::Profile;
use mlx4_sim::{Config, Options, SimCard};

use super::plan::{MESSAGE, Plan, Request, Shape, Step};
use crate::tap::{Notes, Tap};

/// A WQE's second word ends with its size. The rest counts only in a BlueFlame copy, and libmlx4
/// leaves it in the slot afterwards.
const BLUEFLAME_QPN: usize = 4;
const SIZE: usize = 7;
/// The bytes of a datagram WQE that only RoCE uses. libmlx4 leaves them uninitialised otherwise.
const ETHERNET_ADDRESS: Range<usize> = 56..64;

/// A modelled card for one contender to set itself up on.
pub(super) struct Rig {
    model: SimCard,
    notes: Mutex<Notes>,
    cqe_stride: usize,
    /// With two threads, what the device pages hold at the end is a matter of chance.
    shares_pages: bool,
}

impl Rig {
    pub(super) fn new(plan: &Plan) -> Result<Self> {
        let card = Config::default();
        let card = if plan.blueflame { card } else { card.without_blueflame() };
        let (card, cqe_stride) =
            if plan.small_cqes { (card.with_32_byte_cqes(), 32) } else { (card, 64) };
        let qps = (plan.qps * plan.threads) as u32;
        let profile = Profile { qps, mtt_entries: 4096 + 16 * qps, ..Profile::SMALLEST };
        let model = SimCard::open_with(&Options { card, profile, ..Options::default() })?;
        Ok(Self { model, notes: Mutex::default(), cqe_stride, shares_pages: plan.threads > 1 })
    }

    pub(super) fn tap(&self) -> Result<Tap<'_>> {
        Ok(Tap::new(self.model.file()?, &self.notes))
    }

    /// Ends the model's part, which must have found nothing wrong with the set-up.
    ///
    /// # Safety
    ///
    /// The `nth` completion queue made here and its queue pairs have `shape`, and outlive the result.
    pub(super) unsafe fn take_over(
        &self,
        nth: usize,
        numbers: Vec<u32>,
        shape: &Shape,
    ) -> Result<Card> {
        let violations = self.model.platform().model(|card| card.take_violations());
        ensure!(violations.is_empty(), "{violations:?}");
        let Notes { cqs, qps, srq, pages, .. } =
            self.notes.lock().expect("nothing panics under it").clone();
        let qps = qps.into_iter().skip(nth * numbers.len()).zip(numbers);
        Ok(Card {
            cq: cqs[nth].0,
            entries: cqs[nth].1,
            total_depth: 2 * shape.depth * shape.qps,
            cqe_stride: self.cqe_stride,
            completed: 0,
            round: 0,
            qps: qps.map(|(rings, number)| QueuePair { rings, number, sent: 0 }).collect(),
            srq,
            datagrams: shape.destinations > 0,
            received: 0,
            receive_slots: shape.depth.next_power_of_two() as usize,
            pages: if self.shares_pages { Vec::new() } else { pages },
        })
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // The model heard no doorbell, and rightly says so when the queues are destroyed.
        self.model.platform().model(|card| card.take_violations());
    }
}

/// One contender's rings, as its card sees them.
pub(super) struct Card {
    cq: CreateCq,
    entries: u32,
    /// Of the queues that complete on it.
    total_depth: u32,
    cqe_stride: usize,
    /// The CQEs that were written in all, and in the last round.
    completed: u32,
    round: u32,
    qps: Vec<QueuePair>,
    srq: Option<CreateSrq>,
    datagrams: bool,
    received: usize,
    receive_slots: usize,
    pages: Vec<usize>,
}

struct QueuePair {
    rings: CreateQp,
    number: u32,
    /// The requests that were posted on its send queue.
    sent: usize,
}

impl Card {
    /// Reports success for a round's requests.
    pub(super) fn complete(&mut self, steps: &[Step]) {
        self.round = 0;
        for step in steps {
            let opcode = match step.request {
                Request::Write => Cqe::IS_SEND | SendOpcode::Write as u8,
                Request::Immediate => Cqe::IS_SEND | SendOpcode::WriteImmediate as u8,
                Request::Add => Cqe::IS_SEND | SendOpcode::FetchAdd as u8,
                Request::Read => Cqe::IS_SEND | SendOpcode::Read as u8,
                Request::Inline | Request::Send | Request::Datagram => {
                    Cqe::IS_SEND | SendOpcode::Send as u8
                }
                Request::Receive | Request::Shared => ReceiveOpcode::Send as u8,
            };
            let qp = &mut self.qps[usize::from(step.qp)];
            let mut cqe = Cqe::ZERO;
            cqe.vlan_qpn = qp.number.into();
            cqe.byte_count = (MESSAGE as u32).into();
            cqe.owner_opcode = opcode | Cqe::owner_at(self.completed, self.entries);
            if cqe.is_send() {
                cqe.wqe_index = (qp.sent as u16).into();
                qp.sent += 1;
            } else {
                // A shared queue's slots come back in order, so they stay linked in order.
                cqe.wqe_index = ((self.received % self.receive_slots) as u16).into();
                self.received += 1;
            }
            if step.signalled {
                // SAFETY: the entry lies in the ring, and its last lap was polled.
                unsafe { self.entry(self.completed).write_volatile(cqe) };
                self.completed = self.completed.wrapping_add(1);
                self.round += 1;
            }
        }
    }

    /// Takes the last round's completions out of every cache.
    pub(super) fn flush_completions(&self) {
        // SAFETY: the entries lie in the ring, and every x86-64 CPU has both instructions.
        unsafe {
            for age in 1..=self.round {
                _mm_clflush(self.entry(self.completed.wrapping_sub(age)).cast());
            }
            _mm_mfence();
        }
    }

    fn entry(&self, index: u32) -> *mut Cqe {
        let slot = (index % self.entries) as usize * self.cqe_stride;
        ptr::with_exposed_provenance_mut(
            self.cq.buf_addr as usize + slot + payload_offset(self.cqe_stride),
        )
    }

    /// Fails unless contenders that ran the same rounds, and have then posted `steps`, show their
    /// cards the same.
    pub(super) fn check_same(cards: &[Self], steps: &[Step]) -> Result<()> {
        cards.iter().try_for_each(Self::check_consumer_index)?;
        for pair in cards.windows(2) {
            let (one, other) = (pair[0].evidence(steps), pair[1].evidence(steps));
            ensure!(one.len() == other.len(), "the contenders' rings differ in size");
            for ((what, one), (_, other)) in one.into_iter().zip(other) {
                ensure!(one == other, "{what} differs:\n{one:02x?}\n{other:02x?}");
            }
        }
        Ok(())
    }

    /// The record may lag, but only so far that every queue can still fill without an overrun.
    fn check_consumer_index(&self) -> Result<()> {
        // SAFETY: the contender gave this record to its card.
        let record =
            unsafe { ptr::with_exposed_provenance::<u32>(self.cq.db_addr as usize).read() };
        let lag = self.completed.wrapping_sub(u32::from_be(record)) & MASK_24;
        ensure!(lag + self.total_depth < self.entries, "the consumer index lags by {lag}");
        Ok(())
    }

    /// Everything else that the card would read.
    fn evidence(&self, steps: &[Step]) -> Vec<(&'static str, &[u8])> {
        // SAFETY: each range below is one that the contender gave to its card, and is not in use.
        let bytes = |at: u64, len| unsafe {
            slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(at as usize), len)
        };
        let page = |&at: &usize| ("a device page", bytes(at as u64, uar::PAGE_SIZE));
        let mut evidence: Vec<_> = self.pages.iter().map(page).collect();
        let receive_bytes = self.receive_slots * size_of::<DataSegment>();
        for (index, QueuePair { rings, sent, .. }) in (0..).zip(&self.qps) {
            let stride = 1 << rings.log_sq_stride;
            let sends = bytes(rings.buf_addr, stride << rings.log_sq_bb_count);
            let (record, receives) = match self.srq {
                // Each slot has a link too.
                Some(srq) => (srq.db_addr, bytes(srq.buf_addr, 2 * receive_bytes)),
                // The ring with the larger stride comes first.
                None => (rings.db_addr, bytes(rings.buf_addr + sends.len() as u64, receive_bytes)),
            };
            evidence.push(("a receive queue's head", bytes(record, size_of::<u32>())));
            evidence.push(("a receive ring", receives));

            let is_send =
                |step: &&Step| !matches!(step.request, Request::Receive | Request::Shared);
            let waiting = steps.iter().filter(is_send).filter(|step| step.qp == index).count();
            for slot in
                sends.chunks(stride).cycle().skip(sent % (sends.len() / stride)).take(waiting)
            {
                let wqe = &slot[..usize::from(slot[SIZE]) * SIZE_UNIT];
                let unread = if self.datagrams { ETHERNET_ADDRESS } else { wqe.len()..wqe.len() };
                let parts = [&wqe[..BLUEFLAME_QPN], &wqe[SIZE..unread.start], &wqe[unread.end..]];
                evidence.extend(parts.map(|part| ("a send WQE", part)));
            }
        }
        evidence
    }
}
