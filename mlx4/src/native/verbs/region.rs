//! Registering, changing and querying memory regions.

use uverbs::abi::{Access, RegMr, RegMrReply, ReregFlags, ReregMr, ReregMrReply};
use uverbs::command::QueryMrReply;
use uverbs::{Errno, Fault};

use crate::abi::RegionReply;
use crate::hw::mpt::{KeyFlags, Mpt, MptFlags};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::table::{Kind, Object};
use crate::native::translation::Translation;

/// `ZERO_BASED`, `HUGETLB` and the optional range, which Linux's mlx4 accepts and ignores.
const IGNORED_ACCESS: u32 = 1 << 5 | 1 << 7 | 0x3ff << 20;
/// `ON_DEMAND` and the two kinds of flush, which the card lacks.
const UNSUPPORTED_ACCESS: u32 = 1 << 6 | 1 << 8 | 1 << 9;

const RIGHTS: [(Access, MptFlags); 5] = [
    (Access::LOCAL_WRITE, MptFlags::LOCAL_WRITE),
    (Access::REMOTE_WRITE, MptFlags::REMOTE_WRITE),
    (Access::REMOTE_READ, MptFlags::REMOTE_READ),
    (Access::REMOTE_ATOMIC, MptFlags::ATOMIC),
    (Access::MW_BIND, MptFlags::BIND),
];

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Region {
    pub(in crate::native) pd: u32,
    access: Access,
    pub(super) translation: Translation,
}

impl Region {
    fn reply(&self) -> RegionReply {
        let paging = &self.translation.paging;
        RegionReply { page_shift: paging.shift, mtt_entries: paging.entries() as u32 }
    }
}

impl<P: Platform> Driver<'_, P> {
    #[inline(never)]
    pub(super) fn reg_mr(
        &mut self,
        file: u32,
        request: &RegMr,
    ) -> Result<(RegMrReply, RegionReply), Fault> {
        self.check_page_offsets(request.start, request.hca_va)?;
        let access = parse_access(request.access_flags)?;
        self.table.resolve(file, request.pd_handle, Kind::Pd)?;
        let mr_handle = self.table.vacancy(Kind::Region)?;
        let translation =
            self.translate(request.start, request.length, request.hca_va, access.writes())?;
        let region = Region { pd: request.pd_handle, access, translation };
        let outcome = self.enable_region(mr_handle, &region);
        // SAFETY: the card refused the only entry that refers to the translation.
        outcome.inspect_err(|_| unsafe { self.release(translation) })?;
        self.table.insert(file, mr_handle, Object::Region(region));
        let key = self.key(mr_handle);
        Ok((RegMrReply { mr_handle, lkey: key, rkey: key }, region.reply()))
    }

    /// The key stays, as under Linux. Unlike there, a failure leaves the region as it was.
    #[inline(never)]
    pub(super) fn rereg_mr(
        &mut self,
        file: u32,
        request: &ReregMr,
    ) -> Result<(ReregMrReply, RegionReply), Fault> {
        let flags = ReregFlags::from_bits(request.flags).ok_or(Errno::EOPNOTSUPP)?;
        let moves = flags.contains(ReregFlags::TRANS);
        if flags.is_empty() {
            return Err(Errno::EINVAL.into());
        }
        if moves {
            self.check_page_offsets(request.start, request.hca_va)?;
        }
        let handle = request.mr_handle;
        let old = *self.region(file, handle)?;
        let mut new = old;
        if flags.contains(ReregFlags::ACCESS) {
            new.access = parse_access(request.access_flags)?;
        }
        if flags.contains(ReregFlags::PD) {
            self.table.resolve(file, request.pd_handle, Kind::Pd)?;
            new.pd = request.pd_handle;
        }
        if moves {
            new.translation =
                self.translate(request.start, request.length, request.hca_va, new.access.writes())?;
        } else if new.access.writes() && !old.translation.paging.pin.is_writable() {
            return Err(Fault::advising(Errno::EACCES, "the region's memory is read-only"));
        }

        let outcome = self.swap_region(handle, &old, &new);
        let (kept, dropped) = if outcome.is_ok() { (&new, &old) } else { (&old, &new) };
        self.table.replace(handle, Object::Region(*kept));
        if moves {
            // SAFETY: the card's entry refers to the other translation, or the card was reset.
            unsafe { self.release(dropped.translation) };
        }
        let key = self.key(handle);
        outcome.map(|()| (ReregMrReply { lkey: key, rkey: key }, new.reply()))
    }

    pub(super) fn query_mr(&self, file: u32, handle: u32) -> Result<QueryMrReply, Errno> {
        let (paging, key) = (&self.region(file, handle)?.translation.paging, self.key(handle));
        Ok(QueryMrReply { lkey: key, rkey: key, length: paging.len as u64, iova: paging.iova })
    }

    fn region(&self, file: u32, handle: u32) -> Result<&Region, Errno> {
        match self.table.peek(self.table.resolve(file, handle, Kind::Region)?) {
            Object::Region(region) => Ok(region),
            _ => Err(Errno::EINVAL),
        }
    }

    fn swap_region(&mut self, handle: u32, old: &Region, new: &Region) -> Result<(), Fault> {
        self.disable_region(handle)?;
        let Err(fault) = self.enable_region(handle, new) else { return Ok(()) };
        match self.enable_region(handle, old) {
            Ok(()) => Err(fault),
            Err(_) => {
                let reason =
                    "the firmware refused a region that it held before; open the card again";
                Err(self.hardware.firmware.halt(self.platform, reason))
            }
        }
    }

    fn enable_region(&mut self, handle: u32, region: &Region) -> Result<(), Fault> {
        let paging = &region.translation.paging;
        let mut mpt = Mpt {
            start: paging.iova.into(),
            length: (paging.len as u64).into(),
            mtt_offset: region.translation.mtt_offset(),
            page_shift: paging.shift.into(),
            ..Mpt::ZERO
        };
        let granted = RIGHTS.iter().filter(|(access, _)| region.access.contains(*access));
        let rights: MptFlags = granted.map(|&(_, right)| right).collect();
        mpt.set_flags(MptFlags::REGION | MptFlags::MIO | MptFlags::LOCAL_READ | rights);
        mpt.set_status(Mpt::SOFTWARE_OWNED);
        mpt.set_key_flags(KeyFlags::INVALIDATE | KeyFlags::REMOTE_INVALIDATE);
        self.enable_mpt(handle, region.pd, &mut mpt)
    }
}

fn parse_access(flags: u32) -> Result<Access, Errno> {
    let access = Access::from_bits_retain(flags & !(IGNORED_ACCESS | UNSUPPORTED_ACCESS));
    if !access.is_valid() {
        Err(Errno::EINVAL)
    } else if flags & UNSUPPORTED_ACCESS != 0 {
        Err(Errno::EOPNOTSUPP)
    } else {
        Ok(access)
    }
}
