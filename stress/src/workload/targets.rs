//! The memory that peers reach, registered in every way, beside a copy of what it must hold.

use std::ops::Range;

use mlx4::sys::Syscalls;
use mlx4::{
    Access, Allocation, CacheLimits, CacheSlot, Change, Context, Contiguity, Error, Memory, Pd, Qp,
    Region, RemoteRegion, ReregError, Slot, WindowType,
};

use super::flights::Goal;
use super::{Trust, Workload};
use crate::Noise;

const REMOTE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE).union(Access::REMOTE_ATOMIC);
const OPEN: Access = REMOTE.union(Access::LOCAL_WRITE);
const BINDABLE: Access = OPEN.union(Access::MW_BIND);
const PAGE: usize = 4096;
const MOST_PAGES: usize = 4;

pub(super) struct Target<'c, S: Syscalls> {
    registration: Registration<'c, S>,
    shadow: Vec<u8>,
    state: State,
}

#[derive(PartialEq, Eq)]
enum State {
    Idle,
    Busy,
    /// A request has failed, so nothing tells whether its key works.
    Spent,
}

enum Registration<'c, S: Syscalls> {
    Plain { region: Region<'c, S>, window: Option<mlx4::Window<'c, S>> },
    Fast { region: mlx4::FastRegion<'c, S>, is_posted: bool },
    Cached(mlx4::OwnedCache<'c, S>),
}

impl<'c, S: Syscalls> Target<'c, S> {
    fn new(registration: Registration<'c, S>, shadow: Vec<u8>) -> Self {
        Self { registration, shadow, state: State::Idle }
    }

    fn plain(region: Region<'c, S>, shadow: Vec<u8>) -> Self {
        Self::new(Registration::Plain { region, window: None }, shadow)
    }

    pub(super) fn cached(pd: &Pd<'c, S>, slots: &'c mut [CacheSlot]) -> Result<Self, Error> {
        let memory = pd.context().allocate(MOST_PAGES * PAGE)?;
        let cache = mlx4::OwnedCache::new(pd, memory, slots, CacheLimits::default())?;
        Ok(Self::new(Registration::Cached(cache), vec![0; MOST_PAGES * PAGE]))
    }

    pub(super) fn idle_bytes(&self) -> Option<&[u8]> {
        (self.state == State::Idle).then_some(&self.shadow)
    }

    fn read(&mut self) -> Vec<u8> {
        let mut bytes = vec![0; self.shadow.len()];
        match &mut self.registration {
            Registration::Plain { region, .. } => region.read(0, &mut bytes),
            Registration::Cached(cache) => cache.read(0, &mut bytes),
            Registration::Fast { region, .. } => {
                region.buffer(0..bytes.len()).and_then(|buffer| buffer.read(0, &mut bytes))
            }
        }
        .unwrap();
        bytes
    }
}

impl<'c, S: Syscalls> Workload<'c, S> {
    /// What a request on `qp` needs to reach `range` of a target. It may post a request before that.
    pub(super) fn begin_access(
        &mut self,
        target: usize,
        range: Range<usize>,
        qp: Qp,
        noise: &mut Noise<'_>,
    ) -> Result<RemoteRegion, Error> {
        let (target, offset) = (self.targets[target].as_mut().unwrap(), range.start as u64);
        let remote = match &mut target.registration {
            Registration::Cached(cache) => cache.get(range, OPEN)?.remote(),
            Registration::Plain { region, window } if noise.one_in(3) => {
                if window.is_none() {
                    *window = Some(self.pd.create_window(WindowType::One)?);
                }
                let buffer = [region.buffer(range)?];
                let id = self.flights.launch(Some(qp.id()), Goal::Key, &buffer);
                let ([buffer], window) = (buffer, window.as_mut().unwrap());
                self.queues.sender(qp)?.bind(window, buffer, REMOTE, id).unwrap()
            }
            Registration::Plain { region, .. } => region.remote().at(offset)?,
            Registration::Fast { region, is_posted } => {
                if !std::mem::replace(is_posted, true) {
                    let id = self.flights.launch(Some(qp.id()), Goal::Key, &[]);
                    self.queues.sender(qp)?.fast_register(region, id).unwrap();
                }
                region.extent().unwrap().remote().at(offset)?
            }
        };
        target.state = State::Busy;
        Ok(remote)
    }

    /// Checks what a request that was to leave `new` at `offset` has done.
    pub(super) fn end_access(
        &mut self,
        index: usize,
        offset: usize,
        new: &[u8],
        succeeded: bool,
        fetched: Option<&[u8]>,
    ) {
        let target = self.targets[index].as_mut().unwrap();
        let is_fast = matches!(target.registration, Registration::Fast { .. });
        target.state = if is_fast && !succeeded { State::Spent } else { State::Idle };
        if self.trust == Trust::None {
            return;
        }
        let range = offset..offset + new.len();
        assert!(fetched.is_none_or(|old| *old == target.shadow[range.clone()]), "a wrong read");
        // A request that was cut off may or may not have been carried out.
        if succeeded || target.read()[range.clone()] == *new {
            target.shadow[range].copy_from_slice(new);
        }
        self.check_target(index);
    }

    pub(super) fn check_target(&mut self, index: usize) {
        if let Some(target) = self.targets[index].as_mut().filter(|_| self.trust != Trust::None) {
            assert!(target.read() == target.shadow, "target {index} has the wrong bytes");
            self.counts.bytes_checked += target.shadow.len() as u64;
        }
    }

    /// Makes, changes or ends a target that is not busy.
    pub(super) fn churn(&mut self, index: usize, noise: &mut Noise<'_>) -> Result<(), Error> {
        let place = &mut self.targets[index];
        if let Some(Target { registration: Registration::Cached(cache), state, shadow }) = place {
            let idle = if *state == State::Busy { 0 } else { shadow.len() };
            return cache.invalidate(0..idle);
        }
        match place.take_if(|target| target.state != State::Busy) {
            Some(Target {
                registration: Registration::Plain { region, window }, shadow, ..
            }) => {
                if let Some(Err(refused)) = window.map(|window| window.destroy()) {
                    let kept = Registration::Plain { region, window: Some(refused.value) };
                    *place = Some(Target::new(kept, shadow));
                    return Err(refused.error);
                }
                self.change(index, region, shadow, noise)?;
            }
            Some(Target { registration: Registration::Fast { region, .. }, shadow, .. }) => {
                let memory = region.deregister()?;
                self.check_memory(&memory.unwrap(), &shadow);
            }
            _ if place.is_none() => self.targets[index] = Some(self.create_target(noise)?),
            _ => return Ok(()),
        }
        self.counts.region_changes += 1;
        self.check_target(index);
        Ok(())
    }

    fn check_memory(&mut self, memory: &Memory<'_>, shadow: &[u8]) {
        assert!(self.trust == Trust::None || memory.bytes() == shadow, "memory came back changed");
        self.counts.bytes_checked += shadow.len() as u64;
    }

    /// Fresh memory, and a copy of its bytes.
    fn memory(&mut self, noise: &mut Noise<'_>) -> Result<(Memory<'c>, Vec<u8>), Error> {
        let shadow = self.bytes(size_of::<u64>() + noise.below((MOST_PAGES - 1) * PAGE));
        let mut memory = self.pd.context().allocate(shadow.len())?;
        memory.bytes_mut()?.copy_from_slice(&shadow);
        Ok((memory, shadow))
    }

    fn create_target(&mut self, noise: &mut Noise<'_>) -> Result<Target<'c, S>, Error> {
        let (memory, shadow) = self.memory(noise)?;
        let region = match noise.below(4) {
            0 => self.pd.register(memory, BINDABLE)?,
            1 => self.pd.register_at(memory, BINDABLE, iova(noise))?,
            2 => {
                let allocation = Allocation::new(shadow.len()).contiguous(Contiguity::BestEffort);
                let mut region = self.pd.allocate(allocation.iova(iova(noise) + 8), BINDABLE)?;
                region.write(0, &shadow)?;
                region
            }
            _ => {
                let mut region = self.pd.create_fast_region(MOST_PAGES as u32)?;
                region.stage(memory, OPEN)?;
                return Ok(Target::new(Registration::Fast { region, is_posted: false }, shadow));
            }
        };
        Ok(Target::plain(region, shadow))
    }

    /// Whatever fails here, a region that survives goes back to its place.
    fn change(
        &mut self,
        index: usize,
        mut region: Region<'c, S>,
        mut shadow: Vec<u8>,
        noise: &mut Noise<'_>,
    ) -> Result<(), Error> {
        let (change, new) = match noise.below(5) {
            0 => {
                self.check_memory(&region.deregister()?, &shadow);
                return Ok(());
            }
            1 => {
                let shared = share(&mut region);
                self.targets[index] = Some(Target::plain(region, shadow));
                return shared;
            }
            2 => (Change::new().access(BINDABLE).pd(&self.pd), None),
            _ => {
                let (memory, bytes) = self.memory(noise)?;
                (Change::new().memory(memory).iova(iova(noise)), Some(bytes))
            }
        };
        let apply = noise.pick(&[Region::reregister, Region::replace]);
        let (region, outcome) = match apply(region, change) {
            Ok(done) => {
                if let (Some(released), Some(new)) = (done.released, new) {
                    self.check_memory(&released, &std::mem::replace(&mut shadow, new));
                }
                (done.region, Ok(()))
            }
            Err(ReregError::Unchanged { error, region, .. }) => (region, Err(error)),
            Err(ReregError::Dead { error, .. }) => return Err(error),
        };
        self.targets[index] = Some(Target::plain(region, shadow));
        outcome
    }
}

fn iova(noise: &mut Noise<'_>) -> u64 {
    u64::from(noise.word()) * PAGE as u64
}

/// Exports a region, imports it into a second context, and revokes the export.
fn share<S: Syscalls>(region: &mut Region<'_, S>) -> Result<(), Error> {
    let token = region.export()?;
    let imported = region.pd().context().backend().share().and_then(|file| {
        let mut slots = [const { Slot::new() }; 2];
        Context::import(file, &token, &mut slots)?.import_region(&token).map(drop)
    });
    // An export that stayed would outlive the workload, so a failure to end it is outwaited.
    // SAFETY: the import has ended.
    let revoked = (0..16).map(|_| unsafe { region.revoke() }).find(Result::is_ok);
    imported.and(revoked.unwrap_or(Err(Error::InUse("an export that cannot be revoked"))))
}
