//! What is left when the card, the firmware or the platform fails, and when a file closes.

use std::time::Duration;

use mlx4::hw::command::{Opcode, Status};
use mlx4::native::{Platform, Profile};
use mlx4_sim::{Model, Options, Verdict};
use uverbs::abi::{DeallocPd, DestroyCq, DestroyQp};
use uverbs::sys::{PageRequest, Syscalls};
use uverbs::{Access, Errno, Error};

use crate::rig::{
    PAGE, Raw, address, connection, context, errno, fault, memory_held, open, rc_qp, refuse,
    region, small,
};

/// After `break_card`, the driver says `why`, and teardown frees everything with no command.
fn assert_survives(break_card: fn(&mut Model<'_>), why: &str) {
    let timeout = Duration::from_millis(20);
    let card = open(&Options {
        profile: Profile { command_timeout: timeout, ..Profile::SMALLEST },
        ..small()
    });
    let (platform, idle) = (card.platform().clone(), memory_held(card.platform()));
    {
        let context = context(&card);
        let pd = context.create_pd().unwrap();
        let region = pd.allocate(PAGE as usize, Access::READ_WRITE).unwrap();
        platform.model(break_card);

        let before = platform.now();
        let fault = fault(context.port(1));
        assert_eq!(fault.errno, Errno::EIO);
        assert!(fault.advice.unwrap().contains(why), "{fault}");
        assert!(platform.now() - before < Duration::from_secs(2));
        assert_eq!(context.check_health(), Err(Error::DeviceGone));
        assert_eq!(errno(card.file()), Errno::EIO);

        drop(region.deregister().unwrap());
        pd.destroy().unwrap();
        assert_eq!(memory_held(&platform), idle);
    }
    drop(card);
    assert_eq!(memory_held(&platform), (0, 0));
}

#[test]
fn a_catastrophic_error_is_noticed() {
    assert_survives(|card| card.fail_catastrophically(), "catastrophic");
}

#[test]
fn removal_is_noticed() {
    assert_survives(|card| card.remove(), "removed");
}

#[test]
fn a_command_that_never_ends_resets_the_card() {
    assert_survives(|card| card.on_command(|_| Verdict::Hang), "timed out");
}

#[test]
fn a_catastrophic_error_is_noticed_without_a_command() {
    let card = open(&small());
    let file = card.file().unwrap();
    assert!(!file.is_gone());
    card.platform().model(|card| card.fail_catastrophically());
    assert!(file.is_gone());
}

#[test]
fn a_refused_creation_leaves_nothing_behind() {
    let card = open(&small());
    let context = context(&card);
    let raw = Raw(&context);
    let (pd, memory) = (raw.pd().unwrap(), raw.queue_memory());
    let before = memory_held(card.platform());
    let register = || raw.register(region(pd, address(&memory), PAGE));
    // More often than there are slots.
    for _ in 0..=Profile::SMALLEST.regions {
        refuse(&card, Opcode::Sw2HwMpt, 1, Status::IcmError);
        let refusal = fault(register());
        assert_eq!((refusal.errno, refusal.firmware_status.unwrap().get()), (Errno::ENFILE, 0x0c));
        refuse(&card, Opcode::Sw2HwCq, 1, Status::ExceedsLimit);
        assert_eq!(errno(raw.cq(&memory, 10)), Errno::ENOMEM);
        for granted in [0, 1] {
            card.platform().model(|card| card.refuse_memory_after(granted));
            assert_eq!(errno(raw.cq(&memory, 10)), Errno::ENOMEM);
        }
    }
    assert_eq!(memory_held(card.platform()), before);
    raw.deregister(register().unwrap().0.mr_handle).unwrap();
}

#[test]
fn a_refused_destroy_can_be_repeated() {
    let card = open(&small());
    let context = context(&card);
    let raw = Raw(&context);
    let (cq_memory, qp_memory) = (raw.queue_memory(), raw.queue_memory());
    let before = memory_held(card.platform());
    let (pd_handle, cq_handle) = (raw.pd().unwrap(), raw.cq(&cq_memory, 10).unwrap());
    let qp_handle = raw.qp(rc_qp(&qp_memory, pd_handle, [cq_handle; 2])).unwrap();
    raw.modify(qp_handle, connection()[0]).unwrap();
    let mr_handle =
        raw.register(region(pd_handle, address(&cq_memory) + 9 * PAGE, PAGE)).unwrap().0.mr_handle;

    let destroy_cq = || raw.send(DestroyCq { cq_handle, reserved: 0 }).map(drop);
    let destroy_qp = || raw.send(DestroyQp { qp_handle, reserved: 0 }).map(drop);
    assert_eq!(errno(destroy_cq()), Errno::EBUSY);
    let steps: [(_, &dyn Fn() -> _); 3] = [
        (Opcode::ToResetQp, &destroy_qp),
        (Opcode::Hw2SwCq, &destroy_cq),
        (Opcode::Hw2SwMpt, &|| raw.deregister(mr_handle)),
    ];
    for (opcode, destroy) in steps {
        assert_eq!(errno(raw.send(DeallocPd { pd_handle })), Errno::EBUSY);
        let pinned = memory_held(card.platform());
        refuse(&card, opcode, 1, Status::InternalError);
        assert_eq!(errno(destroy()), Errno::EIO);
        assert_eq!(memory_held(card.platform()), pinned);
        destroy().unwrap();
        assert_eq!(errno(destroy()), Errno::ENOENT);
    }
    raw.send(DeallocPd { pd_handle }).unwrap();
    assert_eq!(memory_held(card.platform()), before);
}

#[test]
fn the_last_close_destroys_what_is_left_and_then_frees_abandoned_pages() {
    for refusals in [0, 1] {
        let card = open(&small());
        let idle = memory_held(card.platform());
        let owner = context(&card);
        let (cq_memory, qp_memory) = (Raw(&owner).queue_memory(), Raw(&owner).queue_memory());

        let context = context(&card);
        let last_user = context.backend().share().unwrap();
        let raw = Raw(&context);
        let pages = last_user.allocate(&PageRequest::new(PAGE as usize)).unwrap();
        let start = pages.bytes.addr().get() as u64;
        // SAFETY: the test never touches the pages.
        unsafe { last_user.abandon(pages) };
        let (pd, cq) = (raw.pd().unwrap(), raw.cq(&cq_memory, 10).unwrap());
        raw.register(region(pd, start, PAGE)).unwrap();
        raw.modify(raw.qp(rc_qp(&qp_memory, pd, [cq; 2])).unwrap(), connection()[0]).unwrap();

        let busy = memory_held(card.platform());
        drop(context);
        assert_eq!(memory_held(card.platform()), busy);
        refuse(&card, Opcode::Hw2SwMpt, refusals, Status::InternalError);
        drop(last_user);
        drop((cq_memory, qp_memory));
        assert_eq!(memory_held(card.platform()), idle);
        assert_eq!(
            owner.backend().is_gone(),
            refusals != 0,
            "only a reset makes a kept region safe"
        );
    }
}

#[test]
fn shutdown_cleans_up_after_a_forgotten_file() {
    let card = open(&small());
    let platform = card.platform().clone();
    let memory = [0_u8; 100];
    let context = context(&card);
    let raw = Raw(&context);
    raw.register(region(raw.pd().unwrap(), memory.as_ptr().addr() as u64, 100)).unwrap();
    std::mem::forget(context);
    drop(card);
    assert_eq!(memory_held(&platform), (0, 0));
}

#[test]
fn a_full_table_names_the_limit_to_raise() {
    let profile = Profile {
        files: 1,
        pds: 1,
        cqs: 1,
        qps: 1,
        regions: 1,
        mtt_entries: 8,
        ..Profile::SMALLEST
    };
    let card = open(&Options { profile, scattered: true, ..small() });
    let context = context(&card);
    let raw = Raw(&context);
    let memory = raw.queue_memory();
    let (pd, cq) = (raw.pd().unwrap(), raw.cq(&memory, 10).unwrap());
    let qp = raw.qp(rc_qp(&memory, pd, [cq; 2])).unwrap();
    let register = |pages| raw.register(region(pd, address(&memory), pages * PAGE));
    // The CQ has taken one MTT entry, and the QP three.
    let out_of_entries = fault(register(5));
    let mr = register(4).unwrap().0.mr_handle;
    for (refusal, limit) in [
        (fault(card.file()), "files"),
        (fault(raw.pd()), "pds"),
        (fault(raw.cq(&memory, 10)), "cqs"),
        (fault(raw.qp(rc_qp(&memory, pd, [cq; 2]))), "qps"),
        (fault(register(1)), "regions"),
        (out_of_entries, "mtt_entries"),
    ] {
        assert_eq!(refusal.errno, Errno::ENOMEM);
        assert!(refusal.advice.unwrap().contains(&format!("Profile::{limit}")), "{refusal}");
    }
    raw.deregister(mr).unwrap();
    raw.send(DestroyQp { qp_handle: qp, reserved: 0 }).unwrap();
    raw.send(DestroyCq { cq_handle: cq, reserved: 0 }).unwrap();
}
