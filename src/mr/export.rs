//! Exporting a region to other users of the same open file.
//!
//! The kernel reuses handles and keys, counts no references, and gives a file no name. So an export
//! leaves markers that an importer can query: regions of one byte at a random iova, in a protection
//! domain that no queue pair has. One marker identifies the file, and one each export.

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::plan::Plan;
use super::token::Body;
use super::{Region, Token};
use crate::command::Channel;
use crate::holdings::{Claim, Holdings, Object};
use crate::memory::{Backing, Span};
use crate::sys::{PageRequest, Pages, Syscalls};
use crate::{Access, Context, Errno, Error, Provider};

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Marker {
    handle: U32,
    iova: U64,
}

impl Marker {
    pub(super) fn is_in<S: Syscalls>(self, channel: &Channel<S>) -> Result<bool, Error> {
        match channel.query_mr(self.handle.get()) {
            Ok(found) => Ok(found.iova == self.iova.get() && found.length == 1),
            // The handle is unused, or names an object of another type.
            Err(error) if matches!(error.errno(), Some(Errno::ENOENT | Errno::EINVAL)) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

/// Where a region lies in a shared mapping; zeros if it is in none.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Place {
    pub(super) id: U64,
    pub(super) offset: U64,
}

/// What a region remembers of its export.
#[derive(Clone, Copy)]
pub(super) struct Export {
    marker: Marker,
    place: Place,
    pub(super) descriptor: Option<u32>,
}

impl Export {
    fn new(marker: Marker, memory: Option<&Backing>) -> Self {
        let Some(Backing::Allocated(Pages { bytes, mapping, shared: Some(shared), .. })) = memory
        else {
            return Self { marker, place: Place::default(), descriptor: None };
        };
        let offset = (bytes.addr().get() - mapping.addr().get()) as u64;
        let place = Place { id: shared.id.into(), offset: offset.into() };
        Self { marker, place, descriptor: shared.descriptor }
    }
}

/// A file's own marker, and what further markers are made from.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    marker: Marker,
    pd_handle: u32,
    byte: Span,
}

impl<P: Provider> Context<'_, P> {
    fn identity(&self) -> Result<Identity, Error> {
        if let Some(identity) = *self.identity.lock() {
            return Ok(identity);
        }
        self.lease()?.update(|Holdings { main, second, exported }| {
            let (pd_handle, _) = self.alloc_pd()?;
            second.object = Some(Object::Pd(pd_handle));
            let byte = main
                .backing
                .insert(Backing::Allocated(self.allocate_pages(&PageRequest::new(1))?))
                .span();
            let ours =
                Identity { marker: self.plant_marker(pd_handle, byte, main)?, pd_handle, byte };
            // If another thread was quicker, ours ends with this lease.
            let winner = *self.identity.lock().get_or_insert(ours);
            *exported = winner.marker == ours.marker;
            Ok(winner)
        })
    }

    fn plant_marker(&self, pd_handle: u32, byte: Span, claim: &mut Claim) -> Result<Marker, Error> {
        let page_mask = self.backend().page_size() as u64 - 1;
        // The low bits are folded in, since a backend's numbers may differ only there.
        let nonce = self.backend().nonce()?;
        let iova = (nonce ^ (nonce << page_mask.count_ones())) & !page_mask & (u64::MAX >> 1);
        // SAFETY: nothing can reach a region that has no rights, in a domain that has no queue pair.
        let marker =
            unsafe { self.reg_mr(&Plan { pd_handle, span: byte, iova, access: Access::empty() }) }?
                .held_by(claim);
        Ok(Marker { handle: marker.keys.handle.into(), iova: iova.into() })
    }
}

impl<P: Provider> Region<'_, P> {
    /// Lets other users of the context's open file [import](Context::import_region) the region.
    ///
    /// Importers can write it, so from now on its bytes can only be copied in and out. It can no
    /// longer be changed or deregistered, and it and its protection domain outlive their handles:
    /// they end with the file's last close, unless the export is [revoked](Self::revoke).
    ///
    /// Each export pins one more page, and a context's first takes one more slot. Calling it again
    /// gives the same token.
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// # use mlx4::sys::Syscalls;
    /// let mut region = pd.allocate(4096, Access::LOCAL_WRITE)?;
    /// let (token, file) = (region.export()?, context.backend().share()?);
    ///
    /// let mut slots = [const { Slot::new() }; 2];
    /// let importer = Context::import(file, &token, &mut slots)?;
    /// assert_eq!(importer.import_region(&token)?.lkey(), region.lkey());
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a buffer is out, [`Error::TableFull`], or a failed command.
    pub fn export(&mut self) -> Result<Token, Error> {
        let context = self.pd.context;
        if context.is_inherited() {
            return Err(Error::Inherited);
        }
        if self.export.is_none() {
            self.extent.check_no_buffers()?;
        }
        let identity = context.identity()?;
        let export = match self.export {
            Some(export) => export,
            None => self.extent.lease.update(|holdings| {
                let marker =
                    context.plant_marker(identity.pd_handle, identity.byte, &mut holdings.second);
                holdings.exported = marker.is_ok();
                marker.map(|marker| Export::new(marker, holdings.main.backing.as_ref()))
            })?,
        };
        self.export = Some(export);
        self.extent.view().set_copy_only(true);
        let (markers, pd) = ([identity.marker, export.marker], &self.pd);
        let keys = &self.extent.keys;
        Ok(Body::new(markers, keys, export.place, pd.handle, context.response(), &pd.response)
            .seal())
    }

    /// Ends the export, if there is one. Its token is refused from now on, and the region is an
    /// ordinary one again.
    ///
    /// # Errors
    ///
    /// A failed command; the region is then still exported.
    ///
    /// # Safety
    ///
    /// No import is under way, and every importer has dropped the region, its buffers and its
    /// protection domain, and has no request in flight with its keys. The kernel cannot tell, and
    /// will give the same handles and keys to other objects.
    pub unsafe fn revoke(&mut self) -> Result<(), Error> {
        let context = self.pd.context;
        self.extent.lease.update(|holdings| {
            context.settle(&mut holdings.second).map(|()| holdings.exported = false)
        })?;
        self.export = None;
        self.extent.view().set_copy_only(self.access().lets_peers_write());
        Ok(())
    }
}
