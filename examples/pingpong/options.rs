//! The command line, which is that of rdma-core's programs.

use anyhow::{Context as _, Result};
use clap::{Parser, ValueEnum, value_parser};
use mlx4::Mtu;

use crate::device::Device;

/// Without HOST, waits for a client. With it, connects to that server.
#[derive(Parser)]
pub(crate) struct Options {
    /// Which of rdma-core's programs to be the peer of
    #[arg(long, default_value = "rc", ignore_case = true)]
    pub(crate) transport: Transport,
    /// A Linux device, `vfio:PCI_ADDRESS`, or `sim` for the built-in model, which reaches nobody
    #[arg(short = 'd', long = "ib-dev", default_value = "mlx4_0")]
    pub(crate) device: Device,
    /// The device's port
    #[arg(short = 'i', long, default_value_t = 1)]
    pub(crate) ib_port: u8,
    /// The TCP port of the exchange of addresses
    #[arg(short, long, default_value_t = 18515)]
    pub(crate) port: u16,
    /// The bytes in a message [default: 4096, or 1024 for ud]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    size: Option<u32>,
    /// The path MTU, which both ends must agree on
    #[arg(short, long, default_value = "1024", value_parser = mtu)]
    pub(crate) mtu: Mtu,
    /// The number of round trips
    #[arg(short = 'n', long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    pub(crate) iters: u32,
    /// The number of connections, for srq
    #[arg(short = 'q', long, default_value_t = 16, value_parser = value_parser!(u8).range(1..))]
    num_qp: u8,
    /// The service level
    #[arg(short = 'l', long, default_value_t = 0)]
    pub(crate) sl: u8,
    /// Sleep until a completion comes, instead of polling
    #[arg(short, long)]
    pub(crate) events: bool,
    /// Send a global route header from this GID
    #[arg(short, long)]
    pub(crate) gid_idx: Option<u8>,
    /// Check the data that comes back; give it to both ends
    #[arg(short, long)]
    pub(crate) chk: bool,
    /// The server
    pub(crate) host: Option<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Transport {
    Rc,
    Uc,
    Ud,
    Srq,
}

fn mtu(text: &str) -> Result<Mtu> {
    let all = [Mtu::Bytes256, Mtu::Bytes512, Mtu::Bytes1024, Mtu::Bytes2048, Mtu::Bytes4096];
    let bytes: u32 = text.parse()?;
    all.into_iter().find(|mtu| mtu.bytes() == bytes).context("not a power of two from 256 to 4096")
}

impl Options {
    pub(crate) fn size(&self) -> usize {
        self.size.unwrap_or(if self.transport == Transport::Ud { 1024 } else { 4096 }) as usize
    }

    pub(crate) fn lanes(&self) -> u32 {
        if self.transport == Transport::Srq { self.num_qp.into() } else { 1 }
    }
}
