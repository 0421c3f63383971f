//! What re-registration and replacement share: the request, the outcomes, and who keeps which memory.

use core::{fmt, mem};

use super::Region;
use super::extent::Extent;
use super::plan::{Plan, Registered};
use crate::abi::ReregFlags;
use crate::holdings::{Claim, Holdings};
use crate::{Access, Context, Error, Memory, Pd, Provider, Rejected};

/// What to change about a region. Whatever is not named stays.
#[must_use]
pub struct Change<'c, P: Provider> {
    pd: Option<Pd<'c, P>>,
    memory: Option<Memory<'c>>,
    iova: Option<u64>,
    access: Option<Access>,
}

impl<'c, P: Provider> Change<'c, P> {
    /// No change yet.
    pub const fn new() -> Self {
        Self { pd: None, memory: None, iova: None, access: None }
    }

    /// Moves the region to another protection domain.
    pub fn pd(self, pd: &Pd<'c, P>) -> Self {
        Self { pd: Some(pd.share()), ..self }
    }

    /// Puts other memory behind the region. A region that was rebased keeps its iova; any other
    /// takes the address of the new memory.
    pub fn memory(self, memory: impl Into<Memory<'c>>) -> Self {
        Self { memory: Some(memory.into()), ..self }
    }

    /// Rebases the region. Any iova will do that has the memory's offset within its page.
    pub fn iova(self, iova: u64) -> Self {
        Self { iova: Some(iova), ..self }
    }

    /// Replaces the region's rights.
    pub fn access(self, access: Access) -> Self {
        Self { access: Some(access), ..self }
    }

    pub(super) fn flags(&self) -> ReregFlags {
        let mut flags = ReregFlags::empty();
        flags.set(ReregFlags::PD, self.pd.is_some());
        flags.set(ReregFlags::TRANS, self.memory.is_some() || self.iova.is_some());
        flags.set(ReregFlags::ACCESS, self.access.is_some());
        flags
    }
}

impl<P: Provider> Default for Change<'_, P> {
    fn default() -> Self {
        Self::new()
    }
}

/// A region after a change.
pub struct Reregistered<'c, P: Provider> {
    /// The region, whose keys may be new.
    pub region: Region<'c, P>,
    /// The memory that it had, if it was given other memory.
    pub released: Option<Memory<'c>>,
}

/// A change that failed. `?` turns it into its [`Error`], dropping the region.
pub enum ReregError<'c, P: Provider> {
    /// The region is as it was.
    Unchanged {
        /// Why.
        error: Error,
        /// The region, which still works.
        region: Region<'c, P>,
        /// The memory that it was to get.
        offered: Option<Memory<'c>>,
    },
    /// The region may be half changed, and can only be deregistered.
    Dead {
        /// Why.
        error: Error,
        /// What is left of it.
        region: DeadRegion<'c, P>,
    },
}

impl<P: Provider> ReregError<'_, P> {
    /// Why the change failed.
    pub fn error(&self) -> Error {
        match self {
            Self::Unchanged { error, .. } | Self::Dead { error, .. } => *error,
        }
    }
}

impl<P: Provider> From<ReregError<'_, P>> for Error {
    fn from(failure: ReregError<'_, P>) -> Self {
        failure.error()
    }
}

impl<P: Provider> fmt::Display for ReregError<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = if matches!(self, Self::Dead { .. }) { "dead" } else { "unchanged" };
        write!(f, "{}; the region is {state}", self.error())
    }
}

impl<P: Provider> fmt::Debug for ReregError<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl<P: Provider> core::error::Error for ReregError<'_, P> {}

/// A region that a failed change left unusable. Nothing tells which memory the card can still
/// reach, so it keeps both the old and the new until it is deregistered or dropped.
pub struct DeadRegion<'c, P: Provider> {
    context: &'c Context<'c, P>,
    extent: Extent<'c>,
}

impl<'c, P: Provider> DeadRegion<'c, P> {
    /// Deregisters it. Hands back the memory that it had, and the memory that it was to get.
    ///
    /// # Errors
    ///
    /// A failed command, which can be repeated.
    pub fn deregister(mut self) -> Result<(Memory<'c>, Option<Memory<'c>>), Rejected<Self>> {
        self.extent.deregister(self.context).map_err(|error| Rejected { error, value: self })
    }
}

/// A change that failed, and whether the region is certain to be as it was.
pub(super) struct Failure {
    pub(super) error: Error,
    pub(super) intact: bool,
}

impl<'c, P: Provider> Region<'c, P> {
    /// Runs a change. `carry_out` builds the new region in the slot's second claim, which already has
    /// the new memory if there is any. Whichever claim loses is then settled.
    pub(super) fn change(
        mut self,
        change: Change<'c, P>,
        carry_out: impl FnOnce(&Pd<'c, P>, &Plan, &mut Holdings) -> Result<Registered<P>, Failure>,
    ) -> Result<Reregistered<'c, P>, ReregError<'c, P>> {
        let context = self.pd.context;
        let plan = match self.plan(&change) {
            Ok(plan) => plan,
            Err(error) => {
                return Err(ReregError::Unchanged { error, region: self, offered: change.memory });
            }
        };
        let pd = change.pd.unwrap_or_else(|| self.pd.share());
        let (outcome, loser) = self.extent.lease.update(|holdings| {
            holdings.second.backing = change.memory.map(Memory::into_backing);
            let outcome = carry_out(&pd, &plan, holdings);
            if outcome.is_ok() {
                let Holdings { main, second, .. } = holdings;
                second.backing = second.backing.take().or_else(|| main.backing.take());
                mem::swap(main, second);
            }
            let decided = !matches!(outcome, Err(Failure { intact: false, .. }));
            let settled = decided && context.settle(&mut holdings.second).is_ok();
            (outcome, settled.then(|| mem::take(&mut holdings.second)))
        });
        let memory = |claim: Claim| claim.backing.map(|backing| Memory::adopt(backing, context));
        match (outcome, loser) {
            (Ok(Registered { keys, response }), loser) => {
                let released = loser.and_then(memory);
                let blocks = self.blocks.filter(|_| released.is_none());
                let extent = Extent::new(self.extent.lease, keys);
                let region = Region { extent, pd, span: plan.span, response, blocks, export: None };
                region.publish();
                Ok(Reregistered { region, released })
            }
            (Err(Failure { error, .. }), Some(loser)) => {
                let error = self.explain_refusal(error);
                Err(ReregError::Unchanged { error, region: self, offered: memory(loser) })
            }
            (Err(Failure { error, .. }), None) => {
                Err(ReregError::Dead { error, region: DeadRegion { context, extent: self.extent } })
            }
        }
    }

    fn plan(&self, change: &Change<'c, P>) -> Result<Plan, Error> {
        let context = self.pd.context;
        if context.is_inherited() {
            return Err(Error::Inherited);
        }
        self.check_idle()?;
        if change.flags().is_empty() {
            return Err(Error::Invalid("the change names nothing"));
        }
        let pd = change.pd.as_ref().unwrap_or(&self.pd);
        pd.check_context(context)?;
        change.memory.as_ref().map_or(Ok(()), |memory| memory.check_context(context))?;
        let span = change.memory.as_ref().map_or(self.span, Memory::span);
        let rebased = Some(self.iova()).filter(|&iova| iova != self.span.address());
        let plan = Plan {
            pd_handle: pd.handle,
            span,
            iova: change.iova.or(rebased).unwrap_or(span.address()),
            access: change.access.unwrap_or(self.access()),
        };
        plan.check(context).map(|()| plan)
    }
}
