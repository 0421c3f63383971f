//! Joining and leaving multicast groups.

use uverbs::abi::{AttachMcast, DetachMcast};
use uverbs::sys::Syscalls;
use uverbs::{Error, Gid};

use super::handle::Handle;
use super::{Datagram, Qp, QpId, Queues};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct MembershipId(pub(super) Handle);

/// A link in the list of a queue pair's groups.
#[derive(Clone, Copy)]
pub(super) struct Membership {
    gid: Gid,
    lid: u16,
    next: Option<MembershipId>,
}

impl<S: Syscalls> Queues<'_, S> {
    /// Has a queue pair receive what is sent to a multicast group, its own datagrams included. The
    /// membership takes a slot. `lid` counts only on InfiniBand, whose switches must also be told,
    /// through the subnet manager.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `gid` is not a multicast one or the queue pair is a member already,
    /// [`Error::StaleHandle`], [`Error::TableFull`], or a failed command.
    pub fn join(&mut self, qp: Qp<Datagram>, gid: Gid, lid: u16) -> Result<(), Error> {
        if !gid.is_multicast() {
            return Err(Error::Invalid("a multicast GID starts with ff"));
        }
        if self.membership(qp.id(), gid)?.is_some() {
            return Err(Error::Invalid("the queue pair is already in this group"));
        }
        let (vacancy, pair) = (self.table.vacancy()?, self.table.find(qp.id())?);
        let (qp_handle, next) = (pair.control.handle(), pair.groups);
        // SAFETY: the queue pair is this owner's.
        unsafe {
            self.context.execute(&AttachMcast { gid: gid.0, qp_handle, mlid: lid, reserved: 0 })
        }?;
        let id = self.table.insert(vacancy, Membership { gid, lid, next });
        self.table.find_mut(qp.id())?.groups = Some(id);
        Ok(())
    }

    /// Undoes [`join`](Self::join).
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is not a member, [`Error::StaleHandle`], or a failed command.
    pub fn leave(&mut self, qp: Qp<Datagram>, gid: Gid) -> Result<(), Error> {
        let (before, id) = (self.membership(qp.id(), gid)?)
            .ok_or(Error::Invalid("the queue pair is not in this group"))?;
        self.end_membership(qp.id(), before, id)
    }

    pub(super) fn leave_all(&mut self, qp: QpId) -> Result<(), Error> {
        while let Some(id) = self.table.find(qp)?.groups {
            self.end_membership(qp, None, id)?;
        }
        Ok(())
    }

    /// The link for `gid`, after the one before it.
    fn membership(
        &self,
        qp: QpId,
        gid: Gid,
    ) -> Result<Option<(Option<MembershipId>, MembershipId)>, Error> {
        let (mut before, mut next) = (None, self.table.find(qp)?.groups);
        while let Some(id) = next {
            let membership = self.table.find(id)?;
            if membership.gid == gid {
                return Ok(Some((before, id)));
            }
            (before, next) = (next, membership.next);
        }
        Ok(None)
    }

    fn end_membership(
        &mut self,
        qp: QpId,
        before: Option<MembershipId>,
        id: MembershipId,
    ) -> Result<(), Error> {
        let Membership { gid, lid, next } = *self.table.find(id)?;
        let qp_handle = self.table.find(qp)?.control.handle();
        // SAFETY: the queue pair is this owner's.
        unsafe {
            self.context.destroy(&DetachMcast { gid: gid.0, qp_handle, mlid: lid, reserved: 0 })
        }?;
        match before {
            Some(before) => self.table.find_mut(before)?.next = next,
            None => self.table.find_mut(qp)?.groups = next,
        }
        self.table.remove(id).map(drop)
    }
}
