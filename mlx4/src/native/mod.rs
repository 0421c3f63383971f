//! A driver of the raw card, for programs that have no Linux beneath them or that own the card.
//!
//! It answers the same uverbs commands as Linux's `mlx4_ib`, so everything above
//! [`Syscalls`](uverbs::sys::Syscalls) runs unchanged. Implement [`Platform`], choose a [`Profile`],
//! bring the [`Card`] up, and open a [`File`] on it wherever Linux would open a device node.
//!
//! It owns the translation tables, and does better than Linux where that allows:
//!
//! - a region gets the largest MTT page that is right for both its address and its iova;
//! - a rereg builds the new translation first, so a failure leaves the region as it was;
//! - a freed key's MPT entry goes to the back of the queue, and comes back under another key.

mod area;
#[cfg(any(feature = "vfio", all(feature = "x86", target_arch = "x86_64")))]
mod bars;
mod bringup;
mod card;
mod dma;
mod events;
mod file;
mod firmware;
mod hardware;
mod hook;
mod icm;
mod list;
mod pages;
mod pci;
mod platform;
mod port;
mod profile;
mod raw;
mod setup;
mod table;
mod translation;
mod verbs;
#[cfg(feature = "vfio")]
pub mod vfio;
#[cfg(all(feature = "x86", target_arch = "x86_64"))]
pub mod x86;

pub use card::Card;
pub use file::File;
pub use hook::{CommandInjector, Hook, Hooked, Resource, ResourceInjector, Verdict};
pub use platform::{BarRange, BusRun, DmaRange, Platform};
pub use profile::Profile;
pub use table::CardSlot;
use uverbs::{Error, Fault};

/// Names the step that a fault came from.
fn failed_to(action: &'static str) -> impl Fn(Fault) -> Error {
    move |fault| Error::System { action, fault }
}
