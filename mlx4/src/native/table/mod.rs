//! The objects of every file, in the caller's slots.
//!
//! Each kind of object has its own stretch of slots. A slot's index is the object's handle, and its
//! place in the stretch gives the number that the card knows the object by. Freed slots queue up
//! behind the others, so no number comes back sooner than it must.

mod inbox;
mod mtt;
mod object;

use core::ops::{Deref, DerefMut, Range};
use core::ptr::NonNull;

use uverbs::{Errno, Fault};

use self::inbox::Mail;
pub(super) use self::mtt::Run;
use self::mtt::{Extent, MttAllocator};
pub(super) use self::object::{Kind, Object, OpenFile};
use super::Profile;
use super::list::{Field, Link, List, NONE};
use super::setup::Numbers;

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
    extent: Extent,
    mail: Mail,
}

impl CardSlot {
    const EMPTY: Self = Self {
        object: Object::Free,
        file: NONE,
        dependents: 0,
        generation: 0,
        link: Link::DETACHED,
        extent: Extent::UNUSED,
        mail: Mail::NONE,
    };

    /// An empty slot.
    pub const fn new() -> Self {
        Self::EMPTY
    }
}

impl Default for CardSlot {
    fn default() -> Self {
        Self::EMPTY
    }
}

/// The slots of one kind.
struct Stretch {
    kind: Kind,
    start: u32,
    len: u32,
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
    #[inline(never)]
    pub(super) unsafe fn new(slots: &mut [CardSlot], profile: &Profile, first: &Numbers) -> Self {
        slots.fill(CardSlot::EMPTY);
        let first_wq = first.qp + profile.qps;
        let mut stretches = [
            Stretch::new(Kind::File, profile.files, first.uar, "raise Profile::files"),
            Stretch::new(Kind::Pd, profile.pds, first.pd, "raise Profile::pds"),
            Stretch::new(Kind::Cq, profile.cqs, first.cq, "raise Profile::cqs"),
            Stretch::new(Kind::Qp, profile.qps, first.qp, "raise Profile::qps"),
            Stretch::new(Kind::Wq, profile.work_queues, first_wq, "raise Profile::work_queues"),
            Stretch::new(Kind::Srq, profile.srqs, first.srq, "raise Profile::srqs"),
            Stretch::new(Kind::Extra, profile.extras, 0, "raise Profile::extras"),
            Stretch::new(Kind::Region, profile.regions, first.mpt, "raise Profile::regions"),
        ];
        let mut end = 0;
        for stretch in &mut stretches {
            stretch.start = end;
            end += stretch.len;
            stretch.handles().for_each(|handle| stretch.free.push_back(slots, MEMBERSHIP, handle));
        }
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
        // What depends on others goes ahead of them, since it must be destroyed first.
        let depends = self.peek(handle).dependencies() != [NONE; 4];
        let push = if depends { List::push_front } else { List::push_back };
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
        let target = match self.peek(handle) {
            _ if self.owner(handle) != file => NONE,
            Object::Reference(reference) => reference.target,
            _ => handle,
        };
        match self.peek(target).kind() {
            Some(found) if found == kind => Ok(target),
            Some(_) => Err(Errno::EINVAL),
            None => Err(Errno::ENOENT),
        }
    }

    pub(super) fn object(&self, handle: u32) -> Object {
        *self.peek(handle)
    }

    /// As [`object`](Self::object), without the copy.
    pub(super) fn peek(&self, handle: u32) -> &Object {
        &self.slot(handle).object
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
        self.stretch(kind).map_or(0..0, Stretch::handles)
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

    fn stretch(&self, kind: Kind) -> Option<&Stretch> {
        self.stretches.iter().find(|stretch| stretch.kind == kind)
    }

    fn slot(&self, handle: u32) -> &CardSlot {
        self.slots.get(handle as usize).unwrap_or(&CardSlot::EMPTY)
    }

    fn change_objects(&mut self, file: u32, change: impl FnOnce(&mut List, &mut [CardSlot])) {
        let Some(mut objects) = self.file(file).map(|open| open.objects) else { return };
        change(&mut objects, &mut self.slots);
        if let Some(open) = self.file(file) {
            open.objects = objects;
        }
    }
}

impl Stretch {
    fn new(kind: Kind, len: u32, first_number: u32, when_full: &'static str) -> Self {
        Self { kind, start: 0, len, first_number, free: List::EMPTY, when_full }
    }

    fn handles(&self) -> Range<u32> {
        self.start..self.start + self.len
    }

    fn holds(&self, handle: u32) -> bool {
        self.handles().contains(&handle)
    }
}

fn stretch_of(stretches: &mut [Stretch], handle: u32) -> Option<&mut Stretch> {
    stretches.iter_mut().find(|stretch| stretch.holds(handle))
}
