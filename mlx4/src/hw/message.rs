//! A firmware command and its reply as values, and as text.

use core::fmt;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::caps::DeviceCaps;
use super::command::{Opcode, Status};
use super::cq::CqContext;
use super::eq::EqContext;
use super::firmware::QueryFw;
use super::icm::InitHca;
use super::mad::Smp;
use super::mpt::Mpt;
use super::port::QueryPort;
use super::qp::QpMailbox;
use super::srq::SrqContext;

/// A firmware command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command<'a, O = Opcode> {
    /// What to do.
    pub opcode: O,
    /// Which variant of it.
    pub opcode_modifier: u8,
    /// Usually the object's index or the port's number.
    pub input_modifier: u32,
    /// The immediate input. On the card's side, the bus address of the mailbox if there is one.
    pub input: u64,
    /// The start of the input mailbox, the rest of which is zeros. Empty if there is none.
    pub mailbox: &'a [u8],
}

impl<'a, O> Command<'a, O> {
    /// A command with no other input.
    pub fn new(opcode: O, input_modifier: u32) -> Self {
        Self { opcode, opcode_modifier: 0, input_modifier, input: 0, mailbox: &[] }
    }

    /// Sets the opcode modifier.
    #[must_use]
    pub fn variant(self, opcode_modifier: u8) -> Self {
        Self { opcode_modifier, ..self }
    }

    /// Sets the immediate input.
    #[must_use]
    pub fn immediate(self, input: u64) -> Self {
        Self { input, ..self }
    }

    /// Sets the input mailbox.
    #[must_use]
    pub fn mailbox(self, input: &'a (impl IntoBytes + Immutable + ?Sized)) -> Self {
        Self { mailbox: input.as_bytes(), ..self }
    }

    /// The input mailbox as one of the layouts in [`hw`](super).
    ///
    /// # Errors
    ///
    /// [`Status::BadParameter`] if it is too short.
    pub fn layout<T: FromBytes>(&self) -> Result<T, Status> {
        T::read_from_prefix(self.mailbox).map(|(layout, _)| layout).or(Err(Status::BadParameter))
    }

    pub(crate) fn with_opcode<N>(&self, opcode: N) -> Command<'a, N> {
        let Self { opcode_modifier, input_modifier, input, mailbox, .. } = *self;
        Command { opcode, opcode_modifier, input_modifier, input, mailbox }
    }

    pub(crate) fn numbered(self) -> Command<'a, u16>
    where
        O: Into<u16> + Copy,
    {
        self.with_opcode(self.opcode.into())
    }
}

impl From<Opcode> for u16 {
    fn from(opcode: Opcode) -> Self {
        opcode as Self
    }
}

impl fmt::Display for Command<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {:#x}", self.opcode, self.input_modifier)?;
        if self.opcode_modifier != 0 {
            write!(f, " variant {}", self.opcode_modifier)?;
        }
        show_parameter(f, self.opcode, self.input, self.mailbox)
    }
}

/// The answer to a command that succeeded.
#[derive(Debug, PartialEq, Eq)]
pub struct Reply<'a> {
    /// The immediate result, for a command that has one.
    pub immediate: u64,
    /// As much of the output mailbox as was asked for.
    pub mailbox: &'a mut [u8],
}

impl Reply<'_> {
    /// The text of this reply to `command`. It starts with a space, unless it is empty.
    pub fn to(&self, command: &Command<'_>) -> impl fmt::Display {
        let opcode = command.opcode;
        fmt::from_fn(move |f| show_parameter(f, opcode, self.immediate, self.mailbox))
    }
}

/// A command's input or output: an immediate, or else a mailbox, which has one layout both ways.
fn show_parameter(
    f: &mut fmt::Formatter<'_>,
    opcode: Opcode,
    immediate: u64,
    mailbox: &[u8],
) -> fmt::Result {
    use Opcode::*;
    if mailbox.is_empty() {
        return if immediate == 0 { Ok(()) } else { write!(f, " immediate {immediate:#x}") };
    }
    let show = match opcode {
        QueryDevCap => show_as::<DeviceCaps>,
        QueryFw => show_as::<self::QueryFw>,
        InitHca | QueryHca => show_as::<self::InitHca>,
        QueryPort => show_as::<self::QueryPort>,
        MadIfc => show_as::<Smp>,
        Sw2HwMpt | QueryMpt | Hw2SwMpt => show_as::<Mpt>,
        Sw2HwEq | QueryEq | Hw2SwEq => show_as::<EqContext>,
        Sw2HwCq | QueryCq | Hw2SwCq | ModifyCq => show_as::<CqContext>,
        Sw2HwSrq | QuerySrq | Hw2SwSrq => show_as::<SrqContext>,
        Rst2InitQp | Init2InitQp | Init2RtrQp | Rtr2RtsQp | Rts2RtsQp | SqErr2RtsQp | Rts2SqdQp
        | Sqd2SqdQp | Sqd2RtsQp | ToErrorQp | QueryQp => show_as::<QpMailbox>,
        _ => show_size,
    };
    show(f, mailbox)
}

fn show_as<T: FromBytes + fmt::Display>(f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    match T::read_from_prefix(bytes) {
        Ok((layout, _)) => write!(f, " {layout}"),
        Err(_) => show_size(f, bytes),
    }
}

fn show_size(f: &mut fmt::Formatter<'_>, bytes: &[u8]) -> fmt::Result {
    write!(f, " ({} bytes)", bytes.len())
}
