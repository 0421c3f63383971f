//! Regions that the card knows by another address than the CPU does.
//!
//! Linux's mlx4 driver picks a region's page size from the CPU's address, but the card finds the
//! offset into that page in the iova. Unless the two agree in every bit below the page size, the
//! registration succeeds and the card reads and writes the wrong bytes. User space cannot see the
//! page size, so an iova goes to `reg_mr` only if it agrees in all the bits that could matter.

use super::plan::{Plan, Registered};
use super::{Region, RegisterError};
use crate::abi::ReregFlags;
use crate::holdings::Claim;
use crate::sys::{Placement, Syscalls};
use crate::{Access, Context, Error, Memory, Pd, Provider};

impl<'c, P: Provider> Pd<'c, P> {
    /// Registers `memory` so that the card, and so every peer, knows its first byte as `iova`.
    ///
    /// Any iova will do that has the memory's offset within its page; zero does for memory that
    /// starts on a page boundary. Where the driver needs it, this takes a second command and costs
    /// the region its huge pages; [`Allocation::iova`](crate::Allocation::iova) does neither.
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// let region = pd.register_at(context.allocate(4096)?, Access::READ_WRITE, 0)?;
    /// assert_eq!(region.remote().at(100)?.iova(), 100);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`register`](Self::register), or [`Error::PageOffset`] before any system call.
    pub fn register_at(
        &self,
        memory: impl Into<Memory<'c>>,
        access: Access,
        iova: u64,
    ) -> Result<Region<'c, P>, RegisterError<'c>> {
        self.register_memory(memory.into(), access, Some(iova))
    }
}

impl<P: Provider> Context<'_, P> {
    /// # Safety
    ///
    /// As for [`reg_mr`](Self::reg_mr).
    pub(super) unsafe fn reg_mr_at_any_iova(
        &self,
        plan: &Plan,
        claim: &mut Claim,
    ) -> Result<Registered<P>, Error> {
        let address = plan.span.address();
        let agrees = |modulus: u64| (plan.iova ^ address) & modulus.wrapping_sub(1) == 0;
        let is_direct = self.provider().iova_modulus().is_none_or(agrees);
        let first = Plan { iova: if is_direct { plan.iova } else { address }, ..*plan };
        // SAFETY: the caller's contract, and each command is one that translates correctly.
        unsafe {
            let registered = self.reg_mr(&first)?.held_by(claim);
            if is_direct {
                return Ok(registered);
            }
            self.rereg_mr(registered.keys.handle, ReregFlags::TRANS, plan)
        }
    }

    /// Where memory must lie to be registered at `iova` in one command.
    pub(super) fn placement_for(&self, iova: u64) -> Placement {
        let page_size = self.backend().page_size() as u64;
        Placement::Congruent { iova, modulus: self.provider().iova_modulus().unwrap_or(page_size) }
    }
}
