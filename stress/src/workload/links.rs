//! Pairs of queue pairs of each transport: making, breaking and ending them.

use mlx4::sys::Syscalls;
use mlx4::{
    ConnectOptions, Connected, Datagram, Destination, Error, Qp, QpConfig, QpId, QpLimits,
    Reliable, Transport, Unreliable,
};

use super::{DEPTH, Workload};
use crate::Noise;

pub(super) const INLINE: usize = 100;

/// The end that makes the requests.
#[derive(Clone, Copy)]
pub(super) enum Near {
    Reliable(Qp),
    Unreliable(Qp<Unreliable>),
    Datagram(Qp<Datagram>, Destination),
}

/// Where the other end gets its receives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Receives {
    Own,
    Shared,
    Inline,
}

pub(super) struct Link {
    /// The near and the far queue pair, as far as they exist.
    pub(super) ends: [Option<QpId>; 2],
    /// `None` unless the link works.
    pub(super) near: Option<Near>,
    pub(super) receives: Receives,
    pub(super) numbers: [u32; 2],
}

impl Link {
    pub(super) fn works(&self) -> bool {
        self.near.is_some()
    }
}

impl<S: Syscalls> Workload<'_, S> {
    pub(super) fn queue_pairs(&self, link: usize) -> impl Iterator<Item = QpId> + use<S> {
        self.links[link].as_ref().map_or([None; 2], |link| link.ends).into_iter().flatten()
    }

    /// Replaces a link that is broken or missing.
    pub(super) fn mend(&mut self, index: usize, noise: &mut Noise<'_>) -> Result<(), Error> {
        self.take_down(index)?;
        let transport = noise.below(6);
        let receives = match transport {
            0..4 => noise.pick(&[Receives::Own, Receives::Shared, Receives::Inline]),
            _ => Receives::Own,
        };
        let mut link = Link { ends: [None; 2], near: None, receives, numbers: [0; 2] };
        let near = match transport {
            0..4 => self.connected::<Reliable>(&mut link).map(Near::Reliable),
            4 => self.connected(&mut link).map(Near::Unreliable),
            _ => self.create(&mut link).and_then(|[near, far]| {
                let peer = self.queues.endpoint(far)?;
                let way = self.queues.destination(near, &peer, &ConnectOptions::default())?;
                Ok(Near::Datagram(near, way))
            }),
        };
        self.links[index] = Some(Link { near: near.ok(), ..link });
        self.counts.connections += u64::from(near.is_ok());
        near.map(drop)
    }

    fn create<T: Transport>(&mut self, link: &mut Link) -> Result<[Qp<T>; 2], Error> {
        let limits = QpLimits {
            send_depth: DEPTH,
            receive_depth: DEPTH,
            send_pieces: 2,
            receive_pieces: 2,
            inline: INLINE as u32,
            inline_receive: 0,
        };
        let near = QpConfig { limits, ..QpConfig::default() };
        let far = match link.receives {
            Receives::Own => near,
            Receives::Shared => QpConfig { shared_receives: Some(self.srq), ..near },
            Receives::Inline => {
                QpConfig { limits: QpLimits { inline_receive: 64, ..limits }, ..near }
            }
        };
        let mut create = |end: usize, config| {
            let qp = self.queues.create_qp_of::<T>(&self.pd, self.cq, config)?;
            link.ends[end] = Some(qp.id());
            link.numbers[end] = self.queues.endpoint(qp)?.qpn.get();
            Ok::<_, Error>(qp)
        };
        Ok([create(0, &near)?, create(1, &far)?])
    }

    fn connected<T: Connected>(&mut self, link: &mut Link) -> Result<Qp<T>, Error> {
        let [near, far] = self.create(link)?;
        // A short timeout, so that a dead wire soon shows.
        let options = ConnectOptions { timeout: 4, retries: 3, ..ConnectOptions::default() };
        for (one, other) in [(near, far), (far, near)] {
            self.queues.connect_with(one, &self.queues.endpoint(other)?, &options)?;
        }
        Ok(near)
    }

    /// Breaks a link with requests in flight: by flushing or resetting an end, or by ending it.
    pub(super) fn upset(&mut self, index: usize, noise: &mut Noise<'_>) -> Result<(), Error> {
        let Some(qp) = self.queue_pairs(index).nth(noise.below(2)) else { return Ok(()) };
        self.give_up_on(qp);
        let mut returned = Vec::new();
        match noise.below(3) {
            0 => self.queues.flush(qp).and_then(|()| self.poll(8)),
            1 => {
                let reset = self.queues.reset(qp, |end| returned.push(end));
                returned.into_iter().for_each(|end| self.take_back(end));
                reset
            }
            _ => self.take_down(index),
        }
    }

    /// Marks the link of `qp` as broken, and says whether it worked until now.
    pub(super) fn give_up_on(&mut self, qp: QpId) -> bool {
        let link = self.links.iter_mut().flatten().find(|link| link.ends.contains(&Some(qp)));
        link.and_then(|link| link.near.take()).is_some()
    }

    pub(super) fn take_down(&mut self, index: usize) -> Result<(), Error> {
        for qp in self.queue_pairs(index) {
            self.give_up_on(qp);
            let mut returned = Vec::new();
            self.queues.destroy_qp(qp, |end| returned.push(end))?;
            self.cut_off(Some(qp), returned);
            let ends = self.links[index].iter_mut().flat_map(|link| &mut link.ends);
            ends.for_each(|end| _ = end.take_if(|end| *end == qp));
        }
        Ok(())
    }
}
