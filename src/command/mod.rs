//! Commands as types: which reply each has, how it is framed, and how a backend reads it back.
//!
//! A command goes from `execute` to `encode` on the caller's side of the seam, and to [`decode`] on
//! the backend's.

pub mod decode;
mod encode;
mod execute;

use core::fmt;

pub(crate) use encode::Channel;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::abi::{self, COMMAND_FLAG_EXTENDED};
use crate::show::Show;

/// Data that is nothing but its bytes.
pub trait Plain: FromBytes + IntoBytes + Immutable + Copy + Send + Sync {}

impl<T: FromBytes + IntoBytes + Immutable + Copy + Send + Sync> Plain for T {}

/// The provider-neutral request of a command.
pub trait Command: Plain + sealed::Sealed {
    /// Which command it is.
    const VERB: Verb;
    /// The provider-neutral reply.
    type Reply: Plain;
}

/// A command that carries no provider-private data.
pub trait Neutral: Command {}

/// Declares the private data that a provider's kernel driver adds to command `C`; `()` for none.
///
/// The library makes the buffers from these types, so no caller can pass a short one.
///
/// # Safety
///
/// Kernel drivers copy private data without looking at the buffer's length. Each type is at least
/// as large as what the driver copies.
pub unsafe trait Private<C: Command> {
    /// What follows the request.
    type Request: Plain;
    /// What follows the reply. Bytes that the driver does not write are zero.
    type Reply: Plain;
}

// SAFETY: no kernel driver copies more for a re-registration than for a registration.
unsafe impl<P: Private<abi::RegMr>> Private<abi::ReregMr> for P {
    type Request = P::Request;
    type Reply = P::Reply;
}

/// The private request of provider `P` for command `C`.
pub type PrivateRequest<P, C> = <P as Private<C>>::Request;

/// The private reply of provider `P` to command `C`.
pub type PrivateReply<P, C> = <P as Private<C>>::Reply;

/// What the `QUERY_MR` method, which has no `write` form, tells about a region.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout,
)]
#[repr(C)]
pub struct QueryMrReply {
    /// The key for local requests.
    pub lkey: u32,
    /// The key for peers.
    pub rkey: u32,
    /// The size in bytes.
    pub length: u64,
    /// The address that the card knows the first byte by.
    pub iova: u64,
}

/// The output attributes of `QUERY_MR` and their sizes, in the order of [`QueryMrReply`].
const QUERY_MR_OUTPUTS: [(u16, usize); 4] = [
    (abi::ATTR_QUERY_MR_RESP_LKEY, size_of::<u32>()),
    (abi::ATTR_QUERY_MR_RESP_RKEY, size_of::<u32>()),
    (abi::ATTR_QUERY_MR_RESP_LENGTH, size_of::<u64>()),
    (abi::ATTR_QUERY_MR_RESP_IOVA, size_of::<u64>()),
];

/// What the framing needs to know about a command.
#[derive(Clone, Copy)]
struct Shape {
    number: u32,
    request_len: usize,
    reply_len: usize,
    has_private: bool,
}

impl Shape {
    #[inline]
    const fn is_extended(self) -> bool {
        self.number & COMMAND_FLAG_EXTENDED != 0
    }

    /// The bytes of the reply pointer that lead the request. An extended command has it in its header.
    #[inline]
    const fn pointer_len(self) -> usize {
        if self.reply_len == 0 || self.is_extended() { 0 } else { size_of::<u64>() }
    }
}

fn filled<T: Plain>(fill: &dyn Fn(&mut [u8])) -> T {
    let mut value = T::new_zeroed();
    fill(value.as_mut_bytes());
    value
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! commands {
    (@has_private) => { false };
    (@has_private Private) => { true };
    (@neutral $name:ident) => { impl Neutral for abi::$name {} };
    (@neutral $name:ident Private) => {};
    ($($name:ident = $number:expr, $text:literal => $reply:ty $(, $private:ident)?;)*) => {
        /// The name of a command.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Verb { $($name,)* QueryMr }

        /// The provider-neutral request of any command.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Request { $($name(abi::$name),)* QueryMr { mr_handle: u32 } }

        /// The provider-neutral reply to any command.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Reply { $($name($reply),)* QueryMr(QueryMrReply) }

        impl Reply {
            /// The reply to `verb` whose bytes `fill` provides.
            fn read(verb: Verb, fill: &dyn Fn(&mut [u8])) -> Self {
                match verb {
                    $(Verb::$name => Self::$name(filled(fill)),)*
                    Verb::QueryMr => Self::QueryMr(filled(fill)),
                }
            }
        }

        /// Its fields that are not zero, after a space. Nothing for a command that has no reply.
        impl fmt::Display for Reply {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let reply: &dyn Show = match self {
                    $(Self::$name(reply) => reply,)*
                    Self::QueryMr(reply) => reply,
                };
                f.write_str(if size_of_val(reply) == 0 { "" } else { " " })?;
                reply.show(f)
            }
        }

        /// Its verb, and its fields that are not zero.
        impl fmt::Display for Request {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{} ", self.verb())?;
                match self {
                    $(Self::$name(request) => request.show(f),)*
                    Self::QueryMr { mr_handle } => write!(f, "{{mr_handle={mr_handle:#x}}}"),
                }
            }
        }

        $(
            impl sealed::Sealed for abi::$name {}
            impl Command for abi::$name {
                const VERB: Verb = Verb::$name;
                type Reply = $reply;
            }
            commands!(@neutral $name $($private)?);
        )*

        impl Verb {
            /// Every verb that has a `write` form.
            pub const NUMBERED: &[Self] = &[$(Self::$name),*];

            #[inline]
            const fn shape(self) -> Option<Shape> {
                match self {
                    $(Self::$name => Some(Shape {
                        number: $number,
                        request_len: size_of::<abi::$name>(),
                        reply_len: size_of::<$reply>(),
                        has_private: commands!(@has_private $($private)?),
                    }),)*
                    Self::QueryMr => None,
                }
            }

            /// The kernel's name for it, in lower case.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$name => $text,)* Self::QueryMr => "query_mr" }
            }
        }

        impl Request {
            /// Which command it is.
            pub const fn verb(&self) -> Verb {
                match self { $(Self::$name(_) => Verb::$name,)* Self::QueryMr { .. } => Verb::QueryMr }
            }

            fn parse(verb: Verb, bytes: &[u8]) -> Option<Self> {
                match verb {
                    $(Verb::$name => FromBytes::read_from_bytes(bytes).ok().map(Self::$name),)*
                    Verb::QueryMr => None,
                }
            }
        }
    };
}

commands! {
    GetContext = 0, "get_context" => abi::GetContextReply, Private;
    QueryDevice = 1, "query_device" => abi::QueryDeviceReply;
    QueryPort = 2, "query_port" => abi::QueryPortReply;
    AllocPd = 3, "alloc_pd" => abi::AllocPdReply, Private;
    DeallocPd = 4, "dealloc_pd" => ();
    RegMr = 9, "reg_mr" => abi::RegMrReply, Private;
    ReregMr = 11, "rereg_mr" => abi::ReregMrReply, Private;
    DeregMr = 13, "dereg_mr" => ();
    AllocMw = 14, "alloc_mw" => abi::AllocMwReply;
    DeallocMw = 16, "dealloc_mw" => ();
    CreateCompChannel = 17, "create_comp_channel" => abi::CreateCompChannelReply;
    CreateCq = 18, "create_cq" => abi::CreateCqReply, Private;
    ResizeCq = 19, "resize_cq" => abi::ResizeCqReply, Private;
    DestroyCq = 20, "destroy_cq" => abi::DestroyCqReply;
    CreateQp = 24, "create_qp" => abi::CreateQpReply, Private;
    QueryQp = 25, "query_qp" => abi::QueryQpReply;
    ModifyQp = 26, "modify_qp" => ();
    DestroyQp = 27, "destroy_qp" => abi::DestroyQpReply;
    AttachMcast = 30, "attach_mcast" => ();
    DetachMcast = 31, "detach_mcast" => ();
    CreateSrq = 32, "create_srq" => abi::CreateSrqReply, Private;
    ModifySrq = 33, "modify_srq" => ();
    QuerySrq = 34, "query_srq" => abi::QuerySrqReply;
    DestroySrq = 35, "destroy_srq" => abi::DestroySrqReply;
    OpenXrcd = 37, "open_xrcd" => abi::OpenXrcdReply;
    CloseXrcd = 38, "close_xrcd" => ();
    CreateXsrq = 39, "create_xsrq" => abi::CreateSrqReply, Private;
    OpenQp = 40, "open_qp" => abi::CreateQpReply;
    QueryDeviceEx = COMMAND_FLAG_EXTENDED | 1, "ex_query_device" => abi::QueryDeviceExReply, Private;
    CreateCqEx = COMMAND_FLAG_EXTENDED | 18, "ex_create_cq" => abi::CreateCqExReply, Private;
    CreateQpEx = COMMAND_FLAG_EXTENDED | 24, "ex_create_qp" => abi::CreateQpExReply, Private;
    CreateFlow = COMMAND_FLAG_EXTENDED | 50, "create_flow" => abi::CreateFlowReply;
    DestroyFlow = COMMAND_FLAG_EXTENDED | 51, "destroy_flow" => ();
    CreateWq = COMMAND_FLAG_EXTENDED | 52, "create_wq" => abi::CreateWqReply, Private;
    ModifyWq = COMMAND_FLAG_EXTENDED | 53, "modify_wq" => (), Private;
    DestroyWq = COMMAND_FLAG_EXTENDED | 54, "destroy_wq" => abi::DestroyWqReply;
    CreateTable = COMMAND_FLAG_EXTENDED | 55, "create_rwq_ind_tbl" => abi::CreateTableReply;
    DestroyTable = COMMAND_FLAG_EXTENDED | 56, "destroy_rwq_ind_tbl" => ();
    ModifyCq = COMMAND_FLAG_EXTENDED | 57, "ex_modify_cq" => ();
}

impl Verb {
    /// Its number in `write` framing, with the flag of an extended command.
    #[inline]
    pub fn number(self) -> Option<u32> {
        self.shape().map(|shape| shape.number)
    }

    /// The sizes of its provider-neutral request and reply in `write` framing.
    pub fn sizes(self) -> Option<(usize, usize)> {
        self.shape().map(|shape| (shape.request_len, shape.reply_len))
    }

    /// Whether its request goes on with a list, whose length the request gives.
    const fn has_tail(self) -> bool {
        matches!(self, Self::CreateFlow | Self::CreateTable)
    }
}

impl fmt::Display for Verb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
