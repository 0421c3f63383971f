//! What belongs to the process as a whole, and starts afresh in a forked child.

use core::ptr::{self, NonNull};
use core::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

use rustix::mm::{self, Advice, MapFlags};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use zerocopy::FromZeros;

use super::marks::Table;
use super::{advising, failed_to, placement};
use crate::Error;

/// Lives in a page that a fork wipes, however the fork was made: no handler has to run.
#[derive(FromZeros)]
pub(super) struct State {
    /// Zero until it is first asked for.
    generation: AtomicU64,
    pub(super) marks: Mapped<Table>,
}

static STATE: Mapped<State> = Mapped(AtomicPtr::new(ptr::null_mut()));

/// The last generation of this process or of an ancestor. Children inherit it.
static LAST_GENERATION: AtomicU64 = AtomicU64::new(0);

pub(super) fn state() -> Result<&'static State, Error> {
    STATE.get_or_map()
}

pub(super) fn existing_state() -> Option<&'static State> {
    STATE.get()
}

/// A number that differs between this process and each descendant forked from it. Only the first
/// call can fail, and only that one makes system calls.
///
/// # Errors
///
/// [`Error::System`] if a page cannot be mapped, or on a kernel older than 4.14.
pub fn process() -> Result<u64, Error> {
    let generation = &state()?.generation;
    if generation.load(Ordering::Relaxed) == 0 {
        let next = LAST_GENERATION.fetch_add(1, Ordering::SeqCst).wrapping_add(1);
        let _first_wins = generation.compare_exchange(0, next, Ordering::SeqCst, Ordering::Relaxed);
    }
    Ok(generation.load(Ordering::Relaxed))
}

/// The locked-memory limit, if it binds this process.
pub(super) fn pin_limit() -> Option<u64> {
    /// `PROC_USER_INIT_INO`, the same on every kernel.
    const FIRST_USER_NAMESPACE: u64 = 0xefff_fffd;

    let is_capable =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    // The capability counts for nothing in a container's own user namespace.
    let is_contained =
        || rustix::fs::stat("/proc/self/ns/user").is_ok_and(|ns| ns.st_ino != FIRST_USER_NAMESPACE);
    getrlimit(Resource::Memlock).current.filter(|_| !is_capable || is_contained())
}

/// A value in a mapping of its own, made on first use and never unmapped. It takes no lock, since a
/// child could inherit one that is held.
#[derive(FromZeros)]
#[repr(transparent)]
pub(super) struct Mapped<T>(AtomicPtr<T>);

/// What can live in a [`Mapped`].
///
/// # Safety
///
/// `finish` makes a valid value of zeroed memory.
pub(super) unsafe trait InPlace: Sync + 'static {
    /// What a fork does to the mapping.
    const ON_FORK: Advice;

    /// # Safety
    ///
    /// `zeroed` is the caller's alone, and stays mapped for as long as the value is used.
    unsafe fn finish(zeroed: NonNull<Self>) {
        let _valid = zeroed;
    }
}

// SAFETY: it is `FromZeros`.
unsafe impl InPlace for State {
    const ON_FORK: Advice = Advice::LinuxWipeOnFork;
}

impl<T: InPlace> Mapped<T> {
    pub(super) fn get(&self) -> Option<&'static T> {
        // SAFETY: null, or a finished value that is never unmapped.
        unsafe { self.0.load(Ordering::Acquire).as_ref() }
    }

    pub(super) fn get_or_map(&self) -> Result<&'static T, Error> {
        self.get().map_or_else(|| self.map(), Ok)
    }

    #[cold]
    fn map(&self) -> Result<&'static T, Error> {
        const ACTION: &str = "map the state that tracks forks";
        let mapping = placement::map(0, size_of::<T>(), placement::READ_WRITE, MapFlags::NORESERVE)
            .map_err(failed_to(ACTION))?;
        let new = mapping.cast::<T>();
        // SAFETY: the mapping is new, zeroed and ours alone until it is published. Whichever
        // value is published is finished and is never unmapped.
        unsafe {
            if let Err(errno) = mm::madvise(new.as_ptr().cast(), mapping.len(), T::ON_FORK) {
                placement::unmap(mapping);
                return Err(advising(ACTION, errno, Some("it takes Linux 4.14 or later")));
            }
            T::finish(new);
            let (empty, new) = (ptr::null_mut(), new.as_ptr());
            match self.0.compare_exchange(empty, new, Ordering::AcqRel, Ordering::Acquire) {
                Ok(_) => Ok(&*new),
                Err(winner) => {
                    placement::unmap(mapping);
                    Ok(&*winner)
                }
            }
        }
    }
}
