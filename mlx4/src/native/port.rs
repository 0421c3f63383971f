//! Choosing each port's type, opening it, and reading its state.

use uverbs::abi::{QPF_GRH_REQUIRED, QueryPortReply};
use uverbs::sys::Registers;
use uverbs::{Errno, Error, Fault, Gid, LinkLayer, Mtu, PortState};
use zerocopy::{FromBytes, transmute};

use super::bringup::failed_to;
use super::firmware::{Command, Firmware};
use super::{Platform, Profile, roce};
use crate::hw::U16;
use crate::hw::caps::{DeviceCaps, Features};
use crate::hw::command::{MAILBOX_SIZE, Opcode};
use crate::hw::mad::{
    Attribute, ExtendedPortInfo, GUIDS_PER_BLOCK, IGNORE_KEYS, PKEYS_PER_BLOCK, PortInfo,
    QUERY_DEMUX, Smp,
};
use crate::hw::port::{
    EthernetSetting, EthernetSpeed, QueryPort, SET_ETHERNET, SET_INFINIBAND, SetEthernetPort,
    SetInfinibandPort,
};

/// What an Ethernet port starts with, and the least that Linux allows.
const DEFAULT_MTU: u16 = 1500;
const MIN_MTU: u16 = 68;
/// The Ethernet header, a VLAN tag and the FCS.
const FRAMING: u16 = 14 + 4 + 4;
/// The most that RoCE's headers take of a frame's payload, as Linux counts it.
const ROCE_HEADERS: u32 = 96;

/// Full membership of the default partition, which is the only one on Ethernet.
const DEFAULT_PKEY: u16 = 0xffff;

/// `ib_port_speed`, `ib_port_width` and `ib_port_phys_state`.
mod code {
    pub(super) const SDR: u8 = 1;
    pub(super) const QDR: u8 = 4;
    pub(super) const FDR10: u8 = 8;
    pub(super) const FDR: u8 = 16;
    pub(super) const EDR: u8 = 32;
    pub(super) const WIDTH_1X: u8 = 1;
    pub(super) const WIDTH_4X: u8 = 2;
    pub(super) const DISABLED: u8 = 3;
    pub(super) const LINK_UP: u8 = 5;
}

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

pub(super) struct Ports([Option<Port>; 2]);

impl Ports {
    /// Settles each port's type. Nothing is changed on the card.
    pub(super) fn choose<R: Registers>(
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        profile: &Profile,
        caps: &DeviceCaps,
    ) -> Result<Self, Error> {
        if !(1..=2).contains(&caps.num_ports()) {
            return Err(Error::WildReply("number of ports"));
        }
        let mut ports = [None; 2];
        for ((number, port), wanted) in (1..=caps.num_ports()).zip(&mut ports).zip(profile.ports) {
            let about = query(platform, firmware, number).map_err(failed_to("query a port"))?;
            let supports = |link| match link {
                LinkLayer::InfiniBand => about.supports_infiniband(),
                LinkLayer::Ethernet => about.supports_ethernet(),
            };
            let ethernet = about.suggests_ethernet() || !about.supports_infiniband();
            let suggested = if ethernet && about.supports_ethernet() {
                LinkLayer::Ethernet
            } else {
                LinkLayer::InfiniBand
            };
            let link = Some(wanted.unwrap_or(suggested)).filter(|&link| supports(link));
            let link =
                link.ok_or(Error::Invalid("Profile::ports asks for a type that the port lacks"))?;
            let (gids, pkeys) = match link {
                LinkLayer::InfiniBand => (1 << about.log_gids(), 1 << about.log_pkeys()),
                LinkLayer::Ethernet => (roce::GIDS as u16, 1),
            };
            *port = Some(Port { number, link, gids, pkeys, mac: about.mac, mtu: DEFAULT_MTU });
        }
        match ports {
            [Some(a), Some(b)]
                if a.link != b.link && !caps.features().contains(Features::MIXED_PORTS) =>
            {
                Err(Error::Invalid("this card needs the same type for both of Profile::ports"))
            }
            _ => Ok(Self(ports)),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Port> {
        self.0.iter().flatten().copied()
    }

    pub(super) fn get(&self, number: u8) -> Result<Port, Errno> {
        self.iter().find(|port| port.number == number).ok_or(Errno::EINVAL)
    }

    pub(super) fn has_ethernet(&self) -> bool {
        self.iter().any(|port| port.link == LinkLayer::Ethernet)
    }

    pub(super) fn set_mtu<R: Registers>(
        &mut self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        number: u8,
        mtu: u16,
    ) -> Result<(), Fault> {
        let is_it = |port: &&mut Port| (port.number, port.link) == (number, LinkLayer::Ethernet);
        let port = self.0.iter_mut().flatten().find(is_it).ok_or(Errno::EINVAL)?;
        let longest = query(platform, firmware, number)?.ethernet_mtu.get().saturating_sub(FRAMING);
        if !(MIN_MTU..=longest).contains(&mtu) {
            return Err(Fault::advising(
                Errno::EINVAL,
                "it must be at least 68, and fit the card's longest frame",
            ));
        }
        Port { mtu, ..*port }.configure_ethernet(platform, firmware)?;
        port.mtu = mtu;
        Ok(())
    }

    /// Starts each link. It trains in the background.
    pub(super) fn open<R: Registers>(
        &self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        caps: &DeviceCaps,
    ) -> Result<(), Fault> {
        // We run no QP0, so the firmware must answer the subnet manager.
        if caps.has_mad_demux() {
            let demux = Command::new(Opcode::MadDemux, Smp::LID_ROUTED.into());
            let offer: [u8; MAILBOX_SIZE] = firmware.query(platform, demux.variant(QUERY_DEMUX))?;
            firmware.run(platform, demux.mailbox(&offer))?;
        }
        self.iter().try_for_each(|port| {
            match port.link {
                LinkLayer::InfiniBand => port.configure_infiniband(platform, firmware)?,
                LinkLayer::Ethernet => port.configure_ethernet(platform, firmware)?,
            };
            firmware.run(platform, Command::new(Opcode::InitPort, port.number.into())).map(drop)
        })
    }
}

impl Port {
    /// Asks for the largest MTU, and as many virtual lanes as the port has buffers for.
    fn configure_infiniband<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
    ) -> Result<u64, Fault> {
        let capabilities = self.info(platform, firmware)?.capabilities;
        let mut settings = SetInfinibandPort { capabilities, ..SetInfinibandPort::ZERO };
        settings.set_change_mtu(true);
        settings.set_mtu(Mtu::Bytes4096 as u8);
        settings.set_change_lanes(true);
        settings.set_lanes(8);
        loop {
            let command = Command::new(Opcode::SetPort, self.number.into()).variant(SET_INFINIBAND);
            match firmware.run(platform, command.mailbox(&settings)) {
                Err(fault) if fault.errno == Errno::ENOMEM && settings.lanes() > 1 => {
                    settings.set_lanes(settings.lanes() / 2);
                }
                outcome => return outcome,
            }
        }
    }

    fn configure_ethernet<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
    ) -> Result<u64, Fault> {
        let mut settings =
            SetEthernetPort { mtu: (self.mtu + FRAMING).into(), ..SetEthernetPort::ZERO };
        settings.set_change_mtu(true);
        settings.set_change_pause(!0);
        settings.set_sends_pause(true);
        settings.set_obeys_pause(true);
        let command =
            Command::new(Opcode::SetPort, EthernetSetting::General.input_modifier(self.number));
        firmware.run(platform, command.variant(SET_ETHERNET).mailbox(&settings))
    }

    /// The port as `QUERY_PORT` reports it.
    pub(super) fn state<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        caps: &DeviceCaps,
    ) -> Result<QueryPortReply, Fault> {
        let state = match self.link {
            LinkLayer::InfiniBand => self.infiniband_state(platform, firmware)?,
            LinkLayer::Ethernet => {
                ethernet_state(&query(platform, firmware, self.number)?, self.mtu)
            }
        };
        Ok(QueryPortReply {
            max_msg_sz: 1 << caps.log_max_message(),
            link_layer: self.link as u8,
            gid_tbl_len: self.gids.into(),
            pkey_tbl_len: self.pkeys,
            ..state
        })
    }

    fn infiniband_state<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
    ) -> Result<QueryPortReply, Fault> {
        let info = self.info(platform, firmware)?;
        let has_extended_speeds = info.capabilities.get() & PortInfo::EXTENDED_SPEEDS != 0;
        let active_speed = match (info.extended_speed(), info.active_speed()) {
            _ if info.state() == PortState::Down as u8 => code::SDR,
            (1, _) if has_extended_speeds => code::FDR,
            (2, _) if has_extended_speeds => code::EDR,
            (_, code::QDR) => {
                let attribute = Attribute::ExtendedPortInfo;
                let extended: ExtendedPortInfo =
                    read_attribute(platform, firmware, self.number, attribute, self.number.into())?;
                if extended.active_speed & 1 == 0 { code::QDR } else { code::FDR10 }
            }
            (_, speed) => speed,
        };
        Ok(QueryPortReply {
            port_cap_flags: info.capabilities.get(),
            bad_pkey_cntr: info.pkey_violations.get().into(),
            qkey_viol_cntr: info.qkey_violations.get().into(),
            lid: info.lid.get(),
            sm_lid: info.sm_lid.get(),
            state: info.state(),
            max_mtu: info.max_mtu(),
            active_mtu: info.active_mtu(),
            lmc: info.lmc(),
            max_vl_num: info.lane_cap(),
            sm_sl: info.sm_service_level(),
            subnet_timeout: info.subnet_timeout(),
            init_type_reply: info.init_type_reply(),
            active_width: info.active_width & 0xf,
            active_speed,
            phys_state: info.physical_state(),
            ..QueryPortReply::default()
        })
    }

    /// An entry of an InfiniBand port's GID table.
    pub(super) fn gid<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        index: u8,
    ) -> Result<Gid, Fault> {
        if u16::from(index) >= self.gids {
            return Err(Errno::EINVAL.into());
        }
        let prefix = self.info(platform, firmware)?.gid_prefix.to_bytes();
        let (block, within) =
            (usize::from(index) / GUIDS_PER_BLOCK, usize::from(index) % GUIDS_PER_BLOCK);
        let guids: [[u8; 8]; GUIDS_PER_BLOCK] =
            read_attribute(platform, firmware, self.number, Attribute::GuidInfo, block as u32)?;
        Ok(transmute!([prefix, guids.get(within).copied().unwrap_or_default()]))
    }

    pub(super) fn pkey<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
        index: u16,
    ) -> Result<u16, Fault> {
        if index >= self.pkeys {
            return Err(Errno::EINVAL.into());
        }
        if self.link == LinkLayer::Ethernet {
            return Ok(DEFAULT_PKEY);
        }
        let block = (usize::from(index) / PKEYS_PER_BLOCK) as u32;
        let pkeys: [U16; PKEYS_PER_BLOCK] =
            read_attribute(platform, firmware, self.number, Attribute::PkeyTable, block)?;
        Ok(pkeys.get(usize::from(index) % PKEYS_PER_BLOCK).map_or(0, |pkey| pkey.get()))
    }

    fn info<R: Registers>(
        self,
        platform: &impl Platform,
        firmware: &mut Firmware<R>,
    ) -> Result<PortInfo, Fault> {
        read_attribute(platform, firmware, self.number, Attribute::PortInfo, self.number.into())
    }
}

fn ethernet_state(about: &QueryPort, mtu: u16) -> QueryPortReply {
    let larger = [Mtu::Bytes4096, Mtu::Bytes2048, Mtu::Bytes1024, Mtu::Bytes512];
    let roce_mtu = larger.into_iter().find(|size| size.bytes() + ROCE_HEADERS <= mtu.into());
    let (active_width, active_speed) = match EthernetSpeed::from_raw(about.link_speed) {
        Some(EthernetSpeed::FiftySix) => (code::WIDTH_4X, code::FDR),
        Some(EthernetSpeed::Forty) => (code::WIDTH_4X, code::QDR),
        _ => (code::WIDTH_1X, code::QDR),
    };
    let (state, phys_state) = if about.link_up() {
        (PortState::Active, code::LINK_UP)
    } else {
        (PortState::Down, code::DISABLED)
    };
    QueryPortReply {
        state: state as u8,
        max_mtu: Mtu::Bytes4096 as u8,
        active_mtu: roce_mtu.unwrap_or(Mtu::Bytes256) as u8,
        active_width,
        active_speed,
        phys_state,
        flags: QPF_GRH_REQUIRED,
        ..QueryPortReply::default()
    }
}

fn query<R: Registers>(
    platform: &impl Platform,
    firmware: &mut Firmware<R>,
    port: u8,
) -> Result<QueryPort, Fault> {
    firmware.query(platform, Command::new(Opcode::QueryPort, port.into()))
}

/// Asks a port's subnet management agent.
pub(super) fn read_attribute<T: FromBytes, R: Registers>(
    platform: &impl Platform,
    firmware: &mut Firmware<R>,
    port: u8,
    attribute: Attribute,
    modifier: u32,
) -> Result<T, Fault> {
    let request = Smp::get(attribute, modifier);
    let command = Command::new(Opcode::MadIfc, port.into()).variant(IGNORE_KEYS).mailbox(&request);
    let answer: Smp = firmware.query(platform, command)?;
    T::read_from_bytes(&answer.data).map_err(|_| Errno::EINVAL.into())
}
