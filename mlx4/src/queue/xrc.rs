//! Extended reliable connections: one connection to a host reaches all its shared receive queues.

use uverbs::abi::{self as verbs, CloseXrcd, CreateQp, CreateQpReply, OpenQp, OpenXrcd};
use uverbs::sys::Syscalls;
use uverbs::{Attachment, Error, QpControl, QpType};

use super::pair::{Parent, QueuePair};
use super::table::{Number, Vacancy};
use super::{Qp, QpId, Queues, Sender, XrcDomain, XrcReceive, XrcSend};
use crate::abi;
use crate::hw::MASK_24;

pub(super) struct Domain {
    pub(super) handle: u32,
    /// This owner's queues in it.
    pub(super) users: u32,
}

/// Who else can open an XRC domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    /// Nobody.
    Private,
    /// Whoever gives the same name; the first creates the domain. Under Linux the name is a file
    /// descriptor, and it is the file behind it that counts. Natively it is any number.
    Named(u32),
    /// As `Named`, but fails with `EAGAIN` if the domain does not exist.
    Existing(u32),
    /// As `Named`, but fails with `EINVAL` if it does.
    New(u32),
}

impl<S: Syscalls> Queues<'_, S> {
    /// Opens an XRC domain: its receiving queue pairs reach exactly its shared receive queues.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`], or a failed command.
    pub fn open_xrc_domain(&mut self, sharing: Sharing) -> Result<XrcDomain, Error> {
        let (fd, oflags) = match sharing {
            Sharing::Private => (u32::MAX, verbs::O_CREAT),
            Sharing::Named(name) => (name, verbs::O_CREAT),
            Sharing::Existing(name) => (name, 0),
            Sharing::New(name) => (name, verbs::O_CREAT | verbs::O_EXCL),
        };
        let vacancy = self.table.vacancy()?;
        // SAFETY: a domain touches no memory, and the descriptor is only looked at.
        let reply = unsafe { self.context.execute(&OpenXrcd { fd, oflags }) }?;
        Ok(self.table.insert(vacancy, Domain { handle: reply.xrcd_handle, users: 0 }))
    }

    /// Gives up an XRC domain, which ends when all who opened it have.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::InUse`] while this owner has queues in it, or a failed command.
    pub fn close_xrc_domain(&mut self, domain: XrcDomain) -> Result<(), Error> {
        let Domain { handle, users: 0 } = *self.table.find(domain)? else {
            return Err(Error::InUse("queue pairs or shared receive queues"));
        };
        // SAFETY: the handle is this owner's.
        unsafe { self.context.destroy(&CloseXrcd { xrcd_handle: handle }) }?;
        self.table.remove(domain).map(drop)
    }

    /// Creates the answering end of an extended reliable connection.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::TableFull`], a bad attachment, or a failed command.
    pub fn create_xrc_qp(
        &mut self,
        domain: XrcDomain,
        attachment: &Attachment,
    ) -> Result<Qp<XrcReceive>, Error> {
        attachment.check(self.context)?;
        let (pd_handle, vacancy) = (self.table.find(domain)?.handle, self.table.vacancy()?);
        let request = CreateQp {
            user_handle: vacancy.tag(),
            pd_handle,
            qp_type: verbs::QPT_XRC_TGT,
            ..CreateQp::default()
        };
        // SAFETY: it has no memory of ours.
        let (reply, ()) =
            unsafe { self.context.execute_private(&request, &abi::CreateQp::default()) }?;
        let qp = self.adopt_xrc_qp(vacancy, domain, &reply, *attachment);
        self.start_or_destroy(qp).map(Qp::new)
    }

    /// Gets a handle on the answering queue pair with this number, which someone else made in the
    /// same domain. It lives until every handle is destroyed.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], [`Error::TableFull`], or a failed command: `EINVAL` if the domain has
    /// no such queue pair.
    pub fn open_xrc_qp(&mut self, domain: XrcDomain, qpn: u32) -> Result<Qp<XrcReceive>, Error> {
        let (pd_handle, vacancy) = (self.table.find(domain)?.handle, self.table.vacancy()?);
        let request = OpenQp {
            user_handle: vacancy.tag(),
            pd_handle,
            qpn,
            qp_type: verbs::QPT_XRC_TGT,
            reserved: [0; 7],
        };
        // SAFETY: it has no memory of ours.
        let reply = unsafe { self.context.execute(&request) }?;
        let qp = self.adopt_xrc_qp(vacancy, domain, &reply, Attachment::default());
        let adopted = self.table.find_mut(qp)?.control.adopt(self.context);
        self.keep_or_destroy(qp, adopted).map(Qp::new)
    }

    fn adopt_xrc_qp(
        &mut self,
        vacancy: Vacancy,
        domain: XrcDomain,
        reply: &CreateQpReply,
        attachment: Attachment,
    ) -> QpId {
        let number = reply.qpn & MASK_24;
        // SAFETY: the handle is new, and there are no rings.
        let control = unsafe {
            QpControl::new(self.context, reply.qp_handle, number, QpType::XrcReceive, attachment)
        };
        self.count_user(Some(domain), |domain| domain.users += 1);
        let pair = QueuePair::without_rings(
            control,
            self.fresh_record(vacancy).cast(),
            Parent::Domain(domain),
        );
        self.table.insert_numbered(vacancy, Number::of_pair(number), pair)
    }
}

impl<S: Syscalls> Sender<'_, '_, S, XrcSend> {
    /// Names the peer's shared receive queue that this sender's next requests go to. It is also the
    /// one whose protection domain their remote keys are checked against.
    #[inline(always)]
    pub fn to(&mut self, srq_number: u32) -> &mut Self {
        self.pair.remote_srq = Some(srq_number & MASK_24);
        self
    }
}
