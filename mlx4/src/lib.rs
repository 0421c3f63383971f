//! A driver for Mellanox ConnectX-3 RDMA cards.

#![no_std]

pub mod hw;
