//! A layer-2 forwarder: what comes in on one port of a card goes out on the other, uncopied.

mod cable;
mod device;
#[path = "cable/traffic.rs"]
mod traffic;

use std::time::{Duration, Instant};

use clap::Parser;
use device::{Device, Program};
use mlx4::ethernet::{Filter, Rule, RxConfig, RxGroup, TxConfig, TxQueue};
use mlx4::{Context, PoolConfig, Slot, heapless::Vec, sys::Syscalls};

const BURST: usize = 32;

/// Forwards every frame between the two ports of a card, and prints the counts.
#[derive(Parser)]
struct Forward {
    #[arg(long, default_value = "sim", help = device::HELP)]
    device: Device,
    /// Stop after this long. The model's traffic ends sooner.
    #[arg(long, default_value_t = 60)]
    seconds: u64,
}

impl Program for &Forward {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()> {
        let (node, mut slots) = (backend.numa_node(), [const { Slot::new() }; 2]);
        let context = Context::open(backend, &mut slots)?;
        let pd = context.create_pd()?;
        let rx = RxConfig { node, ..RxConfig::default() };
        let tx = TxConfig { node, ..TxConfig::default() };
        let count = 2 * (rx.buffers() + tx.buffers() + BURST);
        let mut cache =
            pd.allocate_pool(&PoolConfig { node, ..PoolConfig::new(count, 2048) })?.cache(64)?;
        let mut lane = |from, to| {
            let mut rx = RxGroup::new(&pd, &RxConfig { port: from, ..rx }, &mut cache)?;
            rx.steer(Rule::Promiscuous)?;
            // Under Linux, the port's network interface would keep these.
            rx.steer(Filter::BROADCAST)?;
            let tx = TxQueue::new(&pd, &TxConfig { port: to, ..tx })?;
            anyhow::Ok((from, rx, tx, Vec::<_, BURST>::new()))
        };
        let mut lanes = [lane(1, 2)?, lane(2, 1)?];

        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(self.seconds) && cable::is_plugged_in() {
            let mut moved = 0;
            for (_, rx, tx, frames) in &mut lanes {
                moved += rx[0].rx_burst(&mut cache, frames)?;
                moved += tx.tx_burst(&mut cache, frames)?;
            }
            if moved == 0 {
                context.backend().relax();
            }
        }
        for (from, rx, tx, _) in &lanes {
            let (received, forwarded) = (rx[0].counters().frames, tx.counters().frames);
            println!("port {from}: {received} packets received, {forwarded} forwarded");
        }
        Ok(())
    }
}

fn main() -> anyhow::Result<()> {
    let forward = Forward::parse();
    cable::run(&forward.device, &forward, traffic::Traffic)
}
