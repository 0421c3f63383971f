//! Datagrams: where they go, and where they came from.

use uverbs::sys::Syscalls;
use uverbs::{ConnectOptions, Endpoint, Error, Gid, LinkLayer, Path, PostError, Rejected, Work};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::send::{Operation, Prepared};
use super::{Completion, Datagram, Payload, Qp, Queues, Sender};
use crate::hw::cqe::Cqe;
use crate::hw::qp::RATE_OFFSET;
use crate::hw::wqe::{AddressVector, DatagramSegment, SendOpcode};
use crate::hw::{U16, U32};

/// The card tells multicast by the LID, even on Ethernet, which has none.
const ANY_MULTICAST_LID: u16 = 0xc000;

/// Where an 802.1Q tag has its priority.
const PRIORITY_SHIFT: u32 = 13;
/// The bits of a CQE's immediate field that hold the P_Key index.
const PKEY_INDEX_MASK: u32 = 0x7f;

/// Where datagrams go, formatted once for the card. Verbs calls it an address handle.
///
/// It is plain data, and serves every datagram queue pair that has the protection domain and the
/// port of the one that it was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(16))]
pub struct Destination {
    segment: DatagramSegment,
    mtu: u32,
}

impl Destination {
    /// The most bytes that a datagram can carry there.
    pub fn mtu(&self) -> usize {
        self.mtu as usize
    }

    /// The same port, for another queue pair on it.
    #[must_use]
    #[inline(always)]
    pub fn with_qp(mut self, qpn: u32, qkey: u32) -> Self {
        (self.segment.qpn, self.segment.qkey) = (qpn.into(), qkey.into());
        self
    }

    #[inline(always)]
    fn operation(&self, opcode: SendOpcode) -> Operation<Prepared<'_, DatagramSegment>> {
        Operation { max_len: self.mtu.into(), ..Operation::new(opcode, Prepared(&self.segment)) }
    }
}

/// The global route header. A datagram's receive starts with room for one, whether it came or not.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub struct Grh {
    /// 4 bits of version, 8 of traffic class and 20 of flow label.
    pub version_class_flow: U32,
    /// The bytes that follow it in the packet.
    pub payload_length: U16,
    /// What follows it.
    pub next_header: u8,
    /// How many more routers the packet could have passed.
    pub hop_limit: u8,
    /// The sender's port.
    pub source: Gid,
    /// The receiver's port, or its multicast group.
    pub destination: Gid,
}

impl Grh {
    /// Where the message starts in a datagram's receive.
    pub const LEN: usize = size_of::<Self>();
}

/// Where a message came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Source {
    /// The sender's queue pair.
    pub qpn: u32,
    /// On InfiniBand, the sender's LID. A timestamp displaces it, and it is then 0.
    pub lid: u16,
    /// The service level, or the VLAN's priority. A timestamp displaces it too.
    pub service_level: u8,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    /// Whether the receive starts with a valid [`Grh`].
    pub has_grh: bool,
    /// Its entry in the partition table, unless immediate data displaced that.
    pub pkey_index: Option<u16>,
}

impl Source {
    /// Where to send an answer, given the start of the receive.
    pub fn endpoint(&self, received: &[u8]) -> Endpoint {
        let grh = Grh::ref_from_prefix(received).ok().filter(|_| self.has_grh);
        Endpoint::at(grh.map_or(Gid::default(), |(grh, _)| grh.source), self.lid, self.qpn)
    }
}

impl Completion<'_> {
    /// Where the message came from, if this is the end of a receive that succeeded.
    #[inline(always)]
    pub fn source(&self) -> Option<Source> {
        self.receive_opcode()?;
        let cqe = &self.cqe;
        let is_tagged = cqe.vlan_qpn.get() & Cqe::VLAN_PRESENT != 0;
        let (lid, service_level) = match self.has_timestamp {
            true => (0, 0),
            false => (cqe.slid.get(), cqe.service_level() >> u8::from(is_tagged)),
        };
        let has_pkey = self.immediate().or(self.invalidated_key()).is_none();
        Some(Source {
            qpn: cqe.source_qpn(),
            lid,
            service_level,
            path_bits: cqe.path_bits(),
            has_grh: cqe.has_grh(),
            pkey_index: has_pkey.then_some((cqe.immediate.get() & PKEY_INDEX_MASK) as u16),
        })
    }
}

impl<S: Syscalls> Queues<'_, S> {
    /// The way from a datagram queue pair to `peer`, which has the same Q_Key.
    /// [`Destination::with_qp`] sets another.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or those of [`path`](uverbs::Context::path) and, on RoCE, of
    /// [`next_hop`](uverbs::Context::next_hop).
    pub fn destination(
        &self,
        from: Qp<Datagram>,
        peer: &Endpoint,
        options: &ConnectOptions,
    ) -> Result<Destination, Error> {
        let pair = self.table.find(from.id())?;
        let attachment = pair.control.attachment();
        let Path { port, dest, mtu } = self.context.path(attachment, peer, options)?;
        let mut address = AddressVector {
            gid_index: dest.sgid_index,
            static_rate: if dest.static_rate == 0 { 0 } else { dest.static_rate + RATE_OFFSET },
            hop_limit: dest.hop_limit,
            dgid: dest.dgid,
            ..AddressVector::ZERO
        };
        address.set_pd(pair.pd_number);
        address.set_port(port.number);
        address.set_has_grh(dest.is_global != 0);
        address.set_traffic_class(dest.traffic_class);
        address.set_flow_label(dest.flow_label);
        let (mut vlan, mut mac) = (0, [0; 6]);
        match port.link {
            LinkLayer::InfiniBand => {
                address.dlid = dest.dlid.into();
                address.set_source(dest.src_path_bits);
                address.set_service_level(dest.sl);
            }
            LinkLayer::Ethernet => {
                let hop = self.context.next_hop(port.number, dest.sgid_index, &peer.gid)?;
                address.set_service_level(dest.sl << 1);
                if peer.gid.is_multicast() {
                    address.dlid = ANY_MULTICAST_LID.into();
                }
                address.set_has_vlan(hop.vlan.is_some());
                vlan = hop.vlan.map_or(0, |id| id | u16::from(dest.sl) << PRIORITY_SHIFT);
                mac = hop.mac;
            }
        }
        let (qpn, qkey, vlan) = (peer.qpn, attachment.qkey.into(), vlan.into());
        Ok(Destination {
            segment: DatagramSegment { address, qpn, qkey, vlan, mac },
            mtu: mtu.bytes(),
        })
    }
}

#[allow(clippy::missing_errors_doc, reason = "they are the same for all, and `Sender` has them")]
impl<'c, S: Syscalls> Sender<'_, 'c, S, Datagram> {
    /// Sends a datagram. It is dropped if it meets no receive.
    #[inline(always)]
    pub fn send_to<P: Payload<'c>>(
        &mut self,
        data: P,
        to: &Destination,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        self.post(to.operation(SendOpcode::Send), data, work.into())
    }

    /// Sends a datagram, and a number that the receiver finds in its completion.
    #[inline(always)]
    pub fn send_immediate_to<P: Payload<'c>>(
        &mut self,
        data: P,
        to: &Destination,
        immediate: u32,
        work: impl Into<Work>,
    ) -> Result<(), Rejected<P, PostError>> {
        self.post(
            Operation { immediate, ..to.operation(SendOpcode::SendImmediate) },
            data,
            work.into(),
        )
    }
}
