//! Replacement: a change that either happens whole or not at all.

use super::change::Failure;
use super::{Change, Region, ReregError, Reregistered};
use crate::Provider;

impl<'c, P: Provider> Region<'c, P> {
    /// Registers what the region is to become, and only then deregisters what it was.
    ///
    /// The keys change, which revokes the old ones. For a moment both registrations count against
    /// the locked-memory limit. It works on drivers that lack [`reregister`](Self::reregister).
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// let region = pd.allocate(4096, Access::READ_WRITE)?;
    /// let key = region.rkey();
    /// let done = region.replace(Change::new().memory(context.allocate(8192)?))?;
    /// assert!(done.region.rkey() != key && done.released.is_some());
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`reregister`](Self::reregister). The region is unchanged unless a step fails and the
    /// command that would undo it fails too.
    pub fn replace(self, change: Change<'c, P>) -> Result<Reregistered<'c, P>, ReregError<'c, P>> {
        self.change(change, |pd, plan, holdings| {
            // SAFETY: the slot holds both the old memory and the new, and no buffer is out.
            unsafe { pd.pin(plan, &mut holdings.second) }
                .and_then(|registered| pd.context.settle(&mut holdings.main).map(|()| registered))
                .map_err(|error| Failure { error, intact: true })
        })
    }
}
