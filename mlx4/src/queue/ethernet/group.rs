//! Receive queues that share their steering rules, and the hash that picks among them.

use core::mem::ManuallyDrop;
use core::ops::{Deref, DerefMut};
use core::ptr::{self, NonNull};

use uverbs::sys::{PageRequest, Pages, Syscalls};
use uverbs::{Buffer, Error, Rejected};

use super::{Flow, FrameBuffer, Rule, RxQueue, Steering, Supply};
use crate::{Context, Pd, abi};

bitflags::bitflags! {
    /// The headers that the card hashes to pick a queue: both addresses, or both ports.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Hashed: u64 {
        /// IPv4 addresses.
        const IPV4 = abi::RX_HASH_SRC_IPV4 | abi::RX_HASH_DST_IPV4;
        /// IPv6 addresses.
        const IPV6 = abi::RX_HASH_SRC_IPV6 | abi::RX_HASH_DST_IPV6;
        /// TCP ports, after the addresses.
        const TCP = abi::RX_HASH_SRC_PORT_TCP | abi::RX_HASH_DST_PORT_TCP;
        /// UDP ports, after the addresses.
        const UDP = abi::RX_HASH_SRC_PORT_UDP | abi::RX_HASH_DST_PORT_UDP;
    }
}

/// What an [`RxGroup`] is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RxConfig {
    /// The port, from 1.
    pub port: u8,
    /// How many queues: a power of two, since the low bits of the hash index the card's table.
    pub queues: usize,
    /// The least number of receives in each ring.
    pub depth: u32,
    /// The least number of buffers for each receive. Together they must hold the longest frame.
    pub segments: u32,
    /// What to hash. A frame that has none of it goes to the first queue.
    pub hashed: Hashed,
    /// The key of the Toeplitz hash. Whoever knows it can aim every frame at one queue.
    pub key: [u8; 40],
    /// The NUMA node for the rings, such as the card's [`numa_node`](Syscalls::numa_node).
    pub node: Option<u16>,
}

impl RxConfig {
    /// The most queues of a group.
    pub const MAX_QUEUES: usize = 64;

    /// The key of Microsoft's RSS specification, which most drivers start with.
    pub const STANDARD_KEY: [u8; 40] = *b"\x6d\x5a\x56\xda\x25\x5b\x0e\xc2\x41\x67\
        \x25\x3d\x43\xa3\x8f\xb0\xd0\xca\x2b\xcb\xae\x7b\x30\xb4\x77\xcb\x2d\xa3\x80\x30\
        \xf2\x0c\x6a\x42\xb7\x3b\xbe\xac\x01\xfa";

    fn check<S: Syscalls>(&self, context: &Context<'_, S>) -> Result<(), Error> {
        context.require_ethernet(self.port)?;
        let refusal = if !self.queues.is_power_of_two() {
            "the number of receive queues must be a power of two"
        } else if self.depth == 0 || self.segments == 0 {
            "a receive queue needs a depth and a segment"
        } else if !self.hashed.is_empty() && !self.hashed.intersects(Hashed::IPV4 | Hashed::IPV6) {
            "ports are hashed only together with IPv4 or IPv6 addresses"
        } else {
            let (device, _) = context.device_ex()?;
            let queues =
                device.rss_caps.max_rwq_indirection_table_size.min(Self::MAX_QUEUES as u32);
            Error::check_limit("the number of receive queues", self.queues as u64, queues.into())?;
            Error::check_limit(
                "the receive depth",
                self.depth.into(),
                device.base.max_qp_wr.into(),
            )?;
            return Error::check_limit(
                "the number of segments",
                self.segments.into(),
                device.base.max_sge.into(),
            );
        };
        Err(Error::Invalid(refusal))
    }
}

impl Default for RxConfig {
    /// One queue of 512 frames on port 1, each in one buffer.
    fn default() -> Self {
        let (hashed, key) = (Hashed::all(), Self::STANDARD_KEY);
        Self { port: 1, queues: 1, depth: 512, segments: 1, hashed, key, node: None }
    }
}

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
