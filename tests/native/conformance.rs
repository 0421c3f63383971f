//! The conformance suite, on each kind of card and machine, with work done at once and deferred.

use std::time::Duration;

use mlx4::hw::caps::EntrySizes;
use mlx4_sim::{Config, Execution, Options};

use crate::rig::{memory_held, open};

fn run_suite(options: &Options) {
    let card = open(options);
    let idle = memory_held(card.platform());
    let mut failures = Vec::new();
    for case in mlx4_conformance::cases() {
        let outcome = case.run(&|| card.file());
        let violations = card.platform().model(|card| card.take_violations());
        failures.extend(outcome.err().map(|failure| format!("{}: {failure}", case.name)));
        failures.extend(violations.iter().map(|violation| format!("{}: {violation}", case.name)));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert_eq!(memory_held(card.platform()), idle);
}

fn card(card: Config) -> Options {
    Options { card, ..Options::default() }
}

/// Nothing that the driver may not assume is as on the real card.
fn other_figures() -> Config {
    let mut card = Config { firmware_pages: 777, ..Config::default() };
    let caps = &mut card.caps;
    caps.set_log_reserved_qps(9);
    caps.set_log_reserved_srqs(2);
    caps.set_log_reserved_cqs(10);
    caps.set_log_reserved_eqs(5);
    caps.set_log_reserved_mpts(12);
    caps.set_log_reserved_mtts(11);
    caps.set_reserved_pds(13);
    caps.set_reserved_uars(11);
    caps.set_log_uar_mib(1);
    caps.set_log_blueflame_size(10);
    caps.set_log_blueflames_per_page(2);
    let [rdmarc, qp, aux, alt, eq, cq, srq, cmpt, dmpt] =
        [64, 512, 256, 128, 64, 256, 64, 128, 128].map(Into::into);
    caps.entry_sizes =
        EntrySizes { rdmarc, qp, aux, alt, eq, cq, srq, cmpt, dmpt, ..caps.entry_sizes };
    card
}

macro_rules! variants {
    ($($name:ident: $options:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn at_doorbell() {
                run_suite(&$options);
            }

            #[test]
            fn deferred() {
                run_suite(&Options { execution: Execution::Deferred { seed: 0x1003 }, ..$options });
            }
        }
    )*};
}

variants! {
    real_card: Options::default();
    roce: card(Config::default().ethernet());
    short_cqes: card(Config::default().with_32_byte_cqes());
    no_blueflame: card(Config::default().without_blueflame());
    other_reserved_counts_and_sizes: card(other_figures());
    system_eqs: card(Config::default().with_system_eqs());
    slow_commands: card(Config { command_latency: Duration::from_millis(25), ..Config::default() });
    scattered_pages: Options { scattered: true, ..Options::default() };
    scattered_64_kib_pages: Options { scattered: true, page_size: 1 << 16, ..Options::default() };
}
