//! The rig's CQs and QPs.

use mlx4::hw::command::Opcode;
use mlx4::hw::cq::CqContext;
use mlx4::hw::cqe::{Cqe, Syndrome};
use mlx4::hw::mad::{Attribute, PortInfo, Smp};
use mlx4::hw::qp::{QpContext, QpMailbox, QpState, RemoteAccess, Service};
use mlx4::hw::registers::UAR_BAR;
use mlx4::hw::uar::{
    Arm, CQ_DOORBELL, CqDoorbell, CqRecord, PAGE_SIZE, SEND_DOORBELL, send_doorbell,
};
use mlx4::hw::wqe::{
    CHUNK, ControlFlags, ControlSegment, DataSegment, SIZE_UNIT, STAMP, SendOpcode,
};
use zerocopy::IntoBytes;

use super::{EQN, PD, Rig};

pub(crate) const UAR: u32 = 128;
const SEND_SLOTS: u32 = 32;
const SEND_STRIDE: u64 = 128;
const RECEIVE_SLOTS: u32 = 16;
const RECEIVE_STRIDE: u64 = 32;

pub(crate) struct Cq {
    pub(crate) number: u32,
    pub(crate) ring: u64,
    pub(crate) entries: u32,
    pub(crate) polled: u32,
    record: u64,
}

/// A QP with a CQ of its own. Using it makes its card the rig's current one.
pub(crate) struct Qp {
    pub(crate) number: u32,
    pub(crate) cq: Cq,
    pub(crate) context: QpContext,
    card: usize,
    buffer: u64,
    sent: u32,
    received: u32,
}

impl Qp {
    pub(crate) fn slot(&self, index: u32) -> u64 {
        self.buffer + u64::from(index % SEND_SLOTS) * SEND_STRIDE
    }
}

impl Rig {
    pub(crate) fn describe_cq(&mut self, log_size: u8) -> (Cq, CqContext) {
        let (ring, record) = (self.pages(1), self.pages(1));
        let pages = self.list(ring, 1);
        let mut context =
            CqContext { eqn: EQN as u8, pages, record_address: record.into(), ..CqContext::ZERO };
        context.set_log_size(log_size);
        context.set_uar(UAR);
        (Cq { number: self.index(), ring, entries: 1 << log_size, polled: 0, record }, context)
    }

    pub(crate) fn cq(&mut self, log_size: u8) -> Cq {
        let (cq, context) = self.describe_cq(log_size);
        self.send(Opcode::Sw2HwCq, 0, cq.number, &context).unwrap();
        cq
    }

    /// A QP that the card has not heard of yet.
    pub(crate) fn describe_qp(&mut self, service: Service, cq: Cq) -> Qp {
        let buffer = self.pages(2);
        let mut context = QpContext {
            pd: PD.into(),
            uar: UAR.into(),
            send_cqn: cq.number.into(),
            receive_cqn: cq.number.into(),
            record_address: self.pages(1).into(),
            pages: self.list(buffer, 2),
            ..QpContext::ZERO
        };
        context.set_service(service as u8);
        context.set_mtu(3);
        context.set_log_max_message(30);
        context.set_log_sq_size(SEND_SLOTS.ilog2() as u8);
        context.set_log_sq_stride(SEND_STRIDE.ilog2() as u8 - 4);
        context.set_log_rq_size(RECEIVE_SLOTS.ilog2() as u8);
        context.set_log_rq_stride(RECEIVE_STRIDE.ilog2() as u8 - 4);
        context.set_remote_access(RemoteAccess::all());
        context.set_retry_count(2);
        context.set_rnr_retry(2);
        context.set_min_rnr_timer(14);
        context.path.set_timeout(10);
        self.store(buffer, &[STAMP; PAGE_SIZE / 4]);
        Qp { number: self.index(), cq, context, card: self.current, buffer, sent: 0, received: 0 }
    }

    pub(crate) fn qp(&mut self, service: Service) -> Qp {
        let cq = self.cq(6);
        self.describe_qp(service, cq)
    }

    /// Takes a QP from reset to ready to send.
    pub(crate) fn start(&mut self, qp: &Qp) {
        self.current = qp.card;
        for opcode in [Opcode::Rst2InitQp, Opcode::Init2RtrQp, Opcode::Rtr2RtsQp] {
            self.send(opcode, 0, qp.number, &QpMailbox { context: qp.context, ..QpMailbox::ZERO })
                .unwrap();
        }
    }

    pub(crate) fn port_info(&mut self) -> PortInfo {
        self.send(Opcode::MadIfc, 0, 1, &Smp::get(Attribute::PortInfo, 1)).unwrap();
        zerocopy::transmute!(self.output::<Smp>().data)
    }

    pub(crate) fn connect(&mut self, one: &mut Qp, other: &mut Qp) {
        for _ in 0..2 {
            std::mem::swap(one, other);
            self.current = other.card;
            one.context.path.dlid = self.port_info().lid;
            one.context.remote_qpn = other.number.into();
            self.start(one);
        }
    }

    /// Two connected QPs, whose contexts `adjust` has had a look at.
    pub(crate) fn pair_with(
        &mut self,
        service: Service,
        adjust: impl FnOnce(&mut Qp, &mut Qp),
    ) -> (Qp, Qp) {
        let (mut one, mut other) = (self.qp(service), self.qp(service));
        adjust(&mut one, &mut other);
        self.connect(&mut one, &mut other);
        (one, other)
    }

    pub(crate) fn pair(&mut self) -> (Qp, Qp) {
        self.pair_with(Service::Rc, |_, _| ())
    }

    pub(crate) fn state(&mut self, qp: &Qp) -> QpState {
        self.current = qp.card;
        QpState::from_raw(self.query::<QpMailbox>(Opcode::QueryQp, qp.number).context.state())
            .unwrap()
    }

    /// Writes a signalled WQE, rings no doorbell, and returns its bytes.
    pub(crate) fn write_wqe(
        &mut self,
        qp: &mut Qp,
        opcode: SendOpcode,
        mut control: ControlSegment,
        segments: &[&[u8]],
    ) -> Vec<u8> {
        self.current = qp.card;
        let mut segments = segments.concat();
        segments.resize(segments.len().next_multiple_of(SIZE_UNIT), 0);
        control.owner_opcode |= ControlSegment::owner_opcode(opcode, qp.sent, SEND_SLOTS);
        control.flags |= ControlFlags::SIGNALED.bits();
        control.set_size(1 + (segments.len() / SIZE_UNIT) as u8);
        let wqe = [control.as_bytes(), &segments].concat();
        self.store(qp.slot(qp.sent), wqe.as_slice());
        self.store(qp.slot(qp.sent + SEND_SLOTS / 2 + 1) + CHUNK as u64, &STAMP);
        qp.sent += 1;
        wqe
    }

    pub(crate) fn write_uar(&mut self, uar: u32, offset: usize, bytes: &[u8]) {
        self.fabric.bar_write(self.current, UAR_BAR, uar as usize * PAGE_SIZE + offset, bytes);
    }

    pub(crate) fn ring(&mut self, uar: u32, qpn: u32) {
        self.write_uar(uar, SEND_DOORBELL, &send_doorbell(qpn).to_be_bytes());
    }

    pub(crate) fn post_with(
        &mut self,
        qp: &mut Qp,
        opcode: SendOpcode,
        control: ControlSegment,
        segments: &[&[u8]],
    ) {
        self.write_wqe(qp, opcode, control, segments);
        self.ring(UAR, qp.number);
    }

    pub(crate) fn post(&mut self, qp: &mut Qp, opcode: SendOpcode, segments: &[&[u8]]) {
        self.post_with(qp, opcode, ControlSegment::ZERO, segments);
    }

    /// Posts a WQE that completes at once.
    #[track_caller]
    pub(crate) fn perform(
        &mut self,
        qp: &mut Qp,
        opcode: SendOpcode,
        segments: &[&[u8]],
    ) -> Result<Cqe, Syndrome> {
        self.post(qp, opcode, segments);
        self.poll(qp).expect("a completion")
    }

    pub(crate) fn receive(&mut self, qp: &mut Qp, buffer: DataSegment) {
        self.current = qp.card;
        let queue = qp.buffer + u64::from(SEND_SLOTS) * SEND_STRIDE;
        let slot = queue + u64::from(qp.received % RECEIVE_SLOTS) * RECEIVE_STRIDE;
        self.store(slot, &[buffer, DataSegment::END_OF_LIST]);
        qp.received += 1;
        self.store(qp.context.record_address.get(), &qp.received.to_be_bytes());
    }

    pub(crate) fn poll(&mut self, qp: &mut Qp) -> Option<Result<Cqe, Syndrome>> {
        self.current = qp.card;
        let cq = &mut qp.cq;
        let cqe: Cqe = self.load(cq.ring + u64::from(cq.polled % cq.entries) * 32);
        if cqe.owner_opcode & Cqe::OWNER != Cqe::owner_at(cq.polled, cq.entries) {
            return None;
        }
        cq.polled += 1;
        self.store(cq.record, &cq.polled.to_be_bytes());
        Some(match cqe.opcode() {
            Cqe::OPCODE_ERROR => Err(Syndrome::from_raw(cqe.syndrome()).unwrap()),
            _ => Ok(cqe),
        })
    }

    /// The next completion, which must be there and be a success.
    #[track_caller]
    pub(crate) fn completion(&mut self, qp: &mut Qp) -> Cqe {
        self.poll(qp).expect("a completion").expect("a success")
    }

    pub(crate) fn arm(&mut self, cq: &Cq, arm: Arm, sequence: u32) {
        self.store(cq.record + 4, &CqRecord::arm_word(arm, sequence, cq.polled));
        self.write_uar(
            UAR,
            CQ_DOORBELL,
            CqDoorbell::new(arm, sequence, cq.number, cq.polled).as_bytes(),
        );
    }
}
