//! The bytes that are bounced, and their check.

use anyhow::{Result, bail, ensure};
use mlx4::Grh;

use crate::options::{Options, Transport};

/// With `-c`, rdma-core's programs expect a zero this often.
const CHECK_STRIDE: usize = 4096;

pub(crate) struct Message {
    pub(crate) bytes: Vec<u8>,
    /// Where it starts in a receive.
    offset: usize,
    /// Any server answers with the client's own message. rdma-core's clients have another, which
    /// agrees with ours only at the start of each page.
    check_step: usize,
}

impl Message {
    pub(crate) fn new(options: &Options) -> Self {
        Self {
            bytes: (0..options.size()).map(|at| (at % CHECK_STRIDE % 251) as u8).collect(),
            offset: if options.transport == Transport::Ud { Grh::LEN } else { 0 },
            check_step: if options.host.is_some() { 1 } else { CHECK_STRIDE },
        }
    }

    /// The bytes that a receive needs for it.
    pub(crate) fn room(&self) -> usize {
        self.offset + self.bytes.len()
    }

    pub(crate) fn check(&self, received: &[u8]) -> Result<()> {
        let received = received.get(self.offset..).unwrap_or_default();
        ensure!(
            received.len() == self.bytes.len(),
            "a message has {} bytes; give both ends the same -s",
            received.len()
        );
        let mut pairs = received.iter().zip(&self.bytes).step_by(self.check_step);
        let wrong = pairs.position(|(is, ought)| is != ought);
        wrong.map_or(Ok(()), |nth| bail!("invalid data at byte {}", nth * self.check_step))
    }
}
