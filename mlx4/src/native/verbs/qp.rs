//! Creating queue pairs. The card first hears of one when it leaves the reset state.

use uverbs::abi::{Access, CreateQp, CreateQpReply, QpState};
use uverbs::{Errno, Fault, QpType};
use zerocopy::TryFromBytes;

use super::queue::{QueueMemory, limit};
use crate::abi;
use crate::hw::command::Opcode;
use crate::hw::qp::{RESET_DIRECTLY, XRC_QPN};
use crate::hw::uar::ReceiveRecord;
use crate::hw::wqe::{CHUNK, ControlSegment, DataSegment, PREFETCH_WINDOW};
use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::firmware::Command;
use crate::native::list::NONE;
use crate::native::table::{Kind, Object};

/// log2 of the shortest send slot.
const MIN_SEND_STRIDE: u8 = CHUNK.ilog2() as u8;
/// The slots of that size that the card may prefetch, and one more. They are never posted.
const MAX_HEADROOM: u32 = (PREFETCH_WINDOW as u32 >> MIN_SEND_STRIDE) + 1;
/// The size of a scatter entry.
pub(super) const SGE_SIZE: u32 = size_of::<DataSegment>() as u32;
/// The type of queue pair that each Linux driver defines for itself.
const DRIVER_TYPE: u8 = 0xff;

/// The rings of a queue pair that never sends. The card wants a send queue, so it has one slot.
pub(super) fn silent_rings(buf_addr: u64, db_addr: u64) -> abi::CreateQp {
    let log_sq_stride = MIN_SEND_STRIDE;
    abi::CreateQp { buf_addr, db_addr, log_sq_stride, sq_no_prefetch: 1, ..Default::default() }
}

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
    pub(in crate::native) srq: u32,
    pub(super) transport: QpType,
    pub(super) memory: QueueMemory,
    pub(super) send: Shape,
    pub(super) receive: Option<Shape>,
    pub(super) no_prefetch: bool,
    pub(super) inline_receive: bool,
    /// As the last transition left it. The card may have moved on to an error state.
    pub(super) state: QpState,
    /// What later transitions need to know of earlier ones.
    pub(super) port: u8,
    pub(super) access: Access,
    pub(super) responder_reads: u8,
}

impl Qp {
    /// The receives that its own queue takes, and the scatter entries of each.
    pub(super) fn receive_capacity(&self) -> (u32, u32) {
        self.receive
            .map_or((0, 0), |shape| (1 << shape.log_slots, (1 << shape.log_stride) / SGE_SIZE))
    }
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

    #[inline(never)]
    pub(super) fn create_qp(
        &mut self,
        file: u32,
        request: &CreateQp,
        rings: &abi::CreateQp,
    ) -> Result<CreateQpReply, Fault> {
        let (transport, request) = match QpType::try_read_from_bytes(&[request.qp_type]) {
            Ok(QpType::XrcReceive) => return self.create_xrc_qp(file, request),
            Ok(QpType::XrcSend) => {
                let recv_cq_handle = request.send_cq_handle;
                let request = CreateQp {
                    recv_cq_handle,
                    max_recv_wr: 0,
                    max_recv_sge: 0,
                    is_srq: 0,
                    ..*request
                };
                (QpType::XrcSend, request)
            }
            Ok(transport) => (transport, *request),
            Err(_) if request.qp_type == DRIVER_TYPE => return Err(Errno::EOPNOTSUPP.into()),
            Err(_) => return Err(Errno::EINVAL.into()),
        };
        if request.is_srq != 0 && self.srq(file, request.srq_handle)?.domain != NONE {
            return Err(Errno::EINVAL.into());
        }
        self.table.resolve(file, request.recv_cq_handle, Kind::Cq)?;
        self.table.resolve(file, request.send_cq_handle, Kind::Cq)?;
        self.table.resolve(file, request.pd_handle, Kind::Pd)?;
        self.insert_qp(file, transport, &request, rings)
    }

    /// The handles in `request` have been checked.
    pub(super) fn insert_qp(
        &mut self,
        file: u32,
        transport: QpType,
        request: &CreateQp,
        rings: &abi::CreateQp,
    ) -> Result<CreateQpReply, Fault> {
        let mut qp_handle = self.table.vacancy(Kind::Qp)?;
        if transport == QpType::RawPacket {
            let suits = |&handle: &u32| {
                ControlSegment::suits_raw_blueflame(self.table.number(handle))
                    && matches!(self.table.peek(handle), Object::Free)
            };
            qp_handle = self.table.handles(Kind::Qp).find(suits).unwrap_or(qp_handle);
        }
        let qp = self.new_qp(transport, request, rings)?;
        self.table.insert(file, qp_handle, Object::Qp(qp));
        self.table.set_tag(qp_handle, request.user_handle);
        Ok(CreateQpReply {
            qp_handle,
            qpn: self.qp_number(qp_handle, &qp),
            max_send_wr: request.max_send_wr,
            max_recv_wr: qp.receive_capacity().0,
            max_send_sge: request.max_send_sge,
            max_recv_sge: qp.receive.map_or(0, |_| request.max_recv_sge.next_power_of_two()),
            max_inline_data: request.max_inline_data,
            reserved: 0,
        })
    }

    /// Checks the sizes of the rings, and pins them.
    pub(super) fn new_qp(
        &mut self,
        transport: QpType,
        request: &CreateQp,
        rings: &abi::CreateQp,
    ) -> Result<Qp, Fault> {
        let is_xrc = matches!(transport, QpType::XrcSend | QpType::XrcReceive);
        let receive = if !is_xrc && request.is_srq == 0 {
            Some(self.receive_shape(request, rings.inl_recv_sz).ok_or(Errno::EINVAL)?)
        } else if request.max_recv_wr | rings.inl_recv_sz == 0 {
            None
        } else {
            return Err(Errno::EINVAL.into());
        };
        let send = self.send_shape(rings).ok_or(Errno::EINVAL)?;
        let len = send.bytes() + receive.map_or(0, Shape::bytes);
        let (inline_receive, record) = (rings.inl_recv_sz != 0, receive.map(|_| rings.db_addr));
        Ok(Qp {
            pd: request.pd_handle,
            send_cq: request.send_cq_handle,
            receive_cq: request.recv_cq_handle,
            srq: if request.is_srq == 0 { NONE } else { request.srq_handle },
            transport,
            memory: self.pin_queue::<ReceiveRecord>(rings.buf_addr, len, inline_receive, record)?,
            send,
            receive,
            no_prefetch: rings.sq_no_prefetch != 0,
            inline_receive,
            state: QpState::Reset,
            port: 0,
            access: Access::empty(),
            responder_reads: 0,
        })
    }

    /// The QP that a command names, and its slot.
    pub(super) fn qp(&self, file: u32, handle: u32) -> Result<(u32, &Qp), Errno> {
        let handle = self.table.resolve(file, handle, Kind::Qp)?;
        match self.table.peek(handle) {
            Object::Qp(qp) => Ok((handle, qp)),
            _ => Err(Errno::EINVAL),
        }
    }

    pub(super) fn qp_number(&self, handle: u32, qp: &Qp) -> u32 {
        self.table.number(handle) | if qp.transport == QpType::XrcReceive { XRC_QPN } else { 0 }
    }

    /// Takes the QP from the card, whatever its state.
    pub(super) fn reset_qp(&mut self, handle: u32, qp: &Qp) -> Result<(), Fault> {
        if qp.state == QpState::Reset {
            return Ok(());
        }
        self.run(
            Command::new(Opcode::ToResetQp, self.qp_number(handle, qp)).variant(RESET_DIRECTLY),
        )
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
