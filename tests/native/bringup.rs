//! Starting and stopping the card.

use std::time::Duration;

use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::eq::EqContext;
use mlx4::hw::pci::{BUS_MASTER, COMMAND};
use mlx4::hw::registers::DEVICE_CONNECTX3_VF;
use mlx4::native::{Card, CardSlot, Platform, Profile};
use mlx4_sim::{Config, Options, SimCard, SimPlatform, Verdict};
use uverbs::{Errno, Error, Event, EventKind, LinkLayer, PortState, Subject};

use crate::rig::{context, errno, fault, memory_held, open, record, small};

/// Nothing is left of an attempt, and the next one works.
#[track_caller]
fn assert_given_back(platform: &SimPlatform) {
    assert_eq!(memory_held(platform), (0, 0));
    assert_eq!(platform.read_config(COMMAND) & BUS_MASTER, 0);
    platform.model(|card| card.on_command(|_| Verdict::Run));
    SimCard::open_on(platform.clone(), &Profile::SMALLEST).unwrap();
}

/// Meets command number `step`, counted from now, with `verdict`.
fn interfere(platform: &SimPlatform, step: usize, verdict: Verdict) {
    let mut steps = 0..;
    platform.model(|card| {
        card.on_command(move |_| if steps.next() == Some(step) { verdict } else { Verdict::Run });
    });
}

/// The opcodes of a bring-up, and of a shutdown.
fn life_cycle() -> [Vec<String>; 2] {
    let platform = SimPlatform::new(&small());
    let commands = record(&platform);
    let opcodes = || commands().into_iter().map(|command| command.opcode).collect();
    let card = SimCard::open_on(platform, &Profile::SMALLEST).unwrap();
    let start = opcodes();
    drop(card);
    [start, opcodes()]
}

const IMPATIENT: Profile =
    Profile { command_timeout: Duration::from_millis(5), ..Profile::SMALLEST };

#[test]
fn a_clean_shutdown_needs_no_reset_and_returns_every_page() {
    let platform = SimPlatform::new(&small());
    let mut slots = [const { CardSlot::new() }; Profile::SMALLEST.slots()];
    let card = Card::open(platform.clone(), &Profile::SMALLEST, &mut slots).unwrap();
    assert_eq!(memory_held(&platform).0, card.dma_bytes());
    let commands = record(&platform);
    card.close().unwrap();
    assert_eq!(commands().last().unwrap().opcode, "UnmapFa");
    assert_given_back(&platform);
}

#[test]
fn a_refused_or_hung_command_at_any_step_unwinds_the_earlier_ones() {
    let [start, _] = life_cycle();
    for (step, opcode) in start.iter().enumerate() {
        for verdict in [Verdict::Fail(Status::BadParameter), Verdict::Hang] {
            let platform = SimPlatform::new(&small());
            interfere(&platform, step, verdict);
            let outcome = SimCard::open_on(platform.clone(), &IMPATIENT).map(drop);
            match verdict {
                Verdict::Hang => {
                    assert!(fault(outcome).advice.unwrap().contains("timed out"), "{opcode}")
                }
                // Firmware may lack this command.
                _ if opcode == "ModStatCfg" => outcome.unwrap(),
                _ => {
                    let status = fault(outcome).firmware_status.unwrap().get();
                    assert_eq!(status, Status::BadParameter as u8, "{opcode}");
                }
            }
            assert_given_back(&platform);
        }
    }
}

#[test]
fn running_out_of_memory_at_any_step_unwinds_the_earlier_ones() {
    let succeeds_with = |granted: &usize| {
        let platform = SimPlatform::new(&small());
        platform.model(|card| card.refuse_memory_after(*granted));
        let Err(error) = SimCard::open_on(platform.clone(), &Profile::SMALLEST) else {
            return true;
        };
        assert_eq!(error.errno(), Some(Errno::ENOMEM));
        assert_given_back(&platform);
        false
    };
    // Five areas, each allocated and mapped.
    assert_eq!((0..).find(succeeds_with), Some(10));
}

#[test]
fn a_refusal_at_any_step_of_shutdown_still_returns_every_page() {
    let [_, stop] = life_cycle();
    for step in 0..stop.len() {
        let platform = SimPlatform::new(&small());
        let mut slots = [const { CardSlot::new() }; IMPATIENT.slots()];
        let card = Card::open(platform.clone(), &IMPATIENT, &mut slots).unwrap();
        interfere(&platform, step, Verdict::Fail(Status::InternalError));
        assert_eq!(errno(card.close()), Errno::EIO);
        assert_given_back(&platform);
    }
}

#[test]
fn the_smallest_profile_fits_in_24_mib_and_every_budget_is_close() {
    const { assert!(Profile::SMALLEST.dma_bytes(4096) <= 24 << 20) };
    let large = Profile { qps: 10_000, regions: 500_000, mtt_entries: 1 << 22, ..Profile::DEFAULT };
    for profile in [Profile::SMALLEST, Profile::DEFAULT, large] {
        for page_size in [4096, 65536] {
            let card = open(&Options { profile, page_size, ..Options::default() });
            let (taken, budget) = (memory_held(card.platform()).0, profile.dma_bytes(page_size));
            println!("{taken} of {budget} bytes on pages of {page_size}");
            assert!(taken <= budget && budget - taken < 1 << 20, "{taken} of {budget} bytes");
        }
    }
}

#[test]
fn a_profile_that_cannot_work_is_refused_by_name() {
    let attempt = |profile: Profile, slots: usize| {
        let platform = SimPlatform::new(&small());
        let error =
            Card::open(platform.clone(), &profile, &mut vec![CardSlot::new(); slots]).map(drop);
        assert_given_back(&platform);
        error.unwrap_err().to_string()
    };
    let smallest = Profile::SMALLEST;
    assert!(attempt(smallest, smallest.slots() - 1).contains("slots"));
    assert_eq!(
        attempt(Profile { files: 897, ..smallest }, 2000),
        "Profile::files is 897, but the limit is 896"
    );
    assert!(
        attempt(Profile { mtt_entries: u32::MAX, ..smallest }, 2000)
            .contains("Profile::mtt_entries")
    );
}

#[test]
fn a_virtual_function_is_pointed_to_the_linux_backend() {
    let card = Config { device_id: DEVICE_CONNECTX3_VF, ..Config::default() };
    let platform = SimPlatform::new(&Options { card, ..small() });
    let message =
        SimCard::open_on(platform.clone(), &Profile::SMALLEST).map(drop).unwrap_err().to_string();
    assert!(message.contains("virtual function") && message.contains("Linux backend"), "{message}");
    assert!(platform.model(|card| card.counters().commands.is_empty()));
}

#[test]
fn another_device_is_refused() {
    let card = Config { device_id: 0x1013, ..Config::default() };
    assert_eq!(errno(SimCard::open_with(&Options { card, ..small() })), Errno::ENODEV);
}

#[test]
fn a_card_that_has_an_owner_is_left_alone() {
    let card = open(&small());
    assert_eq!(errno(SimCard::open_on(card.platform().clone(), &Profile::SMALLEST)), Errno::EBUSY);
    context(&card).check_health().unwrap();
}

#[test]
fn firmware_that_wants_to_be_told_is_told_to_answer_the_subnet_manager() {
    let mut options = small();
    options.card.caps.set_has_mad_demux(true);
    let platform = SimPlatform::new(&options);
    let variants = std::sync::Arc::new(std::sync::Mutex::new(Vec::new()));
    let seen = variants.clone();
    platform.model(|card| {
        // SAFETY: the command that is made to succeed concerns no memory.
        unsafe { card.unguarded() }.on_reply(move |command, reply| {
            if command.opcode == Opcode::MadDemux {
                seen.lock().unwrap().push((command.opcode_modifier, command.input_modifier));
                reply.status = Status::Ok;
            }
        });
    });
    SimCard::open_on(platform, &Profile::SMALLEST).unwrap();
    assert_eq!(*variants.lock().unwrap(), [(2, 1), (0, 1)]);
}

#[test]
fn the_event_queue_is_the_first_that_the_firmware_leaves_free() {
    let event_queue = |card: Config| {
        let platform = SimPlatform::new(&Options { card, ..small() });
        let commands = record(&platform);
        SimCard::open_on(platform, &Profile::SMALLEST)?;
        Ok(commands().iter().find(|command| command.opcode == "Sw2HwEq").unwrap().input_modifier)
    };
    let (mut counted, mut shared) = (Config::default(), Config::default().with_system_eqs());
    assert_eq!(event_queue(counted.clone()), Ok(4));
    counted.caps.reserved_eqs = 21;
    assert_eq!(event_queue(counted), Ok(21));
    assert_eq!(event_queue(shared.clone()), Ok(44));
    shared.function.max_eqs = 44.into();
    assert_eq!(errno(event_queue(shared)), Errno::ENODEV);
}

#[test]
fn the_event_queue_has_room_for_every_kind_of_queue() {
    let smallest = Profile::SMALLEST;
    for profile in [
        Profile { cqs: 1000, ..smallest },
        Profile { qps: 1000, ..smallest },
        Profile { work_queues: 1000, ..smallest },
        Profile { srqs: 1000, ..smallest },
    ] {
        let platform = SimPlatform::new(&small());
        let commands = record(&platform);
        SimCard::open_on(platform, &profile).unwrap();
        let created = commands().into_iter().find(|command| command.opcode == "Sw2HwEq").unwrap();
        assert!(1 << created.layout::<EqContext>().log_size >= 2000, "{profile:?}");
    }
}

#[test]
fn a_port_without_a_subnet_manager_says_so() {
    let mut options = small();
    options.card.ports[0].subnet_manager = false;
    let card = open(&options);
    let error = card.wait_for_port(1, Duration::from_secs(1)).unwrap_err();
    assert_eq!(
        error,
        Error::PortDown { port: 1, state: PortState::Init, link: LinkLayer::InfiniBand }
    );
    assert!(error.to_string().contains("subnet manager"));
    card.wait_for_port(2, Duration::ZERO).unwrap();
    assert_eq!(errno(card.wait_for_port(3, Duration::ZERO)), Errno::EINVAL);
}

#[test]
fn the_profile_picks_each_ports_type() {
    let links = |card: Config, ports| {
        let card =
            open(&Options { card, profile: Profile { ports, ..Profile::SMALLEST }, ..small() });
        let context = context(&card);
        [1, 2].map(|number| context.port(number).unwrap()).map(|port| (port.link, port.state))
    };
    let [infiniband, ethernet] =
        [LinkLayer::InfiniBand, LinkLayer::Ethernet].map(|link| (link, PortState::Active));
    assert_eq!(links(Config::default(), [None, Some(LinkLayer::Ethernet)]), [infiniband, ethernet]);
    assert_eq!(
        links(Config::default().ethernet(), [Some(LinkLayer::InfiniBand), None]),
        [infiniband, ethernet]
    );
}

#[test]
fn events_keep_coming_after_the_ring_has_wrapped() {
    let card = open(&small());
    let context = context(&card);
    let next = || context.next_event(Duration::ZERO).unwrap();
    while next().is_some() {}
    for change in 0..1500 {
        card.platform().model(|card| card.set_link(2, change % 2 == 1));
        let kind = if change % 2 == 1 { EventKind::PortActive } else { EventKind::PortDown };
        assert_eq!(next(), Some(Event { kind, subject: Subject::Port(2) }));
        assert_eq!(next(), None);
    }
}

#[test]
fn cabled_cards_have_their_own_addresses() {
    let cards = SimCard::pair().unwrap();
    let [a, b] = cards
        .each_ref()
        .map(context)
        .map(|context| (context.port(1).unwrap().lid, context.gid(1, 0).unwrap()));
    assert!(a.0 != b.0 && a.1 != b.1 && a.1.0[..8] == b.1.0[..8], "{a:?} {b:?}");
}
