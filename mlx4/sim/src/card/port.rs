//! Ports and their addresses.

use mlx4::hw::cqe::Cqe;
use mlx4::hw::eq::{EventType, PortChange};
use mlx4::hw::port::{MAC_VALID, VLAN_VALID};
use mlx4::hw::qp::Path;
use mlx4::hw::{U32, U64};
use mlx4::{LinkLayer, PortState};

use super::eq::event;
use super::{Card, Health};
use crate::{Host, PortConfig};

pub(crate) type Gid = [u8; 16];
pub(crate) type Mac = [u8; 6];

pub(crate) const MELLANOX_OUI: u32 = 0x02c9;
pub(crate) const SUBNET_MANAGER_LID: u16 = 1;
pub(crate) const GID_PREFIX: u64 = 0xfe80 << 48;
/// An MTU of 4,096 bytes, as InfiniBand encodes it.
pub(crate) const MAX_MTU: u8 = 5;
pub(crate) const MAX_ETHERNET_MTU: u16 = 9900;
/// Traps, SL mapping, LED info, system image GUID, extended speeds, communication management,
/// device management notices, capability notices and client reregistration.
const DEFAULT_CAPABILITIES: u32 = 0x0251_4868;

/// The GUID of a card. Its ports' GUIDs, and MACs, follow it.
pub(crate) fn node_guid(card: usize) -> u64 {
    u64::from(MELLANOX_OUI) << 40 | 0x03 << 32 | (card as u64 + 1) << 4
}

/// Where a packet is going.
pub(crate) struct Address {
    pub(crate) lid: u16,
    pub(crate) mac: Mac,
    pub(crate) gid: Option<Gid>,
}

impl Address {
    #[inline]
    pub(crate) fn of(path: &Path) -> Self {
        Self { lid: path.dlid.get(), mac: path.dmac, gid: path.has_grh().then_some(path.dgid) }
    }
}

/// What a completion says about where a packet came from.
pub(crate) enum Sender {
    InfiniBand { lid: u16, service_level: u8 },
    Ethernet { mac: Mac, vlan: Option<u16> },
}

impl Sender {
    #[inline]
    pub(crate) fn describe(&self, cqe: &mut Cqe) {
        match *self {
            Self::InfiniBand { lid, service_level } => {
                cqe.slid = lid.into();
                cqe.set_service_level(service_level);
            }
            Self::Ethernet { mac: [first, second, rest @ ..], vlan } => {
                (cqe.slid, cqe.status) = ([first, second].into(), rest.into());
                report_vlan(cqe, vlan);
            }
        }
    }
}

pub(crate) fn report_vlan(cqe: &mut Cqe, tag: Option<u16>) {
    if let Some(tag) = tag {
        cqe.vlan_qpn |= Cqe::VLAN_PRESENT;
        cqe.sl_vid = tag.into();
    }
}

/// A port's settings. Reset clears them.
pub(crate) struct Port {
    pub(crate) link: LinkLayer,
    pub(crate) open: bool,
    pub(crate) lid: u16,
    pub(crate) guid: u64,
    pub(crate) capabilities: u32,
    pub(crate) mtu: u8,
    pub(crate) qkey_violations: u16,
    /// The longest frame that an Ethernet port takes, FCS included.
    pub(crate) ethernet_mtu: u16,
    pub(crate) macs: Vec<U64>,
    pub(crate) vlans: Vec<U32>,
    pub(crate) gids: Vec<Gid>,
}

fn mac_of(entry: u64) -> Mac {
    let [_, _, mac @ ..] = entry.to_be_bytes();
    mac
}

impl Port {
    pub(crate) fn new(card: usize, port: usize, config: &PortConfig) -> Self {
        Self {
            link: config.link,
            open: false,
            lid: SUBNET_MANAGER_LID + (1 + 2 * card + port) as u16,
            guid: node_guid(card) + 1 + port as u64,
            capabilities: DEFAULT_CAPABILITIES,
            mtu: MAX_MTU,
            qkey_violations: 0,
            ethernet_mtu: 1522,
            macs: Vec::new(),
            vlans: Vec::new(),
            gids: Vec::new(),
        }
    }

    /// The MAC in the card's flash.
    pub(crate) fn own_mac(&self) -> Mac {
        mac_of(u64::from(MELLANOX_OUI) << 24 | self.guid & 0xff_ffff)
    }

    fn mac(&self, index: u8) -> Option<Mac> {
        let entry = self.macs.get(usize::from(index))?.get();
        (entry & MAC_VALID != 0).then(|| mac_of(entry))
    }

    /// The VLAN tag of a connection's packets.
    #[inline]
    pub(crate) fn vlan_tag(&self, path: &Path) -> Option<u16> {
        let entry = self.vlans.get(usize::from(path.vlan_index)).filter(|_| path.has_vlan())?.get();
        let priority = u16::from(path.service_level() >> 1);
        (entry & VLAN_VALID != 0).then_some(priority << 13 | entry as u16 & 0xfff)
    }

    #[inline]
    pub(crate) fn sender(&self, path: &Path, service_level: u8, vlan: Option<u16>) -> Sender {
        match self.link {
            LinkLayer::InfiniBand => Sender::InfiniBand { lid: self.lid, service_level },
            LinkLayer::Ethernet => {
                Sender::Ethernet { mac: self.mac(path.source()).unwrap_or_default(), vlan }
            }
        }
    }

    pub(crate) fn gid(&self, index: u8) -> Gid {
        match self.link {
            LinkLayer::InfiniBand if index == 0 => {
                (u128::from(GID_PREFIX) << 64 | u128::from(self.guid)).to_be_bytes()
            }
            LinkLayer::InfiniBand => Gid::default(),
            LinkLayer::Ethernet => self.gids.get(usize::from(index)).copied().unwrap_or_default(),
        }
    }

    #[inline]
    pub(crate) fn answers_to(&self, address: &Address) -> bool {
        match self.link {
            LinkLayer::InfiniBand => {
                address.lid == self.lid && address.gid.is_none_or(|gid| gid == self.gid(0))
            }
            LinkLayer::Ethernet => {
                (0..self.macs.len() as u8).any(|index| self.mac(index) == Some(address.mac))
                    && address.gid.is_some_and(|gid| gid != [0; 16] && self.gids.contains(&gid))
            }
        }
    }
}

impl<H: Host> Card<H> {
    #[inline]
    pub(crate) fn port_state(&self, port: usize) -> PortState {
        let (config, settings) = (&self.config.ports[port], &self.chip.ports[port]);
        let has_carrier = config.switch.is_some() && self.plugged[port];
        if !has_carrier || !settings.open || self.health != Health::Sound {
            PortState::Down
        } else if settings.link == LinkLayer::InfiniBand && !config.subnet_manager {
            PortState::Init
        } else {
            PortState::Active
        }
    }

    /// Applies `change`, and reports it if the port becomes active or stops being so.
    pub(crate) fn change_port(&mut self, port: usize, change: impl FnOnce(&mut Self)) {
        let was_active = self.port_state(port) == PortState::Active;
        change(self);
        if was_active != (self.port_state(port) == PortState::Active) {
            let mut eqe = event(EventType::PortChange, 0);
            eqe.subtype = if was_active { PortChange::Down } else { PortChange::Active } as u8;
            eqe.set_port(port as u8 + 1);
            self.report(eqe);
        }
    }
}
