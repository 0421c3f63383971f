//! Creating and destroying queues, when that goes wrong.

use mlx4::ethernet::{Filter, Frame, Hashed, Offload, RxConfig, RxGroup, TxConfig, TxQueue};
use uverbs::command::Verb;
use uverbs::sys::Syscalls;
use uverbs::{Errno, Error, WorkError, WorkStatus};

use super::Bench;
use super::packet::{Packet, TO};
use super::rig::{BUFFERS, Frames, Rig, pool, rx_config, tx_config, until};
use crate::Outcome;

pub(super) fn impossible_settings_are_refused<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let (rx, tx, any) = (rx_config(), tx_config(), Filter::to(TO));
    let mut group = |config| RxGroup::new(&bench.pd, &config, &mut rig.cache);
    refused!(group(RxConfig { queues: 0, ..rx }), Error::Invalid(_));
    refused!(group(RxConfig { queues: 3, ..rx }), Error::Invalid(_));
    refused!(group(RxConfig { depth: 0, ..rx }), Error::Invalid(_));
    refused!(group(RxConfig { hashed: Hashed::TCP, ..rx }), Error::Invalid(_));
    refused!(group(RxConfig { port: 3, ..rx }), Error::OverLimit { asked: 3, .. });
    refused!(group(RxConfig { queues: 128, ..rx }), Error::OverLimit { asked: 128, .. });
    refused!(group(RxConfig { depth: u32::MAX, ..rx }), Error::OverLimit { .. });
    refused!(group(RxConfig { segments: u32::MAX, ..rx }), Error::OverLimit { .. });

    let queue = |config| TxQueue::<S>::new(&bench.pd, &config);
    refused!(queue(TxConfig { segments: 0, ..tx }), Error::Invalid(_));
    refused!(queue(TxConfig { depth: u32::MAX, ..tx }), Error::OverLimit { .. });
    refused!(queue(TxConfig { segments: u32::MAX, ..tx }), Error::OverLimit { .. });
    refused!(queue(TxConfig { inline: u32::MAX, ..tx }), Error::OverLimit { .. });

    refused!(rig.rx.steer(Filter { vlan: Some(4096), ..any }), Error::OverLimit { .. });
    refused!(rig.rx.steer(Filter { priority: 4096, ..any }), Error::OverLimit { .. });
    refused!(rig.rx.steer(Filter { source_port: Some(1), ..any }), Error::Invalid(_));
    for mtu in [0, u16::MAX] {
        ensure!(
            bench.context.set_mtu(1, mtu).err().and_then(|error| error.errno())
                == Some(Errno::EINVAL)
        );
    }
    rig.finish()
}

pub(super) fn a_failure_at_any_step_leaves_nothing<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let pd = bench.context.create_pd()?;
    let (pool, held) = (pool(&pd, 8, 64)?, bench.probe.held());
    for passing in 0.. {
        let mut cache = pool.cache(4)?;
        bench.probe.fail_after(passing, Errno::ENOMEM);
        let outcome = (|| {
            let mut rx =
                RxGroup::new(&pd, &RxConfig { queues: 2, depth: 4, ..rx_config() }, &mut cache)?;
            rx.steer(Filter::to(TO))?;
            Ok::<_, Error>((rx, TxQueue::<S>::new(&pd, &tx_config())?))
        })();
        let injected = bench.probe.disarm();
        ensure!(
            outcome.map(drop).err().map(|error| error.errno())
                == injected.then_some(Some(Errno::ENOMEM))
        );
        cache.flush();
        ensure!(bench.probe.held() == held && pool.available() == 8);
        if !injected {
            ensure!(passing >= 25);
            break;
        }
    }
    drop(pool);
    // The backend refuses this while any queue is left in the domain.
    Ok(pd.destroy()?)
}

pub(super) fn a_failed_destroy_can_be_repeated<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    for verb in [Verb::DestroyFlow, Verb::DestroyQp, Verb::DestroyTable, Verb::DestroyWq] {
        bench.probe.fail(verb, 1, Errno::EIO);
        rig.rx = handed_back!(rig.rx.destroy(&mut rig.cache), Error::Command { .. });
        ensure!(rig.unused_buffers() == BUFFERS - rx_config().buffers());
    }
    bench.probe.fail(Verb::DestroyCq, 1, Errno::EIO);
    rig.rx = handed_back!(rig.rx.destroy(&mut rig.cache), Error::Command { .. });
    ensure!(rig.unused_buffers() == BUFFERS - rx_config().buffers());

    bench.probe.fail(Verb::DestroyQp, 1, Errno::EIO);
    rig.tx = handed_back!(rig.tx.destroy(&mut rig.cache), Error::Command { .. });
    rig.send(&Packet::SMALL.bytes(), Offload::None)?;
    bench.probe.fail(Verb::DestroyCq, 1, Errno::EIO);
    rig.tx = handed_back!(rig.tx.destroy(&mut rig.cache), Error::Command { .. });
    ensure!(rig.tx.room() == 0);
    rig.finish()
}

pub(super) fn buffers_of_another_domain_stop_a_queue<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let is_refusal = |outcome: Result<usize, Error>| match outcome {
        Err(Error::Work(WorkError { status: WorkStatus::LocalProtection, .. })) => Ok(true),
        other => Ok(other.map(|_| false)?),
    };
    let mut rig = Rig::new(bench, &rx_config(), &tx_config())?;
    let alien = pool(&bench.context.create_pd()?, 4, 64)?;
    let (mut cache, mut frames) = (alien.cache(1)?, Frames::new());
    let mut rx = RxGroup::new(&bench.pd, &RxConfig { depth: 2, ..rx_config() }, &mut cache)?;
    rx.steer(Filter::to(TO))?;
    rig.send(&Packet::SMALL.bytes(), Offload::None)?;
    until(bench, || is_refusal(rx[0].rx_burst(&mut cache, &mut frames)))?;
    ensure!(frames.is_empty() && rx[0].counters().errors != 0);

    frames.extend(cache.take().map(Frame::new));
    until(bench, || is_refusal(rig.tx.tx_burst(&mut cache, &mut frames)))?;
    ensure!(rig.tx.counters().errors == 1 && rig.tx.outstanding() == 0);
    drop((rx, cache));
    ensure!(alien.available() == 4);
    rig.finish()
}
