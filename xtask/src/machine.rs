//! One run of QEMU with the card model attached.
//!
//! Everything that a run reads or writes is a file without a name, and its processes die with
//! their parent, so nothing is left behind however xtask ends.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::{Context, Result, bail};
use xshell::Shell;

use crate::cargo;

const QEMU: &str = "qemu-system-x86_64";
pub(crate) const QEMU_PACKAGE: &str = "qemu-system-x86";

/// The only board on whose root bus every QEMU since 7.2 can host the proxy device. Its other
/// firmware, SeaBIOS, puts ACPI tables where QEMU loads the initramfs.
pub(crate) const MICROVM: &str = "microvm,pcie=on,rtc=on,firmware=qboot.rom";

/// How `mlx4-qemu` exits when the driver broke a rule of the card.
const VIOLATED: i32 = 70;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// The machine did not stop in the time allowed.
#[derive(Debug)]
pub(crate) struct TimedOut(Duration);

impl fmt::Display for TimedOut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timed out: the guest was stopped after {:?}", self.0)
    }
}

impl std::error::Error for TimedOut {}

/// A command whose process is killed when the thread that starts it ends.
pub(crate) fn dependent(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("setpriv");
    command.args(["--pdeathsig", "KILL"]).arg(program);
    command
}

/// The major version of QEMU.
pub(crate) fn qemu_version() -> Result<u32> {
    let banner = Shell::new()?.cmd(QEMU).arg("--version").read()?;
    let major = banner.split([' ', '.']).find_map(|word| word.parse().ok());
    major.with_context(|| format!("no version in {banner:?}"))
}

/// The path by which another process of this user opens a file that has no name.
pub(crate) fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", process::id(), file.as_raw_fd())
}

/// What the guest writes to one of its character devices.
///
/// A file rather than a pipe: QEMU never has to hold bytes back, so none are lost when it exits.
pub(crate) struct Channel(File);

impl Channel {
    pub(crate) fn new() -> Result<Self> {
        tempfile::tempfile().map(Self).context("cannot create a temporary file")
    }

    /// Copies out what has arrived since the last call.
    pub(crate) fn drain(&mut self, sink: &mut dyn Write) -> io::Result<()> {
        // Bounded, so that a guest that never stops writing still meets its deadline.
        let length = self.0.metadata()?.len();
        io::copy(&mut (&self.0).take(length), sink)?;
        sink.flush()
    }

    /// What has arrived and was not drained.
    pub(crate) fn text(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.drain(&mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// A machine that is yet to start.
pub(crate) struct Machine {
    model: Vec<OsString>,
    qemu: Vec<OsString>,
}

impl Machine {
    /// A machine with no network and no device but a serial port, which writes to `console`.
    pub(crate) fn new(board: &str, memory_mib: u32, console: &Channel) -> Self {
        let mut machine = Self { model: Vec::new(), qemu: Vec::new() };
        machine
            .qemu(["-nodefaults", "-no-user-config", "-no-reboot"])
            .qemu(["-nic", "none", "-display", "none", "-cpu", "Nehalem-v1"])
            // With a thread for each CPU, QEMU loses accesses to the proxy device.
            .qemu(["-accel", "tcg,thread=single"])
            .qemu(["-machine", &format!("{board},memory-backend=ram")])
            .qemu(["-m", &format!("{memory_mib}M")])
            .qemu(["-object", &format!("memory-backend-memfd,id=ram,size={memory_mib}M,share=on")])
            .channel("console", console)
            .qemu(["-serial", "chardev:console"]);
        machine
    }

    /// Adds arguments for QEMU.
    pub(crate) fn qemu(&mut self, arguments: impl IntoIterator<Item: Into<OsString>>) -> &mut Self {
        self.qemu.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Adds arguments for `mlx4-qemu`, the model's process.
    pub(crate) fn model(
        &mut self,
        arguments: impl IntoIterator<Item: Into<OsString>>,
    ) -> &mut Self {
        self.model.extend(arguments.into_iter().map(Into::into));
        self
    }

    /// Cables in a second machine with one card. It stops when this one does.
    pub(crate) fn neighbour(&mut self, other: &Self) -> &mut Self {
        let words = [QEMU.into()].into_iter().chain(other.qemu.iter().cloned());
        self.model(words.flat_map(|word| ["--neighbour".into(), word]))
    }

    /// Adds the character device `id`, which writes to `channel`.
    pub(crate) fn channel(&mut self, id: &str, channel: &Channel) -> &mut Self {
        self.qemu(["-chardev", &format!("file,id={id},path={}", path_of(&channel.0))])
    }

    /// Runs until QEMU exits, and returns its status. Calls `pump` often, and once more at the end.
    pub(crate) fn run(
        &self,
        timeout: Duration,
        mut pump: impl FnMut() -> io::Result<()>,
    ) -> Result<ExitStatus> {
        let model = cargo::build_program(&["--package=mlx4-sim", "--features=qemu"], "mlx4-qemu")?;
        let child = dependent(model)
            .args(&self.model)
            .args(["--", QEMU])
            .args(&self.qemu)
            .stdin(Stdio::null())
            .spawn();
        let mut running = Running(child.context("cannot start setpriv, of util-linux")?);

        let start = Instant::now();
        loop {
            let status = running.0.try_wait()?;
            let late = start.elapsed() > timeout;
            pump().context("cannot pass on the guest's output")?;
            match status {
                Some(status) if status.code() == Some(VIOLATED) => {
                    bail!("the driver broke the card's rules; the violations are listed above")
                }
                Some(status) => return Ok(status),
                None if late => bail!(TimedOut(timeout)),
                None => thread::sleep(POLL_INTERVAL),
            }
        }
    }
}

/// The model's process, which takes QEMU with it when it dies.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        // Neither fails on a child of ours, whether or not it has exited.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
