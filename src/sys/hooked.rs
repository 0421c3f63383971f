//! A backend that shows each call to a hook, which may fail it.

use core::ops::Range;
use core::ptr::NonNull;
use core::time::Duration;

use super::{
    Blocks, Descriptor, Driver, FastPages, ForkMark, Hook, Operation, PageList, PageRequest, Pages,
    RegisterPage, SharedBytes, Syscalls,
};
use crate::command::decode::{self, Call};
use crate::{Errno, Error, Fault, Gid, LinkSettings, NextHop};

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
        let injected =
            |fault| Error::System { action: "call the backend, since a hook refused", fault };
        let result = self.hook.before(&operation).map_err(injected).and_then(|()| call());
        let fault = |error: &Error| error.fault().unwrap_or(Errno::EINVAL.into());
        self.hook.after(&operation, result.as_ref().map(|_| None).map_err(fault));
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
        self.observe_system(Operation::Other("blocks"), || self.backend.blocks(pages))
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
        self.observe_system(Operation::Other("nonce"), || self.backend.nonce())
    }

    fn gid(&self, port: u8, index: u8) -> Result<Gid, Fault> {
        self.observe(Operation::Other("gid"), || self.backend.gid(port, index))
    }

    fn pkey(&self, port: u8, index: u16) -> Result<u16, Fault> {
        self.observe(Operation::Other("pkey"), || self.backend.pkey(port, index))
    }

    fn link(&self, port: u8) -> Result<LinkSettings, Fault> {
        self.observe(Operation::Other("link"), || self.backend.link(port))
    }

    fn set_mtu(&self, port: u8, mtu: u16) -> Result<(), Fault> {
        self.observe(Operation::Other("set_mtu"), || self.backend.set_mtu(port, mtu))
    }

    fn next_hop(&self, port: u8, gid_index: u8, peer: &Gid) -> Result<NextHop, Fault> {
        self.observe(Operation::Other("next_hop"), || self.backend.next_hop(port, gid_index, peer))
    }

    unsafe fn read_event(
        &self,
        descriptor: u32,
        event: &mut [u8],
        timeout: Duration,
    ) -> Result<bool, Fault> {
        // SAFETY: the caller's contract.
        let read = || unsafe { self.backend.read_event(descriptor, event, timeout) };
        self.observe(Operation::Other("read_event"), read)
    }

    fn share(&self) -> Result<Self, Error> {
        let shared = self.observe_system(Operation::Other("share"), || self.backend.share())?;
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
        self.observe(Operation::Other("create_fast_region"), create)
    }

    unsafe fn list_pages(&self, handle: u32, pages: Option<FastPages>) -> Result<PageList, Fault> {
        // SAFETY: the caller's contract.
        let list = || unsafe { self.backend.list_pages(handle, pages) };
        self.observe(Operation::Other("list_pages"), list)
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
