//! Fast regions: MPT entries that a work request points at a list of pages.

use core::ops::Range;
use core::ptr;

use uverbs::sys::{FastPages, PageList};
use uverbs::{Errno, Fault};

use crate::hw::caps::MemoryFeatures;
use crate::hw::mpt::{KeyFlags, MAX_FAST_REGISTER_PAGES, Mpt, MptFlags};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::dma::{self, Pin};
use crate::native::table::{Kind, Object, Run};
use crate::native::translation::{Paging, mtt_offset};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct FastRegion {
    pub(in crate::native) pd: u32,
    /// The MTT entries that the card copies each list into, and how many they are.
    run: Run,
    max_pages: u32,
    /// The page in which lists are passed to the card.
    list: usize,
    list_pin: Pin,
    /// The memory that is listed.
    pin: Option<Pin>,
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn can_fast_register(&self) -> bool {
        self.setup.caps.memory_features().contains(MemoryFeatures::FAST_REGISTER)
    }

    /// # Safety
    ///
    /// As for [`Syscalls::create_fast_region`](uverbs::sys::Syscalls::create_fast_region).
    pub(in crate::native) unsafe fn create_fast_region(
        &mut self,
        file: u32,
        pd: u32,
        max_pages: u32,
        list: Range<usize>,
    ) -> Result<(u32, u32), Fault> {
        self.check_health()?;
        self.table.resolve(file, pd, Kind::Pd)?;
        if !self.can_fast_register() {
            return Err(Errno::EOPNOTSUPP.into());
        }
        if !(1..=MAX_FAST_REGISTER_PAGES).contains(&max_pages) {
            return Err(Fault::advising(Errno::EINVAL, "the card takes lists of 1 to 511 pages"));
        }
        let handle = self.table.vacancy(Kind::Region)?;
        let run = self.table.allocate_mtts(max_pages as usize)?;
        // SAFETY: the caller's contract.
        let list_pin = unsafe { Pin::new(self.platform, list.clone(), false) }
            .inspect_err(|_| self.table.free_mtts(run))?;
        let region = FastRegion { pd, run, max_pages, list: list.start, list_pin, pin: None };

        let mut mpt = Mpt {
            mtt_offset: mtt_offset(run.start).into(),
            mtt_count: max_pages.into(),
            ..Mpt::ZERO
        };
        mpt.set_flags(MptFlags::REGION | MptFlags::MIO);
        mpt.set_status(Mpt::FREE);
        mpt.set_key_flags(KeyFlags::all());
        let outcome = self.enable_mpt(handle, pd, &mut mpt);
        // SAFETY: the card refused the only entry that refers to any of it.
        outcome.inspect_err(|_| unsafe { self.release_fast_region(region) })?;
        self.table.insert(file, handle, Object::FastRegion(region));
        Ok((handle, self.key(handle)))
    }

    /// # Safety
    ///
    /// As for [`Syscalls::list_pages`](uverbs::sys::Syscalls::list_pages).
    pub(in crate::native) unsafe fn list_pages(
        &mut self,
        file: u32,
        handle: u32,
        pages: Option<FastPages>,
    ) -> Result<PageList, Fault> {
        self.check_health()?;
        let Object::FastRegion(mut region) = self.table.find(file, handle, Kind::Region)? else {
            return Err(Errno::EINVAL.into());
        };
        // SAFETY: the caller's contract.
        let paging = pages.map(|pages| unsafe { self.write_list(&region, pages) }).transpose()?;
        if let Some(old) = core::mem::replace(&mut region.pin, paging.map(|paging| paging.pin)) {
            // SAFETY: the caller's contract.
            unsafe { old.release(self.platform) };
        }
        self.table.replace(handle, Object::FastRegion(region));
        let bus_address = region.list_pin.bus_address(self.platform, region.list);
        Ok(PageList { bus_address, page_shift: paging.map_or(0, |paging| paging.shift) })
    }

    /// # Safety
    ///
    /// The pages outlive the pin in the result, and the card is not reading the list.
    unsafe fn write_list(&self, region: &FastRegion, pages: FastPages) -> Result<Paging, Fault> {
        let bytes = dma::addresses(pages.bytes);
        // SAFETY: the caller's contract.
        let pin = unsafe { Pin::new(self.platform, bytes.clone(), pages.writable) }?;
        let paging = Paging::new(self.platform, pin, bytes.clone(), bytes.start as u64);
        if paging.entries() > region.max_pages as usize {
            // SAFETY: the card never learned of the pin.
            unsafe { pin.release(self.platform) };
            return Err(Fault::advising(Errno::EINVAL, "it was created for fewer pages"));
        }
        let list = ptr::with_exposed_provenance_mut::<u64>(region.list);
        for (index, word) in paging.words(self.platform).enumerate() {
            // SAFETY: the longest list fits in the page, which is the region's.
            unsafe { list.add(index).write_volatile(word) };
        }
        Ok(paging)
    }

    /// # Safety
    ///
    /// The card does not own the region's entry, and no copy of the region is released.
    pub(super) unsafe fn release_fast_region(&mut self, region: FastRegion) {
        self.table.free_mtts(region.run);
        for pin in region.pin.into_iter().chain([region.list_pin]) {
            // SAFETY: the caller's contract.
            unsafe { pin.release(self.platform) };
        }
    }
}
