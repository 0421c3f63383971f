//! The two ends of a connection, and the way between them.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use super::MAX_24_BITS;
use crate::abi::{ModifyQp, QpDest};
use crate::{Access, Context, Error, Gid, LinkLayer, Mtu, Port, Provider};

const MAX_FLOW_LABEL: u32 = (1 << 20) - 1;

/// What a peer needs to connect to a queue pair: 28 big-endian bytes, ready to send: see
/// [`IntoBytes`] and [`FromBytes`].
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

impl Endpoint {
    /// A peer of which only the address is known, which is all that a datagram needs. Its MTU is
    /// taken to be ours.
    pub const fn at(gid: Gid, lid: u16, qpn: u32) -> Self {
        let (qpn, lid, mtu) = (U32::new(qpn), U16::new(lid), Mtu::Bytes4096 as u8);
        Self { gid, qpn, psn: U32::ZERO, lid, mtu, responder_resources: 0 }
    }

    /// A multicast group. Its LID counts only on InfiniBand.
    pub const fn group(gid: Gid, lid: u16) -> Self {
        Self::at(gid, lid, MAX_24_BITS)
    }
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
    /// The flow label in that header: 20 bits.
    pub flow_label: u32,
    /// The low bits of the source LID, on a port that has several.
    pub source_path_bits: u8,
    /// The fastest to send, as `enum ibv_rate` counts; 0 is the port's own rate.
    pub static_rate: u8,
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
            flow_label: 0,
            source_path_bits: 0,
            static_rate: 0,
            timeout: 14,
            retries: 7,
            rnr_retries: 7,
            rnr_timer: 12,
        }
    }
}

impl ConnectOptions {
    pub(super) fn check(&self) -> Result<(), Error> {
        let fields = [
            ("the service level", self.service_level, 15_u8),
            ("the source path bits", self.source_path_bits, 127),
            ("the static rate", self.static_rate, 31),
            ("the timeout", self.timeout, 31),
            ("the retry count", self.retries, 7),
            ("the RNR retry count", self.rnr_retries, 7),
            ("the RNR timer", self.rnr_timer, 31),
        ];
        fields.into_iter().try_for_each(|(what, asked, limit)| {
            Error::check_limit(what, asked.into(), limit.into())
        })?;
        Error::check_limit("the flow label", self.flow_label.into(), MAX_FLOW_LABEL.into())
    }

    /// `request`, with these timers and retry counts.
    pub(super) fn apply(&self, request: ModifyQp) -> ModifyQp {
        ModifyQp {
            timeout: self.timeout,
            retry_cnt: self.retries,
            rnr_retry: self.rnr_retries,
            min_rnr_timer: self.rnr_timer,
            ..request
        }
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
    /// The key that a datagram must carry to be received.
    pub qkey: u32,
}

impl Default for Attachment {
    fn default() -> Self {
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
        Self { port: 1, gid_index: 0, pkey_index: 0, access, qkey: Self::DEFAULT_QKEY }
    }
}

impl Attachment {
    /// The Q_Key that rdma-core's example programs use.
    pub const DEFAULT_QKEY: u32 = 0x1111_1111;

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

    /// A request that holds its attributes.
    pub(super) fn request(&self) -> ModifyQp {
        ModifyQp {
            port_num: self.port,
            pkey_index: self.pkey_index,
            qp_access_flags: self.access.bits(),
            qkey: self.qkey,
            ..ModifyQp::default()
        }
    }
}

/// A checked way from one of our ports to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    /// Our port.
    pub port: Port,
    /// The addresses and the options.
    pub dest: QpDest,
    /// The largest that both ends and the options allow.
    pub mtu: Mtu,
}

impl<P: Provider> Context<'_, P> {
    /// The way from `from` to `peer`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`] for an impossible peer or option,
    /// [`Error::PortDown`], or a failed query.
    pub fn path(
        &self,
        from: &Attachment,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<Path, Error> {
        options.check()?;
        let limit = MAX_24_BITS.into();
        Error::check_limit("the peer's queue pair number", peer.qpn.get().into(), limit)?;
        Error::check_limit("the peer's sequence number", peer.psn.get().into(), limit)?;
        let peer_mtu = Mtu::try_read_from_bytes(&[peer.mtu])
            .map_err(|_| Error::Invalid("the peer's MTU is unknown"))?;
        let port = self.active_port(from.port)?;
        // The card would accept either of these addresses, and time out on the first packet.
        if port.link == LinkLayer::InfiniBand && peer.lid == 0 {
            return Err(Error::Invalid(
                "the peer has no LID; is its port active, and on InfiniBand?",
            ));
        }
        let mut dest = QpDest {
            dlid: peer.lid.get(),
            sl: options.service_level,
            src_path_bits: options.source_path_bits,
            static_rate: options.static_rate,
            port_num: port.number,
            ..QpDest::default()
        };
        if port.needs_global_route || options.global_route || peer.gid.is_multicast() {
            if peer.gid == Gid::default() {
                return Err(Error::Invalid("this path needs the peer's GID, which is all zeros"));
            }
            let last_gid = port.attributes.gid_tbl_len.saturating_sub(1);
            Error::check_limit("the GID index", from.gid_index.into(), last_gid.into())?;
            dest = QpDest {
                is_global: 1,
                dgid: peer.gid.0,
                sgid_index: from.gid_index,
                hop_limit: options.hop_limit,
                traffic_class: options.traffic_class,
                flow_label: options.flow_label,
                ..dest
            };
        }
        Ok(Path { port, dest, mtu: port.mtu.min(peer_mtu).min(options.max_mtu) })
    }

    pub(super) fn active_port(&self, number: u8) -> Result<Port, Error> {
        let port = self.port(number)?;
        port.require_active().map(|()| port)
    }
}
