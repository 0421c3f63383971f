//! The settings of an Ethernet port.

use crate::sys::Syscalls;
use crate::{Context, Error, LinkLayer, Provider};

/// An Ethernet address.
pub type Mac = [u8; 6];

/// What a backend knows about an Ethernet port beyond [`Port`](crate::Port).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkSettings {
    /// The port's own address.
    pub mac: Mac,
    /// The longest payload of a frame. The Ethernet header and one VLAN tag come on top.
    pub mtu: u16,
}

impl<P: Provider> Context<'_, P> {
    /// The address and the MTU of an Ethernet port. [`port`](Self::port) has the state of its link,
    /// and [`next_event`](Self::next_event) tells when that changes.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] with the fix if the port is InfiniBand, or a failed query.
    pub fn link(&self, port: u8) -> Result<LinkSettings, Error> {
        self.require_ethernet(port)?;
        (self.backend().link(port))
            .map_err(|fault| Error::System { action: "read the port's settings", fault })
    }

    /// Changes the MTU of an Ethernet port, for everyone who uses the port.
    ///
    /// # Errors
    ///
    /// As for [`link`](Self::link); [`Error::System`] if the MTU is out of range or not ours to set.
    pub fn set_mtu(&self, port: u8, mtu: u16) -> Result<(), Error> {
        self.require_ethernet(port)?;
        (self.backend().set_mtu(port, mtu))
            .map_err(|fault| Error::System { action: "set the MTU", fault })
    }

    /// Checks that a port carries Ethernet.
    ///
    /// # Errors
    ///
    /// As for [`link`](Self::link).
    pub fn require_ethernet(&self, port: u8) -> Result<(), Error> {
        match self.port(port)?.link {
            LinkLayer::Ethernet => Ok(()),
            LinkLayer::InfiniBand => Err(Error::Invalid(P::NOT_ETHERNET_ADVICE)),
        }
    }
}
