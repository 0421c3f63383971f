//! The `--device` option that the examples share: one program, on any backend.

use std::fs;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context as _, bail};
use mlx4::Error;
use mlx4::linux::Linux;
use mlx4::native::vfio::{PciAddress, Vfio};
use mlx4::native::{Card, CardSlot, Platform, Profile};
use mlx4::sys::Syscalls;
use mlx4_sim::SimCard;

/// The forms that the option takes.
pub(crate) const HELP: &str = "`sim` for the built-in model, a Linux device by its name (`mlx4_0`) or \
    its PCI address, or `vfio:PCI_ADDRESS`";

pub(crate) const PCI_DEVICES: &str = "/sys/bus/pci/devices";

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
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let lower_case = text.to_ascii_lowercase();
        if let Some(address) = lower_case.strip_prefix("vfio:") {
            return Ok(Self::Vfio(address.parse()?));
        }
        match lower_case.as_str() {
            "" | "vfio" => bail!("expected {HELP}"),
            "sim" => Ok(Self::Simulator),
            address if address.contains(':') => linux_name(address.parse()?).map(Self::Linux),
            _ => Ok(Self::Linux(text.to_owned())),
        }
    }
}

/// What Linux calls the card at `address`. Driving it ourselves resets it, so that is never implied.
fn linux_name(address: PciAddress) -> anyhow::Result<String> {
    let names = fs::read_dir(format!("{PCI_DEVICES}/{address}/infiniband"));
    let name = names.ok().and_then(|mut names| names.next()?.ok()?.file_name().into_string().ok());
    name.with_context(|| {
        format!(
            "Linux has no RDMA device at {address}; one that is bound to vfio-pci is vfio:{address}"
        )
    })
}

impl Device {
    pub(crate) fn run(&self, program: impl Session) -> anyhow::Result<()> {
        match self {
            Self::Simulator => {
                let card = SimCard::open()?;
                program.run(&|| card.file())
            }
            Self::Linux(name) => {
                program.run(&|| Linux::open(name)).with_context(|| format!("on the device {name}"))
            }
            Self::Vfio(address) => drive(Vfio::open(*address)?, program),
        }
    }
}

/// Brings up the card of `platform` for a program, and shuts it down afterwards.
pub(crate) fn drive(platform: impl Platform, program: impl Session) -> anyhow::Result<()> {
    let mut slots = vec![CardSlot::new(); Profile::DEFAULT.slots()];
    let card = Card::open(platform, &Profile::DEFAULT, &mut slots)?;
    card.wait_for_port(1, PORT_PATIENCE)?;
    program.run(&|| card.file())?;
    Ok(card.close()?)
}
