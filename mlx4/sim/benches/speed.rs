//! How long a test waits for the model, with the native driver on it.

use divan::Bencher;
use divan::counter::{BytesCount, ItemsCount};
use mlx4::{Access, Context, QpConfig, QueueSlot, Queues, Slot};
use mlx4_sim::SimCard;

fn main() {
    divan::main();
}

#[divan::bench]
fn open_and_close() {
    SimCard::open().unwrap();
}

/// Posts signalled RDMA writes of `bytes`, `BATCH` to a doorbell, and polls their completions.
fn writes<const BATCH: usize>(bencher: Bencher, bytes: usize) {
    let card = SimCard::open().unwrap();
    let mut slots = [const { Slot::new() }; 8];
    let context = Context::open(card.file().unwrap(), &mut slots).unwrap();
    let pd = context.create_pd().unwrap();
    let mut source = pd.allocate(bytes * BATCH, Access::LOCAL_WRITE).unwrap();
    let target = pd.allocate(bytes, Access::LOCAL_WRITE | Access::REMOTE_WRITE).unwrap();
    let remote = target.remote();
    // Pages that were never written all read from one page, which would flatter the figure.
    source.write(0, &vec![1; bytes * BATCH]).unwrap();

    let mut slots = [const { QueueSlot::new() }; 2];
    let mut queues = Queues::new(&context, &mut slots).unwrap();
    let cq = queues.create_cq(256).unwrap();
    let qp = queues.create_qp(&pd, cq, &QpConfig::default()).unwrap();
    queues.connect(qp, &queues.endpoint(qp).unwrap()).unwrap();
    let mut buffers: Vec<_> = (0..BATCH)
        .map(|index| source.buffer(index * bytes..(index + 1) * bytes).unwrap())
        .collect();

    let bencher = bencher.counter(ItemsCount::new(BATCH)).counter(BytesCount::new(bytes * BATCH));
    bencher.bench_local(|| {
        let mut sender = queues.sender(qp).unwrap();
        buffers.drain(..).for_each(|buffer| sender.write(buffer, &remote, 0).unwrap());
        drop(sender);
        for mut completion in queues.completions(cq).unwrap() {
            completion.status().unwrap();
            buffers.extend(completion.take_buffer());
        }
        assert_eq!(buffers.len(), BATCH);
    });
}

/// A sample has many rounds, since reading the clock takes a tenth as long as one write.
#[divan::bench(consts = [1, 32], min_time = 0.3, sample_size = 32)]
fn write_64_bytes<const BATCH: usize>(bencher: Bencher) {
    writes::<BATCH>(bencher, 64);
}

#[divan::bench(min_time = 0.3)]
fn write_1_mib(bencher: Bencher) {
    writes::<1>(bencher, 1 << 20);
}
