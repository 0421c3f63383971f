//! A cache's entries, and the order in which the idle ones were used.

use core::cell::Cell;
use core::ops::Range;

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use crate::Access;

/// An index into [`Entries`]. It is zero, or one that [`Entries::vacancy`] gave.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout)]
#[repr(transparent)]
pub(super) struct Id(pub(super) u32);

impl Id {
    /// The entry that ends every list. It serves no request.
    pub(super) const NONE: Self = Self(0);

    #[inline]
    pub(super) fn some(self) -> Option<Self> {
        (self != Self::NONE).then_some(self)
    }
}

/// What was asked of a cache.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub(super) start: u64,
    pub(super) len: u64,
    pub(super) access: Access,
}

impl Request {
    /// Whether peers can get at the registration, so that it must have not a byte or a right more.
    #[inline(always)]
    pub(super) fn is_exact(self) -> bool {
        !Access::LOCAL_WRITE.contains(self.access)
    }

    /// The [`Entry::offer`] of a registration that is made for it.
    #[inline(always)]
    pub(super) fn offer(self) -> u64 {
        u64::from(self.access.bits()) | if self.is_exact() { Entry::EXACT } else { Entry::LOCAL }
    }
}

/// One registration, in one cache line.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C, align(64))]
pub(super) struct Entry {
    pub(super) start: Cell<u64>,
    pub(super) len: Cell<u64>,
    /// Its rights, and [`LOCAL`](Self::LOCAL) or [`EXACT`](Self::EXACT). Zero unless it is indexed.
    pub(super) offer: Cell<u64>,
    /// Wide enough that forgotten uses cannot wrap it.
    pub(super) uses: Cell<u64>,
    pub(super) lkey: Cell<u32>,
    pub(super) rkey: Cell<u32>,
    older: Cell<Id>,
    newer: Cell<Id>,
    /// In its bucket of the index, or among the vacant entries.
    pub(super) next: Cell<Id>,
    pub(super) handle: Cell<u32>,
    /// Its fork mark, or zero.
    pub(super) mark: Cell<u32>,
    /// One more than the context's slot that has taken the registration over, or zero.
    pub(super) slot: Cell<u32>,
}

impl Entry {
    /// It serves any part of its range, with any of its rights.
    const LOCAL: u64 = 1 << 32;
    /// It serves only the request that it was made for.
    const EXACT: u64 = 1 << 33;

    #[inline(always)]
    pub(super) fn serves(&self, request: Request) -> bool {
        let (offer, wanted) = (self.offer.get(), request.offer());
        let skipped = request.start.wrapping_sub(self.start.get());
        if request.is_exact() {
            return offer == wanted && skipped == 0 && self.len.get() == request.len;
        }
        // A length of zero wraps, and so is served by nothing.
        let room = self.len.get().checked_sub(skipped);
        offer & wanted == wanted && room.is_some_and(|room| request.len.wrapping_sub(1) < room)
    }

    #[inline]
    pub(super) fn range(&self) -> Range<u64> {
        self.start.get()..self.start.get() + self.len.get()
    }

    pub(super) fn access(&self) -> Access {
        Access::from_bits_truncate(self.offer.get() as u32)
    }

    #[inline]
    pub(super) fn is_local(&self) -> bool {
        self.offer.get() & Self::LOCAL != 0
    }

    #[inline(always)]
    pub(super) fn is_indexed(&self) -> bool {
        self.offer.get() != 0
    }
}

/// The entries. Those with no uses form a ring through [`Id::NONE`], from the oldest to the newest.
pub(super) struct Entries<'s> {
    all: &'s [Entry],
    vacant: Cell<Id>,
}

impl<'s> Entries<'s> {
    /// # Safety
    ///
    /// `all` is zeroed and not empty. Every id that the result is given is one of its own.
    pub(super) unsafe fn new(all: &'s [Entry]) -> Self {
        let entries = Self { all, vacant: Cell::new(Id::NONE) };
        entries.ids().rev().for_each(|id| entries.vacate(id));
        entries
    }

    pub(super) fn ids(&self) -> impl DoubleEndedIterator<Item = Id> + ExactSizeIterator + use<> {
        (1..self.all.len() as u32).map(Id)
    }

    #[inline(always)]
    pub(super) fn get(&self, id: Id) -> &'s Entry {
        // SAFETY: the contract of `new`.
        unsafe { self.all.get_unchecked(id.0 as usize) }
    }

    /// The entry that [`occupy`](Self::occupy) takes next.
    #[inline]
    pub(super) fn vacancy(&self) -> Option<Id> {
        self.vacant.get().some()
    }

    #[inline]
    pub(super) fn occupy(&self, vacancy: Id) -> &'s Entry {
        self.vacant.set(self.get(vacancy).next.get());
        self.get(vacancy)
    }

    #[inline]
    pub(super) fn vacate(&self, id: Id) {
        self.get(id).len.set(0);
        self.get(id).next.set(self.vacant.replace(id));
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<Id> {
        self.get(Id::NONE).newer.get().some()
    }

    #[inline(always)]
    pub(super) fn link_newest(&self, id: Id) {
        let older = self.get(Id::NONE).older.replace(id);
        self.get(older).newer.set(id);
        self.get(id).older.set(older);
        self.get(id).newer.set(Id::NONE);
    }

    #[inline(always)]
    pub(super) fn unlink(&self, entry: &Entry) {
        let (older, newer) = (entry.older.get(), entry.newer.get());
        self.get(older).newer.set(newer);
        self.get(newer).older.set(older);
    }
}
