//! Steering rules, which the firmware keeps: those of flows, and those of multicast groups.

use uverbs::abi::{
    self, CreateFlow, CreateFlowReply, EthernetFilter, FlowSpecHeader, Ipv4Filter, PortFilter,
};
use uverbs::{Errno, Fault, QpType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::hw::command::Opcode;
use crate::hw::steering::{
    EthernetSpec, GROUP_DOMAIN, InfiniBandSpec, Ipv4Spec, MAX_PRIORITY, PortSpec, RuleHeader,
    RuleKind, SpecHeader, SpecId, USER_DOMAIN,
};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::{Kind, Object};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Flow {
    pub(in crate::native) qp: u32,
    pub(super) rule: u64,
}

/// A header, and room for one spec of each layer.
#[derive(Default)]
struct Rule(heapless::Vec<u8, { size_of::<(RuleHeader, EthernetSpec, Ipv4Spec, PortSpec)>() }>);

impl Rule {
    fn push(&mut self, part: &(impl IntoBytes + Immutable)) -> Result<(), Errno> {
        self.0.extend_from_slice(part.as_bytes()).map_err(|_| Errno::EINVAL)
    }

    /// Translates the first of `specs`, and returns the others.
    fn push_spec<'a>(&mut self, specs: &'a [u8]) -> Result<&'a [u8], Errno> {
        let (header, _) = FlowSpecHeader::read_from_prefix(specs).map_err(|_| Errno::EINVAL)?;
        let (spec, rest) = specs.split_at_checked(header.size.into()).ok_or(Errno::EINVAL)?;
        let filters = spec.get(size_of_val(&header)..).unwrap_or_default();
        match header.r#type {
            abi::FLOW_SPEC_ETH => {
                let [value, mask]: [EthernetFilter; 2] = value_and_mask(filters)?;
                // Linux ignores these two, and so delivers more than was asked for.
                if (mask.src_mac, mask.ether_type) != Default::default() {
                    return Err(Errno::EOPNOTSUPP);
                }
                self.push(&EthernetSpec {
                    header: SpecHeader::new::<EthernetSpec>(SpecId::Ethernet),
                    destination: value.dst_mac,
                    destination_mask: mask.dst_mac,
                    vlan: value.vlan_tag.into(),
                    vlan_mask: mask.vlan_tag.into(),
                    ..EthernetSpec::ZERO
                })
            }
            abi::FLOW_SPEC_IPV4 => {
                let [value, mask]: [Ipv4Filter; 2] = value_and_mask(filters)?;
                if mask.proto | mask.tos | mask.ttl | mask.flags != 0 {
                    return Err(Errno::EINVAL);
                }
                self.push(&Ipv4Spec {
                    header: SpecHeader::new::<Ipv4Spec>(SpecId::Ipv4),
                    destination: value.dst_ip,
                    destination_mask: mask.dst_ip,
                    source: value.src_ip,
                    source_mask: mask.src_ip,
                    ..Ipv4Spec::ZERO
                })
            }
            kind @ (abi::FLOW_SPEC_TCP | abi::FLOW_SPEC_UDP) => {
                let [value, mask]: [PortFilter; 2] = value_and_mask(filters)?;
                let id = if kind == abi::FLOW_SPEC_TCP { SpecId::Tcp } else { SpecId::Udp };
                self.push(&PortSpec {
                    header: SpecHeader::new::<PortSpec>(id),
                    destination: value.dst_port.into(),
                    destination_mask: mask.dst_port.into(),
                    source: value.src_port.into(),
                    source_mask: mask.src_port.into(),
                    ..PortSpec::ZERO
                })
            }
            _ => Err(Errno::EINVAL),
        }
        .map(|()| rest)
    }
}

fn value_and_mask<F: FromBytes>(filters: &[u8]) -> Result<[F; 2], Errno> {
    FromBytes::read_from_bytes(filters).map_err(|_| Errno::EINVAL)
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn create_flow(
        &mut self,
        file: u32,
        request: &CreateFlow,
        specs: &[u8],
    ) -> Result<CreateFlowReply, Fault> {
        let CreateFlow { comp_mask, qp_handle: qp, flow_attr: attr } = *request;
        if !self.setup.has_rules {
            let advice =
                "flow steering needs an Ethernet port, and a firmware that has it; update it";
            return Err(Fault::advising(Errno::EOPNOTSUPP, advice));
        }
        let takes_frames = match self.table.find(file, qp, Kind::Qp)? {
            Object::Qp(qp) => qp.transport == QpType::RawPacket,
            other => matches!(other, Object::Spreader(_)),
        };
        let kind = match attr.r#type {
            abi::FLOW_ATTR_NORMAL if attr.flags == 0 => RuleKind::Regular,
            abi::FLOW_ATTR_ALL_DEFAULT => RuleKind::AllDefault,
            abi::FLOW_ATTR_MC_DEFAULT => RuleKind::MulticastDefault,
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        if !takes_frames || comp_mask != 0 || attr.priority > MAX_PRIORITY {
            return Err(Errno::EINVAL.into());
        }
        let mut rule = Rule::default();
        rule.push(&self.rule_header(qp, attr.port, kind, USER_DOMAIN | attr.priority)?)?;
        let specs = specs.get(..attr.size.into()).ok_or(Errno::ENOSPC)?;
        if !(0..attr.num_of_specs).try_fold(specs, |specs, _| rule.push_spec(specs))?.is_empty() {
            return Err(Errno::EINVAL.into());
        }
        let flow_handle = self.table.vacancy(Kind::Extra)?;
        let rule = self.attach_rule(&rule)?;
        self.table.insert(file, flow_handle, Object::Flow(Flow { qp, rule }));
        Ok(CreateFlowReply { comp_mask: 0, flow_handle })
    }

    /// With rules there is no table of groups, so a membership is a rule too. Returns its id.
    pub(super) fn attach_group_rule(
        &mut self,
        qp: u32,
        port: u8,
        dgid: [u8; 16],
    ) -> Result<u64, Fault> {
        let mut header = self.rule_header(qp, port, RuleKind::Regular, GROUP_DOMAIN)?;
        header.set_allows_loopback(true);
        let mut rule = Rule::default();
        rule.push(&header)?;
        let header = SpecHeader::new::<InfiniBandSpec>(SpecId::InfiniBand);
        rule.push(&InfiniBandSpec { header, dgid, dgid_mask: [0xff; 16], ..InfiniBandSpec::ZERO })?;
        self.attach_rule(&rule)
    }

    fn rule_header(
        &self,
        qp: u32,
        port: u8,
        kind: RuleKind,
        priority: u16,
    ) -> Result<RuleHeader, Errno> {
        let (port, qpn) = (self.setup.ports.get(port)?.number, self.table.number(qp).into());
        Ok(RuleHeader {
            priority: priority.into(),
            kind: kind as u8,
            port,
            qpn,
            ..RuleHeader::ZERO
        })
    }

    fn attach_rule(&mut self, Rule(bytes): &Rule) -> Result<u64, Fault> {
        let words = (bytes.len() / size_of::<u32>()) as u32;
        let command = Command::new(Opcode::AttachFlow, words).mailbox(bytes.as_slice());
        self.hardware.firmware.run(self.platform, command)
    }

    pub(super) fn detach_rule(&mut self, rule: u64) -> Result<(), Fault> {
        self.run(Command::new(Opcode::DetachFlow, 0).immediate(rule))
    }
}
