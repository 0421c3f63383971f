//! What the provider-neutral cases need from a provider.

use uverbs::abi::ReregFlags;
use uverbs::sys::Syscalls;
use uverbs::{Buffer, Error, Pd, Provider, RemoteRegion, WorkStatus};

use crate::Outcome;

/// A provider, on any backend. The suite puts a probe in front of the one that it is given.
pub trait Driver {
    /// The provider on backend `S`.
    type Provider<S: Syscalls>: Testable<Backend = S>;
}

/// A provider that can move bytes for the suite.
pub trait Testable: Provider {
    /// What its kernel driver can change in place. It must refuse the rest with `EOPNOTSUPP`.
    const REREGISTERS: ReregFlags;

    /// What a write may fail with when its source has a bad local key.
    const BAD_SOURCE_STATUSES: &[WorkStatus] = &[WorkStatus::LocalProtection];

    /// Lends `steps` two reliable queue pairs of `pd` that are connected to each other.
    ///
    /// # Errors
    ///
    /// A failure to set them up, or that of `steps`.
    fn with_link<'c>(
        pd: &Pd<'c, Self>,
        steps: &mut dyn FnMut(&mut dyn Link<'c>) -> Outcome,
    ) -> Outcome;
}

/// A connection that carries out one request at a time. It drops each buffer when it is done.
pub trait Link<'c> {
    /// Runs an RDMA write.
    ///
    /// # Errors
    ///
    /// [`Error::Work`] with the completion's status, or a failure to post or to wait.
    fn write(&mut self, from: Buffer<'c>, to: &RemoteRegion) -> Result<(), Error>;

    /// Runs an RDMA read.
    ///
    /// # Errors
    ///
    /// As for [`write`](Self::write).
    fn read(&mut self, into: Buffer<'c>, from: &RemoteRegion) -> Result<(), Error>;
}
