//! Bounces messages off another copy of itself, or off one of rdma-core's `ibv_*_pingpong`.

mod device;
mod exchange;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use clap::{Parser, ValueEnum, value_parser};
use device::{Device, Program};
use exchange::Exchange;
use mlx4::sys::Syscalls;
use mlx4::{
    Access, Arm, Attachment, Buffer, Completion, ConnectOptions, Context, Cq, CqConfig, Datagram,
    Destination, Endpoint, Grh, Mtu, Pd, Qp, QpConfig, QpId, QpLimits, QueueSlot, Queues, Reliable,
    Slot, Srq, SrqConfig, Unreliable,
};

const PATIENCE: Duration = Duration::from_secs(60);
/// `ibv_srq_pingpong` always sends this many addresses.
const SRQ_RECORDS: usize = 256;
/// With `-c`, rdma-core's programs expect a zero this often.
const CHECK_STRIDE: usize = 4096;

/// Without HOST, waits for a client. With it, connects to that server.
#[derive(Parser)]
struct Options {
    /// Which of rdma-core's programs to be the peer of
    #[arg(long, default_value = "rc", ignore_case = true)]
    transport: Transport,
    /// A Linux device, `vfio:PCI_ADDRESS`, or `sim` for the built-in model, which reaches nobody
    #[arg(short = 'd', long = "ib-dev", default_value = "mlx4_0")]
    device: Device,
    /// The device's port
    #[arg(short = 'i', long, default_value_t = 1)]
    ib_port: u8,
    /// The TCP port of the exchange of addresses
    #[arg(short, long, default_value_t = 18515)]
    port: u16,
    /// The bytes in a message [default: 4096, or 1024 for ud]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    size: Option<u32>,
    /// The path MTU, which both ends must agree on
    #[arg(short, long, default_value = "1024", value_parser = mtu)]
    mtu: Mtu,
    /// The number of round trips
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    iters: u32,
    /// The number of connections, for srq
    #[arg(short = 'q', long, default_value_t = 16, value_parser = value_parser!(u8).range(1..))]
    num_qp: u8,
    /// The service level
    #[arg(short = 'l', long, default_value_t = 0)]
    sl: u8,
    /// Sleep until a completion comes, instead of polling
    #[arg(short, long)]
    events: bool,
    /// Send a global route header from this GID
    #[arg(short, long)]
    gid_idx: Option<u8>,
    /// Check the data that comes back; give it to both ends
    #[arg(short, long)]
    chk: bool,
    /// The server
    host: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Transport {
    Rc,
    Uc,
    Ud,
    Srq,
}

fn mtu(text: &str) -> Result<Mtu> {
    let all = [Mtu::Bytes256, Mtu::Bytes512, Mtu::Bytes1024, Mtu::Bytes2048, Mtu::Bytes4096];
    let bytes: u32 = text.parse()?;
    all.into_iter().find(|mtu| mtu.bytes() == bytes).context("not a power of two from 256 to 4096")
}

/// A queue pair of any of the transports.
enum Link {
    Reliable(Qp<Reliable>),
    Unreliable(Qp<Unreliable>),
    Datagram(Qp<Datagram>, Option<Destination>),
}

/// A link, and the message that it bounces. It sends again once its last send is done and a
/// message has come.
struct Lane<'c> {
    link: Link,
    id: QpId,
    outgoing: Option<Buffer<'c>>,
    is_due: bool,
}

struct Session<'o, 'c, S: Syscalls> {
    options: &'o Options,
    queues: Queues<'c, S>,
    cq: Cq,
    srq: Option<Srq>,
    lanes: Vec<Lane<'c>>,
}

impl Options {
    fn size(&self) -> usize {
        self.size.unwrap_or(if self.transport == Transport::Ud { 1024 } else { 4096 }) as usize
    }

    fn lanes(&self) -> u32 {
        if self.transport == Transport::Srq { self.num_qp.into() } else { 1 }
    }

    /// Where the message starts in a receive.
    fn offset(&self) -> usize {
        if self.transport == Transport::Ud { Grh::LEN } else { 0 }
    }

    fn message(&self) -> Vec<u8> {
        (0..self.size()).map(|at| (at % CHECK_STRIDE % 251) as u8).collect()
    }

    /// Any server answers with the client's own message. rdma-core's clients have another, which
    /// agrees with ours only at the start of each page.
    fn check(&self, received: &[u8], expected: &[u8]) -> Result<()> {
        let received = received.get(self.offset()..).unwrap_or_default();
        ensure!(
            received.len() == expected.len(),
            "a message has {} bytes; give both ends the same -s",
            received.len()
        );
        let step = if self.host.is_some() { 1 } else { CHECK_STRIDE };
        let wrong = received.iter().zip(expected).step_by(step).position(|(is, ought)| is != ought);
        wrong.map_or(Ok(()), |nth| bail!("invalid data at byte {}", nth * step))
    }
}

impl Program for &Options {
    fn run<S: Syscalls>(self, backend: S) -> Result<()> {
        let mut slots = [const { Slot::new() }; 2];
        let context = Context::open(backend, &mut slots)?;
        let pd = context.create_pd()?;
        let mut slots: Vec<_> = (0..self.lanes() + 2).map(|_| QueueSlot::new()).collect();
        // Each lane has a buffer to send from, and two to receive into.
        let step = self.offset() + self.size();
        let count = 3 * self.lanes() as usize;
        let mut region = pd.allocate(count * step, Access::LOCAL_WRITE)?;
        let buffers = (0..count).map(|nth| region.buffer(nth * step..(nth + 1) * step));
        let mut buffers = buffers.collect::<Result<Vec<_>, _>>()?;

        let mut session = Session::new(self, &pd, &mut slots, &mut buffers)?;
        for (nth, buffer) in buffers.into_iter().enumerate() {
            session.receive(nth / 2, buffer)?;
        }
        session.meet_peer()?;
        let start = Instant::now();
        session.bounce()?;

        let (seconds, iters) = (start.elapsed().as_secs_f64(), f64::from(self.iters));
        let bytes = 2.0 * self.size() as f64 * iters;
        println!("{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", bytes * 8e-6 / seconds);
        println!("{iters} iters in {seconds:.2} seconds = {:.2} usec/iter", seconds * 1e6 / iters);
        Ok(())
    }
}

impl<'o, 'c, S: Syscalls> Session<'o, 'c, S> {
    /// Takes one of `buffers` for each lane.
    fn new(
        options: &'o Options,
        pd: &Pd<'c, S>,
        slots: &'c mut [QueueSlot],
        buffers: &mut Vec<Buffer<'c>>,
    ) -> Result<Self> {
        let mut queues = Queues::new(pd.context(), slots)?;
        let cq = queues.create_cq_with(&CqConfig {
            capacity: 3 * options.lanes(),
            notifications: options.events,
            ..CqConfig::default()
        })?;
        let shared = SrqConfig { depth: 2 * options.lanes(), ..SrqConfig::default() };
        let srq = (options.transport == Transport::Srq)
            .then(|| queues.create_srq(pd, cq, &shared))
            .transpose()?;
        let config = QpConfig {
            limits: QpLimits { send_depth: 1, receive_depth: 2, ..QpLimits::default() },
            attachment: Attachment {
                port: options.ib_port,
                gid_index: options.gid_idx.unwrap_or(0),
                ..Attachment::default()
            },
            shared_receives: srq,
            ..QpConfig::default()
        };
        let mut lanes = Vec::new();
        for mut outgoing in buffers.drain(..options.lanes() as usize) {
            let (id, link) = match options.transport {
                Transport::Rc | Transport::Srq => {
                    queues.create_qp(pd, cq, &config).map(|qp| (qp.id(), Link::Reliable(qp)))
                }
                Transport::Uc => {
                    queues.create_qp_of(pd, cq, &config).map(|qp| (qp.id(), Link::Unreliable(qp)))
                }
                Transport::Ud => queues
                    .create_qp_of(pd, cq, &config)
                    .map(|qp| (qp.id(), Link::Datagram(qp, None))),
            }?;
            outgoing.set(&options.message())?;
            lanes.push(Lane { link, id, outgoing: Some(outgoing), is_due: options.host.is_some() });
        }
        Ok(Self { options, queues, cq, srq, lanes })
    }

    fn meet_peer(&mut self) -> Result<()> {
        let Options { host, port, .. } = self.options;
        let own = self.lanes.iter().map(|lane| self.queues.endpoint(lane.id));
        let mut own = own.collect::<Result<Vec<_>, _>>()?;
        // rdma-core's programs send a global route header exactly if they are told a GID.
        if self.options.gid_idx.is_none() && own.iter().all(|endpoint| endpoint.lid != 0) {
            own.iter_mut().for_each(|endpoint| endpoint.gid = Default::default());
        }
        let stream = match host {
            Some(host) => TcpStream::connect((host.as_str(), *port))
                .with_context(|| format!("cannot reach {host}:{port}"))?,
            None => {
                let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port));
                listener.with_context(|| format!("cannot listen on port {port}"))?.accept()?.0
            }
        };
        stream.set_read_timeout(Some(PATIENCE))?;
        let mut exchange =
            Exchange { stream, records: if self.srq.is_some() { SRQ_RECORDS } else { 1 } };
        if host.is_some() {
            exchange.tell(&own)?;
            self.connect(&exchange.listen()?)?;
            exchange.say_done()
        } else {
            self.connect(&exchange.listen()?)?;
            exchange.tell(&own)?;
            exchange.hear_done()
        }
    }

    fn connect(&mut self, peers: &[Endpoint]) -> Result<()> {
        let options = ConnectOptions {
            service_level: self.options.sl,
            global_route: self.options.gid_idx.is_some(),
            ..ConnectOptions::default()
        };
        let connection = ConnectOptions { max_mtu: self.options.mtu, ..options };
        for (lane, peer) in self.lanes.iter_mut().zip(peers) {
            match &mut lane.link {
                Link::Reliable(qp) => self.queues.connect_with(*qp, peer, &connection)?,
                Link::Unreliable(qp) => self.queues.connect_with(*qp, peer, &connection)?,
                Link::Datagram(qp, to) => *to = Some(self.queues.destination(*qp, peer, &options)?),
            }
        }
        Ok(())
    }

    fn bounce(&mut self) -> Result<()> {
        let (iters, expected) = (self.options.iters, self.options.message());
        let (mut posted, mut sent, mut received) = (0, 0, 0);
        for lane in 0..self.lanes.len() {
            posted += u32::from(posted < iters && self.send_if_due(lane)?);
        }
        while sent < iters || received < iters {
            let mut completion = self.next_completion()?;
            completion.status()?;
            let lane = self.lanes.iter().position(|lane| lane.id == completion.qp());
            let (lane, is_receive) = (lane.context("a stray completion")?, completion.is_receive());
            let buffer = completion.take_buffer().context("a completion without its buffer")?;
            if is_receive {
                received += 1;
                if self.options.chk {
                    self.options.check(buffer.bytes()?, &expected)?;
                }
                self.lanes[lane].is_due = true;
                self.receive(lane, buffer)?;
            } else {
                sent += 1;
                self.lanes[lane].outgoing = Some(buffer);
            }
            posted += u32::from(posted < iters && self.send_if_due(lane)?);
        }
        Ok(())
    }

    fn next_completion(&mut self) -> Result<Completion<'c>> {
        if !self.options.events {
            return Ok(self.queues.wait(self.cq, PATIENCE)?);
        }
        loop {
            if let Some(completion) = self.queues.poll(self.cq)? {
                return Ok(completion);
            }
            self.queues.arm(self.cq, Arm::Any)?;
            self.queues.next_notification(PATIENCE)?.context("the peer has gone quiet")?;
        }
    }

    fn send_if_due(&mut self, lane: usize) -> Result<bool> {
        let Lane { link, outgoing, is_due, .. } = &mut self.lanes[lane];
        let Some(buffer) = outgoing.take_if(|_| *is_due) else { return Ok(false) };
        *is_due = false;
        match link {
            Link::Reliable(qp) => self.queues.sender(*qp)?.send(buffer, 0),
            Link::Unreliable(qp) => self.queues.sender(*qp)?.send(buffer, 0),
            Link::Datagram(qp, Some(to)) => self.queues.sender(*qp)?.send_to(buffer, to, 0),
            Link::Datagram(_, None) => bail!("the peer's address is not known yet"),
        }
        .map_err(mlx4::Error::from)?;
        Ok(true)
    }

    fn receive(&mut self, lane: usize, buffer: Buffer<'c>) -> Result<(), mlx4::Error> {
        match self.srq {
            Some(srq) => self.queues.shared_receiver(srq)?.receive(buffer, 0)?,
            None => self.queues.receiver(self.lanes[lane].id)?.receive(buffer, 0)?,
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    options.device.run(&options)
}
