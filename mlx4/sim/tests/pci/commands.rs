//! Registers, firmware commands, hooks and injected faults.

use std::sync::mpsc;
use std::time::Duration;

use mlx4::PortState;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::eq::EventType;
use mlx4::hw::firmware::QueryFw;
use mlx4::hw::mpt::MptFlags;
use mlx4::hw::qp::{OptionalParameters, QpContext, QpMailbox};
use mlx4::hw::registers::{OWNERSHIP, RESET, RESET_VALUE, SEMAPHORE};
use mlx4_sim::{BAR_SIZES, Config, Execution, Verdict};
use zerocopy::IntoBytes;

use crate::rig::{MEMORY_AND_MASTER, PCI_COMMAND, Rig, layout};

fn config_word(rig: &Rig, offset: usize) -> u32 {
    let mut word = [0; 4];
    rig.fabric.config_read(0, offset, &mut word);
    u32::from_le_bytes(word)
}

#[test]
fn bars_report_their_sizes() {
    let mut rig = Rig::powered(Config::default());
    assert_eq!(config_word(&rig, 0), 0x1003_15b3);
    for (bar, size) in BAR_SIZES {
        let offset = 0x10 + 4 * usize::from(bar);
        rig.fabric.config_write(0, offset, &[0xff; 4]);
        assert_eq!(config_word(&rig, offset).wrapping_neg() as usize, size);
    }
}

#[test]
fn the_reset_register_clears_the_header_and_keeps_ownership() {
    let mut rig = Rig::open();
    assert_eq!([OWNERSHIP, SEMAPHORE, SEMAPHORE].map(|lock| rig.read_register(lock)), [0, 0, 1]);
    rig.write_register(RESET, RESET_VALUE);
    assert_eq!(config_word(&rig, PCI_COMMAND) as u8, 0);

    rig.fabric.config_write(0, PCI_COMMAND, &[MEMORY_AND_MASTER]);
    assert_eq!([OWNERSHIP, SEMAPHORE].map(|lock| rig.read_register(lock)), [1, 0]);
    rig.card().host_mut().toggle = false;
    rig.map_everything();
}

#[test]
fn an_unknown_command_is_refused() {
    let mut rig = Rig::open();
    rig.post_command(0x7ab, 0, 0, 0);
    assert_eq!(rig.hcr().status(), Status::BadOpcode as u8);
}

#[test]
fn a_slow_command_finishes_when_its_time_has_passed() {
    let command_latency = Duration::from_millis(3);
    let mut rig = Rig::powered(Config { command_latency, ..Config::default() });
    rig.post_command(Opcode::Nop as u16, 0, 0, 0);
    assert_eq!(rig.fabric.next_timer(), Some(command_latency));
    rig.fabric.advance(command_latency / 2);
    assert!(rig.hcr().go());
    rig.fabric.advance(command_latency / 2);
    assert!(!rig.hcr().go());
}

#[test]
fn a_transition_changes_only_the_fields_that_it_names() {
    let mut rig = Rig::open();
    let (qp, peer) = rig.pair();
    let mut mailbox =
        QpMailbox { context: QpContext { qkey: 7.into(), ..QpContext::ZERO }, ..QpMailbox::ZERO };
    mailbox.context.set_min_rnr_timer(3);
    mailbox.set_optional_parameters(OptionalParameters::RNR_TIMER);
    rig.send(Opcode::Rts2RtsQp, 0, qp.number, &mailbox).unwrap();

    let merged = rig.query::<QpMailbox>(Opcode::QueryQp, qp.number).context;
    assert_eq!((merged.min_rnr_timer(), merged.qkey.get()), (3, 0));
    assert_eq!((merged.remote_qpn.get(), merged.retry_count()), (peer.number, 2));
}

#[test]
fn hooks_see_fail_corrupt_and_hang_commands() {
    let mut rig = Rig::open();
    let (seen, mailboxes) = mpsc::channel();
    rig.card().on_command(move |command| match command.opcode {
        Opcode::Sw2HwMpt => {
            seen.send(command.mailbox.to_vec()).unwrap();
            Verdict::Fail(Status::ResourceBusy)
        }
        Opcode::Nop => Verdict::Hang,
        _ => Verdict::Run,
    });
    rig.card().on_reply(|_, reply| reply.mailbox.fill(0xee));

    let mpt = rig.describe_region(1, MptFlags::empty());
    assert_eq!(rig.send(Opcode::Sw2HwMpt, 0, mpt.key.get(), &mpt), Err(Status::ResourceBusy));
    assert_eq!(mailboxes.recv().unwrap(), mpt.as_bytes());
    assert_eq!(rig.card().mtt_entries_in_use(), 0);
    assert_eq!(rig.card().counters().commands[&Opcode::Sw2HwMpt], 1);
    assert_eq!(rig.query::<QueryFw>(Opcode::QueryFw, 0).major, 0xeeee);
    rig.post_command(Opcode::Nop as u16, 0, 0, 0);
    assert!(rig.hcr().go());
}

#[test]
fn a_catastrophic_error_fills_the_error_buffer() {
    let mut rig = Rig::open();
    let buffer = rig.query::<QueryFw>(Opcode::QueryFw, 0).error_buffer_offset.get() as usize;
    assert_eq!(rig.read_register(buffer), 0);
    rig.card().fail_catastrophically();
    assert_ne!(rig.read_register(buffer), 0);
    assert_eq!(rig.command(Opcode::Nop, 0, 0, 0), Err(Status::InternalError));
}

#[test]
fn a_removed_card_reads_as_all_ones() {
    let mut rig = Rig::open();
    rig.card().remove();
    assert_eq!((config_word(&rig, 0), rig.read_register(OWNERSHIP)), (u32::MAX, u32::MAX));
}

#[test]
fn a_port_follows_its_cable_and_its_subnet_manager() {
    let mut rig = Rig::open();
    assert_eq!(rig.port_info().state(), PortState::Active as u8);
    rig.card().set_link(1, false);
    assert_eq!(rig.port_info().state(), PortState::Down as u8);
    assert_eq!(rig.events(), [(EventType::PortChange, 0)]);

    let mut config = Config::default();
    config.ports[0].subnet_manager = false;
    let mut rig = Rig::new(Execution::AtDoorbell);
    rig.add_open_card(config, layout());
    let info = rig.port_info();
    assert_eq!((info.state(), info.lid.get()), (PortState::Init as u8, 0));
}
