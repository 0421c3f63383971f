//! Two Soft-RoCE queue pairs that are connected to each other, and take one request at a time.

use uverbs::abi::{CreateCq, CreateQp, DestroyCq, DestroyQp, QPT_RC, WriteHeader};
use uverbs::sys::Syscalls;
use uverbs::{Attachment, Buffer, ConnectOptions, Error, Pd, QpControl, RemoteRegion};
use uverbs::{WorkError, WorkStatus};
use zerocopy::IntoBytes;

use super::Rxe;
use super::abi::{self, Completion, Dma, PostSend, SendRequest, SendWqe, Sge};
use super::ring::Ring;
use crate::card::PATIENCE;

/// The entry of the GID table that holds the interface's IPv4 address.
const IPV4_GID: u8 = 1;

pub(super) struct Link<'b, S: Syscalls> {
    backend: &'b S,
    qp_handle: u32,
    requests: Ring<'b, S>,
    completions: Ring<'b, S>,
}

impl<'b, S: Syscalls> Link<'b, S> {
    /// Lends `steps` a link. If it cannot be set up, its objects end with the file.
    pub(super) fn lend<const REREGISTERS: u32, T>(
        pd: &Pd<'b, Rxe<S, REREGISTERS>>,
        steps: impl FnOnce(&mut Self) -> T,
    ) -> Result<T, Error> {
        let (context, backend) = (pd.context(), pd.context().backend());
        let cq = CreateCq { cqe: 1, comp_channel: -1, ..CreateCq::default() };
        // SAFETY: the ring is the kernel's memory.
        let (cq, cq_ring) = unsafe { context.execute_private(&cq, &()) }?;
        let qp = CreateQp {
            pd_handle: pd.handle(),
            send_cq_handle: cq.cq_handle,
            recv_cq_handle: cq.cq_handle,
            max_send_wr: 1,
            max_send_sge: 1,
            qp_type: QPT_RC,
            ..CreateQp::default()
        };
        let create_qp = || {
            let attachment = Attachment { gid_index: IPV4_GID, ..Attachment::default() };
            // SAFETY: so are these.
            let (qp, rings) = unsafe { context.execute_private(&qp, &()) }?;
            // SAFETY: the queue pair is ours, and is destroyed only after the last use of this.
            let mut control = unsafe {
                QpControl::new(context, qp.qp_handle, qp.qpn, uverbs::QpType::Reliable, attachment)
            };
            control.init(context).map(|()| (control, rings))
        };
        let ((mut near, rings), (mut far, _)) = (create_qp()?, create_qp()?);
        near.connect(context, &far.endpoint(context)?, &ConnectOptions::default())?;
        far.connect(context, &near.endpoint(context)?, &ConnectOptions::default())?;

        let (requests, completions) =
            (Ring::map(backend, rings.sq_mi)?, Ring::map(backend, cq_ring)?);
        let outcome = steps(&mut Self { backend, qp_handle: near.handle(), requests, completions });
        // SAFETY: they are ours, and idle.
        unsafe {
            for qp in [near, far] {
                context.destroy(&DestroyQp { qp_handle: qp.handle(), reserved: 0 })?;
            }
            context.destroy(&DestroyCq { cq_handle: cq.cq_handle, reserved: 0 })?;
        }
        Ok(outcome)
    }

    fn run(&mut self, opcode: u32, local: &Buffer<'_>, remote: &RemoteRegion) -> Result<(), Error> {
        let length = local.len() as u32;
        let mut wr =
            SendRequest { opcode, send_flags: abi::SEND_SIGNALED, ..SendRequest::default() };
        (wr.wr[0], wr.wr[1]) = (remote.iova(), remote.rkey().into());
        let dma = Dma { length, resid: length, num_sge: 1, ..Dma::default() };
        let wqe = SendWqe { wr, iova: remote.iova(), dma, ..SendWqe::default() };
        let sge = Sge { addr: local.iova(), length, lkey: local.lkey() };
        self.requests.push(&[wqe.as_bytes(), sge.as_bytes()].concat());
        self.ring_doorbell()?;

        let deadline = self.backend.now() + PATIENCE;
        let Completion { status, vendor_err, .. } = loop {
            if let Some(completion) = self.completions.pop() {
                break completion;
            }
            // An error would free the buffer while the request may still use it.
            assert!(self.backend.now() < deadline, "Soft-RoCE completed nothing");
            self.backend.relax();
        };
        let status = match status {
            abi::WC_SUCCESS => return Ok(()),
            abi::WC_LOC_QP_OP_ERR => WorkStatus::LocalOperation,
            abi::WC_LOC_PROT_ERR => WorkStatus::LocalProtection,
            abi::WC_WR_FLUSH_ERR => WorkStatus::Flushed,
            abi::WC_REM_INV_REQ_ERR => WorkStatus::RemoteInvalidRequest,
            abi::WC_REM_ACCESS_ERR => WorkStatus::RemoteAccess,
            _ => WorkStatus::Unknown,
        };
        Err(WorkError { status, vendor_code: vendor_err as u8 }.into())
    }

    fn ring_doorbell(&self) -> Result<(), Error> {
        let mut first_refused = 0_u32;
        let request = PostSend {
            response: (&raw mut first_refused).expose_provenance() as u64,
            qp_handle: self.qp_handle,
            // The kernel wants a plausible size even for no requests.
            wqe_size: size_of::<SendRequest>() as u32,
            ..PostSend::default()
        };
        let in_words = ((size_of::<WriteHeader>() + size_of_val(&request)) / 4) as u16;
        let header = WriteHeader { command: abi::CMD_POST_SEND, in_words, out_words: 1 };
        // SAFETY: the reply has its word, and the request in the ring has its buffer.
        unsafe { self.backend.write(&[header.as_bytes(), request.as_bytes()].concat()) }
            .map_err(|fault| Error::System { action: "ring the doorbell", fault })
    }
}

impl<'c, S: Syscalls> mlx4_conformance::Link<'c> for Link<'_, S> {
    fn write(&mut self, from: Buffer<'c>, to: &RemoteRegion) -> Result<(), Error> {
        self.run(abi::WR_RDMA_WRITE, &from, to)
    }

    fn read(&mut self, into: Buffer<'c>, from: &RemoteRegion) -> Result<(), Error> {
        self.run(abi::WR_RDMA_READ, &into, from)
    }
}
