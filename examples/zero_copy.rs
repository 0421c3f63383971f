//! Sends buffers that the program owns, without copying them: first registering each for its send,
//! then through a registration cache. It runs on the model, which counts what the card is asked to do.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use fastrand::Rng;
use mlx4::hw::command::Opcode;
use mlx4::hw::mpt::Mpt;
use mlx4::sys::Syscalls;
use mlx4::{
    Access, Cache, CacheLimits, CacheSlot, Context, Cq, Error, Memory, Payload, Pd, Pool,
    PoolConfig, Qp, QpConfig, QueueSlot, Queues, Slot,
};
use mlx4_sim::{Options, SimCard};
use zerocopy::FromBytes;

const BUFFERS: usize = 256;
const LARGEST: usize = 256 << 10;
const SENDS: usize = 4000;
const CACHE_ENTRIES: usize = 128;
/// After so many sends, the program frees a buffer and allocates another.
const TURNOVER: usize = 100;

/// A queue pair that sends to itself, and receives into a pool.
struct Link<'c, S: Syscalls> {
    queues: Queues<'c, S>,
    cq: Cq,
    qp: Qp,
    pool: Pool<'c>,
}

impl<'c, S: Syscalls> Link<'c, S> {
    fn new(pd: &Pd<'c, S>, slots: &'c mut [QueueSlot]) -> Result<Self> {
        let mut queues = Queues::new(pd.context(), slots)?;
        let config = QpConfig::default();
        let cq = queues.create_cq(config.completions())?;
        let qp = queues.create_qp(pd, cq, &config)?;
        queues.connect(qp, &queues.endpoint(qp)?)?;
        Ok(Self { queues, cq, qp, pool: pd.allocate_pool(&PoolConfig::new(1, LARGEST))? })
    }

    /// Sends `data`, and checks that `expected` arrives.
    fn send(&mut self, data: impl Payload<'c>, expected: &[u8]) -> Result<()> {
        let room = self.pool.take().context("the last receive kept its buffer")?;
        self.queues.receiver(self.qp)?.receive(room, 0).map_err(Error::from)?;
        self.queues.sender(self.qp)?.send(data, 0).map_err(Error::from)?;
        for _ in ["the send", "the receive"] {
            let mut completion = self.queues.wait(self.cq, Duration::from_secs(1))?;
            completion.status()?;
            if completion.is_receive() {
                let arrived = completion.take_buffer().context("a receive had no buffer")?;
                ensure!(arrived.bytes()? == expected, "the wrong bytes arrived");
            }
        }
        Ok(())
    }
}

/// What the workload does next.
enum Step<'a> {
    Send(&'a [u8]),
    Free(&'a [u8]),
}

/// Sends buffers of all sizes. The nth most popular is sent about 1/n as often as the first.
fn workload(mut step: impl FnMut(Step<'_>) -> Result<()>) -> Result<()> {
    let random = &mut Rng::with_seed(1);
    let allocate =
        |random: &mut Rng| vec![0; (LARGEST as f64).powf(0.5 + random.f64() / 2.0) as usize];
    let mut buffers = Vec::from_iter((0..BUFFERS).map(|_| allocate(random)));
    for serial in 1..=SENDS {
        let buffer = &mut buffers[(BUFFERS as f64).powf(random.f64()) as usize - 1];
        random.fill(buffer);
        step(Step::Send(buffer))?;
        if serial % TURNOVER == 0 {
            step(Step::Free(buffer))?;
            *buffer = allocate(random);
        }
    }
    buffers.iter().try_for_each(|buffer| step(Step::Free(buffer)))
}

#[derive(Default)]
struct Cost {
    registrations: u64,
    commands: u64,
    mtt_entries: u64,
}

/// Adds up the commands that the card gets from now on.
fn watch(card: &SimCard) -> Arc<Mutex<Cost>> {
    let total = Arc::new(Mutex::new(Cost::default()));
    let shared = Arc::clone(&total);
    card.platform().model(|model| {
        model.watch_replies(move |command, _| {
            let mut cost = shared.lock().expect("nothing panics under the lock");
            cost.commands += 1;
            if let (Opcode::Sw2HwMpt, Ok((mpt, _))) =
                (command.opcode, Mpt::read_from_prefix(command.mailbox))
            {
                let page = 1 << mpt.page_shift.get();
                cost.registrations += 1;
                cost.mtt_entries += (mpt.start.get() % page + mpt.length.get()).div_ceil(page);
            }
        });
    });
    total
}

fn report(way: &str, cost: &Mutex<Cost>) {
    let Cost { registrations, commands, mtt_entries } = *cost.lock().expect("as in `watch`");
    println!("{way:<20}{registrations:>14}{commands:>19}{mtt_entries:>13}");
}

fn main() -> Result<()> {
    // As under an operating system, neighbouring pages are not neighbours on the bus.
    let card = SimCard::open_with(&Options { scattered: true, ..Options::default() })?;
    // For each entry, the cache itself, the protection domain and the pool.
    let mut slots = Vec::from_iter((0..CACHE_ENTRIES + 3).map(|_| Slot::new()));
    let (mut queue_slots, mut cache_slots) =
        ([const { QueueSlot::new() }; 2], vec![CacheSlot::new(); CACHE_ENTRIES]);
    let context = Context::open(card.file()?, &mut slots)?;
    let pd = context.create_pd()?;
    let mut link = Link::new(&pd, &mut queue_slots)?;
    println!("{SENDS} sends from {BUFFERS} buffers, each checked on arrival\n");
    println!("{:<20}{:>14}{:>19}{:>13}", "", "registrations", "firmware commands", "MTT entries");

    let cost = watch(&card);
    workload(|step| {
        let Step::Send(bytes) = step else { return Ok(()) };
        // SAFETY: the card only reads the bytes, and they outlive the region.
        let memory = unsafe { Memory::from_raw_read_only(NonNull::from(bytes)) };
        let mut region = pd.register(memory, Access::empty()).map_err(Error::from)?;
        link.send(region.buffer(0..bytes.len())?, bytes)?;
        region.deregister().map_err(Error::from)?;
        Ok(())
    })?;
    report("without the cache", &cost);

    let cost = watch(&card);
    // SAFETY: each buffer is invalidated before it is freed, and the card only reads it.
    let cache = unsafe { Cache::new(&pd, &mut cache_slots, CacheLimits::default()) }?;
    workload(|step| match step {
        Step::Send(bytes) => link.send(cache.get(bytes, Access::empty())?.buffer()?, bytes),
        Step::Free(bytes) => Ok(cache.invalidate(bytes)?),
    })?;
    report("with the cache", &cost);

    let stats = cache.stats();
    ensure!(stats.entries == 0, "an entry outlived its memory");
    println!(
        "\n{} hits, {} misses, {} merges, {} evictions",
        stats.hits, stats.misses, stats.merges, stats.evictions
    );
    Ok(())
}
