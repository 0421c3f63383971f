//! DPDK on a modelled card. It can start only once in a process, so all cases share it.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::os::unix::fs::symlink;
use std::time::Duration;
use std::{env, io, ptr};

use anyhow::{Context, Result, ensure};
use libloading::Library;
use xshell::Shell;

use super::card::{Card, Rig};
use super::{BURSTS, Work, timed};

unsafe extern "C" {
    fn interpose_next_open(tap: *const c_void);
    fn interpose_later_opens(tap: *const c_void);
}

pub(super) struct Dpdk {
    pub(super) name: &'static str,
    round: unsafe extern "C" fn(Work, usize) -> u64,
    card: RefCell<Card>,
}

pub(super) fn start() -> Result<&'static Dpdk> {
    thread_local!(static STARTED: OnceCell<&'static Dpdk> = const { OnceCell::new() });
    STARTED.with(|started| match started.get() {
        Some(dpdk) => Ok(*dpdk),
        None => Dpdk::new().map(|dpdk| *started.get_or_init(|| Box::leak(Box::new(dpdk)))),
    })
}

/// Adds what DPDK looks for to the sysfs that libibverbs is shown: the card's PCI function, and the
/// network interface that `interpose.c` answers for.
fn publish_function() -> Result<()> {
    let sh = Shell::new()?;
    sh.change_dir(sh.var("SYSFS_PATH")?);
    for (path, contents) in [
        ("class/infiniband/mlx4_0/device/uevent", "PCI_SLOT_NAME=0000:00:04.0"),
        ("class/infiniband/mlx4_0/device/net/mlx4-model/dev_port", "0"),
        ("pci/0000:00:04.0/vendor", "0x15b3"),
        ("pci/0000:00:04.0/device", "0x1003"),
        ("pci/0000:00:04.0/subsystem_vendor", "0x15b3"),
        ("pci/0000:00:04.0/subsystem_device", "0x0050"),
        ("pci/0000:00:04.0/class", "0x020000"),
        ("pci/0000:00:04.0/resource", &["0x0 0x0 0x0"; 6].join("\n")),
    ] {
        sh.write_file(path, format!("{contents}\n"))?;
    }
    // DPDK passes over a function that no driver is bound to.
    symlink("../mlx4_core", sh.current_dir().join("pci/0000:00:04.0/driver"))?;
    // SAFETY: no other thread of the benchmark is running.
    unsafe {
        env::set_var("SYSFS_PCI_DEVICES", sh.current_dir().join("pci"));
        env::set_var("RUNTIME_DIRECTORY", sh.current_dir());
    }
    Ok(())
}

impl Dpdk {
    fn new() -> Result<Self> {
        let path = env::var_os("DPDK_PEER").context("`cargo xtask bench` builds DPDK's side")?;
        publish_function()?;
        let rig = &*Box::leak(Box::new(Rig::new()?));
        // SAFETY: the library is `dpdk.c`, which has these functions and makes its queues in that
        // order. It, the tap and the queues last as long as the process.
        unsafe {
            let library = Box::leak(Box::new(Library::new(path)?));
            // DPDK opens the card once to query it, and again for the port.
            for next in [interpose_next_open, interpose_later_opens] {
                next(ptr::from_ref(Box::leak(Box::new(rig.tap()?))).cast());
            }
            let errno = library.get::<unsafe extern "C" fn() -> c_int>(b"dpdk_start")?();
            ensure!(errno == 0, "DPDK did not start: {}", io::Error::from_raw_os_error(errno));
            let name = library.get::<unsafe extern "C" fn() -> *const c_char>(b"dpdk_name")?();
            let (name, round) = (CStr::from_ptr(name).to_str()?, *library.get(b"dpdk_round")?);
            Ok(Self { name, round, card: RefCell::new(rig.take_over()?) })
        }
    }

    pub(super) fn round(&self, work: Work) -> Result<Duration> {
        // SAFETY: DPDK has started, on this thread.
        timed(work, &mut self.card.borrow_mut(), || Ok(unsafe { (self.round)(work, BURSTS) }))
    }
}
