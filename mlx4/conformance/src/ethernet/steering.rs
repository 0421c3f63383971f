//! Which queue gets a frame.

use core::net::{Ipv4Addr, SocketAddrV4};

use mlx4::ethernet::{Filter, Hashed, Offload, Rule, RxConfig, RxGroup, Transport};
use uverbs::Error;
use uverbs::sys::Syscalls;

use super::Bench;
use super::packet::{Packet, TO};
use super::rig::{Frames, Rig, collect, rx_config, tx_config, until};
use crate::Outcome;

const GROUP: uverbs::Mac = [1, 0, 0x5e, 1, 2, 3];

/// Sends a packet, and waits for it alone on a queue of `group`. Returns that queue, and the hash.
#[track_caller]
fn arrives<'c, S: Syscalls>(
    rig: &mut Rig<'_, 'c, S>,
    group: &mut RxGroup<'c, S>,
    packet: &Packet,
) -> Outcome<(usize, u32)> {
    rig.send(&packet.bytes(), Offload::None)?;
    let (mut frames, mut turn) = (Frames::new(), 0);
    until(rig.bench, || {
        turn = (turn + 1) % group.len();
        collect(&mut group[turn], &mut rig.cache, &mut frames).map(|()| !frames.is_empty())
    })?;
    ensure!(frames.len() == 1 && frames[0].buffer.bytes()? == packet.bytes());
    Ok((turn, frames[0].received.hash()))
}

pub(super) fn filters_pick_by_every_header<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let mut picky = RxGroup::new(&bench.pd, &rx_config(), &mut rig.cache)?;
    let (any, usual) = (Filter::to(TO), Packet::SMALL);
    let (host, port) = (Ipv4Addr::new(192, 0, 2, 9), 9);
    let (at_host, at_port) =
        (SocketAddrV4::new(host, 1000), SocketAddrV4::new(*usual.source.ip(), port));
    let udp = Filter { transport: Some(Transport::Udp), ..any };
    for (filter, taken) in [
        (Filter::to(GROUP), Packet { mac: GROUP, ..usual }),
        (Filter::BROADCAST, Packet { mac: [0xff; 6], ..usual }),
        (Filter { vlan: Some(7), ..any }, Packet { vlan: Some(7), ..usual }),
        (Filter { source: Some(host), ..any }, Packet { source: at_host, ..usual }),
        (Filter { destination: Some(host), ..any }, Packet { destination: at_host, ..usual }),
        (
            Filter { transport: Some(Transport::Tcp), ..any },
            Packet { transport: Transport::Tcp, ..usual },
        ),
        (Filter { source_port: Some(port), ..udp }, Packet { source: at_port, ..usual }),
        (Filter { destination_port: Some(port), ..udp }, Packet { destination: at_port, ..usual }),
    ] {
        let flow = picky.steer(filter)?;
        let other = Packet { vlan: taken.vlan.map(|id| id + 1), ..usual }.bytes();
        rig.send(&other, Offload::None)?;
        arrives(&mut rig, &mut picky, &taken)?;
        ensure!(rig.receive_one()?.buffer.bytes()? == other);

        refused!(rig.rx.unsteer(flow), Error::StaleHandle);
        picky.unsteer(flow)?;
        refused!(picky.unsteer(flow), Error::StaleHandle);
        rig.send(&taken.bytes(), Offload::None)?;
        rig.receive(usize::from(taken.mac == TO))?;
    }
    picky.destroy(&mut rig.cache)?;
    rig.finish()
}

pub(super) fn default_rules_take_the_rest<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let mut rest = RxGroup::new(&bench.pd, &rx_config(), &mut rig.cache)?;
    let [stranger, group] = [[2, 0, 0, 0, 0, 3], GROUP].map(|mac| Packet { mac, ..Packet::SMALL });

    let flow = rest.steer(Rule::AllMulticast)?;
    rig.send(&stranger.bytes(), Offload::None)?;
    arrives(&mut rig, &mut rest, &group)?;
    rest.unsteer(flow)?;

    rest.steer(Rule::Promiscuous)?;
    rig.send(&Packet::SMALL.bytes(), Offload::None)?;
    arrives(&mut rig, &mut rest, &stranger)?;
    arrives(&mut rig, &mut rest, &group)?;
    rig.receive(1)?;
    drop(rest);
    rig.finish()
}

/// The verification suite of Microsoft's RSS specification: the source, the destination, and the
/// hashes without and with the ports.
const VECTORS: [(&str, &str, u32, u32); 5] = [
    ("66.9.149.187:2794", "161.142.100.80:1766", 0x323e_8fc2, 0x51cc_c178),
    ("199.92.111.2:14230", "65.69.140.83:4739", 0xd718_262a, 0xc626_b0ea),
    ("24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0_a5de, 0x5c2b_394a),
    ("38.27.205.30:48228", "209.142.163.6:2217", 0x8298_9176, 0xafc7_327f),
    ("153.39.163.191:44251", "202.188.127.2:1303", 0x5d18_09c5, 0x10e8_28a2),
];

pub(super) fn the_hash_picks_the_queue<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    for (queues, hashed) in [(8, Hashed::all()), (4, Hashed::IPV4 | Hashed::TCP), (2, Hashed::IPV4)]
    {
        let config = RxConfig { queues, hashed, depth: 4, ..rx_config() };
        let mut group = RxGroup::new(&bench.pd, &config, &mut rig.cache)?;
        group.steer(Filter::to(TO))?;
        for (source, destination, of_addresses, of_ports) in VECTORS {
            let (source, destination) =
                (some!(source.parse().ok()), some!(destination.parse().ok()));
            for (transport, field) in [(Transport::Tcp, Hashed::TCP), (Transport::Udp, Hashed::UDP)]
            {
                let hash = if hashed.contains(field) { of_ports } else { of_addresses };
                let packet = Packet { source, destination, transport, ..Packet::SMALL };
                ensure!(arrives(&mut rig, &mut group, &packet)? == (hash as usize % queues, hash));
            }
        }
    }
    rig.finish()
}
