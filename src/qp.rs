//! The state transitions of a queue pair. Its rings are its provider's.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::abi::{ModifyQp, QpAttrMask, QpDest, QpState};
use crate::sys::Syscalls;
use crate::{Access, Context, Error, Gid, LinkLayer, Mtu, Port, Provider};

/// Queue pair numbers and packet sequence numbers have 24 bits.
const MAX_24_BITS: u32 = (1 << 24) - 1;

/// What a peer needs to connect to a queue pair: 28 big-endian bytes, ready to send.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Endpoint {
    /// The port's global address.
    pub gid: Gid,
    /// The queue pair's number.
    pub qpn: U32,
    /// The sequence number of the first packet that it will send.
    pub psn: U32,
    /// The port's address within an InfiniBand subnet.
    pub lid: U16,
    /// The port's [`Mtu`].
    pub mtu: u8,
    /// How many RDMA reads and atomics it can answer at once.
    pub responder_resources: u8,
}

/// How a connection routes and retries. The defaults suit one subnet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectOptions {
    /// The largest MTU to use. The smaller of the two ports' applies if that is less.
    pub max_mtu: Mtu,
    /// The service level, up to 15.
    pub service_level: u8,
    /// Sends a global route header even where the port does not need one.
    pub global_route: bool,
    /// The hop limit in that header.
    pub hop_limit: u8,
    /// The traffic class in that header.
    pub traffic_class: u8,
    /// Waits 4.096 µs × 2^`timeout` for an acknowledgement; up to 31, and 0 is for ever.
    pub timeout: u8,
    /// How often a packet is sent again after a timeout, up to 7.
    pub retries: u8,
    /// How often a send is tried again when the peer has no receive posted; 7 is for ever.
    pub rnr_retries: u8,
    /// How long the peer is told to wait before that, as InfiniBand encodes it: up to 31.
    pub rnr_timer: u8,
}

impl Default for ConnectOptions {
    fn default() -> Self {
        Self {
            max_mtu: Mtu::Bytes4096,
            service_level: 0,
            global_route: false,
            hop_limit: 64,
            traffic_class: 0,
            timeout: 14,
            retries: 7,
            rnr_retries: 7,
            rnr_timer: 12,
        }
    }
}

impl ConnectOptions {
    fn check(&self) -> Result<(), Error> {
        let fields = [
            ("the service level", self.service_level, 15_u8),
            ("the timeout", self.timeout, 31),
            ("the retry count", self.retries, 7),
            ("the RNR retry count", self.rnr_retries, 7),
            ("the RNR timer", self.rnr_timer, 31),
        ];
        fields.into_iter().try_for_each(|(what, asked, limit)| {
            Error::check_limit(what, asked.into(), limit.into())
        })
    }
}

/// Where a queue pair is attached, and what its peer may do through it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Attachment {
    /// The port, from 1.
    pub port: u8,
    /// Its own entry in the port's GID table.
    pub gid_index: u8,
    /// Its entry in the port's partition table.
    pub pkey_index: u16,
    /// The remote rights that the queue pair allows. A region must grant them too.
    pub access: Access,
}

impl Default for Attachment {
    fn default() -> Self {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        Self { port: 1, gid_index: 0, pkey_index: 0, access }
    }
}

impl Attachment {
    /// Checks it against the device.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`].
    pub fn check<P: Provider>(&self, context: &Context<'_, P>) -> Result<(), Error> {
        context.check_port(self.port)?;
        let last_pkey = context.device().max_pkeys.saturating_sub(1);
        Error::check_limit("the P_Key index", self.pkey_index.into(), last_pkey.into())
    }
}

/// The control side of a queue pair, for a provider to keep beside its rings.
#[derive(Debug)]
pub struct QpControl {
    context: usize,
    handle: u32,
    number: u32,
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
        attachment: Attachment,
    ) -> Self {
        Self {
            context: context.id(),
            handle,
            number,
            psn: 0,
            attachment,
            state: QpState::Reset,
            peer: None,
        }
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

    /// The state that it was last put in. A failed request puts it in error without a command.
    pub fn state(&self) -> QpState {
        self.state
    }

    /// Moves it from reset to the state in which receives can be posted.
    ///
    /// # Errors
    ///
    /// A failed command.
    pub fn init<P: Provider>(&mut self, context: &Context<'_, P>) -> Result<(), Error> {
        // A fresh start keeps packets of an earlier connection with this number from being accepted.
        self.psn = context.backend().nonce()? as u32 & MAX_24_BITS;
        let Attachment { port, pkey_index, access, .. } = self.attachment;
        let request = ModifyQp {
            port_num: port,
            pkey_index,
            qp_access_flags: access.bits(),
            ..ModifyQp::default()
        };
        let mask = QpAttrMask::PORT | QpAttrMask::PKEY_INDEX | QpAttrMask::ACCESS_FLAGS;
        self.transition(context, QpState::Init, mask, request)
    }

    /// What a peer needs to connect to it.
    ///
    /// # Errors
    ///
    /// [`Error::PortDown`], since such a port has no address yet; or a failed query.
    pub fn endpoint<P: Provider>(&self, context: &Context<'_, P>) -> Result<Endpoint, Error> {
        let port = self.active_port(context)?;
        Ok(Endpoint {
            gid: context.gid(port.number, self.attachment.gid_index)?,
            qpn: self.number.into(),
            psn: self.psn.into(),
            lid: port.lid.into(),
            mtu: port.mtu as u8,
            responder_resources: saturate(context.device().max_qp_rd_atom),
        })
    }

    /// Connects it to `peer` and makes it ready to send. After a failure the call can be repeated.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`] for an impossible peer or option, or if it is
    /// connected already; [`Error::PortDown`]; or a failed command.
    pub fn connect<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        options.check()?;
        match self.state {
            QpState::Init => self.ready_to_receive(context, peer, options)?,
            QpState::ReadyToReceive if self.peer == Some(*peer) => {}
            _ => return Err(Error::Invalid("the queue pair is already connected")),
        }
        let request = ModifyQp {
            sq_psn: self.psn,
            timeout: options.timeout,
            retry_cnt: options.retries,
            rnr_retry: options.rnr_retries,
            max_rd_atomic: peer
                .responder_resources
                .min(saturate(context.device().max_qp_init_rd_atom)),
            ..ModifyQp::default()
        };
        let mask = QpAttrMask::SQ_PSN
            | QpAttrMask::TIMEOUT
            | QpAttrMask::RETRY_CNT
            | QpAttrMask::RNR_RETRY
            | QpAttrMask::MAX_QP_RD_ATOMIC;
        self.transition(context, QpState::ReadyToSend, mask, request)
    }

    fn ready_to_receive<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<(), Error> {
        Error::check_limit(
            "the peer's queue pair number",
            peer.qpn.get().into(),
            MAX_24_BITS.into(),
        )?;
        Error::check_limit(
            "the peer's sequence number",
            peer.psn.get().into(),
            MAX_24_BITS.into(),
        )?;
        let peer_mtu = Mtu::try_read_from_bytes(&[peer.mtu])
            .map_err(|_| Error::Invalid("the peer's MTU is unknown"))?;
        let port = self.active_port(context)?;
        let request = ModifyQp {
            dest: self.path(&port, peer, options)?,
            path_mtu: port.mtu.min(peer_mtu).min(options.max_mtu) as u8,
            dest_qp_num: peer.qpn.get(),
            rq_psn: peer.psn.get(),
            max_dest_rd_atomic: saturate(context.device().max_qp_rd_atom),
            min_rnr_timer: options.rnr_timer,
            ..ModifyQp::default()
        };
        let mask = QpAttrMask::AV
            | QpAttrMask::PATH_MTU
            | QpAttrMask::DEST_QPN
            | QpAttrMask::RQ_PSN
            | QpAttrMask::MAX_DEST_RD_ATOMIC
            | QpAttrMask::MIN_RNR_TIMER;
        self.transition(context, QpState::ReadyToReceive, mask, request)?;
        self.peer = Some(*peer);
        Ok(())
    }

    fn path(
        &self,
        port: &Port,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<QpDest, Error> {
        // The card would accept either of these addresses, and time out on the first packet.
        if port.link == LinkLayer::InfiniBand && peer.lid == 0 {
            return Err(Error::Invalid(
                "the peer has no LID; is its port active, and on InfiniBand?",
            ));
        }
        let local = QpDest {
            dlid: peer.lid.get(),
            sl: options.service_level,
            port_num: port.number,
            ..QpDest::default()
        };
        if !port.needs_global_route && !options.global_route {
            return Ok(local);
        }
        if peer.gid == Gid::default() {
            return Err(Error::Invalid("this path needs the peer's GID, which is all zeros"));
        }
        Ok(QpDest {
            is_global: 1,
            dgid: peer.gid.0,
            sgid_index: self.attachment.gid_index,
            hop_limit: options.hop_limit,
            traffic_class: options.traffic_class,
            ..local
        })
    }

    fn active_port<P: Provider>(&self, context: &Context<'_, P>) -> Result<Port, Error> {
        let port = context.port(self.attachment.port)?;
        port.require_active().map(|()| port)
    }

    fn transition<P: Provider>(
        &mut self,
        context: &Context<'_, P>,
        to: QpState,
        mask: QpAttrMask,
        request: ModifyQp,
    ) -> Result<(), Error> {
        if context.id() != self.context {
            return Err(Error::ForeignObject);
        }
        let attr_mask = (mask | QpAttrMask::STATE).bits();
        // SAFETY: the contract of `new`.
        unsafe {
            context.execute(&ModifyQp {
                qp_handle: self.handle,
                attr_mask,
                qp_state: to as u8,
                ..request
            })
        }?;
        self.state = to;
        Ok(())
    }
}

fn saturate(count: u32) -> u8 {
    count.try_into().unwrap_or(u8::MAX)
}
