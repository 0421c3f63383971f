//! The card, and just enough of a connection to see which bytes it reaches.

use std::time::Duration;

use mlx4::{Completion, Cq, Qp, QpConfig, QueueSlot};
use uverbs::linux::{ForkPolicy, Linux, Options};
use uverbs::{Access, Buffer, Endpoint, RemoteRegion, Slot, WorkError};

pub(crate) type Context = mlx4::Context<'static, Linux>;
pub(crate) type Pd<'c> = mlx4::Pd<'c, Linux>;
pub(crate) type Region<'c> = mlx4::Region<'c, Linux>;
pub(crate) type Queues<'c> = mlx4::Queues<'c, Linux>;

pub(crate) const CARD: &str = "mlx4_0";
pub(crate) const MARK: Options = Options { fork: ForkPolicy::Mark, partial_pages: false };
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) fn slots() -> &'static mut [Slot] {
    Box::leak(Box::new([const { Slot::new() }; 128]))
}

pub(crate) fn open() -> Context {
    open_with(Options::default())
}

pub(crate) fn open_with(options: Options) -> Context {
    Context::open(Linux::open_with(CARD, options).unwrap(), slots()).unwrap()
}

pub(crate) fn queues<'c>(context: &'c mlx4::Context<'c, Linux>) -> Queues<'c> {
    Queues::new(context, Box::leak(Box::new([const { QueueSlot::new() }; 2]))).unwrap()
}

/// One end of a connection.
pub(crate) struct Side<'c> {
    pub(crate) queues: Queues<'c>,
    pub(crate) cq: Cq,
    pub(crate) qp: Qp,
}

impl<'c> Side<'c> {
    pub(crate) fn new(mut queues: Queues<'c>, pd: &Pd<'c>) -> Self {
        let cq = queues.create_cq(128).unwrap();
        let qp = queues.create_qp(pd, cq, &QpConfig::default()).unwrap();
        Self { queues, cq, qp }
    }

    /// `exchange` is given this side's endpoint, and returns the peer's.
    pub(crate) fn connect(mut self, exchange: impl FnOnce(Endpoint) -> Endpoint) -> Self {
        let peer = exchange(self.queues.endpoint(self.qp).unwrap());
        self.queues.connect(self.qp, &peer).unwrap();
        self
    }

    pub(crate) fn send(&mut self, buffer: Buffer<'c>) {
        self.queues.sender(self.qp).unwrap().send(buffer, 0).unwrap();
    }

    pub(crate) fn receive(&mut self, buffer: Buffer<'c>) {
        self.queues.receiver(self.qp).unwrap().receive(buffer, 0).unwrap();
    }

    pub(crate) fn wait(&mut self) -> Completion<'c> {
        self.queues.wait(self.cq, PATIENCE).unwrap()
    }
}

/// A queue pair that is its own peer.
pub(crate) struct Loopback<'c> {
    side: Side<'c>,
    scratch: Region<'c>,
}

impl<'c> Loopback<'c> {
    pub(crate) fn new(pd: &Pd<'c>) -> Self {
        let side = Side::new(queues(pd.context()), pd).connect(|own| own);
        Self { side, scratch: pd.allocate(64, Access::LOCAL_WRITE).unwrap() }
    }

    pub(crate) fn try_read(
        &mut self,
        from: RemoteRegion,
        len: usize,
    ) -> Result<Vec<u8>, WorkError> {
        let buffer = self.scratch.buffer(0..len).unwrap();
        self.side.queues.sender(self.side.qp).unwrap().read(buffer, &from, 0).unwrap();
        let mut completion = self.side.wait();
        completion.status().map(|()| completion.take_buffer().unwrap().bytes().unwrap().to_vec())
    }

    pub(crate) fn read(&mut self, from: RemoteRegion, len: usize) -> Vec<u8> {
        self.try_read(from, len).unwrap()
    }

    pub(crate) fn write(&mut self, to: RemoteRegion, bytes: &[u8]) {
        let mut buffer = self.scratch.buffer(0..bytes.len()).unwrap();
        buffer.set(bytes).unwrap();
        self.side.queues.sender(self.side.qp).unwrap().write(buffer, &to, 0).unwrap();
        self.side.wait().status().unwrap();
    }
}
