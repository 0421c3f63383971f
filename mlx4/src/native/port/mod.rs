//! Choosing each port's type, opening it, and reading its state.

mod ethernet;
mod infiniband;
mod roce;

pub(super) use roce::Roce;
use uverbs::abi::QueryPortReply;
use uverbs::sys::Registers;
use uverbs::{Errno, Error, Fault, Gid, LinkLayer};

use super::card::Driver;
use super::firmware::{Command, Firmware};
use super::{Platform, Profile, failed_to};
use crate::hw::caps::{DeviceCaps, Features};
use crate::hw::command::Opcode;
use crate::hw::mad::DEFAULT_PKEY;
use crate::hw::port::QueryPort;

/// What the driver knows about a port without asking.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub(super) number: u8,
    pub(super) link: LinkLayer,
    pub(super) gids: u16,
    pub(super) pkeys: u16,
    pub(super) mac: [u8; 6],
    /// On Ethernet, the longest payload of a frame.
    pub(super) mtu: u16,
}

impl Port {
    fn new(number: u8, about: &QueryPort, wanted: Option<LinkLayer>) -> Result<Self, Error> {
        let prefers_ethernet = about.suggests_ethernet() || !about.supports_infiniband();
        let suggested = if prefers_ethernet && about.supports_ethernet() {
            LinkLayer::Ethernet
        } else {
            LinkLayer::InfiniBand
        };
        let link = wanted.unwrap_or(suggested);
        let (gids, pkeys) = match link {
            LinkLayer::InfiniBand if about.supports_infiniband() => {
                (1 << about.log_gids(), 1 << about.log_pkeys())
            }
            LinkLayer::Ethernet if about.supports_ethernet() => (roce::GIDS as u16, 1),
            _ => return Err(Error::Invalid("Profile::ports asks for a type that the port lacks")),
        };
        Ok(Self { number, link, gids, pkeys, mac: about.mac, mtu: ethernet::DEFAULT_MTU })
    }
}

/// The card's ports, in order.
pub(super) struct Ports(heapless::Vec<Port, 2>);

impl Ports {
    /// Settles each port's type. Nothing is changed on the card.
    #[inline(never)]
    pub(super) fn choose<R: Registers>(
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        profile: &Profile,
        caps: &DeviceCaps,
    ) -> Result<Self, Error> {
        if !(1..=2).contains(&caps.num_ports()) {
            return Err(Error::WildReply("number of ports"));
        }
        let mut ports = heapless::Vec::new();
        for (number, &wanted) in (1..caps.num_ports() + 1).zip(&profile.ports) {
            let about = firmware.query(platform, Command::new(Opcode::QueryPort, number.into()));
            let port = Port::new(number, about.map_err(failed_to("query a port"))?, wanted)?;
            let _has_room = ports.push(port);
        }
        match ports.as_slice() {
            [a, b] if a.link != b.link && !caps.features().contains(Features::MIXED_PORTS) => {
                Err(Error::Invalid("this card needs the same type for both of Profile::ports"))
            }
            _ => Ok(Self(ports)),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Port> {
        self.0.iter()
    }

    pub(super) fn get(&self, number: u8) -> Result<&Port, Errno> {
        self.0.get(usize::from(number).wrapping_sub(1)).ok_or(Errno::EINVAL)
    }

    pub(super) fn has_ethernet(&self) -> bool {
        self.iter().any(|port| port.link == LinkLayer::Ethernet)
    }
}

impl<P: Platform> Driver<'_, P> {
    /// Starts each link. It trains in the background.
    #[inline(never)]
    pub(super) fn open_ports(&mut self) -> Result<(), Fault> {
        self.leave_management_to_firmware()?;
        for port in &self.setup.ports.0.clone() {
            match port.link {
                LinkLayer::InfiniBand => self.configure_infiniband(port.number)?,
                LinkLayer::Ethernet => self.configure_ethernet(port.number, port.mtu)?,
            }
            self.run(Command::new(Opcode::InitPort, port.number.into()))?;
            if port.link == LinkLayer::Ethernet {
                self.add_own_addresses(port)?;
            }
        }
        Ok(())
    }

    /// The port as `QUERY_PORT` reports it.
    pub(super) fn query_port(&mut self, number: u8) -> Result<QueryPortReply, Fault> {
        let port = *self.setup.ports.get(number)?;
        let mut reply = QueryPortReply {
            max_msg_sz: 1 << self.setup.caps.log_max_message(),
            link_layer: port.link as u8,
            gid_tbl_len: port.gids.into(),
            pkey_tbl_len: port.pkeys,
            ..QueryPortReply::default()
        };
        match port.link {
            LinkLayer::InfiniBand => self.describe_infiniband(number, &mut reply)?,
            LinkLayer::Ethernet => self.describe_ethernet(&port, &mut reply)?,
        }
        Ok(reply)
    }

    pub(super) fn gid(&mut self, number: u8, index: u8) -> Result<Gid, Fault> {
        let port = self.setup.ports.get(number)?;
        match port.link {
            _ if u16::from(index) >= port.gids => Err(Errno::EINVAL.into()),
            LinkLayer::InfiniBand => self.infiniband_gid(number, index.into()),
            LinkLayer::Ethernet => Ok(self.setup.roce.gid(port, index)?),
        }
    }

    pub(super) fn pkey(&mut self, number: u8, index: u16) -> Result<u16, Fault> {
        let port = self.setup.ports.get(number)?;
        match port.link {
            _ if index >= port.pkeys => Err(Errno::EINVAL.into()),
            LinkLayer::InfiniBand => self.infiniband_pkey(number, index.into()),
            LinkLayer::Ethernet => Ok(DEFAULT_PKEY),
        }
    }
}
