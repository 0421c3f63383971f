//! Telling frames from the receives that are dropped, and counting both.

use uverbs::WorkError;

use crate::hw::cqe::{Cqe, PacketStatus, Syndrome};
use crate::queue::completion::decode_error;
use crate::queue::ethernet::HEADER_LEN;

/// What an [`RxQueue`](super::RxQueue) has seen. The buffers of the frames that it drops stay in its ring.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RxCounters {
    /// Frames handed over.
    pub frames: u64,
    /// Their bytes.
    pub bytes: u64,
    /// Frames dropped for being shorter than an Ethernet header.
    pub runts: u64,
    /// Frames dropped for being longer than the buffers of a receive.
    pub oversize: u64,
    /// Frames dropped for a bad FCS, and receives that failed.
    pub errors: u64,
    /// Refills that ran out of buffers.
    pub starved: u64,
}

impl RxCounters {
    /// Counts a receive that brought no frame. It is an error only if the queue has stopped.
    #[cold]
    pub(super) fn count_drop(&mut self, cqe: Cqe) -> Result<(), WorkError> {
        let is_error = cqe.opcode() == Cqe::OPCODE_ERROR;
        if is_error && cqe.syndrome() == Syndrome::LocalLength as u8 {
            self.oversize += 1;
        } else if is_error {
            self.errors += 1;
            return Err(decode_error(cqe.syndrome(), cqe.vendor_syndrome()));
        } else if cqe.packet_status().contains(PacketStatus::BAD_FCS) {
            self.errors += 1;
        } else {
            self.runts += 1;
        }
        Ok(())
    }
}

#[inline(always)]
pub(super) fn brings_frame(cqe: &Cqe) -> bool {
    cqe.opcode() != Cqe::OPCODE_ERROR
        && !cqe.packet_status().contains(PacketStatus::BAD_FCS)
        && cqe.byte_count.get() >= HEADER_LEN
}

#[cfg(test)]
mod tests {
    use uverbs::WorkStatus;

    use super::*;

    /// A port drops most of these before they reach a queue, and so does the model.
    #[test]
    fn each_kind_of_bad_frame_has_its_counter() {
        let frame = |len: u32| Cqe { byte_count: len.into(), owner_opcode: 1, ..Cqe::ZERO };
        let failed = |syndrome: Syndrome| {
            let mut cqe = Cqe { owner_opcode: Cqe::OPCODE_ERROR, ..frame(64) };
            cqe.set_syndrome(syndrome as u8);
            cqe
        };
        let mut damaged = frame(64);
        damaged.set_packet_status(PacketStatus::BAD_FCS);
        assert!(brings_frame(&frame(HEADER_LEN)));

        let mut counters = RxCounters::default();
        for (cqe, status, expected) in [
            (frame(HEADER_LEN - 1), None, [1, 0, 0]),
            (failed(Syndrome::LocalLength), None, [1, 1, 0]),
            (damaged, None, [1, 1, 1]),
            (failed(Syndrome::Flushed), Some(WorkStatus::Flushed), [1, 1, 2]),
        ] {
            assert!(!brings_frame(&cqe));
            assert_eq!(counters.count_drop(cqe).err().map(|error| error.status), status);
            assert_eq!([counters.runts, counters.oversize, counters.errors], expected);
        }
    }
}
