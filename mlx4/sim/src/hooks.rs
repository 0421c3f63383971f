//! Watching firmware commands, and interfering with them.

use mlx4::hw::command::{Command, Status};
use mlx4::native::Verdict;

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
