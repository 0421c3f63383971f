//! A cache's entries, and the order in which they were last released.

use core::cell::Cell;
use core::num::NonZeroU32;
use core::ops::Range;

use zerocopy::{FromBytes, IntoBytes, KnownLayout};

use crate::Access;
use crate::sys::ForkMark;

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
    pub(super) handle: Cell<u32>,
    pub(super) lkey: Cell<u32>,
    pub(super) rkey: Cell<u32>,
    /// Where the index has filed it.
    pub(super) level: Cell<u32>,
    pub(super) bucket: Cell<u32>,
    /// In its bucket of the index, or among the vacant entries.
    pub(super) next: Cell<Id>,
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

    #[inline]
    pub(super) fn overlaps(&self, range: &Range<u64>) -> bool {
        self.range().start < range.end && range.start < self.range().end
    }

    #[inline]
    pub(super) fn fork_mark(&self) -> Option<ForkMark> {
        NonZeroU32::new(self.mark.get()).map(ForkMark)
    }

    pub(super) fn access(&self) -> Access {
        Access::from_bits_truncate(self.offer.get() as u32)
    }

    /// Whether a larger entry could stand in for it.
    #[inline]
    pub(super) fn is_spare(&self) -> bool {
        self.offer.get() & Self::LOCAL != 0 && self.uses.get() == 0
    }

    #[inline(always)]
    pub(super) fn is_indexed(&self) -> bool {
        self.offer.get() != 0
    }
}

/// An entry's neighbours in age. A hit writes those of two other entries, so they lie apart from
/// the entries, in a table that is small enough to stay near the CPU.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Links {
    older: Cell<Id>,
    newer: Cell<Id>,
}

/// The entries. Those that are occupied form a ring through [`Id::NONE`], from the oldest to the newest.
pub(super) struct Entries<'s> {
    all: &'s [Entry],
    ring: Ring<'s>,
    vacant: Cell<Id>,
}

impl<'s> Entries<'s> {
    /// # Safety
    ///
    /// The tables are zeroed, equally long and not empty. Every id that the result is given is one of its own.
    pub(super) unsafe fn new(all: &'s [Entry], links: &'s [Links]) -> Self {
        let entries = Self { all, ring: Ring(links), vacant: Cell::new(Id::NONE) };
        entries.ids().rev().for_each(|id| entries.get(id).next.set(entries.vacant.replace(id)));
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

    /// Takes it, as the newest.
    #[inline]
    pub(super) fn occupy(&self, vacancy: Id) -> &'s Entry {
        self.vacant.set(self.get(vacancy).next.get());
        self.ring.link_newest(vacancy);
        self.get(vacancy)
    }

    #[inline]
    pub(super) fn vacate(&self, id: Id) {
        self.ring.unlink(id);
        self.get(id).len.set(0);
        self.get(id).next.set(self.vacant.replace(id));
    }

    #[inline]
    pub(super) fn oldest(&self) -> Option<Id> {
        self.ring.links(Id::NONE).newer.get().some()
    }

    /// Makes an occupied entry the newest.
    #[inline(always)]
    pub(super) fn renew(&self, id: Id) {
        let ring = self.ring;
        ring.unlink(id);
        ring.link_newest(id);
    }
}

/// Copied, so that its address stays in a register while links are written.
#[derive(Clone, Copy)]
struct Ring<'s>(&'s [Links]);

impl<'s> Ring<'s> {
    #[inline(always)]
    fn links(self, id: Id) -> &'s Links {
        // SAFETY: the contract of `Entries::new`.
        unsafe { self.0.get_unchecked(id.0 as usize) }
    }

    #[inline(always)]
    fn link_newest(self, id: Id) {
        let older = self.links(Id::NONE).older.replace(id);
        self.links(older).newer.set(id);
        self.links(id).older.set(older);
        self.links(id).newer.set(Id::NONE);
    }

    #[inline(always)]
    fn unlink(self, id: Id) {
        let (older, newer) = (self.links(id).older.get(), self.links(id).newer.get());
        self.links(older).newer.set(newer);
        self.links(newer).older.set(older);
    }
}
