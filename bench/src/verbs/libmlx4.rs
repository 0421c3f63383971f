//! The packaged libmlx4 as a contender. Its loops are in `peers/libmlx4.c`.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, ensure};

use super::plan::{Inputs, RKEY, Request, Shape, Step};
use super::tuned::{Batch, Tuned};
use super::{Scripted, Side};
use crate::tap::Tap;

type Peer = NonNull<c_void>;

/// What polling returns for a failed post or completion.
const FAILED: u64 = u64::MAX;

unsafe extern "C" {
    fn peer_open(
        tap: *const c_void,
        sibling: Option<Peer>,
        shape: &Shape,
        inline: *const u8,
        rkey: u32,
        extended: bool,
    ) -> Option<Peer>;
    fn peer_close(peer: Peer);
    fn peer_qp_number(peer: Peer, index: u32) -> u32;
    fn peer_prepare(peer: Peer, request: Request, batch: u32);
    fn peer_follow(peer: Peer, steps: *const Step, batch: u32) -> bool;
    fn peer_drain(peer: Peer) -> u64;
    fn peer_post(peer: Peer, request: Request, batch: u32, targets: *const u64) -> bool;
    fn peer_poll(peer: Peer, batch: u32) -> u64;
    fn peer_write_and_poll(peer: Peer, targets: *const u64) -> u64;
}

/// libibverbs' two ways to poll. Which is faster depends on the case.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CqApi {
    /// `ibv_poll_cq`.
    Classic,
    /// `ibv_start_poll` on a single-threaded queue, which takes no lock.
    Extended,
}

/// Where the peer gets its context.
pub(crate) enum Origin<'a> {
    Tap(&'a Tap<'a>),
    /// The first device of the real kernel.
    Linux,
}

pub(crate) struct Libmlx4<'a> {
    peer: Peer,
    inputs: &'a Inputs,
    api: CqApi,
}

// SAFETY: libibverbs' objects belong to no thread.
unsafe impl Send for Libmlx4<'_> {}

impl<'a> Libmlx4<'a> {
    pub(crate) fn new(origin: Origin<'a>, inputs: &'a Inputs, api: CqApi) -> Result<Self> {
        let tap =
            if let Origin::Tap(tap) = origin { ptr::from_ref(tap).cast() } else { ptr::null() };
        // SAFETY: the tap lives for `'a`.
        unsafe { Self::open(tap, None, inputs, api) }
    }

    /// More queues in the same context.
    ///
    /// # Safety
    ///
    /// The result is dropped before `self`.
    pub(super) unsafe fn sibling(&self) -> Result<Self> {
        // SAFETY: the caller's contract.
        unsafe { Self::open(ptr::null(), Some(self.peer), self.inputs, self.api) }
    }

    /// # Safety
    ///
    /// The tap or the sibling outlives the result.
    unsafe fn open(
        tap: *const c_void,
        sibling: Option<Peer>,
        inputs: &'a Inputs,
        api: CqApi,
    ) -> Result<Self> {
        let (inline, extended) = (inputs.inline(0).as_ptr(), api == CqApi::Extended);
        // SAFETY: the caller's contract, and the inline data outlives the peer.
        let peer = unsafe { peer_open(tap, sibling, &inputs.shape, inline, RKEY, extended) };
        let peer = peer.ok_or_else(io::Error::last_os_error).context("cannot set libmlx4 up")?;
        // SAFETY: the peer is open, and has room for the largest batch.
        unsafe { peer_prepare(peer, inputs.script[0].request, inputs.batch as u32) };
        Ok(Self { peer, inputs, api })
    }
}

fn checked(sum: u64) -> Result<u64> {
    ensure!(sum != FAILED, "libmlx4 reported a failure");
    Ok(sum)
}

impl Side for Libmlx4<'_> {
    fn qp_numbers(&self) -> Vec<u32> {
        // SAFETY: the peer is open, with that many queue pairs.
        (0..self.inputs.shape.qps)
            .map(|index| unsafe { peer_qp_number(self.peer, index) })
            .collect()
    }
}

impl Scripted for Libmlx4<'_> {
    fn follow(&mut self, steps: &[Step], batch: usize) -> Result<()> {
        // SAFETY: the peer is open, and was prepared for these inputs.
        let posted = unsafe { peer_follow(self.peer, steps.as_ptr(), batch as u32) };
        ensure!(posted, "libmlx4 refused a request");
        Ok(())
    }

    fn drain(&mut self) -> Result<u64> {
        // SAFETY: the peer is open.
        checked(unsafe { peer_drain(self.peer) })
    }
}

impl Tuned for Libmlx4<'_> {
    fn post(&mut self, request: Request, batch: Batch) -> Result<()> {
        // SAFETY: the peer is open, and there is a target for each request.
        let posted =
            unsafe { peer_post(self.peer, request, batch as u32, self.inputs.targets.as_ptr()) };
        ensure!(posted, "libmlx4 refused a request");
        Ok(())
    }

    fn poll(&mut self, batch: Batch) -> Result<u64> {
        // SAFETY: the peer is open, and has room for the largest batch.
        checked(unsafe { peer_poll(self.peer, batch as u32) })
    }

    fn write_and_poll(&mut self) -> Result<u64> {
        // SAFETY: as in `post`.
        checked(unsafe { peer_write_and_poll(self.peer, self.inputs.targets.as_ptr()) })
    }
}

impl Drop for Libmlx4<'_> {
    fn drop(&mut self) {
        // SAFETY: the peer is open, and this is its last use.
        unsafe { peer_close(self.peer) }
    }
}
