//! Multicast groups.

use mlx4::{Datagram, Qp};
use uverbs::sys::Syscalls;
use uverbs::{Access, ConnectOptions, Endpoint, Error, Gid};

use super::{Bench, Lab, slots, small};
use crate::Outcome;

const LID: u16 = 0xc001;

fn group(number: u8) -> Gid {
    Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, number])
}

/// Sends to a group, and then returns a bit for each of `members` that got it.
fn reached<S: Syscalls>(
    lab: &mut Lab<'_, '_, S>,
    members: &[Qp<Datagram>],
    gid: Gid,
) -> Outcome<u32> {
    let sink = lab.bench.pd.allocate(64 * members.len(), Access::LOCAL_WRITE)?;
    let from = members[0];
    let everyone = lab.destination(from, &Endpoint::group(gid, LID), &ConnectOptions::default())?;
    for (index, &qp) in members.iter().enumerate() {
        // SAFETY: nothing else touches the region, and every receive is taken before it goes.
        let room = unsafe { mlx4::Sge::new(sink.iova() + 64 * index as u64, 64, sink.lkey()) };
        lab.receiver(qp)?.receive(room, index as u64)?;
    }
    lab.sender(from)?.send_immediate_to((), &everyone, 1, 0)?;
    lab.sent()?;
    // A datagram of its own takes the receive of each that the group missed.
    for &qp in members {
        let to = lab.way(from, qp)?;
        lab.sender(from)?.send_immediate_to((), &to, 0, 0)?;
        lab.sent()?;
    }
    let mut bits = 0;
    for _ in members {
        let completion = lab.received()?;
        bits |= some!(completion.immediate()) << completion.id;
    }
    Ok(bits)
}

pub(super) fn a_group_reaches_its_members<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let qps: [Qp<Datagram>; 3] = [lab.qp(small())?, lab.qp(small())?, lab.qp(small())?];
    refused!(lab.join(qps[0], bench.context.gid(1, 0)?, LID), Error::Invalid(_));
    lab.join(qps[0], group(1), LID)?;
    lab.join(qps[2], group(1), LID)?;
    lab.join(qps[1], group(2), LID)?;
    refused!(lab.join(qps[2], group(1), LID), Error::Invalid(_));
    ensure!(reached(&mut lab, &qps, group(1))? == 0b101);
    refused!(lab.destroy_qp(qps[2], drop), Error::InUse(_));
    lab.leave(qps[0], group(1))?;
    refused!(lab.leave(qps[0], group(1)), Error::Invalid(_));
    ensure!(reached(&mut lab, &qps, group(1))? == 0b100);
    ensure!(reached(&mut lab, &qps, group(2))? == 0b010);
    // Dropping the owner leaves the groups that are left.
    Ok(())
}

pub(super) fn groups_come_and_go<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let qp = lab.qp::<Datagram>(small())?;
    (0..5).try_for_each(|number| lab.join(qp, group(number), LID))?;
    [2, 0, 4].into_iter().try_for_each(|number| lab.leave(qp, group(number)))?;
    for number in 0..5 {
        let is_member = number % 2 == 1;
        ensure!(reached(&mut lab, &[qp], group(number))? == u32::from(is_member));
    }
    ensure!(lab.slots_in_use() == 3 + 2);
    Ok(())
}
