//! Random traffic and churn under every kind of fault, checked byte by byte.

use std::fmt;
use std::num::NonZeroU32;

use mlx4::hw::command::Status;
use mlx4::native::{CommandInjector, ResourceInjector, Verdict};
use mlx4::sys::{Injector, Syscalls, When};
use mlx4::{Context, Errno, Error};
use mlx4_sim::SimPlatform;

use crate::Noise;
use crate::rig::{self, Card};
use crate::workload::{Counts, Slots, Trust, Workload};

/// The noise for one life of a card, which is some thousands of steps.
const ROUND_BYTES: usize = 1 << 16;
/// What the marker that a first export leaves is made of: a domain and a region.
const MARKER_OBJECTS: usize = 2;

/// What a soak has done so far.
#[derive(Default)]
pub struct Soak {
    rounds: u64,
    steps: u64,
    work: Counts,
    failed_calls: u64,
    wire_faults: u64,
    dead_cards: u64,
}

#[derive(Default)]
struct Faults {
    seam: Injector,
    beneath: (CommandInjector, ResourceInjector),
}

impl Faults {
    fn arm(&self, noise: &mut Noise<'_>) {
        let mut sometimes = || When::Randomly {
            seed: noise.word().into(),
            one_in: NonZeroU32::new(noise.pick(&[u32::MAX, 500, 30])).unwrap(),
        };
        let [seam, commands, resources] = [(); 3].map(|()| sometimes());
        self.seam.fail(seam, noise.pick(&[Errno::ENOMEM, Errno::EIO, Errno::EBUSY]));
        self.beneath.0.fail(commands, noise.pick(&[Status::InternalError, Status::ExceedsLimit]));
        self.beneath.1.fail(resources, Errno::ENOMEM);
    }

    fn injected(&self) -> u64 {
        self.seam.injected() + self.beneath.0.injected() + self.beneath.1.injected()
    }

    fn disarm(&self) -> u64 {
        self.seam.disarm() + self.beneath.0.disarm() + self.beneath.1.disarm()
    }
}

impl Soak {
    /// One life of a card, from bring-up to shutdown. The same seed gives the same round.
    ///
    /// # Panics
    ///
    /// At a wrong byte, a failure that no fault explains, a violation or a leak.
    pub fn round(&mut self, seed: u64) {
        let input = Noise::seeded(seed, ROUND_BYTES);
        let (noise, faults) = (&mut Noise(&input), Faults::default());
        let model = SimPlatform::new(&rig::options(noise));
        let held = || model.model(|card| (card.host().allocated_bytes(), card.objects()));
        let lived = rig::with_card(&model, &faults.beneath, |card| {
            let idle = held();
            let is_gone = rig::with_context(card, &faults.seam, |context| {
                self.work(card, context, &faults, noise)?;
                Ok(context.backend().is_gone())
            })?;
            self.dead_cards += u64::from(is_gone);
            assert_eq!(
                (card.slots_in_use(), held()),
                (0, if is_gone { (idle.0, 0) } else { idle })
            );
            Ok::<_, Error>(())
        });
        lived.flatten().unwrap();
        assert_eq!(held(), (0, 0));
        assert_eq!(model.model(|card| card.take_violations()), []);
        self.rounds += 1;
    }

    fn work(
        &mut self,
        card: &Card<'_>,
        context: &Context<'_, impl Syscalls>,
        faults: &Faults,
        noise: &mut Noise<'_>,
    ) -> Result<(), Error> {
        let (model, mut slots) = (card.platform().inner(), Slots::new());
        let trust = noise.pick(&[Trust::Full, Trust::LossyWire]);
        let endings = [Ending::Orderly, Ending::Catastrophe, Ending::Removal, Ending::Hang];
        let ending = if noise.one_in(2) { noise.pick(&endings) } else { Ending::Orderly };
        let mut workload = Workload::new(model, context, &mut slots, &mut self.work, trust)?;
        faults.arm(noise);
        while !noise.is_empty() {
            let before = faults.injected();
            if let Err(error) = workload.step(noise) {
                let is_explained = match error {
                    _ if faults.injected() > before || context.backend().is_gone() => true,
                    Error::PortDown { .. } => trust == Trust::LossyWire,
                    // What a failed undo left behind takes room until it is swept or dropped.
                    Error::TableFull { .. } | Error::OverLimit { .. } => before > 0,
                    _ => false,
                };
                assert!(is_explained, "no fault explains this: {error}");
                let _may_fail_again = context.sweep();
            }
            if trust == Trust::LossyWire && noise.one_in(64) {
                self.wire_faults += 1;
                let (is_up, lost) = (!noise.one_in(8), noise.below(6) as u32);
                model.model(|card| (card.set_link(1, is_up), card.lose_packets(lost)));
            }
            self.steps += 1;
        }

        self.failed_calls += faults.disarm();
        match ending {
            Ending::Orderly => {}
            Ending::Catastrophe => model.model(|card| card.fail_catastrophically()),
            Ending::Removal => model.model(|card| card.remove()),
            Ending::Hang => faults.beneath.0.fail(When::next(1), Verdict::Hang),
        }
        workload.finish()?;
        context.sweep()?;
        // The first export leaves a marker in a slot, until the file closes.
        assert!(context.slots_in_use() <= 1, "{} slots are taken", context.slots_in_use());
        assert!(card.slots_in_use() <= 1 + MARKER_OBJECTS * context.slots_in_use());
        Ok(())
    }
}

/// How a round ends, with requests still in flight.
#[derive(Clone, Copy)]
enum Ending {
    Orderly,
    Catastrophe,
    Removal,
    Hang,
}

impl fmt::Display for Soak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work = &self.work;
        let rows = [
            (self.rounds, "cards brought up and shut down"),
            (self.steps, "steps"),
            (work.requests, "requests carried out"),
            (work.failed_requests, "requests failed or cut off, with their buffers returned"),
            (work.frames, "Ethernet frames received"),
            (work.bytes_checked, "bytes checked"),
            (work.region_changes, "regions made, changed or ended"),
            (work.connections, "connections"),
            (self.failed_calls, "calls, firmware commands and allocations made to fail"),
            (self.wire_faults, "link flaps and bursts of lost packets"),
            (self.dead_cards, "cards that failed, hung or were removed"),
        ];
        rows.iter().try_for_each(|(count, what)| writeln!(f, "{count:>14} {what}"))
    }
}

#[test]
fn a_few_rounds_do_everything_and_repeat() {
    let run = || {
        let mut soak = Soak::default();
        (0..12).for_each(|seed| soak.round(seed));
        soak.to_string()
    };
    let report = run();
    assert!(!report.contains(" 0 "), "{report}");
    assert_eq!(report, run());
}
