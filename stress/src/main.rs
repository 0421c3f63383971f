//! What `cargo xtask soak` runs: `soak SECONDS FIRST_SEED`.

use std::num::ParseIntError;
use std::time::{Duration, Instant};
use std::{env, panic};

use stress::soak::Soak;

fn main() -> Result<(), ParseIntError> {
    let argument = |nth| env::args().nth(nth).unwrap_or_default().parse();
    let (duration, first): (_, u64) = (Duration::from_secs(argument(1)?), argument(2)?);
    let (start, mut soak) = (Instant::now(), Soak::default());
    for seed in (0..).map(|round| first.wrapping_add(round)) {
        if let Err(failure) = panic::catch_unwind(panic::AssertUnwindSafe(|| soak.round(seed))) {
            eprintln!("to repeat this round: cargo xtask soak --seconds 0 --seed {seed}");
            panic::resume_unwind(failure);
        }
        if start.elapsed() >= duration {
            break;
        }
    }
    println!("{soak}every table was empty at the end of each round, after {:.0?}", start.elapsed());
    Ok(())
}
