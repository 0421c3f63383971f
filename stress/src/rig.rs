//! A card on the model, with a hook above the driver and one beneath it.

use std::time::Duration;

use mlx4::native::{self, Profile};
use mlx4::{Context, Error, Slot, sys};
use mlx4_sim::{Config, Execution, Options, SimPlatform};

use crate::Noise;

type Platform<'h> = native::Hooked<'h, SimPlatform, dyn native::Hook + 'h>;
pub(crate) type Card<'a> = native::Card<'a, Platform<'a>>;
type Backend<'f, 'h> = sys::Hooked<'f, native::File<'f, Platform<'h>>, dyn sys::Hook + 'f>;

/// The model answers a command at once, or never.
const PROFILE: Profile = Profile { command_timeout: Duration::ZERO, qps: 32, ..Profile::SMALLEST };

/// Some kind of card and machine. The card reaches only what the platform has allocated, so that a
/// wild address is refused instead of corrupting the test.
pub(crate) fn options(noise: &mut Noise<'_>) -> Options {
    // A small firmware area, to start fast.
    let mut card = Config { firmware_pages: 1, ..Config::default() };
    card.ports[1].link = mlx4::LinkLayer::Ethernet;
    let card = if noise.one_in(3) { card.with_32_byte_cqes() } else { card };
    let card = if noise.one_in(4) { card.without_blueflame() } else { card };
    let deferred = Execution::Deferred { seed: noise.byte().into() };
    Options {
        card,
        execution: noise.pick(&[Execution::AtDoorbell, deferred]),
        scattered: noise.one_in(2),
        sandbox: Some(64 << 20),
        ..Options::default()
    }
}

/// Brings the card of `model` up for `body`, and checks that shutting it down frees everything.
pub(crate) fn with_card<T>(
    model: &SimPlatform,
    hook: &dyn native::Hook,
    body: impl FnOnce(&Card<'_>) -> T,
) -> Result<T, Error> {
    let mut slots = vec![native::CardSlot::new(); PROFILE.slots()];
    // SAFETY: the card reaches only the platform's own memory, and no reference covers that while
    // the model runs.
    let platform = unsafe { native::Hooked::forging(model.clone(), hook) };
    let outcome = Card::open(platform, &PROFILE, &mut slots).map(|card| body(&card));
    let mapped_pages = model.model(|card| card.host().mapped_pages());
    assert_eq!(mapped_pages, 0, "the card can still reach memory");
    outcome
}

/// Opens a context for `body`.
pub(crate) fn with_context<'f, 'h, T>(
    card: &'f Card<'h>,
    hook: &'f dyn sys::Hook,
    body: impl FnOnce(&Context<'_, Backend<'f, 'h>>) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut slots = [const { Slot::new() }; 48];
    // SAFETY: the only hook that forges keeps to the contract; see `hostile::replies`.
    body(&Context::open(unsafe { sys::Hooked::forging(card.file()?, hook) }, &mut slots)?)
}
