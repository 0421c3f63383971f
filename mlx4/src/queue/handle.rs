//! The names of an owner's queues. Each holds a slot's index, and which use of the slot it means.

use core::fmt;
use core::marker::PhantomData;

use uverbs::Subject;

use super::table::Key;
use super::{QueueSlot, Reliable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Handle {
    /// Of its slot, in bytes, so that a lookup need not multiply.
    offset: u32,
    pub(super) generation: u32,
}

const SLOT: u32 = size_of::<QueueSlot>() as u32;

impl Handle {
    #[inline(always)]
    pub(super) const fn new(index: u32, generation: u32) -> Self {
        Self { offset: index.saturating_mul(SLOT), generation }
    }

    #[inline(always)]
    pub(super) fn index(self) -> u32 {
        self.offset / SLOT
    }

    /// Where a slot starts, or else more than any table has.
    #[inline(always)]
    pub(super) fn offset(self) -> usize {
        self.offset as usize
    }

    /// What the queue's events name it by.
    pub(super) fn tag(self) -> u64 {
        u64::from(self.generation) << u32::BITS | u64::from(self.index())
    }

    pub(super) fn from_tag(tag: u64) -> Self {
        Self::new(tag as u32, (tag >> u32::BITS) as u32)
    }
}

macro_rules! handles {
    ($($name:ident: $what:literal $(, $subject:ident)?;)*) => {$(
        #[doc = concat!("Names ", $what, " to its [`Queues`](super::Queues).")]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub struct $name(pub(super) Handle);

        $(impl $name {
            /// The queue that an event is about, if it is about one of this kind.
            pub fn of(subject: Subject) -> Option<Self> {
                let Subject::$subject(tag) = subject else { return None };
                Some(Key::new(Handle::from_tag(tag)))
            }
        })?
    )*};
}

handles! {
    Cq: "a completion queue", Cq;
    QpId: "a queue pair of any transport", Qp;
    Srq: "a shared receive queue", Srq;
    XrcDomain: "an XRC domain";
}

impl QpId {
    /// What a completion names when the card named a queue pair that its owner does not have.
    pub(super) const NONE: Self = Self(Handle::new(u32::MAX, 0));

    /// The index of its slot, by which a caller can keep its own state in an array.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.index() as usize
    }
}

/// Names a queue pair of transport `T` to its [`Queues`](super::Queues).
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Qp<T = Reliable>(QpId, PhantomData<T>);

impl<T> Qp<T> {
    pub(super) fn new(id: QpId) -> Self {
        Self(id, PhantomData)
    }

    /// The same handle without its transport, as completions give it.
    #[inline(always)]
    pub fn id(self) -> QpId {
        self.0
    }
}

impl<T> From<Qp<T>> for QpId {
    #[inline(always)]
    fn from(qp: Qp<T>) -> Self {
        qp.0
    }
}

impl<T> fmt::Debug for Qp<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
