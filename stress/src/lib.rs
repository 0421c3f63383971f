//! Random work for the driver on the card model. Every choice is read from a string of bytes, so
//! the soak, the seeded tests and the fuzzer share their code. A failed check is a panic.

pub mod hostile;
mod noise;
mod rig;
pub mod soak;
mod workload;

pub use noise::Noise;
