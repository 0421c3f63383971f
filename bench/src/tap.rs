//! The backend that every contender is set up through: our native driver on the card model, except
//! that device pages are plain memory. It notes where each contender's rings lie.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;
use std::{env, slice};

use anyhow::Result;
use mlx4::command::{Request, Verb, decode};
use mlx4::native::File;
use mlx4::sys::{Blocks, Driver, Mmio, PageRequest, Pages, RegisterPage, Syscalls};
use mlx4::uverbs::abi::{RegMrReply, WriteHeader};
use mlx4::{Errno, Error, Fault, Gid, LinkSettings, abi, linux};
use mlx4_sim::SimPlatform;
use xshell::{Shell, TempDir};
use zerocopy::FromBytes;

/// What a contender has told the backend, and been given by it.
#[derive(Clone, Default)]
pub(crate) struct Notes {
    /// Each completion queue, and its number of entries.
    pub(crate) cqs: Vec<(abi::CreateCq, u32)>,
    pub(crate) qps: Vec<abi::CreateQp>,
    pub(crate) wqs: Vec<abi::CreateWq>,
    pub(crate) srq: Option<abi::CreateSrq>,
    /// The addresses of the doorbell and BlueFlame pages.
    pub(crate) pages: Vec<usize>,
}

/// See the module.
pub(crate) struct Tap<'a> {
    file: File<'a, SimPlatform>,
    notes: &'a Mutex<Notes>,
    stubs_regions: bool,
}

impl<'a> Tap<'a> {
    pub(crate) fn new(file: File<'a, SimPlatform>, notes: &'a Mutex<Notes>) -> Self {
        Self { file, notes, stubs_regions: false }
    }

    /// Has it answer `reg_mr` and `dereg_mr` itself, at once, with a key that names nothing.
    pub(crate) fn stubbing(self) -> Self {
        Self { stubs_regions: true, ..self }
    }

    /// # Safety
    ///
    /// As for [`Syscalls::write`].
    unsafe fn forward(&self, frame: &[u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract.
        let call = unsafe { self.file.write(frame).and(Ok(decode::write(frame)))?? };
        match call.request {
            Request::CreateCq(request) => {
                self.notes().cqs.push((call.private_request()?, request.cqe + 1));
            }
            Request::CreateCqEx(request) => {
                self.notes().cqs.push((call.private_request()?, request.cqe + 1));
            }
            Request::CreateSrq(_) | Request::CreateXsrq(_) => {
                self.notes().srq = Some(call.private_request()?)
            }
            Request::CreateWq(_) => self.notes().wqs.push(call.private_request()?),
            Request::CreateQp(_) => self.notes().qps.push(call.private_request()?),
            _ => {}
        }
        Ok(())
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().expect("nothing panics under the lock")
    }
}

/// Answers `frame` if it is a `reg_mr` or a `dereg_mr`, and says whether it was.
///
/// # Safety
///
/// As for [`Syscalls::write`].
unsafe fn stub_region(frame: &[u8]) -> bool {
    let Ok((header, body)) = WriteHeader::read_from_prefix(frame) else { return false };
    if Verb::RegMr.number() == Some(header.command)
        && let Ok((address, _)) = usize::read_from_prefix(body)
    {
        let reply = RegMrReply { mr_handle: u32::MAX, lkey: 1, rkey: 1 };
        // SAFETY: the request starts with the address of its reply.
        unsafe { ptr::with_exposed_provenance_mut::<RegMrReply>(address).write_unaligned(reply) };
        return true;
    }
    Verb::DeregMr.number() == Some(header.command)
}

// SAFETY: commands and memory are the native backend's. The card never hears a doorbell, so it
// touches less memory than it may, and the benchmark writes only the completions that it would.
unsafe impl Syscalls for Tap<'_> {
    type Registers = Mmio;

    unsafe fn write(&self, frame: &[u8]) -> Result<(), Fault> {
        // SAFETY: the caller's contract.
        if self.stubs_regions && unsafe { stub_region(frame) } {
            return Ok(());
        }
        // SAFETY: the caller's contract.
        unsafe { self.forward(frame) }
    }

    unsafe fn ioctl(&self, _: &mut [u8]) -> Result<(), Fault> {
        Err(Errno::ENOTTY.into())
    }

    fn map(&self, page: RegisterPage) -> Result<Mmio, Fault> {
        self.file.map(page)?;
        let plain = linux::pages::allocate(&PageRequest::new(self.page_size()));
        let plain = plain.or(Err(Errno::ENOMEM))?.bytes.cast();
        if page.writable {
            self.notes().pages.push(plain.expose_provenance().get());
        }
        Ok(Mmio::new(plain))
    }

    /// A few pages for each case are not worth freeing.
    unsafe fn unmap(&self, _: &Mmio) {}

    fn driver(&self) -> Driver {
        self.file.driver()
    }

    fn page_size(&self) -> usize {
        self.file.page_size()
    }

    fn allocate(&self, request: &PageRequest) -> Result<Pages, Error> {
        self.file.allocate(request)
    }

    fn blocks(&self, pages: &Pages) -> Result<Blocks, Error> {
        self.file.blocks(pages)
    }

    unsafe fn free(&self, pages: Pages) {
        // SAFETY: the caller's contract.
        unsafe { self.file.free(pages) }
    }

    fn now(&self) -> Duration {
        self.file.now()
    }

    fn nonce(&self) -> Result<u64, Error> {
        self.file.nonce()
    }

    fn gid(&self, port: u8, index: u8) -> Result<Gid, Fault> {
        self.file.gid(port, index)
    }

    fn link(&self, port: u8) -> Result<LinkSettings, Fault> {
        self.file.link(port)
    }

    fn is_gone(&self) -> bool {
        self.file.is_gone()
    }
}

/// For `interpose.c`.
///
/// # Safety
///
/// As for [`Syscalls::write`], with a frame of `len` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn tap_write(tap: &Tap<'_>, frame: *const u8, len: usize) -> c_int {
    // SAFETY: the caller's contract.
    let result = unsafe { tap.write(slice::from_raw_parts(frame, len)) };
    result.err().map_or(0, |fault| fault.errno.0.into())
}

/// For `interpose.c`.
#[unsafe(no_mangle)]
extern "C" fn tap_map(tap: &Tap<'_>, index: u64) -> *mut u8 {
    let page = tap.map(RegisterPage { index, writable: index != abi::CLOCK_PAGE });
    page.map(Mmio::base).map_or(ptr::null_mut(), NonNull::as_ptr)
}

/// Shows libibverbs a sysfs with one card in it, for as long as the result is kept.
///
/// # Safety
///
/// No other thread reads the environment.
pub(crate) unsafe fn publish_device() -> Result<TempDir> {
    let sh = Shell::new()?;
    let sysfs = sh.create_temp_dir()?;
    sh.change_dir(sysfs.path());
    for (path, contents) in [
        ("class/infiniband_verbs/abi_version", "6"),
        ("class/infiniband_verbs/uverbs0/ibdev", "mlx4_0"),
        ("class/infiniband_verbs/uverbs0/abi_version", &abi::ABI_VERSION.to_string()),
        // The number of /dev/null, which stands in for the device node.
        ("class/infiniband_verbs/uverbs0/dev", "1:3"),
        ("class/infiniband/mlx4_0/node_type", "1: CA"),
        ("class/infiniband/mlx4_0/device/modalias", "pci:v000015B3d00001003sv0"),
    ] {
        sh.write_file(path, format!("{contents}\n"))?;
    }
    // SAFETY: the caller's contract.
    unsafe { env::set_var("SYSFS_PATH", sysfs.path()) };
    Ok(sysfs)
}
