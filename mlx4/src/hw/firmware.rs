//! What the firmware says about itself and the board.

use super::{U16, U32, U64};

/// The command interface that these layouts describe.
pub const COMMAND_INTERFACE_REVISION: u16 = 3;

layout! {
    /// The output of `QueryFw`.
    QueryFw[0x100] {
        /// The size of the firmware area, in ICM pages.
        0x00 => area_pages: U16,
        /// The first part of the version.
        0x02 => major: U16,
        /// The third part of the version.
        0x04 => subminor: U16,
        /// The second part of the version.
        0x06 => minor: U16,
        _reserved0[2],
        /// See [`COMMAND_INTERFACE_REVISION`].
        0x0a => command_revision: U16,
        _reserved1[3],
        /// log2 of how many commands may be outstanding.
        0x0f => log_max_commands: u8,
        _reserved2[16],
        /// The register that clears a legacy interrupt, in the BAR that the next byte names.
        0x20 => clear_interrupt_offset: U64,
        _reserved3[8],
        /// The catastrophic error buffer. Its first word is 0 while the card is healthy.
        0x30 => error_buffer_offset: U64,
        /// Its size in words.
        0x38 => error_buffer_words: U32,
        /// Its BAR, halved, in the top two bits.
        0x3c => error_buffer_bar: u8,
        _reserved4[19],
        /// The free-running 64-bit clock.
        0x50 => clock_offset: U64,
        /// Its BAR, halved, in the top two bits.
        0x58 => clock_bar: u8,
        _reserved5[167],
    }

    /// The input of `ModStatCfg`.
    StaticConfig[0x100] {
        _reserved0[2],
        /// 1 to take `log_pages`.
        0x02 => change_page_size: u8,
        /// log2 of the page size that the firmware's figures assume, less 12.
        0x03 => log_pages: u8,
        _reserved1[252],
    }

    /// The output of `QueryFunc`: one function's share of the system's EQs.
    QueryFunc[0x100] {
        _reserved0[4],
        /// How many of them the firmware keeps.
        0x04 => reserved_eqs: U16,
        /// How many there are.
        0x06 => max_eqs: U16,
        _reserved1[3],
        /// How many UARs the firmware keeps, in the low four bits.
        0x0b => reserved_uars: u8,
        _reserved2[244],
    }

    /// The output of `QueryAdapter`.
    QueryAdapter[0x100] {
        _reserved[240],
        /// The board's name, with the bytes of each word reversed.
        0xf0 => board_id: [u8; 16],
    }
}

/// The BAR that one of [`QueryFw`]'s `_bar` fields names.
pub const fn bar_index(field: u8) -> u8 {
    (field >> 6) * 2
}
