//! Pools under threads. What needs none is in the conformance suite.

use std::collections::BTreeSet;
use std::sync::mpsc;
use std::{iter, thread};

use mlx4::{Buffer, Context, PoolConfig, Slot};
use mlx4_sim::SimCard;

#[test]
fn buffers_that_pass_between_threads_have_one_owner_and_all_come_back() {
    const COUNT: usize = 64;
    let card = SimCard::open().unwrap();
    let mut slots = [const { Slot::new() }; 2];
    let context = Context::open(card.file().unwrap(), &mut slots).unwrap();
    let pool = context.create_pd().unwrap().allocate_pool(&PoolConfig::new(COUNT, 8)).unwrap();

    thread::scope(|scope| {
        for producer in 0..2_u64 {
            let (sender, receiver) = mpsc::sync_channel::<Buffer<'_>>(8);
            let (mut source, mut sink) = (pool.cache(4).unwrap(), pool.cache(3).unwrap());
            let messages =
                move || (0..5_000).map(move |serial| (producer << 32 | serial).to_le_bytes());
            scope.spawn(move || {
                for message in messages() {
                    let mut buffer = source.take().expect("the caches and channels hold fewer");
                    buffer.set(&message).unwrap();
                    sender.send(buffer).unwrap();
                }
            });
            scope.spawn(move || {
                for (buffer, message) in receiver.into_iter().zip(messages()) {
                    assert_eq!(buffer.bytes().unwrap(), message);
                    // The others go back by being dropped.
                    if message[0] % 4 != 0 {
                        sink.give(buffer).unwrap();
                    }
                }
            });
        }
    });

    let all: Vec<_> = iter::from_fn(|| pool.take()).collect();
    assert_eq!(all.iter().map(Buffer::iova).collect::<BTreeSet<_>>().len(), COUNT);
    drop((pool, all));
    assert_eq!(context.slots_in_use(), 0);
}
