//! The state transitions of a queue pair. Its rings are its provider's.

mod change;
mod path;
mod rules;

pub use change::{Migration, QpChange, QpStatus, Route};
pub use path::{Attachment, ConnectOptions, Endpoint, Path};
pub use rules::{QpType, Transition};

use crate::abi::{ModifyQp, QpAttrMask as Mask, QpState};
use crate::sys::Syscalls;
use crate::{Context, Error, Provider};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const MAX_24_BITS: u32 = (1 << 24) - 1;

/// The control side of a queue pair, for a provider to keep beside its rings.
#[derive(Debug)]
pub struct QpControl {
    context: usize,
    handle: u32,
    number: u32,
    transport: QpType,
    psn: u32,
    attachment: Attachment,
    state: QpState,
    peer: Option<Endpoint>,
}

impl QpControl {
    /// Takes charge of a queue pair that was just created.
    ///
    /// # Safety
    ///
    /// The caller owns the queue pair of `context` that `handle` names, keeps its rings valid in
    /// every state, and stops using the result once it is destroyed.
    pub unsafe fn new<P: Provider>(
        context: &Context<'_, P>,
        handle: u32,
        number: u32,
        transport: QpType,
        attachment: Attachment,
    ) -> Self {
        Self {
            context: context.id(),
            handle,
            number,
            transport,
            psn: 0,
            attachment,
            state: QpState::Reset,
            peer: None,
        }
    }

    /// The [id](Context::id) of its context.
    pub fn context_id(&self) -> usize {
        self.context
    }

    /// Its handle within the open file.
    pub fn handle(&self) -> u32 {
        self.handle
    }

    /// Its number on the wire.
    #[inline(always)]
    pub fn number(&self) -> u32 {
        self.number
    }

    /// Its transport.
    #[inline]
    pub fn transport(&self) -> QpType {
        self.transport
    }

    /// Its port, and what its peer may do.
    pub fn attachment(&self) -> &Attachment {
        &self.attachment
    }

    /// The state that it was last put or seen in. A failed request changes it without a command.
    pub fn state(&self) -> QpState {
        self.state
    }

    /// Moves it from reset to the state in which receives can be posted. A transport that has no
    /// connection goes on until it is ready to send.
    ///
    /// # Errors
    ///
    /// A failed command.
    pub fn init<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        // A fresh start keeps packets of an earlier connection with this number from being accepted.
        self.psn = context.backend().nonce()? as u32 & MAX_24_BITS;
        let request = ModifyQp { sq_psn: self.psn, ..self.attachment.request() };
        self.transition(context, QpState::Init, Mask::empty(), request)?;
        if !self.transport.is_connected() {
            self.transition(context, QpState::ReadyToReceive, Mask::empty(), request)?;
            self.transition(context, QpState::ReadyToSend, Mask::empty(), request)?;
        }
        Ok(())
    }

    /// What a peer needs to connect to it.
    ///
    /// # Errors
    ///
    /// [`Error::PortDown`], since such a port has no address yet; or a failed query.
    pub fn endpoint<P: Provider>(&self, context: &Context<'_, P>) -> Result<Endpoint, Error> {
        let port = context.active_port(self.attachment.port)?;
        Ok(Endpoint {
            gid: context.gid(port.number, self.attachment.gid_index)?,
            qpn: self.number.into(),
            psn: self.psn.into(),
            lid: port.lid.into(),
            mtu: port.mtu as u8,
            responder_resources: saturate(context.device().max_qp_rd_atom),
        })
    }

    /// Makes it ready to receive from `peer`, but not yet to send. Repeating it changes nothing.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if it is connected already, those of [`Context::path`], or a failed command.
    pub fn accept<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        match self.state {
            QpState::Init => {}
            QpState::ReadyToReceive if self.peer == Some(*peer) => return options.check(),
            _ => return Err(Error::Invalid("the queue pair is already connected")),
        }
        let path = context.path(&self.attachment, peer, options)?;
        let request = options.apply(ModifyQp {
            dest: path.dest,
            path_mtu: path.mtu as u8,
            dest_qp_num: peer.qpn.get(),
            rq_psn: peer.psn.get(),
            max_dest_rd_atomic: saturate(context.device().max_qp_rd_atom),
            ..ModifyQp::default()
        });
        self.transition(context, QpState::ReadyToReceive, Mask::empty(), request)?;
        self.peer = Some(*peer);
        Ok(())
    }

    /// Connects it to `peer` and makes it ready to send. After a failure the call can be repeated.
    ///
    /// # Errors
    ///
    /// As for [`accept`](Self::accept).
    pub fn connect<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        self.accept(context, peer, options)?;
        let reads = peer.responder_resources.min(saturate(context.device().max_qp_init_rd_atom));
        let request = ModifyQp { sq_psn: self.psn, max_rd_atomic: reads, ..ModifyQp::default() };
        self.transition(context, QpState::ReadyToSend, Mask::empty(), options.apply(request))
    }

    fn check_context<P: Provider>(&self, context: &Context<'_, P>) -> Result<(), Error> {
        if context.id() == self.context { Ok(()) } else { Err(Error::ForeignObject) }
    }

    /// Sends the attributes of `request` that the transition requires, and those in `optional`.
    fn transition<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        to: QpState,
        optional: Mask,
        request: ModifyQp,
    ) -> Result<(), Error> {
        self.check_context(context)?;
        let rule = self.transport.transition(self.state, to);
        let rule = rule.filter(|rule| rule.optional.contains(optional)).ok_or(Error::Invalid(
            "the queue pair's transport or its state does not allow this change",
        ))?;
        let attr_mask = (Mask::STATE | rule.required | optional).bits();
        let request = ModifyQp { qp_handle: self.handle, attr_mask, qp_state: to as u8, ..request };
        // SAFETY: the contract of `new`.
        unsafe { context.execute(&request) }?;
        self.state = to;
        Ok(())
    }
}

fn saturate(count: u32) -> u8 {
    count.try_into().unwrap_or(u8::MAX)
}
