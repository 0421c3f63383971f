//! A tour of the memory-region paths, on any backend. It needs no `std` and no heap, so the
//! unikernel runs this same file.

use core::fmt;
use core::time::Duration;

use mlx4::sys::Syscalls;
use mlx4::{
    Access, Allocation, Buffer, Change, Context, Contiguity, Cq, Error, Inline, Memory, Pd, Qp,
    QpConfig, QueueSlot, Queues, Region, RemoteRegion, Reregistered, Slot,
};

/// Memory of our own to register. Whole pages, of any size up to 64 KiB: a rebase to zero needs
/// that, and so does some kernels' fork protection.
#[repr(align(65536))]
pub(crate) struct OwnMemory(pub(crate) [u8; 1 << 16]);

/// Why the tour stopped.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Driver(Error),
    #[error("mismatch: {0}")]
    Mismatch(&'static str),
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Driver(error.into())
    }
}

/// Takes one line of the report.
pub(crate) type Say<'a> = &'a mut dyn FnMut(fmt::Arguments<'_>);

/// Walks every path on the card behind `backend`, and says one line about each.
pub(crate) fn run<S: Syscalls>(
    backend: S,
    memory: &'static mut OwnMemory,
    say: Say<'_>,
) -> Result<(), Failure> {
    let mut slots = [const { Slot::new() }; 8];
    let mut queue_slots = [const { QueueSlot::new() }; 3];
    let context = Context::open(backend, &mut slots)?;
    let pd = context.create_pd()?;
    let link = &mut Loopback::new(&pd, &mut queue_slots)?;

    let region = register(&pd, link, &mut memory.0, say)?;
    response(&region, link, say)?;
    let memory = rereg(region, link, say)?;
    rebase(&pd, link, memory, say)?;
    import(&pd, say)?;
    contiguous(&pd, link, say)
}

fn register<'c, S: Syscalls>(
    pd: &Pd<'c, S>,
    link: &mut Loopback<'_, S>,
    memory: &'static mut [u8],
    say: Say<'_>,
) -> Result<Region<'c, S>, Failure> {
    let region = pd.register(memory, Access::READ_WRITE)?;
    link.write(b"hello, region", &region.remote().at(4090)?)?;
    expect(&region, 4090, b"hello, region")?;
    say(format_args!("register    {} bytes under key {:#x}: ok", region.len(), region.rkey()));
    Ok(region)
}

fn response<S: Syscalls>(
    region: &Region<'_, S>,
    link: &Loopback<'_, S>,
    say: Say<'_>,
) -> Result<(), Failure> {
    let (pdn, cqn) = (region.pd().response().pdn, link.queues.cq_response(link.cq)?.cqn);
    // The card keeps its first numbers for itself.
    if pdn == 0 || cqn == 0 {
        return Err(Failure::Mismatch("the driver sent no private reply"));
    }
    match region.response().translation() {
        Some(mtt) => say(format_args!(
            "response    PD {pdn}, CQ {cqn}, MTT entries: {} of {} bytes: ok",
            mtt.mtt_entries, mtt.page_size
        )),
        None => say(format_args!("response    PD {pdn}, CQ {cqn}, MTT entries unknown: ok")),
    }
    Ok(())
}

/// Puts other memory behind the region, and gets the first back.
fn rereg<'c, S: Syscalls>(
    region: Region<'c, S>,
    link: &mut Loopback<'_, S>,
    say: Say<'_>,
) -> Result<Memory<'c>, Failure> {
    let larger = region.pd().context().allocate(2 * size_of::<OwnMemory>())?;
    let Reregistered { region, released } = region.reregister(Change::new().memory(larger))?;
    link.write(b"new memory", &region.remote().at(4090)?)?;
    expect(&region, 4090, b"new memory")?;
    let old = released.filter(|old| old.bytes()[4090..].starts_with(b"hello, region"));
    let old = old.ok_or(Failure::Mismatch("the old memory did not come back as it was"))?;
    say(format_args!("rereg       {} bytes under key {:#x}: ok", region.len(), region.rkey()));
    Ok(old)
}

/// Lets peers address the memory by offset.
fn rebase<'c, S: Syscalls>(
    pd: &Pd<'c, S>,
    link: &mut Loopback<'_, S>,
    memory: Memory<'c>,
    say: Say<'_>,
) -> Result<(), Failure> {
    let region = pd.register_at(memory, Access::READ_WRITE, 0)?;
    link.write(b"by offset", &RemoteRegion::new(5000, 9, region.rkey()))?;
    expect(&region, 5000, b"by offset")?;
    say(format_args!("rebase      a write to address 5000 landed at byte 5000: ok"));
    Ok(())
}

/// The importer is usually another process, which is sent the descriptor and `token.to_bytes()`.
fn import<S: Syscalls>(pd: &Pd<'_, S>, say: Say<'_>) -> Result<(), Failure> {
    let mut exported = pd.allocate(4096, Access::LOCAL_WRITE)?;
    exported.write(0, b"exported")?;
    let token = exported.export()?;
    let file = pd.context().backend().share()?;

    let mut slots = [const { Slot::new() }; 3];
    let mut queue_slots = [const { QueueSlot::new() }; 3];
    let importer = Context::import(file, &token, &mut slots)?;
    let mut imported = importer.import_region(&token)?;
    let copy = imported.pd().allocate(4096, Access::READ_WRITE)?;
    let mut link = Loopback::new(imported.pd(), &mut queue_slots)?;
    link.write_buffer(imported.buffer(0..8)?, &copy.remote())?;
    expect(&copy, 0, b"exported")?;
    say(format_args!("import      a second context sent from key {:#x}: ok", imported.lkey()));
    Ok(())
}

fn contiguous<S: Syscalls>(
    pd: &Pd<'_, S>,
    link: &mut Loopback<'_, S>,
    say: Say<'_>,
) -> Result<(), Failure> {
    const LEN: usize = 2 << 20;
    let region =
        pd.allocate(Allocation::new(LEN).contiguous(Contiguity::BestEffort), Access::READ_WRITE)?;
    link.write(b"far end", &region.remote().at(LEN as u64 - 7)?)?;
    expect(&region, LEN - 7, b"far end")?;
    let blocks = region.blocks().ok_or(Failure::Mismatch("the region does not know its blocks"))?;
    say(format_args!(
        "contiguous  {LEN} bytes in {} x {} ({:?}): ok",
        blocks.count, blocks.size, blocks.kind
    ));
    Ok(())
}

/// Checks that the CPU sees `expected` at `offset`.
fn expect<S: Syscalls, const N: usize>(
    region: &Region<'_, S>,
    offset: usize,
    expected: &[u8; N],
) -> Result<(), Failure> {
    let mut found = [0; N];
    region.read(offset, &mut found)?;
    if found == *expected { Ok(()) } else { Err(Failure::Mismatch("the bytes did not arrive")) }
}

/// Two queue pairs on one card, connected to each other.
struct Loopback<'c, S: Syscalls> {
    queues: Queues<'c, S>,
    cq: Cq,
    qp: Qp,
}

impl<'c, S: Syscalls> Loopback<'c, S> {
    fn new(pd: &Pd<'c, S>, slots: &'c mut [QueueSlot]) -> Result<Self, Error> {
        let mut queues = Queues::new(pd.context(), slots)?;
        let config = QpConfig::default();
        let cq = queues.create_cq(2 * config.completions())?;
        let qp = queues.create_qp(pd, cq, &config)?;
        let peer = queues.create_qp(pd, cq, &config)?;
        // Between two machines, each side sends the other its endpoint.
        queues.connect(qp, &queues.endpoint(peer)?)?;
        queues.connect(peer, &queues.endpoint(qp)?)?;
        Ok(Self { queues, cq, qp })
    }

    /// A few bytes need no region: they travel inside the request.
    fn write(&mut self, bytes: &[u8], to: &RemoteRegion) -> Result<(), Error> {
        self.queues.sender(self.qp)?.write(Inline(bytes), to, 0)?;
        self.finish()
    }

    fn write_buffer(&mut self, buffer: Buffer<'c>, to: &RemoteRegion) -> Result<(), Error> {
        self.queues.sender(self.qp)?.write(buffer, to, 0)?;
        self.finish()
    }

    fn finish(&mut self) -> Result<(), Error> {
        Ok(self.queues.wait(self.cq, Duration::from_secs(5))?.status()?)
    }
}
