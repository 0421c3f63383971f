//! Receiving frames.

use core::mem::MaybeUninit;

use heapless::vec::VecView;
use uverbs::abi::{CreateWq, ModifyWq, WQ_ATTR_STATE, WQS_RDY, WQT_RQ};
use uverbs::sys::Syscalls;
use uverbs::{Buffer, Error, PostError, WorkError};

use super::rings::{Plan, Reader, Rings};
use super::{Frame, FrameBuffer, HEADER_LEN, Offload, Received, RxConfig, Span, Supply};
use crate::hw::cqe::{Cqe, PacketStatus, Syndrome};
use crate::hw::wqe::{CHUNK, DataSegment};
use crate::queue::address;
use crate::queue::completion::decode_error;
use crate::queue::ring::{self, Shape};
use crate::{Pd, abi, barrier};

/// What an [`RxQueue`] has seen. The buffers of the frames that it drops stay in its ring.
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
    fn count_drop(&mut self, cqe: Cqe) -> Result<(), WorkError> {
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
fn brings_frame(cqe: &Cqe) -> bool {
    cqe.opcode() != Cqe::OPCODE_ERROR
        && !cqe.packet_status().contains(PacketStatus::BAD_FCS)
        && cqe.byte_count.get() >= HEADER_LEN
}

/// One receive queue of an [`RxGroup`](super::RxGroup). It shares nothing with the others, not even
/// a cache line.
#[repr(align(128))]
pub struct RxQueue<'c, S: Syscalls, B = Buffer<'c>> {
    pub(super) rings: Rings<'c, S, B>,
    /// The receives from `tail` to `head` are posted. Each brings one CQE, so `tail` counts those too.
    head: u32,
    tail: u32,
    counters: RxCounters,
}

impl<'c, S: Syscalls, B: FrameBuffer> RxQueue<'c, S, B> {
    /// An empty queue, and its handle. It starts a block of `1 << log_range_size` queue numbers,
    /// unless it continues one.
    pub(super) fn new(
        pd: &Pd<'c, S>,
        config: &RxConfig,
        log_range_size: u8,
    ) -> Result<(Self, u32), Error> {
        let (depth, segments) =
            (config.depth.next_power_of_two(), config.segments.next_power_of_two());
        let ring = Shape { slots: depth, stride: segments * size_of::<DataSegment>() as u32 };
        // A work queue has a send ring of one slot, and the ring with the larger stride goes first.
        let offset = if ring.stride as usize > CHUNK { 0 } else { CHUNK };
        let pinned = ring.bytes() + CHUNK;
        let mut rings =
            Rings::new(pd, &Plan { ring, offset, pinned, depth, segments, node: config.node })?;

        let request = CreateWq {
            wq_type: WQT_RQ,
            pd_handle: pd.handle(),
            cq_handle: rings.cq_handle,
            max_wr: config.depth,
            max_sge: config.segments,
            ..CreateWq::default()
        };
        let (buf_addr, db_addr) = (address(rings.start), address(rings.record));
        let private = abi::CreateWq { buf_addr, db_addr, log_range_size, ..Default::default() };
        let context = rings.context;
        // SAFETY: the ring and the record are freed only once the work queue is destroyed.
        let (reply, ()) = unsafe { context.execute_private(&request, &private) }
            .map_err(|error| context.explain_pin_failure(error, pinned as u64))?;
        let wq_handle = reply.wq_handle;
        rings.reader = Some(Reader::Wq(wq_handle));
        let ready = ModifyWq {
            attr_mask: WQ_ATTR_STATE,
            wq_handle,
            wq_state: WQS_RDY,
            ..Default::default()
        };
        // SAFETY: the work queue is ours, and has no receive yet.
        unsafe { context.execute_private(&ready, &Default::default()) }?;
        Ok((Self { rings, head: 0, tail: 0, counters: RxCounters::default() }, wq_handle))
    }

    /// How many receives the ring takes.
    pub fn depth(&self) -> u32 {
        self.rings.places.wqes.slots()
    }

    /// How many buffers each receive has, and so the most that a frame can lie in.
    pub fn segments(&self) -> usize {
        self.rings.segments
    }

    /// How many receives are posted, or done and not yet collected.
    pub fn posted(&self) -> u32 {
        self.head.wrapping_sub(self.tail)
    }

    /// What it has seen.
    pub fn counters(&self) -> &RxCounters {
        &self.counters
    }

    /// Appends the frames that have arrived, while `frames` has room for the longest, and returns how
    /// many they are. It then refills the ring as far as `supply` allows, and tells the card once.
    ///
    /// # Errors
    ///
    /// [`Error::Post`] if the card may not write a buffer of `supply`, which gets it back.
    /// [`Error::Work`] if the queue has failed, and must be replaced. [`Error::Invalid`] if `frames`
    /// could never hold a frame. What was appended before an error stays.
    #[inline]
    pub fn rx_burst(
        &mut self,
        supply: &mut impl Supply<B>,
        frames: &mut VecView<Frame<B>>,
    ) -> Result<usize, Error> {
        // A constant makes the loops over the segments vanish.
        match self.rings.segments {
            1 => self.burst(1, supply, frames),
            segments => self.scattered_burst(segments, supply, frames),
        }
    }

    #[inline(never)]
    fn scattered_burst(
        &mut self,
        segments: usize,
        supply: &mut impl Supply<B>,
        frames: &mut VecView<Frame<B>>,
    ) -> Result<usize, Error> {
        if frames.capacity() < segments {
            return Err(Error::Invalid("a burst needs room for all the segments of a receive"));
        }
        self.burst(segments, supply, frames)
    }

    #[inline(always)]
    fn burst(
        &mut self,
        segments: usize,
        supply: &mut impl Supply<B>,
        frames: &mut VecView<Frame<B>>,
    ) -> Result<usize, Error> {
        let count = self.collect(segments, frames)?;
        self.post(segments, supply)?;
        Ok(count)
    }

    pub(super) fn refill(&mut self, supply: &mut impl Supply<B>) -> Result<(), PostError> {
        self.post(self.rings.segments, supply)
    }

    #[inline(always)]
    fn collect(
        &mut self,
        segments: usize,
        frames: &mut VecView<Frame<B>>,
    ) -> Result<usize, WorkError> {
        let (places, mut index) = (self.rings.places, self.tail);
        let (mut count, mut bytes, mut outcome) = (0, 0, Ok(()));
        // SAFETY: a vector's own invariant. Stating it removes the panic from the next line.
        unsafe { core::hint::assert_unchecked(frames.len() <= frames.capacity()) };
        let spare = frames.spare_capacity_mut();
        let end = index.wrapping_add(self.posted().min(spare.len().try_into().unwrap_or(u32::MAX)));
        let mut filled = 0;
        while index != end && (segments == 1 || spare.len() - filled >= segments) {
            let Some(cqe) = places.cqes.peek(index) else { break };
            if brings_frame(&cqe) {
                // SAFETY: the card has finished with this receive, and a frame's segments have room.
                filled += unsafe {
                    let into = spare.get_unchecked_mut(filled..filled + segments);
                    hand_over(places.row(index, segments), &cqe, into)
                };
                (count, bytes) = (count + 1, bytes + u64::from(cqe.byte_count.get()));
            } else {
                outcome = outcome.and(self.counters.count_drop(cqe));
            }
            index = index.wrapping_add(1);
        }
        if index != self.tail {
            // SAFETY: that many more entries are written.
            unsafe { frames.set_len(frames.len() + filled) };
            places.cqes.consume_until(index);
            self.tail = index;
            self.counters.frames += count as u64;
            self.counters.bytes += bytes;
        }
        outcome.map(|()| count)
    }

    /// Posts every receive that it can fill. A buffer that no frame took is still in its WQE.
    #[inline(always)]
    fn post(&mut self, segments: usize, supply: &mut impl Supply<B>) -> Result<(), PostError> {
        let (places, context) = (self.rings.places, self.rings.context.id());
        let (mut head, end) = (self.head, self.tail.wrapping_add(places.wqes.slots()));
        let mut outcome = Ok(());
        'ring: while head != end {
            // SAFETY: the receive is not posted, so its row and its WQE are ours.
            let (row, wqe) = (unsafe { places.row(head, segments) }, places.wqes.slot(head));
            for (nth, cell) in row.iter_mut().enumerate().filter(|(_, cell)| cell.is_none()) {
                let Some(buffer) = supply.take() else {
                    core::hint::cold_path();
                    self.counters.starved += 1;
                    break 'ring;
                };
                if let Err(error) = buffer.check(context, true) {
                    supply.give(buffer);
                    outcome = Err(error);
                    break 'ring;
                }
                let Span { iova, len, lkey } = buffer.room();
                // SAFETY: as above. The cell is empty, and keeps the buffer until the receive is done.
                unsafe {
                    core::ptr::write(cell, Some(buffer));
                    ring::store(
                        wqe.add(nth * size_of::<DataSegment>()),
                        &DataSegment::new(iova, len, lkey),
                    );
                }
            }
            head = head.wrapping_add(1);
        }
        if head != self.head {
            self.head = head;
            barrier::to_device();
            // SAFETY: the record is this queue's, and every WQE before the head is written.
            unsafe { self.rings.record.write_volatile(u32::from(head as u16).to_be()) };
        }
        outcome
    }
}

/// Moves the buffers that a frame lies in from `row` to the start of `into`, and counts them.
#[inline(always)]
fn hand_over<B: FrameBuffer>(
    row: &mut [Option<B>],
    cqe: &Cqe,
    into: &mut [MaybeUninit<Frame<B>>],
) -> usize {
    let (segments, mut unplaced, mut moved) = (row.len(), cqe.byte_count.get(), 0);
    for (cell, place) in row.iter_mut().zip(into) {
        let Some(mut buffer) = cell.take() else { break };
        unplaced = unplaced.saturating_sub(buffer.fill(unplaced));
        moved += 1;
        let continues = moved < segments && unplaced != 0;
        place.write(Frame {
            buffer,
            continues,
            offload: Offload::None,
            received: Received::of(cqe),
        });
        if !continues {
            break;
        }
    }
    moved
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
