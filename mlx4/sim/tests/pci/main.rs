//! The model, driven at its PCI interface by the smallest driver that will do.

mod commands;
mod completions;
mod connected;
mod datagrams;
mod ethernet;
mod hostile;
mod keys;
mod rig;
mod violations;
