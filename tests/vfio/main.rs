//! The native driver over VFIO. Run in `cargo xtask guest --vfio --cards 2`, one test at a time.

mod fork;
mod mapping;
mod refusals;

use std::time::Duration;

use mlx4::Mlx4;
use mlx4::native::vfio::Vfio;
use mlx4::native::{self, Card, File, Profile};
use uverbs::{Context, Error, Slot};

/// The card that the guest binds to `vfio-pci`.
const CARD: &str = "0000:00:04.0";

fn open(address: &str) -> Result<Vfio, Error> {
    Vfio::open(address.parse()?)
}

/// Brings the card up for `test`, and shuts it down afterwards.
fn with_card(test: impl FnOnce(&Card<'_, Vfio>)) {
    let mut slots = vec![native::CardSlot::new(); Profile::DEFAULT.slots()];
    let card = Card::open(open(CARD).unwrap(), &Profile::DEFAULT, &mut slots).unwrap();
    test(&card);
    card.close().unwrap();
}

fn with_context(test: impl FnOnce(&Context<'_, Mlx4<File<'_, Vfio>>>)) {
    with_card(|card| {
        let mut slots = [const { Slot::new() }; 16];
        test(&Context::open(card.file().unwrap(), &mut slots).unwrap());
    });
}

#[test]
#[ignore = "needs a VFIO guest"]
fn conformance() {
    with_card(|card| {
        card.wait_for_port(1, Duration::from_secs(10)).unwrap();
        let failures: Vec<_> = mlx4_conformance::cases()
            .filter_map(|case| Some(format!("{}: {}", case.name, case.run(&|| card.file()).err()?)))
            .collect();
        assert!(failures.is_empty(), "{}", failures.join("\n"));
    });
}
