//! The commands of ports.

use mlx4::hw::U64;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::mad::LinkWidth;
use mlx4::hw::port::{
    EthernetSetting, EthernetSpeed, QueryPort, SET_ETHERNET, SET_INFINIBAND, SetEthernetPort,
    SetInfiniBandPort, TABLE_SIZE, TrafficCounter,
};
use mlx4::{LinkLayer, PortState};
use zerocopy::FromBytes;

use super::{Outcome, done, ensure, output};
use crate::card::Card;
use crate::card::port::{MAX_ETHERNET_MTU, MAX_MTU, Port};
use crate::{Command, Host};

const LOG_TABLE_SIZE: u8 = TABLE_SIZE.ilog2() as u8;
/// With 4,096-byte packets, a port has buffers for this many virtual lanes.
const MAX_LANES: u8 = 4;
/// The opcode modifier of `ModStatCfg` that reads a port's settings.
const QUERY_PORT_SETTINGS: u8 = 2;
/// In the input modifier of `QueryIfStat`: zero the counter after reading it.
const RESET_COUNTER: u32 = 1 << 31;

/// A table without the empty entries at its end, which every packet would have to pass.
fn table<T: FromBytes + Default + PartialEq>(command: &Command) -> Result<Vec<T>, Status> {
    let mut entries = Vec::from(command.layout::<[T; TABLE_SIZE]>()?);
    entries.truncate(
        entries.iter().rposition(|entry| *entry != T::default()).map_or(0, |last| last + 1),
    );
    Ok(entries)
}

fn set_infiniband(port: &mut Port, command: &Command) -> Result<(), Status> {
    let wanted: SetInfiniBandPort = command.layout()?;
    let mtu = if wanted.change_mtu() { wanted.mtu() } else { port.mtu };
    ensure((1..=MAX_MTU).contains(&mtu), Status::BadParameter)?;
    let lanes_fit = wanted.lanes() <= MAX_LANES << (MAX_MTU - mtu);
    ensure(lanes_fit || !wanted.change_lanes(), Status::BadSize)?;
    if wanted.reset_qkey_violations() {
        port.qkey_violations = 0;
    }
    (port.link, port.mtu, port.capabilities) =
        (LinkLayer::InfiniBand, mtu, wanted.capabilities.get());
    Ok(())
}

fn set_ethernet(port: &mut Port, command: &Command) -> Result<(), Status> {
    let setting = EthernetSetting::from_raw((command.input_modifier >> 8) as u8);
    match setting.ok_or(Status::BadParameter)? {
        EthernetSetting::General => {
            let wanted: SetEthernetPort = command.layout()?;
            if wanted.change_mtu() {
                port.ethernet_mtu = wanted.mtu.get();
            }
        }
        EthernetSetting::MacTable => port.macs = table(command)?,
        EthernetSetting::VlanTable => port.vlans = table(command)?,
        EthernetSetting::GidTable => port.gids = table(command)?,
    }
    port.link = LinkLayer::Ethernet;
    Ok(())
}

impl<H: Host> Card<H> {
    /// The index of the port with this number.
    pub(super) fn port_index(&self, number: u8) -> Result<usize, Status> {
        let ports = self.config.caps.num_ports().min(2);
        ensure((1..=ports).contains(&number), Status::BadParameter)?;
        Ok(usize::from(number - 1))
    }

    pub(super) fn port_of(&self, command: &Command) -> Result<usize, Status> {
        self.port_index(command.input_modifier as u8)
    }

    pub(super) fn query_port(&self, command: &Command) -> Outcome {
        let port = self.port_of(command)?;
        let mut reply = QueryPort {
            ethernet_mtu: MAX_ETHERNET_MTU.into(),
            link_speed: EthernetSpeed::Forty as u8,
            widths: LinkWidth::X1 as u8 | LinkWidth::X4 as u8,
            mac: self.chip.ports[port].own_mac(),
            ..QueryPort::ZERO
        };
        reply.set_link_up(self.port_state(port) != PortState::Down);
        reply.set_supports_infiniband(true);
        reply.set_supports_ethernet(true);
        reply.set_suggests_ethernet(self.config.ports[port].link == LinkLayer::Ethernet);
        reply.set_max_mtu(MAX_MTU);
        reply.set_max_lanes(MAX_LANES);
        reply.set_log_gids(LOG_TABLE_SIZE);
        reply.set_log_pkeys(LOG_TABLE_SIZE);
        reply.set_log_macs(LOG_TABLE_SIZE);
        reply.set_log_vlans(LOG_TABLE_SIZE);
        output(&reply)
    }

    pub(super) fn set_port(&mut self, command: &Command) -> Outcome {
        let port = self.port_of(command)?;
        let port = &mut self.chip.ports[port];
        match command.opcode_modifier {
            SET_INFINIBAND => set_infiniband(port, command)?,
            SET_ETHERNET => set_ethernet(port, command)?,
            _ => return Err(Status::BadOpcode),
        }
        done()
    }

    pub(super) fn open_or_close_port(&mut self, command: &Command) -> Outcome {
        let port = self.port_of(command)?;
        let open = command.opcode == Opcode::InitPort;
        self.change_port(port, |card| card.chip.ports[port].open = open);
        done()
    }

    /// Linux sets the UAR page size, which is always 4 KiB here, and reads each port's GUID.
    pub(super) fn static_configuration(&self, command: &Command) -> Outcome {
        match command.opcode_modifier {
            0 => done(),
            QUERY_PORT_SETTINGS => {
                let guid =
                    self.chip.ports[self.port_index((command.input_modifier >> 8) as u8)?].guid;
                output(&[0, 0, guid >> 32, guid & 0xffff_ffff].map(U64::new))
            }
            _ => Err(Status::BadOpcode),
        }
    }

    pub(super) fn query_traffic(&mut self, command: &Command) -> Outcome {
        let index = (command.input_modifier & !RESET_COUNTER) as usize;
        let counter = self.chip.traffic.get_mut(index).ok_or(Status::BadIndex)?;
        let reply = output(counter);
        if command.input_modifier & RESET_COUNTER != 0 {
            *counter = TrafficCounter::ZERO;
        }
        reply
    }
}
