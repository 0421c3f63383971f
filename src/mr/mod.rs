//! Memory regions, one file for each way to make or change one.
//!
//! Each way makes a `Plan` and checks it, and ends in `plan`, which sends the command.

/// The hidden lines that give an example a `context` and a `pd` on the card model.
macro_rules! on_the_model {
    () => {
        "# use mlx4::*;
# let (card, mut slots) = (mlx4_sim::SimCard::open()?, [const { Slot::new() }; 8]);
# let context = Context::open(card.file()?, &mut slots)?;
# let pd = context.create_pd()?;"
    };
}
pub(crate) use on_the_model;

mod allocate;
mod change;
mod export;
mod extent;
mod fast;
mod import;
mod plan;
mod rebase;
mod register;
mod remote;
mod replace;
mod rereg;
mod shared;
mod token;
mod window;

use core::fmt;
use core::ops::{Deref, Range};

pub use allocate::Allocation;
pub use change::{Change, DeadRegion, ReregError, Reregistered};
pub(crate) use export::Identity;
pub use extent::Extent;
pub use fast::{FastRegion, FastRegistration};
pub use import::ImportedRegion;
pub(crate) use plan::{Plan, check_request};
pub use register::RegisterError;
pub use remote::RemoteRegion;
pub use token::Token;
pub use window::{Grant, Window, WindowType};

use crate::abi::RegMr;
use crate::command::PrivateReply;
use crate::memory::Span;
use crate::sys::Blocks;
use crate::{Access, Buffer, Errno, Error, Memory, Pd, Provider, Rejected};

/// Registered memory. Its keys, address and rights are those of its [`Extent`].
///
/// Dropping it deregisters it, and frees memory that the library allocated, as soon as its last
/// [`Buffer`] is gone too.
pub struct Region<'c, P: Provider> {
    extent: Extent<'c>,
    pd: Pd<'c, P>,
    span: Span,
    response: PrivateReply<P, RegMr>,
    blocks: Option<Blocks>,
    export: Option<export::Export>,
}

impl<'c, P: Provider> Region<'c, P> {
    /// Its protection domain.
    pub fn pd(&self) -> &Pd<'c, P> {
        &self.pd
    }

    /// The private data that the driver sent when the region was last registered or changed.
    pub fn response(&self) -> &PrivateReply<P, RegMr> {
        &self.response
    }

    /// Where the CPU finds the bytes.
    pub fn as_ptr(&self) -> core::ptr::NonNull<[u8]> {
        self.span.bytes
    }

    /// Hands out the bytes at `range` as a buffer, to post.
    ///
    /// Buffers are handed out front to back: `range` must lie after every range that was taken
    /// since the last time that none was out.
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// let mut region = pd.allocate(4096, Access::LOCAL_WRITE)?;
    /// let (mut request, reply) = (region.buffer(0..64)?, region.buffer(64..4096)?);
    /// request.set(b"ping")?;
    /// assert!(matches!(region.buffer(0..8), Err(Error::InUse(_))));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`]; [`Error::InUse`] if the range is not after those that were taken;
    /// [`Error::Invalid`] or [`Error::OverLimit`] for a size that no buffer can have.
    pub fn buffer(&mut self, range: Range<usize>) -> Result<Buffer<'c>, Error> {
        self.extent.buffer(range)
    }

    /// Copies out of the region, from `offset` on.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::InUse`] where buffers may be out.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        self.extent.copy_out(offset, into)
    }

    /// Copies into the region, from `offset` on.
    ///
    /// # Errors
    ///
    /// As for [`read`](Self::read), or [`Error::ReadOnly`].
    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
        self.extent.copy_in(offset, from)
    }

    /// Deregisters the region and hands back its memory.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a buffer is out, a window is bound or the region is exported, or a
    /// failed command. The region then still works, and the call can be repeated.
    pub fn deregister(mut self) -> Result<Memory<'c>, Rejected<Self>> {
        let context = self.pd.context;
        let released = self.check_idle().and_then(|()| self.extent.deregister(context));
        let released = released.map_err(|error| self.explain_refusal(error));
        released.map(|(memory, _)| memory).map_err(|error| Rejected { error, value: self })
    }

    /// Only the card knows whether a window is bound, and all that it says is "busy".
    fn explain_refusal(&self, error: Error) -> Error {
        if self.access().contains(Access::MW_BIND) && error.errno() == Some(Errno::EBUSY) {
            return Error::InUse("memory windows; unbind or destroy them first");
        }
        error
    }

    /// Gives up the right to change the region. It ends with the extent's last lease.
    pub(crate) fn into_extent(self) -> Extent<'c> {
        self.extent
    }

    /// Checks that nobody but this handle relies on the region staying as it is.
    fn check_idle(&self) -> Result<(), Error> {
        if self.export.is_some() {
            return Err(Error::InUse("importers; revoke the export first"));
        }
        self.extent.check_no_buffers()
    }

    /// Tells future buffers what the region is now.
    fn publish(&self) {
        self.extent.publish(self.pd.context.id(), Some(self.span));
    }
}

impl<'c, P: Provider> Deref for Region<'c, P> {
    type Target = Extent<'c>;

    fn deref(&self) -> &Extent<'c> {
        &self.extent
    }
}

impl<P: Provider> fmt::Debug for Region<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.extent.keys).finish()
    }
}
