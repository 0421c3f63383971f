//! Shared receive queues.

use uverbs::abi::{self as verbs, CreateSrq, CreateSrqReply, CreateXsrq, ModifySrq, QuerySrqReply};
use uverbs::{Errno, Fault};

use super::queue::{QueueMemory, limit};
use crate::abi;
use crate::hw::command::{NO_OUTPUT, Opcode};
use crate::hw::srq::SrqContext;
use crate::hw::uar::ReceiveRecord;
use crate::hw::wqe::SIZE_UNIT;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::list::NONE;
use crate::native::table::{Kind, Object};

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Srq {
    pub(in crate::native) pd: u32,
    /// XRC only: its CQ, and its file's handle on its domain.
    pub(in crate::native) cq: u32,
    pub(in crate::native) domain: u32,
    pub(super) memory: QueueMemory,
    max_wr: u32,
    max_sge: u32,
}

/// The same request in its general form.
pub(super) fn generalise(request: &CreateSrq) -> CreateXsrq {
    let CreateSrq { user_handle, pd_handle, max_wr, max_sge, .. } = *request;
    CreateXsrq { user_handle, pd_handle, max_wr, max_sge, ..CreateXsrq::default() }
}

impl<P: Platform> Driver<'_, P> {
    /// One slot stays free, to end the list.
    pub(super) fn max_srq_receives(&self) -> u32 {
        limit(self.setup.caps.log_max_srq_size) - 1
    }

    /// One entry of a slot is its link.
    pub(super) fn max_srq_sges(&self) -> u32 {
        self.setup.caps.max_receive_sges.saturating_sub(1).into()
    }

    pub(super) fn create_srq(
        &mut self,
        file: u32,
        request: &CreateXsrq,
        rings: &abi::CreateSrq,
    ) -> Result<(CreateSrqReply, abi::CreateSrqReply), Fault> {
        let CreateXsrq { pd_handle: pd, max_wr, max_sge, .. } = *request;
        let mut context = SrqContext {
            xrcd: u16::from(self.setup.caps.reserved_xrcds()).into(),
            ..SrqContext::ZERO
        };
        let (cq, domain) = match request.srq_type {
            verbs::SRQT_BASIC => (NONE, NONE),
            verbs::SRQT_XRC => {
                let domain = self.table.resolve(file, request.xrcd_handle, Kind::Domain);
                context.xrcd =
                    (self.domain_number(domain.map_err(|_| Errno::EINVAL)?) as u16).into();
                self.table.resolve(file, request.cq_handle, Kind::Cq)?;
                context.cqn = self.table.number(request.cq_handle).into();
                (request.cq_handle, request.xrcd_handle)
            }
            _ => return Err(Errno::EOPNOTSUPP.into()),
        };
        self.table.resolve(file, pd, Kind::Pd)?;
        if max_wr > self.max_srq_receives() || max_sge > self.max_srq_sges() {
            return Err(Errno::EINVAL.into());
        }
        let srq_handle = self.table.vacancy(Kind::Srq)?;
        let slots = (max_wr + 1).next_power_of_two();
        let units = (max_sge.max(1) + 1).next_power_of_two();
        let len = u64::from(slots) * u64::from(units) * SIZE_UNIT as u64;
        let memory =
            self.pin_queue::<ReceiveRecord>(rings.buf_addr, len, false, Some(rings.db_addr))?;

        let srqn = self.table.number(srq_handle);
        context.set_srqn(srqn);
        context.set_log_size(slots.trailing_zeros() as u8);
        context.log_stride = units.trailing_zeros() as u8;
        context.pages = memory.ring.buffer_pages();
        context.pd = self.table.number(pd).into();
        context.record_address = memory.record_address.into();
        let outcome = self.run(Command::new(Opcode::Sw2HwSrq, srqn).mailbox(&context));
        // SAFETY: the card refused the only context that refers to the memory.
        outcome.inspect_err(|_| unsafe { self.unpin_queue(memory) })?;
        let max_wr = slots - 1;
        self.table.insert(
            file,
            srq_handle,
            Object::Srq(Srq { pd, cq, domain, memory, max_wr, max_sge }),
        );
        self.table.set_tag(srq_handle, request.user_handle);
        let public_number = if domain == NONE { 0 } else { srqn };
        Ok((
            CreateSrqReply { srq_handle, max_wr, max_sge, srqn: public_number },
            abi::CreateSrqReply { srqn, reserved: 0 },
        ))
    }

    pub(super) fn modify_srq(&mut self, file: u32, request: &ModifySrq) -> Result<(), Fault> {
        let srq = self.srq(file, request.srq_handle)?;
        let sets_limit = request.attr_mask & verbs::SRQ_LIMIT != 0;
        if request.attr_mask & verbs::SRQ_MAX_WR != 0
            || sets_limit && request.srq_limit > srq.max_wr
        {
            return Err(Errno::EINVAL.into());
        }
        if sets_limit {
            let arm = Command::new(Opcode::ArmSrq, self.table.number(request.srq_handle));
            self.run(arm.immediate(request.srq_limit.into()))?;
        }
        Ok(())
    }

    pub(super) fn query_srq(&mut self, file: u32, handle: u32) -> Result<QuerySrqReply, Fault> {
        let &Srq { max_wr, max_sge, .. } = self.srq(file, handle)?;
        let context: &SrqContext =
            self.query(Command::new(Opcode::QuerySrq, self.table.number(handle)))?;
        Ok(QuerySrqReply { max_wr, max_sge, srq_limit: context.limit.get().into(), reserved: 0 })
    }

    pub(super) fn disable_srq(&mut self, handle: u32) -> Result<(), Fault> {
        self.run(Command::new(Opcode::Hw2SwSrq, self.table.number(handle)).variant(NO_OUTPUT))
    }

    pub(super) fn srq(&self, file: u32, handle: u32) -> Result<&Srq, Errno> {
        match self.table.peek(self.table.resolve(file, handle, Kind::Srq)?) {
            Object::Srq(srq) => Ok(srq),
            _ => Err(Errno::EINVAL),
        }
    }
}
