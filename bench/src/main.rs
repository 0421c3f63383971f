//! Times our data path beside packaged peers, in one run. `cargo xtask bench` builds and runs this.

mod cache;
mod control;
#[cfg(test)]
mod differential;
mod ethernet;
mod guest;
mod measure;
mod report;
mod tap;
mod verbs;

use std::env;
use std::num::NonZeroUsize;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::report::Row;

const UCX_HOOKS: &str = "UCX_MEM_EVENTS";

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
    /// Run the cases that need Linux's driver instead
    #[arg(long)]
    guest: bool,
    /// What one of those runs in a new process
    #[arg(long, hide = true)]
    start: Option<guest::Library>,
}

/// One comparison.
trait Case {
    fn name(&self) -> &'static str;

    fn run(&self, samples: NonZeroUsize) -> Result<Row>;
}

fn list(cases: &'static [impl Case]) -> Vec<&'static dyn Case> {
    cases.iter().map(|case| case as _).collect()
}

fn main() -> Result<()> {
    // Unless told so before it loads, UCX patches `mmap`, which libmlx4's set-up needs for itself.
    if env::var_os(UCX_HOOKS).is_none() {
        let mut again = Command::new(env::current_exe()?);
        return Err(again.args(env::args_os().skip(1)).env(UCX_HOOKS, "no").exec().into());
    }
    let options = Options::parse();
    if let Some(library) = options.start {
        return guest::start(library);
    }
    let mut cases = if options.guest {
        list(guest::CASES)
    } else {
        [
            list(verbs::tuned::CASES),
            list(cache::CASES),
            list(verbs::wide::CASES),
            list(control::CASES),
            // Last, since DPDK stays in the process.
            list(ethernet::CASES),
        ]
        .concat()
    };
    let names = cases.iter().map(|case| case.name()).collect::<Vec<_>>().join(", ");
    cases.retain(|case| case.name().contains(&options.filter));
    ensure!(!cases.is_empty(), "no case matches {:?}; there are {names}", options.filter);

    // SAFETY: there is no other thread.
    let _sysfs = (!options.guest).then(|| unsafe { tap::publish_device() }).transpose()?;
    if !options.json {
        println!("{}", report::HEADING);
    }
    let mut plain = Vec::new();
    for case in cases {
        let row = case.run(options.samples).context(case.name())?;
        println!("{}", if options.json { row.json() } else { row.text() });
        plain.extend(
            verbs::tuned::CASES
                .iter()
                .any(|tuned| tuned.name() == row.case)
                .then(|| row.ratio().ln()),
        );
    }
    if !options.json && plain.len() == verbs::tuned::CASES.len() {
        let mean = (plain.iter().sum::<f64>() / plain.len() as f64).exp();
        println!("\ngeometric mean over the {} plain shapes: {mean:.2}", plain.len());
    }
    Ok(())
}
