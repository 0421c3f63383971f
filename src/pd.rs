//! Protection domains.

use core::fmt;

use zerocopy::FromZeros;

use crate::abi::AllocPd;
use crate::command::PrivateReply;
use crate::holdings::Object;
use crate::table::{Hold, Lease};
use crate::{Context, Error, Provider, Rejected};

/// A protection domain: a queue pair reaches only the regions of its own.
///
/// Regions are made from it with [`register`](Self::register) and [`allocate`](Self::allocate).
/// If it is dropped first, it lives on until the last of its regions and queue pairs ends.
pub struct Pd<'c, P: Provider> {
    pub(crate) context: &'c Context<'c, P>,
    pub(crate) lease: Lease<'c>,
    pub(crate) handle: u32,
    pub(crate) response: PrivateReply<P, AllocPd>,
}

impl<P: Provider> Context<'_, P> {
    /// Creates a protection domain.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`], or a failed command.
    pub fn create_pd(&self) -> Result<Pd<'_, P>, Error> {
        let mut lease = self.lease()?;
        let (handle, response) = self.alloc_pd()?;
        lease.update(|holdings| holdings.main.object = Some(Object::Pd(handle)));
        Ok(Pd { context: self, lease, handle, response })
    }

    pub(crate) fn alloc_pd(&self) -> Result<(u32, PrivateReply<P, AllocPd>), Error> {
        // SAFETY: a new protection domain touches no memory.
        let (reply, response) =
            unsafe { self.execute_private(&AllocPd {}, &FromZeros::new_zeroed()) }?;
        Ok((reply.pd_handle, response))
    }
}

impl<'c, P: Provider> Pd<'c, P> {
    /// The context that it belongs to.
    pub fn context(&self) -> &'c Context<'c, P> {
        self.context
    }

    /// Its handle within the open file.
    pub fn handle(&self) -> u32 {
        self.handle
    }

    /// The private data that the driver sent when it was created.
    pub fn response(&self) -> &PrivateReply<P, AllocPd> {
        &self.response
    }

    /// Keeps it alive for a provider's object.
    pub fn hold(&self) -> Hold {
        self.lease.hold()
    }

    /// Checks that it belongs to `context`.
    ///
    /// # Errors
    ///
    /// [`Error::ForeignObject`].
    pub fn check_context(&self, context: &Context<'_, P>) -> Result<(), Error> {
        if self.context.id() == context.id() { Ok(()) } else { Err(Error::ForeignObject) }
    }

    /// Another handle on the same domain, for a region to keep.
    pub(crate) fn share(&self) -> Self {
        Self { lease: self.lease.clone(), ..*self }
    }

    /// Destroys it now, and says whether that worked; a drop does not.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while it has regions or queue pairs, or a failed command. It then still
    /// works, and the call can be repeated.
    pub fn destroy(mut self) -> Result<(), Rejected<Self>> {
        let destroyed = self.context.destroy_now(&mut self.lease, "regions or queue pairs");
        destroyed.map_err(|error| Rejected { error, value: self })
    }
}

impl<P: Provider> fmt::Debug for Pd<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pd").field("handle", &self.handle).finish_non_exhaustive()
    }
}
