//! The addresses of Ethernet ports, and of their peers.
//!
//! There is no IP stack here. A port's first GID follows from its MAC, and so does the MAC of a peer
//! with such a GID. Any other address is told to the driver by whoever knows the network.

use uverbs::{Errno, Fault, Gid, LinkLayer, NextHop};
use zerocopy::IntoBytes;

use super::Port;
use crate::hw::port::{EthernetSetting, MAC_VALID, VLAN_VALID};
use crate::hw::qp::Path;
use crate::hw::{U32, U64};
use crate::native::Platform;
use crate::native::card::Driver;

/// The entries of an Ethernet port's GID table.
pub(super) const GIDS: usize = 16;
const NEIGHBOURS: usize = 64;
/// The card gives the first two entries of a VLAN table meanings of its own.
const FIRST_VLAN_INDEX: usize = 2;
const MAX_VLAN: u16 = 4094;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Address {
    gid: Gid,
    vlan: Option<u16>,
}

/// A port's GID table.
#[derive(Clone, Default)]
struct Addresses(heapless::Vec<Address, GIDS>);

#[derive(Default)]
pub(in crate::native) struct Roce {
    ports: [Addresses; 2],
    neighbours: heapless::LinearMap<[u8; 16], [u8; 6], NEIGHBOURS>,
}

impl Addresses {
    /// A VLAN takes the entry that goes with the first GID on it.
    fn vlan_index(&self, vlan: u16) -> usize {
        FIRST_VLAN_INDEX + self.0.iter().take_while(|address| address.vlan != Some(vlan)).count()
    }

    fn gid_table(&self) -> [Gid; GIDS] {
        let mut table = [Gid::default(); _];
        table.iter_mut().zip(&self.0).for_each(|(entry, address)| *entry = address.gid);
        table
    }

    fn vlan_table(&self) -> [U32; FIRST_VLAN_INDEX + GIDS] {
        let mut table = [U32::ZERO; _];
        for vlan in self.0.iter().filter_map(|address| address.vlan) {
            if let Some(entry) = table.get_mut(self.vlan_index(vlan)) {
                entry.set(VLAN_VALID | u32::from(vlan));
            }
        }
        table
    }
}

impl Roce {
    pub(in crate::native) fn add_neighbour(&mut self, gid: Gid, mac: [u8; 6]) -> Result<(), Fault> {
        (self.neighbours.insert(gid.0, mac).map(drop))
            .map_err(|_| Fault::advising(Errno::ENOMEM, "a card has room for 64 neighbours"))
    }

    fn addresses(&self, port: &Port) -> Result<&Addresses, Errno> {
        self.ports.get(usize::from(port.number) - 1).ok_or(Errno::EINVAL)
    }

    /// Entries that are not in use are zeros, as under Linux.
    pub(super) fn gid(&self, port: &Port, index: u8) -> Result<Gid, Errno> {
        let gid = self.addresses(port)?.0.get(usize::from(index)).map(|address| address.gid);
        Ok(gid.unwrap_or_default())
    }

    pub(in crate::native) fn next_hop(
        &self,
        port: &Port,
        gid_index: u8,
        peer: &Gid,
    ) -> Result<NextHop, Fault> {
        let own = &self.addresses(port)?.0;
        let vlan = own.get(usize::from(gid_index)).ok_or(Errno::EINVAL)?.vlan;
        let mac = (self.neighbours.get(&peer.0).copied())
            .or_else(|| own.iter().any(|address| address.gid == *peer).then_some(port.mac))
            .or_else(|| peer.mac());
        let advice = "use the peer's link-local GID, or give its MAC to Card::add_neighbour";
        Ok(NextHop { mac: mac.ok_or(Fault::advising(Errno::EHOSTUNREACH, advice))?, vlan })
    }

    /// Adds what Ethernet needs to a path that has its GIDs.
    pub(in crate::native) fn complete_path(
        &self,
        port: &Port,
        path: &mut Path,
    ) -> Result<(), Fault> {
        let hop = self.next_hop(port, path.gid_index, &Gid(path.dgid))?;
        path.dmac = hop.mac;
        path.set_is_ethernet(true);
        // The port's MAC is the first in its table.
        path.set_source(0);
        path.set_service_level(path.service_level() << 1);
        path.set_force_priority(true);
        if let Some(vlan) = hop.vlan {
            path.vlan_index = self.addresses(port)?.vlan_index(vlan) as u8;
            path.set_has_vlan(true);
            path.set_force_vlan(true);
        }
        Ok(())
    }
}

impl<P: Platform> Driver<'_, P> {
    /// Has a port answer to its own MAC, and to the GID that follows from it.
    pub(super) fn add_own_addresses(&mut self, port: &Port) -> Result<(), Fault> {
        let mac = port.mac.iter().fold(0, |mac, &byte| mac << 8 | u64::from(byte));
        let entry = U64::new(MAC_VALID | mac);
        self.set_ethernet(port.number, EthernetSetting::MacTable, entry.as_bytes())?;
        self.add_address(port, Address { gid: Gid::of_mac(port.mac), vlan: None }).map(drop)
    }

    pub(in crate::native) fn add_gid(
        &mut self,
        number: u8,
        gid: Gid,
        vlan: Option<u16>,
    ) -> Result<u8, Fault> {
        let port = *self.setup.ports.get(number)?;
        let refusal = if port.link != LinkLayer::Ethernet {
            "the subnet manager sets the GIDs of an InfiniBand port"
        } else if gid == Gid::default() || gid.is_multicast() {
            "a port's GID cannot be all zeros, or a multicast one"
        } else if vlan.is_some_and(|vlan| vlan > MAX_VLAN) {
            "VLANs count up to 4094"
        } else {
            return self.add_address(&port, Address { gid, vlan });
        };
        Err(Fault::advising(Errno::EINVAL, refusal))
    }

    /// Returns its index in the port's GID table.
    fn add_address(&mut self, port: &Port, address: Address) -> Result<u8, Fault> {
        let mut table = self.setup.roce.addresses(port)?.clone();
        if let Some(index) = table.0.iter().position(|&known| known == address) {
            return Ok(index as u8);
        }
        let index = table.0.len() as u8;
        (table.0.push(address))
            .map_err(|_| Fault::advising(Errno::ENOMEM, "a port has room for 16 GIDs"))?;
        if address.vlan.is_some() {
            let vlans = table.vlan_table();
            self.set_ethernet(port.number, EthernetSetting::VlanTable, vlans.as_bytes())?;
        }
        self.set_ethernet(port.number, EthernetSetting::GidTable, table.gid_table().as_bytes())?;
        if let Some(kept) = self.setup.roce.ports.get_mut(usize::from(port.number) - 1) {
            *kept = table;
        }
        Ok(index)
    }
}
