//! The firmware: the command register's handshake, and which handler each command goes to.

mod boot;
mod mad;
mod memory;
mod ports;
mod qp;
mod queues;
mod steering;

use mlx4::hw::command::{MAILBOX_SIZE, NO_OUTPUT, Opcode, Status};
use mlx4::hw::cq::CqContext;
use mlx4::hw::eq::{EqContext, EventType};
use mlx4::hw::icm::{InitHca, MapEntry};
use mlx4::hw::mad::Smp;
use mlx4::hw::mpt::Mpt;
use mlx4::hw::qp::QpMailbox;
use mlx4::hw::registers::Hcr;
use mlx4::hw::srq::SrqContext;
use zerocopy::{Immutable, IntoBytes};

pub(crate) use self::boot::{Boot, Phase};
use crate::card::bus::Flagged;
use crate::card::eq::event;
use crate::card::port::Gid;
use crate::card::time::Timer;
use crate::card::{Card, Health};
use crate::{Command, Host, Reply, Table, Verdict, Violation};

/// Mailbox addresses keep their low byte clear.
const MAILBOX_ALIGNMENT: u64 = 256;

type Outcome = Result<Reply, Status>;

impl From<Flagged> for Status {
    fn from(_: Flagged) -> Self {
        Self::InternalError
    }
}

impl Reply {
    fn with_status(status: Status) -> Self {
        Self { status, immediate: None, mailbox: Vec::new() }
    }
}

fn done() -> Outcome {
    Ok(Reply::with_status(Status::Ok))
}

fn immediate(value: u64) -> Outcome {
    Ok(Reply { immediate: Some(value), ..done()? })
}

fn output<T: IntoBytes + Immutable + ?Sized>(layout: &T) -> Outcome {
    Ok(Reply { mailbox: layout.as_bytes().to_vec(), ..done()? })
}

fn ensure(condition: bool, status: Status) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(status) }
}

/// The reply of a command that takes an object back from the card.
fn hand_back<T: IntoBytes + Immutable>(command: &Command, context: &T) -> Outcome {
    if command.opcode_modifier == NO_OUTPUT { done() } else { output(context) }
}

/// How much of its input mailbox a command reads.
fn input_size(opcode: Opcode, hcr: &Hcr) -> usize {
    use Opcode::*;
    let count = hcr.input_modifier.get() as usize;
    let size = match opcode {
        MapFa | MapIcmAux | MapIcm => count.saturating_mul(size_of::<MapEntry>()),
        InitHca => size_of::<self::InitHca>(),
        Sw2HwMpt => size_of::<Mpt>(),
        Sw2HwEq => size_of::<EqContext>(),
        Sw2HwCq | ModifyCq => size_of::<CqContext>(),
        Sw2HwSrq => size_of::<SrqContext>(),
        Rst2InitQp | Init2InitQp | Init2RtrQp | Rtr2RtsQp | Rts2RtsQp | SqErr2RtsQp | Sqd2SqdQp
        | Sqd2RtsQp => size_of::<QpMailbox>(),
        MadIfc => size_of::<Smp>(),
        MgidHash => size_of::<Gid>(),
        AttachFlow => count.saturating_mul(4),
        SetPort | WriteMcg => MAILBOX_SIZE,
        _ => 0,
    };
    size.min(MAILBOX_SIZE)
}

impl<H: Host> Card<H> {
    /// The driver has set the go bit.
    pub(crate) fn post_command(&mut self) {
        let toggle = self.chip.hcr.toggle();
        if std::mem::replace(&mut self.chip.last_toggle, toggle) == toggle {
            self.bus.flag(Violation::WrongToggle);
        }
        if self.config.command_latency.is_zero() {
            self.run_command();
        } else {
            self.chip.timers.set(self.now + self.config.command_latency, Timer::Command);
        }
    }

    pub(crate) fn run_command(&mut self) {
        let hcr = self.chip.hcr;
        let reply = match self.answer(&hcr) {
            Ok(Some(reply)) => reply,
            Ok(None) => return,
            Err(status) => Reply::with_status(status),
        };
        self.chip.hcr.set_go(false);
        self.chip.hcr.set_status(reply.status as u8);
        if let Some(value) = reply.immediate {
            self.chip.hcr.output = value.into();
        }
        if hcr.event() {
            let mut eqe = event(EventType::Command, hcr.token.into());
            eqe.set_code(reply.status as u8);
            eqe.output = self.chip.hcr.output;
            self.report(eqe);
        }
    }

    /// Runs a command between its hooks and moves its mailboxes. `None` means that it hangs.
    fn answer(&mut self, hcr: &Hcr) -> Result<Option<Reply>, Status> {
        ensure(self.health == Health::Sound, Status::InternalError)?;
        let opcode = Opcode::from_raw(hcr.opcode()).ok_or(Status::BadOpcode)?;
        *self.counters.commands.entry(opcode).or_default() += 1;
        let mut mailbox = vec![0; input_size(opcode, hcr)];
        if !mailbox.is_empty() {
            self.bus.require_aligned(hcr.input.get(), MAILBOX_ALIGNMENT)?;
            self.bus.read(hcr.input.get(), &mut mailbox)?;
        }
        let command = Command {
            opcode,
            opcode_modifier: hcr.opcode_modifier(),
            input_modifier: hcr.input_modifier.get(),
            input: hcr.input.get(),
            mailbox: &mailbox,
        };
        let verdict = self.hooks.command.as_mut().map_or(Verdict::Run, |hook| hook(&command));
        let mut reply = match verdict.refusal() {
            Some(status) => Reply::with_status(status),
            None if verdict == Verdict::Hang => return Ok(None),
            None => self.dispatch(&command).unwrap_or_else(Reply::with_status),
        };
        if let Some(hook) = &mut self.hooks.reply {
            hook(&command, &mut reply);
        }
        if !reply.mailbox.is_empty() {
            self.bus.require_aligned(hcr.output.get(), MAILBOX_ALIGNMENT)?;
            self.bus.write(hcr.output.get(), &reply.mailbox)?;
        }
        Ok(Some(reply))
    }

    fn wrong_state(&mut self, command: &Command, status: Status) -> Status {
        let (opcode, index) = (command.opcode, command.input_modifier);
        self.bus.flag(Violation::WrongState { opcode, index });
        status
    }

    /// Checks the index of the object that a command names, and that it does, or does not, exist.
    fn check_object(
        &mut self,
        command: &Command,
        table: Table,
        exists: bool,
    ) -> Result<u32, Status> {
        let index = command.input_modifier;
        self.check_index(table, index)?;
        let found = match table {
            Table::Eq => self.chip.eqs.contains_key(&index),
            Table::Cq => self.chip.cqs.contains_key(&index),
            Table::Srq => self.chip.srqs.contains_key(&index),
            _ => self.entry_at(index).is_some(),
        };
        if found != exists {
            return Err(self.wrong_state(command, Status::BadResourceState));
        }
        Ok(index)
    }

    fn dispatch(&mut self, command: &Command) -> Outcome {
        use Opcode::*;
        if !self.chip.boot.phase.allows(command.opcode) {
            return Err(self.wrong_state(command, Status::BadSystemState));
        }
        match command.opcode {
            // No key is ever cached, so there is nothing to synchronise.
            Nop | SyncTpt => done(),
            QueryFw => self.query_firmware(),
            QueryAdapter => boot::query_adapter(),
            QueryDevCap => output(&self.config.caps),
            MapFa | MapIcmAux | MapIcm => self.map_pages(command),
            UnmapFa => self.stop_firmware(),
            RunFw => self.run_firmware(),
            SetIcmSize => self.set_icm_size(command),
            UnmapIcmAux => self.unmap_auxiliary_area(),
            UnmapIcm => self.unmap_icm(command),
            InitHca => self.open(command),
            QueryHca => self.query_hca(),
            QueryFunc if self.config.caps.num_system_eqs() != 0 => output(&self.config.function),
            CloseHca => self.close(),

            Sw2HwMpt => self.create_mpt(command),
            QueryMpt | Hw2SwMpt => self.query_or_destroy_mpt(command),
            Sw2HwEq => self.create_eq(command),
            MapEq => self.map_events(command),
            QueryEq | Hw2SwEq => self.query_or_destroy_eq(command),
            Sw2HwCq => self.create_cq(command),
            ModifyCq => self.modify_cq(command),
            QueryCq | Hw2SwCq => self.query_or_destroy_cq(command),
            Sw2HwSrq => self.create_srq(command),
            ArmSrq => self.arm_srq(command),
            QuerySrq | Hw2SwSrq => self.query_or_destroy_srq(command),

            Rst2InitQp => self.create_qp(command),
            Init2InitQp | Init2RtrQp | Rtr2RtsQp | Rts2RtsQp | SqErr2RtsQp | Rts2SqdQp
            | Sqd2SqdQp | Sqd2RtsQp => self.move_qp(command),
            ToErrorQp | ToResetQp => self.stop_qp(command),
            QueryQp => self.query_qp(command),
            ConfSpecialQp => self.configure_special_qps(command),

            QueryPort => self.query_port(command),
            SetPort => self.set_port(command),
            InitPort | ClosePort => self.open_or_close_port(command),
            ModStatCfg => self.static_configuration(command),
            MadIfc => self.management_packet(command),
            QueryIfStat => self.query_traffic(command),
            // The filters only spare the host frames that steering would deliver and it would drop.
            SetVlanFilter | SetMulticastFilter => self.port_of(command).and(done()),
            // The model keeps none of these counters.
            DiagRprt | DumpEthStats => output(&[0u8; MAILBOX_SIZE]),

            MgidHash => immediate(self.group_hash(&command.layout()?).into()),
            ReadMcg => self.read_group(command),
            WriteMcg => self.write_group(command),
            AttachFlow => self.attach_rule(command),
            DetachFlow => self.detach_rule(command),
            // The capabilities do not offer these.
            MadDemux | QueryFunc => Err(Status::BadOpcode),
        }
    }
}
