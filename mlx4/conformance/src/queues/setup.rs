//! Creating and connecting queues.

use mlx4::{Inline, QpConfig, QpLimits, Queues};
use uverbs::command::Verb;
use uverbs::sys::Syscalls;
use uverbs::{Access, ConnectOptions, Endpoint, Errno, Error, Gid, PostError};

use super::Bench;
use crate::loopback::{Loopback, PATIENCE, slots};
use crate::{Failure, Outcome};

fn config(limits: QpLimits) -> QpConfig {
    QpConfig { limits, ..QpConfig::default() }
}

pub(super) fn limits_are_enforced_and_reported<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let (device, usual) = (bench.context.device(), QpLimits::default());
    let mut slots = slots();
    let mut queues = Queues::new(bench.context, &mut slots)?;
    let cq = queues.create_cq(200)?;
    ensure!(queues.cq_capacity(cq)? == 255);

    bench.probe.take_counts();
    refused!(queues.create_cq(device.max_cqe + 1), Error::OverLimit { .. });
    let too_large = [
        QpLimits { send_depth: device.max_qp_wr + 1, ..usual },
        QpLimits { receive_depth: u32::MAX, ..usual },
        QpLimits { send_pieces: device.max_sge + 1, ..usual },
        QpLimits { receive_pieces: device.max_sge + 1, ..usual },
        QpLimits { inline: 1000, ..usual },
    ];
    for limits in too_large {
        refused!(queues.create_qp(&bench.pd, cq, &config(limits)), Error::OverLimit { .. });
    }
    ensure!(bench.probe.take_counts().calls == 0);

    let qp = queues.create_qp(
        &bench.pd,
        cq,
        &config(QpLimits { receive_pieces: 3, inline: 29, ..usual }),
    )?;
    ensure!(
        queues.limits(qp)? == QpLimits { send_pieces: 6, receive_pieces: 4, inline: 88, ..usual }
    );
    Ok(())
}

pub(super) fn a_completion_queue_cannot_be_overbooked<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let depths = |send_depth, receive_depth| {
        config(QpLimits { send_depth, receive_depth, ..QpLimits::default() })
    };
    let mut slots = slots();
    let mut queues = Queues::new(bench.context, &mut slots)?;
    let (cq, other) = (queues.create_cq(15)?, queues.create_cq(15)?);
    refused!(
        queues.create_qp(&bench.pd, cq, &depths(8, 8)),
        Error::OverLimit { asked: 16, limit: 15, .. }
    );
    let split =
        queues.create_qp(&bench.pd, cq, &QpConfig { receive_cq: Some(other), ..depths(8, 15) })?;
    queues.create_qp(&bench.pd, cq, &depths(3, 4))?;
    refused!(queues.create_qp(&bench.pd, other, &depths(1, 0)), Error::OverLimit { .. });
    refused!(queues.destroy_cq(other), Error::InUse(_));
    queues.destroy_qp(split, drop)?;
    queues.create_qp(&bench.pd, cq, &depths(4, 4))?;
    Ok(queues.destroy_cq(other)?)
}

pub(super) fn impossible_peers_are_refused<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut queues = Queues::new(bench.context, &mut slots)?;
    let cq = queues.create_cq(QpConfig::default().completions())?;
    let qp = queues.create_qp(&bench.pd, cq, &QpConfig::default())?;
    let own = queues.endpoint(qp)?;
    refused!(queues.connect(qp, &Endpoint { mtu: 0, ..own }), Error::Invalid(_));
    refused!(
        queues.connect(qp, &Endpoint { qpn: (1 << 24).into(), ..own }),
        Error::OverLimit { .. }
    );
    let global = ConnectOptions { global_route: true, ..ConnectOptions::default() };
    refused!(
        queues.connect_with(qp, &Endpoint { gid: Gid::default(), ..own }, &global),
        Error::Invalid(_)
    );
    refused!(
        queues.connect_with(qp, &own, &ConnectOptions { retries: 8, ..global }),
        Error::OverLimit { .. }
    );
    refused!(queues.sender(qp)?.send((), 0), Error::Post(PostError::NotConnected));

    queues.connect_with(qp, &own, &global)?;
    refused!(queues.connect(qp, &own), Error::Invalid(_));
    let target = bench.pd.allocate(4, Access::READ_WRITE)?;
    queues.sender(qp)?.write(Inline(b"self"), &target.remote(), 0)?;
    Ok(queues.wait(cq, PATIENCE)?.status()?)
}

pub(super) fn a_failure_at_any_step_leaves_nothing<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let (pd, held) = (bench.context.create_pd()?, bench.probe.held());
    for passing in 0.. {
        let mut slots = slots();
        bench.probe.fail_after(passing, Errno::ENOMEM);
        let outcome = Loopback::new(&pd, &mut slots, QpLimits::default());
        let injected = bench.probe.disarm();
        ensure!(
            outcome.map(drop).map_err(|error| error.errno())
                == if injected { Err(Some(Errno::ENOMEM)) } else { Ok(()) }
        );
        ensure!(bench.probe.held() == held);
        if !injected {
            ensure!(passing >= 20);
            break;
        }
    }
    // The backend refuses this while any queue pair is left in the domain.
    pd.destroy().map_err(Failure::from)
}

pub(super) fn a_failed_connect_can_be_repeated<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let target = bench.pd.allocate(4, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut queues = Queues::new(bench.context, &mut slots)?;
    let cq = queues.create_cq(3 * QpConfig::default().completions())?;
    // The port query, and each of the two transitions.
    for passing in 0..3 {
        let qp = queues.create_qp(&bench.pd, cq, &QpConfig::default())?;
        let own = queues.endpoint(qp)?;
        bench.probe.fail_after(passing, Errno::EIO);
        refused!(
            queues.connect(qp, &own),
            Error::Command { verb: Verb::QueryPort | Verb::ModifyQp, .. }
        );
        queues.connect(qp, &own)?;
        queues.sender(qp)?.write(Inline(b"self"), &target.remote(), 0)?;
        queues.wait(cq, PATIENCE)?.status()?;
    }
    Ok(())
}

pub(super) fn owners_beyond_the_registers_use_doorbells<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let mut owners = [(); 32].map(|()| Queues::new(bench.context, &mut []).ok());
    let card_has_registers = some!(owners[0].as_ref()).has_blueflame();
    let target = bench.pd.allocate(4, Access::READ_WRITE)?;
    for register_is_free in [false, true] {
        let mut slots = slots();
        let mut link = Loopback::new(&bench.pd, &mut slots, QpLimits::default())?;
        ensure!(link.queues.has_blueflame() == (card_has_registers && register_is_free));
        let (sent, mut landed) = ([1, 2, 3, u8::from(register_is_free)], [0; 4]);
        link.queues.sender(link.near)?.write(Inline(&sent), &target.remote(), 0)?;
        link.next_near()?.status()?;
        target.read(0, &mut landed)?;
        ensure!(landed == sent);
        owners[0] = None;
    }
    Ok(())
}
