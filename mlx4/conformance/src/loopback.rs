//! Two mlx4 queue pairs that are connected to each other.

use core::time::Duration;

use mlx4::{Completion, Connected, Cq, Mlx4, Pd, Qp, QpConfig, QpLimits, QueueSlot, Queues};
use uverbs::abi::ReregFlags;
use uverbs::sys::Syscalls;
use uverbs::{Buffer, Error, RemoteRegion};

use crate::{Driver, Link, Outcome, Testable};

/// Far longer than any request takes, even on an emulated machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(20);

/// The mlx4 provider.
pub enum Mlx4Driver {}

impl Driver for Mlx4Driver {
    type Provider<S: Syscalls> = Mlx4<S>;
}

impl<S: Syscalls> Testable for Mlx4<S> {
    const REREGISTERS: ReregFlags = ReregFlags::all();

    fn with_link<'c>(
        pd: &Pd<'c, S>,
        steps: &mut dyn FnMut(&mut dyn Link<'c>) -> Outcome,
    ) -> Outcome {
        let limits = QpLimits { send_depth: 1, receive_depth: 0, ..QpLimits::default() };
        steps(&mut Loopback::new(pd, &mut slots(), limits)?)
    }
}

/// Room for a [`Loopback`], and for as much again.
pub(crate) fn slots() -> [QueueSlot; 8] {
    [const { QueueSlot::new() }; 8]
}

/// `near` makes the requests and `far` answers. Each has a completion queue of its own.
pub(crate) struct Loopback<'c, S: Syscalls> {
    pub(crate) queues: Queues<'c, S>,
    pub(crate) near: Qp,
    pub(crate) near_cq: Cq,
    pub(crate) far: Qp,
    pub(crate) far_cq: Cq,
}

impl<'c, S: Syscalls> Loopback<'c, S> {
    pub(crate) fn new(
        pd: &Pd<'c, S>,
        slots: &'c mut [QueueSlot],
        limits: QpLimits,
    ) -> Result<Self, Error> {
        let mut queues = Queues::new(pd.context(), slots)?;
        let config = QpConfig { limits, ..QpConfig::default() };
        let mut side = || {
            let cq = queues.create_cq(config.completions())?;
            Ok::<_, Error>((queues.create_qp(pd, cq, &config)?, cq))
        };
        let ((near, near_cq), (far, far_cq)) = (side()?, side()?);
        connect(&mut queues, near, far)?;
        Ok(Self { queues, near, near_cq, far, far_cq })
    }

    pub(crate) fn next_near(&mut self) -> Result<Completion<'c>, Error> {
        self.queues.wait(self.near_cq, PATIENCE)
    }

    pub(crate) fn next_far(&mut self) -> Result<Completion<'c>, Error> {
        self.queues.wait(self.far_cq, PATIENCE)
    }
}

/// Connects two queue pairs of one owner to each other.
pub(crate) fn connect<S: Syscalls>(
    queues: &mut Queues<'_, S>,
    one: Qp<impl Connected>,
    other: Qp<impl Connected>,
) -> Result<(), Error> {
    queues.connect(one, &queues.endpoint(other)?)?;
    queues.connect(other, &queues.endpoint(one)?)
}

impl<'c: 'q, 'q, S: Syscalls> Link<'c> for Loopback<'q, S> {
    fn write(&mut self, from: Buffer<'c>, to: &RemoteRegion) -> Result<(), Error> {
        self.queues.sender(self.near)?.write(from as Buffer<'q>, to, 0)?;
        Ok(self.next_near()?.status()?)
    }

    fn read(&mut self, into: Buffer<'c>, from: &RemoteRegion) -> Result<(), Error> {
        self.queues.sender(self.near)?.read(into as Buffer<'q>, from, 0)?;
        Ok(self.next_near()?.status()?)
    }
}
