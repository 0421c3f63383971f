//! A platform that shows each firmware command, and each request for a resource, to a hook.

use core::alloc::Layout;
use core::fmt;
use core::ptr::NonNull;
use core::time::Duration;

use uverbs::Fault;
use uverbs::sys::{Injector, Tracer};

use super::{BarRange, BusRun, DmaRange, Platform};
use crate::hw::command::{Command, Opcode, Reply, Status};

/// What is to become of a firmware command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is carried out.
    Run,
    /// Nothing is done, and it ends with this status. [`Status::Ok`] would forge a success, and
    /// counts as [`Status::InternalError`].
    Fail(Status),
    /// Nothing is done, and no answer ever comes.
    Hang,
}

impl Verdict {
    /// The status that it refuses a command with, which is never a success.
    pub fn refusal(self) -> Option<Status> {
        match self {
            Self::Fail(Status::Ok) => Some(Status::InternalError),
            Self::Fail(status) => Some(status),
            Self::Run | Self::Hang => None,
        }
    }
}

impl From<Status> for Verdict {
    fn from(status: Status) -> Self {
        Self::Fail(status)
    }
}

/// What the driver asks a [`Platform`] for, and may be refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// [`Platform::registers`].
    Registers,
    /// [`Platform::allocate`].
    Memory,
    /// [`Platform::map_dma`].
    DmaMapping,
}

/// Watches the driver through a [`Hooked`] platform. It runs under the driver's lock, so it must not
/// call the driver. A pair of hooks is a hook.
pub trait Hook: Sync {
    /// Runs before `command` is posted.
    fn before(&self, command: &Command<'_>) -> Verdict {
        let _ = command;
        Verdict::Run
    }

    /// Runs after `command`, whether or not it reached the card.
    fn after(&self, command: &Command<'_>, outcome: Result<&Reply<'_>, Fault>) {
        let _ = (command, outcome);
    }

    /// May change the reply of a command that succeeded. Only [`Hooked::forging`] calls it.
    fn forge(&self, command: &Command<'_>, reply: &mut Reply<'_>) {
        let _ = (command, reply);
    }

    /// Runs before the platform is asked for `resource`.
    ///
    /// # Errors
    ///
    /// An error is given to the driver, and the platform is not asked.
    fn request(&self, resource: Resource) -> Result<(), Fault> {
        let _ = resource;
        Ok(())
    }
}

impl<A: Hook, B: Hook> Hook for (A, B) {
    fn before(&self, command: &Command<'_>) -> Verdict {
        match self.0.before(command) {
            Verdict::Run => self.1.before(command),
            verdict => verdict,
        }
    }

    fn after(&self, command: &Command<'_>, outcome: Result<&Reply<'_>, Fault>) {
        self.0.after(command, outcome);
        self.1.after(command, outcome);
    }

    fn forge(&self, command: &Command<'_>, reply: &mut Reply<'_>) {
        self.0.forge(command, reply);
        self.1.forge(command, reply);
    }

    fn request(&self, resource: Resource) -> Result<(), Fault> {
        self.0.request(resource).and_then(|()| self.1.request(resource))
    }
}

impl<H: Hook + ?Sized> Hook for &H {
    fn before(&self, command: &Command<'_>) -> Verdict {
        H::before(self, command)
    }

    fn after(&self, command: &Command<'_>, outcome: Result<&Reply<'_>, Fault>) {
        H::after(self, command, outcome);
    }

    fn forge(&self, command: &Command<'_>, reply: &mut Reply<'_>) {
        H::forge(self, command, reply);
    }

    fn request(&self, resource: Resource) -> Result<(), Fault> {
        H::request(self, resource)
    }
}

/// Fails firmware commands with a status, or hangs them.
pub type CommandInjector = Injector<Opcode, Verdict>;

impl Hook for CommandInjector {
    fn before(&self, command: &Command<'_>) -> Verdict {
        self.decide(command.opcode).unwrap_or(Verdict::Run)
    }
}

/// Refuses the driver memory, mappings and registers.
pub type ResourceInjector = Injector<Resource, Fault>;

impl Hook for ResourceInjector {
    fn request(&self, resource: Resource) -> Result<(), Fault> {
        self.decide(resource).map_or(Ok(()), Err)
    }
}

impl<F: Fn(fmt::Arguments<'_>) + Sync> Hook for Tracer<F> {
    fn after(&self, command: &Command<'_>, outcome: Result<&Reply<'_>, Fault>) {
        match outcome {
            Ok(reply) => self.0(format_args!("firmware {command} -> ok{}", reply.to(command))),
            Err(fault) => self.0(format_args!("firmware {command} -> {fault}")),
        }
    }
}

/// A platform with a [`Hook`] in front of it. The data path does not pass through it.
pub struct Hooked<'h, P, H: ?Sized> {
    platform: P,
    hook: &'h H,
    forges: bool,
}

impl<'h, P, H: Hook + ?Sized> Hooked<'h, P, H> {
    /// Puts `hook` in front of `platform`. It can watch and fail, but never forge.
    pub const fn new(platform: P, hook: &'h H) -> Self {
        Self { platform, hook, forges: false }
    }

    /// As [`new`](Self::new), and lets the hook [forge](Hook::forge) replies.
    ///
    /// # Safety
    ///
    /// The driver sizes the card's tables by what it is told, so a lie can make the card touch any
    /// memory that it can reach. The caller keeps that harmless, with an IOMMU for example.
    pub const unsafe fn forging(platform: P, hook: &'h H) -> Self {
        Self { platform, hook, forges: true }
    }

    /// The platform behind the hook.
    pub const fn inner(&self) -> &P {
        &self.platform
    }
}

// SAFETY: each call either fails with no effect, or is the inner platform's. Replies are changed
// only under the contract of `forging`.
#[deny(clippy::missing_trait_methods, reason = "a default would hide the inner one")]
unsafe impl<P: Platform, H: Hook + ?Sized> Platform for Hooked<'_, P, H> {
    type Registers = P::Registers;

    fn before_command(&self, command: &Command<'_>) -> Verdict {
        match self.hook.before(command) {
            Verdict::Run => self.platform.before_command(command),
            verdict => verdict,
        }
    }

    fn after_command(&self, command: &Command<'_>, outcome: &mut Result<Reply<'_>, Fault>) {
        self.platform.after_command(command, outcome);
        if let (true, Ok(reply)) = (self.forges, &mut *outcome) {
            self.hook.forge(command, reply);
        }
        self.hook.after(command, outcome.as_ref().map_err(|fault| *fault));
    }

    fn registers(&self, window: BarRange) -> Result<P::Registers, Fault> {
        self.hook.request(Resource::Registers)?;
        self.platform.registers(window)
    }

    fn allocate(&self, layout: Layout, contiguous: bool) -> Result<NonNull<u8>, Fault> {
        self.hook.request(Resource::Memory)?;
        self.platform.allocate(layout, contiguous)
    }

    unsafe fn map_dma(&self, range: DmaRange) -> Result<u64, Fault> {
        self.hook.request(Resource::DmaMapping)?;
        // SAFETY: the caller's contract.
        unsafe { self.platform.map_dma(range) }
    }

    unsafe fn unmap_dma(&self, range: DmaRange, receipt: u64) {
        // SAFETY: the caller's contract.
        unsafe { self.platform.unmap_dma(range, receipt) }
    }

    unsafe fn free(&self, memory: NonNull<[u8]>) {
        // SAFETY: the caller's contract.
        unsafe { self.platform.free(memory) }
    }

    unsafe fn write_config(&self, offset: u8, value: u32) {
        // SAFETY: the caller's contract.
        unsafe { self.platform.write_config(offset, value) }
    }

    fn read_config(&self, offset: u8) -> u32 {
        self.platform.read_config(offset)
    }

    fn page_size(&self) -> usize {
        self.platform.page_size()
    }

    fn bus_run(&self, range: DmaRange, receipt: u64, address: usize) -> BusRun {
        self.platform.bus_run(range, receipt, address)
    }

    unsafe fn reset(&self) -> bool {
        // SAFETY: the caller's contract.
        unsafe { self.platform.reset() }
    }

    fn process(&self) -> u64 {
        self.platform.process()
    }

    fn now(&self) -> Duration {
        self.platform.now()
    }

    fn relax(&self) {
        self.platform.relax();
    }

    fn delay(&self, duration: Duration) {
        self.platform.delay(duration);
    }
}
