//! The card on the PCI bus, and the registers at fixed offsets in BAR 0.
//!
//! Registers are 32 bits wide and big-endian. [`QueryFw`](super::firmware::QueryFw) locates the
//! others.

use super::{U16, U32, U64};

/// The PCI vendor id.
pub const VENDOR_MELLANOX: u16 = 0x15b3;
/// The PCI device id of a ConnectX-3.
pub const DEVICE_CONNECTX3: u16 = 0x1003;
/// The PCI device id of a ConnectX-3's, or a ConnectX-3 Pro's, virtual function.
pub const DEVICE_CONNECTX3_VF: u16 = 0x1004;
/// The PCI device id of a ConnectX-3 Pro.
pub const DEVICE_CONNECTX3_PRO: u16 = 0x1007;

/// The BAR with the registers below.
pub const REGISTER_BAR: u8 = 0;
/// The BAR with the UAR and BlueFlame pages.
pub const UAR_BAR: u8 = 2;

/// The [`Hcr`].
pub const HCR: usize = 0x8_0680;
/// Reading 0 here claims the card. Writing 0 releases it.
pub const OWNERSHIP: usize = 0x8_069c;
/// Writing [`RESET_VALUE`] here resets the card, its PCI header included.
pub const RESET: usize = 0xf_0010;
/// See [`RESET`].
pub const RESET_VALUE: u32 = 1;
/// Reading 0 here locks out flash updates until the reset.
pub const SEMAPHORE: usize = 0xf_03fc;

layout! {
    /// The command register. Write it one word at a time, `control` last.
    Hcr[0x1c] {
        /// The input mailbox's bus address, or an immediate value.
        0x00 => input: U64,
        /// Usually the index of the object that the command is about.
        0x08 => input_modifier: U32,
        /// The output mailbox's bus address, or where an immediate result appears.
        0x0c => output: U64,
        /// Comes back in the command's completion event.
        0x14 => token: U16,
        _reserved[2],
        /// The status, the handshake bits and the opcode.
        0x18 => control: U32,
    }
}

bit_fields! {
    Hcr {
        /// The [`Status`](super::command::Status), once `go` is clear.
        status, set_status: u8 = control[24..32];
        /// Set by the driver to start a command, and cleared by the card.
        go, set_go: bool = control[23..24];
        /// Report completion through an event queue.
        event, set_event: bool = control[22..23];
        /// Set in the first command after a reset, and flipped in each one after it.
        toggle, set_toggle: bool = control[21..22];
        /// Picks a variant of the command.
        opcode_modifier, set_opcode_modifier: u8 = control[12..16];
        /// The [`Opcode`](super::command::Opcode).
        opcode, set_opcode: u16 = control[0..12];
    }
}
