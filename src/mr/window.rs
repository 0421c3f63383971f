//! Memory windows: keys for parts of a region, granted and revoked by work requests.

use core::fmt;

use crate::abi::{AllocMw, MW_TYPE_1, MW_TYPE_2};
use crate::holdings::Object;
use crate::table::Lease;
use crate::{Access, Buffer, Context, Error, Pd, PostError, Provider, Rejected, Ticket};

/// The two kinds of [`Window`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Serves every queue pair of its protection domain, and can be bound again while it is bound.
    One,
    /// Serves only the queue pair that bound it, and must be invalidated before its next bind. It
    /// can be zero-based, and the peer can invalidate it with a send.
    Two,
}

/// What a bind gives to peers. Bare rights convert into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Grant {
    /// Remote rights only. The region itself need have none.
    pub access: Access,
    /// Whether peers know the first byte as zero, instead of by its iova in the region.
    pub zero_based: bool,
}

impl Grant {
    /// `access` to bytes that peers count from zero.
    pub const fn zero_based(access: Access) -> Self {
        Self { access, zero_based: true }
    }
}

impl From<Access> for Grant {
    fn from(access: Access) -> Self {
        Self { access, zero_based: false }
    }
}

/// A remote key that can be pointed at any part of a region that has [`Access::MW_BIND`], with no
/// system call and no firmware command. The provider's send queue binds and invalidates it.
///
/// The card counts the windows that are bound to a region, since only it sees every way that a
/// binding ends, and refuses to change or deregister the region until there are none. A region that
/// is dropped meanwhile keeps its memory until the window ends, or else until [`Context::sweep`].
///
/// Dropping a window destroys it, and so revokes its key, once no request for it is in flight.
pub struct Window<'c, P: Provider> {
    context: &'c Context<'c, P>,
    lease: Lease<'c>,
    kind: WindowType,
    rkey: u32,
}

impl<'c, P: Provider> Pd<'c, P> {
    /// Creates a window that is not bound. It takes one slot.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`], or a failed command: `EOPNOTSUPP` from a card without such windows.
    pub fn create_window(&self, kind: WindowType) -> Result<Window<'c, P>, Error> {
        let mut lease = self.context.lease()?;
        let mw_type = match kind {
            WindowType::One => MW_TYPE_1,
            WindowType::Two => MW_TYPE_2,
        };
        let request = AllocMw { pd_handle: self.handle, mw_type, reserved: [0; 3] };
        // SAFETY: a window that is not bound reaches no memory.
        let reply = unsafe { self.context.execute(&request) }?;
        lease.update(|holdings| {
            holdings.main.object = Some(Object::Window(reply.mw_handle));
            holdings.main.pd = Some(self.hold());
        });
        Ok(Window { context: self.context, lease, kind, rkey: reply.rkey })
    }
}

impl<P: Provider> Window<'_, P> {
    /// Its type.
    #[inline]
    pub fn kind(&self) -> WindowType {
        self.kind
    }

    /// The key of the last bind that was posted. Each bind changes the low byte, so a key comes back
    /// after 256.
    #[inline]
    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    /// Destroys it now, and says whether that worked; a drop does not.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a request for it is in flight, or a failed command. It then still
    /// works, and the call can be repeated.
    pub fn destroy(mut self) -> Result<(), Rejected<Self>> {
        let destroyed = self.context.destroy_now(&mut self.lease, "requests in flight");
        destroyed.map_err(|error| Rejected { error, value: self })
    }
}

/// For providers.
impl<P: Provider> Window<'_, P> {
    /// Checks that the queues of the context with this [id](Context::id) may name it.
    ///
    /// # Errors
    ///
    /// [`PostError::ForeignKey`].
    #[inline]
    pub fn check_context(&self, context: usize) -> Result<(), PostError> {
        if self.context.id() == context { Ok(()) } else { Err(PostError::ForeignKey) }
    }

    /// Checks a bind of `len` bytes, those of `buffer` if there is one.
    ///
    /// # Errors
    ///
    /// [`PostError::BadGrant`], [`PostError::NotBindable`] or [`PostError::NotWritable`].
    #[inline]
    pub fn check_bind(
        &self,
        len: u64,
        buffer: Option<&Buffer<'_>>,
        grant: Grant,
    ) -> Result<(), PostError> {
        let remote = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        if len == 0
            || !remote.contains(grant.access)
            || grant.zero_based && self.kind == WindowType::One
        {
            return Err(PostError::BadGrant);
        }
        let Some(buffer) = buffer else { return Ok(()) };
        if !buffer.is_source_for(self.context.id()) {
            return Err(PostError::ForeignBuffer);
        }
        if !buffer.region().slot.view.is_bindable() {
            return Err(PostError::NotBindable);
        }
        if grant.access.lets_peers_write() && !buffer.is_sink_for(self.context.id()) {
            return Err(PostError::NotWritable);
        }
        self.lease.slot.view.set_bound_region(Some(buffer.region().index()));
        Ok(())
    }

    /// The key that its next bind is to give it.
    #[inline]
    pub fn next_rkey(&self) -> u32 {
        next_key(self.rkey)
    }

    /// Records that a request for it was posted, and whether that gives it its next key.
    #[inline]
    pub fn posted(&mut self, rekeyed: bool) -> Ticket {
        if rekeyed {
            self.rkey = self.next_rkey();
        }
        Ticket::new(&self.lease)
    }
}

/// InfiniBand leaves the low byte of a key to its user.
#[inline]
pub(super) fn next_key(key: u32) -> u32 {
    key & !0xff | u32::from((key as u8).wrapping_add(1))
}

impl<P: Provider> fmt::Debug for Window<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Window({:?}, key {:#x})", self.kind, self.rkey)
    }
}
