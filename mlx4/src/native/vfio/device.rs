//! From a PCI address to an open VFIO device. Each refusal says what to do about it.

use core::fmt::{self, Write};
use core::str;

use heapless::String;
use rustix::fd::{AsRawFd, FromRawFd, OwnedFd};
use rustix::fs::{self, CWD, Mode, OFlags};
use rustix::io::{self, Errno as Refusal};
use uverbs::{Errno, Error, Fault};

use super::abi::{self, GroupStatus};
use super::iommu::Iommu;
use super::{PciAddress, fault, system};
use crate::native::pci::identify;

const OPEN: &str = "open the card through VFIO";
const NO_DEVICE: &str = "`lspci -D -d 15b3:` lists the addresses of Mellanox cards";
const NO_IOMMU: &str = "the card is behind no IOMMU: enable VT-d or AMD-Vi in the machine's \
    firmware, and boot with intel_iommu=on";
const NOT_BOUND: &str =
    "the card is not bound to vfio-pci: run `driverctl set-override ADDRESS vfio-pci` as root";
const NOT_VIABLE: &str = "bind every device in /sys/bus/pci/devices/ADDRESS/iommu_group/devices to \
    vfio-pci, or move the card to another slot";
const NO_ACCESS: &str = "run as root, or make this user the owner of the card's group in /dev/vfio";
const IN_USE: &str = "this or another process has the card open already";
const NO_REMAPPING: &str = "the IOMMU does not remap interrupts: enable that, or load \
    vfio_iommu_type1 with allow_unsafe_interrupts=1";

/// Long enough for every path here, and for the target of a link in sysfs.
const PATH_MAX: usize = 255;
const LINK_MAX: usize = 1024;

/// Opens the card, which the kernel resets. Nothing is touched unless it is a ConnectX-3.
pub(super) fn open(address: PciAddress) -> Result<(OwnedFd, Iommu), Error> {
    let directory = open_path(format_args!("/sys/bus/pci/devices/{address}"), OFlags::PATH)
        .map_err(advise(&[(Refusal::NOENT, NO_DEVICE)]))?;
    identify(read_id(&directory, "device")? << 16 | read_id(&directory, "vendor")?)
        .map_err(|fault| Error::System { action: OPEN, fault })?;

    let (mut group, mut driver) = ([0; LINK_MAX], [0; LINK_MAX]);
    let group =
        link_name(&directory, "iommu_group", &mut group).ok_or(refuse(Errno::ENODEV, NO_IOMMU))?;
    if link_name(&directory, "driver", &mut driver) != Some("vfio-pci") {
        return Err(refuse(Errno::EBUSY, NOT_BOUND));
    }

    let advice =
        [(Refusal::ACCESS, NO_ACCESS), (Refusal::BUSY, IN_USE), (Refusal::NOENT, NO_IOMMU)];
    let group =
        open_path(format_args!("/dev/vfio/{group}"), OFlags::RDWR).map_err(advise(&advice))?;
    let iommu = attach(&group)?;

    let mut name = text(format_args!("{address}\0")).map_err(system(OPEN))?;
    // SAFETY: the request reads a C string, and returns a descriptor that nobody else has.
    // The device keeps the group open.
    let device = unsafe {
        let device = abi::call(&group, abi::GROUP_GET_DEVICE_FD, name.as_mut_ptr());
        OwnedFd::from_raw_fd(device.map_err(system(OPEN))?)
    };
    Ok((device, iommu))
}

/// Gives the group an address space of its own, with nothing mapped.
fn attach(group: &OwnedFd) -> Result<Iommu, Error> {
    let mut status = GroupStatus { size: abi::size::<GroupStatus>(), flags: 0 };
    // SAFETY: the request fills `status`.
    unsafe { abi::call(group, abi::GROUP_GET_STATUS, &raw mut status) }.map_err(system(OPEN))?;
    if status.flags & abi::GROUP_VIABLE == 0 {
        return Err(refuse(Errno::EBUSY, NOT_VIABLE));
    }

    let container = open_path(format_args!("/dev/vfio/vfio"), OFlags::RDWR)
        .map_err(advise(&[(Refusal::ACCESS, NO_ACCESS)]))?;
    let mut descriptor = container.as_raw_fd();
    // SAFETY: the request reads a descriptor's number.
    unsafe { abi::call(group, abi::GROUP_SET_CONTAINER, &raw mut descriptor) }
        .map_err(system(OPEN))?;
    // SAFETY: the request takes a number.
    unsafe { abi::call(&container, abi::SET_IOMMU, abi::integer(abi::TYPE1V2_IOMMU)) }
        .map_err(advise(&[(Refusal::PERM, NO_REMAPPING)]))?;
    Iommu::new(container)
}

fn refuse(errno: Errno, advice: &'static str) -> Error {
    Error::System { action: OPEN, fault: Fault::advising(errno, advice) }
}

/// Turns a refusal into an error, with the advice that is listed for it.
fn advise(advice: &[(Refusal, &'static str)]) -> impl Fn(Refusal) -> Error {
    move |refusal| {
        let advice = advice.iter().find(|(known, _)| *known == refusal).map(|&(_, text)| text);
        Error::System { action: OPEN, fault: Fault { advice, ..fault(refusal) } }
    }
}

fn text(parts: fmt::Arguments<'_>) -> io::Result<String<PATH_MAX>> {
    let mut text = String::new();
    text.write_fmt(parts).or(Err(Refusal::NAMETOOLONG))?;
    Ok(text)
}

fn open_path(path: fmt::Arguments<'_>, flags: OFlags) -> io::Result<OwnedFd> {
    fs::openat(CWD, text(path)?.as_str(), flags | OFlags::CLOEXEC, Mode::empty())
}

/// The last component of a link's target.
fn link_name<'a>(directory: &OwnedFd, link: &str, buffer: &'a mut [u8]) -> Option<&'a str> {
    let len = fs::readlinkat_raw(directory, link, &mut *buffer).ok()?;
    str::from_utf8(buffer.get(..len)?).ok()?.rsplit('/').next()
}

/// Reads a file such as `vendor`, which unlike configuration space is right for a virtual function.
fn read_id(directory: &OwnedFd, name: &str) -> Result<u32, Error> {
    let mut text = *b"0x0000";
    fs::openat(directory, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        .and_then(|file| io::read(file, &mut text))
        .map_err(system(OPEN))?;
    let [_, _, digits @ ..] = text;
    let id = str::from_utf8(&digits).ok().and_then(|digits| u32::from_str_radix(digits, 16).ok());
    id.ok_or(Error::WildReply("PCI identifier"))
}
