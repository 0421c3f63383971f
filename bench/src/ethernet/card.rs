//! The card's part in a round of frames, played by the benchmark outside the timed step.

use std::ptr;
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use mlx4::abi::{CreateCq, CreateQp};
use mlx4::hw::U32;
use mlx4::hw::cqe::{Cqe, PacketStatus, ReceiveOpcode, payload_offset};
use mlx4::hw::wqe::{CHUNK, ControlFlags, ControlSegment, DataSegment, SendOpcode};
use mlx4_sim::{Config, Options, SimCard};

use super::{FRAME, ROUND};
use crate::tap::{Notes, Tap};

const CQE_STRIDE: usize = 64;

/// A modelled Ethernet card for one contender to set itself up on.
pub(super) struct Rig {
    model: SimCard,
    notes: Mutex<Notes>,
}

impl Rig {
    pub(super) fn new() -> Result<Self> {
        let options = Options { card: Config::default().ethernet(), ..Options::default() };
        Ok(Self { model: SimCard::open_with(&options)?, notes: Mutex::default() })
    }

    pub(super) fn tap(&self) -> Result<Tap<'_>> {
        Ok(Tap::new(self.model.file()?, &self.notes))
    }

    /// Ends the model's part, which must have found nothing wrong with the set-up.
    ///
    /// # Safety
    ///
    /// A transmit queue and then a receive queue were made here, and outlive the result.
    pub(super) unsafe fn take_over(&self) -> Result<Card> {
        let violations = self.model.platform().model(|card| card.take_violations());
        ensure!(violations.is_empty(), "{violations:?}");
        let Notes { cqs, qps, wqs, .. } = &*self.notes.lock().expect("nothing panics under it");
        let (&[sent, received], &[qp], &[wq]) = (&cqs[..], &qps[..], &wqs[..]) else {
            bail!("a contender made other queues than one each way");
        };
        ensure!(1 << qp.log_sq_stride == CHUNK, "a contender's WQEs are larger than the others'");
        let [sent, received] =
            [sent, received].map(|(ring, entries)| Completions { ring, entries, written: 0 });
        Ok(Card { sent, received, qp, receive_record: wq.db_addr, fetched: 0 })
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        // The model heard no doorbell, and rightly says so when the queues are destroyed.
        self.model.platform().model(|card| card.take_violations());
    }
}

struct Completions {
    ring: CreateCq,
    entries: u32,
    written: u32,
}

impl Completions {
    fn write(&mut self, mut cqe: Cqe) {
        let offset =
            (self.written % self.entries) as usize * CQE_STRIDE + payload_offset(CQE_STRIDE);
        cqe.owner_opcode |= Cqe::owner_at(self.written, self.entries);
        // SAFETY: the entry lies in the ring, which has room for more than a round's.
        unsafe { at::<Cqe>(self.ring.buf_addr, offset).write_volatile(cqe) };
        self.written = self.written.wrapping_add(1);
    }
}

fn at<T>(address: u64, offset: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address as usize + offset)
}

/// One contender's rings, as its card sees them.
pub(super) struct Card {
    sent: Completions,
    received: Completions,
    qp: CreateQp,
    receive_record: u64,
    fetched: u32,
}

impl Card {
    /// Reports a round of UDP packets, for which receives must be posted.
    pub(super) fn deliver(&mut self) -> Result<()> {
        // SAFETY: the contender gave its card this record.
        let head = unsafe { at::<U32>(self.receive_record, 0).read_volatile() }.get();
        let posted = head.wrapping_sub(self.received.written) as u16;
        ensure!(usize::from(posted) >= ROUND, "a contender did not refill its ring");
        for _ in 0..ROUND {
            let mut cqe = Cqe {
                byte_count: FRAME.into(),
                wqe_index: (self.received.written as u16).into(),
                owner_opcode: ReceiveOpcode::Send as u8,
                ..Cqe::ZERO
            };
            cqe.set_packet_status(
                PacketStatus::IPV4 | PacketStatus::UDP | PacketStatus::IP_OK | PacketStatus::L4_OK,
            );
            self.received.write(cqe);
        }
        Ok(())
    }

    /// Checks that a round of frames is posted, and reports those that ask for it.
    pub(super) fn transmit(&mut self) -> Result<()> {
        let slots = 1 << self.qp.log_sq_bb_count;
        for _ in 0..ROUND {
            let (index, offset) = (self.fetched, (self.fetched % slots) as usize * CHUNK);
            // SAFETY: the slot lies in the send ring, which has the larger stride and so comes first.
            let (control, data) = unsafe {
                let wqe = at::<ControlSegment>(self.qp.buf_addr, offset);
                (wqe.read_volatile(), wqe.add(1).cast::<DataSegment>().read_volatile())
            };
            let is_frame = control.owner_opcode
                == ControlSegment::owner_opcode(SendOpcode::Send, index, slots)
                && data.byte_count == FRAME;
            ensure!(is_frame, "WQE {index} is not a frame: {control:x?} {data:x?}");
            if control.control_flags().contains(ControlFlags::SIGNALED) {
                let owner_opcode = Cqe::IS_SEND | SendOpcode::Send as u8;
                self.sent.write(Cqe {
                    wqe_index: (index as u16).into(),
                    owner_opcode,
                    ..Cqe::ZERO
                });
            }
            self.fetched = index.wrapping_add(1);
        }
        Ok(())
    }
}
