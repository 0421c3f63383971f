//! The native driver on the model, in this process: no root, no threads, no card.

mod host;
mod iommu;
mod machine;
mod model;

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;

pub use host::SimHost;
pub use machine::{SimPlatform, SimRegisters};
use mlx4::native::{Card, CardSlot, Profile};
use mlx4::uverbs::Error;
pub use model::Model;

use crate::{Config, Execution};

/// The card to model, the machine around it, and how to bring it up.
#[derive(Clone, Debug)]
pub struct Options {
    /// The card.
    pub card: Config,
    /// When it does the work that is posted to it.
    pub execution: Execution,
    /// The machine's page size: a power of two, no smaller than the real one.
    pub page_size: usize,
    /// Whether no two neighbouring pages are neighbours on the bus, unless they were allocated as
    /// contiguous memory. Otherwise all memory is contiguous, as behind an IOMMU.
    pub scattered: bool,
    /// `Some(bytes)`: the platform allocates at most that much, and maps no other memory for the
    /// card. Then no address, however wild, lets the card harm the rest of the process.
    pub sandbox: Option<usize>,
    /// What the driver makes room for.
    pub profile: Profile,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            card: Config::default(),
            execution: Execution::AtDoorbell,
            page_size: 4096,
            scattered: false,
            sandbox: None,
            profile: Profile::DEFAULT,
        }
    }
}

/// A modelled card, brought up by the native driver. It dereferences to that driver's [`Card`].
///
/// ```
/// let card = mlx4_sim::SimCard::open()?;
/// let file = card.file()?;
/// # Ok::<(), mlx4::uverbs::Error>(())
/// ```
///
/// # Panics
///
/// Dropping it panics if the model has recorded a [`Violation`](crate::Violation) that nobody took,
/// so that no test can overlook one.
pub struct SimCard {
    card: ManuallyDrop<Card<'static, SimPlatform>>,
    /// Borrowed by `card`, and freed after it.
    slots: NonNull<[CardSlot]>,
}

// SAFETY: `slots` stands for a box of plain data, which only `card` reaches.
unsafe impl Send for SimCard {}
// SAFETY: as for `Send`.
unsafe impl Sync for SimCard {}

impl SimCard {
    /// A card with the figures of a real one, whose two ports are active and reach each other.
    ///
    /// # Errors
    ///
    /// As for [`Card::open`].
    pub fn open() -> Result<Self, Error> {
        Self::open_with(&Options::default())
    }

    /// A card of your choosing.
    ///
    /// # Errors
    ///
    /// As for [`Card::open`].
    pub fn open_with(options: &Options) -> Result<Self, Error> {
        Self::open_on(SimPlatform::new(options), &options.profile)
    }

    /// Two cards, cabled together.
    ///
    /// # Errors
    ///
    /// As for [`Card::open`].
    pub fn pair() -> Result<[Self; 2], Error> {
        Self::pair_with(&Options::default())
    }

    /// Two cards of your choosing, cabled together.
    ///
    /// # Errors
    ///
    /// As for [`Card::open`].
    pub fn pair_with(options: &Options) -> Result<[Self; 2], Error> {
        let first = Self::open_with(options)?;
        let second = Self::open_on(first.platform().add_machine(options), &options.profile)?;
        Ok([first, second])
    }

    /// Brings up the card of a platform that was prepared first, with hooks for example.
    ///
    /// # Errors
    ///
    /// As for [`Card::open`].
    pub fn open_on(platform: SimPlatform, profile: &Profile) -> Result<Self, Error> {
        let mut slots =
            NonNull::from(Box::leak(vec![CardSlot::new(); profile.slots()].into_boxed_slice()));
        // SAFETY: the slots are freed only once the card is gone, and `Deref` lends nothing for longer.
        match Card::open(platform, profile, unsafe { slots.as_mut() }) {
            Ok(card) => Ok(Self { card: ManuallyDrop::new(card), slots }),
            Err(error) => {
                // SAFETY: this is the box that was leaked above, and no card borrows it.
                drop(unsafe { Box::from_raw(slots.as_ptr()) });
                Err(error)
            }
        }
    }
}

impl Deref for SimCard {
    type Target = Card<'static, SimPlatform>;

    fn deref(&self) -> &Self::Target {
        &self.card
    }
}

impl Drop for SimCard {
    fn drop(&mut self) {
        let platform = self.platform().clone();
        // SAFETY: neither is used again, and the card goes before the slots that it borrows.
        unsafe {
            ManuallyDrop::drop(&mut self.card);
            drop(Box::from_raw(self.slots.as_ptr()));
        }
        let violations = platform.model(|card| card.take_violations());
        assert!(
            violations.is_empty() || std::thread::panicking(),
            "the card model recorded {violations:#?}"
        );
    }
}
