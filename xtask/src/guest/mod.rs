//! `cargo xtask guest`: a command of the host, run under Debian's kernel on the card model.

mod initramfs;
mod kernel;

use std::arch::x86_64::_rdtsc;
use std::ffi::{OsStr, OsString};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail, ensure};
use clap::{Parser, value_parser};

pub(crate) use self::kernel::Kernel;
use crate::machine::{Channel, MICROVM, Machine, QEMU_PACKAGE, path_of, qemu_version};
use crate::{debian, unikernel};

/// What a guest needs, and the rdma-core tools that people run in one.
pub(crate) const PACKAGES: &[&str] = &[
    QEMU_PACKAGE,
    "busybox-static",
    "ibverbs-providers",
    "ibverbs-utils",
    "iproute2",
    "kmod",
    "zstd",
];

/// How much of the console a failure shows: enough for an oops and what led to it.
const CONSOLE_LINES: usize = 120;

/// The kind of guest to boot.
#[derive(Clone, Debug, Parser)]
#[group(skip)]
pub(crate) struct Guest {
    /// Debian's kernel to boot
    #[arg(long, default_value = "6.12")]
    pub(crate) kernel: Kernel,
    /// Cards to attach; two are cabled together, port to port
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(0..=2))]
    pub(crate) cards: u8,
    /// Make the ports Ethernet, load mlx4_en and bring the interfaces up
    #[arg(long)]
    pub(crate) ethernet: bool,
    /// Cable in a second machine, whose unikernel answers three pings to 198.51.100.9
    #[arg(long, requires = "ethernet")]
    pub(crate) unikernel: bool,
    /// Add an IOMMU and bind the first card, 0000:00:04.0, to vfio-pci
    #[arg(long)]
    pub(crate) vfio: bool,
    /// Add the Soft-RoCE device rxe0, whose GID 1 is 192.0.2.1
    #[arg(long)]
    pub(crate) rxe: bool,
    /// Use 32-byte CQEs, and with them version 3 of the mlx4 ABI
    #[arg(long)]
    pub(crate) cqe32: bool,
    /// Set a kernel module's parameter
    #[arg(long = "param", value_name = "MODULE.NAME=VALUE", value_parser = module_parameter)]
    pub(crate) parameters: Vec<String>,
    /// Set an environment variable; only PATH and HOME are inherited
    #[arg(long = "env", value_name = "NAME=VALUE", value_parser = assignment)]
    pub(crate) environment: Vec<String>,
    /// Show the kernel's log on stderr
    #[arg(long)]
    pub(crate) kernel_log: bool,
    /// Write every firmware command, with its mailboxes, to a file
    #[arg(long, value_name = "FILE")]
    pub(crate) command_log: Option<PathBuf>,
    /// The guest's memory, an eighth of which is reserved as huge pages
    #[arg(long, value_name = "MIB", default_value_t = 1024)]
    #[arg(value_parser = value_parser!(u32).range(256..))]
    pub(crate) memory: u32,
    /// The guest's CPUs, which take turns on one thread of the host
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u8).range(1..=16))]
    pub(crate) cpus: u8,
    /// Stop the guest after this long, and exit with 124
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    pub(crate) timeout: u64,
}

impl Default for Guest {
    fn default() -> Self {
        Self::parse_from(["guest"])
    }
}

fn assignment(text: &str) -> Result<String> {
    ensure!(text.find('=').is_some_and(|at| at > 0) && !text.starts_with('-'), "not NAME=VALUE");
    Ok(text.to_owned())
}

fn module_parameter(text: &str) -> Result<String> {
    let named = text.split_once('=').is_some_and(|(name, _)| name.contains('.'));
    let one_word = !text.contains(|c: char| c.is_whitespace() || c == '"');
    ensure!(named && one_word, "not MODULE.NAME=VALUE without spaces or quotes");
    Ok(text.to_owned())
}

impl Guest {
    /// Boots the guest, runs `command` while its output is passed on, and returns its status.
    ///
    /// A model violation, a kernel oops or warning and a timeout are errors.
    pub(crate) fn run(
        &self,
        command: &[impl AsRef<OsStr>],
        stdout: &mut dyn Write,
        stderr: &mut dyn Write,
    ) -> Result<u8> {
        let kernel = self.prepare()?;
        let initramfs = initramfs::build(&kernel.join("root"), &self.job(command)?)?;

        let mut console = Channel::new()?;
        let mut ports = [Channel::new()?, Channel::new()?, Channel::new()?];
        let mut machine = self.machine(&console, &ports);
        machine.qemu([OsStr::new("-kernel"), kernel.join("vmlinux").as_os_str()]).qemu([
            "-initrd",
            &path_of(&initramfs),
            "-append",
            &self.kernel_arguments(),
        ]);

        let mut unikernel_console = Channel::new()?;
        if self.unikernel {
            machine.neighbour(&unikernel::ping_responder(&unikernel_console)?);
        }

        let [output, errors, status] = &mut ports;
        let exit = machine.run(Duration::from_secs(self.timeout), || {
            if self.kernel_log {
                console.drain(stderr)?;
            }
            unikernel_console.drain(stderr)?;
            output.drain(stdout)?;
            errors.drain(stderr)
        })?;
        ensure!(exit.success(), "QEMU or the model failed ({exit})");

        let Ok(status) = status.text()?.trim().parse() else {
            let console = console.text()?;
            let lines: Vec<_> = console.lines().collect();
            let tail = lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n");
            bail!("the guest stopped before the command ended\n{tail}");
        };
        Ok(status)
    }

    /// Fetches what this guest needs, and returns its kernel's directory.
    pub(crate) fn prepare(&self) -> Result<PathBuf> {
        let needs_card = self.vfio || self.unikernel;
        ensure!(!needs_card || self.cards > 0, "--vfio and --unikernel need a card");
        debian::require(PACKAGES)?;
        ensure!(
            !self.vfio || qemu_version()? < 10,
            "--vfio needs QEMU 7.2: only the q35 board has an IOMMU, and there the proxy device \
             of QEMU 10 crashes"
        );
        self.kernel.directory()
    }

    /// The hardware. `init.sh` expects stdout, stderr and the exit status on `ports`.
    fn machine(&self, console: &Channel, ports: &[Channel]) -> Machine {
        let mut machine =
            Machine::new(if self.vfio { "q35" } else { MICROVM }, self.memory, console);
        if self.vfio {
            machine.qemu(["-device", "intel-iommu,intremap=off"]).model(["--iommu"]);
        }
        if self.ethernet {
            machine.model(["--ethernet"]);
        }
        machine
            .model(["--cards", &self.cards.to_string()])
            .qemu(["-smp", &self.cpus.to_string()])
            .qemu([
                "-fsdev",
                "local,id=host,path=/,security_model=none,readonly=on,multidevs=remap",
            ])
            .qemu(["-device", "virtio-9p-pci,fsdev=host,mount_tag=host,addr=2"])
            // Without ioeventfd, a write has reached the host by the time it returns.
            .qemu(["-device", "virtio-serial-pci,ioeventfd=off,max_ports=4,addr=3"]);
        for (number, port) in (1..).zip(ports) {
            let id = format!("port{number}");
            machine.channel(&id, port);
            machine.qemu(["-device", &format!("virtserialport,chardev={id},nr={number}")]);
        }
        if let Some(file) = &self.command_log {
            machine.model([OsStr::new("--command-log"), file.as_os_str()]);
        }
        machine
    }

    fn kernel_arguments(&self) -> String {
        let mut arguments = vec![
            "console=ttyS0 oops=panic panic_on_warn=1 panic=-1 reboot=t".to_owned(),
            "mitigations=off cryptomgr.notests no_timer_check".to_owned(),
            // microvm sets up no MTRRs. Linux 6.1 then half disables PAT, and a process that maps
            // a write-combining page cannot fork.
            "nopat".to_owned(),
            // Warnings are level 4.
            format!("loglevel={}", if self.kernel_log { 8 } else { 5 }),
            format!("tsc=reliable tsc_early_khz={}", tsc_khz()),
            format!("hugepages={} transparent_hugepage=madvise", self.memory / 8 / 2),
        ];
        let optional = [
            (self.vfio, "intel_iommu=on iommu.strict=1"),
            (self.cqe32, "mlx4_core.enable_64b_cqe_eqe=0"),
            (self.ethernet, "mlx4_core.port_type_array=2,2"),
        ];
        arguments.extend(optional.iter().filter(|(on, _)| *on).map(|(_, text)| text.to_string()));
        arguments.extend_from_slice(&self.parameters);
        arguments.join(" ")
    }

    /// The shell text that tells `init.sh` what to set up and gives it the arguments for `env`.
    fn job(&self, command: &[impl AsRef<OsStr>]) -> Result<Vec<u8>> {
        let inherited = |name: &str, suffix: &str| {
            let value = env::var_os(name).unwrap_or_default();
            [format!("{name}=").into(), value, suffix.into()].into_iter().collect::<OsString>()
        };
        let mut words = vec![inherited("PATH", ":/usr/sbin:/sbin"), inherited("HOME", "")];
        words.extend(self.environment.iter().map(OsString::from));
        // Through a shell, because env would take a program with '=' in its name for a variable.
        words.extend(["/bin/sh", "-c", r#"exec "$@""#, "guest"].map(OsString::from));
        words.extend(command.iter().map(|word| word.as_ref().to_owned()));

        let Self { cards, ethernet, vfio, rxe, .. } = self;
        Ok([
            format!("cards={cards} ethernet={ethernet} vfio={vfio} rxe={rxe}").as_bytes(),
            b"\nworking_directory=",
            &shlex::bytes::try_quote(env::current_dir()?.as_os_str().as_bytes())?,
            b"\nset -- ",
            &shlex::bytes::try_join(words.iter().map(|word| word.as_bytes()))?,
        ]
        .concat())
    }
}

/// The rate of the time-stamp counter, which QEMU passes through.
///
/// Linux's own measurement fails on a busy host, and microvm has no second clock to fall back on.
fn tsc_khz() -> u128 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let sample = || (unsafe { _rdtsc() }, Instant::now());
    let (first, start) = sample();
    thread::sleep(Duration::from_millis(50));
    let (last, end) = sample();
    u128::from(last - first) * 1000 / (end - start).as_micros()
}
