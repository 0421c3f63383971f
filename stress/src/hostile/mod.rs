//! A device that lies, and callers that talk nonsense. None of it may cause a panic, an access out
//! of bounds, or a buffer with two owners. Each function is the body of a fuzz target, and returns
//! how far the input got.

mod commands;

use std::sync::Mutex;

use mlx4::command::Request;
use mlx4::hw::command::{Command, Reply};
use mlx4::hw::cqe::Cqe;
use mlx4::hw::eq::Eqe;
use mlx4::native::{self, CommandInjector, Profile};
use mlx4::{Access, Error, Token, sys};
use mlx4_sim::{Card, Options, SimHost, SimPlatform};
use zerocopy::IntoBytes;

pub use self::commands::commands;
use crate::Noise;
use crate::rig;
use crate::workload::{Counts, Slots, Trust, Workload};

/// Damages one reply in so many.
struct Liar<'a>(Mutex<Noise<'a>>, usize);

impl Liar<'_> {
    fn lie(&self, reply: &mut [u8]) {
        let mut noise = self.0.lock().unwrap();
        if noise.one_in(self.1) {
            noise.damage(reply);
        }
    }
}

impl sys::Hook for Liar<'_> {
    fn forge(&self, _: &Request, reply: &mut [u8]) {
        // A reply starts with its handle if it has one, which must not become another object's.
        let handle = reply.first_chunk::<4>().copied();
        self.lie(reply);
        if let Some(forged) = reply.first_chunk_mut().filter(|forged| Some(**forged) != handle) {
            *forged = (u32::from_ne_bytes(*forged) | 1 << 30).to_ne_bytes();
        }
    }
}

impl native::Hook for Liar<'_> {
    fn forge(&self, _: &Command<'_>, reply: &mut Reply<'_>) {
        self.lie(if reply.mailbox.is_empty() {
            reply.immediate.as_mut_bytes()
        } else {
            reply.mailbox
        });
    }
}

/// Runs the workload, with `meddle` between its steps. Returns how many requests ended.
fn work(
    options: &Options,
    (above, beneath): (&dyn sys::Hook, &dyn native::Hook),
    noise: &mut Noise<'_>,
    meddle: impl Fn(&mut Card<SimHost>, &[u32], &mut Noise<'_>),
) -> u64 {
    let (model, mut counts) = (SimPlatform::new(options), Counts::default());
    let _may_fail = rig::with_card(&model, beneath, |card| {
        rig::with_context(card, above, |context| {
            let mut slots = Slots::new();
            let mut workload =
                Workload::new(&model, context, &mut slots, &mut counts, Trust::None)?;
            while !noise.is_empty() {
                let _may_fail = workload.step(noise);
                // SAFETY: the workload holds no reference to the card's memory between steps.
                model.model(|card| meddle(unsafe { card.unguarded() }, &workload.numbers(), noise));
            }
            workload.finish()
        })
    });
    counts.requests + counts.failed_requests
}

/// The first half of the input is the lies, and the second the work.
fn halves(input: &[u8], one_in: usize) -> (Liar<'_>, Noise<'_>) {
    let (lies, work) = input.split_at(input.len() / 2);
    (Liar(Mutex::new(Noise(lies)), one_in), Noise(work))
}

/// Damaged replies to uverbs commands, private data included.
pub fn replies(input: &[u8]) -> u64 {
    let (liar, noise) = &mut halves(input, 8);
    // The smallest CQEs, so that no lie about their size can make a ring too small for the card.
    let options = rig::options(noise);
    let options = Options { card: options.card.with_32_byte_cqes(), ..options };
    work(&options, (liar, &CommandInjector::new()), noise, |_, _, _| ())
}

/// Damaged replies from the firmware: its capabilities, its ports, its contexts.
pub fn firmware(input: &[u8]) -> u64 {
    let (liar, noise) = &mut halves(input, 2);
    work(&rig::options(noise), (&(), liar), noise, |_, _, _| ())
}

fn forge(input: &[u8], forgery: fn(&mut Card<SimHost>, &[u32], &mut Noise<'_>)) -> u64 {
    let noise = &mut Noise(input);
    work(&rig::options(noise), (&(), &CommandInjector::new()), noise, |card, numbers, noise| {
        if noise.one_in(8) {
            forgery(card, numbers, noise);
        }
    })
}

/// CQEs that nothing caused. Most name a real queue pair and a likely index.
pub fn completions(input: &[u8]) -> u64 {
    forge(input, |card, numbers, noise| {
        let mut cqe = Cqe {
            vlan_qpn: noise.pick(numbers).into(),
            wqe_index: u16::from(noise.byte() >> noise.below(8)).into(),
            byte_count: (noise.word() >> noise.below(32)).into(),
            owner_opcode: noise.byte(),
            ..Cqe::ZERO
        };
        noise.damage(cqe.as_mut_bytes());
        // The other completion queues are those of the Ethernet queues.
        let other = if noise.one_in(2) { noise.below(Profile::SMALLEST.cqs as usize) } else { 0 };
        card.forge_completion(numbers[0] + other as u32, cqe);
    })
}

/// EQEs that nothing caused.
pub fn events(input: &[u8]) -> u64 {
    forge(input, |card, numbers, noise| {
        let (event_type, object) = (noise.below(32) as u8, noise.pick(numbers).into());
        let mut eqe = Eqe { event_type, object, ..Eqe::ZERO };
        noise.damage(eqe.as_mut_bytes());
        card.forge_event(eqe);
    })
}

/// Export tokens: any bytes, and real ones that are damaged and then given the right checksum.
/// Returns how many were imported.
pub fn tokens(input: &[u8]) -> u64 {
    const CRC: crc::Crc<u32> = crc::Crc::<u32>::new(&crc::CRC_32_ISCSI);
    let noise = &mut Noise(input);
    let model = SimPlatform::new(&rig::options(noise));
    let imported = rig::with_card(&model, &CommandInjector::new(), |card| {
        rig::with_context(card, &(), |context| {
            let mut region = context.create_pd()?.allocate(100, Access::READ_WRITE)?;
            let genuine = region.export()?.to_bytes();
            let import = |bytes: &[u8]| {
                // SAFETY: nothing is posted, so the card is aimed at nothing.
                let token = unsafe { Token::from_bytes(bytes) }?;
                let (file, mut slots) =
                    (sys::Syscalls::share(context.backend())?, <[_; 2]>::default());
                let importer = mlx4::Context::import(file, &token, &mut slots)?;
                let imported = importer.import_region(&token)?;
                assert_eq!((imported.remote(), imported.lkey()), (region.remote(), region.lkey()));
                Ok::<_, Error>(())
            };
            let mut imported = u64::from(import(input).is_ok());
            while !noise.is_empty() {
                let mut bytes = genuine;
                let (body, checksum) = bytes.split_last_chunk_mut().unwrap();
                noise.damage(body);
                *checksum = CRC.checksum(body).to_be_bytes();
                imported += u64::from(import(&bytes).is_ok());
            }
            Ok(imported)
        })
    });
    imported.flatten().unwrap()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Set `SEEDS` in the environment for a longer run.
    fn each_seed(target: fn(&[u8]) -> u64) {
        let seeds = std::env::var("SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
        let progress = (0..seeds).map(|seed| {
            println!("seed {seed}");
            target(&Noise::seeded(seed, 4096))
        });
        assert!(progress.sum::<u64>() > 10 * seeds, "the inputs hardly got anywhere");
    }

    macro_rules! seeded {
        ($($target:ident),*) => {$(
            #[test]
            fn $target() {
                each_seed(super::$target);
            }
        )*};
    }

    seeded!(replies, firmware, completions, events, tokens, commands);
}
