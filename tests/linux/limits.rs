//! What the kernel refuses, and what the caller is told.

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use uverbs::sys::Syscalls;
use uverbs::{Access, Change, Errno, Error, ReregError};

use crate::card::{Context, Loopback, open};
use crate::os::{Child, Mapping, PAGE};

pub(crate) fn limit_locked_memory(context: &Context, bytes: u64) {
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: Some(bytes) }).unwrap();
    assert_eq!(context.backend().pin_limit(), None, "CAP_IPC_LOCK lifts the limit");
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

#[test]
#[ignore = "needs the guest"]
fn passing_the_memlock_limit_names_the_size_and_the_limit() {
    const LIMIT: u64 = 8 << 20;
    Child::fork(|| {
        let (mapping, context) = (Mapping::new(16 << 20), open());
        let pd = context.create_pd().unwrap();
        limit_locked_memory(&context, LIMIT);

        let refusal = pd.register(mapping.memory(0..16 << 20), Access::READ_WRITE).unwrap_err();
        let text = refusal.to_string();
        assert!(
            ["16777216", "ENOMEM", "8388608", "ulimit -l"].iter().all(|part| text.contains(part)),
            "{text}"
        );
        assert!(refusal.value.is_some());
        assert_eq!(context.slots_in_use(), 1);
        pd.register(mapping.memory(0..1 << 20), Access::READ_WRITE).unwrap();
    })
    .join();
}

#[test]
#[ignore = "needs the guest"]
fn running_out_of_translation_entries_does_not_blame_memlock() {
    // Linux rounds a region's entries up to a power of two.
    const LEN: usize = (64 << 20) + PAGE;
    let (mapping, context) = (Mapping::new(LEN), open());
    let (pd, mut regions) = (context.create_pd().unwrap(), Vec::new());
    let refusal = loop {
        match pd.register(mapping.memory(0..LEN), Access::READ_WRITE) {
            Ok(region) => regions.push(region),
            Err(refusal) => break refusal.error,
        }
    };
    assert!(matches!(refusal, Error::Pin { limit: None, .. }), "{refusal}");
    let text = refusal.to_string();
    assert!(text.contains("log_mtts_per_seg") && !text.contains("ulimit"), "{text}");

    regions.pop().unwrap().deregister().unwrap();
    pd.register(mapping.memory(0..LEN), Access::READ_WRITE).unwrap();
}

#[test]
#[ignore = "needs the guest"]
fn a_rereg_to_unmapped_memory_kills_the_region_which_still_deregisters() {
    let context = open();
    let pd = context.create_pd().unwrap();
    let mut link = Loopback::new(&pd);
    let (region, slots) = (pd.allocate(PAGE, Access::READ_WRITE).unwrap(), context.slots_in_use());
    let (remote, unmapped) = (region.remote(), Mapping::new(PAGE).memory(0..PAGE));

    let Err(ReregError::Dead { error, region }) = region.reregister(Change::new().memory(unmapped))
    else {
        panic!("the region was not reported dead");
    };
    assert_eq!(error.errno(), Some(Errno::EFAULT));
    assert!(link.try_read(remote, 8).is_err());
    region.deregister().unwrap();
    assert_eq!(context.slots_in_use(), slots - 1);
}
