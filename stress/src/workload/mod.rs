//! Random traffic and registration churn on one context, and what each step must lead to.

mod ethernet;
mod flights;
mod links;
mod targets;
mod traffic;

use std::time::Duration;

use mlx4::native::Platform;
use mlx4::sys::Syscalls;
use mlx4::{
    Arm, Buffer, BufferList, CacheSlot, Clock, Context, Cq, CqConfig, Error, ListSlot, Pd, Pool,
    PoolConfig, QueueSlot, Queues, Srq, SrqConfig,
};
use mlx4_sim::SimPlatform;

use self::ethernet::Lane;
use self::flights::Flights;
use self::links::Link;
use self::targets::Target;
use crate::Noise;

const BUFFERS: usize = 128;
const BUFFER_SIZE: usize = 1024;
/// Of every queue. Small, so that rings fill and wrap.
const DEPTH: u32 = 8;
const CQ_CAPACITIES: [u32; 3] = [255, 511, 1023];

/// What may go wrong without being the driver's fault.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trust {
    /// Nothing on the wire.
    Full,
    /// Any request may fail, but what succeeds is right.
    LossyWire,
    /// The device lies. All that is left to check is that no buffer has two owners.
    None,
}

/// What was done.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Counts {
    /// Requests that succeeded.
    pub(crate) requests: u64,
    /// Requests that failed or were cut off, and whose buffers came back.
    pub(crate) failed_requests: u64,
    /// Ethernet frames that arrived.
    pub(crate) frames: u64,
    /// Bytes that were compared with what they should be.
    pub(crate) bytes_checked: u64,
    /// Regions that were made, changed or ended.
    pub(crate) region_changes: u64,
    /// Pairs of queue pairs that were connected.
    pub(crate) connections: u64,
}

pub(crate) struct Slots {
    queues: [QueueSlot; 24],
    cache: [CacheSlot; 4],
    lists: [ListSlot; BUFFERS],
}

impl Slots {
    pub(crate) fn new() -> Self {
        Self {
            queues: [const { QueueSlot::new() }; _],
            cache: [const { CacheSlot::new() }; _],
            lists: [const { ListSlot::new() }; _],
        }
    }
}

pub(crate) struct Workload<'c, S: Syscalls> {
    model: &'c SimPlatform,
    queues: Queues<'c, S>,
    cq: Cq,
    srq: Srq,
    pd: Pd<'c, S>,
    pool: Pool<'c>,
    /// One for every two buffers that are not in a list.
    spare_lists: Vec<BufferList<'c>>,
    links: [Option<Link>; 4],
    targets: [Option<Target<'c, S>>; 6],
    lane: Lane<'c, S>,
    flights: Flights,
    trust: Trust,
    /// Makes the bytes that move, which would use the noise up.
    contents: fastrand::Rng,
    counts: &'c mut Counts,
}

impl<'c, S: Syscalls> Workload<'c, S> {
    pub(crate) fn new(
        model: &'c SimPlatform,
        context: &'c Context<'c, S>,
        slots: &'c mut Slots,
        counts: &'c mut Counts,
        trust: Trust,
    ) -> Result<Self, Error> {
        let pd = context.create_pd()?;
        let mut queues = Queues::new(context, &mut slots.queues)?;
        let config = CqConfig { capacity: CQ_CAPACITIES[0], notifications: true, ..<_>::default() };
        let cq = queues.create_cq_with(&config)?;
        let srq =
            queues.create_srq(&pd, cq, &SrqConfig { depth: DEPTH, pieces: 2, xrc_domain: None })?;
        let pool = pd.allocate_pool(&PoolConfig::new(BUFFERS, BUFFER_SIZE))?;
        let mut targets = [const { None }; _];
        targets[0] = Some(Target::cached(&pd, &mut slots.cache)?);
        let (links, flights, contents) =
            ([const { None }; _], Flights::default(), fastrand::Rng::with_seed(0));
        Ok(Self {
            lane: Lane::new(&pool)?,
            model,
            queues,
            cq,
            srq,
            pd,
            pool,
            spare_lists: slots
                .lists
                .chunks_mut(2)
                .map(BufferList::new)
                .collect::<Result<_, _>>()?,
            links,
            targets,
            flights,
            trust,
            contents,
            counts,
        })
    }

    /// Does one thing. After an error, everything can go on.
    pub(crate) fn step(&mut self, noise: &mut Noise<'_>) -> Result<(), Error> {
        let (link, target) = (noise.below(self.links.len()), noise.below(self.targets.len()));
        match noise.below(64) {
            _ if !self.links[link].as_ref().is_some_and(Link::works) => self.mend(link, noise),
            0..16 => self.send(link, noise),
            16..36 if self.targets[target].is_some() => self.access(link, target, noise),
            16..40 => self.churn(target, noise),
            40..46 => self.exchange_frames(noise),
            46..60 => self.poll(noise.below(16)),
            60 => self.upset(link, noise),
            61 => self.queues.resize_cq(self.cq, noise.pick(&CQ_CAPACITIES)),
            _ => self.look_around(link, noise),
        }
    }

    /// Lets the card work, and takes up to `most` completions.
    fn poll(&mut self, most: usize) -> Result<(), Error> {
        for _ in 0..most {
            // Not `relax`, which yields the CPU: on a busy machine that takes milliseconds.
            if !self.model.step() {
                self.model.delay(Duration::from_micros(100));
            }
            if let Some(completion) = self.queues.poll(self.cq)? {
                self.complete(completion);
            }
        }
        Ok(())
    }

    /// The calls that only ask.
    fn look_around(&mut self, link: usize, noise: &mut Noise<'_>) -> Result<(), Error> {
        let context = self.pd.context();
        match noise.below(6) {
            0 => (0..64).try_for_each(|_| context.next_event(Duration::ZERO).map(drop)),
            1 => {
                self.queues.arm(self.cq, noise.pick(&[Arm::Any, Arm::Solicited]))?;
                self.queues.next_notification(Duration::ZERO).map(drop)
            }
            2 => self.queue_pairs(link).try_for_each(|qp| self.queues.query_qp(qp).map(drop)),
            3 => self.queues.arm_srq(self.srq, 1).and(self.queues.query_srq(self.srq).map(drop)),
            4 => Clock::new(context).map(|clock| _ = clock.between(0, clock.now())),
            _ => context.check_health(),
        }
    }

    fn bytes(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.contents.fill(&mut bytes);
        bytes
    }

    /// Two buffers of the pool, if it has them.
    fn take(&self) -> Option<[Buffer<'c>; 2]> {
        Some([self.pool.take()?, self.pool.take()?])
    }

    /// The numbers that the card knows the completion queue by, and the queue pairs.
    pub(crate) fn numbers(&self) -> Vec<u32> {
        let pairs = self.links.iter().flatten().flat_map(|link| link.numbers);
        self.queues.cq_response(self.cq).map(|cq| cq.cqn).into_iter().chain(pairs).collect()
    }

    /// Takes everything down, and checks that each buffer has come back.
    pub(crate) fn finish(mut self) -> Result<(), Error> {
        self.poll(256)?;
        self.lane.take_down()?;
        (0..self.links.len()).try_for_each(|link| self.take_down(link))?;
        let mut returned = Vec::new();
        match self.queues.destroy_srq(self.srq, |end| returned.push(end)) {
            // A queue pair whose creation failed, and then its undoing, lasts as long as its owner.
            Err(Error::InUse(_)) if self.trust != Trust::None => {}
            outcome => outcome.map(|()| self.cut_off(None, returned))?,
        }
        (0..self.targets.len()).for_each(|target| self.check_target(target));
        drop(self.queues);
        assert_eq!(self.pool.available(), BUFFERS, "buffers were lost or doubled");
        Ok(())
    }
}
