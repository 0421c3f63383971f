//! Work requests that change keys: binding, fast registration and invalidation.
//!
//! A bound window has no pages of its own. Its entry names its region and, in `mtt_offset`, says
//! how far into that region it starts.

use mlx4::hw::mpt::{KeyFlags, MAX_FAST_REGISTER_PAGES, Mpt, MptFlags, Mtt, key_to_index};
use mlx4::hw::wqe::{BindFlags, BindSegment, CHUNK, FastRegisterSegment, WqeAccess};
use zerocopy::IntoBytes;

use super::Card;
use super::bus::{Flagged, MTT_SIZE};
use super::keys::{Accessor, Denied, Entry, Span, require};
use crate::Host;

const REMOTE_CHANGE: MptFlags = MptFlags::REMOTE_WRITE.union(MptFlags::ATOMIC);
const REMOTE: MptFlags = REMOTE_CHANGE.union(MptFlags::REMOTE_READ);
const LOCAL: MptFlags = MptFlags::LOCAL_READ.union(MptFlags::LOCAL_WRITE);

fn rights(access: u32) -> MptFlags {
    [
        (WqeAccess::LOCAL_READ, MptFlags::LOCAL_READ),
        (WqeAccess::LOCAL_WRITE, MptFlags::LOCAL_WRITE),
        (WqeAccess::REMOTE_READ, MptFlags::REMOTE_READ),
        (WqeAccess::REMOTE_WRITE, MptFlags::REMOTE_WRITE),
        (WqeAccess::ATOMIC, MptFlags::ATOMIC),
    ]
    .into_iter()
    .filter(|(asked, _)| WqeAccess::from_bits_truncate(access).contains(*asked))
    .map(|(_, right)| right)
    .collect()
}

/// Who asks for a key to be invalidated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Invalidator {
    Local,
    Remote,
}

impl<H: Host> Card<H> {
    /// The entry that `key` will be the key of. The driver chooses only the key's low byte.
    fn entry_to_rekey(&mut self, accessor: Accessor, key: u32) -> Result<Entry, Denied> {
        let index = key_to_index(key);
        let mut entry = self.entry_at(index).ok_or(Denied)?;
        require(entry.mpt.key.get() << 8 == index << 8 && entry.mpt.pd() == accessor.pd)?;
        entry.mpt.key = index.into();
        Ok(entry)
    }

    fn count_window(&mut self, region_index: u32, change: i32) -> Result<(), Flagged> {
        let Some(mut region) = self.entry_at(region_index) else { return Ok(()) };
        region.mpt.window_count =
            region.mpt.window_count.get().saturating_add_signed(change).into();
        self.store_entry(&region)
    }

    /// Releases the region that `window` is bound to, if there is one.
    pub(crate) fn unbind(&mut self, window: &mut Mpt) -> Result<(), Flagged> {
        match std::mem::take(&mut window.region_key).get() {
            0 => Ok(()),
            region_index => self.count_window(region_index, -1),
        }
    }

    pub(crate) fn bind(&mut self, accessor: Accessor, bind: &BindSegment) -> Result<(), Denied> {
        let flags = BindFlags::from_bits_truncate(bind.flags.get());
        let (type_2, zero_based) =
            (flags.contains(BindFlags::TYPE_2), flags.contains(BindFlags::ZERO_BASED));
        let mut window = self.entry_to_rekey(accessor, bind.new_key.get())?;
        require(!window.is_region() && window.mpt.is_type_2() == type_2)?;
        require(if type_2 { window.is_free() && bind.length != 0 } else { !zero_based })?;

        let granted = rights(bind.access.get()) & REMOTE;
        let span = Span {
            key: bind.region_key.get(),
            address: bind.address.get(),
            length: bind.length.get(),
        };
        let mut region_index = 0;
        if span.length != 0 {
            let region = self.entry(span.key)?;
            let mut needed = MptFlags::REGION | MptFlags::BIND;
            needed.set(MptFlags::LOCAL_WRITE, granted.intersects(REMOTE_CHANGE));
            require(region.mpt.flags().contains(needed))?;
            require(!region.is_free() && region.mpt.pd() == accessor.pd)?;
            window.mpt.mtt_offset = region.offset_of(span)?.into();
            region_index = region.mpt.key.get();
            self.count_window(region_index, 1)?;
        }
        self.unbind(&mut window.mpt)?;
        window.mpt.region_key = region_index.into();
        window.mpt.start = if zero_based { 0.into() } else { bind.address };
        window.mpt.length = bind.length;
        window.mpt.set_flags(granted);
        window.mpt.set_qpn(if type_2 { accessor.qpn } else { 0 });
        window.mpt.set_status(Mpt::VALID);
        Ok(self.store_entry(&window)?)
    }

    pub(crate) fn fast_register(
        &mut self,
        accessor: Accessor,
        request: &FastRegisterSegment,
    ) -> Result<(), Denied> {
        let mut region = self.entry_to_rekey(accessor, request.key.get())?;
        let granted = rights(request.access.get());
        let mut needed = KeyFlags::FAST_REGISTER;
        needed.set(KeyFlags::REMOTE_ACCESS, granted.intersects(REMOTE));
        require(region.is_region() && region.is_free() && region.mpt.key_flags().contains(needed))?;

        region.mpt.start = request.start;
        region.mpt.length = request.length;
        region.mpt.page_shift = request.page_shift;
        region.mpt.set_flags((region.mpt.flags() - LOCAL - REMOTE) | granted);
        region.mpt.set_status(Mpt::VALID);
        let pages = region.pages();
        require(pages <= region.mpt.mtt_count.get().min(MAX_FAST_REGISTER_PAGES).into())?;
        let list = request.page_list.get();
        self.bus.require_aligned(list, CHUNK as u64)?;
        for page in 0..pages {
            let mtt: Mtt = self.bus.load(list.wrapping_add(page * MTT_SIZE))?;
            let location = self.bus.mtt_entry(region.mpt.mtt_offset.get() / MTT_SIZE + page)?;
            self.bus.write(location, mtt.as_bytes())?;
        }
        Ok(self.store_entry(&region)?)
    }

    pub(crate) fn invalidate(
        &mut self,
        accessor: Accessor,
        key: u32,
        by: Invalidator,
    ) -> Result<(), Denied> {
        let mut entry = self.entry(key)?;
        let mut needed = KeyFlags::INVALIDATE;
        needed.set(KeyFlags::REMOTE_INVALIDATE, by == Invalidator::Remote);
        require(entry.mpt.key_flags().contains(needed) && entry.mpt.pd() == accessor.pd)?;
        require(entry.mpt.window_count == 0)?;
        if by == Invalidator::Remote && entry.mpt.is_type_2() && !entry.is_free() {
            require(entry.mpt.qpn() == accessor.qpn)?;
        }
        self.unbind(&mut entry.mpt)?;
        entry.mpt.set_status(Mpt::FREE);
        Ok(self.store_entry(&entry)?)
    }
}
