//! Watching firmware commands, and interfering with them.

use mlx4::hw::command::{Opcode, Status};

/// A firmware command as the driver posted it.
#[derive(Clone, Copy, Debug)]
pub struct Command<'a> {
    /// What to do.
    pub opcode: Opcode,
    /// Which variant of it.
    pub opcode_modifier: u8,
    /// Usually the object's index or the port's number.
    pub input_modifier: u32,
    /// The immediate input, or the input mailbox's bus address.
    pub input: u64,
    /// The part of the input mailbox that the command reads. Empty if it has none.
    pub mailbox: &'a [u8],
}

/// What the firmware should do with a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Carry it out.
    Run,
    /// Do nothing, and answer with this status.
    Fail(Status),
    /// Do nothing, and never answer. Only a reset frees the command register.
    Hang,
}

/// The firmware's answer to a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// How the command ended.
    pub status: Status,
    /// The immediate result, for a command that has one.
    pub immediate: Option<u64>,
    /// What goes into the output mailbox. Empty if the command has none.
    pub mailbox: Vec<u8>,
}

type CommandHook = Box<dyn FnMut(&Command) -> Verdict + Send>;
type ReplyHook = Box<dyn FnMut(&Command, &mut Reply) + Send>;

#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) command: Option<CommandHook>,
    pub(crate) reply: Option<ReplyHook>,
}
