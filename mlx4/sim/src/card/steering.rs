//! Which QPs get a packet that names none.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

use mlx4::hw::icm::{HcaFlags, SteeringTable};
use mlx4::hw::steering::{
    BLOCK_LOOPBACK, EthernetGroupKey, EthernetSpec, GroupHeader, GroupProtocol, InfiniBandSpec,
    Ipv4Spec, PortSpec, RuleHeader, RuleKind, SpecHeader, SpecId,
};
use mlx4::hw::{MASK_24, U32};
use rustc_hash::{FxBuildHasher, FxHashMap};
use zerocopy::{FromBytes, IntoBytes};

use super::Card;
use super::port::{Gid, Mac};
use crate::Host;

/// The headers that steering looks at.
#[derive(Clone, Copy)]
pub(crate) enum Headers {
    Datagram { dgid: Gid },
    Frame(FrameHeaders),
}

#[derive(Clone, Copy)]
pub(crate) struct FrameHeaders {
    pub(crate) destination: Mac,
    pub(crate) source: Mac,
    pub(crate) vlan: Option<u16>,
    pub(crate) ether_type: u16,
    /// Source and destination.
    pub(crate) ipv4: Option<[[u8; 4]; 2]>,
    /// [`SpecId::Tcp`] or [`SpecId::Udp`], then source and destination.
    pub(crate) ports: Option<(SpecId, [[u8; 2]; 2])>,
}

impl FrameHeaders {
    pub(crate) fn is_multicast(&self) -> bool {
        self.destination[0] & 1 != 0
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Recipient {
    pub(crate) qpn: u32,
    /// Whether it gets the packets that it sends itself.
    pub(crate) loopback: bool,
}

#[derive(Clone)]
pub(crate) struct Group {
    pub(crate) header: GroupHeader,
    pub(crate) members: Vec<U32>,
}

impl Group {
    pub(crate) fn parse(entry: &[u8]) -> Option<Self> {
        let (header, rest) = GroupHeader::read_from_prefix(entry).ok()?;
        let (members, _) =
            <[U32]>::ref_from_prefix_with_elems(rest, header.members() as usize).ok()?;
        Some(Self { header, members: members.to_vec() })
    }

    fn recipients(&self) -> impl Iterator<Item = Recipient> {
        self.members.iter().map(|member| Recipient {
            qpn: member.get() & MASK_24,
            loopback: member.get() & BLOCK_LOOPBACK == 0,
        })
    }
}

enum Spec {
    Ethernet(EthernetSpec),
    Ipv4(Ipv4Spec),
    Ports(SpecId, PortSpec),
    InfiniBand(InfiniBandSpec),
}

fn masked_eq(value: &[u8], wanted: &[u8], mask: &[u8]) -> bool {
    value.iter().zip(wanted).zip(mask).all(|((value, wanted), mask)| (value ^ wanted) & mask == 0)
}

impl Spec {
    fn parse(id: SpecId, bytes: &[u8]) -> Option<Self> {
        Some(match id {
            SpecId::Ethernet => Self::Ethernet(FromBytes::read_from_bytes(bytes).ok()?),
            SpecId::Ipv4 => Self::Ipv4(FromBytes::read_from_bytes(bytes).ok()?),
            SpecId::Tcp | SpecId::Udp => Self::Ports(id, FromBytes::read_from_bytes(bytes).ok()?),
            SpecId::InfiniBand => Self::InfiniBand(FromBytes::read_from_bytes(bytes).ok()?),
        })
    }

    fn matches(&self, headers: &Headers) -> bool {
        match (self, headers) {
            (Self::InfiniBand(spec), Headers::Datagram { dgid }) => {
                masked_eq(dgid, &spec.dgid, &spec.dgid_mask)
            }
            (Self::Ethernet(spec), Headers::Frame(frame)) => {
                masked_eq(&frame.destination, &spec.destination, &spec.destination_mask)
                    && masked_eq(&frame.source, &spec.source, &spec.source_mask)
                    && (spec.has_ether_type == 0 || spec.ether_type == frame.ether_type)
                    && (frame.vlan.unwrap_or(0) ^ spec.vlan.get()) & spec.vlan_mask.get() == 0
            }
            (Self::Ipv4(spec), Headers::Frame(frame)) => frame.ipv4.is_some_and(|[from, to]| {
                masked_eq(&from, &spec.source, &spec.source_mask)
                    && masked_eq(&to, &spec.destination, &spec.destination_mask)
            }),
            (Self::Ports(id, spec), Headers::Frame(frame)) => {
                frame.ports.is_some_and(|(protocol, [from, to])| {
                    protocol == *id
                        && masked_eq(&from, spec.source.as_bytes(), spec.source_mask.as_bytes())
                        && masked_eq(
                            &to,
                            spec.destination.as_bytes(),
                            spec.destination_mask.as_bytes(),
                        )
                })
            }
            _ => false,
        }
    }
}

pub(crate) struct Rule {
    pub(crate) header: RuleHeader,
    kind: RuleKind,
    specs: Vec<Spec>,
}

impl Rule {
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, mut rest) = RuleHeader::read_from_prefix(bytes).ok()?;
        let mut specs = Vec::new();
        while !rest.is_empty() {
            let (spec, _) = SpecHeader::read_from_prefix(rest).ok()?;
            let (bytes, after) = rest.split_at_checked(4 * usize::from(spec.words))?;
            specs.push(Spec::parse(SpecId::from_raw(spec.id.get())?, bytes)?);
            rest = after;
        }
        Some(Self { header, kind: RuleKind::from_raw(header.kind)?, specs })
    }

    /// If the rule wants the packet, its rank: the lowest wins.
    fn rank(&self, port: usize, headers: &Headers) -> Option<(u8, u16)> {
        let (tier, matches) = match (self.kind, headers) {
            (RuleKind::Regular, _) => (0, self.specs.iter().all(|spec| spec.matches(headers))),
            (RuleKind::MulticastDefault, Headers::Frame(frame)) => (1, frame.is_multicast()),
            (RuleKind::AllDefault, Headers::Frame(_)) => (2, true),
            (_, Headers::Datagram { .. }) => return None,
        };
        (matches && usize::from(self.header.port) == port + 1)
            .then_some((tier, self.header.priority.get()))
    }
}

#[derive(Default)]
pub(crate) struct Steering {
    /// The group table, by index.
    pub(crate) groups: FxHashMap<u32, Group>,
    /// The groups for frames that match no other, by port and by whether they are unicast.
    pub(crate) default_groups: FxHashMap<(usize, bool), Group>,
    pub(crate) rules: BTreeMap<u64, Rule>,
    pub(crate) last_rule_id: u64,
}

impl<H: Host> Card<H> {
    /// Only the firmware computes this hash, so any function will do.
    pub(crate) fn group_hash(&self, key: &Gid) -> u32 {
        let bits = self.chip.hca.group_table.log_hash_size.min(16);
        FxBuildHasher.hash_one(u128::from_be_bytes(*key)) as u32 & ((1 << bits) - 1)
    }

    fn find_group(&self, protocol: GroupProtocol, key: &Gid) -> Option<&Group> {
        let groups = &self.chip.steering.groups;
        let next = |group: &&Group| groups.get(&Some(group.header.next()).filter(|&n| n != 0)?);
        std::iter::successors(groups.get(&self.group_hash(key)), next)
            .take(groups.len())
            .find(|group| group.header.key == *key && group.header.protocol() == protocol as u8)
            .filter(|group| !group.members.is_empty())
    }

    fn group_for(&self, port: usize, headers: &Headers) -> Option<&Group> {
        let frame = match headers {
            Headers::Datagram { dgid } => return self.find_group(GroupProtocol::InfiniBand, dgid),
            Headers::Frame(frame) => frame,
        };
        let unicast = !frame.is_multicast();
        if unicast && self.chip.hca.group_table.mode & SteeringTable::UNICAST == 0 {
            return None;
        }
        let mut key = EthernetGroupKey {
            port: port as u8 + 1,
            mac: frame.destination,
            ..EthernetGroupKey::ZERO
        };
        key.set_is_unicast(unicast);
        self.find_group(GroupProtocol::Ethernet, &zerocopy::transmute!(key)).or(self
            .chip
            .steering
            .default_groups
            .get(&(port, unicast)))
    }

    /// Fills `recipients` with the QPs that asked for a packet on `port`, each once.
    pub(crate) fn steer(&self, port: usize, headers: &Headers, recipients: &mut Vec<Recipient>) {
        recipients.clear();
        if self.chip.hca.hca_flags().contains(HcaFlags::FLOW_STEERING) {
            let rules = self.chip.steering.rules.values();
            let best = rules.clone().filter_map(|rule| rule.rank(port, headers)).min();
            let winners = rules.filter(|rule| best.is_some() && rule.rank(port, headers) == best);
            recipients.extend(winners.map(|Rule { header, .. }| Recipient {
                qpn: header.qpn.get(),
                loopback: header.allows_loopback(),
            }));
        } else if let Some(group) = self.group_for(port, headers) {
            recipients.extend(group.recipients());
        }
        recipients.sort_unstable();
        recipients.dedup_by_key(|recipient| recipient.qpn);
    }
}
