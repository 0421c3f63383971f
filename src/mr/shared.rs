//! Exported regions whose bytes importers can also reach with the CPU.

use super::{ImportedRegion, Region, Token};
use crate::memory::Backing;
use crate::sys::{Descriptor, SharedBytes, Syscalls};
use crate::{Context, Error, Provider};

impl<P: Provider> Region<'_, P> {
    /// What [`Context::import_shared`] needs besides the token, once a [shared](crate::Allocation::shared)
    /// region is exported. Under Linux it is a file, to pass on as the context's own is. The native
    /// backend needs none.
    pub fn descriptor(&self) -> Option<Descriptor<'_>> {
        // SAFETY: it is closed with the region's memory, which cannot change while it is borrowed.
        Some(unsafe { Descriptor::borrow_raw(self.export?.descriptor?) })
    }
}

impl<P: Provider> Context<'_, P> {
    /// As [`import_region`](Self::import_region), and maps the bytes, which can then be copied in and
    /// out. `descriptor` is the exporter's [`Region::descriptor`]; it can be closed afterwards.
    ///
    /// The mapping and the keys go on working after the exporter has exited or was killed.
    ///
    /// # Errors
    ///
    /// As there; [`Error::Invalid`] if the region is not shared or the descriptor is another's;
    /// or [`Error::System`].
    pub fn import_shared(
        &self,
        token: &Token,
        descriptor: Option<Descriptor<'_>>,
    ) -> Result<ImportedRegion<'_, P>, Error> {
        let mut region = self.import_region(token)?;
        let place = token.body.place;
        if place.id == 0 {
            return Err(Error::Invalid("the region's memory was not allocated as shared"));
        }
        let wanted = SharedBytes {
            id: place.id.get(),
            offset: place.offset.get() as usize,
            len: region.len(),
        };
        // SAFETY: the import has shown that the export still stands, and so keeps its memory.
        let backing = Backing::Allocated(unsafe { self.backend().attach(wanted, descriptor) }?);
        let extent = &mut region.extent;
        extent.publish(self.id(), Some(backing.span()));
        extent.view().set_copy_only(true);
        extent.lease.update(|holdings| holdings.main.backing = Some(backing));
        Ok(region)
    }
}
