//! One context, shared by threads that each own a queue pair.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use mlx4::{Access, Error, Inline, QueueSlot, Queues};

use crate::rig::{context, open, queue_pair, small};

/// As many as the card has BlueFlame registers.
const THREADS: u8 = 8;
const ROUNDS: u16 = 500;

#[test]
fn threads_send_by_blueflame_and_register_at_once() {
    let card = open(&small());
    let context = context(&card);
    let (pd, start) = (context.create_pd().unwrap(), Barrier::new(THREADS.into()));
    let work = |thread: u8| {
        let mut slots = [const { QueueSlot::new() }; 2];
        let mut queues = Queues::new(&context, &mut slots)?;
        start.wait();
        let (cq, qp) = queue_pair(&mut queues, &pd);
        queues.connect(qp, &queues.endpoint(qp)?)?;
        for round in 0..ROUNDS {
            let (region, [low, high]) = (pd.allocate(3, Access::READ_WRITE)?, round.to_le_bytes());
            queues.sender(qp)?.write(Inline(&[thread, low, high]), &region.remote(), 0)?;
            queues.wait(cq, Duration::from_secs(1))?.status()?;
            let mut landed = [0; 3];
            region.read(0, &mut landed)?;
            assert_eq!(landed, [thread, low, high]);
            thread::yield_now();
        }
        Ok::<_, Error>(())
    };
    thread::scope(|scope| {
        (0..THREADS).for_each(|thread| _ = scope.spawn(move || work(thread).unwrap()))
    });

    let posts =
        card.platform().model(|card| (card.counters().blueflame_posts, card.counters().doorbells));
    assert_eq!(posts, (u64::from(THREADS) * u64::from(ROUNDS), 0));
    pd.destroy().unwrap();
    assert_eq!((context.slots_in_use(), card.slots_in_use()), (0, 1));
}
