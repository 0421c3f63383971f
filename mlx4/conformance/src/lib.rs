//! The cases that every backend must pass. They check bytes moved and accesses refused.
//!
//! The suite needs no `std` and no heap, so a port to a new platform can run it as it is:
//!
//! ```
//! use mlx4::{Error, sys::Syscalls};
//!
//! fn failures<S: Syscalls>(open_file: impl Fn() -> Result<S, Error>) -> usize {
//!     mlx4_conformance::cases().filter(|case| case.run(&open_file).is_err()).count()
//! }
//! ```
//!
//! Each case opens its own file of a device whose port 1 is active, and talks only to itself.
//! [`neutral_cases`] is the part that holds for any provider.

#![no_std]

#[macro_use]
mod check;
#[macro_use]
mod bench;
mod driver;
mod ethernet;
mod loopback;
mod neutral;
mod pattern;
mod probe;
mod queues;
mod verbs;

pub use check::{Cause, Failure, Outcome};
pub use driver::{Driver, Link, Testable};
pub use loopback::Mlx4Driver;
use uverbs::Error;
use uverbs::sys::{Hook, Syscalls};

use crate::bench::Trial;

/// Opens a new file of the device under test.
pub type Open<'a, S> = &'a dyn Fn() -> Result<S, Error>;

/// One case, for backend `S`.
pub struct Case<S> {
    /// Its area and name, such as `rebase::scattered_pages_at_iova_zero`.
    pub name: &'static str,
    body: fn(Trial<'_, S>) -> Outcome,
}

impl<S> Case<S> {
    /// Runs it, and then checks that it left no slot, page, mapping or fork mark behind.
    ///
    /// # Errors
    ///
    /// The first check that failed.
    pub fn run(&self, open: Open<'_, S>) -> Outcome {
        (self.body)(Trial { open, hook: &(), disturbed: false })
    }

    /// Runs it while one call fails, through `hook` or further down. The case itself may then fail,
    /// but its context must still move bytes, and no page, mapping or fork mark may be left.
    /// [`Injector::sweep`](uverbs::sys::Injector::sweep) does this for every call in turn.
    ///
    /// # Errors
    ///
    /// The first of those checks that failed.
    pub fn survive(&self, open: Open<'_, S>, hook: &dyn Hook) -> Outcome {
        (self.body)(Trial { open, hook, disturbed: true })
    }

    /// Whether it is fit for a machine that others use: it takes no huge pages and no traffic
    /// that is not its own.
    pub fn is_unobtrusive(&self) -> bool {
        !["contiguous::", "huge_pages"].iter().any(|part| self.name.contains(part))
    }
}

/// Every case for an mlx4 card.
pub fn cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    neutral_cases::<Mlx4Driver, S>().chain(queues::cases()).chain(verbs::cases())
}

/// The cases for raw Ethernet. They need port 1 to be Ethernet, flow steering, and the rights to
/// use both and to change the port's MTU, which they put back. They take the port's broadcasts and
/// stray frames for a moment, so they are not for a machine that others use.
pub fn ethernet_cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    ethernet::cases()
}

/// The cases that hold for any provider.
pub fn neutral_cases<D: Driver, S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    neutral::cases::<D, S>()
}
