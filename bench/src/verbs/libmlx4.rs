//! The packaged libmlx4 as a contender. Its loops are in `peers/libmlx4.c`.

use std::ffi::c_void;
use std::io;
use std::ptr::{self, NonNull};

use anyhow::{Context, Result, ensure};

use super::{Batch, Case, Inputs, RKEY, Request, Shape, Side};
use crate::tap::Tap;

type Peer = NonNull<c_void>;

/// What polling returns for a failed post or completion.
const FAILED: u64 = u64::MAX;

unsafe extern "C" {
    fn peer_open(
        tap: *const c_void,
        shape: &Shape,
        inline: *const u8,
        extended: bool,
    ) -> Option<Peer>;
    fn peer_close(peer: Peer);
    fn peer_qp_number(peer: Peer) -> u32;
    fn peer_prepare(peer: Peer, request: Request, batch: u32, rkey: u32);
    fn peer_post(peer: Peer, request: Request, batch: u32, targets: *const u64) -> bool;
    fn peer_poll(peer: Peer, batch: u32) -> u64;
    fn peer_write_and_poll(peer: Peer, targets: *const u64) -> u64;
}

/// libibverbs' two ways to poll. Which is faster depends on the case.
#[derive(PartialEq)]
pub(super) enum CqApi {
    /// `ibv_poll_cq`.
    Classic,
    /// `ibv_start_poll` on a single-threaded queue, which takes no lock.
    Extended,
}

pub(super) struct Libmlx4<'a> {
    peer: Peer,
    inputs: &'a Inputs,
    /// Boxed, because the C side keeps its address.
    _tap: Box<Tap<'a>>,
}

impl<'a> Libmlx4<'a> {
    pub(super) fn new(tap: Tap<'a>, inputs: &'a Inputs, case: &Case, api: CqApi) -> Result<Self> {
        let tap = Box::new(tap);
        let (address, inline) = (ptr::from_ref(&*tap).cast(), inputs.inline_data.as_ptr().cast());
        // SAFETY: the tap and the inline data outlive the peer, and the data has the stated shape.
        let peer = unsafe { peer_open(address, &inputs.shape, inline, api == CqApi::Extended) };
        let peer = peer.ok_or_else(io::Error::last_os_error).context("cannot set libmlx4 up")?;
        // SAFETY: the peer is open, and has room for the largest batch.
        unsafe { peer_prepare(peer, case.request, case.batch as u32, RKEY) };
        Ok(Self { peer, inputs, _tap: tap })
    }
}

fn checked(sum: u64) -> Result<u64> {
    ensure!(sum != FAILED, "libmlx4 reported a failure");
    Ok(sum)
}

impl Side for Libmlx4<'_> {
    fn qp_number(&self) -> u32 {
        // SAFETY: the peer is open.
        unsafe { peer_qp_number(self.peer) }
    }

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
