//! Meeting the other end over TCP, in the order that rdma-core's programs keep.

use std::net::{Ipv4Addr, TcpListener, TcpStream};

use anyhow::{Context as _, Result};
use mlx4::Endpoint;

use crate::PATIENCE;
use crate::exchange::Exchange;
use crate::options::{Options, Transport};

/// `ibv_srq_pingpong` always sends this many addresses.
const SRQ_RECORDS: usize = 256;

/// Tells the peer our endpoints, and gives its own to `connect`. Both ends are connected on return.
pub(crate) fn meet(
    options: &Options,
    mut own: Vec<Endpoint>,
    connect: impl FnOnce(&[Endpoint]) -> Result<()>,
) -> Result<()> {
    let Options { host, port, .. } = options;
    // rdma-core's programs send a global route header exactly if they are told a GID.
    if options.gid_idx.is_none() && own.iter().all(|endpoint| endpoint.lid != 0) {
        own.iter_mut().for_each(|endpoint| endpoint.gid = Default::default());
    }
    let stream = match host {
        Some(host) => TcpStream::connect((host.as_str(), *port))
            .with_context(|| format!("cannot reach {host}:{port}"))?,
        None => {
            let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, *port));
            listener.with_context(|| format!("cannot listen on port {port}"))?.accept()?.0
        }
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    let records = if options.transport == Transport::Srq { SRQ_RECORDS } else { 1 };
    let mut exchange = Exchange { stream, records };
    if host.is_some() {
        exchange.tell(&own)?;
        connect(&exchange.listen()?)?;
        exchange.say_done()
    } else {
        connect(&exchange.listen()?)?;
        exchange.tell(&own)?;
        exchange.hear_done()
    }
}
