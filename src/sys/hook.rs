//! A backend that shows each call to a hook, which may fail it.

use core::ops::Range;
use core::ptr::NonNull;
use core::time::Duration;

use super::{
    Blocks, Driver, FastPages, ForkMark, PageList, PageRequest, Pages, RegisterPage, Syscalls,
};
use crate::command::{Request, decode};
use crate::{Errno, Error, Fault, Gid};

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
    /// [`Syscalls::allocate`].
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
}

/// Watches the calls through a [`Hooked`] backend. It can inject a failure, but never a success or
/// a reply, so it is safe to implement.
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

    /// Runs after `operation`, with its failure if it had one, injected or not.
    fn after(&self, operation: &Operation, failure: Option<Fault>) {
        let _ = (operation, failure);
    }

    /// Runs when something that [`Operation::Map`], [`Operation::Allocate`] or
    /// [`Operation::MarkForFork`] made is given back.
    fn released(&self) {}
}

/// A backend with a [`Hook`] in front of it.
pub struct Hooked<'h, S, H> {
    backend: S,
    hook: &'h H,
}

impl<'h, S, H: Hook> Hooked<'h, S, H> {
    /// Puts `hook` in front of `backend`.
    pub const fn new(backend: S, hook: &'h H) -> Self {
        Self { backend, hook }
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
        self.hook.after(&operation, result.as_ref().err().copied());
        result
    }

    fn observe_system<T>(
        &self,
        operation: Operation,
        call: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let injected = |fault| Error::System { action: "get past the hook", fault };
        let result = self.hook.before(&operation).map_err(injected).and_then(|()| call());
        let failure = result.as_ref().err().map(|error| error.errno().unwrap_or(Errno::EINVAL));
        self.hook.after(&operation, failure.map(Fault::from));
        result
    }
}

// SAFETY: each call either fails with no effect, or is the inner backend's.
unsafe impl<S: Syscalls, H: Hook> Syscalls for Hooked<'_, S, H> {
    type Registers = S::Registers;

    unsafe fn write(&self, frame: &[u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract covers both calls.
        unsafe {
            match decode::write(frame).map(|call| call.request) {
                Ok(request) => {
                    self.observe(Operation::Write(request), || self.backend.write(frame))
                }
                Err(_) => self.backend.write(frame),
            }
        }
    }

    unsafe fn ioctl(&self, frame: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract covers both calls.
        unsafe {
            match decode::ioctl(frame, self.driver().id).map(|call| call.request) {
                Ok(request) => {
                    self.observe(Operation::Ioctl(request), || self.backend.ioctl(frame))
                }
                Err(_) => self.backend.ioctl(frame),
            }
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

    fn share(&self) -> Result<Self, Error> {
        let shared = self.observe_system(Operation::Query("share"), || self.backend.share())?;
        Ok(Self::new(shared, self.hook))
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
