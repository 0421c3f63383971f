//! Checking a frame, and writing its WQE.

use core::ops::Range;
use core::ptr::NonNull;

use uverbs::{Error, Mac, PostError};

use super::Delivery;
use crate::hw::U32;
use crate::hw::wqe::{ControlFlags, ControlSegment, DataSegment, LsoHeader, SIZE_UNIT, SendOpcode};
use crate::queue::ethernet::{Frame, FrameBuffer, HEADER_LEN, Offload, Span};
use crate::queue::ring;
use crate::{Inline, Payload, barrier};

/// Linux's driver never gives the card a shorter frame.
const MIN_FRAME: u32 = 17;
const CONTROL: usize = size_of::<ControlSegment>();

/// The bytes of a WQE that headers of this length take.
pub(super) const fn segmentation_prefix(header_len: u8) -> usize {
    (size_of::<LsoHeader>() + header_len as usize).next_multiple_of(SIZE_UNIT)
}

/// Turns frames into WQEs, within the limits of one queue.
#[derive(Clone, Copy)]
pub(super) struct Encoder {
    pub(super) context: usize,
    pub(super) mtu: u16,
    pub(super) max_frame: u32,
    /// The limits of a frame that the card cuts up.
    pub(super) max_packet: u32,
    pub(super) max_header: u8,
    pub(super) inline: u32,
    pub(super) delivery: Delivery,
}

/// What becomes of a frame that is well formed.
pub(super) enum Verdict {
    Send { len: u32 },
    Runt,
    Oversize,
}

/// A WQE that lacks only its control segment.
#[derive(Clone, Copy)]
pub(super) struct Draft {
    /// [`ControlSegment::owner_opcode`], without the owner.
    opcode: u32,
    pub(super) size: usize,
    flags: u32,
    immediate: u32,
    /// Whether the frame is in the WQE, and its buffer free again.
    pub(super) is_inline: bool,
}

impl Draft {
    /// Hands WQE number `index` to the card.
    ///
    /// # Safety
    ///
    /// This is that WQE's draft, and its buffers are kept until the card reports it done.
    #[inline(always)]
    pub(super) unsafe fn publish(self, wqes: ring::Ring, index: u32, flags: ControlFlags) {
        let owner = ControlSegment::owner_opcode(SendOpcode::Nop, index, wqes.slots());
        let control = ControlSegment {
            owner_opcode: U32::new(owner | self.opcode),
            qpn_size: U32::new(u32::from((self.size / SIZE_UNIT) as u8)),
            flags: U32::new(self.flags | flags.bits()),
            immediate: U32::new(self.immediate),
        };
        // SAFETY: the caller's contract.
        unsafe { ring::publish(wqes.slot(index), &control) };
    }
}

impl Encoder {
    /// The lengths of the frames that need nothing but a pointer to their one buffer.
    #[inline(always)]
    pub(super) fn plain_lengths(&self) -> Range<u32> {
        let end = if self.delivery == Delivery::WireAndPort { 0 } else { self.max_frame + 1 };
        MIN_FRAME.max(self.inline + 1)..end
    }

    #[inline(always)]
    fn draft(&self, offload: Offload, size: usize) -> Draft {
        // On a raw queue, "solicited" says that the frame gets no InfiniBand CRC.
        let mut flags = ControlFlags::SOLICITED;
        flags.set(ControlFlags::FORCE_LOOPBACK, self.delivery == Delivery::Port);
        flags |= match offload {
            Offload::None => ControlFlags::empty(),
            Offload::IpChecksum => ControlFlags::IP_CHECKSUM,
            _ => ControlFlags::IP_CHECKSUM | ControlFlags::L4_CHECKSUM,
        };
        Draft {
            opcode: SendOpcode::Send as u32,
            size,
            flags: flags.bits(),
            immediate: 0,
            is_inline: false,
        }
    }

    /// # Safety
    ///
    /// The card does not own `wqe`, and `data` has one of the [`plain_lengths`](Self::plain_lengths).
    #[inline(always)]
    pub(super) unsafe fn write_plain(
        &self,
        wqe: NonNull<u8>,
        data: Span,
        offload: Offload,
    ) -> Draft {
        // SAFETY: the caller's contract. The segment is in the first chunk, which the owner bit covers.
        unsafe { ring::store(wqe.add(CONTROL), &DataSegment::new(data.iova, data.len, data.lkey)) };
        self.draft(offload, CONTROL + size_of::<DataSegment>())
    }

    /// Judges the frame that lies in `first` and `rest`.
    pub(super) fn judge<B: FrameBuffer>(
        &self,
        first: &Frame<B>,
        rest: &[Frame<B>],
    ) -> Result<Verdict, Error> {
        let mut len = 0_u32;
        for Frame { buffer, .. } in [first].into_iter().chain(rest) {
            buffer.check(self.context, false)?;
            len = len.saturating_add(buffer.data().len);
        }
        let visible = first.buffer.bytes().map_or(0, <[u8]>::len);
        let fits = match first.offload {
            _ if len < MIN_FRAME => return Ok(Verdict::Runt),
            _ if self.delivery == Delivery::WireAndPort && visible < size_of::<Mac>() => {
                return Err(Error::Invalid("the first buffer must show the CPU the destination"));
            }
            Offload::Segmentation { header_len, mss } => {
                let what = "the header length (see TxConfig::segmentation_header)";
                Error::check_limit(what, header_len.into(), self.max_header.into())?;
                let header_len = u32::from(header_len);
                if mss == 0
                    || header_len <= HEADER_LEN
                    || header_len as usize > visible
                    || header_len == len
                {
                    return Err(Error::Invalid(
                        "segmentation needs an MSS, a payload, and all headers in the first buffer",
                    ));
                }
                len <= self.max_packet && len.min(header_len + u32::from(mss)) <= self.max_frame
            }
            _ => len <= self.max_frame,
        };
        Ok(if fits { Verdict::Send { len } } else { Verdict::Oversize })
    }

    /// # Safety
    ///
    /// The card does not own `wqe`. The frame was judged fit to send, and has no more segments than
    /// the queue takes.
    pub(super) unsafe fn write<B: FrameBuffer>(
        &self,
        wqe: NonNull<u8>,
        first: &Frame<B>,
        rest: &[Frame<B>],
    ) -> Draft {
        let (bytes, mut data) = (first.buffer.bytes().unwrap_or_default(), first.buffer.data());
        let mut draft = self.draft(first.offload, CONTROL);
        if let (Delivery::WireAndPort, &[a, b, c, d, e, f, ..]) = (self.delivery, bytes) {
            draft.flags |= u32::from_be_bytes([a, b, 0, 0]);
            draft.immediate = u32::from_be_bytes([c, d, e, f]);
        }
        let mut lso = None;
        if let Offload::Segmentation { header_len, mss } = first.offload {
            lso = Some(LsoHeader { mss: mss.into(), header_length: u16::from(header_len).into() });
            draft.opcode = SendOpcode::Lso as u32 | ControlSegment::LARGE_HEADER;
            draft.size += segmentation_prefix(header_len);
            data.iova += u64::from(header_len);
            data.len -= u32::from(header_len);
        } else if rest.is_empty() && (1..=self.inline as usize).contains(&bytes.len()) {
            // SAFETY: the caller's contract, and the stride has room for that much.
            let size = unsafe { Inline(bytes).place(wqe, CONTROL) };
            return Draft { size, is_inline: true, ..draft };
        }
        let pieces = [data].into_iter().chain(rest.iter().map(|frame| frame.buffer.data()));
        let pieces = pieces.filter(|piece| piece.len != 0);
        draft.size += pieces.clone().count() * size_of::<DataSegment>();
        // SAFETY: the caller's contract, and the stride has room for the headers and every piece.
        // They are written last to first, since the first word of a chunk declares it all ready.
        unsafe {
            pieces.rev().fold(draft.size, |end, Span { iova, len, lkey }| {
                let at = end - size_of::<DataSegment>();
                ring::publish(wqe.add(at), &DataSegment::new(iova, len, lkey));
                at
            });
            if let Some(lso) = lso {
                barrier::to_device();
                let headers = bytes.get(..lso.header_length.into()).unwrap_or_default();
                let at = wqe.add(CONTROL).cast::<LsoHeader>();
                at.add(1)
                    .cast::<u8>()
                    .as_ptr()
                    .copy_from_nonoverlapping(headers.as_ptr(), headers.len());
                at.write(lso);
            }
        }
        draft
    }
}

/// Splits off the frame that `frames` starts with, as its first segment and the others.
pub(super) fn first_frame<B>(
    frames: &[Frame<B>],
    max_segments: usize,
) -> Result<(&Frame<B>, &[Frame<B>]), Error> {
    let last = frames.iter().position(|frame| !frame.continues);
    let frame = last.and_then(|last| frames.get(..=last)?.split_first());
    let (first, rest) = frame.ok_or(Error::Invalid("the burst ends in the middle of a frame"))?;
    if rest.len() < max_segments { Ok((first, rest)) } else { Err(PostError::TooManyPieces.into()) }
}
