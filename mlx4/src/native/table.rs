//! The objects of every file, in the caller's slots.
//!
//! Each kind of object has its own stretch of slots. A slot's index is the object's handle, and its
//! place in the stretch gives the number that the card knows the object by. Freed slots queue up
//! behind the others, so no number comes back sooner than it must.

use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;

use uverbs::{Errno, Fault};

use super::Profile;
use super::inbox::Mail;
use super::list::{Field, Link, List, NONE};
use super::mtt::{Extent, MttAllocator, Run};
use super::verbs::{
    Block, Cq, Domain, FastRegion, Flow, Membership, Qp, Reference, Region, Spreader, Srq, Wq,
};

/// Among the file's objects, or else among the free slots of its kind.
const MEMBERSHIP: Field = |slot| &mut slot.link;

/// Room for one object. [`Profile::slots`] tells how many a card needs.
#[derive(Clone, Copy, Debug)]
pub struct CardSlot {
    object: Object,
    file: u32,
    /// How many objects refer to this one.
    dependents: u32,
    /// How many objects the slot has held before.
    generation: u32,
    link: Link,
    pub(super) extent: Extent,
    pub(super) mail: Mail,
}

impl CardSlot {
    /// A slot to fill an array with.
    pub const EMPTY: Self = Self {
        object: Object::Free,
        file: NONE,
        dependents: 0,
        generation: 0,
        link: Link::DETACHED,
        extent: Extent::UNUSED,
        mail: Mail::NONE,
    };
}

impl Default for CardSlot {
    fn default() -> Self {
        Self::EMPTY
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Object {
    Free,
    File(OpenFile),
    Pd,
    Cq(Cq),
    Qp(Qp),
    Srq(Srq),
    Wq(Wq),
    /// An indirection table.
    Table(Block),
    /// A QP that only spreads frames over one.
    Spreader(Spreader),
    Flow(Flow),
    Channel,
    Membership(Membership),
    Domain(Domain),
    Reference(Reference),
    Region(Region),
    FastRegion(FastRegion),
    Window {
        pd: u32,
    },
    /// Pages that are freed when the file closes. They take the slot of a region.
    Abandoned {
        address: usize,
        len: usize,
    },
}

impl Object {
    /// The handles of the objects that must outlive this one.
    pub(super) fn dependencies(&self) -> [u32; 4] {
        match self {
            Self::Qp(qp) | Self::Wq(Wq { qp, .. }) => [qp.pd, qp.send_cq, qp.receive_cq, qp.srq],
            Self::Table(block) => [block.first, NONE, NONE, NONE],
            Self::Spreader(spreader) => [spreader.pd, spreader.table, NONE, NONE],
            Self::Flow(flow) => [flow.qp, NONE, NONE, NONE],
            Self::Srq(srq) => [srq.pd, srq.cq, srq.domain, NONE],
            Self::Cq(cq) => [cq.channel, cq.backing, NONE, NONE],
            Self::Membership(membership) => [membership.qp, NONE, NONE, NONE],
            Self::Domain(domain) => [domain.cq, NONE, NONE, NONE],
            Self::Reference(reference) => [reference.target, reference.domain, NONE, NONE],
            Self::Region(region) => [region.pd, NONE, NONE, NONE],
            Self::FastRegion(FastRegion { pd, .. }) | Self::Window { pd } => {
                [*pd, NONE, NONE, NONE]
            }
            _ => [NONE; 4],
        }
    }

    /// The work queues of a table, which has more dependencies than a list has room for.
    fn members(&self) -> Range<u32> {
        if let Self::Table(block) = self { block.handles() } else { 0..0 }
    }

    fn kind(&self) -> Option<Kind> {
        match self {
            Self::Pd => Some(Kind::Pd),
            Self::Cq(_) => Some(Kind::Cq),
            Self::Qp(_) | Self::Spreader(_) => Some(Kind::Qp),
            Self::Wq(_) => Some(Kind::Wq),
            Self::Table(_) => Some(Kind::Table),
            Self::Flow(_) => Some(Kind::Flow),
            Self::Srq(_) => Some(Kind::Srq),
            Self::Channel => Some(Kind::Channel),
            Self::Domain(_) => Some(Kind::Domain),
            Self::Membership(_) | Self::Reference(_) => Some(Kind::Extra),
            Self::Region(_) | Self::FastRegion(_) => Some(Kind::Region),
            Self::Window { .. } => Some(Kind::Window),
            Self::Free | Self::File(_) | Self::Abandoned { .. } => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct OpenFile {
    pub(super) users: u32,
    pub(super) has_context: bool,
    /// In an order in which they can be destroyed.
    objects: List,
}

impl OpenFile {
    pub(super) const NEW: Self = Self { users: 1, has_context: false, objects: List::EMPTY };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    File,
    Pd,
    Cq,
    Qp,
    Wq,
    Srq,
    /// What the card has no number for.
    Extra,
    Region,
    /// It takes the slot of a region.
    Window,
    /// It takes the slot of an extra.
    Channel,
    /// It takes the slot of a PD.
    Domain,
    /// Takes the slot of an extra, as a flow does.
    Table,
    Flow,
}

/// A number or an index of each kind that the card has.
#[derive(Clone, Copy)]
pub(super) struct Numbers {
    pub(super) uar: u32,
    pub(super) pd: u32,
    pub(super) cq: u32,
    pub(super) qp: u32,
    pub(super) srq: u32,
    pub(super) mpt: u32,
    pub(super) mtt: u32,
}

/// The slots of one kind.
struct Stretch {
    kind: Kind,
    start: u32,
    end: u32,
    first_number: u32,
    free: List,
    when_full: &'static str,
}

/// The caller's slots. [`Card`](super::Card) holds the borrow, so that a file need not name it.
struct Slots(NonNull<[CardSlot]>);

// SAFETY: this stands for a `&mut [CardSlot]`, and slots are plain data.
unsafe impl Send for Slots {}

impl Deref for Slots {
    type Target = [CardSlot];

    fn deref(&self) -> &[CardSlot] {
        // SAFETY: the contract of `Table::new`.
        unsafe { self.0.as_ref() }
    }
}

impl DerefMut for Slots {
    fn deref_mut(&mut self) -> &mut [CardSlot] {
        // SAFETY: the contract of `Table::new`.
        unsafe { self.0.as_mut() }
    }
}

pub(super) struct Table {
    slots: Slots,
    stretches: [Stretch; 8],
    mtts: MttAllocator,
}

impl Table {
    /// There are as many `slots` as the profile needs, and the card has room for the profile.
    ///
    /// # Safety
    ///
    /// `slots` stays borrowed for as long as the table is used.
    pub(super) unsafe fn new(slots: &mut [CardSlot], profile: &Profile, first: &Numbers) -> Self {
        slots.fill(CardSlot::EMPTY);
        let mut end = 0;
        let stretches = [
            (Kind::File, profile.files, first.uar, "raise Profile::files"),
            (Kind::Pd, profile.pds, first.pd, "raise Profile::pds"),
            (Kind::Cq, profile.cqs, first.cq, "raise Profile::cqs"),
            (Kind::Qp, profile.qps, first.qp, "raise Profile::qps"),
            (Kind::Wq, profile.work_queues, first.qp + profile.qps, "raise Profile::work_queues"),
            (Kind::Srq, profile.srqs, first.srq, "raise Profile::srqs"),
            (Kind::Extra, profile.extras, 0, "raise Profile::extras"),
            (Kind::Region, profile.regions, first.mpt, "raise Profile::regions"),
        ]
        .map(|(kind, count, first_number, when_full)| {
            let (start, mut free) = (end, List::EMPTY);
            end += count;
            (start..end).for_each(|handle| free.push_back(slots, MEMBERSHIP, handle));
            Stretch { kind, start, end, first_number, free, when_full }
        });
        // The slots of a file and of a PD spare their extents for the allocator's own and a rereg's.
        let mtts = MttAllocator::new(slots, first.mtt, profile.mtt_entries);
        Self { slots: Slots(NonNull::from(slots)), stretches, mtts }
    }

    /// The handle that the next object of this kind will get.
    pub(super) fn vacancy(&self, kind: Kind) -> Result<u32, Fault> {
        let stretch = self.stretch(kind).ok_or(Errno::EINVAL)?;
        let handle = Some(stretch.free.first).filter(|&handle| handle != NONE);
        handle.ok_or(Fault::advising(Errno::ENOMEM, stretch.when_full))
    }

    /// Fills a [`vacancy`](Self::vacancy) with an object of `file`, or of no file.
    pub(super) fn insert(&mut self, file: u32, handle: u32, object: Object) {
        if let Some(stretch) = stretch_of(&mut self.stretches, handle) {
            stretch.free.remove(&mut self.slots, MEMBERSHIP, handle);
        }
        if let Some(slot) = self.slots.get_mut(handle as usize) {
            slot.file = file;
        }
        self.replace(handle, object);
        let is_leaf = object.dependencies() != [NONE; 4];
        let push = if is_leaf { List::push_front } else { List::push_back };
        self.change_objects(file, |objects, slots| push(objects, slots, MEMBERSHIP, handle));
    }

    /// Puts a changed object in place of the old one.
    pub(super) fn replace(&mut self, handle: u32, object: Object) {
        let Some(slot) = self.slots.get_mut(handle as usize) else { return };
        let old = core::mem::replace(&mut slot.object, object);
        for (object, change) in [(&old, -1), (&object, 1)] {
            for dependency in object.dependencies().into_iter().chain(object.members()) {
                if let Some(slot) = self.slots.get_mut(dependency as usize) {
                    slot.dependents = slot.dependents.wrapping_add_signed(change);
                }
            }
        }
    }

    pub(super) fn remove(&mut self, handle: u32) {
        self.withdraw_events(handle);
        self.replace(handle, Object::Free);
        let Some(slot) = self.slots.get_mut(handle as usize) else { return };
        slot.generation = slot.generation.wrapping_add(1);
        let file = core::mem::replace(&mut slot.file, NONE);
        self.change_objects(file, |objects, slots| objects.remove(slots, MEMBERSHIP, handle));
        if let Some(stretch) = stretch_of(&mut self.stretches, handle) {
            stretch.free.push_back(&mut self.slots, MEMBERSHIP, handle);
        }
    }

    /// The object that a command names. As under Linux, each file sees only its own.
    pub(super) fn find(&self, file: u32, handle: u32, kind: Kind) -> Result<Object, Errno> {
        self.resolve(file, handle, kind).map(|handle| self.object(handle))
    }

    /// As [`find`](Self::find), but gives its slot, which differs from that of a reference to it.
    pub(super) fn resolve(&self, file: u32, handle: u32, kind: Kind) -> Result<u32, Errno> {
        let target = match self.object(handle) {
            _ if self.owner(handle) != file => NONE,
            Object::Reference(reference) => reference.target,
            _ => handle,
        };
        match self.object(target).kind() {
            Some(found) if found == kind => Ok(target),
            Some(_) => Err(Errno::EINVAL),
            None => Err(Errno::ENOENT),
        }
    }

    pub(super) fn object(&self, handle: u32) -> Object {
        self.slot(handle).object
    }

    pub(super) fn in_use(&self) -> usize {
        self.slots.iter().filter(|slot| !matches!(slot.object, Object::Free)).count()
    }

    pub(super) fn has_dependents(&self, handle: u32) -> bool {
        self.slot(handle).dependents != 0
    }

    pub(super) fn generation(&self, handle: u32) -> u32 {
        self.slot(handle).generation
    }

    /// What the card calls the object: its UAR, PD, CQ or QP number, or its MPT index.
    pub(super) fn number(&self, handle: u32) -> u32 {
        let stretch = self.stretches.iter().find(|stretch| stretch.holds(handle));
        stretch.map_or(NONE, |stretch| stretch.first_number + (handle - stretch.start))
    }

    /// The inverse of [`number`](Self::number).
    pub(super) fn handle(&self, kind: Kind, number: u32) -> u32 {
        let place = self.stretch(kind).and_then(|stretch| number.checked_sub(stretch.first_number));
        place.and_then(|place| self.handles(kind).nth(place as usize)).unwrap_or(NONE)
    }

    /// The stretch of slots of one kind.
    pub(super) fn handles(&self, kind: Kind) -> Range<u32> {
        self.stretch(kind).map_or(0..0, |stretch| stretch.start..stretch.end)
    }

    /// The file that an object belongs to.
    pub(super) fn owner(&self, handle: u32) -> u32 {
        self.slot(handle).file
    }

    pub(super) fn file(&mut self, file: u32) -> Option<&mut OpenFile> {
        match &mut self.slots.get_mut(file as usize)?.object {
            Object::File(file) => Some(file),
            _ => None,
        }
    }

    /// The handle of the file's object that is to be destroyed first.
    pub(super) fn first_object(&mut self, file: u32) -> Option<u32> {
        Some(self.file(file)?.objects.first).filter(|&handle| handle != NONE)
    }

    /// The handle of the object to destroy after this one.
    pub(super) fn next_object(&self, handle: u32) -> Option<u32> {
        Some(self.slot(handle).link.next).filter(|&handle| handle != NONE)
    }

    pub(super) fn allocate_mtts(&mut self, count: usize) -> Result<Run, Fault> {
        let run =
            u32::try_from(count).ok().and_then(|count| self.mtts.allocate(&mut self.slots, count));
        run.ok_or(Fault::advising(
            Errno::ENOMEM,
            "raise Profile::mtt_entries, or use contiguous memory",
        ))
    }

    pub(super) fn free_mtts(&mut self, run: Run) {
        self.mtts.free(&mut self.slots, run);
    }

    pub(super) fn slots_mut(&mut self) -> &mut [CardSlot] {
        &mut self.slots
    }

    fn stretch(&self, kind: Kind) -> Option<&Stretch> {
        self.stretches.iter().find(|stretch| stretch.kind == kind)
    }

    fn slot(&self, handle: u32) -> &CardSlot {
        self.slots.get(handle as usize).unwrap_or(&CardSlot::EMPTY)
    }

    fn change_objects(&mut self, file: u32, change: impl FnOnce(&mut List, &mut [CardSlot])) {
        if let Object::File(mut open) = self.object(file) {
            change(&mut open.objects, &mut self.slots);
            self.replace(file, Object::File(open));
        }
    }
}

impl Stretch {
    fn holds(&self, handle: u32) -> bool {
        (self.start..self.end).contains(&handle)
    }
}

fn stretch_of(stretches: &mut [Stretch], handle: u32) -> Option<&mut Stretch> {
    stretches.iter_mut().find(|stretch| stretch.holds(handle))
}
