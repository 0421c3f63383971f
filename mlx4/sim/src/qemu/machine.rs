//! Starting a QEMU with the sockets that its cards are reached by.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use anyhow::{Context, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::chipset::Chipset;
use crate::proxy::Proxy;
use crate::qtest::Qtest;

/// The first card is 0000:00:04.0.
pub(crate) const FIRST_DEVICE: u8 = 4;

/// A QEMU that is yet to start, and our ends of its sockets.
pub(crate) struct Machine {
    command: Command,
    /// QEMU's ends, which it inherits.
    sockets: Vec<UnixStream>,
    pub(crate) chipset: RefCell<Chipset>,
    pub(crate) proxies: Vec<Proxy>,
}

impl Machine {
    pub(crate) fn new(command_line: &[OsString], cards: u8, iommu: bool) -> Result<Self> {
        let mut command = Command::new(&command_line[0]);
        command.args(&command_line[1..]);
        let mut sockets = Vec::new();
        let mut connect = || -> Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            let number = theirs.as_raw_fd();
            sockets.push(theirs);
            Ok((ours, number))
        };
        let (qtest, fd) = connect()?;
        // QEMU finds this character device by its name.
        command.args(["-chardev", &format!("socket,id=qtest,fd={fd}")]);
        command.args(["-qtest", "chardev:qtest", "-qtest-log", "none"]);

        let mut proxies = Vec::new();
        for device in FIRST_DEVICE..FIRST_DEVICE + cards {
            let (socket, fd) = connect()?;
            command.args(["-device", &format!("x-pci-proxy-dev,addr={device},fd={fd}")]);
            proxies.push(Proxy(socket));
        }
        Ok(Self {
            command,
            sockets,
            chipset: RefCell::new(Chipset::new(Qtest::new(qtest), iommu)),
            proxies,
        })
    }

    /// QEMU dies with this process.
    pub(crate) fn start(&mut self) -> Result<Child> {
        let sockets = std::mem::take(&mut self.sockets);
        sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
        let qemu = &mut self.command;
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { qemu.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
        qemu.spawn().with_context(|| format!("cannot start {:?}", qemu.get_program()))
    }
}
