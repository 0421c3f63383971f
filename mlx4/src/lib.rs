//! A driver for Mellanox ConnectX-3 RDMA cards, with no `std`, no heap and no libc.
//!
//! It has run on a model of the card, the crate `mlx4-sim`, and not yet on silicon.
//!
//! # A message between two cards
//!
//! ```
//! use core::time::Duration;
//!
//! use mlx4::sys::Syscalls;
//! use mlx4::zerocopy::{FromBytes, IntoBytes};
//! use mlx4::{Access, Context, Cq, Endpoint, Error, Pd, Qp, QpConfig, QueueSlot, Queues, Slot};
//!
//! /// One end of a connection, on any backend `S`.
//! struct End<'c, S: Syscalls> {
//!     pd: Pd<'c, S>,
//!     queues: Queues<'c, S>,
//!     cq: Cq,
//!     qp: Qp,
//! }
//!
//! impl<'c, S: Syscalls> End<'c, S> {
//!     fn new(context: &'c Context<'c, S>, slots: &'c mut [QueueSlot]) -> Result<Self, Error> {
//!         let (pd, config) = (context.create_pd()?, QpConfig::default());
//!         let mut queues = Queues::new(context, slots)?;
//!         let cq = queues.create_cq(config.limits.send_depth + config.limits.receive_depth)?;
//!         let qp = queues.create_qp(&pd, cq, &config)?;
//!         Ok(Self { pd, queues, cq, qp })
//!     }
//! }
//!
//! // Slots stand in for a heap: one for each domain and region, and one for each queue.
//! let (mut slots_a, mut slots_b) = ([const { Slot::new() }; 8], [const { Slot::new() }; 8]);
//! let mut queue_slots = [const { QueueSlot::new() }; 8];
//! let (queues_a, queues_b) = queue_slots.split_at_mut(4);
//!
//! let cards = mlx4_sim::SimCard::pair()?;
//! let context_a = Context::open(cards[0].file()?, &mut slots_a)?;
//! let context_b = Context::open(cards[1].file()?, &mut slots_b)?;
//! let (mut a, mut b) = (End::new(&context_a, queues_a)?, End::new(&context_b, queues_b)?);
//!
//! // Endpoints are plain bytes, for the two sides to swap by any means.
//! let letter = a.queues.endpoint(a.qp)?.as_bytes().to_vec();
//! b.queues.connect(b.qp, &Endpoint::read_from_bytes(&letter).unwrap())?;
//! a.queues.connect(a.qp, &b.queues.endpoint(b.qp)?)?;
//!
//! // Posting moves a buffer into the queue, and its completion hands it back.
//! let mut inbox = b.pd.allocate(4096, Access::LOCAL_WRITE)?;
//! b.queues.receiver(b.qp)?.receive(inbox.buffer(0..4096)?, 1)?;
//! let mut outbox = a.pd.allocate(4096, Access::empty())?;
//! outbox.write(0, b"hello")?;
//! a.queues.sender(a.qp)?.send(outbox.buffer(0..5)?, 2)?;
//!
//! let mut arrival = b.queues.wait(b.cq, Duration::from_secs(1))?;
//! arrival.status()?;
//! assert_eq!(arrival.take_buffer().unwrap().bytes()?, b"hello");
//! # Ok::<(), Error>(())
//! ```
//!
//! # Where to look
//!
//! | To | Start at |
//! |---|---|
//! | register or allocate memory | [`uverbs::Pd`], and the table in [`uverbs`] |
//! | post and poll | [`Queues`], [`Sender`], [`Receiver`], [`Completion`] |
//! | recycle buffers | [`Pool`], and a [`PoolCache`] for each thread |
//! | post memory that you manage yourself | [`Memory::from_raw`], [`Sge`] |
//! | move Ethernet frames in bursts | [`ethernet`] |
//! | trace or fail commands | [`sys::Hooked`], [`native::Hooked`] |
//! | read the card's own structures | [`hw`] |
//!
//! The control path is that of [`uverbs`]. [`Context`], [`Pd`], [`Region`] and their kin are its
//! types with the backend `S` as their one parameter.
//!
//! # Backends
//!
//! | The card is | [`Context::open`](uverbs::Context::open) takes |
//! |---|---|
//! | driven by Linux | `linux::Linux::open("mlx4_0")` |
//! | the model | `mlx4_sim::SimCard::open()?.file()` |
//! | ours to drive, over VFIO or on bare metal | [`native::Card::file`] |
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `linux` | yes | The backend for Linux's driver. Other systems need `default-features = false` |
//! | `native-ethernet` | yes | Receive queues and steering in the [`native`] driver |
//! | `vfio` | | `native::vfio`, the platform of a Linux process that owns the card |
//! | `x86` | | `native::x86`, the platform of an x86-64 machine with no OS |
//! | `smoltcp` | | `ethernet::Device`, for that TCP/IP stack |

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
#[cfg(feature = "linux")]
pub use uverbs::linux;
// What only a provider needs stays in `uverbs`.
pub use uverbs::{
    Access, Allocation, Attachment, Blocks, Buffer, CacheLimits, CacheSlot, CacheStats,
    ConnectOptions, Contiguity, Endpoint, Errno, Error, Event, EventKind, Extent, Fault, Gid,
    Grant, LinkLayer, LinkSettings, Mac, Memory, Migration, Mtu, NextHop, PageKind, Pool,
    PoolCache, PoolConfig, Port, PortState, PostError, QpChange, QpState, QpStatus, QpType,
    RegisterError, Rejected, RemoteRegion, Route, Slot, Subject, Token, WindowType, Work,
    WorkError, WorkStatus, command, sys,
};
// Their types and traits are part of this API.
pub use {heapless, uverbs, zerocopy};

macro_rules! on_mlx4 {
    ($($name:ident),*) => {$(
        #[doc = concat!("[`uverbs::", stringify!($name), "`] on an mlx4 card with backend `S`.")]
        pub type $name<'c, S> = uverbs::$name<'c, Mlx4<S>>;
    )*};
}

on_mlx4!(Context, Pd, Region, ImportedRegion, DeadRegion, Change, Reregistered, ReregError);
on_mlx4!(Cache, OwnedCache, Window, FastRegion);

/// [`uverbs::Cached`] on an mlx4 card with backend `S`.
pub type Cached<'a, 'c, S> = uverbs::Cached<'a, 'c, Mlx4<S>>;
