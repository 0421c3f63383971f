//! `mem::forget` on every handle, while the card has work that names the memory.
//!
//! The platform panics if memory is freed while the card can reach it, the model records any DMA to
//! memory that it was not given, and the sanitizer sees the rest.

use std::mem::forget;

use mlx4::sys::Syscalls;
use mlx4::{
    Access, CacheLimits, CacheSlot, Context, Error, Inline, OwnedCache, PoolConfig, QpConfig,
    QueueSlot, Queues, Slot, SrqConfig, WindowType,
};
use mlx4_sim::{Execution, Options, SimCard};

use crate::rig::{memory_held, open, queue_pair, small};

/// Forgets the handles whose turn has a bit in the mask, and drops the others.
struct Fates {
    mask: u64,
    turn: u32,
}

impl Fates {
    fn end<T>(&mut self, handle: T) {
        if self.mask >> self.turn & 1 == 1 {
            forget(handle);
        }
        self.turn += 1;
    }
}

/// Makes one of everything, posts work on it that the card has yet to do, and ends every handle.
fn make_and_end(card: &SimCard, fates: &mut Fates) -> Result<(), Error> {
    let mut slots = Box::new([const { Slot::new() }; 16]);
    let mut import_slots = Box::new([const { Slot::new() }; 2]);
    let mut queue_slots = Box::new([const { QueueSlot::new() }; 4]);
    let mut cache_slots = Box::new([const { CacheSlot::new() }; 2]);
    let context = Context::open(card.file()?, &mut *slots)?;
    {
        let pd = context.create_pd()?;
        let mut region = pd.allocate(64, Access::READ_WRITE | Access::MW_BIND)?;
        let mut window = pd.create_window(WindowType::One)?;
        let mut fast = pd.create_fast_region(1)?;
        let staged = fast.stage(context.allocate(8)?, Access::READ_WRITE)?;
        let pool = pd.allocate_pool(&PoolConfig::new(4, 64))?;
        let mut stock = pool.cache(2)?;
        let cache =
            OwnedCache::new(&pd, context.allocate(8)?, &mut *cache_slots, CacheLimits::default())?;
        let cached = cache.get(0..8, Access::READ_WRITE)?;

        let mut queues = Queues::new(&context, &mut *queue_slots)?;
        let cq = queues.create_cq(512)?;
        let srq = queues.create_srq(&pd, cq, &SrqConfig::default())?;
        let near = queues.create_qp(&pd, cq, &QpConfig::default())?;
        let shared = QpConfig { shared_receives: Some(srq), ..QpConfig::default() };
        let far = queues.create_qp(&pd, cq, &shared)?;
        queues.connect(near, &queues.endpoint(far)?)?;
        queues.connect(far, &queues.endpoint(near)?)?;

        queues.sender(near)?.write(region.buffer(0..8)?, &cached.remote(), 0)?;
        card.platform().run();
        fates.end(queues.poll(cq)?.unwrap());
        fates.end(queues.completions(cq)?);
        let mut receiver = queues.receiver(near)?;
        receiver.receive(region.buffer(8..16)?, 0)?;
        fates.end(receiver);
        let mut receiver = queues.shared_receiver(srq)?;
        receiver.receive(stock.take().unwrap(), 0)?;
        fates.end(receiver);
        let mut sender = queues.sender(near)?;
        let granted = sender.bind(&mut window, region.buffer(16..24)?, Access::REMOTE_WRITE, 0)?;
        sender.fast_register(&mut fast, 0)?;
        sender.write(cached.buffer()?, &granted, 0)?;
        sender.write(Inline(b"late"), &staged, 0)?;
        fates.end(sender);
        queues.sender(near)?.send(Inline(b"late"), 0)?;
        queues.sender(far)?.send(Inline(b"late"), 0)?;

        let mut exported = pd.allocate(8, Access::READ_WRITE)?;
        let token = exported.export()?;
        let importer = Context::import(context.backend().share()?, &token, &mut *import_slots)?;
        fates.end(importer.import_region(&token)?);
        fates.end(importer);
        fates.end(exported);
        fates.end(context.allocate(1)?);
        fates.end(region.buffer(24..32)?);
        fates.end(cached);
        fates.end(cache);
        fates.end(stock);
        fates.end(pool);
        fates.end(fast);
        fates.end(window);
        fates.end(region);
        fates.end(pd);
        card.platform().run();
        fates.end(queues);
    }
    fates.end(context);
    Ok(())
}

#[test]
fn no_forgotten_handle_frees_memory_that_the_card_uses() {
    let try_mask = |mask| {
        let card = open(&Options { execution: Execution::Deferred { seed: mask }, ..small() });
        let mut fates = Fates { mask, turn: 0 };
        make_and_end(&card, &mut fates).unwrap();
        let platform = card.platform().clone();
        platform.run();
        card.file().unwrap_or_else(|error| panic!("forgetting {mask:#b} killed the card: {error}"));
        drop(card);
        assert_eq!(memory_held(&platform).1, 0);
        fates.turn
    };
    let handles = try_mask(0);
    let pairs = (0..handles).flat_map(|one| (0..=one).map(move |other| 1 << one | 1 << other));
    pairs.chain([u64::MAX]).for_each(|mask| _ = try_mask(mask));
}

#[test]
fn the_bytes_of_a_forgotten_receive_stay_out_of_reach() -> Result<(), Error> {
    let card = open(&small());
    let mut slots = [const { Slot::new() }; 4];
    let mut queue_slots = [const { QueueSlot::new() }; 2];
    let context = Context::open(card.file()?, &mut slots)?;
    let pd = context.create_pd()?;
    let mut region = pd.allocate(64, Access::LOCAL_WRITE)?;
    let mut queues = Queues::new(&context, &mut queue_slots)?;
    let (_, qp) = queue_pair(&mut queues, &pd);
    queues.receiver(qp)?.receive(region.buffer(0..64)?, 0)?;
    forget(queues);

    assert!(matches!(region.read(0, &mut [0]), Err(Error::InUse(_))));
    assert!(matches!(region.buffer(0..1), Err(Error::InUse(_))));
    let held = memory_held(card.platform());
    drop(region.deregister().unwrap_err());
    assert_eq!(memory_held(card.platform()), held);
    Ok(())
}
