//! Tests on Linux's own drivers. `cargo xtask test` runs them in a guest; to run some by hand:
//!
//! ```console
//! $ cargo test --test linux --no-run
//! $ cargo xtask guest --rxe --env DISPOSABLE_MACHINE=1 -- BINARY --include-ignored --test-threads=1 fork
//! ```
//!
//! They fork, count the process's mappings and reconfigure the machine, so they run one at a time.

mod card;
mod contiguous;
mod discovery;
mod ethernet;
mod fork;
mod import;
mod limits;
mod os;
mod rebase;
mod removal;
mod rxe;
mod suite;
mod threads;
mod toolkit;
