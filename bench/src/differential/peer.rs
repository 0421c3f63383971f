//! libmlx4's side, and the terms that both sides are compared in: those of libibverbs.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};

use mlx4::QpType;

use crate::tap::Tap;

/// `enum ibv_wr_opcode`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(super) enum Opcode {
    Write = 0,
    WriteImmediate = 1,
    Send = 2,
    SendImmediate = 3,
    Read = 4,
    CompareSwap = 5,
    FetchAdd = 6,
    SendInvalidate = 9,
}

/// `enum ibv_send_flags`.
pub(super) const FENCE: u32 = 1 << 0;
pub(super) const SIGNALED: u32 = 1 << 1;
pub(super) const SOLICITED: u32 = 1 << 2;
pub(super) const INLINE: u32 = 1 << 3;

#[derive(Debug)]
#[repr(C)]
pub(super) struct Setup {
    /// A [`QpType`], whose numbers are those of `enum ibv_qp_type`.
    pub(super) transport: u32,
    pub(super) depth: u32,
    pub(super) send_pieces: u32,
    pub(super) receive_pieces: u32,
    pub(super) inline_limit: u32,
    pub(super) shared: u32,
    pub(super) lid: u32,
    pub(super) service_level: u32,
    pub(super) global: u32,
    pub(super) hop_limit: u32,
    pub(super) traffic_class: u32,
    pub(super) flow_label: u32,
    pub(super) gid: [u8; 16],
}

impl Setup {
    pub(super) fn is(&self, transport: QpType) -> bool {
        self.transport == transport as u32
    }
}

/// `struct ibv_sge`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Piece {
    pub(super) address: u64,
    pub(super) len: u32,
    pub(super) key: u32,
}

#[derive(Debug)]
#[repr(C)]
pub(super) struct Request<'a> {
    pub(super) id: u64,
    pub(super) address: u64,
    pub(super) operand: u64,
    pub(super) compare: u64,
    pub(super) opcode: Opcode,
    pub(super) flags: u32,
    pub(super) immediate: u32,
    /// The remote key, or the Q_Key.
    pub(super) key: u32,
    /// The remote queue pair, or the remote shared receive queue.
    pub(super) target: u32,
    pub(super) count: u32,
    /// With [`INLINE`], the first is the data, at the CPU's address.
    pub(super) pieces: &'a [Piece; 8],
}

#[derive(Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Outcome {
    pub(super) id: u64,
    pub(super) status: u32,
    pub(super) vendor_code: u32,
    pub(super) opcode: u32,
    pub(super) len: u32,
    pub(super) flags: u32,
    pub(super) immediate: u32,
    pub(super) qpn: u32,
    pub(super) lid: u32,
    pub(super) service_level: u32,
    pub(super) path_bits: u32,
}

unsafe extern "C" {
    fn mirror_open(tap: *const c_void, setup: &Setup) -> Option<NonNull<c_void>>;
    fn mirror_close(mirror: NonNull<c_void>);
    fn mirror_send(mirror: NonNull<c_void>, request: &Request) -> bool;
    fn mirror_receive(mirror: NonNull<c_void>, request: &Request) -> bool;
    fn mirror_poll(mirror: NonNull<c_void>, outcome: &mut Outcome) -> bool;
}

pub(super) struct Peer<'a> {
    mirror: NonNull<c_void>,
    _tap: &'a Tap<'a>,
}

impl<'a> Peer<'a> {
    pub(super) fn new(tap: &'a Tap<'a>, setup: &Setup) -> io::Result<Self> {
        // SAFETY: the tap outlives the peer.
        let mirror = unsafe { mirror_open(ptr::from_ref(tap).cast(), setup) };
        Ok(Self { mirror: mirror.ok_or_else(io::Error::last_os_error)?, _tap: tap })
    }

    /// # Safety
    ///
    /// Inline data is there to be read.
    pub(super) unsafe fn send(&mut self, request: &Request) {
        // SAFETY: the peer is open, and the caller's contract.
        assert!(unsafe { mirror_send(self.mirror, request) }, "libmlx4 refused {request:?}");
    }

    pub(super) fn receive(&mut self, request: &Request) {
        // SAFETY: the peer is open, and its card never follows an address.
        assert!(unsafe { mirror_receive(self.mirror, request) }, "libmlx4 refused {request:?}");
    }

    pub(super) fn poll(&mut self) -> Option<Outcome> {
        let mut outcome = Outcome::default();
        // SAFETY: the peer is open.
        unsafe { mirror_poll(self.mirror, &mut outcome) }.then_some(outcome)
    }
}

impl Drop for Peer<'_> {
    fn drop(&mut self) {
        // SAFETY: the peer is open, and this is its last use.
        unsafe { mirror_close(self.mirror) }
    }
}
