//! Receive queues that share their steering rules, and the hash that picks among them.

use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use uverbs::sys::{PageRequest, Pages, Syscalls};
use uverbs::{Buffer, Error, Rejected};

use super::{Flow, Rule, RxConfig, RxQueue, Steering};
use crate::queue::ethernet::{FrameBuffer, Supply};
use crate::{Context, Pd};

/// Receive queues, over which the card spreads the frames that their rules take. It dereferences to
/// its [`RxQueue`]s, so `iter_mut` lends one to each thread. It gets no frame until it has a rule.
///
/// Dropping it destroys its rules and queues, and drops the buffers that are still posted.
pub struct RxGroup<'c, S: Syscalls, B = Buffer<'c>> {
    /// Its own, since the parts that it lends can be swapped for those of another context.
    context: &'c Context<'c, S>,
    steering: Steering<'c, S>,
    /// They lie in `pages`, so that their number is no part of the type.
    queues: NonNull<[RxQueue<'c, S, B>]>,
    pages: ManuallyDrop<Pages>,
}

// SAFETY: it owns its queues, as a box would.
unsafe impl<S: Syscalls, B: Send> Send for RxGroup<'_, S, B> {}

impl<'c, S: Syscalls, B: FrameBuffer> RxGroup<'c, S, B> {
    /// Creates the queues, and fills their rings as far as `supply` allows.
    ///
    /// The queues of a group need consecutive numbers, so of two threads that create groups on one
    /// context at the same time, one may fail and have to try again. If a creation fails and cannot
    /// be undone either, its block of numbers stays open, and the context gets no further group of
    /// several queues until [`Context::sweep`] succeeds.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`] for `config`, [`Error::Post`] if the card may not
    /// write the buffers, or a failed allocation or command. A port in InfiniBand mode and a missing
    /// `CAP_NET_RAW` are each named with their fix.
    pub fn new(
        pd: &Pd<'c, S>,
        config: &RxConfig,
        supply: &mut impl Supply<B>,
    ) -> Result<Self, Error> {
        let context = pd.context();
        config.check(context)?;
        let len = config.queues * size_of::<RxQueue<'c, S, B>>();
        let pages =
            context.allocate_pages(&PageRequest { node: config.node, ..PageRequest::new(len) })?;
        let first = pages.bytes.cast::<RxQueue<'c, S, B>>();
        let mut group = Self {
            context,
            steering: Steering::new(pd, config.port),
            queues: NonNull::slice_from_raw_parts(first, 0),
            pages: ManuallyDrop::new(pages),
        };
        let mut handles = [0; RxConfig::MAX_QUEUES];
        for (index, handle) in handles.iter_mut().enumerate().take(config.queues) {
            let log_range = if index == 0 { config.queues.trailing_zeros() as u8 } else { 0 };
            let queue;
            (queue, *handle) = RxQueue::new(pd, config, log_range)?;
            // SAFETY: the pages have room for every queue, and this place is the next.
            unsafe { first.add(index).write(queue) };
            group.queues = NonNull::slice_from_raw_parts(first, index + 1);
        }
        // SAFETY: they are the work queues of this group.
        unsafe { group.steering.spread_over(pd, &handles, config) }?;
        if let Err(error) = group.iter_mut().try_for_each(|queue| queue.refill(supply)) {
            // If this fails too, the drop tries once more.
            let _ = group.destroy(supply);
            return Err(error.into());
        }
        Ok(group)
    }

    /// See [`Steering::steer`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn steer(&mut self, rule: impl Into<Rule>) -> Result<Flow, Error> {
        self.steering.steer(rule)
    }

    /// See [`Steering::unsteer`].
    ///
    /// # Errors
    ///
    /// As there.
    pub fn unsteer(&mut self, flow: Flow) -> Result<(), Error> {
        self.steering.unsteer(flow)
    }

    /// Lends the rules apart from the queues, to change them while other threads receive.
    pub fn split(&mut self) -> (&mut Steering<'c, S>, &mut [RxQueue<'c, S, B>]) {
        // SAFETY: the group owns the queues, and is borrowed exclusively.
        (&mut self.steering, unsafe { self.queues.as_mut() })
    }

    /// Destroys it now, gives its buffers to `supply`, and says whether that worked; a drop does not.
    ///
    /// # Errors
    ///
    /// A failed command. It then keeps what the card may still use, and the call can be repeated.
    #[allow(clippy::result_large_err, reason = "there is no heap to box it in")]
    pub fn destroy(mut self, supply: &mut impl Supply<B>) -> Result<(), Rejected<Self>> {
        let mut close = || {
            self.steering.close()?;
            while let Some(last) = self.last_mut() {
                // SAFETY: a queue that is closed leaves the group at once.
                unsafe { last.rings.close(|buffer| supply.give(buffer)) }?;
                self.queues = NonNull::slice_from_raw_parts(self.queues.cast(), self.len() - 1);
            }
            Ok(())
        };
        close().map_err(|error| Rejected { error, value: self })
    }
}

impl<'c, S: Syscalls, B> Deref for RxGroup<'c, S, B> {
    type Target = [RxQueue<'c, S, B>];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the group owns the queues.
        unsafe { self.queues.as_ref() }
    }
}

impl<S: Syscalls, B> DerefMut for RxGroup<'_, S, B> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: the group owns the queues, and is borrowed exclusively.
        unsafe { self.queues.as_mut() }
    }
}

impl<S: Syscalls, B> Drop for RxGroup<'_, S, B> {
    fn drop(&mut self) {
        let context = self.context;
        // A forked child does not have the pages.
        if context.is_inherited() {
            return;
        }
        self.steering.retire();
        // SAFETY: this is the last use of the queues, and of their pages, which the card never had.
        unsafe {
            ptr::drop_in_place(self.queues.as_ptr());
            context.backend().free(ManuallyDrop::take(&mut self.pages));
        }
    }
}
