//! Keeping a key's slot on the card for as long as a request that names it is in flight.

use core::mem::ManuallyDrop;
use core::ptr::NonNull;

use crate::Slot;
use crate::table::Lease;

/// For providers: keeps a [`Window`](crate::Window) or a [`FastRegion`](crate::FastRegion) from being
/// destroyed. Otherwise a request that is still queued would change whichever key took its place.
///
/// It is plain data, so that a queue can keep it in zeroed memory as an `Option`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
#[must_use = "the object lives until this is redeemed"]
pub struct Ticket(NonNull<Slot>);

impl Ticket {
    #[inline]
    pub(crate) fn new(lease: &Lease<'_>) -> Self {
        Self(ManuallyDrop::new(lease.clone()).slot.into())
    }

    /// Ends it, now that the card is done with its request.
    ///
    /// # Safety
    ///
    /// This is its only redemption, and its context is still borrowed. `invalidated` says that the
    /// request was the invalidation of the object's current key, and succeeded.
    pub unsafe fn redeem(self, invalidated: bool) {
        // SAFETY: the context borrows its slots, and the ticket stands for a counted lease.
        let lease = Lease { slot: unsafe { self.0.as_ref() } };
        if invalidated {
            lease.slot.view.set_invalidated(true);
        }
    }
}
