//! Creating queue pairs. The card first hears of one when it leaves the reset state.

use uverbs::abi::{Access, CreateQp, CreateQpReply, QpState};
use uverbs::{Errno, Fault};

use super::queue::{QueueMemory, limit};
use super::transport::Transport;
use crate::abi;
use crate::hw::command::Opcode;
use crate::hw::qp::RESET_DIRECTLY;
use crate::hw::uar::ReceiveRecord;
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::table::{Kind, Object};

/// log2 of the shortest send slot.
const MIN_SEND_STRIDE: u8 = 6;
/// The slots of that size that the card may prefetch, and one more. They are never posted.
const MAX_HEADROOM: u32 = (2048 >> MIN_SEND_STRIDE) + 1;
/// The size of a scatter entry.
const SGE_SIZE: u32 = 16;

/// A send or a receive queue: log2 of its slots, and of a slot's bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub(super) log_slots: u8,
    pub(super) log_stride: u8,
}

impl Shape {
    fn bytes(self) -> u64 {
        1 << (self.log_slots + self.log_stride)
    }
}

#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Qp {
    pub(in crate::native) pd: u32,
    pub(in crate::native) send_cq: u32,
    pub(in crate::native) receive_cq: u32,
    pub(super) transport: Transport,
    pub(super) memory: QueueMemory,
    pub(super) send: Shape,
    pub(super) receive: Shape,
    pub(super) no_prefetch: bool,
    pub(super) inline_receive: bool,
    /// As the last transition left it. The card may have moved on to an error state.
    pub(super) state: QpState,
    /// What later transitions need to know of earlier ones.
    pub(super) port: u8,
    pub(super) access: Access,
    pub(super) responder_reads: u8,
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn max_work_requests(&self) -> u32 {
        limit(self.setup.caps.log_max_qp_size).saturating_sub(MAX_HEADROOM)
    }

    pub(super) fn max_sges(&self) -> u32 {
        self.setup.caps.max_send_sges.min(self.setup.caps.max_receive_sges).into()
    }

    pub(super) fn max_requester_reads(&self) -> u32 {
        limit(self.setup.caps.log_max_requester_reads())
    }

    pub(super) fn create_qp(
        &mut self,
        file: u32,
        request: &CreateQp,
        rings: &abi::CreateQp,
    ) -> Result<CreateQpReply, Fault> {
        let transport = Transport::of(request.qp_type)?;
        if request.is_srq != 0 {
            return Err(Errno::EOPNOTSUPP.into());
        }
        self.table.find(file, request.recv_cq_handle, Kind::Cq)?;
        self.table.find(file, request.send_cq_handle, Kind::Cq)?;
        self.table.find(file, request.pd_handle, Kind::Pd)?;
        let receive = self.receive_shape(request, rings.inl_recv_sz).ok_or(Errno::EINVAL)?;
        let send = self.send_shape(rings).ok_or(Errno::EINVAL)?;
        let qp_handle = self.table.vacancy(Kind::Qp)?;
        let (len, inline_receive) = (send.bytes() + receive.bytes(), rings.inl_recv_sz != 0);
        let qp = Qp {
            pd: request.pd_handle,
            send_cq: request.send_cq_handle,
            receive_cq: request.recv_cq_handle,
            transport,
            memory: self.pin_queue::<ReceiveRecord>(
                rings.buf_addr,
                len,
                inline_receive,
                rings.db_addr,
            )?,
            send,
            receive,
            no_prefetch: rings.sq_no_prefetch != 0,
            inline_receive,
            state: QpState::Reset,
            port: 0,
            access: Access::empty(),
            responder_reads: 0,
        };
        self.table.insert(file, qp_handle, Object::Qp(qp));
        Ok(CreateQpReply {
            qp_handle,
            qpn: self.table.number(qp_handle),
            max_send_wr: request.max_send_wr,
            max_recv_wr: 1 << receive.log_slots,
            max_send_sge: request.max_send_sge,
            max_recv_sge: request.max_recv_sge.next_power_of_two(),
            max_inline_data: request.max_inline_data,
            reserved: 0,
        })
    }

    /// Takes the QP from the card, whatever its state.
    pub(super) fn reset_qp(&mut self, handle: u32, qp: &Qp) -> Result<(), Fault> {
        if qp.state == QpState::Reset {
            return Ok(());
        }
        self.run(Command::new(Opcode::ToResetQp, self.table.number(handle)).variant(RESET_DIRECTLY))
    }

    /// The provider works out the same shape from the same request.
    fn receive_shape(&self, request: &CreateQp, inline_size: u32) -> Option<Shape> {
        let fits = (1..=self.max_work_requests()).contains(&request.max_recv_wr)
            && (1..=self.max_sges()).contains(&request.max_recv_sge)
            && inline_size <= u32::from(self.setup.caps.max_receive_sges) * SGE_SIZE;
        fits.then(|| {
            let stride = (request.max_recv_sge.next_power_of_two() * SGE_SIZE).max(inline_size);
            Shape {
                log_slots: request.max_recv_wr.next_power_of_two().trailing_zeros() as u8,
                log_stride: (stride | SGE_SIZE).ilog2() as u8,
            }
        })
    }

    fn send_shape(&self, rings: &abi::CreateQp) -> Option<Shape> {
        let caps = &self.setup.caps;
        let (log_slots, log_stride) = (rings.log_sq_bb_count, rings.log_sq_stride);
        let longest = u32::from(caps.max_send_wqe.get()).next_power_of_two().trailing_zeros() as u8;
        let fits = u32::from(log_slots) <= limit(caps.log_max_qp_size).trailing_zeros()
            && (MIN_SEND_STRIDE..=longest).contains(&log_stride);
        fits.then_some(Shape { log_slots, log_stride })
    }
}
