//! Fast registration: a key slot that work requests point at new memory.

use core::fmt;
use core::ops::Range;

use super::extent::{Extent, Keys};
use super::plan::Plan;
use super::window::next_key;
use crate::holdings::Object;
use crate::sys::{FastPages, PageList, Syscalls};
use crate::{
    Access, Buffer, Context, Error, Memory, Pd, PostError, Provider, Rejected, RemoteRegion, Ticket,
};

/// A region whose memory and key change with no firmware command. Only the native backend has them.
///
/// Each use is a cycle: [`stage`](Self::stage) memory, post the registration, post the invalidation,
/// and after its completion [`release`](Self::release) the memory.
///
/// Dropping it deregisters it, once no buffer is out and no request for it is in flight.
pub struct FastRegion<'c, P: Provider> {
    context: &'c Context<'c, P>,
    /// Its keys are those that were last staged.
    extent: Extent<'c>,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    Empty,
    /// The card has not heard of the memory, and still knows the slot by `old_key`.
    Staged {
        list: PageList,
        old_key: u32,
    },
    /// Its registration was posted on the queue pair with this number.
    Posted {
        qp: u32,
    },
}

/// For providers: what the request that registers a [`FastRegion`] says.
#[derive(Clone, Copy, Debug)]
pub struct FastRegistration {
    /// The new key, and the range that it is to cover.
    pub remote: RemoteRegion,
    /// The rights.
    pub access: Access,
    /// The pages.
    pub list: PageList,
}

impl<'c, P: Provider> Pd<'c, P> {
    /// Creates an empty fast region that can list `max_pages` pages. It takes one slot. Memory that
    /// is physically contiguous needs fewer than it has.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`], or [`Error::System`]: `EOPNOTSUPP` under Linux, which keeps fast
    /// registration for the kernel, and `EINVAL` for a number that the card cannot take.
    pub fn create_fast_region(&self, max_pages: u32) -> Result<FastRegion<'c, P>, Error> {
        let context = self.context;
        let mut lease = context.lease()?;
        let list = context.allocate(context.backend().page_size())?;
        // SAFETY: the slot holds the page from here on, until the region is destroyed.
        let created =
            unsafe { context.backend().create_fast_region(self.handle, max_pages, list.as_ptr()) };
        let (handle, key) =
            created.map_err(|fault| Error::System { action: "create a fast region", fault })?;
        lease.update(|holdings| {
            holdings.main.object = Some(Object::Region(handle));
            holdings.main.pd = Some(self.hold());
            holdings.second.backing = Some(list.into_backing());
        });
        let keys = Keys { handle, lkey: key, rkey: key, iova: 0, len: 0, access: Access::empty() };
        Ok(FastRegion { context, extent: Extent::new(lease, keys), state: State::Empty })
    }
}

impl<'c, P: Provider> FastRegion<'c, P> {
    /// Pins `memory` and lists its pages, under a fresh key that works once the registration has been
    /// carried out. The card knows it by the CPU's address. A key comes back after 256 cycles.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] unless the region is empty; [`Error::System`] if the memory cannot be pinned
    /// or has too many pages; else as for [`Pd::register`].
    pub fn stage(
        &mut self,
        memory: impl Into<Memory<'c>>,
        access: Access,
    ) -> Result<RemoteRegion, Rejected<Memory<'c>>> {
        let memory = memory.into();
        let (span, Keys { handle, lkey: old_key, .. }) = (memory.span(), self.extent.keys);
        let plan = Plan { pd_handle: 0, span, iova: span.address(), access };
        let listed = self.check_stage(&memory, &plan).and_then(|()| {
            // SAFETY: the card is not using the list, and the slot holds the memory from here on.
            unsafe {
                self.list_pages(Some(FastPages { bytes: span.bytes, writable: access.writes() }))
            }
        });
        let list = match listed {
            Ok(list) => list,
            Err(error) => return Err(Rejected { error, value: memory }),
        };
        self.extent.lease.update(|holdings| holdings.main.backing = Some(memory.into_backing()));
        self.extent.keys = plan.keys(handle, next_key(old_key), next_key(old_key));
        self.extent.publish(self.context.id(), Some(span));
        self.extent.view().set_invalidated(false);
        self.state = State::Staged { list, old_key };
        Ok(self.extent.remote())
    }

    fn check_stage(&self, memory: &Memory<'_>, plan: &Plan) -> Result<(), Error> {
        if !matches!(self.state, State::Empty) {
            return Err(Error::InUse("other memory; release that first"));
        }
        if plan.access.contains(Access::MW_BIND) {
            return Err(Error::Invalid("windows cannot be bound to a fast region"));
        }
        memory.check_context(self.context)?;
        plan.check(self.context)
    }

    /// # Safety
    ///
    /// As for [`Syscalls::list_pages`].
    unsafe fn list_pages(&self, pages: Option<FastPages>) -> Result<PageList, Error> {
        // SAFETY: the caller's contract.
        unsafe { self.context.backend().list_pages(self.extent.keys.handle, pages) }
            .map_err(|fault| Error::System { action: "list the pages of a fast region", fault })
    }

    /// The keys, range and rights of the memory that it has, if it has any.
    pub fn extent(&self) -> Option<&Extent<'c>> {
        Some(&self.extent).filter(|_| !matches!(self.state, State::Empty))
    }

    /// Hands out the bytes at `range` as a buffer, to post after the registration.
    ///
    /// # Errors
    ///
    /// As for [`Region::buffer`](super::Region::buffer). An empty region has no bytes.
    pub fn buffer(&mut self, range: Range<usize>) -> Result<Buffer<'c>, Error> {
        self.extent.buffer(range)
    }

    /// Hands back the memory, and leaves the region empty.
    ///
    /// If the registration was posted, that takes a completed invalidation from this side, even when
    /// the peer has invalidated the key too: a completion does not tell which cycle it is from.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] until then, or while a buffer is out; [`Error::Invalid`] if it is empty.
    pub fn release(&mut self) -> Result<Memory<'c>, Error> {
        self.extent.check_no_buffers()?;
        let key = match self.state {
            State::Empty => return Err(Error::Invalid("the fast region has no memory")),
            State::Staged { old_key, .. } => old_key,
            State::Posted { .. } if self.extent.view().is_invalidated() => self.extent.keys.lkey,
            State::Posted { .. } => return Err(Error::InUse("the card; invalidate the key first")),
        };
        // SAFETY: the card never had the pages or has let go of them, and no request is in flight.
        unsafe { self.list_pages(None) }?;
        self.state = State::Empty;
        self.extent.keys = Keys { lkey: key, rkey: key, len: 0, ..self.extent.keys };
        self.take_memory().ok_or(Error::StaleHandle)
    }

    /// Deregisters it with a command, and hands back its memory if it has any. This is the way to
    /// the memory after a request has failed.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a buffer is out or a request is in flight, or a failed command. It then
    /// still works, and the call can be repeated.
    pub fn deregister(mut self) -> Result<Option<Memory<'c>>, Rejected<Self>> {
        match self.context.destroy_now(&mut self.extent.lease, "buffers or requests in flight") {
            Ok(()) => Ok(self.take_memory()),
            Err(error) => Err(Rejected { error, value: self }),
        }
    }

    fn take_memory(&mut self) -> Option<Memory<'c>> {
        let backing = self.extent.lease.update(|holdings| holdings.main.backing.take())?;
        Some(Memory::adopt(backing, self.context))
    }
}

/// For providers.
impl<P: Provider> FastRegion<'_, P> {
    /// What the queues of the context with this [id](Context::id) are to post, once, to register it.
    ///
    /// # Errors
    ///
    /// [`PostError::ForeignKey`] or [`PostError::OutOfTurn`].
    #[inline]
    pub fn registration(&self, context: usize) -> Result<FastRegistration, PostError> {
        let (remote, access) = (self.extent.remote(), self.extent.access());
        match self.state {
            _ if self.context.id() != context => Err(PostError::ForeignKey),
            State::Staged { list, .. } => Ok(FastRegistration { remote, access, list }),
            State::Empty | State::Posted { .. } => Err(PostError::OutOfTurn),
        }
    }

    /// The key that queue pair number `on` is to invalidate.
    ///
    /// # Errors
    ///
    /// As for [`registration`](Self::registration).
    #[inline]
    pub fn invalidation(&self, context: usize, on: u32) -> Result<u32, PostError> {
        match self.state {
            _ if self.context.id() != context => Err(PostError::ForeignKey),
            // On another queue it could overtake the registration, and so revoke nothing.
            State::Posted { qp } if qp == on || self.extent.lease.is_sole() => {
                Ok(self.extent.rkey())
            }
            State::Empty | State::Staged { .. } | State::Posted { .. } => Err(PostError::OutOfTurn),
        }
    }

    /// Records that either request was posted on queue pair number `qp`.
    #[inline]
    pub fn posted(&mut self, qp: u32) -> Ticket {
        if let State::Staged { .. } = self.state {
            self.state = State::Posted { qp };
        }
        Ticket::new(&self.extent.lease)
    }
}

impl<P: Provider> fmt::Debug for FastRegion<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FastRegion").field(&self.extent().map(|extent| extent.keys)).finish()
    }
}
