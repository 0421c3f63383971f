//! A TCP echo server on smoltcp, with the card doing the checksums.

mod cable;
mod device;

use std::net::Ipv4Addr;
use std::thread;
use std::time::Duration;

use anyhow::ensure;
use clap::Parser;
use device::{Device, Program};
use mlx4::ethernet::{self, Filter, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::{Context, PoolConfig, Slot, sys::Syscalls};
use smoltcp::iface::{self, Config, Interface, SocketSet, SocketStorage};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr};

/// Less than the receive ring holds, so that a sender never overruns that.
const WINDOW: usize = 512 << 10;
/// A server that has a core to itself would not pause at all.
const IDLE_PAUSE: Duration = Duration::from_micros(50);

/// Sends back whatever a TCP client sends, on port 1 of a card, for one client at a time.
#[derive(Parser)]
struct Echo {
    #[arg(long, default_value = "sim", help = device::HELP)]
    device: Device,
    /// The server's address. Its clients are on the same link.
    #[arg(long, default_value = "198.51.100.7")]
    address: Ipv4Addr,
    /// The TCP port.
    #[arg(long, default_value_t = 7, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Stop after this many clients. The model has one.
    #[arg(long)]
    clients: Option<u64>,
}

/// Runs a host with one TCP socket, for as long as `step` asks.
fn host<S: Syscalls>(
    backend: S,
    address: Ipv4Addr,
    mut step: impl FnMut(&mut Socket<'_>, &mut iface::Context) -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let mut slots = [const { Slot::new() }; 2];
    let context = Context::open(backend, &mut slots)?;
    let (pd, link) = (context.create_pd()?, context.link(1)?);
    let buffer_size = usize::from(link.mtu) + 64;
    let (rx, tx) = (RxConfig::default(), TxConfig { inline: 104, ..TxConfig::default() });
    let count = rx.buffers() + tx.buffers() + ethernet::DEVICE_BUFFERS;
    let mut cache = pd.allocate_pool(&PoolConfig::new(count, buffer_size))?.cache(32)?;
    let mut rx = RxGroup::new(&pd, &rx, &mut cache)?;
    let mut tx = TxQueue::new(&pd, &tx)?;
    rx.steer(Filter::to(link.mac))?;
    rx.steer(Filter::BROADCAST)?;
    let mut device = ethernet::Device::new(&mut rx[0], &mut tx, cache)?;

    let start = std::time::Instant::now();
    let now = || Instant::ZERO + start.elapsed().into();
    let mut config = Config::new(EthernetAddress(link.mac).into());
    config.random_seed = context.backend().nonce()?;
    let mut interface = Interface::new(config, &mut device, now());
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 0)]));
    let (mut incoming, mut outgoing) = (vec![0; WINDOW], vec![0; WINDOW]);
    let mut storage = [SocketStorage::EMPTY];
    let mut sockets = SocketSet::new(&mut storage[..]);
    let socket = sockets.add(Socket::new(
        SocketBuffer::new(&mut incoming[..]),
        SocketBuffer::new(&mut outgoing[..]),
    ));

    while step(sockets.get_mut(socket), interface.context())? {
        if interface.poll(now(), &mut device, &mut sockets) == iface::PollResult::None {
            thread::sleep(IDLE_PAUSE);
        }
        device.check()?;
    }
    Ok(())
}

impl Program for &Echo {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()> {
        let (mut served, mut echoed, mut chunk) = (0, None, vec![0; WINDOW]);
        host(backend, self.address, |socket, _| {
            // With the client gone, this turn is the last, and still reports on it.
            let is_last_turn = !cable::is_plugged_in();
            if !socket.is_open() || is_last_turn {
                if let Some(bytes) = echoed.replace(0) {
                    println!("server: echoed {bytes} bytes");
                    served += 1;
                }
                if is_last_turn || self.clients == Some(served) {
                    return Ok(false);
                }
                socket.listen(self.port)?;
                println!("server: listening on {}:{}", self.address, self.port);
            }
            if socket.can_recv() && socket.can_send() {
                let room = socket.send_capacity() - socket.send_queue();
                let len = socket.recv_slice(&mut chunk[..room])?;
                *echoed.get_or_insert(0) += socket.send_slice(&chunk[..len])?;
            } else if socket.state() == State::CloseWait && !socket.can_recv() {
                socket.close();
            }
            Ok(true)
        })
    }
}

/// The model's client: sends 10 MB, and compares what comes back.
struct Client<'a>(&'a Echo);

impl Program for Client<'_> {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()> {
        let Echo { address, port, .. } = *self.0;
        let message = Vec::from_iter((0..2_500_000_u32).flat_map(u32::to_le_bytes));
        let (mut sent, mut echo) = (0, Vec::new());
        host(backend, Ipv4Addr::from_bits(address.to_bits() ^ 1), |socket, interface| {
            ensure!(cable::is_plugged_in(), "the server stopped after {} bytes", echo.len());
            if !socket.is_open() {
                ensure!(sent == 0, "the connection broke after {} bytes", echo.len());
                socket.connect(interface, (address, port), 49152)?;
            }
            if socket.can_send() {
                sent += socket.send_slice(&message[sent..])?;
            }
            while socket.can_recv() {
                socket.recv(|bytes| (bytes.len(), echo.extend_from_slice(bytes)))?;
            }
            Ok(echo.len() < message.len())
        })?;
        ensure!(echo == message, "the echo differs from what was sent");
        println!("client: sent {sent} bytes, and got them back intact");
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let echo = Echo::parse();
    cable::run(&echo.device, &echo, Client(&echo))
}
