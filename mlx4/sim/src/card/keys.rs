//! From a key and an address to bus addresses.
//!
//! Nothing is cached: Linux writes MTT entries, and edits MPT entries, straight in ICM.

use mlx4::hw::mpt::{Mpt, MptFlags, index_to_key, key_to_index};
use mlx4::hw::qp::QpContext;
use zerocopy::IntoBytes;

use super::Card;
use super::bus::Flagged;
use crate::Host;

/// The key, or the range or the right asked of it, is wrong.
pub(crate) struct Denied;

impl From<Flagged> for Denied {
    fn from(_: Flagged) -> Self {
        Self
    }
}

pub(crate) fn require(condition: bool) -> Result<(), Denied> {
    if condition { Ok(()) } else { Err(Denied) }
}

/// Who presents a key.
#[derive(Clone, Copy)]
pub(crate) struct Accessor {
    pub(crate) pd: u32,
    pub(crate) qpn: u32,
    privileged: bool,
}

impl Accessor {
    #[inline]
    pub(crate) fn of(qp: &QpContext) -> Self {
        Self { pd: qp.pd.get(), qpn: qp.local_qpn.get(), privileged: qp.reserved_lkey() }
    }

    /// The same QP, working for an SRQ of another protection domain.
    pub(crate) fn in_domain(self, pd: u32) -> Self {
        Self { pd, ..self }
    }
}

/// A range of bytes under a key.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) key: u32,
    pub(crate) address: u64,
    pub(crate) length: u64,
}

/// A run of a message's bytes.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    /// A bus address, or for inline data an offset in the WQE.
    pub(crate) address: u64,
    pub(crate) length: usize,
    pub(crate) inline: bool,
}

#[inline]
fn append(extents: &mut Vec<Extent>, address: u64, length: u64) {
    let length = length as usize;
    match extents.last_mut() {
        Some(last) if !last.inline && last.address.wrapping_add(last.length as u64) == address => {
            last.length += length;
        }
        _ => extents.push(Extent { address, length, inline: false }),
    }
}

/// An MPT entry that the card owns, and its bus address.
pub(crate) struct Entry {
    pub(crate) mpt: Mpt,
    pub(crate) location: u64,
}

impl Entry {
    #[inline]
    pub(crate) fn is_region(&self) -> bool {
        self.mpt.flags().contains(MptFlags::REGION)
    }

    #[inline]
    pub(crate) fn is_free(&self) -> bool {
        self.mpt.status() == Mpt::FREE
    }

    /// Where `span` starts in the entry, if all of it lies inside.
    #[inline]
    pub(crate) fn offset_of(&self, span: Span) -> Result<u64, Denied> {
        let offset = span.address.checked_sub(self.mpt.start.get()).ok_or(Denied)?;
        require(offset.checked_add(span.length).is_some_and(|end| end <= self.mpt.length.get()))?;
        Ok(offset)
    }

    #[inline]
    fn page_shift(&self) -> u32 {
        self.mpt.page_shift.get().min(u64::BITS - 1)
    }

    /// Where the region starts in its first page. Unless told, the card goes by the low bits of
    /// the region's own address, whatever the memory's address was when the pages were chosen.
    #[inline]
    fn first_byte(&self) -> u64 {
        if self.mpt.has_first_byte_offset() {
            u64::from(self.mpt.first_byte_offset) & ((1 << 21) - 1)
        } else {
            self.mpt.start.get() & ((1 << self.page_shift()) - 1)
        }
    }

    /// How many MTT entries the region spans.
    pub(crate) fn pages(&self) -> u64 {
        self.first_byte().saturating_add(self.mpt.length.get()).div_ceil(1 << self.page_shift())
    }
}

impl<H: Host> Card<H> {
    /// The entry in the slot that the low bits of `index` name, if the card owns it.
    #[inline(always)]
    pub(crate) fn entry_at(&mut self, index: u32) -> Option<Entry> {
        let table = self.mpt_table();
        let slot = u64::from(index) & (table.entries - 1);
        let location = self.bus.icm.resolve(table.address(slot))?;
        let mpt: Mpt = self.bus.load(location).ok()?;
        // An entry that was never written is all zero, and so has the key of slot 0.
        let names_slot = u64::from(mpt.key) & (table.entries - 1) == slot && mpt.key != 0;
        (names_slot && mpt.status() != Mpt::SOFTWARE_OWNED).then_some(Entry { mpt, location })
    }

    /// The entry that `key` is the current key of.
    #[inline(always)]
    pub(crate) fn entry(&mut self, key: u32) -> Result<Entry, Denied> {
        let index = key_to_index(key);
        self.entry_at(index).filter(|entry| entry.mpt.key == index).ok_or(Denied)
    }

    pub(crate) fn store_entry(&mut self, entry: &Entry) -> Result<(), Flagged> {
        self.bus.write(entry.location, entry.mpt.as_bytes())
    }

    /// Checks that `accessor` has `right` over `span`, and appends its bytes to `extents`.
    #[inline]
    pub(crate) fn translate(
        &mut self,
        accessor: Accessor,
        span: Span,
        right: MptFlags,
        extents: &mut Vec<Extent>,
    ) -> Result<(), Denied> {
        let local = right.intersects(MptFlags::LOCAL_READ | MptFlags::LOCAL_WRITE);
        if local && accessor.privileged && span.key == self.config.caps.reserved_lkey.get() {
            append(extents, span.address, span.length);
            return Ok(());
        }
        let mut entry = self.entry(span.key)?;
        require(!entry.is_free() && entry.mpt.pd() == accessor.pd)?;
        require(entry.mpt.flags().contains(right))?;
        let mut offset = entry.offset_of(span)?;
        if !entry.is_region() {
            require(!local && (!entry.mpt.is_type_2() || entry.mpt.qpn() == accessor.qpn))?;
            offset = offset.wrapping_add(entry.mpt.mtt_offset.get());
            entry = self.entry(index_to_key(entry.mpt.region_key.get()))?;
        }
        if entry.mpt.flags().contains(MptFlags::PHYSICAL) {
            append(extents, entry.mpt.start.get().wrapping_add(offset), span.length);
            return Ok(());
        }

        let page_shift = entry.page_shift();
        require(page_shift >= self.config.caps.log_min_page().into())?;
        let mut position = offset.checked_add(entry.first_byte()).ok_or(Denied)?;
        let end = position.checked_add(span.length).ok_or(Denied)?;
        while position < end {
            let address = self.bus.translate(entry.mpt.mtt_offset.get(), page_shift, position)?;
            let page_end = (position | ((1 << page_shift) - 1)).saturating_add(1);
            append(extents, address, page_end.min(end) - position);
            position = page_end;
        }
        Ok(())
    }

    /// How many MTT entries the regions in force span. It scans the MPT.
    pub fn mtt_entries_in_use(&mut self) -> u64 {
        if !self.is_working() {
            return 0;
        }
        (0..self.mpt_table().entries)
            .filter_map(|slot| self.entry_at(slot as u32))
            .filter(|entry| entry.is_region() && !entry.is_free())
            .filter(|entry| !entry.mpt.flags().contains(MptFlags::PHYSICAL))
            .map(|entry| entry.pages())
            .sum()
    }
}
