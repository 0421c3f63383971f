//! Raw Ethernet on the native driver: the suite, and what needs a second card or a say over the model.

use std::time::Duration;
use std::{mem, thread};

use mlx4::ethernet::{Delivery, Filter, Frame, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::native::Profile;
use mlx4::{EventKind, Mac, PoolCache, PoolConfig, PortState, Subject, heapless};
use mlx4_sim::{Config, Execution, Options, SimCard};
use uverbs::sys::Syscalls;

use crate::rig::{context, memory_held, open, small};

const ADDRESS: Mac = [2, 0, 0, 0, 0, 1];

fn ethernet(card: Config) -> Options {
    Options { card: card.ethernet(), ..small() }
}

fn cache<'c, S: Syscalls>(pd: &mlx4::Pd<'c, S>) -> PoolCache<'c> {
    pd.allocate_pool(&PoolConfig::new(256, 256)).unwrap().cache(8).unwrap()
}

fn shallow() -> RxConfig {
    RxConfig { depth: 64, ..RxConfig::default() }
}

/// Sends a UDP packet from each of these ports.
fn send<S: Syscalls>(pd: &mlx4::Pd<'_, S>, delivery: Delivery, ports: std::ops::Range<u16>) {
    let mut cache = cache(pd);
    let mut tx = TxQueue::new(pd, &TxConfig { delivery, ..TxConfig::default() }).unwrap();
    for port in ports {
        let ip = hex::decode("08004500001c0000000040110000c0000201c0000202").unwrap();
        let bytes =
            [&ADDRESS[..], &ADDRESS, &ip, &port.to_be_bytes(), &[0, 9, 0, 8, 0, 0]].concat();
        let mut buffer = cache.take().unwrap();
        buffer.set(&bytes).unwrap();
        assert_eq!(
            tx.tx_burst(&mut cache, &mut heapless::Vec::<_, 1>::from([Frame::new(buffer)])),
            Ok(1)
        );
    }
}

#[test]
fn the_suite_passes_on_each_kind_of_card() {
    let plain = Config::default().with_32_byte_cqes().without_blueflame();
    for options in [
        // Only the larger profile has numbers that suit BlueFlame.
        Options { profile: Profile::DEFAULT, ..ethernet(Config::default()) },
        Options { execution: Execution::Deferred { seed: 6 }, ..ethernet(Config::default()) },
        Options { scattered: true, page_size: 1 << 16, ..ethernet(plain) },
    ] {
        let card = open(&options);
        let idle = (memory_held(card.platform()), card.slots_in_use());
        let failures = Vec::from_iter(mlx4_conformance::ethernet_cases().filter_map(|case| {
            case.run(&|| card.file()).err().map(|failure| format!("{}: {failure}", case.name))
        }));
        assert!(failures.is_empty(), "{}", failures.join("\n"));
        assert_eq!((memory_held(card.platform()), card.slots_in_use()), idle);
    }
}

#[test]
fn each_thread_polls_a_queue_of_its_own() {
    let [near, far] = SimCard::pair_with(&ethernet(Config::default())).unwrap();
    let (near, far) = (context(&near), context(&far));
    let pd = near.create_pd().unwrap();
    let pool = pd.allocate_pool(&PoolConfig::new(512, 256)).unwrap();
    let config = RxConfig { queues: 4, ..shallow() };
    let mut group = RxGroup::new(&pd, &config, &mut pool.cache(8).unwrap()).unwrap();
    group.steer(Filter::to(ADDRESS)).unwrap();
    send(&far.create_pd().unwrap(), Delivery::Wire, 0..64);

    thread::scope(|scope| {
        for (queue, index) in group.iter_mut().zip(0..) {
            let mut cache = pool.cache(8).unwrap();
            scope.spawn(move || {
                let mut frames = heapless::Vec::<_, 64>::new();
                assert_ne!(queue.rx_burst(&mut cache, &mut frames).unwrap(), 0);
                assert!(frames.iter().all(|frame| frame.received.hash() % 4 == index));
            });
        }
    });
    assert_eq!(group.iter().map(|queue| queue.counters().frames).sum::<u64>(), 64);
}

#[test]
fn the_delivery_says_who_sees_a_frame() {
    let cards = SimCard::pair_with(&ethernet(Config::default())).unwrap();
    let contexts = cards.each_ref().map(context);
    let pds = contexts.each_ref().map(|context| context.create_pd().unwrap());
    let mut listeners = pds.each_ref().map(|pd| {
        let mut cache = cache(pd);
        let mut group = RxGroup::new(pd, &shallow(), &mut cache).unwrap();
        group.steer(Filter::to(ADDRESS)).unwrap();
        move || group[0].rx_burst(&mut cache, &mut heapless::Vec::<_, 4>::new()).unwrap()
    });
    for (delivery, seen) in
        [(Delivery::Wire, [0, 1]), (Delivery::WireAndPort, [1, 1]), (Delivery::Port, [1, 0])]
    {
        send(&pds[0], delivery, 0..1);
        assert_eq!(listeners.each_mut().map(|count| count()), seen, "{delivery:?}");
    }
}

#[test]
fn a_link_that_changes_raises_an_event() {
    let card = open(&ethernet(Config::default()));
    let context = context(&card);
    assert_ne!(context.link(1).unwrap().mac, context.link(2).unwrap().mac);
    for (is_up, kind, state) in [
        (false, EventKind::PortDown, PortState::Down),
        (true, EventKind::PortActive, PortState::Active),
    ] {
        card.platform().model(|card| card.set_link(2, is_up));
        let event = context.next_event(Duration::from_secs(1)).unwrap().unwrap();
        assert_eq!((event.kind, event.subject), (kind, Subject::Port(2)));
        assert_eq!(context.port(2).unwrap().state, state);
    }
}

#[test]
fn each_refusal_names_its_fix() {
    let refusal = |options: Options, queues| {
        let card = open(&options);
        let context = context(&card);
        let pd = context.create_pd().unwrap();
        let group = RxGroup::new(&pd, &RxConfig { queues, ..shallow() }, &mut cache(&pd));
        let second = group.and_then(|mut group| {
            group.steer(Filter::BROADCAST)?;
            RxGroup::new(&pd, &RxConfig { queues, ..shallow() }, &mut cache(&pd))
        });
        second.err().unwrap().to_string()
    };
    let mut old_firmware = Config::default();
    old_firmware.caps.set_has_flow_steering(false);
    let profile = Profile { work_queues: 3, ..Profile::SMALLEST };
    for (message, fix) in [
        (refusal(small(), 1), "choose Ethernet in the native driver's Profile::ports"),
        (refusal(ethernet(old_firmware), 1), "a firmware that has it; update it"),
        (
            refusal(Options { profile, ..ethernet(Config::default()) }, 2),
            "raise Profile::work_queues",
        ),
    ] {
        assert!(message.contains(fix), "{message}");
    }
}

#[test]
fn forgotten_queues_end_with_their_file() {
    let card = open(&ethernet(Config::default()));
    let objects = || (card.slots_in_use(), card.platform().model(|card| card.objects()));
    let idle = objects();
    let context = context(&card);
    let pd = context.create_pd().unwrap();
    let mut group =
        RxGroup::new(&pd, &RxConfig { queues: 2, ..shallow() }, &mut cache(&pd)).unwrap();
    group.steer(Filter::to(ADDRESS)).unwrap();
    mem::forget(group);
    // The forgotten buffers keep their region, so this still lands in memory that is theirs.
    send(&pd, Delivery::Port, 0..8);
    drop(pd);
    drop(context);
    assert_eq!(objects(), idle);
}
