//! Completion queues.

use uverbs::abi::{self as verbs, CreateCq, CreateCqEx, CreateCqReply, ModifyCq, ResizeCq};
use uverbs::{Errno, Fault};

use super::queue::{QueueMemory, limit};
use crate::abi;
use crate::hw::command::{NO_OUTPUT, Opcode};
use crate::hw::cq::{CqChange, CqContext};
use crate::hw::uar::CqRecord;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::list::NONE;
use crate::native::table::{Kind, Object};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Cq {
    pub(super) memory: QueueMemory,
    entries: u32,
    pub(in crate::native) channel: u32,
    /// The pages of a CQ that the driver made for itself.
    pub(in crate::native) backing: u32,
}

/// The same request in its general form.
pub(super) fn generalise(request: &CreateCq) -> CreateCqEx {
    let CreateCq { user_handle, cqe, comp_vector, comp_channel, .. } = *request;
    CreateCqEx { user_handle, cqe, comp_vector, comp_channel, ..CreateCqEx::default() }
}

impl<P: Platform> Driver<'_, P> {
    /// One entry of a ring stays free, for the marker of a resize.
    pub(super) fn max_cqes(&self) -> u32 {
        limit(self.setup.caps.log_max_cq_size) - 1
    }

    /// The entries and the bytes of a ring with room for `cqe` completions.
    fn cq_size(&self, cqe: u32) -> Result<(u32, u64), Errno> {
        let cqe = Some(cqe).filter(|cqe| (1..=self.max_cqes()).contains(cqe));
        let entries = (cqe.ok_or(Errno::EINVAL)? + 1).next_power_of_two();
        Ok((entries, u64::from(entries) * u64::from(self.setup.cqe_size())))
    }

    pub(super) fn create_channel(&mut self, file: u32) -> Result<u32, Fault> {
        let handle = self.table.vacancy(Kind::Extra)?;
        self.table.insert(file, handle, Object::Channel);
        Ok(handle)
    }

    pub(super) fn create_cq(
        &mut self,
        file: u32,
        request: &CreateCqEx,
        rings: &abi::CreateCq,
    ) -> Result<(CreateCqReply, abi::CreateCqReply), Fault> {
        self.create_cq_on(file, request, rings, NONE)
    }

    pub(super) fn create_cq_on(
        &mut self,
        file: u32,
        request: &CreateCqEx,
        rings: &abi::CreateCq,
        backing: u32,
    ) -> Result<(CreateCqReply, abi::CreateCqReply), Fault> {
        let (entries, len) = self.cq_size(request.cqe)?;
        let unknown = request.flags & !verbs::CQ_FLAGS_TIMESTAMP_COMPLETION;
        if request.comp_vector | request.comp_mask | unknown != 0 {
            return Err(Errno::EINVAL.into());
        }
        let channel = u32::try_from(request.comp_channel).unwrap_or(NONE);
        if channel != NONE {
            self.table.find(file, channel, Kind::Channel).map_err(|_| Errno::EBADF)?;
        }
        let cq_handle = self.table.vacancy(Kind::Cq)?;
        let memory = self.pin_queue::<CqRecord>(rings.buf_addr, len, true, Some(rings.db_addr))?;

        let mut context = CqContext {
            eqn: self.setup.events.number,
            pages: memory.ring.buffer_pages(),
            record_address: memory.record_address.into(),
            ..CqContext::ZERO
        };
        context.set_log_size(entries.trailing_zeros() as u8);
        context.set_uar(if file == NONE { self.setup.first.uar } else { self.table.number(file) });
        context.set_timestamps(request.flags & verbs::CQ_FLAGS_TIMESTAMP_COMPLETION != 0);
        let cqn = self.table.number(cq_handle);
        let outcome = self.run(Command::new(Opcode::Sw2HwCq, cqn).mailbox(&context));
        // SAFETY: the card refused the only context that refers to the memory.
        outcome.inspect_err(|_| unsafe { self.unpin_queue(memory) })?;
        self.table.insert(file, cq_handle, Object::Cq(Cq { memory, entries, channel, backing }));
        self.table.set_tag(cq_handle, request.user_handle);
        Ok((CreateCqReply { cq_handle, cqe: entries - 1 }, abi::CreateCqReply { cqn, reserved: 0 }))
    }

    /// Returns the new capacity.
    pub(super) fn resize_cq(
        &mut self,
        file: u32,
        request: &ResizeCq,
        ring: &abi::ResizeCq,
    ) -> Result<u32, Fault> {
        let Object::Cq(mut cq) = self.table.find(file, request.cq_handle, Kind::Cq)? else {
            return Err(Errno::EINVAL.into());
        };
        let (entries, len) = self.cq_size(request.cqe)?;
        if entries != cq.entries {
            let mut unused = self.translate(ring.buf_addr, len, 0, true)?;
            let mut context = CqContext { pages: unused.buffer_pages(), ..CqContext::ZERO };
            context.set_log_size(entries.trailing_zeros() as u8);
            let outcome = self.change_cq(request.cq_handle, CqChange::Resize, &context);
            if outcome.is_ok() {
                cq.entries = entries;
                core::mem::swap(&mut cq.memory.ring, &mut unused);
                self.table.replace(request.cq_handle, Object::Cq(cq));
            }
            // SAFETY: the card has left the old ring, or has refused the new one.
            unsafe { self.release(unused) };
            outcome?;
        }
        Ok(entries - 1)
    }

    pub(super) fn modify_cq(&mut self, file: u32, request: &ModifyCq) -> Result<(), Fault> {
        match request.attr_mask {
            0 => return Err(Errno::EINVAL.into()),
            verbs::CQ_ATTR_MODERATE => self.table.find(file, request.cq_handle, Kind::Cq)?,
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        let (period, max_count) = (request.attr.cq_period.into(), request.attr.cq_count.into());
        let context = CqContext { period, max_count, ..CqContext::ZERO };
        self.change_cq(request.cq_handle, CqChange::Moderation, &context)
    }

    fn change_cq(
        &mut self,
        handle: u32,
        change: CqChange,
        context: &CqContext,
    ) -> Result<(), Fault> {
        let command = Command::new(Opcode::ModifyCq, self.table.number(handle));
        self.run(command.variant(change as u8).mailbox(context))
    }

    pub(super) fn disable_cq(&mut self, handle: u32) -> Result<(), Fault> {
        self.run(Command::new(Opcode::Hw2SwCq, self.table.number(handle)).variant(NO_OUTPUT))
    }
}
