//! The `--device` option that the examples share: one program, on any backend.

use std::str::FromStr;
use std::time::Duration;

use mlx4::Error;
use mlx4::linux::Linux;
use mlx4::native::vfio::{PciAddress, Vfio};
use mlx4::native::{Card, CardSlot, Platform, Profile};
use mlx4::sys::Syscalls;
use mlx4_sim::SimCard;

/// How long a subnet manager may take to bring up the port of a card that was just reset.
const PORT_PATIENCE: Duration = Duration::from_secs(60);

/// A card, and the way to it.
#[derive(Clone, Debug)]
pub(crate) enum Device {
    /// The model, in this process.
    Simulator,
    /// A device of Linux's driver, by name.
    Linux(String),
    /// A card that we drive ourselves.
    Vfio(PciAddress),
}

/// A program that works on any backend. A closure cannot be generic, so this is a trait.
pub(crate) trait Program {
    fn run<S: Syscalls>(self, backend: S) -> anyhow::Result<()>;
}

/// A program that opens as many files of the device as it likes.
pub(crate) trait Session {
    fn run<S: Syscalls>(self, open: &dyn Fn() -> Result<S, Error>) -> anyhow::Result<()>;
}

impl<P: Program> Session for P {
    fn run<S: Syscalls>(self, open: &dyn Fn() -> Result<S, Error>) -> anyhow::Result<()> {
        Program::run(self, open()?)
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split_once(':') {
            Some((way, address)) if way.eq_ignore_ascii_case("vfio") => {
                address.parse().map(Self::Vfio)
            }
            _ if text == "sim" => Ok(Self::Simulator),
            _ => Ok(Self::Linux(text.to_owned())),
        }
    }
}

impl Device {
    pub(crate) fn run(&self, program: impl Session) -> anyhow::Result<()> {
        match self {
            Self::Simulator => {
                let card = SimCard::open()?;
                program.run(&|| card.file())
            }
            Self::Linux(name) => program.run(&|| Linux::open(name)),
            Self::Vfio(address) => drive(Vfio::open(*address)?, program),
        }
    }
}

/// Brings up the card of `platform` for a program, and shuts it down afterwards.
pub(crate) fn drive(platform: impl Platform, program: impl Session) -> anyhow::Result<()> {
    let mut slots = vec![CardSlot::EMPTY; Profile::DEFAULT.slots()];
    let card = Card::open(platform, &Profile::DEFAULT, &mut slots)?;
    card.wait_for_port(1, PORT_PATIENCE)?;
    program.run(&|| card.file())?;
    Ok(card.close()?)
}
