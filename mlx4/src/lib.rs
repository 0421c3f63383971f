//! A driver for Mellanox ConnectX-3 RDMA cards.

#![no_std]

pub mod abi;
pub mod hw;
mod provider;

pub use provider::Mlx4;
pub use uverbs;
