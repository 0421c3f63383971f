//! Completion queues.

use uverbs::abi::{CreateCq, CreateCqReply};
use uverbs::{Errno, Fault};

use super::queue::{QueueMemory, limit};
use crate::abi;
use crate::hw::command::{NO_OUTPUT, Opcode};
use crate::hw::cq::CqContext;
use crate::hw::uar::CqRecord;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::{Kind, Object};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Cq {
    pub(super) memory: QueueMemory,
}

impl<P: Platform> Driver<'_, P> {
    /// One entry of a ring stays free, for the marker of a resize.
    pub(super) fn max_cqes(&self) -> u32 {
        limit(self.setup.caps.log_max_cq_size) - 1
    }

    pub(super) fn create_cq(
        &mut self,
        file: u32,
        request: &CreateCq,
        rings: &abi::CreateCq,
    ) -> Result<(CreateCqReply, abi::CreateCqReply), Fault> {
        if request.comp_vector != 0 || !(1..=self.max_cqes()).contains(&request.cqe) {
            return Err(Errno::EINVAL.into());
        }
        if request.comp_channel >= 0 {
            return Err(Errno::EBADF.into());
        }
        let cq_handle = self.table.vacancy(Kind::Cq)?;
        let entries = (request.cqe + 1).next_power_of_two();
        let len = u64::from(entries) * u64::from(self.setup.cqe_size());
        let memory = self.pin_queue::<CqRecord>(rings.buf_addr, len, true, rings.db_addr)?;

        let mut context = CqContext {
            eqn: self.setup.events.number,
            pages: memory.ring.buffer_pages(),
            record_address: memory.record_address.into(),
            ..CqContext::ZERO
        };
        context.set_log_size(entries.trailing_zeros() as u8);
        context.set_uar(self.table.number(file));
        let cqn = self.table.number(cq_handle);
        let outcome = self.run(Command::new(Opcode::Sw2HwCq, cqn).mailbox(&context));
        // SAFETY: the card refused the only context that refers to the memory.
        outcome.inspect_err(|_| unsafe { self.unpin_queue(memory) })?;
        self.table.insert(file, cq_handle, Object::Cq(Cq { memory }));
        Ok((CreateCqReply { cq_handle, cqe: entries - 1 }, abi::CreateCqReply { cqn, reserved: 0 }))
    }

    pub(super) fn disable_cq(&mut self, handle: u32) -> Result<(), Fault> {
        self.run(Command::new(Opcode::Hw2SwCq, self.table.number(handle)).variant(NO_OUTPUT))
    }
}
