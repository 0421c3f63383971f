//! RDMA verbs with no `std`, no heap and no libc: the control path, for any card.
//!
//! Most programs use this crate through a provider, such as `mlx4`, which re-exports it and adds
//! the queues.
//!
//! # Layers
//!
//! - [`Context`], [`Pd`], [`Region`] and [`Buffer`] are the safe API. Their state is in [`Slot`]s
//!   that the caller supplies.
//! - A [`Provider`] adds what is particular to a card: private command data, rules, rings.
//! - [`command`] and [`abi`] turn each verb into the bytes that Linux's `ib_uverbs` takes.
//! - [`sys::Syscalls`] is the one seam that those bytes pass through. Behind it is Linux, or a
//!   driver that answers the same commands itself.
//!
//! # Memory regions
//!
//! | To | Call |
//! |---|---|
//! | register your memory | [`Pd::register`] |
//! | register it under another address | [`Pd::register_at`] |
//! | have memory allocated, contiguous if you like | [`Pd::allocate`] |
//! | read the driver's private reply | [`Region::response`] |
//! | change a region in place | [`Region::reregister`] |
//! | change it whole or not at all | [`Region::replace`] |
//! | use it from another process | [`Region::export`], [`Context::import_region`] |
//! | map its bytes there too | [`Allocation::shared`], [`Context::import_shared`] |
//! | cut one into equal buffers | [`Pd::allocate_pool`] |
//! | keep registrations for their next use | [`Cache`], [`OwnedCache`] |
//! | grant and revoke access with no command | [`Pd::create_window`], [`Pd::create_fast_region`] |
//!
//! Safe code cannot make the card touch memory that it should not, even with [`core::mem::forget`].
//! Nothing here panics or waits without a bound.

#![no_std]

#[cfg(not(target_pointer_width = "64"))]
compile_error!("doorbells need 64-bit stores, and addresses are kept in 64 bits");

#[cfg(all(feature = "linux", not(target_os = "linux")))]
compile_error!("the default feature `linux` needs Linux; set `default-features = false`");

pub mod abi;
mod buffer;
mod cache;
pub mod command;
mod context;
mod errno;
mod error;
mod event;
mod holdings;
mod link;
#[cfg(all(feature = "linux", target_os = "linux"))]
pub mod linux;
mod memory;
mod mr;
mod pd;
mod pool;
mod port;
mod provider;
mod qp;
#[doc(hidden)]
pub mod show;
pub mod sys;
mod table;
mod ticket;
mod work;

pub use abi::{Access, EventKind, QpState};
pub use buffer::Buffer;
pub use cache::{Cache, CacheLimits, CacheSlot, CacheStats, Cached, OwnedCache};
pub use context::Context;
pub use errno::{Errno, Fault};
pub use error::{Error, Rejected};
pub use event::{Event, Subject};
pub use holdings::{Object, Remains};
pub use link::{LinkSettings, Mac};
pub use memory::Memory;
pub use mr::{
    Allocation, Change, DeadRegion, Extent, FastRegion, FastRegistration, Grant, ImportedRegion,
    Region, RegisterError, RemoteRegion, ReregError, Reregistered, Token, Window, WindowType,
};
pub use pd::Pd;
pub use pool::{Pool, PoolCache, PoolConfig};
pub use port::{Gid, LinkLayer, Mtu, NextHop, Port, PortState};
pub use provider::{Provider, Role};
pub use qp::{
    Attachment, ConnectOptions, Endpoint, Migration, Path, QpChange, QpControl, QpStatus, QpType,
    Route, Transition,
};
pub use sys::{Blocks, Contiguity, PageKind};
pub use table::{Hold, Slot};
pub use ticket::Ticket;
pub use work::{PostError, Work, WorkError, WorkStatus};

/// Has the tests compile and run the code in the README and the manual.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/memory-toolkit.md")]
    struct MemoryToolkit;
    #[doc = include_str!("../docs/memory-regions.md")]
    struct MemoryRegions;
    #[doc = include_str!("../docs/porting.md")]
    struct Porting;
    #[doc = include_str!("../docs/data-path.md")]
    struct DataPath;
    #[doc = include_str!("../docs/misuse.md")]
    struct Misuse;
    #[doc = include_str!("../docs/harness.md")]
    struct Harness;
    #[doc = include_str!("../docs/ethernet.md")]
    struct Ethernet;
}
