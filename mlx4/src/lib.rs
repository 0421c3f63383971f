//! A driver for Mellanox ConnectX-3 RDMA cards, with no `std`, no heap and no libc.
//!
//! # Layers
//!
//! - [`Queues`] is the data path. It writes the card's rings and registers directly.
//! - [`Context`], [`Pd`] and [`Region`] are the control path, from the [`uverbs`] crate, all of
//!   which is re-exported here.
//! - Their type parameter is the backend that answers their commands: Linux's kernel driver, or
//!   [`native`], which drives the card's firmware itself.
//! - [`hw`] has the card's own data structures, and [`abi`] mlx4's additions to the commands.

#![no_std]

pub mod abi;
mod barrier;
mod clock;
pub mod hw;
pub mod native;
mod provider;
mod queue;

pub use clock::Clock;
pub use hw::uar::Arm;
pub use provider::Mlx4;
pub use queue::*;
pub use uverbs::*;
pub use {heapless, uverbs};

/// An open card, on backend `S`. See [`uverbs::Context`].
pub type Context<'s, S> = uverbs::Context<'s, Mlx4<S>>;

macro_rules! on_mlx4 {
    ($($name:ident),*) => {$(
        #[doc = concat!("[`uverbs::", stringify!($name), "`] on an mlx4 card with backend `S`.")]
        pub type $name<'c, S> = uverbs::$name<'c, Mlx4<S>>;
    )*};
}

on_mlx4!(Cache, OwnedCache, Window, FastRegion);
on_mlx4!(Pd, Region, ImportedRegion, DeadRegion, Change, Reregistered, ReregError);
