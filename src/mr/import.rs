//! Using a region that another user of the same open file exported.

use core::fmt;
use core::ops::{Deref, Range};

use super::{Extent, Token};
use crate::command::{Channel, QueryMrReply};
use crate::sys::Syscalls;
use crate::{Buffer, Context, Error, Pd, Provider, Slot};

/// Another's region, with the same keys. The card reaches its bytes: its buffers can be posted on
/// queue pairs of its [`pd`](Self::pd). The CPU does only after [`Context::import_shared`].
///
/// Dropping it sends no command.
pub struct ImportedRegion<'c, P: Provider> {
    pub(super) extent: Extent<'c>,
    pd: Pd<'c, P>,
}

impl<'s, P: Provider> Context<'s, P> {
    /// Joins the context that `token` was exported from. `backend` is that context's open file,
    /// passed on by a fork, over a socket, or by [`Syscalls::share`].
    ///
    /// # Errors
    ///
    /// [`Error::OtherContext`] if it is any other file, even of the same device; else as for
    /// [`open`](Self::open).
    pub fn import(
        backend: P::Backend,
        token: &Token,
        slots: &'s mut [Slot],
    ) -> Result<Self, Error> {
        let channel = Self::channel_to(backend)?;
        token.check_file(&channel)?;
        Self::assemble(channel, slots, token.body.context_response.unpack()?, None)
    }

    /// Imports a region and its protection domain, which take a slot each.
    ///
    /// # Errors
    ///
    /// [`Error::OtherContext`], [`Error::Revoked`], [`Error::TableFull`], or a failed query.
    pub fn import_region(&self, token: &Token) -> Result<ImportedRegion<'_, P>, Error> {
        let (body, keys) = (&token.body, token.body.keys());
        let (lease, pd_lease) = (self.lease()?, self.lease()?);
        if !body.export_marker.is_in(&self.channel)? {
            token.check_file(&self.channel)?;
            return Err(Error::Revoked);
        }
        let expected =
            QueryMrReply { lkey: keys.lkey, rkey: keys.rkey, length: keys.len, iova: keys.iova };
        if self.channel.query_mr(keys.handle)? != expected {
            return Err(Error::Revoked);
        }
        let response = body.pd_response.unpack()?;
        let pd = Pd { context: self, lease: pd_lease, handle: body.pd_handle.get(), response };
        let extent = Extent::new(lease, keys);
        extent.publish(self.id(), None);
        Ok(ImportedRegion { extent, pd })
    }
}

impl Token {
    fn check_file<S: Syscalls>(&self, channel: &Channel<S>) -> Result<(), Error> {
        if self.body.context_marker.is_in(channel)? { Ok(()) } else { Err(Error::OtherContext) }
    }
}

impl<'c, P: Provider> ImportedRegion<'c, P> {
    /// The exporter's protection domain. Queue pairs and regions can be made in it.
    pub fn pd(&self) -> &Pd<'c, P> {
        &self.pd
    }

    /// Copies out of the region, from `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`Region::read`](super::Region::read), or [`Error::NotMapped`].
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.extent.copy_out(offset, into)
    }

    /// Copies into the region, from `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read).
    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
        self.extent.copy_in(offset, from)
    }

    /// Hands out the bytes at `range` as a buffer, to post.
    ///
    /// # Errors
    ///
    /// As for [`Region::buffer`](super::Region::buffer).
    pub fn buffer(&mut self, range: Range<usize>) -> Result<Buffer<'c>, Error> {
        self.extent.buffer(range)
    }
}

impl<'c, P: Provider> Deref for ImportedRegion<'c, P> {
    type Target = Extent<'c>;

    fn deref(&self) -> &Extent<'c> {
        &self.extent
    }
}

impl<P: Provider> fmt::Debug for ImportedRegion<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ImportedRegion").field(&self.extent.keys).finish()
    }
}
