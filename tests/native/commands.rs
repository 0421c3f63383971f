//! Malformed and misdirected commands get the errno that Linux gives them.
//!
//! The checks are generic, so that `differential` can put them to Linux as well.

use mlx4::abi::{AllocContextReply, BLUEFLAME_PAGE, UAR_PAGE};
use mlx4_sim::{Config, Options};
use uverbs::abi::{self, DeallocPd, DestroyCq, DestroyQp, QueryPort, ReregFlags, WriteHeader};
use uverbs::command::Verb;
use uverbs::sys::{RegisterPage, Syscalls};
use uverbs::{Access, Errno};
use zerocopy::{FromBytes, IntoBytes};

use crate::rig::{Context, PAGE, Raw, address, context, errno, open, region, small};

/// Sends a frame whose header is `change`d from a correct one. The body starts with a pointer to
/// `reply`, if that is not empty.
fn write(
    file: &impl Syscalls,
    verb: Verb,
    request: &[u8],
    reply: &mut [u8],
    change: impl FnOnce(&mut WriteHeader),
) -> Result<(), Errno> {
    let pointer = reply.as_mut_ptr().expose_provenance().to_ne_bytes();
    let body = [if reply.is_empty() { &[][..] } else { &pointer }, request].concat();
    let in_words = (size_of::<WriteHeader>() + body.len()) as u16 / 4;
    let mut header = WriteHeader {
        command: verb.number().unwrap(),
        in_words,
        out_words: reply.len() as u16 / 4,
    };
    change(&mut header);
    // SAFETY: the only pointer is to `reply`, and no test claims more room than that has.
    unsafe { file.write(&[header.as_bytes(), &body].concat()) }.map_err(|fault| fault.errno)
}

pub(crate) fn check_frames<S: Syscalls>(context: &Context<S>) {
    let file = context.backend();
    let port = QueryPort { port_num: 1, reserved: [0; 7] };
    let query = |request: &[u8], change: fn(&mut WriteHeader)| {
        write(file, Verb::QueryPort, request, &mut [0; 40], change)
    };
    assert_eq!(query(port.as_bytes(), |_| ()), Ok(()));
    // SAFETY: the frame has no pointer.
    assert_eq!(unsafe { file.write(&[0; 7]) }, Err(Errno::EINVAL.into()));
    assert_eq!(query(port.as_bytes(), |header| header.in_words += 1), Err(Errno::EINVAL));
    assert_eq!(query(port.as_bytes(), |header| header.out_words -= 1), Err(Errno::ENOSPC));
    assert_eq!(query(port.as_bytes(), |header| header.command |= 0x100), Err(Errno::EINVAL));
    assert_eq!(query(port.as_bytes(), |header| header.command = 41), Err(Errno::EOPNOTSUPP));
    assert_eq!(query(&port.as_bytes()[..4], |_| ()), Err(Errno::ENOSPC));
    assert_eq!(query(&[port.as_bytes(), &[0; 4]].concat(), |_| ()), Ok(()));
    assert_eq!(query(&[port.as_bytes(), &[1; 4]].concat(), |_| ()), Err(Errno::EOPNOTSUPP));

    assert_eq!(write(file, Verb::GetContext, &[], &mut [0; 32], |_| ()), Err(Errno::EINVAL));
    let no_rings = abi::CreateCq { cqe: 1, comp_channel: -1, ..Default::default() };
    assert_eq!(
        write(file, Verb::CreateCq, no_rings.as_bytes(), &mut [0; 16], |_| ()),
        Err(Errno::EFAULT)
    );
    for port_num in [0, 3] {
        assert_eq!(errno(Raw(context).send(QueryPort { port_num, ..port })), Errno::EINVAL);
    }
}

pub(crate) fn check_handles<S: Syscalls>(context: &Context<S>) {
    let raw = Raw(context);
    let pd_handle = raw.pd().unwrap();
    assert_eq!(errno(raw.deregister(pd_handle)), Errno::EINVAL);
    assert_eq!(errno(raw.send(DestroyCq { cq_handle: pd_handle, reserved: 0 })), Errno::EINVAL);
    assert_eq!(errno(raw.send(DestroyQp { qp_handle: pd_handle, reserved: 0 })), Errno::EINVAL);
    raw.send(DeallocPd { pd_handle }).unwrap();
    for pd_handle in [pd_handle, 1 << 30] {
        assert_eq!(errno(raw.send(DeallocPd { pd_handle })), Errno::ENOENT);
    }
}

pub(crate) fn check_regions<S: Syscalls>(context: &Context<S>) {
    let raw = Raw(context);
    let (pd_handle, memory) = (raw.pd().unwrap(), raw.queue_memory());
    let good = region(pd_handle, address(&memory), PAGE);
    let with_access = |access_flags| abi::RegMr { access_flags, ..good };
    for (request, expected) in [
        (abi::RegMr { hca_va: 8, ..good }, Errno::EINVAL),
        (abi::RegMr { length: 0, ..good }, Errno::EINVAL),
        (abi::RegMr { length: u64::MAX, ..good }, Errno::EINVAL),
        (abi::RegMr { pd_handle: 1 << 30, ..good }, Errno::ENOENT),
        (region(pd_handle, PAGE, PAGE), Errno::EFAULT),
        (with_access(Access::REMOTE_WRITE.bits()), Errno::EINVAL),
        (with_access(1 << 10), Errno::EINVAL),
        (with_access(1 << 6), Errno::EOPNOTSUPP),
    ] {
        assert_eq!(errno(raw.register(request)), expected, "{request:x?}");
    }

    // Hints that mlx4 ignores.
    let mr_handle = raw.register(with_access(1 << 5 | 1 << 7 | 1 << 20)).unwrap().0.mr_handle;
    let change =
        |flags: ReregFlags| abi::ReregMr { mr_handle, flags: flags.bits(), ..Default::default() };
    for (request, expected) in [
        (change(ReregFlags::empty()), Errno::EINVAL),
        (change(ReregFlags::from_bits_retain(8)), Errno::EOPNOTSUPP),
        (abi::ReregMr { hca_va: 8, ..change(ReregFlags::TRANS) }, Errno::EINVAL),
        (abi::ReregMr { access_flags: 2, ..change(ReregFlags::ACCESS) }, Errno::EINVAL),
        (abi::ReregMr { pd_handle: 1 << 30, ..change(ReregFlags::PD) }, Errno::ENOENT),
        (abi::ReregMr { pd_handle: mr_handle, ..change(ReregFlags::PD) }, Errno::EINVAL),
    ] {
        assert_eq!(errno(raw.reregister(request)), expected, "{request:x?}");
    }
    raw.deregister(mr_handle).unwrap();
    for cqe in [0, 1 << 22] {
        assert_eq!(errno(raw.cq(&memory, cqe)), Errno::EINVAL);
    }
}

#[test]
fn malformed_frames() {
    check_frames(&context(&open(&small())));
}

#[test]
fn wrong_handles() {
    check_handles(&context(&open(&small())));
}

#[test]
fn impossible_regions_and_cqs() {
    check_regions(&context(&open(&small())));
}

#[test]
fn a_file_cannot_name_the_objects_of_another() {
    let card = open(&small());
    let (owner, stranger) = (context(&card), context(&card));
    let pd_handle = Raw(&owner).pd().unwrap();
    assert_eq!(errno(Raw(&stranger).send(DeallocPd { pd_handle })), Errno::ENOENT);
    Raw(&owner).send(DeallocPd { pd_handle }).unwrap();
}

#[test]
fn a_file_needs_a_context_first_and_linuxs_reply_buffer_is_enough() {
    let card = open(&small());
    let file = card.file().unwrap();
    let map = |index| {
        file.map(RegisterPage { index, writable: true }).map(drop).map_err(|fault| fault.errno)
    };
    assert_eq!(write(&file, Verb::AllocPd, &[], &mut [0; 12], |_| ()), Err(Errno::EINVAL));
    assert_eq!(map(UAR_PAGE), Err(Errno::EINVAL));

    let mut reply = [0xee; 32];
    write(&file, Verb::GetContext, &[], &mut reply, |header| header.out_words = 6).unwrap();
    let (linux, beyond) = AllocContextReply::read_from_prefix(&reply[8..]).unwrap();
    assert_eq!((linux.bf_reg_size, linux.bf_regs_per_page, linux.cqe_size), (512, 8, 64));
    assert_eq!(beyond, [0xee; 8]);
    assert_eq!([UAR_PAGE, BLUEFLAME_PAGE, 2].map(map), [Ok(()), Ok(()), Err(Errno::EINVAL)]);
}

#[test]
fn a_card_without_blueflame_offers_no_page_for_it() {
    let card = open(&Options { card: Config::default().without_blueflame(), ..small() });
    let context = context(&card);
    assert_eq!(context.response().linux.bf_reg_size, 0);
    assert!(context.backend().map(RegisterPage { index: BLUEFLAME_PAGE, writable: true }).is_err());
}
