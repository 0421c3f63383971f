//! What a firmware test is given: traces, faults, forgeries, raw commands and read-back.

use std::num::NonZeroU32;
use std::sync::Mutex;
use std::time::Duration;
use std::{fmt, iter};

use mlx4::hw::command::{Command, MAILBOX_SIZE, Opcode, Reply, Status};
use mlx4::hw::firmware::QueryFw;
use mlx4::hw::mpt::{Mtt, key_to_index};
use mlx4::native::{self, Card, CommandInjector, Profile, Resource, ResourceInjector, Verdict};
use mlx4::{QpConfig, QueueSlot, Queues};
use mlx4_sim::{Options, SimPlatform};
use uverbs::command::{Request, Verb};
use uverbs::sys::{self, Injector, OperationKind, Syscalls, Tracer, When};
use uverbs::{Access, Errno, Error, Slot};

use crate::rig::{Context, PAGE, context, errno, fault, memory_held, open, refuse, small};

type HookedCard<'a> = Card<'a, native::Hooked<'a, SimPlatform, dyn native::Hook + 'a>>;

fn with_card(hook: &dyn native::Hook, forges: bool, test: impl FnOnce(&HookedCard<'_>)) {
    let profile = Profile { command_timeout: Duration::from_millis(5), ..Profile::SMALLEST };
    let (model, mut slots) =
        (SimPlatform::new(&small()), vec![native::CardSlot::new(); profile.slots()]);
    let platform = match forges {
        false => native::Hooked::new(model.clone(), hook),
        // SAFETY: the tests forge only a version number.
        true => unsafe { native::Hooked::forging(model.clone(), hook) },
    };
    test(&Card::open(platform, &profile, &mut slots).unwrap());
    assert_eq!(memory_held(&model), (0, 0));
    assert_eq!(model.model(|card| card.take_violations()), []);
}

#[test]
fn a_trace_has_each_command_with_its_reply_or_its_failure() {
    let lines = Mutex::new(Vec::new());
    let tracer = Tracer(|line: fmt::Arguments| lines.lock().unwrap().push(line.to_string()));
    let hooks = (CommandInjector::new(), &tracer);
    with_card(&hooks, false, |card| {
        let mut slots = [const { Slot::new() }; 3];
        let file = sys::Hooked::new(card.file().unwrap(), &tracer as &dyn sys::Hook);
        let context = Context::open(file, &mut slots).unwrap();
        let pd = context.create_pd().unwrap();
        lines.lock().unwrap().clear();
        let region = pd.allocate(0x123, Access::LOCAL_WRITE).unwrap();
        hooks.0.fail(When::next(1), Status::RegionBound);
        let region = region.deregister().unwrap_err().value;

        let (start, key, handle) = (region.iova(), region.rkey(), region.handle());
        let index = key_to_index(key);
        let refusal = "still in use (EBUSY), firmware status 0x21";
        let lines = lines.lock().unwrap().clone();
        assert_eq!(lines[0], "uverbs   allocate 291 bytes as Pages -> ok");
        assert!(lines[1].starts_with(&format!("firmware Sw2HwMpt {index:#x} {{")), "{}", lines[1]);
        assert!(lines[1].contains(&format!(" start={start:#x} length=0x123 ")), "{}", lines[1]);
        assert_eq!(
            lines[2..],
            [
                format!(
                    "uverbs   reg_mr {{start={start:#x} length=0x123 hca_va={start:#x} \
                     pd_handle={:#x} access_flags=0x1}} -> ok \
                     {{mr_handle={handle:#x} lkey={key:#x} rkey={key:#x}}}",
                    pd.handle()
                ),
                format!("firmware Hw2SwMpt {index:#x} variant 1 -> {refusal}"),
                format!("uverbs   dereg_mr {{mr_handle={handle:#x}}} -> {refusal}"),
            ]
        );
    });
}

#[test]
fn an_injector_counts_only_its_kind_and_repeats_with_its_seed() {
    let faults: Injector = Injector::new();
    let calls = || iter::repeat_n([OperationKind::Allocate, Verb::RegMr.into()], 500).flatten();
    let failing = |when| {
        faults.fail_only(Verb::RegMr, when, Errno::EIO);
        let hits = calls().enumerate().filter(|&(_, kind)| faults.decide(kind).is_some());
        Vec::from_iter(hits.map(|(call, _)| call))
    };
    assert_eq!(failing(When::Calls(2..4)), [5, 7]);
    assert_eq!((faults.disarm(), faults.decide(Verb::RegMr)), (2, None));
    let randomly = |seed| failing(When::Randomly { seed, one_in: NonZeroU32::new(5).unwrap() });
    assert!((70..130).contains(&randomly(1).len()));
    assert!(randomly(1) == randomly(1) && randomly(1) != randomly(2));
}

#[test]
fn a_hung_command_resets_the_card_and_a_refused_resource_does_not() {
    let hooks = (CommandInjector::new(), ResourceInjector::new());
    with_card(&hooks, false, |card| {
        let mut slots = [const { Slot::new() }; 2];
        let context = Context::open(card.file().unwrap(), &mut slots).unwrap();
        let pd = context.create_pd().unwrap();
        for resource in [Resource::Memory, Resource::DmaMapping] {
            hooks.1.fail_only(resource, When::next(1), Errno::EAGAIN);
            assert_eq!(errno(pd.allocate(1, Access::empty())), Errno::EAGAIN);
        }
        pd.allocate(1, Access::empty()).unwrap();
        hooks.0.fail(When::next(1), Verdict::Hang);
        assert!(fault(pd.allocate(1, Access::empty())).advice.unwrap().contains("timed out"));
        assert!(context.backend().is_gone());
    });
}

#[test]
fn a_safe_hook_cannot_forge_a_success() {
    let nop = Command::new(Opcode::Nop, 0);
    let faults = CommandInjector::new();
    with_card(&faults, false, |card| {
        faults.fail(When::next(1), Status::Ok);
        // SAFETY: the command does nothing.
        assert_eq!(errno(unsafe { card.execute(nop, &mut []) }), Errno::EIO);
    });
    let card = open(&small());
    refuse(&card, Opcode::Nop, 1, Status::Ok);
    // SAFETY: the command does nothing.
    assert_eq!(errno(unsafe { card.execute(nop, &mut []) }), Errno::EIO);
}

/// Inverts the firmware's version, in the reply that tells it.
struct Liar;

impl native::Hook for Liar {
    fn forge(&self, command: &Command<'_>, reply: &mut Reply<'_>) {
        if command.opcode == Opcode::QueryFw {
            reply.mailbox[std::mem::offset_of!(QueryFw, major) + 1] ^= 0xff;
        }
    }
}

impl sys::Hook for Liar {
    fn forge(&self, request: &Request, reply: &mut [u8]) {
        if request.verb() == Verb::QueryDevice {
            reply[4] ^= 0xff;
        }
    }
}

#[test]
fn a_reply_is_forged_only_behind_the_unsafe_constructor() {
    fn major(backend: impl Syscalls) -> u64 {
        Context::open(backend, &mut []).unwrap().device().fw_ver >> 32
    }
    for (forges, expected) in [(false, 2), (true, 0xfd)] {
        with_card(&Liar, forges, |card| assert_eq!(major(card.file().unwrap()), expected));
    }
    let card = open(&small());
    assert_eq!(major(sys::Hooked::new(card.file().unwrap(), &Liar)), 2);
    // SAFETY: only a version number is forged.
    assert_eq!(major(unsafe { sys::Hooked::forging(card.file().unwrap(), &Liar) }), 0xfd);
}

#[test]
fn raw_commands_reach_the_firmware_unless_they_cannot_be_posted() {
    let card = open(&small());
    let nop = Command::new(Opcode::Nop, 0);
    // SAFETY: these commands are a query, do nothing, or are refused.
    unsafe {
        let about: QueryFw = card.query(Command::new(Opcode::QueryFw, 0)).unwrap();
        assert_eq!((about.major.get(), about.minor.get()), (2, 33));
        let unknown = fault(card.execute(Command::new(0x7ab_u16, 0), &mut []));
        assert_eq!(unknown.firmware_status.unwrap().get(), Status::BadOpcode as u8);
        for refused in [
            card.execute(Command::new(0x1031_u16, 0), &mut []),
            card.execute(nop.variant(16), &mut []),
            card.execute(nop.mailbox(&[0_u8; MAILBOX_SIZE + 1]), &mut []),
            card.execute(nop, &mut [0; MAILBOX_SIZE + 1]),
        ] {
            assert!(matches!(refused, Err(Error::OverLimit { .. })), "{refused:?}");
        }
    }
}

#[test]
fn the_cards_own_state_can_be_read_back() {
    use native::Platform;
    let card = open(&Options { scattered: true, ..small() });
    let context = context(&card);
    let pd = context.create_pd().unwrap();
    let region = pd.allocate(3 * PAGE as usize, Access::READ_WRITE).unwrap();
    let mpt = card.read_mpt(region.rkey()).unwrap();
    assert_eq!((mpt.start.get(), mpt.length.get()), (region.iova(), 3 * PAGE));
    assert_eq!(mpt.pd(), pd.response().pdn);

    let mut entries = [Mtt::ZERO; 3];
    card.read_mtts(mpt.mtt_offset.get(), &mut entries).unwrap();
    let range =
        native::DmaRange { start: region.iova() as usize, len: region.len(), writable: true };
    for (entry, page) in entries.iter().zip((range.start..).step_by(PAGE as usize)) {
        assert_eq!(entry.bus_address(), Some(card.platform().bus_run(range, 0, page).bus_address));
    }
    assert!(matches!(card.read_mtts(4, &mut entries), Err(Error::Invalid(_))));
    assert!(matches!(card.read_mtts(!7, &mut entries), Err(Error::OutOfBounds { .. })));

    let mut slots = [const { QueueSlot::new() }; 2];
    let mut queues = Queues::new(&context, &mut slots).unwrap();
    let cq = queues.create_cq(200).unwrap();
    let qp = queues.create_qp(&pd, cq, &QpConfig::default()).unwrap();
    let (cqn, own) = (queues.cq_response(cq).unwrap().cqn, queues.endpoint(qp).unwrap());
    queues.connect(qp, &own).unwrap();
    assert_eq!(card.read_cq(cqn).unwrap().log_size(), 8);
    let pair = card.read_qp(own.qpn.get()).unwrap();
    assert_eq!((pair.remote_qpn.get(), pair.send_cqn.get()), (own.qpn.get(), cqn));
    // The file, and one object of each kind.
    assert_eq!(card.slots_in_use(), 5);
}
