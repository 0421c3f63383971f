//! Re-registration: changing a region in place.

use super::change::Failure;
use super::{Change, Region, ReregError, Reregistered};
use crate::abi::ReregFlags;
use crate::holdings::Holdings;
use crate::{Error, Provider};

impl<'c, P: Provider> Region<'c, P> {
    /// Changes any of the region's protection domain, memory, iova and rights, with one command.
    ///
    /// The region is unusable during the call, so stop its traffic first. On mlx4 the keys stay the
    /// same: peers that hold one reach the new memory. Under Linux a new translation uses base pages,
    /// and a failure can kill the region. [`replace`](Self::replace) has none of these traits.
    ///
    /// ```
    #[doc = crate::mr::on_the_model!()]
    /// let region = pd.allocate(4096, Access::LOCAL_WRITE)?;
    /// let key = region.rkey();
    /// let region = region.reregister(Change::new().access(Access::READ_WRITE))?.region;
    /// assert_eq!((region.rkey(), region.access()), (key, Access::READ_WRITE));
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`Pd::register_at`](crate::Pd::register_at); [`Error::InUse`] while a buffer is out
    /// or the region is exported; [`Error::Invalid`] for a change that names nothing.
    pub fn reregister(
        self,
        change: Change<'c, P>,
    ) -> Result<Reregistered<'c, P>, ReregError<'c, P>> {
        let (context, old, flags) = (self.pd.context, self.extent.keys, change.flags());
        let pinned_writable = self.span.writable;
        self.change(change, |pd, plan, Holdings { main, second: new, .. }| {
            let refused = |error| Failure { error, intact: true };
            // Linux's mlx4 driver finds this out only after it has killed the region.
            if plan.access.writes() && !pinned_writable {
                return Err(refused(Error::Invalid(
                    "a read-only region cannot gain write access; replace it",
                )));
            }
            new.pd = Some(pd.hold());
            if new.backing.is_some() {
                new.mark = context.mark_for_fork(plan.span).map_err(refused)?;
            }
            // SAFETY: the slot holds both the old memory and the new, and no buffer is out.
            let registered =
                unsafe { context.rereg_mr(old.handle, flags, plan) }.map_err(|error| {
                    let survives = |errno| context.provider().survives_failed_rereg(errno);
                    Failure { error, intact: error.errno().is_none_or(survives) }
                })?;
            new.object = main.object.take();
            if new.backing.is_none() {
                new.mark = main.mark.take();
            }
            Ok(registered)
        })
        .map(|mut done| {
            done.region.blocks = done.region.blocks.filter(|_| !flags.contains(ReregFlags::TRANS));
            done
        })
    }
}
