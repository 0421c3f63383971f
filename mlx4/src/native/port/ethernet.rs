//! An Ethernet port's MTU, pause frames and link.

use uverbs::abi::{QPF_GRH_REQUIRED, QueryPortReply};
use uverbs::{Errno, Fault, LinkLayer, Mtu, PortState};
use zerocopy::IntoBytes;

use super::Port;
use crate::hw::command::Opcode;
use crate::hw::mad::{LinkSpeed, LinkWidth, PhysicalState};
use crate::hw::port::{EthernetSetting, EthernetSpeed, QueryPort, SET_ETHERNET, SetEthernetPort};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;

/// What a port starts with, and the least that Linux allows.
pub(super) const DEFAULT_MTU: u16 = 1500;
const MIN_MTU: u16 = 68;
/// The Ethernet header, a VLAN tag and the FCS.
const FRAMING: u16 = 14 + 4 + 4;
/// The most that RoCE's headers take of a frame's payload, as Linux counts it.
const ROCE_HEADERS: u32 = 96;

impl<P: Platform> Driver<'_, P> {
    pub(in crate::native) fn set_mtu(&mut self, number: u8, mtu: u16) -> Result<(), Fault> {
        if self.setup.ports.get(number)?.link != LinkLayer::Ethernet {
            return Err(Errno::EINVAL.into());
        }
        let about: &QueryPort = self.query(Command::new(Opcode::QueryPort, number.into()))?;
        if !(MIN_MTU..=about.ethernet_mtu.get().saturating_sub(FRAMING)).contains(&mtu) {
            let advice = "it must be at least 68, and fit the card's longest frame";
            return Err(Fault::advising(Errno::EINVAL, advice));
        }
        self.configure_ethernet(number, mtu)?;
        if let Some(port) = self.setup.ports.0.iter_mut().find(|port| port.number == number) {
            port.mtu = mtu;
        }
        Ok(())
    }

    pub(super) fn configure_ethernet(&mut self, number: u8, mtu: u16) -> Result<(), Fault> {
        let mut settings = SetEthernetPort::ZERO;
        settings.mtu.set(mtu + FRAMING);
        settings.set_change_mtu(true);
        settings.set_change_pause(!0);
        settings.set_sends_pause(true);
        settings.set_obeys_pause(true);
        self.set_ethernet(number, EthernetSetting::General, settings.as_bytes())
    }

    /// The entries of a table past the end of `mailbox` are cleared.
    pub(super) fn set_ethernet(
        &mut self,
        number: u8,
        setting: EthernetSetting,
        mailbox: &[u8],
    ) -> Result<(), Fault> {
        let command = Command::new(Opcode::SetPort, setting.input_modifier(number));
        self.run(command.variant(SET_ETHERNET).mailbox(mailbox))
    }

    pub(super) fn describe_ethernet(
        &mut self,
        port: &Port,
        reply: &mut QueryPortReply,
    ) -> Result<(), Fault> {
        let about: &QueryPort = self.query(Command::new(Opcode::QueryPort, port.number.into()))?;
        let larger = [Mtu::Bytes4096, Mtu::Bytes2048, Mtu::Bytes1024, Mtu::Bytes512];
        let roce_mtu = larger.iter().find(|size| size.bytes() + ROCE_HEADERS <= port.mtu.into());
        let (width, speed) = match EthernetSpeed::from_raw(about.link_speed) {
            Some(EthernetSpeed::FiftySix) => (LinkWidth::X4, LinkSpeed::Fdr),
            Some(EthernetSpeed::Forty) => (LinkWidth::X4, LinkSpeed::Qdr),
            None => (LinkWidth::X1, LinkSpeed::Qdr),
        };
        let (state, physical_state) = if about.link_up() {
            (PortState::Active, PhysicalState::LinkUp)
        } else {
            (PortState::Down, PhysicalState::Disabled)
        };
        reply.state = state as u8;
        reply.phys_state = physical_state as u8;
        reply.max_mtu = Mtu::Bytes4096 as u8;
        reply.active_mtu = *roce_mtu.unwrap_or(&Mtu::Bytes256) as u8;
        reply.active_width = width as u8;
        reply.active_speed = speed as u8;
        reply.flags = QPF_GRH_REQUIRED;
        Ok(())
    }
}
