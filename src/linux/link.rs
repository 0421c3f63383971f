//! The settings of an Ethernet port, which Linux keeps with its network interface.

use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{self, Errno};

use super::files::{self, Text};
use super::{device, fault};
use crate::{Fault, LinkSettings, Mac};

/// The interface's directory in sysfs. A port's first GID is always that of its own interface.
fn directory(sysfs: BorrowedFd<'_>, port: u8) -> Result<OwnedFd, Fault> {
    let advice = Some("the port has no network interface here; load its Ethernet driver");
    let name = device::interface(sysfs, port, 0).map_err(|fault| Fault { advice, ..fault })?;
    files::path(format_args!("/sys/class/net/{name}"))
        .and_then(|path| files::open(&path))
        .map_err(|errno| Fault { advice, ..fault(errno) })
}

pub(super) fn settings(sysfs: BorrowedFd<'_>, port: u8) -> Result<LinkSettings, Fault> {
    let interface = directory(sysfs, port)?;
    let address: Text = files::attribute(&interface, "address").map_err(fault)?;
    let mut mac = Mac::default();
    for (byte, digits) in mac.iter_mut().zip(address.split(':')) {
        *byte = u8::from_str_radix(digits, 16).map_err(|_| fault(Errno::ILSEQ))?;
    }
    Ok(LinkSettings { mac, mtu: files::attribute(&interface, "mtu").map_err(fault)? })
}

pub(super) fn set_mtu(sysfs: BorrowedFd<'_>, port: u8, mtu: u16) -> Result<(), Fault> {
    let interface = directory(sysfs, port)?;
    let write = || {
        let file = fs::openat(&interface, "mtu", OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        io::write(file, files::path(format_args!("{mtu}"))?.as_bytes()).map(drop)
    };
    write().map_err(|errno| {
        let advice = match errno {
            Errno::INVAL => Some("`ip -details link` shows the least and the most that it takes"),
            Errno::ACCESS | Errno::PERM | Errno::ROFS => Some("have root run `ip link set mtu`"),
            _ => None,
        };
        Fault { advice, ..fault(errno) }
    })
}
