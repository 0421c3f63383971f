//! Completion queue entries.

use super::{MASK_24, U16, U32};

/// The bits of the card's clock that a CQE has room for.
pub const TIMESTAMP_MASK: u64 = (1 << 48) - 1;

/// Where the 32-byte [`Cqe`], or EQE, lies in a ring entry of `stride` bytes.
#[inline]
pub const fn payload_offset(stride: usize) -> usize {
    if stride == 64 { 32 } else { 0 }
}

codes! {
    /// What consumed a receive.
    ReceiveOpcode: u8 {
        /// An RDMA write with immediate data.
        WriteImmediate = 0x00,
        /// A send.
        Send = 0x01,
        /// A send with immediate data.
        SendImmediate = 0x02,
        /// A send that invalidated a key.
        SendInvalidate = 0x03,
    }

    /// Why a work request failed.
    Syndrome: u8 {
        /// The message does not fit the scatter list, or is too long for the transport.
        LocalLength = 0x01,
        /// The WQE is malformed, or not allowed on this QP.
        LocalQpOperation = 0x02,
        /// A local key, or the range or right asked of it, is wrong.
        LocalProtection = 0x04,
        /// The QP is in the error state.
        Flushed = 0x05,
        /// A window could not be bound, or a key registered or invalidated.
        WindowBind = 0x06,
        /// The responder's reply made no sense.
        BadResponse = 0x10,
        /// An incoming write with immediate data was refused.
        LocalAccess = 0x11,
        /// The responder found the request invalid.
        RemoteInvalidRequest = 0x12,
        /// The remote key, or the range or right asked of it, is wrong.
        RemoteAccess = 0x13,
        /// The responder failed for a reason of its own.
        RemoteOperation = 0x14,
        /// The responder did not answer.
        RetryExceeded = 0x15,
        /// The responder had no receive posted.
        RnrRetryExceeded = 0x16,
        /// The requester aborted the operation.
        RemoteAborted = 0x22,
    }
}

flags! {
    /// What the card found in a received Ethernet frame: [`Cqe::status`].
    PacketStatus: u32 {
        /// The frame check sequence is wrong.
        const BAD_FCS = 1 << 4;
        /// IPv4.
        const IPV4 = 1 << 22;
        /// A fragment of an IPv4 packet.
        const IPV4_FRAGMENT = 1 << 23;
        /// IPv6.
        const IPV6 = 1 << 24;
        /// TCP.
        const TCP = 1 << 26;
        /// UDP.
        const UDP = 1 << 27;
        /// The IP header is sound.
        const IP_OK = 1 << 28;
        /// The TCP or UDP checksum is right.
        const L4_OK = 1 << 2;
    }
}

layout! {
    /// A completion.
    Cqe[32] {
        /// [`Self::VLAN_PRESENT`] and the local QP number.
        0x00 => vlan_qpn: U32,
        /// Immediate data, the invalidated key, the RSS hash or the P_Key index.
        0x04 => immediate: U32,
        /// Bit 31 GRH present, bits 24..31 path bits, then the source QP (for XRC, the SRQ).
        0x08 => grh_path_rqpn: U32,
        /// The service level in the top bits, or the VLAN tag. See also [`Self::timestamp`].
        0x0c => sl_vid: U16,
        /// The source LID. On RoCE, this and `status` hold the source MAC.
        0x0e => slid: U16,
        /// [`PacketStatus`].
        0x10 => status: U32,
        /// The bytes received or read.
        0x14 => byte_count: U32,
        /// The low 16 bits of the WQE's index. For an SRQ, its slot.
        0x18 => wqe_index: U16,
        /// The packet's checksum. An error CQE has a vendor code and the [`Syndrome`] here.
        0x1a => checksum: U16,
        _reserved[1],
        /// See [`Self::timestamp`].
        0x1d => timestamp_low: U16,
        /// [`Self::OWNER`], [`Self::IS_SEND`] and the opcode. The card writes it last.
        0x1f => owner_opcode: u8,
    }
}

impl Cqe {
    /// In `owner_opcode`: set on odd laps of the ring, and in a ring that has not been used.
    pub const OWNER: u8 = 0x80;
    /// In `owner_opcode`: the completion is for the send queue.
    pub const IS_SEND: u8 = 0x40;
    /// In `owner_opcode`: the message was written into its receive WQE, over the scatter list.
    pub const IS_INLINE: u8 = 0x20;
    /// In `owner_opcode`: the opcode.
    pub const OPCODE_MASK: u8 = 0x1f;
    /// The opcode of a failed work request.
    pub const OPCODE_ERROR: u8 = 0x1e;
    /// The opcode of the last entry in a ring that a resize has replaced.
    pub const OPCODE_RESIZE: u8 = 0x16;
    /// In `vlan_qpn`: the packet came with an 802.1Q tag, which is in `sl_vid`.
    pub const VLAN_PRESENT: u32 = 1 << 29;

    /// The owner bit that entry number `index` has, once written, in a ring of `entries`.
    #[inline]
    pub const fn owner_at(index: u32, entries: u32) -> u8 {
        if index & entries == 0 { 0 } else { Self::OWNER }
    }

    /// The local QP number.
    #[inline]
    pub const fn qpn(&self) -> u32 {
        self.vlan_qpn.get() & MASK_24
    }

    /// Whether this completes a send WQE.
    #[inline]
    pub const fn is_send(&self) -> bool {
        self.owner_opcode & Self::IS_SEND != 0
    }

    /// A [`SendOpcode`](super::wqe::SendOpcode), a [`ReceiveOpcode`], [`Self::OPCODE_ERROR`] or
    /// [`Self::OPCODE_RESIZE`].
    #[inline]
    pub const fn opcode(&self) -> u8 {
        self.owner_opcode & Self::OPCODE_MASK
    }

    /// The card's 48-bit clock, on a CQ with timestamps. It displaces `sl_vid` and `slid`.
    #[inline]
    pub const fn timestamp(&self) -> u64 {
        let low = self.timestamp_low.get();
        let high = (self.sl_vid.get() as u32) << 16 | self.slid.get() as u32;
        // As in Linux: when the low part is 0, its carry has not reached the high part.
        (high.wrapping_add((low == 0) as u32) as u64) << 16 | low as u64
    }

    /// Sets [`Self::timestamp`].
    pub const fn set_timestamp(&mut self, clock: u64) {
        let high = (clock.wrapping_sub(1) >> 16) as u32;
        self.sl_vid = U16::new((high >> 16) as u16);
        self.slid = U16::new(high as u16);
        self.timestamp_low = U16::new(clock as u16);
    }
}

bit_fields! {
    Cqe {
        /// Whether the receive buffer starts with a valid GRH.
        has_grh, set_has_grh: bool = grh_path_rqpn[31..32];
        /// The low bits of the destination LID.
        path_bits, set_path_bits: u8 = grh_path_rqpn[24..31];
        /// The sender's QP number. For XRC, the SRQ that the receive came from.
        source_qpn, set_source_qpn: u32 = grh_path_rqpn[0..24];
        /// The InfiniBand service level. Ethernet keeps its priority in the top three bits.
        service_level, set_service_level: u8 = sl_vid[12..16];
        /// In an error CQE, the firmware's own code.
        vendor_syndrome, set_vendor_syndrome: u8 = checksum[8..16];
        /// In an error CQE, the [`Syndrome`].
        syndrome, set_syndrome: u8 = checksum[0..8];
        /// What the card found in an Ethernet frame.
        packet_status, set_packet_status: PacketStatus = status[0..32];
    }
}
