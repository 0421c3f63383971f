//! Ports and their addresses.

use core::fmt;
use core::net::Ipv6Addr;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, TryFromBytes, Unaligned};

use crate::abi::{QPF_GRH_REQUIRED, QueryPortReply};
use crate::{Error, Mac};

/// A global identifier: a subnet prefix and a GUID on InfiniBand, an IP address on RoCE.
#[derive(
    Clone, Copy, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(transparent)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    const LINK_LOCAL_PREFIX: [u8; 8] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0];
    /// The bit of a MAC's first byte that an IPv6 interface identifier inverts.
    const LOCAL_BIT: u8 = 2;

    /// The link-local GID of the Ethernet port that has `mac`.
    pub const fn of_mac([a, b, c, d, e, f]: Mac) -> Self {
        let identifier = [a ^ Self::LOCAL_BIT, b, c, 0xff, 0xfe, d, e, f];
        zerocopy::transmute!([Self::LINK_LOCAL_PREFIX, identifier])
    }

    /// Whether it names a multicast group.
    pub const fn is_multicast(&self) -> bool {
        matches!(self.0, [0xff, ..])
    }

    /// On RoCE, the MAC that follows from a link-local or a multicast GID. Any other has to be
    /// looked up.
    pub fn mac(&self) -> Option<Mac> {
        let [prefix @ .., a, b, c, _, w, x, y, z] = self.0;
        match Ipv6Addr::from(self.0).to_ipv4_mapped() {
            Some(address) => address.is_multicast().then_some([1, 0, 0x5e, x & 0x7f, y, z]),
            None if self.is_multicast() => Some([0x33, 0x33, w, x, y, z]),
            None => {
                (prefix == Self::LINK_LOCAL_PREFIX).then_some([a ^ Self::LOCAL_BIT, b, c, x, y, z])
            }
        }
    }
}

/// As an IPv6 address.
impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Where on its Ethernet a RoCE packet goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NextHop {
    /// The MAC of the peer, or of the gateway to it.
    pub mac: Mac,
    /// The VLAN of the source GID, if it is on one.
    pub vlan: Option<u16>,
}

/// The logical state of a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum PortState {
    /// No link.
    Down = 1,
    /// A link, which no subnet manager has configured yet.
    Init = 2,
    /// Configured, but not yet allowed to send.
    Armed = 3,
    /// Carrying traffic.
    Active = 4,
    /// Active, and recovering from a link error.
    ActiveDefer = 5,
}

/// What a port speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, TryFromBytes)]
#[repr(u8)]
pub enum LinkLayer {
    /// InfiniBand.
    InfiniBand = 1,
    /// Ethernet, and RoCE over it.
    Ethernet = 2,
}

impl LinkLayer {
    pub(crate) fn bring_up_advice(self) -> &'static str {
        match self {
            Self::InfiniBand => {
                "check the cable, and that a subnet manager such as opensm is running"
            }
            Self::Ethernet => "check the cable, and that the port's network interface is up",
        }
    }
}

/// The largest payload of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, TryFromBytes)]
#[repr(u8)]
#[allow(missing_docs, reason = "each name is its size")]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512 = 2,
    Bytes1024 = 3,
    Bytes2048 = 4,
    Bytes4096 = 5,
}

impl Mtu {
    /// The size in bytes.
    pub const fn bytes(self) -> u32 {
        128 << self as u8
    }
}

/// A port, as it was when it was queried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its number, from 1.
    pub number: u8,
    /// Whether it carries traffic.
    pub state: PortState,
    /// What it speaks.
    pub link: LinkLayer,
    /// The MTU in use.
    pub mtu: Mtu,
    /// Its address within an InfiniBand subnet.
    pub lid: u16,
    /// Whether every packet needs a global route header, as on RoCE.
    pub needs_global_route: bool,
    /// Everything that the driver reported.
    pub attributes: QueryPortReply,
}

impl Port {
    pub(crate) fn parse(number: u8, reply: QueryPortReply) -> Result<Self, Error> {
        fn field<T: TryFromBytes>(byte: u8, name: &'static str) -> Result<T, Error> {
            T::try_read_from_bytes(&[byte]).map_err(|_| Error::WildReply(name))
        }
        let link = field(reply.link_layer, "link layer")?;
        Ok(Self {
            number,
            state: field(reply.state, "port state")?,
            link,
            mtu: field(reply.active_mtu, "MTU")?,
            lid: reply.lid,
            needs_global_route: link == LinkLayer::Ethernet || reply.flags & QPF_GRH_REQUIRED != 0,
            attributes: reply,
        })
    }

    /// Checks that the port carries traffic.
    ///
    /// # Errors
    ///
    /// [`Error::PortDown`], which says what to check.
    pub fn require_active(&self) -> Result<(), Error> {
        match self.state {
            PortState::Active | PortState::ActiveDefer => Ok(()),
            state => Err(Error::PortDown { port: self.number, state, link: self.link }),
        }
    }
}
