//! What a hook is shown of each call through the seam, and what it may do about it.

#[cfg(doc)]
use super::{Hooked, Syscalls};
use super::{PageRequest, RegisterPage};
use crate::Fault;
use crate::command::{Reply, Request, Verb};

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
    MarkForFork {
        /// The address of the first byte.
        start: usize,
        /// The address after the last.
        end: usize,
    },
    /// Any other method of the backend, by its name.
    Other(&'static str),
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
    pub fn kind(&self) -> OperationKind {
        match self {
            Self::Write(request) | Self::Ioctl(request) => request.verb().into(),
            Self::Map(_) => OperationKind::Map,
            Self::Allocate(_) => OperationKind::Allocate,
            Self::MarkForFork { .. } => OperationKind::MarkForFork,
            Self::Other(_) => OperationKind::Other,
        }
    }
}

/// An [`Operation`] without its arguments, which is what an [`Injector`](super::Injector) tells
/// apart. A [`Verb`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperationKind {
    /// A command, in either framing.
    Command(Verb),
    /// [`Operation::Map`].
    Map,
    /// [`Operation::Allocate`].
    Allocate,
    /// [`Operation::MarkForFork`].
    MarkForFork,
    /// [`Operation::Other`].
    Other,
}

impl From<Verb> for OperationKind {
    fn from(verb: Verb) -> Self {
        Self::Command(verb)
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
