//! The MPT entry of a region or a window, and the key that names it.

use uverbs::Fault;

use crate::hw::command::{NO_OUTPUT, Opcode};
use crate::hw::mpt::{Mpt, index_to_key};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;

impl<P: Platform> Driver<'_, P> {
    /// Gives the card an entry, with the key and the protection domain filled in.
    pub(super) fn enable_mpt(&mut self, handle: u32, pd: u32, mpt: &mut Mpt) -> Result<(), Fault> {
        mpt.key = self.tagged_index(handle).into();
        mpt.set_pd(self.table.number(pd));
        self.run(Command::new(Opcode::Sw2HwMpt, self.table.number(handle)).mailbox(mpt))
    }

    /// Takes the entry of a region or a window back.
    pub(super) fn disable_region(&mut self, handle: u32) -> Result<(), Fault> {
        self.run(Command::new(Opcode::Hw2SwMpt, self.table.number(handle)).variant(NO_OUTPUT))
    }

    pub(super) fn key(&self, handle: u32) -> u32 {
        index_to_key(self.tagged_index(handle))
    }

    /// The index of the entry, and above it a tag that changes with each use of the entry.
    fn tagged_index(&self, handle: u32) -> u32 {
        self.table.generation(handle) << self.setup.plan.mpts.log_entries
            | self.table.number(handle)
    }
}
