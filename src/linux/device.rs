//! Finds devices in sysfs, and what drives them.

use core::net::Ipv6Addr;

use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{self, CWD, Dev, FileType, Mode, OFlags};
use rustix::io::{self, Errno};

use super::files::{self, Text};
use super::{advising, failed_to, fault, ioctl};
use crate::abi::{self, DriverId, IoctlHeader};
use crate::sys::Driver;
use crate::{Error, Fault, Gid};

const UVERBS_CLASS: &str = "/sys/class/infiniband_verbs";

/// Well above the ids that Linux has given out, which are about twenty.
const LAST_DRIVER_ID: u32 = 255;

/// An object id that the kernel's method table has no room for.
const NO_SUCH_OBJECT: u16 = 0x0fff;

/// An RDMA device that has a uverbs file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    name: Text,
    /// The N of `uverbsN`.
    index: u32,
    number: Dev,
    driver_abi_version: u32,
}

/// The devices that this process can see, in no particular order.
///
/// # Errors
///
/// [`Error::System`] if sysfs cannot be read.
pub fn devices() -> Result<impl Iterator<Item = Result<Device, Error>>, Error> {
    let failed = failed_to("list the RDMA devices in sysfs");
    let indices = files::numbered_entries(UVERBS_CLASS, "uverbs", "").map_err(&failed)?;
    Ok(indices.filter_map(move |index| match index.and_then(Device::read) {
        // It is being added or removed.
        Err(Errno::NOENT | Errno::NODEV) => None,
        device => Some(device.map_err(&failed)),
    }))
}

pub(super) fn find(wanted: impl Fn(&Device) -> bool) -> Result<Option<Device>, Error> {
    devices()?.find(|device| device.as_ref().map_or(true, &wanted)).transpose()
}

/// The device that `file` is the uverbs file of.
pub(super) fn behind(file: BorrowedFd<'_>) -> Result<Device, Error> {
    let status = fs::fstat(file).map_err(failed_to("examine the descriptor"))?;
    let is_character = FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice;
    let device =
        find(|device| is_character && device.number == status.st_rdev)?.ok_or(Error::Invalid(
            "the descriptor is not the uverbs file of any device in /sys/class/infiniband",
        ))?;
    let version: u32 = files::path(format_args!("{UVERBS_CLASS}/abi_version"))
        .and_then(|path| files::attribute(CWD, &path))
        .map_err(failed_to("read the uverbs ABI version"))?;
    if version != abi::ABI_VERSION {
        return Err(Error::Invalid("the kernel speaks another version of the uverbs ABI"));
    }
    Ok(device)
}

impl Device {
    /// What [`Linux::open`](super::Linux::open) takes, such as `mlx4_0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn read(index: u32) -> io::Result<Self> {
        let directory = files::open(&files::path(format_args!("{UVERBS_CLASS}/uverbs{index}"))?)?;
        let number: Text = files::attribute(&directory, "dev")?;
        let number = number
            .split_once(':')
            .and_then(|(major, minor)| Some(fs::makedev(major.parse().ok()?, minor.parse().ok()?)));
        Ok(Self {
            name: files::attribute(&directory, "ibdev")?,
            index,
            number: number.ok_or(Errno::ILSEQ)?,
            driver_abi_version: files::attribute(&directory, "abi_version")?,
        })
    }

    pub(super) fn open(&self) -> Result<OwnedFd, Error> {
        let open = || {
            let path = files::path(format_args!("/dev/infiniband/uverbs{}", self.index))?;
            let file = fs::open(path.as_str(), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
            // A container can be given one device's node under another's name.
            if fs::fstat(&file)?.st_rdev == self.number { Ok(file) } else { Err(Errno::NOENT) }
        };
        open().map_err(|errno| {
            let advice = match errno {
                Errno::NOENT => {
                    Some("its node is not in /dev/infiniband; pass it into the container")
                }
                Errno::ACCESS => {
                    Some("give this user read and write access to /dev/infiniband/uverbs*")
                }
                Errno::PERM => {
                    Some("a device cgroup forbids it, or it is in another network namespace")
                }
                _ => None,
            };
            advising("open the device's uverbs file", errno, advice)
        })
    }

    pub(super) fn open_sysfs(&self) -> Result<OwnedFd, Error> {
        files::path(format_args!("/sys/class/infiniband/{}", self.name))
            .and_then(|path| files::open(&path))
            .map_err(failed_to("open the device's directory in /sys/class/infiniband"))
    }

    pub(super) fn driver(&self, file: BorrowedFd<'_>) -> Driver {
        let id = ask_driver_id(file).unwrap_or_else(|| {
            // A kernel too old to answer is also too old to rename a device.
            match self.name.trim_end_matches(|c: char| c.is_ascii_digit()) {
                "mlx4_" => DriverId::MLX4,
                "rxe" => DriverId::RXE,
                _ => DriverId::UNKNOWN,
            }
        });
        Driver { id, abi_version: self.driver_abi_version }
    }
}

/// sysfs does not show the id, but an ioctl gets as far as looking for its method only with it.
fn ask_driver_id(file: BorrowedFd<'_>) -> Option<DriverId> {
    (1..=LAST_DRIVER_ID).map(DriverId).find(|id| {
        let mut header = IoctlHeader {
            length: size_of::<IoctlHeader>() as u16,
            object_id: NO_SUCH_OBJECT,
            driver_id: id.0,
            ..IoctlHeader::default()
        };
        // SAFETY: a whole frame for a uverbs file, and no method runs.
        unsafe { ioctl(file, abi::VERBS_IOCTL, &mut header) == Err(Errno::PROTONOSUPPORT) }
    })
}

/// Reads a GID from a device's sysfs directory.
pub(super) fn gid(sysfs: BorrowedFd<'_>, port: u8, index: u8) -> Result<Gid, Fault> {
    port_attribute(sysfs, port, "gids", index.into()).map(|gid: Ipv6Addr| Gid(gid.octets()))
}

pub(super) fn pkey(sysfs: BorrowedFd<'_>, port: u8, index: u16) -> Result<u16, Fault> {
    let text: files::Text = port_attribute(sysfs, port, "pkeys", index)?;
    u16::from_str_radix(text.trim_start_matches("0x"), 16).map_err(|_| fault(Errno::ILSEQ))
}

/// The name of the network interface that a RoCE GID belongs to.
pub(super) fn interface(sysfs: BorrowedFd<'_>, port: u8, index: u8) -> Result<files::Text, Fault> {
    port_attribute(sysfs, port, "gid_attrs/ndevs", index.into())
}

fn port_attribute<T: core::str::FromStr>(
    sysfs: BorrowedFd<'_>,
    port: u8,
    table: &str,
    index: u16,
) -> Result<T, Fault> {
    files::path(format_args!("ports/{port}/{table}/{index}"))
        .and_then(|path| files::attribute(sysfs, &path))
        .map_err(|errno| fault(if errno == Errno::NOENT { Errno::INVAL } else { errno }))
}
