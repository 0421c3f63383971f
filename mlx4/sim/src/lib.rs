//! A model of the ConnectX-3 at its PCI interface.
//!
//! A [`Fabric`] holds one or more [`Card`]s, cabled together. A driver reads and writes a card's
//! configuration space and BARs, and the card reaches memory and raises interrupts through its
//! [`Host`]. There are no threads and no real time: the same calls give the same results.
//!
//! The card answers mistakes as hardware does, with a status, an error CQE or an event. Those
//! that hardware would swallow, it also records as [`Violation`]s.

mod card;
mod config;
mod fabric;
mod firmware;
mod hooks;
mod host;
mod platform;
mod violation;

pub use card::pci::BAR_SIZES;
pub use card::{Card, Counters};
pub use config::{Config, PortConfig};
pub use fabric::{Execution, Fabric};
pub use hooks::Reply;
pub use host::{DmaFault, Host};
pub use mlx4::hw::command::Command;
pub use mlx4::native::Verdict;
pub use platform::{Model, Options, SimCard, SimHost, SimPlatform, SimRegisters};
pub use violation::{Table, Violation};
