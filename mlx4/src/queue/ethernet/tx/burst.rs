//! Posting frames, and taking back the buffers of those that have left.

use core::ptr::{self, NonNull};

use heapless::vec::VecView;
use uverbs::sys::Syscalls;
use uverbs::{Error, WorkError, WorkStatus};

use super::TxQueue;
use super::front::Front;
use super::wqe::{Draft, Verdict, first_frame};
use crate::hw::cqe::Cqe;
use crate::hw::uar;
use crate::hw::wqe::{CHUNK, ControlFlags};
use crate::queue::completion::decode_error;
use crate::queue::ethernet::{Frame, FrameBuffer, Offload, Supply};
use crate::queue::ring::Ring;
use crate::queue::stamp;

impl<S: Syscalls, B: FrameBuffer> TxQueue<'_, S, B> {
    /// Reclaims what was sent earlier, takes frames from the front of `frames` while the ring has
    /// room, and returns how many it posted. The rest stay in `frames`, in order. A burst costs one
    /// doorbell and one completion.
    ///
    /// # Errors
    ///
    /// Those of [`reclaim`](Self::reclaim). [`Error::Post`], [`Error::Invalid`] or
    /// [`Error::OverLimit`] for a frame that this queue can never send: those before it were
    /// posted, and it is now the first of `frames`.
    #[inline]
    pub fn tx_burst(
        &mut self,
        supply: &mut impl Supply<B>,
        frames: &mut VecView<Frame<B>>,
    ) -> Result<usize, Error> {
        self.reclaim(supply)?;
        let (places, segments, encoder) = (self.rings.places, self.rings.segments, self.encoder);
        let (first, end) = (self.head, self.tail.wrapping_add(self.depth));
        let (mut frames, plain) = (Front::new(frames), encoder.plain_lengths());
        let mut burst =
            Burst { queue: self, wqes: places.wqes, first, head: first, bytes: 0, pending: None };
        while let [frame, ..] = frames.rest() {
            let head = burst.head;
            if head == end {
                core::hint::cold_path();
                burst.queue.counters.full += 1;
                break;
            }
            let (data, offload) = (frame.buffer.data(), frame.offload);
            let is_plain = !frame.continues
                && plain.contains(&data.len)
                && !matches!(offload, Offload::Segmentation { .. })
                && frame.buffer.check(encoder.context, false).is_ok();
            // SAFETY: the ring has room, so the WQE and its empty row are ours. The row keeps the
            // buffers until the card reports the WQE done.
            unsafe {
                let (wqe, row) = (places.wqes.slot(head), places.row(head, segments));
                if is_plain {
                    burst.bytes += u64::from(data.len);
                    ptr::write(row.as_mut_ptr(), Some(frames.take().buffer));
                    burst.push(encoder.write_plain(wqe, data, offload));
                    continue;
                }
                core::hint::cold_path();
                let (draft, used) = burst.queue.draft(wqe, frames.rest())?;
                let mut buffers = (0..used).map(|_| frames.take().buffer);
                if let Some(draft) = draft {
                    if !draft.is_inline {
                        row.iter_mut()
                            .zip(&mut buffers)
                            .for_each(|(cell, buffer)| *cell = Some(buffer));
                    }
                    burst.push(draft);
                }
                buffers.for_each(|buffer| supply.give(buffer));
            }
        }
        Ok(burst.head.wrapping_sub(first) as usize)
    }

    /// Writes the WQE of any frame, or counts the frame as dropped. Also returns its segments' number.
    ///
    /// # Safety
    ///
    /// `wqe` is the ring's next, and is free.
    #[inline(never)]
    unsafe fn draft(
        &mut self,
        wqe: NonNull<u8>,
        frames: &[Frame<B>],
    ) -> Result<(Option<Draft>, usize), Error> {
        let (first, rest) = first_frame(frames, self.rings.segments)?;
        let mut draft = None;
        match self.encoder.judge(first, rest)? {
            Verdict::Runt => self.counters.runts += 1,
            Verdict::Oversize => self.counters.oversize += 1,
            Verdict::Send { len } => {
                self.counters.bytes += u64::from(len);
                // SAFETY: the caller's contract, and the frame was just checked.
                draft = Some(unsafe { self.encoder.write(wqe, first, rest) });
            }
        }
        Ok((draft, 1 + rest.len()))
    }

    /// Gives `supply` the buffers of the frames that have left. Each burst starts with this.
    ///
    /// # Errors
    ///
    /// The card's reason if it failed to send a frame. The queue then fails every frame, returns
    /// their buffers, and must be replaced.
    #[inline]
    pub fn reclaim(&mut self, supply: &mut impl Supply<B>) -> Result<(), WorkError> {
        let cqes = self.rings.places.cqes;
        let (mut index, mut outcome) = (cqes.consumer_index(), Ok(()));
        // Each turn retires a WQE or ends the loop.
        while let Some(cqe) = cqes.peek(index) {
            index = index.wrapping_add(1);
            cqes.consume_until(index);
            let done = u32::from(cqe.wqe_index.get().wrapping_sub(self.tail as u16)) + 1;
            if done > self.outstanding() {
                return Err(WorkError { status: WorkStatus::Spurious, vendor_code: 0 });
            }
            if cqe.opcode() == Cqe::OPCODE_ERROR {
                self.counters.errors += 1;
                outcome = outcome.and(Err(decode_error(cqe.syndrome(), cqe.vendor_syndrome())));
            }
            // SAFETY: a completion also retires every WQE before its own. Constants make the inner
            // loops vanish.
            unsafe {
                match (self.rings.segments, self.rings.places.wqes.stride() / CHUNK - 1) {
                    (1, 0) => self.retire(done, 1, 0, supply),
                    (segments, later_chunks) => self.retire(done, segments, later_chunks, supply),
                }
            }
        }
        outcome
    }

    /// # Safety
    ///
    /// The card has finished with the oldest `count` WQEs, whose shape the other two numbers give.
    #[inline(always)]
    unsafe fn retire(
        &mut self,
        count: u32,
        segments: usize,
        later_chunks: usize,
        supply: &mut impl Supply<B>,
    ) {
        let (places, tail) = (self.rings.places, self.tail);
        for index in (0..count).map(|nth| tail.wrapping_add(nth)) {
            // SAFETY: the caller's contract.
            let row = unsafe {
                stamp::stamp(places.wqes.slot(index), later_chunks);
                places.row(index, segments)
            };
            row.iter_mut().filter_map(Option::take).for_each(|buffer| supply.give(buffer));
        }
        self.tail = tail.wrapping_add(count);
    }
}

/// The WQEs of one burst. However it ends, it asks for a completion and rings the doorbell.
struct Burst<'q, 'c, S: Syscalls, B> {
    queue: &'q mut TxQueue<'c, S, B>,
    wqes: Ring,
    first: u32,
    head: u32,
    bytes: u64,
    /// The last WQE asks for the completion, so each waits here until the next shows that it is not.
    pending: Option<Draft>,
}

impl<S: Syscalls, B> Burst<'_, '_, S, B> {
    /// # Safety
    ///
    /// It is the draft of the WQE at the head, whose row has the buffers that it names.
    #[inline(always)]
    unsafe fn push(&mut self, draft: Draft) {
        if let Some(earlier) = self.pending.replace(draft) {
            // SAFETY: the contract of the call before.
            unsafe { earlier.publish(self.wqes, self.head.wrapping_sub(1), ControlFlags::empty()) };
        }
        self.head = self.head.wrapping_add(1);
    }
}

impl<S: Syscalls, B> Drop for Burst<'_, '_, S, B> {
    #[inline(always)]
    fn drop(&mut self) {
        let Some(last) = self.pending else { return };
        let TxQueue { head, number, doorbell, counters, .. } = self.queue;
        let (index, posted) = (self.head.wrapping_sub(1), self.head.wrapping_sub(self.first));
        // SAFETY: the contract of `push`, and the queue pair is ours.
        unsafe {
            last.publish(self.wqes, index, ControlFlags::SIGNALED);
            if posted == 1 && last.is_inline && doorbell.blueflame_takes(last.size) {
                doorbell.blueflame(self.wqes.slot(index), last.size, *number, index as u16);
            } else {
                doorbell.ring(uar::send_doorbell(*number).to_be());
            }
        }
        *head = self.head;
        counters.frames += u64::from(posted);
        counters.bytes += self.bytes;
    }
}
