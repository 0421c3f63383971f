//! Where the native driver does better than Linux with regions.

use std::collections::HashSet;

use mlx4::abi::{RegionReply, Translation};
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::mpt::Mpt;
use mlx4::native::Profile;
use mlx4_sim::Options;
use uverbs::abi::{RegMr, ReregFlags, ReregMr};
use uverbs::{Access, Allocation, Contiguity, Errno};

use crate::rig::{PAGE, Raw, context, errno, memory_held, open, record, refuse, region, small};

const MIB: u64 = 1 << 20;

fn block(len: u64) -> Allocation {
    Allocation::new(len as usize).contiguous(Contiguity::OneBlock)
}

fn pages(reply: &RegionReply) -> (u64, u32) {
    let Translation { page_size, mtt_entries } = reply.translation().unwrap();
    (page_size, mtt_entries)
}

fn move_to(mr_handle: u32, start: u64, length: u64, hca_va: u64) -> ReregMr {
    ReregMr {
        mr_handle,
        flags: ReregFlags::TRANS.bits(),
        start,
        length,
        hca_va,
        ..Default::default()
    }
}

#[test]
fn the_page_is_the_largest_that_suits_both_address_and_iova() {
    let card = open(&Options { scattered: true, ..small() });
    let context = context(&card);
    let (raw, pd) = (Raw(&context), context.create_pd().unwrap());
    let memory = pd.allocate(block(4 * MIB), Access::LOCAL_WRITE).unwrap();
    for (offset, length, hca_va, expected) in [
        (0, 4 * MIB, 0, (4 * MIB, 1)),
        (0, 4 * MIB, 0x7f << 40, (4 * MIB, 1)),
        (0, 4 * MIB, 2 * MIB, (2 * MIB, 2)),
        (0, 4 * MIB, 0x1_0000, (0x1_0000, 64)),
        (0, 4 * MIB, 0x1_1000, (PAGE, 1024)),
        (0x1_1000, 2 * MIB, 0x1_1000, (4 * MIB, 1)),
        (0x1_1000, 2 * MIB, MIB + 0x1_1000, (MIB, 3)),
        (0x1_1000, 2 * MIB, 0, (PAGE, 512)),
        (PAGE - 1, 2, PAGE - 1, (2 * PAGE, 1)),
        (PAGE - 1, 2, 2 * PAGE - 1, (PAGE, 2)),
        (5, 1, (1 << 62) + 5, (PAGE, 1)),
        (0, PAGE, PAGE.wrapping_neg(), (PAGE, 1)),
    ] {
        let request = RegMr { hca_va, ..region(pd.handle(), memory.iova() + offset, length) };
        let (keys, reply) = raw.register(request).unwrap();
        assert_eq!(pages(&reply), expected, "{request:x?}");
        let in_use = card.platform().model(|card| card.mtt_entries_in_use());
        raw.deregister(keys.mr_handle).unwrap();
        assert_eq!(
            in_use - card.platform().model(|card| card.mtt_entries_in_use()),
            expected.1.into()
        );
    }
}

#[test]
fn contiguous_memory_takes_one_entry_and_scattered_memory_one_for_each_page() {
    for page_size in [4096, 65536] {
        let card = open(&Options { scattered: true, page_size, ..small() });
        let context = context(&card);
        let pd = context.create_pd().unwrap();
        for allocation in [block(3 * MIB), block(3 * MIB).iova(0), block(3 * MIB).iova(0x1_2345)] {
            let region = pd.allocate(allocation, Access::READ_WRITE).unwrap();
            assert_eq!(
                (region.blocks().unwrap().count, pages(region.response())),
                (1, (4 * MIB, 1))
            );
        }
        let scattered = pd.allocate(MIB as usize, Access::READ_WRITE).unwrap();
        assert_eq!(
            pages(scattered.response()),
            (page_size as u64, (MIB / page_size as u64) as u32)
        );
    }
}

#[test]
fn best_effort_settles_for_what_the_platform_has() {
    let card = open(&Options { scattered: true, ..small() });
    let context = context(&card);
    let pd = context.create_pd().unwrap();
    let allocate = |contiguity| {
        card.platform().model(|card| card.refuse_memory_after(0));
        pd.allocate(Allocation::new(100).contiguous(contiguity), Access::LOCAL_WRITE).map(drop)
    };
    assert_eq!(allocate(Contiguity::BestEffort), Ok(()));
    let wanted = Contiguity::OneBlock;
    assert_eq!(allocate(wanted), Err(uverbs::Error::NotContiguous { bytes: 100, wanted }));
}

#[test]
fn a_rereg_keeps_the_key_and_large_pages() {
    let card = open(&Options { scattered: true, ..small() });
    let context = context(&card);
    let (raw, pd) = (Raw(&context), context.create_pd().unwrap());
    let [old, new] = [2, 8].map(|mib| pd.allocate(block(mib * MIB), Access::LOCAL_WRITE).unwrap());
    let (keys, _) = raw.register(region(pd.handle(), old.iova(), 2 * MIB)).unwrap();
    let (new_keys, reply) =
        raw.reregister(move_to(keys.mr_handle, new.iova(), 8 * MIB, 0)).unwrap();
    assert_eq!((new_keys.rkey, pages(&reply)), (keys.rkey, (8 * MIB, 1)));
    // The old memory is unpinned, or the platform would not let it be freed.
    drop(old);
    raw.deregister(keys.mr_handle).unwrap();
}

#[test]
fn a_failed_rereg_leaves_the_card_with_the_entry_that_it_had() {
    let profile = Profile { mtt_entries: 100, ..Profile::SMALLEST };
    let card = open(&Options { profile, ..small() });
    let context = context(&card);
    let (raw, pd) = (Raw(&context), context.create_pd().unwrap());
    let memory = pd.allocate(block(4 * MIB), Access::LOCAL_WRITE).unwrap();
    let commands = record(card.platform());
    let mr_handle = raw.register(region(pd.handle(), memory.iova(), 2 * MIB)).unwrap().0.mr_handle;
    let original: Mpt = commands()[0].layout();
    let held = memory_held(card.platform());

    let elsewhere = memory.iova() + 2 * MIB;
    assert_eq!(errno(raw.reregister(move_to(mr_handle, PAGE, PAGE, 0))), Errno::EFAULT);
    assert_eq!(errno(raw.reregister(move_to(mr_handle, elsewhere, 2 * MIB, PAGE))), Errno::ENOMEM);
    assert!(commands().is_empty(), "the card hears nothing until the new translation is ready");

    refuse(&card, Opcode::Hw2SwMpt, 1, Status::RegionBound);
    assert_eq!(errno(raw.reregister(move_to(mr_handle, elsewhere, MIB, 0))), Errno::EBUSY);
    refuse(&card, Opcode::Sw2HwMpt, 1, Status::BadParameter);
    assert_eq!(errno(raw.reregister(move_to(mr_handle, elsewhere, MIB, 0))), Errno::EINVAL);
    assert_eq!(commands().last().unwrap().layout::<Mpt>(), original);
    assert_eq!(memory_held(card.platform()), held);

    let same_rights = Access::READ_WRITE.bits();
    let nothing = ReregMr {
        mr_handle,
        flags: ReregFlags::ACCESS.bits(),
        access_flags: same_rights,
        ..Default::default()
    };
    assert_eq!(pages(&raw.reregister(nothing).unwrap().1), (2 * MIB, 1));
    assert_eq!(commands().last().unwrap().layout::<Mpt>(), original);

    // A firmware that will not take the old entry back either has failed.
    refuse(&card, Opcode::Sw2HwMpt, 2, Status::BadParameter);
    assert_eq!(errno(raw.reregister(nothing)), Errno::EIO);
    assert_eq!(context.check_health(), Err(uverbs::Error::DeviceGone));
}

#[test]
fn read_only_memory_never_becomes_writable() {
    static TEXT: [u8; 5] = *b"fixed";
    let card = open(&small());
    let context = context(&card);
    let raw = Raw(&context);
    let writable = region(raw.pd().unwrap(), TEXT.as_ptr().addr() as u64, 5);
    assert_eq!(errno(raw.register(writable)), Errno::EFAULT);
    let mr_handle = raw.register(RegMr { access_flags: 0, ..writable }).unwrap().0.mr_handle;
    let upgrade = ReregMr {
        mr_handle,
        flags: ReregFlags::ACCESS.bits(),
        access_flags: 1,
        ..Default::default()
    };
    assert_eq!(errno(raw.reregister(upgrade)), Errno::EACCES);
}

#[test]
fn a_freed_key_is_not_reissued_soon() {
    for regions in [1, 64] {
        let card = open(&Options { profile: Profile { regions, ..Profile::SMALLEST }, ..small() });
        let context = context(&card);
        let raw = Raw(&context);
        let memory = raw.queue_memory();
        let request = region(raw.pd().unwrap(), crate::rig::address(&memory), PAGE);
        let mut keys = HashSet::new();
        for _ in 0..20_000 {
            let (reply, _) = raw.register(request).unwrap();
            assert!(keys.insert(reply.rkey), "{:#x} came back", reply.rkey);
            raw.deregister(reply.mr_handle).unwrap();
        }
    }
}

#[test]
fn a_buffer_never_spans_two_regions_or_outgrows_its_field() {
    use uverbs::{Buffer, Error, Memory};
    let card = open(&small());
    let context = context(&card);
    let (pd, arena) = (context.create_pd().unwrap(), context.allocate(2).unwrap());
    let [mut front, mut back] = [0, 1].map(|at| {
        // SAFETY: the arena outlives both regions, and nothing touches it.
        let byte = unsafe { Memory::from_raw(arena.bytes()[at..=at].into()) };
        pd.register(byte, Access::empty()).unwrap()
    });
    assert!(matches!(front.buffer(0..2), Err(Error::OutOfBounds { .. })));
    let joined = front.buffer(0..1).unwrap().join(back.buffer(0..1).unwrap());
    assert!(matches!(joined.unwrap_err().error, Error::Invalid(_)));

    // Its pages are never touched, and so cost nothing.
    let mut vast = pd.allocate(Buffer::MAX_CAPACITY + 1, Access::empty()).unwrap();
    assert!(matches!(vast.buffer(0..vast.len()), Err(Error::OverLimit { .. })));
    assert_eq!(vast.buffer(1..vast.len()).unwrap().len(), Buffer::MAX_CAPACITY);
}
