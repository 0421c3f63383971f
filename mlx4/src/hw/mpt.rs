//! Memory protection (MPT) and translation (MTT) entries.

use super::{U32, U64};

/// The most pages that one fast registration can list.
pub const MAX_FAST_REGISTER_PAGES: u32 = 511;

/// The form that a key has in [`Mpt::key`]. Its low bits are the entry's index, and the rest a
/// tag that changes when the entry is reused.
#[inline]
pub const fn key_to_index(key: u32) -> u32 {
    key.rotate_right(8)
}

/// The inverse of [`key_to_index`].
#[inline]
pub const fn index_to_key(index: u32) -> u32 {
    index.rotate_left(8)
}

flags! {
    /// What an [`Mpt`] is and allows.
    MptFlags: u32 {
        /// A region, not a window.
        const REGION = 1 << 8;
        /// Addresses are bus addresses, and there are no MTT entries.
        const PHYSICAL = 1 << 9;
        /// Local read, which every region must allow.
        const LOCAL_READ = 1 << 10;
        /// Local write.
        const LOCAL_WRITE = 1 << 11;
        /// Remote read.
        const REMOTE_READ = 1 << 12;
        /// Remote write.
        const REMOTE_WRITE = 1 << 13;
        /// Remote atomics.
        const ATOMIC = 1 << 14;
        /// Windows may be bound to the region.
        const BIND = 1 << 15;
        /// Linux sets this on every region.
        const MIO = 1 << 17;
    }

    /// What work requests may do to an [`Mpt`].
    KeyFlags: u32 {
        /// A peer's send may invalidate it.
        const REMOTE_INVALIDATE = 1 << 0;
        /// It may be invalidated.
        const INVALIDATE = 1 << 1;
        /// It may be fast-registered.
        const FAST_REGISTER = 1 << 3;
        /// A fast registration may grant remote rights.
        const REMOTE_ACCESS = 1 << 4;
    }
}

layout! {
    /// A region or a window.
    Mpt[0x40] {
        /// The status and the [`MptFlags`].
        0x00 => status_flags: U32,
        /// The QP of a type 2 window.
        0x04 => window_qp: U32,
        /// The key, as [`key_to_index`] gives it.
        0x08 => key: U32,
        /// The [`KeyFlags`] and the PD.
        0x0c => pd_flags: U32,
        /// The address of the first byte.
        0x10 => start: U64,
        /// The length.
        0x18 => length: U64,
        /// The region that a bound window lies in, as [`key_to_index`] gives it. 0 on input.
        0x20 => region_key: U32,
        /// How many windows are bound to this region. 0 on input.
        0x24 => window_count: U32,
        /// Whether `first_byte_offset` is used.
        0x28 => paging: U32,
        /// The byte offset in the MTT table of the first page's entry.
        0x2c => mtt_offset: U64,
        /// How many MTT entries a fast registration may fill.
        0x34 => mtt_count: U32,
        /// log2 of the page size.
        0x38 => page_shift: U32,
        /// Where `start` lies in the first page: 21 bits. Without it, the low bits of `start` say.
        0x3c => first_byte_offset: U32,
    }

    /// One page.
    Mtt[8] {
        /// The page's bus address and [`Self::PRESENT`].
        0x0 => word: U64,
    }
}

bit_fields! {
    Mpt {
        /// [`Self::SOFTWARE_OWNED`], [`Self::FREE`], or anything else for an entry in force.
        status, set_status: u8 = status_flags[28..32];
        /// What the entry is and allows.
        flags, set_flags: MptFlags = status_flags[0..28];
        /// The QP that a bound type 2 window belongs to.
        qpn, set_qpn: u32 = window_qp[8..32];
        /// Whether this is a type 2 window.
        is_type_2, set_is_type_2: bool = window_qp[7..8];
        /// What work requests may do to the entry.
        key_flags, set_key_flags: KeyFlags = pd_flags[24..32];
        /// The protection domain.
        pd, set_pd: u32 = pd_flags[0..24];
        /// Whether `first_byte_offset` is used.
        has_first_byte_offset, set_has_first_byte_offset: bool = paging[23..24];
    }
}

impl Mpt {
    /// The status of an entry that the card does not use. `Sw2HwMpt` clears it.
    pub const SOFTWARE_OWNED: u8 = 0xf;
    /// The status of an entry that waits for a fast registration, or for a type 2 bind.
    pub const FREE: u8 = 0x3;
    /// The status of an entry in force.
    pub const VALID: u8 = 0x0;
}

impl Mtt {
    /// The entry is valid.
    pub const PRESENT: u64 = 1;

    /// The entry for the page at `bus_address`.
    #[inline]
    pub const fn new(bus_address: u64) -> Self {
        Self { word: U64::new(bus_address | Self::PRESENT) }
    }

    /// The page's bus address, if the entry is valid.
    #[inline]
    pub const fn bus_address(&self) -> Option<u64> {
        let word = self.word.get();
        if word & Self::PRESENT == 0 { None } else { Some(word & !7) }
    }
}
