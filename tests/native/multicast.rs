//! The chains of the card's table of groups, which the driver maintains.

use std::collections::BTreeSet;

use mlx4::hw::U32;
use mlx4::hw::command::{Command, Opcode};
use mlx4::hw::steering::GroupHeader;
use mlx4::native::Profile;
use mlx4_sim::{Options, SimCard};
use uverbs::abi::{self, AttachMcast, DetachMcast};
use zerocopy::FromBytes;

use crate::rig::{Raw, context, open, rc_qp};

/// The entries that a hash can name. There are more groups, so some must share one.
const BUCKETS: u32 = 128;
const GROUPS: u8 = 160;
const LID: u16 = 0xc001;

fn gid(group: u8) -> [u8; 16] {
    (0xff12 << 112 | u128::from(group)).to_be_bytes()
}

/// Each group and member that the card finds by following its chains.
fn members(card: &SimCard) -> BTreeSet<(u8, u32)> {
    let mut found = BTreeSet::new();
    let mut entries = Vec::from_iter(0..BUCKETS);
    while let Some(index) = entries.pop() {
        // SAFETY: a read changes nothing.
        let entry: [u8; 128] = unsafe { card.query(Command::new(Opcode::ReadMcg, index)) }.unwrap();
        let (header, rest) = GroupHeader::read_from_prefix(&entry).unwrap();
        for qpn in &<[U32]>::ref_from_bytes(rest).unwrap()[..header.members() as usize] {
            assert!(found.insert((header.key[15], qpn.get())), "{header:?} is there twice");
        }
        entries.extend(Some(header.next()).filter(|&next| next != 0));
    }
    found
}

#[test]
fn groups_that_share_a_hash_join_and_leave_in_any_order() {
    let profile = Profile { extras: 3 * u32::from(GROUPS), ..Profile::SMALLEST };
    let card = open(&Options { profile, ..Options::default() });
    let context = context(&card);
    let raw = Raw(&context);
    let memory = [(); 4].map(|()| raw.queue_memory());
    let (pd, cq) = (raw.pd().unwrap(), raw.cq(&memory[0], 1).unwrap());
    let mut memberships = Vec::new();
    for memory in &memory[1..] {
        let (request, rings) = rc_qp(memory, pd, [cq; 2]);
        let request = abi::CreateQp { qp_type: abi::QPT_UD, ..request };
        // SAFETY: the queue pair stays in reset, so the card never learns of its memory.
        let (qp, ()) = unsafe { context.execute_private(&request, &rings) }.unwrap();
        memberships.extend((0..GROUPS).map(|group| (group, qp.qpn, qp.qp_handle)));
    }

    let (mut random, mut expected) = (fastrand::Rng::with_seed(1), BTreeSet::new());
    // The second round needs the entries that the first has freed.
    for joins in [true, false, true, false] {
        random.shuffle(&mut memberships);
        for (step, &(group, qpn, qp_handle)) in memberships.iter().enumerate() {
            let gid = gid(group);
            if joins {
                raw.send(AttachMcast { gid, qp_handle, mlid: LID, ..Default::default() }).unwrap();
                expected.insert((group, qpn));
            } else {
                raw.send(DetachMcast { gid, qp_handle, mlid: LID, ..Default::default() }).unwrap();
                expected.remove(&(group, qpn));
            }
            if step % 8 == 7 {
                assert_eq!(members(&card), expected);
            }
        }
    }
    for (_, _, qp_handle) in memberships.into_iter().filter(|&(group, ..)| group == 0) {
        raw.send(abi::DestroyQp { qp_handle, ..Default::default() }).unwrap();
    }
    raw.send(abi::DestroyCq { cq_handle: cq, ..Default::default() }).unwrap();
}
