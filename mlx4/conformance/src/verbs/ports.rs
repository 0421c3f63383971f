//! Ports and their tables.

use mlx4::{Datagram, Done, QpConfig, Reliable};
use uverbs::sys::Syscalls;
use uverbs::{Access, Attachment, Error};

use super::{Bench, Lab, slots, small};
use crate::Outcome;

/// The default partition, without the bit of full membership.
const DEFAULT_PARTITION: u16 = 0x7fff;

pub(super) fn each_active_port_carries_traffic<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(64, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    for number in 1..=bench.context.device().phys_port_cnt {
        let port = bench.context.port(number)?;
        if number > 1 && port.require_active().is_err() {
            continue;
        }
        ensure!(bench.context.pkey(number, 0)? & DEFAULT_PARTITION == DEFAULT_PARTITION);
        refused!(bench.context.pkey(number, port.attributes.pkey_tbl_len), Error::System { .. });

        let config = QpConfig {
            attachment: Attachment { port: number, ..Attachment::default() },
            ..small()
        };
        let ((near, far), datagrams) = (lab.pair::<Reliable>(config)?, lab.qp::<Datagram>(config)?);
        ensure!(lab.query_qp(datagrams)?.attributes.port_num == number);
        ensure!(lab.endpoint(near)?.gid == bench.context.gid(number, 0)?);
        let to = lab.way(datagrams, datagrams)?;
        lab.receiver(far)?.receive((), 0)?;
        lab.sender(near)?.send((), 0)?;
        ensure!(lab.received()?.qp() == far.id() && lab.sent()? == Done::Sent);
        lab.receiver(datagrams)?.receive(sink.buffer(0..64)?, 0)?;
        lab.sender(datagrams)?.send_to((), &to, 0)?;
        ensure!(lab.received()?.qp() == datagrams.id() && lab.sent()? == Done::Sent);
    }
    Ok(())
}
