//! Which frames a group of receive queues gets.

use core::net::Ipv4Addr;

use uverbs::abi::{
    self, CreateFlow, EthernetFilter, FlowAttr, FlowSpecHeader, Ipv4Filter, PortFilter,
};
use uverbs::command::Plain;
use uverbs::{Error, Mac};
use zerocopy::IntoBytes;

use crate::hw::steering::MAX_PRIORITY;
use crate::queue::ethernet::Transport;

/// The bits of a VLAN tag that hold its id.
const VLAN_ID: u16 = 0xfff;

/// Which frames to take. A [`Filter`] converts into one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Those that match.
    Matching(Filter),
    /// The multicast and broadcast ones that no filter on the port takes.
    AllMulticast,
    /// All that no other rule on the port takes. Linux's network interface has rules for its own
    /// addresses and for broadcast.
    Promiscuous,
}

/// The headers that a frame must have. What is `None` may be anything.
///
/// ```
/// # use mlx4::ethernet::{Filter, Transport};
/// let dns = Filter {
///     transport: Some(Transport::Udp),
///     destination_port: Some(53),
///     ..Filter::to([2, 0, 0, 0, 0, 1])
/// };
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Filter {
    /// The destination: any unicast or multicast address, not only the port's own.
    pub mac: Mac,
    /// The id in the VLAN tag, which stays in the frame.
    pub vlan: Option<u16>,
    /// The IPv4 source.
    pub source: Option<Ipv4Addr>,
    /// The IPv4 destination.
    pub destination: Option<Ipv4Addr>,
    /// The protocol, over IPv4. The ports need it.
    pub transport: Option<Transport>,
    /// The source port.
    pub source_port: Option<u16>,
    /// The destination port.
    pub destination_port: Option<u16>,
    /// Of the filters that match a frame, the one with the lowest number gets it. Up to 4,095.
    pub priority: u16,
}

impl Filter {
    /// Every broadcast frame.
    pub const BROADCAST: Self = Self::to([0xff; 6]);

    /// Every frame for `mac`.
    pub const fn to(mac: Mac) -> Self {
        Self {
            mac,
            vlan: None,
            source: None,
            destination: None,
            transport: None,
            source_port: None,
            destination_port: None,
            priority: 0,
        }
    }

    fn specs(&self) -> Result<Specs, Error> {
        Error::check_limit("the priority", self.priority.into(), MAX_PRIORITY.into())?;
        Error::check_limit("the VLAN id", self.vlan.unwrap_or(0).into(), VLAN_ID.into())?;
        if self.transport.is_none() && self.source_port.or(self.destination_port).is_some() {
            return Err(Error::Invalid("a filter on a port needs a transport: TCP or UDP"));
        }
        let mut specs = Specs::default();
        let ethernet = |dst_mac, tag: u16| EthernetFilter {
            dst_mac,
            vlan_tag: tag.to_be_bytes(),
            ..Default::default()
        };
        let value = ethernet(self.mac, self.vlan.unwrap_or(0));
        specs.push(
            abi::FLOW_SPEC_ETH,
            [value, ethernet([0xff; 6], self.vlan.map_or(0, |_| VLAN_ID))],
        );

        if self.source.or(self.destination).is_some() || self.transport.is_some() {
            let pairs = masked([self.source, self.destination].map(|ip| ip.map(|ip| ip.octets())));
            let filters =
                pairs.map(|[src_ip, dst_ip]| Ipv4Filter { src_ip, dst_ip, ..Default::default() });
            specs.push(abi::FLOW_SPEC_IPV4, filters);
        }
        if let Some(transport) = self.transport {
            let kind = match transport {
                Transport::Tcp => abi::FLOW_SPEC_TCP,
                Transport::Udp => abi::FLOW_SPEC_UDP,
            };
            let pairs = masked(
                [self.source_port, self.destination_port].map(|port| port.map(u16::to_be_bytes)),
            );
            specs.push(kind, pairs.map(|[src_port, dst_port]| PortFilter { src_port, dst_port }));
        }
        Ok(specs)
    }
}

/// The values of two fields, and then their masks.
fn masked<const N: usize>(fields: [Option<[u8; N]>; 2]) -> [[[u8; N]; 2]; 2] {
    let masks = fields.map(|field| if field.is_some() { [0xff; N] } else { [0; N] });
    [fields.map(|field| field.unwrap_or([0; N])), masks]
}

impl From<Filter> for Rule {
    fn from(filter: Filter) -> Self {
        Self::Matching(filter)
    }
}

/// Room for one spec of each layer.
type SpecBytes = heapless::Vec<
    u8,
    { 3 * size_of::<FlowSpecHeader>() + 2 * size_of::<(EthernetFilter, Ipv4Filter, PortFilter)>() },
>;

#[derive(Default)]
struct Specs {
    bytes: SpecBytes,
    count: u8,
}

impl Specs {
    fn push<F: Plain>(&mut self, r#type: u32, value_and_mask: [F; 2]) {
        let size = (size_of::<FlowSpecHeader>() + size_of_val(&value_and_mask)) as u16;
        for part in
            [FlowSpecHeader { r#type, size, reserved: 0 }.as_bytes(), value_and_mask.as_bytes()]
        {
            let _has_room = self.bytes.extend_from_slice(part);
        }
        self.count += 1;
    }
}

impl Rule {
    /// The command, and its tail.
    pub(super) fn request(
        &self,
        qp_handle: u32,
        port: u8,
    ) -> Result<(CreateFlow, SpecBytes), Error> {
        let (r#type, priority, specs) = match self {
            Self::Matching(filter) => (abi::FLOW_ATTR_NORMAL, filter.priority, filter.specs()?),
            Self::AllMulticast => (abi::FLOW_ATTR_MC_DEFAULT, 0, Specs::default()),
            Self::Promiscuous => (abi::FLOW_ATTR_ALL_DEFAULT, 0, Specs::default()),
        };
        let (size, num_of_specs) = (specs.bytes.len() as u16, specs.count);
        let flow_attr =
            FlowAttr { r#type, size, priority, num_of_specs, port, ..FlowAttr::default() };
        Ok((CreateFlow { comp_mask: 0, qp_handle, flow_attr }, specs.bytes))
    }
}
