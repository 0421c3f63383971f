//! A driver for Mellanox ConnectX-3 RDMA cards.

#![no_std]

pub mod abi;
mod barrier;
pub mod hw;
pub mod native;
mod provider;

pub use provider::Mlx4;
pub use uverbs;
