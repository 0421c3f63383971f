//! Registration.

use super::Region;
use super::extent::{Extent, Keys};
use crate::abi::RegMr;
use crate::command::PrivateReply;
use crate::holdings::{Claim, Object};
use crate::memory::Span;
use crate::sys::{ForkMark, Syscalls};
use crate::{Access, Context, Error, Memory, Pd, Provider, Rejected};

/// A failed registration, with the memory that it was given.
///
/// The memory is `None` in one case: a rebase failed halfway and could not be undone. The context
/// then keeps it from reuse until [`Context::sweep`] succeeds.
pub type RegisterError<'c> = Rejected<Option<Memory<'c>>>;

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
    #[inline]
    pub(crate) fn mark_for_fork(&self, span: Span) -> Result<Option<ForkMark>, Error> {
        match span.addresses() {
            Some(addresses) if !span.allocated => self.backend().mark_for_fork(addresses),
            _ => Ok(None),
        }
    }

    /// # Safety
    ///
    /// As for [`Syscalls::unmark`].
    #[inline]
    pub(crate) unsafe fn unmark(&self, mark: Option<ForkMark>) {
        if let Some(mark) = mark {
            // SAFETY: the caller's contract.
            unsafe { self.backend().unmark(mark) };
        }
    }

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
}

impl<'c, P: Provider> Pd<'c, P> {
    /// Registers `memory`. The card knows it by the CPU's address.
    ///
    /// # Errors
    ///
    /// Before any system call: [`Error::Invalid`], [`Error::ReadOnly`], [`Error::ForeignObject`] or
    /// [`Error::TableFull`]. After: [`Error::PartialPage`], or [`Error::Pin`] with the limit to raise.
    pub fn register(
        &self,
        memory: impl Into<Memory<'c>>,
        access: Access,
    ) -> Result<Region<'c, P>, RegisterError<'c>> {
        self.register_memory(memory.into(), access, None)
    }

    pub(super) fn register_memory(
        &self,
        memory: Memory<'c>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Region<'c, P>, RegisterError<'c>> {
        let (context, span) = (self.context, memory.span());
        let plan =
            Plan { pd_handle: self.handle, span, iova: iova.unwrap_or(span.address()), access };
        let checked = memory.check_context(context).and_then(|()| plan.check(context));
        let mut lease = match checked.and_then(|()| context.lease()) {
            Ok(lease) => lease,
            Err(error) => return Err(Rejected { error, value: Some(memory) }),
        };
        let Registered { keys, response } = lease.update(|holdings| {
            let claim = &mut holdings.main;
            claim.backing = Some(memory.into_backing());
            // SAFETY: the claim holds the memory.
            unsafe { self.pin(&plan, claim) }.map_err(|error| {
                let freed = context.settle(claim).ok().and_then(|()| claim.backing.take());
                Rejected { error, value: freed.map(|backing| Memory::adopt(backing, context)) }
            })
        })?;
        let extent = Extent::new(lease, keys);
        let region =
            Region { extent, pd: self.share(), span, response, blocks: None, export: None };
        region.publish();
        Ok(region)
    }

    /// Carries out a checked plan. On failure, `claim` has whatever must be undone.
    ///
    /// # Safety
    ///
    /// As for [`Context::reg_mr`].
    pub(super) unsafe fn pin(
        &self,
        plan: &Plan,
        claim: &mut Claim,
    ) -> Result<Registered<P>, Error> {
        claim.pd = Some(self.hold());
        claim.mark = self.context.mark_for_fork(plan.span)?;
        // SAFETY: the caller's contract.
        unsafe { self.context.reg_mr_at_any_iova(plan, claim) }
    }
}
