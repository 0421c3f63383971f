//! Posting: messages, and reads, writes and atomics on the targets.

use mlx4::sys::Syscalls;
use mlx4::{Buffer, Error, Grh, Inline, Payload, PostError, QpId, Rejected, Work};

use super::flights::Goal;
use super::links::{INLINE, Link, Near, Receives};
use super::{BUFFER_SIZE, Workload};
use crate::Noise;

const WORD: usize = size_of::<u64>();

/// Has one of the buffers hold `bytes`, or both between them.
fn spread<'c>(buffers: [Buffer<'c>; 2], bytes: &[u8], noise: &mut Noise<'_>) -> Vec<Buffer<'c>> {
    let is_list = noise.one_in(2);
    let (front, back) = bytes.split_at(if is_list { noise.below(bytes.len() + 1) } else { 0 });
    let mut buffers = Vec::from(buffers);
    buffers.iter_mut().zip([front, back]).for_each(|(buffer, part)| buffer.set(part).unwrap());
    buffers.split_off(usize::from(!is_list))
}

/// Evaluates `post` with `data` as the one of `buffers`, or as a list of them from `spare_lists`.
macro_rules! with_data {
    ($spare_lists:expr, $buffers:expr, |$data:ident| $post:expr) => {
        match <[Buffer<'_>; 1]>::try_from($buffers) {
            Ok([$data]) => $post,
            Err(buffers) => {
                let mut $data = $spare_lists.pop().unwrap();
                buffers.into_iter().for_each(|buffer| $data.push(buffer).unwrap());
                $post
            }
        }
    };
}

/// There was room, and the request fits its queue.
fn posted<P>(outcome: Result<(), Rejected<P, PostError>>) {
    outcome.unwrap();
}

impl<'c, S: Syscalls> Workload<'c, S> {
    /// Posts a receive, and a message for it.
    pub(super) fn send(&mut self, link: usize, noise: &mut Noise<'_>) -> Result<(), Error> {
        let Some(Link { near: Some(near), ends: [Some(qp), Some(far)], receives, .. }) =
            self.links[link]
        else {
            return Ok(());
        };
        let (Some(room), Some(data)) = (self.take(), self.take()) else { return Ok(()) };
        let skip = if matches!(near, Near::Datagram(..)) { Grh::LEN } else { 0 };
        if self.room(near)? == 0 || !self.receive(far, receives, room, skip, noise)? {
            return Ok(());
        }

        let (message, inline) = (self.flights.new_number(), noise.one_in(3));
        let len = noise.below(if inline { INLINE - WORD } else { BUFFER_SIZE / 2 });
        let bytes = [&message.to_ne_bytes()[..], &self.bytes(len)].concat();
        let goal = Goal::Send { message, reliably: matches!(near, Near::Reliable(_)) };
        if inline {
            let id = self.flights.launch(Some(qp), goal, &[]);
            self.post_message(near, Inline(&bytes), Work::signalled(id))?;
        } else {
            let data = spread(data, &bytes, noise);
            let id = self.flights.launch(Some(qp), goal, &data);
            with_data!(self.spare_lists, data, |data| self.post_message(
                near,
                data,
                work(id, noise)
            ))?;
        }
        self.flights.messages.insert(message, bytes);
        Ok(())
    }

    fn room(&mut self, near: Near) -> Result<u32, PostError> {
        Ok(match near {
            Near::Reliable(qp) => self.queues.sender(qp)?.room(),
            Near::Unreliable(qp) => self.queues.sender(qp)?.room(),
            Near::Datagram(qp, _) => self.queues.sender(qp)?.room(),
        })
    }

    fn post_message(
        &mut self,
        near: Near,
        data: impl Payload<'c>,
        work: Work,
    ) -> Result<(), Error> {
        posted(match near {
            Near::Reliable(qp) => self.queues.sender(qp)?.send(data, work),
            Near::Unreliable(qp) => self.queues.sender(qp)?.send_immediate(data, 1, work),
            Near::Datagram(qp, way) => self.queues.sender(qp)?.send_to(data, &way, work),
        });
        Ok(())
    }

    /// Says whether there was room.
    fn receive(
        &mut self,
        far: QpId,
        receives: Receives,
        mut buffers: [Buffer<'c>; 2],
        skip: usize,
        noise: &mut Noise<'_>,
    ) -> Result<bool, Error> {
        let (goal, flights) = (Goal::Receive { skip }, &mut self.flights);
        // A short first piece, so that messages reach the second.
        buffers[0].strip(noise.below(BUFFER_SIZE))?;
        let mut buffers = Vec::from(buffers);
        if matches!(receives, Receives::Inline) || noise.one_in(2) {
            buffers.remove(0);
        }
        match receives {
            Receives::Own => {
                let mut receiver = self.queues.receiver(far)?;
                if receiver.room() == 0 {
                    return Ok(false);
                }
                let id = flights.launch(Some(far), goal, &buffers);
                with_data!(self.spare_lists, buffers, |into| posted(receiver.receive(into, id)));
            }
            Receives::Shared => {
                let mut receiver = self.queues.shared_receiver(self.srq)?;
                if receiver.room() == 0 {
                    return Ok(false);
                }
                let id = flights.launch(None, goal, &buffers);
                with_data!(self.spare_lists, buffers, |into| posted(receiver.receive(into, id)));
            }
            Receives::Inline => {
                let mut receiver = self.queues.inline_receiver(far)?;
                if receiver.room() == 0 {
                    return Ok(false);
                }
                let id = flights.launch(Some(far), goal, &buffers);
                posted(receiver.receive(buffers.remove(0), id));
            }
        }
        Ok(true)
    }

    /// Reads, writes or adds to part of a target that is idle.
    pub(super) fn access(
        &mut self,
        link: usize,
        target: usize,
        noise: &mut Noise<'_>,
    ) -> Result<(), Error> {
        let Some(Link { near: Some(near @ Near::Reliable(qp)), .. }) = self.links[link] else {
            return Ok(());
        };
        let idle = self.targets[target].as_ref().and_then(|target| target.idle_bytes());
        let (Some(old), Some(data)) = (idle, self.take()) else { return Ok(()) };
        let is_atomic = noise.one_in(4);
        let offset = noise.below(old.len() - WORD + 1) & if is_atomic { !(WORD - 1) } else { !0 };
        let len =
            if is_atomic { WORD } else { 1 + noise.below(BUFFER_SIZE.min(old.len() - offset)) };
        let old = old[offset..offset + len].to_vec();
        // One request may have to prepare the key.
        if self.room(near)? < 2 {
            return Ok(());
        }
        let remote = self.begin_access(target, offset..offset + len, qp, noise)?;

        let goal = |new, fetches| Goal::Access { target, offset, new, fetches };
        if is_atomic {
            let (addend, [mut word, _]) = (self.contents.u64(..), data);
            let sum = u64::from_ne_bytes(*old.first_chunk().unwrap()).wrapping_add(addend);
            word.set_len(WORD)?;
            let goal = goal(sum.to_ne_bytes().into(), true);
            let id = self.flights.launch(Some(qp.id()), goal, std::slice::from_ref(&word));
            posted(self.queues.sender(qp)?.fetch_and_add(word, &remote, addend, work(id, noise)));
            return Ok(());
        }
        let (bytes, reads) = (self.bytes(len), noise.one_in(2));
        let data = spread(data, &bytes, noise);
        let goal = goal(if reads { old } else { bytes }, reads);
        let work = work(self.flights.launch(Some(qp.id()), goal, &data), noise);
        let mut sender = self.queues.sender(qp)?;
        with_data!(self.spare_lists, data, |data| posted(match reads {
            true => sender.read(data, &remote, work),
            false => sender.write(data, &remote, work),
        }));
        Ok(())
    }
}

fn work(id: u64, noise: &mut Noise<'_>) -> Work {
    Work { signalled: !noise.one_in(3), solicited: noise.one_in(4), ..Work::signalled(id) }
}
