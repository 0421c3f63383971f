//! Runs an Ethernet example. On the built-in model, a second card plays the rest of the network.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;

use mlx4_sim::{Config, Options, SimCard};

use crate::device::{Device, Program};

static UNPLUGGED: AtomicBool = AtomicBool::new(false);

/// Whether the program at the other end of the model's cables is still running.
pub(crate) fn is_plugged_in() -> bool {
    !UNPLUGGED.load(Relaxed)
}

/// Runs `program` on `device`. If that is the model, `peer` runs beside it on a second card, whose
/// ports are cabled to those of the first.
pub(crate) fn run(
    device: &Device,
    program: impl Program,
    peer: impl Program + Send,
) -> anyhow::Result<()> {
    if !matches!(device, Device::Simulator) {
        return device.run(program);
    }
    let [near, far] =
        SimCard::pair_with(&Options { card: Config::default().ethernet(), ..Options::default() })?;
    let unplugging = |outcome| {
        UNPLUGGED.store(true, Relaxed);
        outcome
    };
    let (near, far) = (near.file()?, far.file()?);
    thread::scope(|scope| {
        let peer = scope.spawn(|| unplugging(peer.run(far)));
        unplugging(program.run(near)).and(peer.join().expect("the peer does not panic"))
    })
}
