//! Moving a message's bytes.

use mlx4::hw::cqe::Syndrome;
use mlx4::hw::mpt::MptFlags;

use super::Outgoing;
use super::wire::Wire;
use crate::Host;
use crate::card::bus::{Bus, Flagged};
use crate::card::keys::Extent;
use crate::card::steering::Recipient;

/// Large messages pass through a buffer of this size, which stays in the CPU's cache.
const PIECE: usize = 16 * 1024;

/// Buffers that are reused, so that executing a WQE allocates nothing.
pub(super) struct Scratch {
    /// The requester's memory.
    pub(super) local: Vec<Extent>,
    /// The responder's memory.
    pub(super) remote: Vec<Extent>,
    pub(super) piece: Box<[u8; PIECE]>,
    /// All the data of a datagram's, or a frame's, WQE.
    pub(super) packet: Vec<u8>,
    /// The frame that is on the wire.
    pub(super) frame: Vec<u8>,
    pub(super) recipients: Vec<Recipient>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self {
            local: Vec::new(),
            remote: Vec::new(),
            piece: Box::new([0; PIECE]),
            packet: Vec::new(),
            frame: Vec::new(),
            recipients: Vec::new(),
        }
    }
}

/// A position in a list of extents.
pub(super) struct Cursor<'a> {
    extents: &'a [Extent],
    offset: usize,
}

impl<'a> Cursor<'a> {
    #[inline]
    pub(super) fn new(extents: &'a [Extent]) -> Self {
        Self { extents, offset: 0 }
    }

    /// Steps over the next run of at most `limit` bytes.
    #[inline]
    fn advance(&mut self, limit: usize) -> Option<Extent> {
        let (extent, rest) = self.extents.split_first().filter(|_| limit > 0)?;
        let address = extent.address.wrapping_add(self.offset as u64);
        let length = limit.min(extent.length - self.offset);
        self.offset += length;
        if self.offset == extent.length {
            *self = Self::new(rest);
        }
        Some(Extent { address, length, ..*extent })
    }

    pub(super) fn skip(&mut self, mut length: usize) {
        while let Some(run) = self.advance(length) {
            length -= run.length;
        }
    }

    /// Fills `bytes`, and returns how many there were. Inline data comes from `wqe`.
    #[inline]
    pub(super) fn read<H: Host>(
        &mut self,
        bus: &mut Bus<H>,
        wqe: &[u8],
        bytes: &mut [u8],
    ) -> Result<usize, Flagged> {
        let mut filled = 0;
        while let Some(run) = self.advance(bytes.len() - filled) {
            let to = &mut bytes[filled..][..run.length];
            if run.inline {
                to.copy_from_slice(&wqe[run.address as usize..][..run.length]);
            } else {
                bus.read(run.address, to)?;
            }
            filled += run.length;
        }
        Ok(filled)
    }

    #[inline]
    pub(super) fn write<H: Host>(
        &mut self,
        bus: &mut Bus<H>,
        mut bytes: &[u8],
    ) -> Result<(), Flagged> {
        while let Some(run) = self.advance(bytes.len()) {
            let (now, later) = bytes.split_at(run.length);
            bus.write(run.address, now)?;
            bytes = later;
        }
        Ok(())
    }

    /// Writes the parts of a packet into a receive buffer.
    pub(super) fn write_all<H: Host, const N: usize>(
        mut self,
        bus: &mut Bus<H>,
        parts: [&[u8]; N],
    ) -> Result<(), Syndrome> {
        parts
            .into_iter()
            .try_for_each(|part| self.write(bus, part))
            .map_err(|_| Syndrome::LocalProtection)
    }
}

/// Which end of a copy met a DMA fault.
pub(super) enum CopyFault {
    Source,
    Destination,
}

impl<H: Host> Wire<H> {
    /// Copies between two cards' memory, in address order. Each end is a card and its extents.
    #[inline]
    pub(super) fn copy(
        &mut self,
        (source, from): (usize, &[Extent]),
        (destination, to): (usize, &[Extent]),
        wqe: &[u8],
        piece: &mut [u8; PIECE],
    ) -> Result<(), CopyFault> {
        let (mut from, mut to) = (Cursor::new(from), Cursor::new(to));
        while !from.extents.is_empty() {
            let bus = &mut self.cards[source].bus;
            let length = from.read(bus, wqe, piece).map_err(|_| CopyFault::Source)?;
            let bus = &mut self.cards[destination].bus;
            to.write(bus, &piece[..length]).map_err(|_| CopyFault::Destination)?;
        }
        Ok(())
    }

    /// Gathers a WQE's data, at most `limit` bytes of it, into `scratch.packet`. It follows
    /// whatever `scratch.local` already lists.
    pub(super) fn gather(
        &mut self,
        outgoing: &mut Outgoing,
        limit: u64,
        scratch: &mut Scratch,
    ) -> Result<u32, Syndrome> {
        let Outgoing { from, work, segments, .. } = outgoing;
        let card = &mut self.cards[from.card];
        card.resolve_data(work, segments, MptFlags::LOCAL_READ, limit, &mut scratch.local)?;
        scratch.packet.resize(scratch.local.iter().map(|extent| extent.length).sum(), 0);
        let length =
            Cursor::new(&scratch.local).read(&mut card.bus, segments.wqe, &mut scratch.packet);
        Ok(length.map_err(|_| Syndrome::LocalProtection)? as u32)
    }
}
