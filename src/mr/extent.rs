//! A region as the card sees it, and the handing out of its buffers.

use core::ops::Range;

use super::RemoteRegion;
use crate::buffer::{View, check_range};
use crate::memory::Span;
use crate::table::Lease;
use crate::{Access, Buffer, Context, Error, Memory, Provider};

/// What the kernel and the card know of a region.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keys {
    pub(crate) handle: u32,
    pub(crate) lkey: u32,
    pub(crate) rkey: u32,
    pub(super) iova: u64,
    pub(super) len: u64,
    pub(super) access: Access,
}

/// The keys, address range and rights of a region, owned or imported.
#[derive(Debug)]
pub struct Extent<'c> {
    pub(super) lease: Lease<'c>,
    pub(super) keys: Keys,
    /// Buffers that are out lie below this offset.
    lent: u64,
}

impl<'c> Extent<'c> {
    pub(super) fn new(lease: Lease<'c>, keys: Keys) -> Self {
        Self { lease, keys, lent: 0 }
    }

    /// The key for local requests.
    pub fn lkey(&self) -> u32 {
        self.keys.lkey
    }

    /// The key for peers. It is predictable, so it is no secret.
    pub fn rkey(&self) -> u32 {
        self.keys.rkey
    }

    /// The address that the card knows the first byte by.
    pub fn iova(&self) -> u64 {
        self.keys.iova
    }

    /// The size in bytes.
    #[allow(clippy::len_without_is_empty, reason = "a region is never empty")]
    pub fn len(&self) -> usize {
        self.keys.len as usize
    }

    /// What the card may do with it.
    pub fn access(&self) -> Access {
        self.keys.access
    }

    /// Its handle within the open file.
    pub fn handle(&self) -> u32 {
        self.keys.handle
    }

    /// What a peer needs to reach it.
    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion::new(self.keys.iova, self.keys.len, self.keys.rkey)
    }

    pub(crate) fn lease(&self) -> &Lease<'c> {
        &self.lease
    }

    pub(crate) fn lease_mut(&mut self) -> &mut Lease<'c> {
        &mut self.lease
    }

    pub(super) fn view(&self) -> &View {
        &self.lease.slot.view
    }

    pub(super) fn publish(&self, context: usize, span: Option<Span>) {
        self.view().publish(context, self.keys.lkey, self.keys.iova, self.keys.access, span);
    }

    pub(super) fn check_no_buffers(&self) -> Result<(), Error> {
        if self.lease.is_sole() {
            Ok(())
        } else {
            Err(Error::InUse("buffers that are held or posted"))
        }
    }

    /// The iova of a range that no buffer has.
    pub(super) fn locate_unlent(&self, offset: usize, len: usize) -> Result<u64, Error> {
        check_range(offset as u64, len as u64, self.keys.len)?;
        if (offset as u64) < self.lent && !self.lease.is_sole() {
            return Err(Error::InUse("buffers at or after that offset; take them front to back"));
        }
        Ok(self.keys.iova + offset as u64)
    }

    pub(super) fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let iova = self.locate_unlent(offset, into.len())?;
        // SAFETY: no buffer has these bytes, and none can be taken while the region is borrowed.
        unsafe { self.view().copy_out(iova, into) }
    }

    pub(super) fn copy_in(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
        let iova = self.locate_unlent(offset, from.len())?;
        // SAFETY: no buffer has these bytes, and the region is borrowed exclusively.
        unsafe { self.view().copy_in(iova, from) }
    }

    pub(super) fn buffer(&mut self, range: Range<usize>) -> Result<Buffer<'c>, Error> {
        let iova = self.locate_unlent(range.start, range.len())?;
        // SAFETY: the range lies in the region, after every buffer that is out.
        let buffer = unsafe { Buffer::new(&self.lease, iova, range.len()) }?;
        self.lent = range.end as u64;
        Ok(buffer)
    }

    /// Destroys the registration. Returns its memory, and any that a failed change left with it.
    pub(super) fn deregister<P: Provider>(
        &mut self,
        context: &'c Context<'c, P>,
    ) -> Result<(Memory<'c>, Option<Memory<'c>>), Error> {
        let [own, offered] = self
            .lease
            .update(|holdings| context.settle_all(holdings).map(|()| holdings.take_backings()))?
            .map(|backing| Some(Memory::adopt(backing?, context)));
        Ok((own.ok_or(Error::StaleHandle)?, offered))
    }
}
