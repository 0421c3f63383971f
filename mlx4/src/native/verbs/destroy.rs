//! Destroying objects: one by command, a file's at its last close, and all when the card fails.

use core::ptr::{self, NonNull};

use uverbs::{Errno, EventKind, Fault};

use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::list::NONE;
use crate::native::table::{Kind, Object};

impl<P: Platform> Driver<'_, P> {
    /// If this fails, the object works as before, unless the card has failed.
    pub(in crate::native) fn destroy(
        &mut self,
        file: u32,
        handle: u32,
        kind: Kind,
    ) -> Result<(), Fault> {
        self.table.find(file, handle, kind)?;
        if self.table.has_dependents(handle) {
            return Err(Errno::EBUSY.into());
        }
        self.take_from_card(handle)?;
        // SAFETY: the card has let go of it.
        unsafe { self.discard(handle) };
        Ok(())
    }

    /// Destroys what is left of a file, and then the file.
    pub(in crate::native) fn close_file(&mut self, file: u32) {
        // The card keeps a region for as long as a window is bound to it, whichever is older.
        let mut next = self.table.first_object(file);
        while let Some(handle) = next {
            next = self.table.next_object(handle);
            // Any other object is refused, and a window that fails is tried again below.
            let _ = self.destroy(file, handle, Kind::Window);
        }
        while let Some(handle) = self.table.first_object(file) {
            self.force_out(handle);
        }
        if self.table.file(file).is_some() {
            self.table.remove(file);
        }
    }

    /// Destroys an object that belongs to no file, if nothing refers to it any more.
    pub(super) fn collect(&mut self, handle: u32) {
        let is_unused = self.table.owner(handle) == NONE && !self.table.has_dependents(handle);
        if is_unused && !matches!(self.table.object(handle), Object::Free) {
            self.force_out(handle);
        }
    }

    fn force_out(&mut self, handle: u32) {
        if self.take_from_card(handle).is_err() {
            // Nobody is left to retry, and the memory is about to be reused.
            let reason = "the firmware refused to destroy an object; open the card again";
            self.hardware.firmware.halt(self.platform, reason);
        }
        // SAFETY: the card has let go of it or was halted, and abandoned pages come last.
        unsafe { self.discard(handle) };
    }

    /// Unpins everything once the card is halted, as Linux does when a device is removed, so that
    /// the memory can be freed without a successful command.
    pub(in crate::native) fn forget_objects(&mut self) {
        for file in 0..self.setup.profile.files {
            self.table.report(file, file, EventKind::DeviceFatal);
            let mut next = self.table.first_object(file);
            while let Some(handle) = next {
                next = self.table.next_object(handle);
                if !matches!(self.table.object(handle), Object::Abandoned { .. }) {
                    // SAFETY: the card was halted.
                    unsafe { self.discard(handle) };
                }
            }
        }
    }

    fn take_from_card(&mut self, handle: u32) -> Result<(), Fault> {
        match self.table.object(handle) {
            Object::Region(_) | Object::FastRegion(_) | Object::Window { .. } => {
                self.disable_region(handle)
            }
            Object::Cq(_) => self.disable_cq(handle),
            Object::Qp(qp) => self.reset_qp(handle, &qp),
            Object::Wq(wq) => self.reset_qp(handle, &wq.qp),
            Object::Spreader(spreader) if super::HAS_ETHERNET => {
                self.reset_spreader(handle, &spreader)
            }
            Object::Flow(flow) => self.detach_rule(flow.rule),
            Object::Srq(_) => self.disable_srq(handle),
            Object::Membership(membership) => self.leave_group(&membership),
            // The card knows nothing of the rest.
            _ => Ok(()),
        }
    }

    /// # Safety
    ///
    /// The card no longer uses the object, or its memory.
    unsafe fn discard(&mut self, handle: u32) {
        let object = self.table.object(handle);
        // SAFETY: the caller's contract, and the slot that held the only copy is emptied.
        unsafe {
            match object {
                Object::Srq(srq) => self.unpin_queue(srq.memory),
                Object::Region(region) => self.release(region.translation),
                Object::FastRegion(region) => self.release_fast_region(region),
                Object::Cq(cq) => self.unpin_queue(cq.memory),
                Object::Qp(qp) | Object::Wq(super::Wq { qp, .. }) => self.unpin_queue(qp.memory),
                Object::Abandoned { address, len } => {
                    if let Some(start) = NonNull::new(ptr::with_exposed_provenance_mut(address)) {
                        self.platform.free(NonNull::slice_from_raw_parts(start, len));
                    }
                }
                _ => {}
            }
        }
        self.table.remove(handle);
        object.dependencies().into_iter().for_each(|dependency| self.collect(dependency));
    }
}
