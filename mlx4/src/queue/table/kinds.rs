//! What a slot can hold, and the handle that names each kind.

use crate::queue::cq::CompletionQueue;
use crate::queue::handle::Handle;
use crate::queue::multicast::{Membership, MembershipId};
use crate::queue::pair::QueuePair;
use crate::queue::srq::SharedQueue;
use crate::queue::xrc::Domain;
use crate::queue::{Cq, QpId, Srq, XrcDomain};

/// The low bits of a generation tell the kind of its handle, or are zero in a vacant slot. So a slot
/// whose generation matches a handle holds a value of that kind.
pub(super) const KINDS: u32 = 8;

/// A handle, and what it names.
pub(in crate::queue) trait Key: Copy {
    type Value;

    /// The only way to make one, so that it has its kind.
    fn new(handle: Handle) -> Self;
    fn handle(self) -> Handle;
    fn wrap(value: Self::Value) -> Queue;
    fn unwrap(queue: Queue) -> Option<Self::Value>;
    fn view(queue: &Queue) -> Option<&Self::Value>;
    fn view_mut(queue: &mut Queue) -> Option<&mut Self::Value>;
}

macro_rules! contents {
    ($($key:ident => $value:ident = $kind:literal,)*) => {
        #[allow(clippy::large_enum_variant, reason = "there is no heap to box a variant in")]
        #[repr(u8)]
        pub(in crate::queue) enum Queue {
            Vacant,
            $($value($value),)*
        }

        $(impl Key for $key {
            type Value = $value;

            #[inline(always)]
            fn new(mut handle: Handle) -> Self {
                handle.generation = handle.generation & !(KINDS - 1) | $kind;
                Self(handle)
            }

            #[inline(always)]
            fn handle(self) -> Handle {
                self.0
            }

            fn wrap(value: $value) -> Queue {
                Queue::$value(value)
            }

            fn unwrap(queue: Queue) -> Option<$value> {
                if let Queue::$value(value) = queue { Some(value) } else { None }
            }

            #[inline(always)]
            fn view(queue: &Queue) -> Option<&$value> {
                if let Queue::$value(value) = queue { Some(value) } else { None }
            }

            #[inline(always)]
            fn view_mut(queue: &mut Queue) -> Option<&mut $value> {
                if let Queue::$value(value) = queue { Some(value) } else { None }
            }
        })*
    };
}

contents! {
    Cq => CompletionQueue = 1,
    QpId => QueuePair = 2,
    Srq => SharedQueue = 3,
    XrcDomain => Domain = 4,
    MembershipId => Membership = 5,
}
