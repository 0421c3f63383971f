//! Times our data path beside packaged peers, in one run. `cargo xtask bench` builds and runs this.

mod cache;
mod measure;
mod report;
mod tap;
mod verbs;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::report::Row;

/// Times the data path beside packaged peers. Doorbells are plain memory for all of them.
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Run only the cases whose names contain this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// Print one JSON object for each case
    #[arg(long)]
    json: bool,
    /// How many samples each median is taken from
    #[arg(long, default_value = "301")]
    samples: NonZeroUsize,
}

/// One comparison.
trait Case {
    fn name(&self) -> &'static str;

    fn run(&self, samples: NonZeroUsize) -> Result<Row>;
}

fn main() -> Result<()> {
    let options = Options::parse();
    let all = verbs::CASES.iter().map(|case| case as &dyn Case);
    let all = all.chain(cache::CASES.iter().map(|case| case as &dyn Case));
    let names: Vec<_> = all.clone().map(Case::name).collect();
    let cases: Vec<_> = all.filter(|case| case.name().contains(&options.filter)).collect();
    ensure!(
        !cases.is_empty(),
        "no case matches {:?}; there are {}",
        options.filter,
        names.join(", ")
    );

    // SAFETY: there is no other thread.
    let _sysfs = unsafe { tap::publish_device() }?;
    if !options.json {
        println!("{}", report::HEADING);
    }
    for case in cases {
        let row = case.run(options.samples).context(case.name())?;
        println!("{}", if options.json { row.json() } else { row.text() });
    }
    Ok(())
}
