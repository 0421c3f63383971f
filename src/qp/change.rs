//! Reading a queue pair's attributes, and changing them once it is set up.

use zerocopy::TryFromBytes;

use super::{Attachment, ConnectOptions, Endpoint, QpControl};
use crate::abi::{ModifyQp, QpAttrMask as Mask, QpState, QueryQp, QueryQpReply};
use crate::{Access, Context, Error, Provider};

/// A queue pair, as the device had it when it was queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct QpStatus {
    /// Its state.
    pub state: QpState,
    /// Whether it is paused, and still finishing the requests that it had begun.
    pub is_draining: bool,
    /// Everything that the driver reported.
    pub attributes: QueryQpReply,
}

/// Where a connection stands with its alternate path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Migration {
    /// There is none. Asking for this while armed moves to the alternate path.
    Migrated = 0,
    /// One is loaded, and the two ends are agreeing to use it.
    Rearm = 1,
    /// The connection moves to it if the primary path fails.
    Armed = 2,
}

/// A way to a peer, from a port of ours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// Our port, GID and partition.
    pub from: Attachment,
    /// The peer's port.
    pub to: Endpoint,
    /// The routing options, and the timeout of an alternate path.
    pub options: ConnectOptions,
}

/// Attributes to change. Those marked "paused" change only while the queue pair is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpChange {
    /// [`Attachment::access`].
    pub access: Option<Access>,
    /// [`Attachment::qkey`].
    pub qkey: Option<u32>,
    /// [`ConnectOptions::rnr_timer`].
    pub rnr_timer: Option<u8>,
    /// The path to move to when the one in use fails. RoCE has none.
    pub alternate_route: Option<Route>,
    /// Arms that path, or moves to it.
    pub migration: Option<Migration>,
    /// [`Attachment::pkey_index`]; paused, or before connecting.
    pub pkey_index: Option<u16>,
    /// The path in use; paused.
    pub route: Option<Route>,
    /// [`ConnectOptions::timeout`]; paused.
    pub timeout: Option<u8>,
    /// [`ConnectOptions::retries`]; paused.
    pub retries: Option<u8>,
    /// [`ConnectOptions::rnr_retries`]; paused.
    pub rnr_retries: Option<u8>,
    /// How many reads and atomics it issues at once; paused.
    pub initiator_depth: Option<u8>,
    /// How many it answers at once; paused.
    pub responder_resources: Option<u8>,
}

impl QpChange {
    fn mask(&self) -> Mask {
        let named = [
            (self.access.is_some(), Mask::ACCESS_FLAGS),
            (self.qkey.is_some(), Mask::QKEY),
            (self.rnr_timer.is_some(), Mask::MIN_RNR_TIMER),
            (self.alternate_route.is_some(), Mask::ALT_PATH),
            (self.migration.is_some(), Mask::PATH_MIG_STATE),
            (self.pkey_index.is_some(), Mask::PKEY_INDEX),
            (self.route.is_some(), Mask::AV),
            (self.timeout.is_some(), Mask::TIMEOUT),
            (self.retries.is_some(), Mask::RETRY_CNT),
            (self.rnr_retries.is_some(), Mask::RNR_RETRY),
            (self.initiator_depth.is_some(), Mask::MAX_QP_RD_ATOMIC),
            (self.responder_resources.is_some(), Mask::MAX_DEST_RD_ATOMIC),
        ];
        named.into_iter().filter_map(|(is_given, mask)| is_given.then_some(mask)).collect()
    }
}

impl QpControl {
    /// Asks the device about it.
    ///
    /// # Errors
    ///
    /// A failed command.
    pub fn query<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<QpStatus, Error> {
        self.check_context(context)?;
        let request = QueryQp { qp_handle: self.handle, attr_mask: Mask::all().bits() };
        // SAFETY: a query changes nothing.
        let attributes = unsafe { context.execute(&request) }?;
        self.state = QpState::try_read_from_bytes(&[attributes.qp_state])
            .map_err(|_| Error::WildReply("queue pair state"))?;
        Ok(QpStatus { state: self.state, is_draining: attributes.sq_draining != 0, attributes })
    }

    /// Learns the state and the attachment of a queue pair that someone else set up.
    ///
    /// # Errors
    ///
    /// A failed command.
    pub fn adopt<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        let found = self.query(context)?.attributes;
        self.psn = found.sq_psn;
        self.attachment = Attachment {
            port: found.port_num.max(1),
            gid_index: found.dest.sgid_index,
            pkey_index: found.pkey_index,
            access: Access::from_bits_truncate(found.qp_access_flags),
            qkey: found.qkey,
        };
        Ok(())
    }

    /// Changes attributes, and leaves the state as it is.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if its transport or its state does not allow that, [`Error::OverLimit`],
    /// or a failed command. Nothing has changed.
    pub fn modify<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        change: &QpChange,
    ) -> Result<(), Error> {
        let old = self.attachment;
        let from = change.route.map_or(old, |route| route.from);
        let attachment = Attachment {
            access: change.access.unwrap_or(old.access),
            qkey: change.qkey.unwrap_or(old.qkey),
            pkey_index: change.pkey_index.unwrap_or(old.pkey_index),
            ..from
        };
        attachment.check(context)?;
        let options = ConnectOptions {
            timeout: change.timeout.unwrap_or(0),
            retries: change.retries.unwrap_or(0),
            rnr_retries: change.rnr_retries.unwrap_or(0),
            rnr_timer: change.rnr_timer.unwrap_or(0),
            ..ConnectOptions::default()
        };
        options.check()?;
        let mut request = ModifyQp {
            path_mig_state: change.migration.map_or(0, |state| state as u8),
            max_rd_atomic: change.initiator_depth.unwrap_or(0),
            max_dest_rd_atomic: change.responder_resources.unwrap_or(0),
            ..options.apply(attachment.request())
        };
        if let Some(Route { from, to, options }) = &change.route {
            request.dest = context.path(from, to, options)?.dest;
        }
        if let Some(Route { from, to, options }) = &change.alternate_route {
            request.alt_dest = context.path(from, to, options)?.dest;
            (request.alt_port_num, request.alt_pkey_index) = (from.port, from.pkey_index);
            request.alt_timeout = options.timeout;
        }
        let port = if from.port == old.port { Mask::empty() } else { Mask::PORT };
        self.transition(context, self.state, change.mask() | port, request)?;
        self.attachment = attachment;
        Ok(())
    }

    /// Stops it from beginning requests. [`SendQueueDrained`](crate::EventKind::SendQueueDrained)
    /// tells when those that it had begun are done.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless it is ready to send, or a failed command.
    pub fn pause<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        let request = ModifyQp { en_sqd_async_notify: 1, ..ModifyQp::default() };
        self.transition(context, QpState::SendQueueDrained, Mask::EN_SQD_ASYNC_NOTIFY, request)
    }

    /// Lets it send again after a pause, or after a failed send on an unreliable transport.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] in any other state, or a failed command.
    pub fn resume<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        // A failed send changes the state with no command, and the driver learns it from a query.
        let state = self.query(context)?.state;
        if !matches!(state, QpState::SendQueueDrained | QpState::SendQueueError) {
            return Err(Error::Invalid("the queue pair is not paused; after an error, reset it"));
        }
        self.transition(context, QpState::ReadyToSend, Mask::empty(), ModifyQp::default())
    }

    /// Puts it in the error state, in which each of its requests completes as flushed.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] in the reset state, or a failed command.
    pub fn flush<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        self.transition(context, QpState::Error, Mask::empty(), ModifyQp::default())
    }

    /// Takes it from the device, which forgets its peer and its requests.
    ///
    /// # Errors
    ///
    /// A failed command.
    pub fn reset<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        self.transition(context, QpState::Reset, Mask::empty(), ModifyQp::default())?;
        self.peer = None;
        Ok(())
    }
}
