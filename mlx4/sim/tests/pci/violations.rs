//! Each kind of violation, provoked.

use std::time::Duration;

use mlx4::hw::command::{NO_OUTPUT, Opcode, Status};
use mlx4::hw::cqe::Syndrome;
use mlx4::hw::eq::EventType;
use mlx4::hw::icm::{InitHca, MapEntry};
use mlx4::hw::mpt::{Mpt, MptFlags};
use mlx4::hw::qp::{QpMailbox, QpState, RESET_DIRECTLY, Service};
use mlx4::hw::registers::{HCR, OWNERSHIP, REGISTER_BAR, RESET, RESET_VALUE};
use mlx4::hw::uar::{Arm, CQ_DOORBELL, CqDoorbell};
use mlx4::hw::wqe::{CHUNK, ControlSegment, InlineHeader, RemoteAddressSegment, SendOpcode};
use mlx4_sim::{Config, Table, Violation};
use zerocopy::IntoBytes;

use crate::rig::{EQ_ENTRIES, EQN, PAGE, PCI_COMMAND, Rig, TABLE, UAR, layout};

#[test]
fn a_bar_that_is_disabled() {
    let mut rig = Rig::powered(Config::default());
    rig.fabric.config_write(0, PCI_COMMAND, &[0]);
    assert_eq!(rig.read_register(OWNERSHIP), u32::MAX);
    rig.expect(Violation::MemoryDisabled { bar: REGISTER_BAR });
}

#[test]
fn dma_without_bus_mastering() {
    let mut rig = Rig::powered(Config::default());
    rig.fabric.config_write(0, PCI_COMMAND, &[2]);
    assert_eq!(rig.command(Opcode::QueryFw, 0, 0, 0), Err(Status::InternalError));
    rig.expect(Violation::NotBusMaster);
}

#[test]
fn a_narrow_write_to_the_command_register() {
    let mut rig = Rig::powered(Config::default());
    rig.fabric.bar_write(0, REGISTER_BAR, HCR, &[1]);
    rig.expect(Violation::BadRegisterAccess { bar: REGISTER_BAR, offset: HCR, length: 1 });
}

#[test]
fn a_reset_without_the_semaphore() {
    let mut rig = Rig::powered(Config::default());
    rig.write_register(RESET, RESET_VALUE);
    rig.expect(Violation::ResetWithoutSemaphore);
}

#[test]
fn a_mailbox_outside_memory() {
    let mut rig = Rig::powered(Config::default());
    assert_eq!(rig.command(Opcode::MapFa, 0, 1, 1 << 40), Err(Status::InternalError));
    rig.expect(Violation::DmaFault { address: 1 << 40, length: 16 });
}

#[test]
fn a_write_to_a_busy_command_register() {
    let mut rig =
        Rig::powered(Config { command_latency: Duration::from_secs(1), ..Config::default() });
    rig.post_command(Opcode::Nop as u16, 0, 0, 0);
    rig.write_register(HCR, 0);
    rig.expect(Violation::CommandRegisterBusy);
}

#[test]
fn a_toggle_that_does_not_flip() {
    let mut rig = Rig::powered(Config::default());
    rig.card().host_mut().toggle = true;
    rig.command(Opcode::Nop, 0, 0, 0).unwrap();
    rig.expect(Violation::WrongToggle);
}

#[test]
fn commands_in_the_wrong_state() {
    let mut rig = Rig::powered(Config::default());
    assert_eq!(rig.command(Opcode::InitPort, 0, 1, 0), Err(Status::BadSystemState));
    rig.expect(Violation::WrongState { opcode: Opcode::InitPort, index: 1 });

    let mut rig = Rig::open();
    assert_eq!(rig.command(Opcode::Hw2SwMpt, NO_OUTPUT, 300, 0), Err(Status::BadResourceState));
    rig.expect(Violation::WrongState { opcode: Opcode::Hw2SwMpt, index: 300 });

    let (qp, _) = rig.pair();
    assert_eq!(
        rig.send(Opcode::Init2RtrQp, 0, qp.number, &QpMailbox::ZERO),
        Err(Status::BadQpState)
    );
    rig.expect(Violation::WrongState { opcode: Opcode::Init2RtrQp, index: qp.number });
}

#[test]
fn a_block_that_is_not_aligned_to_its_size() {
    let mut rig = Rig::powered(Config::default());
    assert_eq!(
        rig.send(Opcode::MapFa, 0, 1, &MapEntry::new(0, PAGE, 1)),
        Err(Status::BadParameter)
    );
    rig.expect(Violation::Misaligned { address: PAGE, alignment: 2 * PAGE });
}

#[test]
fn a_firmware_area_that_is_too_small() {
    let mut rig = Rig::powered(Config::default());
    rig.send(Opcode::MapFa, 0, 1, &MapEntry::new(0, 0, 10)).unwrap();
    assert_eq!(rig.command(Opcode::RunFw, 0, 0, 0), Err(Status::IcmError));
    rig.expect(Violation::AreaTooSmall { opcode: Opcode::RunFw, needed: 1542, mapped: 1024 });
}

#[test]
fn icm_that_is_mapped_twice() {
    let mut rig = Rig::open();
    rig.send(Opcode::MapIcm, 0, 1, &MapEntry::new(TABLE, TABLE, 0)).unwrap();
    rig.expect(Violation::IcmMappedTwice { address: TABLE });
}

#[test]
fn tables_that_overlap() {
    let mut rig = Rig::powered(Config::default());
    rig.map_everything();
    let hca = InitHca { aux_base: 0.into(), ..layout() };
    assert_eq!(rig.send(Opcode::InitHca, 0, 0, &hca), Err(Status::BadParameter));
    rig.expect(Violation::TablesOverlap { first: Table::Qp, second: Table::Aux });
}

#[test]
fn reserved_entries_without_icm() {
    let mut rig = Rig::powered(Config::default());
    rig.map_everything();
    rig.command(Opcode::UnmapIcm, 0, 1, layout().cqs.base()).unwrap();
    assert_eq!(rig.send(Opcode::InitHca, 0, 0, &layout()), Err(Status::IcmError));
    rig.expect(Violation::UnmappedIcm { table: Table::Cq, index: 0 });
}

#[test]
fn a_qp_that_lacks_one_of_its_five_tables() {
    let mut rig = Rig::open();
    let qp = rig.qp(Service::Rc);
    rig.command(Opcode::UnmapIcm, 0, 64, layout().alt_base.get()).unwrap();
    let mailbox = QpMailbox { context: qp.context, ..QpMailbox::ZERO };
    assert_eq!(rig.send(Opcode::Rst2InitQp, 0, qp.number, &mailbox), Err(Status::IcmError));
    rig.expect(Violation::UnmappedIcm { table: Table::Alt, index: qp.number.into() });
}

#[test]
fn reserved_entries_are_accepted_and_recorded() {
    let mut rig = Rig::open();
    let mpt = rig.describe_region(1, MptFlags::empty());
    rig.enable(&Mpt { key: 255.into(), ..mpt });
    rig.expect(Violation::ReservedIndex { table: Table::Mpt, index: 255 });
    rig.enable(&Mpt { mtt_offset: (31 * 8).into(), ..mpt });
    rig.expect(Violation::ReservedIndex { table: Table::Mtt, index: 31 });
}

#[test]
fn a_reserved_protection_domain() {
    let mut rig = Rig::open();
    let mpt = rig.describe_region(1, MptFlags::empty());
    rig.enable(&Mpt { pd_flags: 3.into(), ..mpt });
    rig.expect(Violation::ReservedPd { pd: 3 });
}

#[test]
fn a_key_that_names_another_entry() {
    let mut rig = Rig::open();
    let mpt = rig.describe_region(1, MptFlags::empty());
    rig.send(Opcode::Sw2HwMpt, 0, 1000, &mpt).unwrap();
    rig.expect(Violation::KeyMismatch { index: 1000 });
}

#[test]
fn a_region_that_is_longer_than_its_pages() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    let mpt = Mpt { length: (2 * PAGE).into(), ..rig.describe_region(1, MptFlags::empty()) };
    let region = rig.enable(&mpt);
    let outcome = rig.perform(&mut qp, SendOpcode::Send, &[region.at(PAGE, 1).as_bytes()]);
    assert_eq!(outcome, Err(Syndrome::LocalProtection));
    rig.expect(Violation::PageNotPresent { index: mpt.mtt_offset.get() / 8 + 1 });
}

#[test]
fn a_cq_that_is_destroyed_under_its_qp() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    rig.command(Opcode::Hw2SwCq, NO_OUTPUT, qp.cq.number, 0).unwrap();
    rig.post(&mut qp, SendOpcode::Nop, &[]);
    rig.expect(Violation::NoSuchQueue { table: Table::Cq, number: qp.cq.number });
}

#[test]
fn a_doorbell_on_another_uar_and_so_none_at_all() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    rig.write_wqe(&mut qp, SendOpcode::Nop, ControlSegment::ZERO, &[]);
    rig.ring(UAR + 1, qp.number);
    rig.expect(Violation::WrongUar { table: Table::Qp, number: qp.number, uar: UAR + 1 });
    assert_eq!(rig.poll(&mut qp), None);
    rig.command(Opcode::ToResetQp, RESET_DIRECTLY, qp.number, 0).unwrap();
    rig.expect(Violation::MissingDoorbell { qpn: qp.number, index: 0 });
}

#[test]
fn a_stale_wqe_in_the_prefetch_window() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    // 2 KiB is 16 of these slots.
    rig.store(qp.slot(17) + CHUNK as u64, &0u32);
    rig.store(qp.slot(16) + CHUNK as u64, &0u32);
    rig.post(&mut qp, SendOpcode::Nop, &[]);
    rig.expect(Violation::UnstampedWqe { qpn: qp.number, index: 16 });
}

#[test]
fn inline_data_that_crosses_a_chunk() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    let region = rig.region();
    let remote = RemoteAddressSegment::new(region.address, region.key);
    rig.post(
        &mut qp,
        SendOpcode::Write,
        &[remote.as_bytes(), InlineHeader::new(29).as_bytes(), &[1; 29]],
    );
    rig.expect(Violation::InlineCrossesChunk { qpn: qp.number, index: 0 });
}

#[test]
fn a_blueflame_copy_that_differs_from_the_ring() {
    let mut rig = Rig::open();
    let (mut qp, _) = rig.pair();
    let mut control = ControlSegment::ZERO;
    control.set_blueflame_qpn(qp.number);
    let mut copy = rig.write_wqe(&mut qp, SendOpcode::Nop, control, &[&[1; 48]]);
    copy[63] = 2;
    rig.write_uar(1024 + UAR, 0, &copy);
    rig.expect(Violation::BlueFlameMismatch { qpn: qp.number, index: 0 });
}

#[test]
fn more_receives_than_slots() {
    let mut rig = Rig::open();
    let (mut sender, receiver) = rig.pair();
    rig.store(receiver.context.record_address.get(), &17u32.to_be_bytes());
    rig.post(&mut sender, SendOpcode::Send, &[]);
    let overrun = Violation::ReceiveOverrun { table: Table::Qp, number: receiver.number };
    assert_eq!(rig.card().take_violations().first(), Some(&overrun));
}

#[test]
fn arming_without_the_record() {
    let mut rig = Rig::open();
    let cq = rig.cq(2);
    rig.write_uar(UAR, CQ_DOORBELL, CqDoorbell::new(Arm::Any, 1, cq.number, 0).as_bytes());
    rig.expect(Violation::StaleArmRecord { cqn: cq.number });
}

#[test]
fn a_cq_that_overruns() {
    let mut rig = Rig::open();
    let cq = rig.cq(1);
    let mut qp = rig.describe_qp(Service::Rc, cq);
    rig.start(&qp);
    (0..3).for_each(|_| rig.post(&mut qp, SendOpcode::Nop, &[]));
    rig.expect(Violation::CqOverrun { cqn: qp.cq.number });
    assert_eq!(rig.events(), [(EventType::CqError, qp.cq.number), (EventType::QpFatal, qp.number)]);
    assert_eq!(rig.state(&qp), QpState::Error);
}

#[test]
fn an_eq_that_overruns() {
    let mut rig = Rig::open();
    (0..=EQ_ENTRIES).for_each(|flap| rig.card().set_link(1, flap % 2 == 1));
    rig.expect(Violation::EqOverrun { eqn: EQN });
}
