//! What the IOMMU lets the card reach. The kernel counts every mapped page as locked.

use std::ptr::NonNull;
use std::{fs, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use uverbs::{Access, Errno, Memory};

use crate::{with_card, with_context};

const PAGE: usize = 4096;

fn mapped_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmLck:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[test]
#[ignore = "needs a VFIO guest"]
fn an_idle_card_reaches_only_the_drivers_own_pages() {
    with_card(|card| assert_eq!(mapped_bytes(), card.dma_bytes()));
    assert_eq!(mapped_bytes(), 0);
}

#[test]
#[ignore = "needs a VFIO guest"]
fn overlapping_regions_are_mapped_and_unmapped_one_by_one() {
    with_context(|context| {
        let (pd, memory) = (context.create_pd().unwrap(), context.allocate(8 * PAGE).unwrap());
        let before = mapped_bytes();
        let register = |offset, len| {
            // SAFETY: the bytes lie in `memory`, which outlives the region, and nothing uses them.
            let part = unsafe {
                let start = memory.as_ptr().cast::<u8>().add(offset);
                Memory::from_raw(NonNull::slice_from_raw_parts(start, len))
            };
            pd.register(part, Access::LOCAL_WRITE).unwrap()
        };
        let (wide, narrow) = (register(0, 4 * PAGE), register(4 * PAGE - 1, 2));
        assert_eq!(mapped_bytes() - before, 6 * PAGE);
        wide.deregister().unwrap();
        assert_eq!(mapped_bytes() - before, 2 * PAGE);
        narrow.deregister().unwrap();
        assert_eq!(mapped_bytes(), before);
    });
}

#[test]
#[ignore = "needs a VFIO guest"]
fn a_refused_registration_says_why_and_maps_nothing() {
    with_context(|context| {
        let (pd, before) = (context.create_pd().unwrap(), mapped_bytes());

        let constant = NonNull::from(&b"in a read-only page"[..]);
        // SAFETY: nothing writes through it, since the registration fails.
        let refused = pd.register(unsafe { Memory::from_raw(constant) }, Access::LOCAL_WRITE);
        assert_eq!(refused.err().unwrap().error.errno(), Some(Errno::EFAULT));

        let unlimited = getrlimit(Resource::Memlock);
        let limit = Rlimit { current: Some((before + 4 * PAGE) as u64), ..unlimited };
        setrlimit(Resource::Memlock, limit).unwrap();
        let without_privilege = || {
            let mut sets = capabilities(None).unwrap();
            sets.effective -= CapabilitySet::IPC_LOCK;
            set_capabilities(None, sets).unwrap();
            pd.allocate(5 * PAGE, Access::LOCAL_WRITE).err()
        };
        let error = thread::scope(|scope| scope.spawn(without_privilege).join());
        setrlimit(Resource::Memlock, unlimited).unwrap();
        let error = error.unwrap().expect("the limit was ignored").to_string();
        assert!(error.contains("ulimit -l"), "{error}");
        assert_eq!(mapped_bytes(), before);
    });
}
