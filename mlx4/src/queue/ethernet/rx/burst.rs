//! Collecting the frames that have arrived, and refilling the ring.

use core::mem::MaybeUninit;

use heapless::vec::VecView;
use uverbs::sys::Syscalls;
use uverbs::{Error, PostError, WorkError};

use super::RxQueue;
use super::counters::brings_frame;
use crate::barrier;
use crate::hw::cqe::Cqe;
use crate::hw::wqe::DataSegment;
use crate::queue::ethernet::{Frame, FrameBuffer, Offload, Received, Span, Supply};
use crate::queue::ring;

impl<S: Syscalls, B: FrameBuffer> RxQueue<'_, S, B> {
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
