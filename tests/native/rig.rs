//! Sending commands one by one, beneath the library's checks, and looking at the model.

use std::sync::{Arc, Mutex};

use mlx4::abi as private;
use mlx4::hw::command::{Opcode, Status};
use mlx4::native::Profile;
use mlx4::{Cq, Pd, Qp, QpConfig, Queues};
use mlx4_sim::{Options, SimCard, SimPlatform, Verdict};
use uverbs::abi::{self, QpAttrMask as Mask, QpState};
use uverbs::command::Neutral;
use uverbs::sys::Syscalls;
use uverbs::{Access, Errno, Error, Fault, Memory, Slot};
use zerocopy::FromBytes;

pub(crate) const PAGE: u64 = 4096;

pub(crate) type File<'a> = mlx4::native::File<'a, SimPlatform>;
pub(crate) type Context<'a, S = File<'a>> = mlx4::Context<'a, S>;

pub(crate) fn small() -> Options {
    Options { profile: Profile::SMALLEST, ..Options::default() }
}

pub(crate) fn open(options: &Options) -> SimCard {
    SimCard::open_with(options).unwrap()
}

pub(crate) fn context(card: &SimCard) -> Context<'_> {
    context_on(card.file().unwrap())
}

pub(crate) fn context_on<'a, S: Syscalls>(backend: S) -> Context<'a, S> {
    Context::open(backend, Vec::from_iter((0..64).map(|_| Slot::new())).leak()).unwrap()
}

/// A default queue pair on a completion queue of its own, which take two slots.
pub(crate) fn queue_pair<'c, S: Syscalls>(queues: &mut Queues<'c, S>, pd: &Pd<'c, S>) -> (Cq, Qp) {
    let config = QpConfig::default();
    let cq = queues.create_cq(config.completions()).unwrap();
    (cq, queues.create_qp(pd, cq, &config).unwrap())
}

/// The bytes that are allocated, and the pages that are mapped for DMA.
pub(crate) fn memory_held(platform: &SimPlatform) -> (usize, usize) {
    platform.model(|card| (card.host().allocated_bytes(), card.host().mapped_pages()))
}

/// Has the firmware refuse the next `times` commands with this opcode.
pub(crate) fn refuse(card: &SimCard, opcode: Opcode, mut times: usize, status: Status) {
    card.platform().model(|card| {
        card.on_command(move |command| {
            if command.opcode != opcode || times == 0 {
                return Verdict::Run;
            }
            times -= 1;
            Verdict::Fail(status)
        });
    });
}

/// A firmware command as the card got it.
#[derive(Clone, Debug)]
pub(crate) struct Posted {
    pub(crate) opcode: String,
    pub(crate) opcode_modifier: u8,
    pub(crate) input_modifier: u32,
    pub(crate) mailbox: Vec<u8>,
}

impl Posted {
    pub(crate) fn layout<T: FromBytes>(&self) -> T {
        T::read_from_prefix(&self.mailbox).unwrap().0
    }
}

/// Records firmware commands. Each call of the result takes those since the last.
pub(crate) fn record(platform: &SimPlatform) -> impl Fn() -> Vec<Posted> + use<> {
    let log = Arc::new(Mutex::new(Vec::new()));
    let writer = Arc::clone(&log);
    platform.model(|card| {
        card.watch_replies(move |command, _| {
            writer.lock().unwrap().push(Posted {
                opcode: format!("{:?}", command.opcode),
                opcode_modifier: command.opcode_modifier,
                input_modifier: command.input_modifier,
                mailbox: command.mailbox.to_vec(),
            });
        });
    });
    move || std::mem::take(&mut log.lock().unwrap())
}

#[track_caller]
pub(crate) fn fault<T>(outcome: Result<T, Error>) -> Fault {
    match outcome.map(drop) {
        Err(
            Error::Command { fault, .. } | Error::System { fault, .. } | Error::Pin { fault, .. },
        ) => fault,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[track_caller]
pub(crate) fn errno<T>(outcome: Result<T, Error>) -> Errno {
    fault(outcome).errno
}

pub(crate) fn address(memory: &Memory) -> u64 {
    memory.as_ptr().addr().get() as u64
}

/// A request to register `length` bytes at `start`, under that address.
pub(crate) fn region(pd_handle: u32, start: u64, length: u64) -> abi::RegMr {
    abi::RegMr { start, length, hca_va: start, pd_handle, access_flags: Access::READ_WRITE.bits() }
}

/// Raw commands. No work is ever posted to what they create, so the card touches none of the memory
/// that they name, except to fill a new CQ.
pub(crate) struct Raw<'a, S: Syscalls>(pub(crate) &'a Context<'a, S>);

impl<'a, S: Syscalls> Raw<'a, S> {
    pub(crate) fn send<C: Neutral>(&self, request: C) -> Result<C::Reply, Error> {
        // SAFETY: see the type.
        unsafe { self.0.execute(&request) }
    }

    pub(crate) fn pd(&self) -> Result<u32, Error> {
        // SAFETY: see the type.
        Ok(unsafe { self.0.execute_private(&abi::AllocPd {}, &()) }?.0.pd_handle)
    }

    pub(crate) fn register(
        &self,
        request: abi::RegMr,
    ) -> Result<(abi::RegMrReply, private::RegionReply), Error> {
        // SAFETY: see the type.
        unsafe { self.0.execute_private(&request, &()) }
    }

    pub(crate) fn reregister(
        &self,
        request: abi::ReregMr,
    ) -> Result<(abi::ReregMrReply, private::RegionReply), Error> {
        // SAFETY: see the type.
        unsafe { self.0.execute_private(&request, &()) }
    }

    pub(crate) fn deregister(&self, mr_handle: u32) -> Result<(), Error> {
        self.send(abi::DeregMr { mr_handle })
    }

    /// Memory for one queue: a page for its doorbell record, then its ring, with no valid WQE.
    pub(crate) fn queue_memory(&self) -> Memory<'a> {
        let mut memory = self.0.allocate(16 * PAGE as usize).unwrap();
        memory.bytes_mut().unwrap()[PAGE as usize..].fill(0xff);
        memory
    }

    pub(crate) fn cq(&self, memory: &Memory, cqe: u32) -> Result<u32, Error> {
        let request = abi::CreateCq { cqe, comp_channel: -1, ..Default::default() };
        let rings =
            private::CreateCq { buf_addr: address(memory) + PAGE, db_addr: address(memory) + 8 };
        // SAFETY: `queue_memory` has room for any ring that a test asks for and the driver accepts.
        Ok(unsafe { self.0.execute_private(&request, &rings) }?.0.cq_handle)
    }

    pub(crate) fn qp(
        &self,
        (request, rings): (abi::CreateQp, private::CreateQp),
    ) -> Result<u32, Error> {
        // SAFETY: see the type.
        Ok(unsafe { self.0.execute_private(&request, &rings) }?.0.qp_handle)
    }

    pub(crate) fn modify(&self, qp_handle: u32, request: abi::ModifyQp) -> Result<(), Error> {
        self.send(abi::ModifyQp { qp_handle, ..request })
    }
}

/// A request for a small RC queue pair in [`Raw::queue_memory`].
pub(crate) fn rc_qp(
    memory: &Memory,
    pd_handle: u32,
    cqs: [u32; 2],
) -> (abi::CreateQp, private::CreateQp) {
    let request = abi::CreateQp {
        pd_handle,
        send_cq_handle: cqs[0],
        recv_cq_handle: cqs[1],
        max_send_wr: 31,
        max_recv_wr: 20,
        max_send_sge: 1,
        max_recv_sge: 3,
        qp_type: abi::QPT_RC,
        ..Default::default()
    };
    let rings = private::CreateQp {
        buf_addr: address(memory) + PAGE,
        db_addr: address(memory) + 4,
        log_sq_bb_count: 6,
        log_sq_stride: 7,
        ..Default::default()
    };
    (request, rings)
}

/// A transition that gives the attributes in `mask`. No two attributes have the same value.
pub(crate) fn transition(state: QpState, mask: Mask) -> abi::ModifyQp {
    let dest =
        abi::QpDest { dlid: 0x77, sl: 3, src_path_bits: 1, port_num: 1, ..Default::default() };
    abi::ModifyQp {
        dest,
        alt_dest: abi::QpDest { dlid: 0x88, port_num: 2, ..dest },
        attr_mask: (mask | Mask::STATE).bits(),
        qp_state: state as u8,
        rq_psn: 0x12_3456,
        sq_psn: 0xab_cdef,
        dest_qp_num: 0x4321,
        qp_access_flags: (Access::REMOTE_READ | Access::REMOTE_WRITE).bits(),
        path_mtu: 4,
        max_rd_atomic: 33,
        max_dest_rd_atomic: 9,
        min_rnr_timer: 12,
        port_num: 1,
        timeout: 14,
        retry_cnt: 6,
        rnr_retry: 5,
        alt_port_num: 2,
        alt_timeout: 17,
        ..Default::default()
    }
}

/// The transitions from reset to ready-to-send, each with just what it needs.
pub(crate) fn connection() -> [abi::ModifyQp; 3] {
    let responder = Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
    [
        transition(QpState::Init, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS),
        transition(QpState::ReadyToReceive, Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | responder),
        transition(QpState::ReadyToSend, Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC | retries),
    ]
}

pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(0x6d6c_7834);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
