//! Running commands on a context.

use super::{Command, Neutral, Private, PrivateReply, PrivateRequest};
use crate::sys::Syscalls;
use crate::{Context, Errno, Error, Provider};

/// Commands, for providers.
impl<P: Provider> Context<'_, P> {
    /// Runs a command that has no private data.
    ///
    /// # Errors
    ///
    /// [`Error::Command`] or [`Error::Inherited`].
    ///
    /// # Safety
    ///
    /// The caller owns the objects that the command changes, and allows what it does to memory.
    #[inline]
    pub unsafe fn execute<C: Neutral>(&self, request: &C) -> Result<C::Reply, Error> {
        // SAFETY: the driver copies no private data; the rest is the caller's contract.
        unsafe { self.channel.execute(request, &()) }.map(|(reply, ())| reply)
    }

    /// Runs a command whose request goes on with a list, in a multiple of 8 bytes.
    ///
    /// # Errors
    ///
    /// As for [`execute`](Self::execute).
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    pub unsafe fn execute_with_tail<C: Neutral>(
        &self,
        request: &C,
        tail: &[u8],
    ) -> Result<C::Reply, Error> {
        // SAFETY: the driver copies no private data; the rest is the caller's contract.
        unsafe { self.channel.execute_with_tail(request, tail) }
    }

    /// Runs a command with the private data that the provider declares for it.
    ///
    /// # Errors
    ///
    /// As for [`execute`](Self::execute).
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    #[inline]
    pub unsafe fn execute_private<C: Command>(
        &self,
        request: &C,
        private: &PrivateRequest<P, C>,
    ) -> Result<(C::Reply, PrivateReply<P, C>), Error>
    where
        P: Private<C>,
    {
        // SAFETY: `Private` vouches for the sizes; the rest is the caller's contract.
        unsafe { self.channel.execute(request, private) }
    }

    /// Runs a command that destroys an object. `Ok` says that the device has let go of the object's
    /// memory, through this command or because the device is gone.
    ///
    /// # Errors
    ///
    /// As for [`execute`](Self::execute). The object lives on, and the call can be repeated.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    #[inline]
    pub unsafe fn destroy<C: Neutral>(&self, request: &C) -> Result<(), Error> {
        // SAFETY: the caller's contract.
        match unsafe { self.execute(request) } {
            Err(error) if error.errno().is_none() || !self.backend().is_gone() => Err(error),
            _ => Ok(()),
        }
    }

    /// Adds the size and the limits to the failure of a command that had to pin `bytes`.
    #[cold]
    pub fn explain_pin_failure(&self, error: Error, bytes: u64) -> Error {
        let Error::Command { verb, mut fault } = error else { return error };
        // A backend that gives advice knows the cause. Linux gives one errno for several.
        let limited = fault.advice.is_none() && matches!(fault.errno, Errno::ENOMEM | Errno::EPERM);
        let limit = limited.then(|| self.backend().pin_limit()).flatten();
        if limited && fault.errno == Errno::ENOMEM && limit.is_none_or(|limit| bytes <= limit) {
            fault.advice = Some(P::OUT_OF_ENTRIES_ADVICE);
        }
        Error::Pin { verb, bytes, fault, limit }
    }
}
