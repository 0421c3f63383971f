//! Memory windows: MPT entries that a bind fills in.

use uverbs::abi::{AllocMw, AllocMwReply, MW_TYPE_1, MW_TYPE_2};
use uverbs::{Errno, Fault};

use crate::hw::caps::{Features, MemoryFeatures};
use crate::hw::mpt::{KeyFlags, Mpt};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::table::{Kind, Object};

impl<P: Platform> Driver<'_, P> {
    #[inline(never)]
    pub(super) fn alloc_mw(&mut self, file: u32, request: &AllocMw) -> Result<AllocMwReply, Fault> {
        self.table.resolve(file, request.pd_handle, Kind::Pd)?;
        let (caps, mut mpt) = (&self.setup.caps, Mpt::ZERO);
        let offered = match request.mw_type {
            MW_TYPE_1 => true,
            MW_TYPE_2 => {
                mpt.set_status(Mpt::FREE);
                mpt.set_is_type_2(true);
                mpt.set_key_flags(KeyFlags::INVALIDATE | KeyFlags::REMOTE_INVALIDATE);
                caps.memory_features().contains(MemoryFeatures::WINDOW_TYPE_2)
            }
            _ => return Err(Errno::EINVAL.into()),
        };
        if !offered || !caps.features().contains(Features::MEMORY_WINDOWS) {
            return Err(Errno::EOPNOTSUPP.into());
        }
        let mw_handle = self.table.vacancy(Kind::Region)?;
        self.enable_mpt(mw_handle, request.pd_handle, &mut mpt)?;
        self.table.insert(file, mw_handle, Object::Window { pd: request.pd_handle });
        Ok(AllocMwReply { mw_handle, rkey: self.key(mw_handle) })
    }
}
