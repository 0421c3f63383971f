//! Regions, windows and fast registration.

use mlx4::hw::command::{NO_OUTPUT, Opcode, Status};
use mlx4::hw::cqe::Syndrome;
use mlx4::hw::eq::EventType;
use mlx4::hw::mpt::{KeyFlags, Mpt, MptFlags, Mtt, key_to_index};
use mlx4::hw::qp::Service;
use mlx4::hw::wqe::{
    BindFlags, BindSegment, ControlSegment, FastRegisterSegment, InlineHeader,
    LocalInvalidateSegment, RemoteAddressSegment, SendOpcode, WqeAccess,
};
use zerocopy::IntoBytes;

use crate::rig::{PAGE, PD, Qp, Region, Rig, layout};

const MARK: [u8; 2] = [0xab, 0xcd];
const REFUSED: Result<(), Syndrome> = Err(Syndrome::RemoteAccess);

fn write_through(rig: &mut Rig, qp: &mut Qp, address: u64, key: u32) -> Result<(), Syndrome> {
    let (target, header) = (RemoteAddressSegment::new(address, key), InlineHeader::new(2));
    rig.perform(qp, SendOpcode::Write, &[target.as_bytes(), header.as_bytes(), &MARK]).map(drop)
}

/// Writes [`MARK`] over a fresh connection, since a refusal ends one.
fn write(rig: &mut Rig, address: u64, key: u32) -> Result<(), Syndrome> {
    let (mut qp, _) = rig.pair();
    write_through(rig, &mut qp, address, key)
}

fn window(rig: &mut Rig, type_2: bool) -> u32 {
    let mut mpt = Mpt { key: rig.index().into(), pd_flags: PD.into(), ..Mpt::ZERO };
    if type_2 {
        mpt.set_status(Mpt::FREE);
        mpt.set_is_type_2(true);
        mpt.set_key_flags(KeyFlags::INVALIDATE | KeyFlags::REMOTE_INVALIDATE);
    }
    rig.enable(&mpt).key
}

/// Binds a window, for writing, to `length` bytes from byte 100 of `region`.
fn bind(
    rig: &mut Rig,
    qp: &mut Qp,
    key: u32,
    region: Region,
    length: u64,
    flags: BindFlags,
) -> Result<(), Syndrome> {
    let segment = BindSegment {
        access: WqeAccess::REMOTE_WRITE.bits().into(),
        flags: flags.bits().into(),
        new_key: key.into(),
        region_key: region.key.into(),
        address: (region.address + 100).into(),
        length: length.into(),
    };
    rig.perform(qp, SendOpcode::Bind, &[segment.as_bytes()]).map(drop)
}

fn invalidate(rig: &mut Rig, qp: &mut Qp, key: u32) -> Result<(), Syndrome> {
    let segment = LocalInvalidateSegment { key: key.into(), ..LocalInvalidateSegment::ZERO };
    rig.perform(qp, SendOpcode::LocalInvalidate, &[segment.as_bytes()]).map(drop)
}

fn deregister(rig: &mut Rig, key: u32) -> Result<(), Status> {
    rig.command(Opcode::Hw2SwMpt, NO_OUTPUT, key_to_index(key), 0).map(drop)
}

#[test]
fn the_key_the_bounds_the_rights_and_the_domain_are_checked() {
    let mut rig = Rig::open();
    let Region { address, key } = rig.region();
    assert_eq!(write(&mut rig, address + 4 * PAGE - 1, key), REFUSED);
    assert_eq!(write(&mut rig, address - 1, key), REFUSED);
    assert_eq!(write(&mut rig, address, key + 1), REFUSED);
    assert!(rig.events().iter().map(|event| event.0).eq([EventType::QpAccessError; 3]));
    assert_eq!(rig.bytes(address, 4 * PAGE as usize), [0; 4 * PAGE as usize]);
    assert_eq!(write(&mut rig, address + 4 * PAGE - 2, key), Ok(()));

    let read_only = rig.describe_region(1, MptFlags::REMOTE_READ);
    let foreign =
        Mpt { pd_flags: (PD + 1).into(), ..rig.describe_region(1, MptFlags::REMOTE_WRITE) };
    for mpt in [read_only, foreign] {
        let region = rig.enable(&mpt);
        assert_eq!(write(&mut rig, region.address, region.key), REFUSED);
    }
}

#[test]
fn an_entry_that_is_edited_in_icm_takes_effect() {
    let mut rig = Rig::open();
    let region = rig.region();
    assert_eq!(rig.card().mtt_entries_in_use(), 4);
    deregister(&mut rig, region.key).unwrap();
    assert_eq!(rig.card().mtt_entries_in_use(), 0);
    assert_eq!(write(&mut rig, region.address, region.key), REFUSED);

    let location = layout().dmpt_base.get() + 64 * u64::from(key_to_index(region.key));
    let mut mpt = Mpt { start: 0.into(), ..rig.load(location) };
    assert_eq!(mpt.status(), Mpt::SOFTWARE_OWNED);
    mpt.set_status(Mpt::VALID);
    rig.store(location, &mpt);
    assert_eq!(write(&mut rig, 8, region.key), Ok(()));
    assert_eq!(rig.bytes(region.address + 8, 2), MARK);
}

/// Linux lists the second half of an 8 KiB block as one 8 KiB page, whatever the iova.
#[test]
fn the_offset_in_a_large_page_comes_from_the_iova_unless_it_is_given() {
    for (first_byte_offset, lands_at) in [(None, 0), (Some(PAGE as u32), PAGE)] {
        let mut rig = Rig::open();
        let block = rig.describe_region(2, MptFlags::REMOTE_WRITE);
        let mut mpt = Mpt { start: 0.into(), length: PAGE.into(), page_shift: 13.into(), ..block };
        mpt.set_has_first_byte_offset(first_byte_offset.is_some());
        mpt.first_byte_offset = first_byte_offset.unwrap_or(0).into();
        let key = rig.enable(&mpt).key;
        assert_eq!(write(&mut rig, 0, key), Ok(()));
        assert_eq!(rig.bytes(block.start.get() + lands_at, 2), MARK);
    }
}

#[test]
fn a_type_1_window_is_bound_rebound_and_holds_its_region() {
    let mut rig = Rig::open();
    let ((mut qp, _), region, key) = (rig.pair(), rig.region(), window(&mut rig, false));
    let start = region.address + 100;
    assert_eq!(write(&mut rig, start, key), REFUSED);
    bind(&mut rig, &mut qp, key + 1, region, 10, BindFlags::empty()).unwrap();
    assert_eq!(write(&mut rig, start + 9, key + 1), REFUSED);
    assert_eq!(write(&mut rig, start + 8, key + 1), Ok(()));
    assert_eq!(rig.bytes(start + 8, 2), MARK);

    bind(&mut rig, &mut qp, key + 2, region, 10, BindFlags::empty()).unwrap();
    assert_eq!(write(&mut rig, start, key + 1), REFUSED);
    assert_eq!(deregister(&mut rig, region.key), Err(Status::RegionBound));
    bind(&mut rig, &mut qp, key + 3, region, 0, BindFlags::empty()).unwrap();
    assert_eq!(deregister(&mut rig, region.key), Ok(()));
    assert_eq!(invalidate(&mut rig, &mut qp, key + 3), Err(Syndrome::WindowBind));
}

#[test]
fn a_type_2_window_belongs_to_one_qp_until_it_is_invalidated() {
    let mut rig = Rig::open();
    let ((mut owner, mut peer), region, key) = (rig.pair(), rig.region(), window(&mut rig, true));
    bind(&mut rig, &mut owner, key, region, 10, BindFlags::all()).unwrap();
    assert_eq!(write(&mut rig, 0, key), REFUSED);
    assert_eq!(write_through(&mut rig, &mut peer, 0, key), Ok(()));
    assert_eq!(rig.bytes(region.address + 100, 2), MARK);

    rig.receive(&mut owner, region.at(0, 1));
    let control = ControlSegment { immediate: key.into(), ..ControlSegment::ZERO };
    rig.post_with(&mut peer, SendOpcode::SendInvalidate, control, &[]);
    assert_eq!(rig.completion(&mut owner).immediate, key);
    bind(&mut rig, &mut owner, key + 1, region, 10, BindFlags::TYPE_2).unwrap();
    invalidate(&mut rig, &mut owner, key + 1).unwrap();
    bind(&mut rig, &mut owner, key + 2, region, 10, BindFlags::TYPE_2).unwrap();
    let while_bound = bind(&mut rig, &mut owner, key + 3, region, 10, BindFlags::TYPE_2);
    assert_eq!(while_bound, Err(Syndrome::WindowBind));
    deregister(&mut rig, key).unwrap();
    assert_eq!(deregister(&mut rig, region.key), Ok(()));
}

#[test]
fn a_window_needs_a_region_that_allows_it() {
    for rights in [MptFlags::LOCAL_WRITE, MptFlags::BIND] {
        let mut rig = Rig::open();
        let ((mut qp, _), key, mpt) =
            (rig.pair(), window(&mut rig, false), rig.describe_region(1, rights));
        let region = rig.enable(&mpt);
        assert_eq!(
            bind(&mut rig, &mut qp, key, region, 1, BindFlags::empty()),
            Err(Syndrome::WindowBind)
        );
    }
}

#[test]
fn fast_registration_points_a_free_region_at_scattered_pages() {
    let mut rig = Rig::open();
    let (mut privileged, mut ordinary) =
        rig.pair_with(Service::Rc, |qp, _| qp.context.set_fast_register(true));
    let mut mpt = Mpt { mtt_count: 2.into(), ..rig.describe_region(2, MptFlags::empty()) };
    mpt.set_status(Mpt::FREE);
    mpt.set_key_flags(KeyFlags::all());
    let (key, pages, list) = (rig.enable(&mpt).key + 1, rig.pages(2), rig.pages(1));
    rig.store(list, &[Mtt::new(pages + PAGE), Mtt::new(pages)]);
    let request = FastRegisterSegment {
        access: WqeAccess::all().bits().into(),
        key: key.into(),
        page_list: list.into(),
        length: (2 * PAGE).into(),
        page_shift: 12.into(),
        ..FastRegisterSegment::ZERO
    };
    rig.perform(&mut privileged, SendOpcode::FastRegister, &[request.as_bytes()]).unwrap();
    assert_eq!(write(&mut rig, PAGE - 1, key), Ok(()));
    assert_eq!([pages + 2 * PAGE - 1, pages].map(|address| rig.load::<u8>(address)), MARK);

    invalidate(&mut rig, &mut privileged, key).unwrap();
    assert_eq!(write(&mut rig, 0, key), REFUSED);
    let outcome = rig.perform(&mut ordinary, SendOpcode::FastRegister, &[request.as_bytes()]);
    assert_eq!(outcome, Err(Syndrome::LocalQpOperation));
}
