//! Multicast groups: the card's hash table, whose chains the driver maintains.
//!
//! The first half of the table is addressed by hash. The second holds the rest of each chain.

use core::ops::Range;

use uverbs::abi::AttachMcast;
use uverbs::{Errno, Fault, Gid, LinkLayer, QpType};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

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
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Group {
    header: GroupHeader,
    members: [U32; MAX_MEMBERS],
}

/// An entry and its index.
type Entry = (u32, Group);

/// Where the walk along a key's chain stopped: at the key's entry, or else at the last.
struct Search {
    previous: Option<Entry>,
    last: Entry,
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn attach_mcast(&mut self, file: u32, request: &AttachMcast) -> Result<(), Fault> {
        let AttachMcast { gid, qp_handle, mlid, .. } = *request;
        let (_, qp) = self.qp(file, qp_handle)?;
        let needs_lid =
            self.setup.ports.get(qp.port).is_ok_and(|port| port.link == LinkLayer::InfiniBand);
        let is_group = Gid(gid).is_multicast() && (!needs_lid || MULTICAST_LIDS.contains(&mlid));
        if qp.transport != QpType::Datagram || !is_group {
            return Err(Errno::EINVAL.into());
        }
        if self.membership(qp_handle, gid).is_none() {
            let handle = self.table.vacancy(Kind::Extra)?;
            let mut membership = Membership { qp: qp_handle, gid, rule: None };
            if self.setup.has_rules {
                membership.rule = Some(self.attach_group_rule(qp_handle, qp.port, gid)?);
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
            matches!(self.table.object(handle), Object::Membership(it) if (it.qp, it.gid) == (qp, gid))
        })
    }

    fn join_group(&mut self, &Membership { qp, gid, .. }: &Membership) -> Result<(), Fault> {
        let (index, mut group) = self.search(&gid)?.last;
        let qpn = self.table.number(qp);
        if group.header.members() == 0 || group.header.key == gid {
            return self.write_group(index, &group.with_member(gid, qpn)?);
        }
        let spare = self.setup.chained_groups.trailing_ones();
        if spare == BUCKETS {
            return Err(Fault::advising(Errno::ENOMEM, "the card's table of groups is full"));
        }
        self.write_group(BUCKETS + spare, &Group::new_zeroed().with_member(gid, qpn)?)?;
        group.header.set_next(BUCKETS + spare);
        self.write_group(index, &group)?;
        self.setup.chained_groups |= 1 << spare;
        Ok(())
    }

    /// Each case ends with one write, so a failure changes nothing.
    pub(super) fn leave_group(
        &mut self,
        &Membership { qp, gid, rule }: &Membership,
    ) -> Result<(), Fault> {
        if let Some(rule) = rule {
            return self.detach_rule(rule);
        }
        let Search { previous, last: (index, group) } = self.search(&gid)?;
        let group = Some(group).filter(|group| group.header.key == gid).ok_or(Errno::EINVAL)?;
        let group = group.without_member(self.table.number(qp));
        let freed = match (previous, group.header.next()) {
            _ if group.header.members() != 0 => return self.write_group(index, &group),
            (None, 0) => return self.write_group(index, &Group::new_zeroed()),
            (None, next) => {
                let successor = self.read_group(next)?;
                self.write_group(index, &successor).map(|()| next)?
            }
            (Some((before, mut previous)), next) => {
                previous.header.set_next(next);
                self.write_group(before, &previous).map(|()| index)?
            }
        };
        self.setup.chained_groups &= !1_u128.unbounded_shl(freed.wrapping_sub(BUCKETS));
        Ok(())
    }

    fn search(&mut self, key: &[u8; 16]) -> Result<Search, Fault> {
        let hash = Command::new(Opcode::MgidHash, 0).mailbox(key);
        let mut index = self.hardware.firmware.run(self.platform, hash)? as u32 % BUCKETS;
        let mut previous = None;
        for _ in 0..=BUCKETS {
            let group = self.read_group(index)?;
            if group.header.key == *key || group.header.next() == 0 {
                return Ok(Search { previous, last: (index, group) });
            }
            (previous, index) = (Some((index, group)), group.header.next());
        }
        Err(Fault::advising(Errno::EINVAL, "the card's table of groups has a loop"))
    }

    fn read_group(&mut self, index: u32) -> Result<Group, Fault> {
        self.query(Command::new(Opcode::ReadMcg, index))
    }

    fn write_group(&mut self, index: u32, group: &Group) -> Result<(), Fault> {
        self.run(Command::new(Opcode::WriteMcg, index).mailbox(group))
    }
}

impl Group {
    fn with_member(mut self, key: [u8; 16], qpn: u32) -> Result<Self, Fault> {
        let count = self.header.members();
        let full = Fault::advising(Errno::ENOMEM, "a group takes 24 queue pairs of one card");
        self.members.get_mut(count as usize).ok_or(full)?.set(qpn);
        self.header.key = key;
        self.header.set_members(count + 1);
        Ok(self)
    }

    fn without_member(self, qpn: u32) -> Self {
        let present = self.members.into_iter().take(self.header.members() as usize);
        let mut rest = Self { members: [U32::ZERO; _], ..self };
        let places = rest.members.iter_mut().zip(present.filter(|&member| member != qpn));
        rest.header.set_members(places.map(|(place, member)| *place = member).count() as u32);
        rest
    }
}
