//! Answers pings on port 1, with smoltcp.

use core::fmt;
use core::net::Ipv4Addr;
use core::time::Duration;

use mlx4::ethernet::{DEVICE_BUFFERS, Device, Filter, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::sys::Syscalls;
use mlx4::{Context, Error, PoolConfig, Slot};
use smoltcp::iface::{Config, Interface, SocketSet, SocketStorage};
use smoltcp::socket::raw::{PacketBuffer, PacketMetadata, Socket};
use smoltcp::time::Instant;
use smoltcp::wire::{EthernetAddress, IpCidr, IpProtocol, IpVersion};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 51, 100, 9);
const PINGS: usize = 3;
const PATIENCE: Duration = Duration::from_mins(5);

/// Returns once it has answered a few.
pub fn answer(file: impl Syscalls, say: &mut dyn FnMut(fmt::Arguments<'_>)) -> Result<(), Error> {
    let mut slots = [const { Slot::new() }; 2];
    let context = Context::open(file, &mut slots)?;
    let (pd, mac) = (context.create_pd()?, context.link(1)?.mac);
    let rx = RxConfig { depth: 64, ..RxConfig::default() };
    let tx = TxConfig { depth: 16, ..TxConfig::default() };
    let count = rx.buffers() + tx.buffers() + DEVICE_BUFFERS;
    let mut cache = pd.allocate_pool(&PoolConfig::new(count, 2048))?.cache(8)?;
    let mut rx = RxGroup::new(&pd, &rx, &mut cache)?;
    let mut tx = TxQueue::new(&pd, &tx)?;
    rx.steer(Filter::to(mac))?;
    rx.steer(Filter::BROADCAST)?;

    let clock = context.backend();
    let now = || Instant::from_micros(clock.now().as_micros() as i64);
    let mut device = Device::new(&mut rx[0], &mut tx, cache)?;
    let mut interface =
        Interface::new(Config::new(EthernetAddress(mac).into()), &mut device, now());
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(ADDRESS.into(), 24)]));

    // The interface answers by itself. The socket gets a copy of each request, to count it.
    let (mut requests, mut bytes) = ([PacketMetadata::EMPTY; PINGS], [0; 4096]);
    let (incoming, outgoing) = (
        PacketBuffer::new(&mut requests[..], &mut bytes[..]),
        PacketBuffer::new(&mut [][..], &mut [][..]),
    );
    let mut storage = [SocketStorage::EMPTY];
    let mut sockets = SocketSet::new(&mut storage[..]);
    let copies =
        sockets.add(Socket::new(Some(IpVersion::Ipv4), Some(IpProtocol::Icmp), incoming, outgoing));

    say(format_args!("ping        listening on {ADDRESS}"));
    let (deadline, mut answered) = (clock.now() + PATIENCE, 0);
    while answered < PINGS {
        interface.poll(now(), &mut device, &mut sockets);
        device.check()?;
        answered += usize::from(sockets.get_mut::<Socket<'_>>(copies).recv().is_ok());
        if clock.now() > deadline {
            return Err(Error::TimedOut("a ping"));
        }
    }
    let mut cache = device.into_cache();
    while tx.outstanding() != 0 && clock.now() < deadline {
        tx.reclaim(&mut cache)?;
    }
    say(format_args!("ping        answered {answered}"));
    Ok(())
}
