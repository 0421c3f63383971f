//! A backend that shows each call to a hook, which may fail it.

use core::ops::Range;
use core::ptr::NonNull;
use core::time::Duration;

use super::{
    Blocks, Descriptor, Driver, FastPages, ForkMark, Kind, PageList, PageRequest, Pages,
    RegisterPage, SharedBytes, Syscalls,
};
use crate::command::decode::{self, Call};
use crate::command::{Reply, Request};
use crate::{Errno, Error, Fault, Gid, LinkSettings, NextHop};

/// A call through the seam that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A command in `write` framing.
    Write(Request),
    /// A command in `ioctl` framing.
    Ioctl(Request),
    /// [`Syscalls::map`].
    Map(RegisterPage),
    /// [`Syscalls::allocate`] or [`Syscalls::attach`].
    Allocate(PageRequest),
    /// [`Syscalls::mark_for_fork`].
    #[allow(missing_docs)]
    MarkForFork { start: usize, end: usize },
    /// A question to the backend, by the name of its method.
    Query(&'static str),
}

impl Operation {
    /// The command, if this is one.
    pub fn request(&self) -> Option<&Request> {
        match self {
            Self::Write(request) | Self::Ioctl(request) => Some(request),
            _ => None,
        }
    }

    /// Which kind of call it is.
    pub fn kind(&self) -> Kind {
        match self {
            Self::Write(request) | Self::Ioctl(request) => request.verb().into(),
            Self::Map(_) => Kind::Map,
            Self::Allocate(_) => Kind::Allocate,
            Self::MarkForFork { .. } => Kind::MarkForFork,
            Self::Query(_) => Kind::Query,
        }
    }
}

/// Watches the calls through a [`Hooked`] backend. It is safe to implement, since it can inject a
/// failure but never a success, and a reply only behind [`Hooked::forging`]. A pair of hooks is a hook.
pub trait Hook: Sync {
    /// Runs before `operation`.
    ///
    /// # Errors
    ///
    /// An error is given to the caller, and the operation does not happen.
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        let _ = operation;
        Ok(())
    }

    /// Runs after `operation`, with its failure, injected or not, or with a command's reply.
    fn after(&self, operation: &Operation, outcome: Result<Option<&Reply>, Fault>) {
        let _ = (operation, outcome);
    }

    /// May change the reply of a command that succeeded: it is given each of the caller's buffers in
    /// turn, the provider's private one last. Only [`Hooked::forging`] calls it.
    fn forge(&self, request: &Request, reply: &mut [u8]) {
        let _ = (request, reply);
    }

    /// Runs when something that [`Operation::Map`], [`Operation::Allocate`] or
    /// [`Operation::MarkForFork`] made is given back.
    fn released(&self) {}
}

impl<A: Hook, B: Hook> Hook for (A, B) {
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        self.0.before(operation).and_then(|()| self.1.before(operation))
    }

    fn after(&self, operation: &Operation, outcome: Result<Option<&Reply>, Fault>) {
        self.0.after(operation, outcome);
        self.1.after(operation, outcome);
    }

    fn forge(&self, request: &Request, reply: &mut [u8]) {
        self.0.forge(request, reply);
        self.1.forge(request, reply);
    }

    fn released(&self) {
        self.0.released();
        self.1.released();
    }
}

impl<H: Hook + ?Sized> Hook for &H {
    fn before(&self, operation: &Operation) -> Result<(), Fault> {
        H::before(self, operation)
    }

    fn after(&self, operation: &Operation, outcome: Result<Option<&Reply>, Fault>) {
        H::after(self, operation, outcome);
    }

    fn forge(&self, request: &Request, reply: &mut [u8]) {
        H::forge(self, request, reply);
    }

    fn released(&self) {
        H::released(self);
    }
}

/// The hook that does nothing.
impl Hook for () {}

/// A backend with a [`Hook`] in front of it.
pub struct Hooked<'h, S, H: ?Sized> {
    backend: S,
    hook: &'h H,
    forges: bool,
}

impl<'h, S, H: Hook + ?Sized> Hooked<'h, S, H> {
    /// Puts `hook` in front of `backend`.
    pub const fn new(backend: S, hook: &'h H) -> Self {
        Self { backend, hook, forges: false }
    }

    /// As [`new`](Self::new), and lets the hook [forge](Hook::forge) replies.
    ///
    /// # Safety
    ///
    /// No forged reply names another live object or descriptor, or understates the memory that the
    /// device will write. The library checks everything else in a reply.
    pub const unsafe fn forging(backend: S, hook: &'h H) -> Self {
        Self { backend, hook, forges: true }
    }

    /// The backend behind the hook.
    pub const fn inner(&self) -> &S {
        &self.backend
    }

    fn observe<T>(
        &self,
        operation: Operation,
        call: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let result = self.hook.before(&operation).and_then(|()| call());
        self.hook.after(&operation, result.as_ref().map(|_| None).map_err(|fault| *fault));
        result
    }

    /// Ends a command: `outcome` has its decoded frame if it succeeded.
    ///
    /// # Safety
    ///
    /// As for [`Syscalls::write`].
    unsafe fn conclude(
        &self,
        operation: &Operation,
        outcome: Result<Option<Call<'_>>, Fault>,
    ) -> Result<(), Fault> {
        let call = outcome.inspect_err(|&fault| self.hook.after(operation, Err(fault)))?;
        // SAFETY: the caller's contract, and the backend is done with the buffers.
        let reply = call.map(|call| unsafe {
            if self.forges {
                call.visit_replies(|part| self.hook.forge(&call.request, part));
            }
            call.sent_reply()
        });
        self.hook.after(operation, Ok(reply.as_ref()));
        Ok(())
    }

    fn observe_system<T>(
        &self,
        operation: Operation,
        call: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let injected = |fault| Error::System { action: "get past the hook", fault };
        let result = self.hook.before(&operation).map_err(injected).and_then(|()| call());
        let failure = result.as_ref().err().map(|error| error.errno().unwrap_or(Errno::EINVAL));
        self.hook.after(&operation, failure.map_or(Ok(None), |errno| Err(errno.into())));
        result
    }
}

// SAFETY: each call either fails with no effect, or is the inner backend's. Replies are changed
// only under the contract of `forging`.
#[deny(clippy::missing_trait_methods, reason = "a default would hide the inner one")]
unsafe impl<S: Syscalls, H: Hook + ?Sized> Syscalls for Hooked<'_, S, H> {
    type Registers = S::Registers;

    unsafe fn write(&self, frame: &[u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract covers every call.
        unsafe {
            let Ok(call) = decode::write(frame) else { return self.backend.write(frame) };
            let operation = Operation::Write(call.request);
            let outcome = self.hook.before(&operation).and_then(|()| self.backend.write(frame));
            self.conclude(&operation, outcome.map(|()| Some(call)))
        }
    }

    unsafe fn ioctl(&self, frame: &mut [u8]) -> Result<(), Fault> {
        let driver = self.driver().id;
        // SAFETY: the caller's contract covers every call.
        unsafe {
            let Ok(Call { request, .. }) = decode::ioctl(frame, driver) else {
                return self.backend.ioctl(frame);
            };
            let operation = Operation::Ioctl(request);
            let outcome = self.hook.before(&operation).and_then(|()| self.backend.ioctl(frame));
            self.conclude(&operation, outcome.map(|()| decode::ioctl(frame, driver).ok()))
        }
    }

    fn map(&self, page: RegisterPage) -> Result<S::Registers, Fault> {
        self.observe(Operation::Map(page), || self.backend.map(page))
    }

    unsafe fn unmap(&self, registers: &S::Registers) {
        self.hook.released();
        // SAFETY: the caller's contract.
        unsafe { self.backend.unmap(registers) }
    }

    fn allocate(&self, request: &PageRequest) -> Result<Pages, Error> {
        self.observe_system(Operation::Allocate(*request), || self.backend.allocate(request))
    }

    unsafe fn attach(
        &self,
        bytes: SharedBytes,
        file: Option<Descriptor<'_>>,
    ) -> Result<Pages, Error> {
        let operation =
            Operation::Allocate(PageRequest { shared: true, ..PageRequest::new(bytes.len) });
        // SAFETY: the caller's contract.
        self.observe_system(operation, || unsafe { self.backend.attach(bytes, file) })
    }

    fn numa_node(&self) -> Option<u16> {
        self.backend.numa_node()
    }

    fn blocks(&self, pages: &Pages) -> Result<Blocks, Error> {
        self.observe_system(Operation::Query("blocks"), || self.backend.blocks(pages))
    }

    unsafe fn free(&self, pages: Pages) {
        self.hook.released();
        // SAFETY: the caller's contract.
        unsafe { self.backend.free(pages) }
    }

    unsafe fn abandon(&self, pages: Pages) {
        self.hook.released();
        // SAFETY: the caller's contract.
        unsafe { self.backend.abandon(pages) }
    }

    fn nonce(&self) -> Result<u64, Error> {
        self.observe_system(Operation::Query("nonce"), || self.backend.nonce())
    }

    fn gid(&self, port: u8, index: u8) -> Result<Gid, Fault> {
        self.observe(Operation::Query("gid"), || self.backend.gid(port, index))
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16, Fault> {
        self.observe(Operation::Query("pkey"), || self.backend.pkey(port, index))
    }

    fn link(&self, port: u8) -> Result<LinkSettings, Fault> {
        self.observe(Operation::Query("link"), || self.backend.link(port))
    }

    fn set_mtu(&self, port: u8, mtu: u16) -> Result<(), Fault> {
        self.observe(Operation::Query("set_mtu"), || self.backend.set_mtu(port, mtu))
    }

    fn next_hop(&self, port: u8, gid_index: u8, peer: &Gid) -> Result<NextHop, Fault> {
        self.observe(Operation::Query("next_hop"), || self.backend.next_hop(port, gid_index, peer))
    }

    unsafe fn read_event(
        &self,
        descriptor: u32,
        event: &mut [u8],
        timeout: Duration,
    ) -> Result<bool, Fault> {
        // SAFETY: the caller's contract.
        let read = || unsafe { self.backend.read_event(descriptor, event, timeout) };
        self.observe(Operation::Query("read_event"), read)
    }

    fn share(&self) -> Result<Self, Error> {
        let shared = self.observe_system(Operation::Query("share"), || self.backend.share())?;
        Ok(Self { backend: shared, ..*self })
    }

    fn mark_for_fork(&self, range: Range<usize>) -> Result<Option<ForkMark>, Error> {
        let operation = Operation::MarkForFork { start: range.start, end: range.end };
        let mark = self.observe_system(operation, || self.backend.mark_for_fork(range))?;
        if mark.is_none() {
            self.hook.released();
        }
        Ok(mark)
    }

    unsafe fn unmark(&self, mark: ForkMark) {
        self.hook.released();
        // SAFETY: the caller's contract.
        unsafe { self.backend.unmark(mark) }
    }

    unsafe fn create_fast_region(
        &self,
        pd_handle: u32,
        max_pages: u32,
        list: NonNull<[u8]>,
    ) -> Result<(u32, u32), Fault> {
        // SAFETY: the caller's contract.
        let create = || unsafe { self.backend.create_fast_region(pd_handle, max_pages, list) };
        self.observe(Operation::Query("create_fast_region"), create)
    }

    unsafe fn list_pages(&self, handle: u32, pages: Option<FastPages>) -> Result<PageList, Fault> {
        // SAFETY: the caller's contract.
        let list = || unsafe { self.backend.list_pages(handle, pages) };
        self.observe(Operation::Query("list_pages"), list)
    }

    unsafe fn close(&self, descriptor: u32) {
        // SAFETY: the caller's contract.
        unsafe { self.backend.close(descriptor) }
    }

    fn driver(&self) -> Driver {
        self.backend.driver()
    }

    fn page_size(&self) -> usize {
        self.backend.page_size()
    }

    fn now(&self) -> Duration {
        self.backend.now()
    }

    fn relax(&self) {
        self.backend.relax();
    }

    fn is_gone(&self) -> bool {
        self.backend.is_gone()
    }

    fn pin_limit(&self) -> Option<u64> {
        self.backend.pin_limit()
    }

    fn process(&self) -> u64 {
        self.backend.process()
    }
}
