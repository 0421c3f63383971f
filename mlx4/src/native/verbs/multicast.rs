//! Multicast groups: the card's hash table, whose chains the driver maintains.
//!
//! The first half of the table is addressed by hash. The second holds the rest of each chain.

use core::ops::Range;

use uverbs::abi::AttachMcast;
use uverbs::{Errno, Fault, Gid, LinkLayer, QpType};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use super::qp::Qp;
use crate::hw::U32;
use crate::hw::command::Opcode;
use crate::hw::steering::GroupHeader;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::icm::{LOG_GROUP_SIZE, LOG_GROUPS};
use crate::native::table::{Kind, Object};

pub(super) const MAX_MEMBERS: usize =
    ((1 << LOG_GROUP_SIZE) - size_of::<GroupHeader>()) / size_of::<U32>();
/// The entries that a hash can name. As many others follow them.
pub(super) const BUCKETS: u32 = 1 << (LOG_GROUPS - 1);
const MULTICAST_LIDS: Range<u16> = 0xc000..0xffff;

static_assertions::const_assert_eq!(BUCKETS, u128::BITS);

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Membership {
    pub(in crate::native) qp: u32,
    gid: [u8; 16],
    /// What stands in for the table's entry, on a card that steers by rules.
    rule: Option<u64>,
}

/// An entry of the table. One with no members is free.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Group {
    header: GroupHeader,
    members: [U32; MAX_MEMBERS],
}

/// Where the walk along a key's chain stopped: at the key's entry, or else at the last.
struct Search {
    previous: Option<u32>,
    last: u32,
}

impl<P: Platform> Driver<'_, P> {
    #[inline(never)]
    pub(super) fn attach_mcast(&mut self, file: u32, request: &AttachMcast) -> Result<(), Fault> {
        let AttachMcast { gid, qp_handle, mlid, .. } = *request;
        let (_, &Qp { port, transport, .. }) = self.qp(file, qp_handle)?;
        let needs_lid =
            self.setup.ports.get(port).is_ok_and(|port| port.link == LinkLayer::InfiniBand);
        let is_group = Gid(gid).is_multicast() && (!needs_lid || MULTICAST_LIDS.contains(&mlid));
        if transport != QpType::Datagram || !is_group {
            return Err(Errno::EINVAL.into());
        }
        if self.membership(qp_handle, gid).is_none() {
            let handle = self.table.vacancy(Kind::Extra)?;
            let mut membership = Membership { qp: qp_handle, gid, rule: None };
            if self.setup.has_rules {
                membership.rule = Some(self.attach_group_rule(qp_handle, port, gid)?);
            } else {
                self.join_group(&membership)?;
            }
            self.table.insert(file, handle, Object::Membership(membership));
        }
        Ok(())
    }

    pub(super) fn detach_mcast(&mut self, file: u32, qp: u32, gid: [u8; 16]) -> Result<(), Fault> {
        self.qp(file, qp)?;
        self.destroy(file, self.membership(qp, gid).ok_or(Errno::EINVAL)?, Kind::Extra)
    }

    fn membership(&self, qp: u32, gid: [u8; 16]) -> Option<u32> {
        self.table.handles(Kind::Extra).find(|&handle| {
            matches!(self.table.peek(handle), Object::Membership(it) if (it.qp, it.gid) == (qp, gid))
        })
    }

    fn join_group(&mut self, Membership { qp, gid, .. }: &Membership) -> Result<(), Fault> {
        let mut group = Group::new_zeroed();
        let index = self.search(gid, &mut group)?.last;
        let qpn = self.table.number(*qp);
        if group.header.members() == 0 || group.header.key == *gid {
            group.add(gid, qpn)?;
            return self.write_group(index, &group);
        }
        let spare = self.setup.chained_groups.trailing_ones();
        if spare == BUCKETS {
            return Err(Fault::advising(Errno::ENOMEM, "the card's table of groups is full"));
        }
        let mut successor = Group::new_zeroed();
        successor.add(gid, qpn)?;
        self.write_group(BUCKETS + spare, &successor)?;
        group.header.set_next(BUCKETS + spare);
        self.write_group(index, &group)?;
        self.setup.chained_groups |= 1 << spare;
        Ok(())
    }

    /// Each case ends with one write, so a failure changes nothing.
    #[inline(never)]
    pub(super) fn leave_group(
        &mut self,
        Membership { qp, gid, rule }: &Membership,
    ) -> Result<(), Fault> {
        if let Some(rule) = *rule {
            return self.detach_rule(rule);
        }
        let mut group = Group::new_zeroed();
        let Search { previous, last: index } = self.search(gid, &mut group)?;
        if group.header.key != *gid {
            return Err(Errno::EINVAL.into());
        }
        group.remove(self.table.number(*qp));
        let (changed, freed) = match (previous, group.header.next()) {
            _ if group.header.members() != 0 => return self.write_group(index, &group),
            (None, 0) => return self.write_group(index, &Group::new_zeroed()),
            (None, next) => {
                group = *self.read_group(next)?;
                (index, next)
            }
            (Some(previous), next) => {
                group = *self.read_group(previous)?;
                group.header.set_next(next);
                (previous, index)
            }
        };
        self.write_group(changed, &group)?;
        self.setup.chained_groups &= !1_u128.unbounded_shl(freed.wrapping_sub(BUCKETS));
        Ok(())
    }

    /// Fills `last` with the entry where the walk stops.
    fn search(&mut self, key: &[u8; 16], last: &mut Group) -> Result<Search, Fault> {
        let hash = Command::new(Opcode::MgidHash, 0).mailbox(key);
        let mut index = self.hardware.firmware.run(self.platform, hash)? as u32 % BUCKETS;
        let mut previous = None;
        for _ in 0..=BUCKETS {
            *last = *self.read_group(index)?;
            if last.header.key == *key || last.header.next() == 0 {
                return Ok(Search { previous, last: index });
            }
            (previous, index) = (Some(index), last.header.next());
        }
        Err(Fault::advising(Errno::EINVAL, "the card's table of groups has a loop"))
    }

    fn read_group(&mut self, index: u32) -> Result<&Group, Fault> {
        self.query(Command::new(Opcode::ReadMcg, index))
    }

    fn write_group(&mut self, index: u32, group: &Group) -> Result<(), Fault> {
        self.run(Command::new(Opcode::WriteMcg, index).mailbox(group))
    }
}

impl Group {
    fn add(&mut self, key: &[u8; 16], qpn: u32) -> Result<(), Fault> {
        let count = self.header.members();
        let full = Fault::advising(Errno::ENOMEM, "a group takes 24 queue pairs of one card");
        self.members.get_mut(count as usize).ok_or(full)?.set(qpn);
        self.header.key = *key;
        self.header.set_members(count + 1);
        Ok(())
    }

    /// The last member takes its place, as under Linux.
    fn remove(&mut self, qpn: u32) {
        let count = self.header.members();
        let Some([others @ .., last]) = self.members.get_mut(..count as usize) else { return };
        match others.iter_mut().find(|member| **member == qpn) {
            Some(member) => *member = *last,
            None if *last == qpn => {}
            None => return,
        }
        *last = U32::ZERO;
        self.header.set_members(count - 1);
    }
}
