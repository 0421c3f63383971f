//! Writes to BAR 2: doorbells and BlueFlame posts.

use mlx4::hw::uar::{
    CQ_DOORBELL, CqDoorbell, EQ_DOORBELL_STRIDE, EQ_DOORBELLS, EQS_PER_UAR, PAGE_SIZE,
    SEND_DOORBELL,
};
use mlx4::hw::wqe::{CHUNK, ControlSegment, SIZE_UNIT};
use zerocopy::FromBytes;

use super::Card;
use super::send_queue::WqeBuffer;
use crate::{Host, Table, Violation};

/// The most that half a BlueFlame register can hold: [`BlueFlame::written`] has a bit per word.
const MAX_BLUEFLAME: usize = 4 * u128::BITS as usize;

/// Half a BlueFlame register. Write combining delivers a post in any order and any pieces.
pub(crate) struct BlueFlame {
    bytes: [u8; MAX_BLUEFLAME],
    written: u128,
}

fn words(bytes: usize) -> u128 {
    u128::MAX >> (u128::BITS as usize - bytes / 4)
}

impl BlueFlame {
    /// Takes a piece. If that completes a post, returns its control segment.
    fn receive(&mut self, offset: usize, piece: &[u8]) -> Option<ControlSegment> {
        self.bytes[offset..][..piece.len()].copy_from_slice(piece);
        self.written |= words(piece.len()) << (offset / 4);
        let (control, _) = ControlSegment::read_from_prefix(&self.bytes).ok()?;
        let size = usize::from(control.size()) * SIZE_UNIT;
        let needed = words(size.next_multiple_of(CHUNK).clamp(CHUNK, MAX_BLUEFLAME));
        (self.written & needed == needed).then(|| {
            self.written = 0;
            control
        })
    }
}

impl<H: Host> Card<H> {
    /// Returns `None` if no register takes the write.
    #[inline]
    pub(crate) fn write_uar(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        if !self.is_working() {
            return Some(());
        }
        let uar_bytes = 1usize << (20 + self.config.caps.log_uar_mib().min(3));
        if let Some(offset) = offset.checked_sub(uar_bytes) {
            return self.write_blueflame(offset, bytes);
        }
        let uar = (offset / PAGE_SIZE) as u32;
        let word = || bytes.try_into().ok().map(u32::from_be_bytes);
        match offset % PAGE_SIZE {
            SEND_DOORBELL => {
                self.counters.doorbells += 1;
                self.ring_send_doorbell(word()? >> 8, uar);
            }
            CQ_DOORBELL => self.arm_cq(CqDoorbell::read_from_bytes(bytes).ok()?, uar),
            register => {
                let register = register.checked_sub(EQ_DOORBELLS)?;
                let slot = register / EQ_DOORBELL_STRIDE;
                if slot >= EQS_PER_UAR || !register.is_multiple_of(EQ_DOORBELL_STRIDE) {
                    return None;
                }
                self.ring_eq_doorbell(uar * EQS_PER_UAR as u32 + slot as u32, word()?);
            }
        }
        Some(())
    }

    #[inline]
    fn ring_send_doorbell(&mut self, qpn: u32, uar: u32) {
        let (table, number) = (Table::Qp, qpn);
        match self.chip.qps.get(qpn) {
            Some(qp) if qp.context.uar.get() == uar => self.chip.qps.wake(qpn),
            Some(_) => _ = self.bus.flag(Violation::WrongUar { table, number, uar }),
            None => _ = self.bus.flag(Violation::NoSuchQueue { table, number }),
        }
    }

    fn write_blueflame(&mut self, offset: usize, bytes: &[u8]) -> Option<()> {
        let caps = &self.config.caps;
        let half = (1usize << caps.log_blueflame_size()).div_ceil(2);
        let inner = offset % half;
        let fits = !bytes.is_empty() && inner + bytes.len() <= half.min(MAX_BLUEFLAME);
        if !caps.has_blueflame() || !fits || !(offset | bytes.len()).is_multiple_of(4) {
            return None;
        }
        let empty = || Box::new(BlueFlame { bytes: [0; MAX_BLUEFLAME], written: 0 });
        let register = self.chip.blueflames.entry(offset - inner).or_insert_with(empty);
        let Some(control) = register.receive(inner, bytes) else { return Some(()) };

        // The card is free to drop the copy and fetch the WQE, so the two must agree.
        let (qpn, index) = (control.blueflame_qpn(), u32::from(control.blueflame_index()));
        if let Some(qp) = self.chip.qps.get(qpn) {
            let mut wqe = WqeBuffer::new();
            let posted = wqe.read(&mut self.bus, &qp.send.ring, index).ok().flatten();
            let after_size = std::mem::offset_of!(ControlSegment, flags);
            let same = posted.is_some_and(|posted| {
                (posted.opcode(), posted.owner()) == (control.opcode(), control.owner())
                    && posted.size() == control.size()
                    && register.bytes[after_size..].starts_with(&wqe.bytes(&posted)[after_size..])
            });
            if !same {
                self.bus.flag(Violation::BlueFlameMismatch { qpn, index });
            }
        }
        self.counters.blueflame_posts += 1;
        self.ring_send_doorbell(qpn, (offset / PAGE_SIZE) as u32);
        Some(())
    }
}
