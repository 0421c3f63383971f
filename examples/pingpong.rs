//! Bounces messages off another copy of itself, or off one of rdma-core's `ibv_*_pingpong`.

mod device;
#[path = "pingpong/exchange.rs"]
mod exchange;
#[path = "pingpong/message.rs"]
mod message;
#[path = "pingpong/options.rs"]
mod options;
#[path = "pingpong/peer.rs"]
mod peer;

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use clap::Parser;
use device::Program;
use message::Message;
use mlx4::sys::Syscalls;
use mlx4::{
    Arm, Attachment, Buffer, Completion, ConnectOptions, Context, Cq, CqConfig, Datagram,
    Destination, Endpoint, Pd, PoolConfig, Qp, QpConfig, QpId, QpLimits, QueueSlot, Queues,
    Reliable, Slot, Srq, SrqConfig, Unreliable,
};
use options::{Options, Transport};

const PATIENCE: Duration = Duration::from_secs(60);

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

struct Rally<'o, 'c, S: Syscalls> {
    options: &'o Options,
    message: Message,
    queues: Queues<'c, S>,
    cq: Cq,
    srq: Option<Srq>,
    lanes: Vec<Lane<'c>>,
}

impl Program for &Options {
    fn run<S: Syscalls>(self, backend: S) -> Result<()> {
        // For the protection domain and the pool.
        let mut slots = [const { Slot::new() }; 2];
        let context = Context::open(backend, &mut slots)?;
        // For each queue pair, the completion queue and the shared receive queue.
        let mut slots: Vec<_> = (0..self.lanes() + 2).map(|_| QueueSlot::new()).collect();
        let pd = context.create_pd()?;
        let mut rally = Rally::new(self, &pd, &mut slots)?;
        peer::meet(self, rally.endpoints()?, |peers| rally.connect(peers))?;
        let start = Instant::now();
        rally.bounce()?;

        let (seconds, iters) = (start.elapsed().as_secs_f64(), f64::from(self.iters));
        let bytes = 2.0 * self.size() as f64 * iters;
        println!("{bytes} bytes in {seconds:.2} seconds = {:.2} Mbit/sec", bytes * 8e-6 / seconds);
        println!("{iters} iters in {seconds:.2} seconds = {:.2} usec/iter", seconds * 1e6 / iters);
        Ok(())
    }
}

impl<'o, 'c, S: Syscalls> Rally<'o, 'c, S> {
    /// Creates the queues, and posts their receives.
    fn new(options: &'o Options, pd: &Pd<'c, S>, slots: &'c mut [QueueSlot]) -> Result<Self> {
        let limits = QpLimits { send_depth: 1, receive_depth: 2, ..QpLimits::default() };
        let attachment = Attachment {
            port: options.ib_port,
            gid_index: options.gid_idx.unwrap_or(0),
            ..Attachment::default()
        };
        let config = QpConfig { limits, attachment, ..QpConfig::default() };
        // Each needs a buffer and room for its completion, whether or not the receives are shared.
        let requests = options.lanes() * config.completions();
        let message = Message::new(options);
        let pool = pd.allocate_pool(&PoolConfig::new(requests as usize, message.room()))?;
        let take = || pool.take().context("the pool is empty");

        let mut queues = Queues::new(pd.context(), slots)?;
        let cq = queues.create_cq_with(&CqConfig {
            capacity: requests,
            notifications: options.events,
            ..CqConfig::default()
        })?;
        let shared =
            SrqConfig { depth: options.lanes() * limits.receive_depth, ..SrqConfig::default() };
        let srq = (options.transport == Transport::Srq)
            .then(|| queues.create_srq(pd, cq, &shared))
            .transpose()?;
        let config = QpConfig { shared_receives: srq, ..config };

        let mut rally = Self { options, message, queues, cq, srq, lanes: Vec::new() };
        for lane in 0..options.lanes() as usize {
            rally.add_lane(pd, &config, take()?)?;
            for _ in 0..limits.receive_depth {
                rally.receive(lane, take()?)?;
            }
        }
        Ok(rally)
    }

    fn add_lane(
        &mut self,
        pd: &Pd<'c, S>,
        config: &QpConfig,
        mut outgoing: Buffer<'c>,
    ) -> Result<()> {
        let (queues, cq) = (&mut self.queues, self.cq);
        let (id, link) = match self.options.transport {
            Transport::Rc | Transport::Srq => {
                queues.create_qp(pd, cq, config).map(|qp| (qp.id(), Link::Reliable(qp)))
            }
            Transport::Uc => {
                queues.create_qp_of(pd, cq, config).map(|qp| (qp.id(), Link::Unreliable(qp)))
            }
            Transport::Ud => {
                queues.create_qp_of(pd, cq, config).map(|qp| (qp.id(), Link::Datagram(qp, None)))
            }
        }?;
        outgoing.set(&self.message.bytes)?;
        let is_due = self.options.host.is_some();
        self.lanes.push(Lane { link, id, outgoing: Some(outgoing), is_due });
        Ok(())
    }

    fn endpoints(&self) -> Result<Vec<Endpoint>, mlx4::Error> {
        self.lanes.iter().map(|lane| self.queues.endpoint(lane.id)).collect()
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
        let iters = self.options.iters;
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
                    self.message.check(buffer.bytes()?)?;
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
