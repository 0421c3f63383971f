//! The native driver, on the card model in this process.

mod bringup;
mod cache;
mod churn;
mod commands;
mod conformance;
mod differential;
mod ethernet;
mod failures;
mod forget;
mod harness;
mod multicast;
mod pitfalls;
mod platform;
mod pool;
mod queue_pairs;
mod regions;
mod rig;
mod sweep;
mod threads;
mod verbs;
