//! An InfiniBand port, whose state and tables are read from the firmware's management agent.

use uverbs::abi::QueryPortReply;
use uverbs::sys::Registers;
use uverbs::{Errno, Fault, Gid, Mtu, PortState};
use zerocopy::{FromBytes, Immutable, KnownLayout, transmute};

use crate::hw::command::{MAILBOX_SIZE, Opcode};
use crate::hw::mad::{
    Attribute, ExtendedPortInfo, GUIDS_PER_BLOCK, IGNORE_KEYS, LinkSpeed, PKEYS_PER_BLOCK,
    PortInfo, QUERY_DEMUX, Smp,
};
use crate::hw::port::{SET_INFINIBAND, SetInfiniBandPort};
use crate::hw::{U16, U64};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::{Command, Firmware};

impl<R: Registers> Firmware<R> {
    /// Asks a port's subnet management agent.
    pub(in crate::native) fn attribute<T: FromBytes + KnownLayout + Immutable>(
        &mut self,
        platform: &impl Platform,
        port: u8,
        attribute: Attribute,
        modifier: u32,
    ) -> Result<&T, Fault> {
        let answer = self.ask_agent(platform, port, attribute, modifier)?;
        T::ref_from_bytes(&answer.data).map_err(|_| Errno::EINVAL.into())
    }

    fn ask_agent(
        &mut self,
        platform: &impl Platform,
        port: u8,
        attribute: Attribute,
        modifier: u32,
    ) -> Result<&Smp, Fault> {
        let command = Command::new(Opcode::MadIfc, port.into()).variant(IGNORE_KEYS);
        self.query(platform, command.mailbox(&Smp::get(attribute, modifier)))
    }
}

impl<P: Platform> Driver<'_, P> {
    /// We run no QP0, so the firmware must answer the subnet manager.
    pub(super) fn leave_management_to_firmware(&mut self) -> Result<(), Fault> {
        if !self.setup.caps.has_mad_demux() {
            return Ok(());
        }
        let demux = Command::new(Opcode::MadDemux, Smp::LID_ROUTED.into());
        let offer: [u8; MAILBOX_SIZE] = *self.query(demux.variant(QUERY_DEMUX))?;
        self.run(demux.mailbox(&offer))
    }

    /// Asks for the largest MTU, and as many virtual lanes as the port has buffers for.
    pub(super) fn configure_infiniband(&mut self, number: u8) -> Result<(), Fault> {
        let mut settings = SetInfiniBandPort::ZERO;
        settings.capabilities = self.port_info(number)?.capabilities;
        settings.set_change_mtu(true);
        settings.set_mtu(Mtu::Bytes4096 as u8);
        settings.set_change_lanes(true);
        settings.set_lanes(8);
        loop {
            let command = Command::new(Opcode::SetPort, number.into()).variant(SET_INFINIBAND);
            match self.run(command.mailbox(&settings)) {
                Err(fault) if fault.errno == Errno::ENOMEM && settings.lanes() > 1 => {
                    settings.set_lanes(settings.lanes() / 2);
                }
                outcome => return outcome,
            }
        }
    }

    pub(super) fn describe_infiniband(
        &mut self,
        number: u8,
        reply: &mut QueryPortReply,
    ) -> Result<(), Fault> {
        let info = self.port_info(number)?;
        reply.port_cap_flags = info.capabilities.get();
        reply.bad_pkey_cntr = info.pkey_violations.get().into();
        reply.qkey_viol_cntr = info.qkey_violations.get().into();
        reply.lid = info.lid.get();
        reply.sm_lid = info.sm_lid.get();
        reply.state = info.state();
        reply.max_mtu = info.max_mtu();
        reply.active_mtu = info.active_mtu();
        reply.lmc = info.lmc();
        reply.max_vl_num = info.lane_cap();
        reply.sm_sl = info.sm_service_level();
        reply.subnet_timeout = info.subnet_timeout();
        reply.init_type_reply = info.init_type_reply();
        reply.active_width = info.active_width & 0xf;
        reply.phys_state = info.physical_state();

        let has_extended_speeds = info.capabilities.get() & PortInfo::EXTENDED_SPEEDS != 0;
        reply.active_speed = match (info.extended_speed(), info.active_speed()) {
            _ if info.state() == PortState::Down as u8 => LinkSpeed::Sdr as u8,
            (PortInfo::EXTENDED_FDR, _) if has_extended_speeds => LinkSpeed::Fdr as u8,
            (PortInfo::EXTENDED_EDR, _) if has_extended_speeds => LinkSpeed::Edr as u8,
            (_, speed) if speed == LinkSpeed::Qdr as u8 => {
                let extended: &ExtendedPortInfo =
                    self.attribute(number, Attribute::ExtendedPortInfo, number.into())?;
                if extended.active_speed & 1 == 0 { speed } else { LinkSpeed::Fdr10 as u8 }
            }
            (_, speed) => speed,
        };
        Ok(())
    }

    pub(super) fn infiniband_gid(&mut self, number: u8, index: usize) -> Result<Gid, Fault> {
        let prefix = self.port_info(number)?.gid_prefix;
        let guids: &[U64; GUIDS_PER_BLOCK] =
            self.attribute(number, Attribute::GuidInfo, index / GUIDS_PER_BLOCK)?;
        Ok(transmute!([prefix, guids[index % GUIDS_PER_BLOCK]]))
    }

    pub(super) fn infiniband_pkey(&mut self, number: u8, index: usize) -> Result<u16, Fault> {
        let pkeys: &[U16; PKEYS_PER_BLOCK] =
            self.attribute(number, Attribute::PkeyTable, index / PKEYS_PER_BLOCK)?;
        Ok(pkeys[index % PKEYS_PER_BLOCK].get())
    }

    fn port_info(&mut self, number: u8) -> Result<&PortInfo, Fault> {
        self.attribute(number, Attribute::PortInfo, number.into())
    }

    fn attribute<T: FromBytes + KnownLayout + Immutable>(
        &mut self,
        number: u8,
        attribute: Attribute,
        modifier: usize,
    ) -> Result<&T, Fault> {
        self.hardware.firmware.attribute(self.platform, number, attribute, modifier as u32)
    }
}
