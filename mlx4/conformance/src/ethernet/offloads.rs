//! What the card computes.

use mlx4::ethernet::{Device, Network, Offload, Transport, TxConfig};
use smoltcp::phy::{Device as _, RxToken, TxToken};
use smoltcp::time::Instant;
use uverbs::Error;
use uverbs::sys::Syscalls;

use super::Bench;
use super::packet::{ETHERNET, IPV4, Packet, TCP};
use super::rig::{Frames, Rig, rx_config, tx_config, until};
use crate::Outcome;

const HOP_LIMIT: usize = ETHERNET + 8;

pub(super) fn the_card_fills_in_and_checks_checksums<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &TxConfig { inline: 104, ..tx_config() })?;
    for (transport, len) in
        [(Transport::Tcp, 99), (Transport::Udp, 99), (Transport::Tcp, 999), (Transport::Udp, 999)]
    {
        let packet = Packet { transport, len, ..Packet::SMALL };
        let (right, blank) = (packet.bytes(), Packet { has_checksums: false, ..packet }.bytes());
        rig.send(&blank, Offload::Checksums)?;
        let frame = rig.receive_one()?;
        let found = frame.received;
        ensure!(frame.buffer.bytes()? == right && !found.is_fragment());
        ensure!(found.network() == Some(Network::Ipv4) && found.transport() == Some(transport));
        ensure!(found.is_ip_checksum_good() && found.is_transport_checksum_good());

        rig.send(&blank, Offload::IpChecksum)?;
        let frame = rig.receive_one()?;
        let (ip, rest) = frame.buffer.bytes()?.split_at(ETHERNET + IPV4);
        ensure!(right.starts_with(ip) && blank.ends_with(rest));

        for (damaged, is_ip_good) in [(len - 1, true), (HOP_LIMIT, false)] {
            let mut bytes = right.clone();
            bytes[damaged] ^= 1;
            rig.send(&bytes, Offload::None)?;
            let found = rig.receive_one()?.received;
            ensure!(found.is_ip_checksum_good() == is_ip_good);
            ensure!(!found.is_transport_checksum_good());
        }
    }
    rig.finish()
}

pub(super) fn the_card_cuts_up_a_tcp_packet<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    const HEADERS: usize = ETHERNET + IPV4 + TCP;
    const PAYLOAD: usize = 7000;
    let config = TxConfig { segments: 5, segmentation_header: HEADERS as u8, ..tx_config() };
    let mut rig = Rig::new(bench, &rx_config(), &config)?;
    let packet = Packet { transport: Transport::Tcp, len: HEADERS + PAYLOAD, ..Packet::SMALL };
    let whole = Packet { has_checksums: false, ..packet }.bytes();
    let offload = |mss| Offload::Segmentation { header_len: HEADERS as u8, mss };
    // The headers may have a buffer of their own. The rounds lap the ring.
    for (mss, first) in [(1460, HEADERS), (999, 2048)].into_iter().cycle().take(40) {
        let mut frames = Frames::new();
        rig.load(&mut frames, &whole[..first], offload(mss as u16))?;
        frames[0].continues = true;
        rig.load(&mut frames, &whole[first..], Offload::None)?;
        rig.flush(&mut frames)?;
        for (frame, position) in rig.receive(PAYLOAD.div_ceil(mss))?.iter().zip((0..).step_by(mss))
        {
            let expected =
                Packet { len: HEADERS + mss.min(PAYLOAD - position), position, ..packet };
            // Each IP header has an identification of its own.
            ensure!(
                frame.buffer.bytes()?[ETHERNET + IPV4..] == expected.bytes()[ETHERNET + IPV4..]
            );
            ensure!(frame.received.is_ip_checksum_good());
        }
    }
    rig.send(&whole, offload(rig.tx.mtu()))?;
    ensure!(rig.tx.counters().oversize == 1);
    let mut frames = Frames::new();
    rig.load(&mut frames, &whole, offload(0))?;
    refused!(rig.tx.tx_burst(&mut rig.cache, &mut frames), Error::Invalid(_));
    drop(frames);
    rig.finish()
}

pub(super) fn smoltcp_sees_only_sound_frames<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let packet = Packet { transport: Transport::Tcp, ..Packet::SMALL };
    for damaged in [packet.len - 1, HOP_LIMIT] {
        let mut bytes = packet.bytes();
        bytes[damaged] ^= 1;
        rig.send(&bytes, Offload::None)?;
    }
    let mut device = Device::new(&mut rig.rx[0], &mut rig.tx, rig.pool.cache(4)?)?;
    let sums = device.capabilities().checksum;
    ensure!([sums.ipv4, sums.tcp, sums.udp].iter().all(|sum| !sum.rx() && !sum.tx()));

    let blank = Packet { has_checksums: false, ..packet }.bytes();
    some!(device.transmit(Instant::ZERO))
        .consume(blank.len(), |bytes| bytes.copy_from_slice(&blank));
    let mut is_right = None;
    until(bench, || {
        let tokens = device.receive(Instant::ZERO);
        is_right = tokens.map(|(frame, _)| frame.consume(|bytes| bytes == packet.bytes()));
        Ok(is_right.is_some())
    })?;
    ensure!(is_right == Some(true) && device.checksum_drops() == 2);
    device.check()?;
    drop(device);
    rig.finish()
}
