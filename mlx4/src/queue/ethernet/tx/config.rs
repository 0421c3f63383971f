//! What a transmit queue is to be, and the limits that follow from that.

use uverbs::sys::Syscalls;
use uverbs::{Error, QpType};

use super::wqe::{Encoder, segmentation_prefix};
use crate::hw::wqe::DataSegment;
use crate::queue::config::Geometry;
use crate::queue::ethernet::HEADER_LEN;
use crate::{Context, QpConfig, QpLimits};

const VLAN_TAG_LEN: u32 = 4;

/// Who sees the frames of a [`TxQueue`](super::TxQueue).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Delivery {
    /// The wire.
    #[default]
    Wire,
    /// The wire, and the other users of the port: its virtual functions and its network interface.
    /// The CPU has to read each frame's destination for this.
    WireAndPort,
    /// Only the receive queues of the port, as a test of the card.
    Port,
}

/// What a [`TxQueue`](super::TxQueue) is to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TxConfig {
    /// The port, from 1. The queue keeps the MTU that the port has when the queue is created.
    pub port: u8,
    /// How many frames may be on their way.
    pub depth: u32,
    /// The most buffers that a frame lies in.
    pub segments: u32,
    /// A frame of up to this many bytes in one buffer is copied into its WQE. That costs CPU time,
    /// and saves the card a read over PCIe; two, if the frame is alone in its burst.
    pub inline: u32,
    /// The longest `header_len` of [`Offload::Segmentation`](crate::ethernet::Offload), or 0 for no such frames.
    pub segmentation_header: u8,
    /// Who sees the frames.
    pub delivery: Delivery,
    /// The NUMA node for the rings, such as the card's [`numa_node`](Syscalls::numa_node).
    pub node: Option<u16>,
}

impl Default for TxConfig {
    /// 512 frames on port 1, each in one buffer, in the smallest WQEs that the card has.
    fn default() -> Self {
        let delivery = Delivery::Wire;
        Self {
            port: 1,
            depth: 512,
            segments: 1,
            inline: 0,
            segmentation_header: 0,
            delivery,
            node: None,
        }
    }
}

impl TxConfig {
    /// The most buffers that such a queue holds.
    pub fn buffers(&self) -> usize {
        (self.depth as usize).saturating_mul(self.segments as usize)
    }

    pub(super) fn plan<S: Syscalls>(
        &self,
        context: &Context<'_, S>,
    ) -> Result<(Geometry, Encoder), Error> {
        let mtu = context.link(self.port)?.mtu;
        if self.depth == 0 || self.segments == 0 {
            return Err(Error::Invalid("a transmit queue needs a depth and a segment"));
        }
        let (prefix, max_packet) = match self.segmentation_header {
            0 => (0, 0),
            header_len => {
                (segmentation_prefix(header_len), context.device_ex()?.1.tso_caps.max_tso)
            }
        };
        if prefix != 0 && max_packet == 0 {
            return Err(Error::Invalid(
                "this card cannot segment TCP; leave segmentation_header 0",
            ));
        }
        // The headers take the place of pieces.
        let displaced = (prefix / size_of::<DataSegment>()) as u32;
        let limit = context.device().max_sge.saturating_sub(displaced);
        Error::check_limit("the number of segments", self.segments.into(), limit.into())?;
        let limits = QpLimits {
            send_depth: self.depth,
            send_pieces: self.segments + displaced,
            inline: self.inline,
            receive_depth: 0,
            ..QpLimits::default()
        };
        let encoder = Encoder {
            context: context.id(),
            mtu,
            max_frame: HEADER_LEN + VLAN_TAG_LEN + u32::from(mtu),
            max_packet,
            max_header: self.segmentation_header,
            inline: self.inline,
            delivery: self.delivery,
        };
        let config = QpConfig { limits, ..QpConfig::default() };
        Ok((Geometry::new(QpType::RawPacket, &config, context.device())?, encoder))
    }
}
