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
mod loopback;
mod neutral;
mod pattern;
mod probe;
mod queues;

pub use check::{Cause, Failure, Outcome};
pub use driver::{Driver, Link, Testable};
pub use loopback::Mlx4Driver;
use uverbs::Error;
use uverbs::sys::Syscalls;

/// Opens a new file of the device under test.
pub type Open<'a, S> = &'a dyn Fn() -> Result<S, Error>;

/// One case, for backend `S`.
pub struct Case<S> {
    /// Its area and name, such as `rebase::scattered_pages_at_iova_zero`.
    pub name: &'static str,
    body: fn(Open<'_, S>) -> Outcome,
}

impl<S> Case<S> {
    /// Runs it, and then checks that it left no slot, page, mapping or fork mark behind.
    ///
    /// # Errors
    ///
    /// The first check that failed.
    pub fn run(&self, open: Open<'_, S>) -> Outcome {
        (self.body)(open)
    }
}

/// Every case for an mlx4 card.
pub fn cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    neutral_cases::<Mlx4Driver, S>().chain(queues::cases())
}

/// The cases that hold for any provider.
pub fn neutral_cases<D: Driver, S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    neutral::cases::<D, S>()
}
