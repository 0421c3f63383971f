//! The transports, as types: a request that a transport lacks does not compile.

use uverbs::QpType;

/// The transport of a [`Qp`](super::Qp).
pub trait Transport: sealed::Sealed + Copy {
    /// The same, as a value.
    const TYPE: QpType;
}

/// A transport with one peer.
pub trait Connected: Transport {}

/// A connected transport that sends and writes.
pub trait Requester: Connected {}

/// One whose peer answers, so that it can also read, work atomically and invalidate.
pub trait Acknowledged: Requester {}

mod sealed {
    #[allow(unreachable_pub, reason = "it appears in a public trait, but must not be nameable")]
    pub trait Sealed {}
}

macro_rules! transports {
    ($($(#[$doc:meta])* $name:ident $(: $($class:ident),+)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name {}

        impl sealed::Sealed for $name {}

        impl Transport for $name {
            const TYPE: QpType = QpType::$name;
        }

        $($(impl $class for $name {})+)?
    )*};
}

transports! {
    /// Reliable connected (RC).
    Reliable: Connected, Requester, Acknowledged;
    /// Unreliable connected (UC): a message that meets no receive, or loses a packet, is dropped.
    Unreliable: Connected, Requester;
    /// Unreliable datagram (UD): messages of one packet, each to a [`Destination`](super::Destination).
    Datagram;
    /// The requesting end of an extended reliable connection (XRC). Each request names a shared
    /// receive queue of the peer's: see [`Sender::to`](super::Sender::to).
    XrcSend: Connected, Requester, Acknowledged;
    /// The answering end. It has no queues, and serves all those of its [`XrcDomain`](super::XrcDomain).
    XrcReceive: Connected;
}
