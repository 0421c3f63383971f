//! Registration.

use super::Region;
use super::extent::Extent;
use super::plan::{Plan, Registered};
use crate::holdings::Claim;
use crate::{Access, Error, Memory, Pd, Provider, Rejected};

/// A failed registration, with the memory that it was given.
///
/// The memory is `None` in one case: a rebase failed halfway and could not be undone. The context
/// then keeps it from reuse until [`Context::sweep`](crate::Context::sweep) succeeds.
pub type RegisterError<'c> = Rejected<Option<Memory<'c>>>;

impl<'c, P: Provider> Pd<'c, P> {
    /// Registers `memory`. The card knows it by the CPU's address.
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// let mut memory = context.allocate(4096)?; // or a `&'static mut [u8]`
    /// memory.bytes_mut()?.fill(7);
    /// let region = pd.register(memory, Access::READ_WRITE)?;
    /// assert_eq!(region.remote().len(), 4096);
    ///
    /// let memory = region.deregister()?;
    /// assert_eq!(memory.bytes()[0], 7);
    /// # Ok::<(), Error>(())
    /// ```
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
    /// As for [`Context::reg_mr`](crate::Context::reg_mr).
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
