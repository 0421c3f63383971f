//! Processes, mappings and system settings.

use std::io::{self, Write};
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::{env, fs};

use rustix::mm::{self, MapFlags, MsyncFlags, ProtFlags};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};
use uverbs::Memory;

pub(crate) const PAGE: usize = 4096;
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A forked process.
#[must_use = "its verdict comes from `join`"]
pub(crate) struct Child(Pid);

impl Child {
    /// Kills it, and checks that it had not ended by itself.
    pub(crate) fn kill(self) {
        kill_process(self.0, Signal::KILL).unwrap();
        let (_, status) = waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.terminating_signal(), Some(Signal::KILL.as_raw()));
    }

    /// Runs `body` in a child, which then exits. The parent gets `state` back.
    pub(crate) fn fork_with<T>(state: T, body: impl FnOnce(T)) -> (Self, T) {
        // SAFETY: tests run one at a time, and those with threads take no lock of std's in a child.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "fork: {}", io::Error::last_os_error());
        if let Some(pid) = Pid::from_raw(pid) {
            return (Self(pid), state);
        }
        // What the test harness captures in a child is lost.
        panic::set_hook(Box::new(|panic| drop(writeln!(io::stderr(), "a child {panic}"))));
        let failed = panic::catch_unwind(AssertUnwindSafe(|| body(state))).is_err();
        // SAFETY: ends only this process, which must not return into the harness.
        unsafe { libc::_exit(failed.into()) }
    }

    pub(crate) fn fork(body: impl FnOnce()) -> Self {
        Self::fork_with((), |()| body()).0
    }

    #[track_caller]
    pub(crate) fn join(self) {
        let (_, status) = waitpid(Some(self.0), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
    }
}

/// Anonymous memory that the test manages. It must outlive the regions on it.
pub(crate) struct Mapping(NonNull<[u8]>);

// SAFETY: threads only register it.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub(crate) fn new(len: usize) -> Self {
        Self::with_flags(len, MapFlags::empty())
    }

    pub(crate) fn hugetlb(len: usize) -> Self {
        Self::with_flags(len, MapFlags::HUGETLB)
    }

    fn with_flags(len: usize, flags: MapFlags) -> Self {
        let (rights, flags) = (ProtFlags::READ | ProtFlags::WRITE, flags | MapFlags::PRIVATE);
        // SAFETY: the kernel picks an unused address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), len, rights, flags) }.unwrap();
        Self(NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), len))
    }

    pub(crate) fn address(&self, offset: usize) -> usize {
        self.0.addr().get() + offset
    }

    fn part(&self, range: Range<usize>) -> NonNull<[u8]> {
        assert!(range.start < range.end && range.end <= self.0.len());
        // SAFETY: just checked.
        NonNull::slice_from_raw_parts(unsafe { self.0.cast().add(range.start) }, range.len())
    }

    pub(crate) fn memory(&self, range: Range<usize>) -> Memory<'static> {
        // SAFETY: tests keep the mapping for as long as its regions, and only copy in and out.
        unsafe { Memory::from_raw(self.part(range)) }
    }

    pub(crate) fn read(&self, range: Range<usize>) -> Vec<u8> {
        // SAFETY: it is mapped, and no request is in flight.
        unsafe { self.part(range).as_ref() }.to_vec()
    }

    pub(crate) fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { self.part(offset..offset + bytes.len()).as_mut() }.copy_from_slice(bytes);
    }

    /// Checks which of the pages at these offsets a child has.
    #[track_caller]
    pub(crate) fn assert_inherited<const N: usize>(
        &self,
        offsets: [usize; N],
        expected: [bool; N],
    ) {
        Child::fork(|| assert_eq!(offsets.map(|at| is_mapped(self.address(at))), expected)).join();
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its regions are gone.
        unsafe { mm::munmap(self.0.as_ptr().cast(), self.0.len()) }.unwrap();
    }
}

pub(crate) fn is_mapped(page: usize) -> bool {
    // SAFETY: an asynchronous `msync` only checks the address.
    unsafe { mm::msync(ptr::without_provenance_mut(page), PAGE, MsyncFlags::ASYNC) }.is_ok()
}

/// The number after `label` in a file of procfs.
pub(crate) fn figure(file: &str, label: &str) -> usize {
    let text = fs::read_to_string(file).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(label)).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

/// What a leak would change.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Footprint {
    mappings: usize,
    descriptors: usize,
    pinned_kib: usize,
    free_huge_pages: usize,
    fork_marks: usize,
}

impl Footprint {
    pub(crate) fn now() -> Self {
        Self {
            mappings: mappings(),
            descriptors: fs::read_dir("/proc/self/fd").unwrap().count(),
            pinned_kib: figure("/proc/self/status", "VmPin:"),
            free_huge_pages: figure("/proc/meminfo", "HugePages_Free:"),
            fork_marks: uverbs::linux::fork_marks(),
        }
    }
}

/// Leaves out what malloc's arenas have committed: one that grows while the list is being read is
/// listed twice. Ours are all kept from children, and none of those is left out.
fn mappings() -> usize {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let flags = smaps.lines().filter_map(|line| line.strip_prefix("VmFlags:"));
    flags
        .filter(|flags| {
            !flags.contains(" wr ") || !flags.contains(" nr ") || flags.contains(" dc ")
        })
        .count()
}

/// Writes a control file of the kernel, which only a throwaway guest may suffer.
pub(crate) fn reconfigure(file: impl AsRef<Path>, value: &str) {
    let allowed = env::var_os("DISPOSABLE_MACHINE").is_some();
    assert!(allowed, "this test reconfigures the machine; DISPOSABLE_MACHINE=1 allows that");
    fs::write(file, value).unwrap();
}

/// A system setting that is changed until this is dropped.
pub(crate) struct Setting {
    file: PathBuf,
    before: String,
}

impl Setting {
    pub(crate) fn change(file: &str, value: &str) -> Self {
        let text = fs::read_to_string(file).unwrap();
        // A file that lists choices has the current one in brackets.
        let before = text.split(['[', ']']).nth(1).unwrap_or(&text).to_owned();
        reconfigure(file, value);
        Self { file: file.into(), before }
    }
}

impl Drop for Setting {
    fn drop(&mut self) {
        reconfigure(&self.file, &self.before);
    }
}
