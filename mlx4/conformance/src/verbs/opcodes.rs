//! The opcodes and flags beyond a plain send, write and read.

use mlx4::{
    BufferList, Done, Inline, ListSlot, QpConfig, QpLimits, Reliable, Requester, Unreliable,
};
use uverbs::sys::Syscalls;
use uverbs::{Access, Error, PostError, Work};

use super::{Bench, Lab, slots, small};
use crate::Outcome;
use crate::pattern::Pattern;

const ATOMIC: Access = Access::READ_WRITE.union(Access::REMOTE_ATOMIC);

pub(super) fn immediate_data_on_both_connections<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    immediate_data::<Reliable, S>(bench)?;
    immediate_data::<Unreliable, S>(bench)
}

fn immediate_data<T: Requester, S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.filled(300, Access::empty(), Pattern::Of(1))?;
    let mut sink = bench.pd.allocate(24, Access::LOCAL_WRITE)?;
    let target = bench.pd.allocate(300, Access::READ_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, far) = lab.pair::<T>(small())?;
    for id in 0..3 {
        lab.receiver(far)?.receive(sink.buffer(8 * id..8 * id + 8)?, id as u64)?;
    }
    let mut sender = lab.sender(near)?;
    sender.send_immediate(Inline(b"note"), 0x0102_0304, 0)?;
    sender.write_immediate(source.buffer(0..300)?, &target.remote(), 0xfffe_fdfc, 1)?;
    sender.send((), 2)?;
    drop(sender);
    ensure!([lab.sent()?, lab.sent()?, lab.sent()?] == [Done::Sent, Done::Written, Done::Sent]);
    for (done, immediate, bytes) in [
        (Done::Received { len: 4 }, Some(0x0102_0304), &b"note"[..]),
        (Done::Notified { len: 300 }, Some(0xfffe_fdfc), b""),
        (Done::Received { len: 0 }, None, b""),
    ] {
        let mut completion = lab.received()?;
        ensure!((completion.done()?, completion.immediate()) == (done, immediate));
        ensure!(some!(completion.take_buffer()).bytes()? == bytes);
    }
    ensure!(Pattern::Of(1).is_in(&target, 0..300)?);
    Ok(())
}

pub(super) fn atomics_fetch_the_old_value<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(8, Access::LOCAL_WRITE)?;
    let target = bench.pd.allocate(16, ATOMIC)?;
    let word = target.remote().at(8)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, _) = lab.pair::<Reliable>(small())?;
    let (mut old, mut value) = (sink.buffer(0..8)?, 0_u64);
    // The second swap does not match, and the last sum wraps.
    for (expected, operand) in
        [(Some(0), 0x0102_0304_0506_0708), (Some(0), 9), (None, 0xff), (None, u64::MAX), (None, 0)]
    {
        match expected {
            Some(expected) => {
                lab.sender(near)?.compare_and_swap(old, &word, expected, operand, 0)?
            }
            None => lab.sender(near)?.fetch_and_add(old, &word, operand, 0)?,
        }
        let mut completion = lab.queues.wait(lab.sends, super::PATIENCE)?;
        ensure!(completion.done()? == expected.map_or(Done::Added, |_| Done::Swapped));
        old = some!(completion.take_buffer());
        ensure!(old.bytes()? == value.to_ne_bytes());
        value = match expected {
            Some(expected) => {
                if value == expected {
                    operand
                } else {
                    value
                }
            }
            None => value.wrapping_add(operand),
        };
    }
    let mut bytes = [[0xaa; 8]; 2];
    target.read(0, bytes.as_flattened_mut())?;
    ensure!(bytes == [[0; 8], value.to_ne_bytes()]);
    Ok(())
}

pub(super) fn a_fence_waits_for_a_read<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut sink = bench.pd.allocate(4096, Access::LOCAL_WRITE)?;
    let target = bench.filled(4096, Access::READ_WRITE, Pattern::Of(2))?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let (near, _) = lab.pair::<Reliable>(small())?;
    let mut sender = lab.sender(near)?;
    sender.read(sink.buffer(0..4096)?, &target.remote(), 0)?;
    sender.write(Inline(&[0; 8]), &target.remote().at(4088)?, Work::signalled(1).fenced())?;
    drop(sender);
    ensure!([lab.sent()?, lab.sent()?] == [Done::Read, Done::Written]);
    ensure!(Pattern::Of(2).is_in(&sink, 0..4096)? && Pattern::Zeros.is_in(&target, 4088..4096)?);
    Ok(())
}

pub(super) fn impossible_reads_and_atomics_are_refused<S: Syscalls>(
    bench: &Bench<'_, S>,
) -> Outcome {
    let mut sink = bench.pd.allocate(64, Access::LOCAL_WRITE)?;
    let target = bench.filled(64, Access::READ_WRITE, Pattern::Of(3))?;
    let remote = target.remote();
    let (mut room, mut slots) = ([const { ListSlot::new() }; 31], slots());
    let mut lab = Lab::new(bench, &mut slots)?;
    let limits = QpLimits { send_pieces: 32, ..small().limits };
    let (_, qp) = lab.pair::<Reliable>(QpConfig { limits, ..small() })?;

    let mut list = BufferList::new(&mut room)?;
    for count in [31, 30] {
        (0..count).try_for_each(|at| Ok::<_, Error>(list.push(sink.buffer(at..at + 1)?)?))?;
        let posted = lab.sender(qp)?.read(list, &remote, 0);
        list = match count {
            31 => handed_back!(posted, Error::Post(PostError::TooManyPieces)),
            _ => some!(lab.queues.wait(lab.sends, crate::loopback::PATIENCE)?.take_list()),
        };
        ensure!(list.drain().len() == count);
    }
    ensure!(Pattern::Of(3).is_in(&sink, 0..30)?);

    for (len, place, expected) in [
        (7, 0..8, PostError::NotAWord),
        (8, 4..12, PostError::NotAWord),
        (8, 8..12, PostError::TooLong),
    ] {
        let refusal =
            lab.sender(qp)?.fetch_and_add(sink.buffer(0..len)?, &remote.slice(place)?, 1, 0);
        ensure!(some!(refusal.err()).error == expected);
    }
    // The region has no atomic right.
    lab.sender(qp)?.fetch_and_add(sink.buffer(0..8)?, &remote, 1, 0)?;
    fails_with!(lab.sent(), RemoteAccess);
    ensure!(Pattern::Of(3).is_in(&target, 0..64)?);
    Ok(())
}

pub(super) fn short_messages_arrive_inline<S: Syscalls>(bench: &Bench<'_, S>) -> Outcome {
    let mut source = bench.filled(80, Access::empty(), Pattern::Of(4))?;
    let mut sink = bench.pd.allocate(80, Access::LOCAL_WRITE)?;
    let mut slots = slots();
    let mut lab = Lab::new(bench, &mut slots)?;
    let limits = QpLimits { inline_receive: 50, ..small().limits };
    let (near, far) = lab.pair::<Reliable>(QpConfig { limits, ..small() })?;
    ensure!(lab.limits(far)?.inline_receive == 64);
    let too_small = sink.buffer(0..63)?;
    refused!(
        lab.inline_receiver(far)?.receive(too_small, 0),
        Error::Post(PostError::NoRoomForInline)
    );
    for len in [1, 15, 16, 17, 63, 64, 65, 80, 2, 33] {
        Pattern::Zeros.fill(&mut sink, 0..80)?;
        lab.inline_receiver(far)?.receive(sink.buffer(0..80)?, 0)?;
        refused!(lab.receiver(far)?.receive((), 0), Error::Post(PostError::WrongReceiver));
        lab.sender(near)?.send(source.buffer(0..len)?, 0)?;
        lab.sent()?;
        let buffer = some!(lab.received()?.take_buffer());
        ensure!(buffer.len() == len && Pattern::Of(4).matches(0, buffer.bytes()?));
    }
    Ok(())
}
