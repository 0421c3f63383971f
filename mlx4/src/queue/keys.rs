//! The requests that change keys: binding a window, fast registration, and invalidating either.
//!
//! Each leaves a [`Ticket`] in the ledger, so that its key's slot is not destroyed and given to
//! another object while the request waits in the queue.

use core::ptr::NonNull;

use uverbs::sys::Syscalls;
use uverbs::{
    Access, Buffer, FastRegistration, Grant, PostError, Rejected, RemoteRegion, Ticket, WindowType,
    Work,
};
use zerocopy::{Immutable, IntoBytes};

use super::held::Held;
use super::payload::{Bounds, Payload, Use, sealed::Sealed};
use super::send::Operation;
use super::{Requester, Sender};
use crate::hw::wqe::{
    BindFlags, BindSegment, ControlFlags, FastRegisterSegment, LocalInvalidateSegment, SendOpcode,
    WqeAccess,
};
use crate::{FastRegion, Window};

/// No data. A buffer in it only keeps its region registered until the request is done.
struct Kept<'c>(Option<Buffer<'c>>);

impl Sealed for Kept<'_> {}

impl<'c> Payload<'c> for Kept<'c> {
    #[inline(always)]
    fn check(&self, _: &Bounds, _: Use) -> Result<u64, PostError> {
        Ok(0)
    }

    /// libmlx4 never posts these requests by BlueFlame, so nothing shows that the card takes that.
    #[inline(always)]
    fn needs_no_fetch(&self) -> bool {
        false
    }

    #[inline(always)]
    unsafe fn place(&self, _: NonNull<u8>, offset: usize) -> usize {
        offset
    }

    #[inline(always)]
    fn into_held(self) -> Held<'c> {
        Held::buffer(self.0)
    }
}

#[inline]
fn rights(access: Access) -> WqeAccess {
    let mut rights = WqeAccess::empty();
    rights.set(WqeAccess::LOCAL_WRITE, access.contains(Access::LOCAL_WRITE));
    rights.set(WqeAccess::REMOTE_READ, access.contains(Access::REMOTE_READ));
    rights.set(WqeAccess::REMOTE_WRITE, access.contains(Access::REMOTE_WRITE));
    rights.set(WqeAccess::ATOMIC, access.contains(Access::REMOTE_ATOMIC));
    rights
}

/// The segment that binds `window` to `range` of the region whose local key `range` carries, and
/// what a peer then needs.
#[inline]
fn binding<S: Syscalls>(
    window: &Window<'_, S>,
    range: RemoteRegion,
    grant: Grant,
) -> (BindSegment, RemoteRegion) {
    let mut flags = BindFlags::empty();
    flags.set(BindFlags::TYPE_2, window.kind() == WindowType::Two);
    flags.set(BindFlags::ZERO_BASED, grant.zero_based);
    let segment = BindSegment {
        access: rights(grant.access).bits().into(),
        flags: flags.bits().into(),
        new_key: window.next_rkey().into(),
        region_key: range.rkey().into(),
        address: range.iova().into(),
        length: range.len().into(),
    };
    let iova = if grant.zero_based { 0 } else { range.iova() };
    (segment, RemoteRegion::new(iova, range.len(), window.next_rkey()))
}

#[inline]
fn invalidation(key: u32) -> LocalInvalidateSegment {
    LocalInvalidateSegment { key: key.into(), ..LocalInvalidateSegment::ZERO }
}

#[allow(clippy::missing_errors_doc, reason = "they are the same for all, and `Sender` has them")]
impl<'c, S: Syscalls, T: Requester> Sender<'_, 'c, S, T> {
    /// Binds `window` to the bytes of `buffer` that count, under a fresh key, and returns what a peer
    /// needs to reach them. A later request on this queue may already carry that to the peer.
    ///
    /// The completion hands the buffer back. The grant lasts until the window is invalidated, bound
    /// again or destroyed, whatever becomes of the buffer.
    #[inline]
    pub fn bind(
        &mut self,
        window: &mut Window<'_, S>,
        buffer: Buffer<'c>,
        grant: impl Into<Grant>,
        work: impl Into<Work>,
    ) -> Result<RemoteRegion, Rejected<Buffer<'c>, PostError>> {
        let (grant, len) = (grant.into(), buffer.len() as u64);
        let checked = (window.check_context(self.pair.context))
            .and_then(|()| self.check_room())
            .and_then(|()| window.check_bind(len, Some(&buffer), grant));
        if let Err(error) = checked {
            return Err(Rejected { error, value: buffer });
        }
        let range = RemoteRegion::new(buffer.iova(), len, buffer.lkey());
        let (segment, remote) = binding(window, range, grant);
        self.change_key(SendOpcode::Bind, segment, Some(buffer), work.into(), window.posted(true));
        Ok(remote)
    }

    /// As [`bind`](Self::bind), for `len` bytes at `iova` in the region that has `lkey`. They can be
    /// more than a buffer holds.
    ///
    /// # Safety
    ///
    /// The region stays registered until the request is done. Peers may use those bytes as `grant`
    /// allows, for as long as the window is bound.
    #[inline]
    pub unsafe fn bind_raw(
        &mut self,
        window: &mut Window<'_, S>,
        (iova, len, lkey): (u64, u64, u32),
        grant: impl Into<Grant>,
        work: impl Into<Work>,
    ) -> Result<RemoteRegion, PostError> {
        let grant = grant.into();
        window.check_context(self.pair.context)?;
        window.check_bind(len, None, grant)?;
        self.check_room()?;
        let (segment, remote) = binding(window, RemoteRegion::new(iova, len, lkey), grant);
        self.change_key(SendOpcode::Bind, segment, None, work.into(), window.posted(true));
        Ok(remote)
    }

    /// Revokes a window's key. A type 1 window is bound to nothing; a type 2 one is invalidated.
    ///
    /// Once a bind or an unbind has failed or was discarded, the card may hold an earlier key than
    /// this one names. Destroy such a window, which revokes whichever it is.
    #[inline]
    pub fn unbind(
        &mut self,
        window: &mut Window<'_, S>,
        work: impl Into<Work>,
    ) -> Result<(), PostError> {
        window.check_context(self.pair.context)?;
        self.check_room()?;
        match window.kind() {
            WindowType::One => {
                let (nothing, _) =
                    binding(window, RemoteRegion::new(0, 0, 0), Access::empty().into());
                self.change_key(SendOpcode::Bind, nothing, None, work.into(), window.posted(true));
            }
            WindowType::Two => {
                let (segment, ticket) = (invalidation(window.rkey()), window.posted(false));
                self.change_key(SendOpcode::LocalInvalidate, segment, None, work.into(), ticket);
            }
        }
        Ok(())
    }

    /// Registers the memory that `region` has staged. Later requests on this queue may use its key.
    #[inline]
    pub fn fast_register(
        &mut self,
        region: &mut FastRegion<'_, S>,
        work: impl Into<Work>,
    ) -> Result<(), PostError> {
        let FastRegistration { remote, access, list } = region.registration(self.pair.context)?;
        self.check_room()?;
        let segment = FastRegisterSegment {
            access: (rights(access) | WqeAccess::LOCAL_READ).bits().into(),
            key: remote.rkey().into(),
            page_list: list.bus_address.into(),
            start: remote.iova().into(),
            length: remote.len().into(),
            page_shift: list.page_shift.into(),
            ..FastRegisterSegment::ZERO
        };
        self.change_key(
            SendOpcode::FastRegister,
            segment,
            None,
            work.into(),
            region.posted(self.pair.number),
        );
        Ok(())
    }

    /// Revokes a fast region's key. Once this has completed, the region can release its memory.
    ///
    /// Another queue pair than the one that registered it must wait until none of the region's
    /// requests and buffers is out.
    #[inline]
    pub fn invalidate(
        &mut self,
        region: &mut FastRegion<'_, S>,
        work: impl Into<Work>,
    ) -> Result<(), PostError> {
        let segment = invalidation(region.invalidation(self.pair.context, self.pair.number)?);
        self.check_room()?;
        self.change_key(
            SendOpcode::LocalInvalidate,
            segment,
            None,
            work.into(),
            region.posted(self.pair.number),
        );
        Ok(())
    }

    /// Posts a request that waits for all before it. The queue has room, so this cannot fail.
    #[inline]
    fn change_key<H: IntoBytes + Immutable>(
        &mut self,
        opcode: SendOpcode,
        segment: H,
        buffer: Option<Buffer<'c>>,
        work: Work,
        ticket: Ticket,
    ) {
        let operation =
            Operation { flags: ControlFlags::STRONG_ORDER, ..Operation::new(opcode, segment) };
        if self.post(operation, Kept(buffer), work).is_ok() {
            // SAFETY: the ticket is of this owner's context, and is for the request just posted.
            unsafe { self.pair.send.attach(ticket, opcode == SendOpcode::LocalInvalidate) };
        }
    }
}
