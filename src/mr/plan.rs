//! What a region is to be, the checks on that, and the two commands that make it so.

use super::extent::Keys;
use crate::abi::{RegMr, ReregFlags, ReregMr};
use crate::command::PrivateReply;
use crate::holdings::{Claim, Object};
use crate::memory::Span;
use crate::sys::Syscalls;
use crate::{Access, Context, Error, Provider};

/// What a region is to be.
#[derive(Clone, Copy)]
pub(crate) struct Plan {
    pub(crate) pd_handle: u32,
    pub(crate) span: Span,
    pub(crate) iova: u64,
    pub(crate) access: Access,
}

/// What the driver made of a [`Plan`].
pub(crate) struct Registered<P: Provider> {
    pub(crate) keys: Keys,
    pub(super) response: PrivateReply<P, RegMr>,
}

impl<P: Provider> Registered<P> {
    /// Makes it the object of `claim`.
    pub(super) fn held_by(self, claim: &mut Claim) -> Self {
        claim.object = Some(Object::Region(self.keys.handle));
        self
    }
}

/// Refuses what the kernel would refuse, and what it would let pass but should not.
#[inline]
pub(crate) fn check_request<P: Provider>(
    context: &Context<'_, P>,
    iova: u64,
    len: u64,
    access: Access,
) -> Result<(), Error> {
    if !access.is_valid() {
        return Err(Error::Invalid(
            "remote writes and atomics need LOCAL_WRITE, and unknown rights are refused",
        ));
    }
    // Linux refuses an empty range only if it starts on a page boundary.
    if len == 0 {
        return Err(Error::Invalid("a region cannot be empty"));
    }
    // Linux checks the CPU's address for this, but not the iova.
    if iova.checked_add(len).is_none() {
        return Err(Error::Invalid("the region wraps around the end of the address space"));
    }
    Error::check_limit("the size of a region", len, context.device().max_mr_size)
}

impl Plan {
    pub(super) fn check<P: Provider>(&self, context: &Context<'_, P>) -> Result<(), Error> {
        for start in [self.iova, self.span.address()] {
            check_request(context, start, self.span.len(), self.access)?;
        }
        if self.access.writes() && !self.span.writable {
            return Err(Error::ReadOnly);
        }
        let offset = |address: u64| address as usize & (context.backend().page_size() - 1);
        if offset(self.iova) != offset(self.span.address()) {
            return Err(Error::PageOffset { iova: self.iova, offset: offset(self.span.address()) });
        }
        Ok(())
    }

    pub(super) fn keys(&self, handle: u32, lkey: u32, rkey: u32) -> Keys {
        Keys { handle, lkey, rkey, iova: self.iova, len: self.span.len(), access: self.access }
    }
}

impl<P: Provider> Context<'_, P> {
    /// Sends `reg_mr`. The caller owns the new region.
    ///
    /// # Safety
    ///
    /// The plan's memory stays valid, and is treated as its rights demand, until the region ends.
    #[inline(always)]
    pub(crate) unsafe fn reg_mr(&self, plan: &Plan) -> Result<Registered<P>, Error> {
        let request = RegMr {
            start: plan.span.address(),
            length: plan.span.len(),
            hca_va: plan.iova,
            pd_handle: plan.pd_handle,
            access_flags: plan.access.bits(),
        };
        // SAFETY: the caller's contract.
        let (reply, response) =
            unsafe { self.execute_private(&request, &self.provider().region_request(plan.access)) }
                .map_err(|error| self.explain_pin_failure(error, request.length))?;
        Ok(Registered { keys: plan.keys(reply.mr_handle, reply.lkey, reply.rkey), response })
    }

    /// Sends `rereg_mr`.
    ///
    /// # Safety
    ///
    /// The caller owns the region, and keeps both its old and its new memory valid until the outcome
    /// is certain.
    pub(super) unsafe fn rereg_mr(
        &self,
        handle: u32,
        flags: ReregFlags,
        plan: &Plan,
    ) -> Result<Registered<P>, Error> {
        let request = ReregMr {
            mr_handle: handle,
            flags: flags.bits(),
            start: plan.span.address(),
            length: plan.span.len(),
            hca_va: plan.iova,
            pd_handle: plan.pd_handle,
            // Sent even when they do not change: some kernels choose how to pin from this field.
            access_flags: plan.access.bits(),
        };
        // SAFETY: the caller's contract.
        match unsafe {
            self.execute_private(&request, &self.provider().region_request(plan.access))
        } {
            Ok((reply, response)) => {
                Ok(Registered { keys: plan.keys(handle, reply.lkey, reply.rkey), response })
            }
            Err(error) if flags.contains(ReregFlags::TRANS) => {
                Err(self.explain_pin_failure(error, request.length))
            }
            Err(error) => Err(error),
        }
    }
}
