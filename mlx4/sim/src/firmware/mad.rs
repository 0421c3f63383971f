//! The subnet management agent, as far as reading attributes goes.

use mlx4::PortState;
use mlx4::hw::mad::{
    Attribute, DEFAULT_PKEY, GUIDS_PER_BLOCK, LinkSpeed, LinkWidth, NodeInfo, PKEYS_PER_BLOCK,
    PhysicalState, PortInfo, Smp,
};
use mlx4::hw::port::TABLE_SIZE;
use mlx4::hw::{U16, U64};
use zerocopy::transmute;

use super::{Outcome, output};
use crate::card::Card;
use crate::card::port::{GID_PREFIX, MELLANOX_OUI, SUBNET_MANAGER_LID, node_guid};
use crate::{Command, Host};

const DESCRIPTION: &[u8] = b"ConnectX-3 model";
const CHANNEL_ADAPTER: u8 = 1;
const FOUR_LANES: u8 = 3;

/// A block of a table whose only entry is its first.
fn block<T: Copy + Default, const N: usize>(number: u32, first: T) -> [T; N] {
    std::array::from_fn(|index| if number == 0 && index == 0 { first } else { T::default() })
}

impl<H: Host> Card<H> {
    pub(super) fn management_packet(&self, command: &Command) -> Outcome {
        let port = self.port_of(command)?;
        let request: Smp = command.layout()?;
        let mut response = Smp { method: Smp::RESPONSE, ..request };
        match self.attribute(port, &request) {
            Some(data) => response.data = data,
            None => response.status = Smp::UNSUPPORTED.into(),
        }
        output(&response)
    }

    fn attribute(&self, port: usize, request: &Smp) -> Option<[u8; 64]> {
        if !matches!(request.class, Smp::LID_ROUTED | Smp::DIRECTED_ROUTE)
            || request.method != Smp::GET
        {
            return None;
        }
        let modifier = request.modifier.get();
        Some(match Attribute::from_raw(request.attribute.get())? {
            Attribute::NodeDescription => {
                std::array::from_fn(|index| DESCRIPTION.get(index).copied().unwrap_or(0))
            }
            Attribute::NodeInfo => transmute!(self.node_info(port)),
            Attribute::PortInfo if modifier == 0 => transmute!(self.port_info(port)),
            Attribute::PortInfo => {
                transmute!(self.port_info(self.port_index(modifier as u8).ok()?))
            }
            Attribute::GuidInfo => {
                transmute!(block::<U64, GUIDS_PER_BLOCK>(
                    modifier,
                    self.chip.ports[port].guid.into()
                ))
            }
            Attribute::PkeyTable => {
                transmute!(block::<U16, PKEYS_PER_BLOCK>(modifier, DEFAULT_PKEY.into()))
            }
            // Every service level is on lane 0, and the link is not FDR10.
            Attribute::SlToVl | Attribute::ExtendedPortInfo => [0; 64],
        })
    }

    fn node_info(&self, port: usize) -> NodeInfo {
        let guid = node_guid(self.number);
        let mut info = NodeInfo {
            base_version: 1,
            class_version: 1,
            node_type: CHANNEL_ADAPTER,
            num_ports: self.config.caps.num_ports(),
            system_guid: (guid + 3).into(),
            node_guid: guid.into(),
            port_guid: self.chip.ports[port].guid.into(),
            partition_cap: (TABLE_SIZE as u16).into(),
            device_id: self.config.device_id.into(),
            revision: 1.into(),
            ..NodeInfo::ZERO
        };
        info.set_port(port as u8 + 1);
        info.set_vendor_id(MELLANOX_OUI);
        info
    }

    fn port_info(&self, port: usize) -> PortInfo {
        let (settings, state) = (&self.chip.ports[port], self.port_state(port));
        let mut info = PortInfo {
            gid_prefix: GID_PREFIX.into(),
            capabilities: settings.capabilities.into(),
            port: port as u8 + 1,
            active_width: LinkWidth::X4 as u8,
            qkey_violations: settings.qkey_violations.into(),
            guid_cap: TABLE_SIZE as u8,
            ..PortInfo::ZERO
        };
        if state == PortState::Active {
            (info.lid, info.sm_lid) = (settings.lid.into(), SUBNET_MANAGER_LID.into());
        }
        info.set_state(state as u8);
        let physical =
            if state == PortState::Down { PhysicalState::Polling } else { PhysicalState::LinkUp };
        info.set_physical_state(physical as u8);
        info.set_active_speed(LinkSpeed::Qdr as u8);
        info.set_extended_speed(PortInfo::EXTENDED_FDR);
        info.set_active_mtu(settings.mtu);
        info.set_max_mtu(settings.mtu);
        info.set_lane_cap(FOUR_LANES);
        info.set_subnet_timeout(18);
        info
    }
}
