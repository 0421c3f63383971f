//! Linux RDMA verbs with no `std`, no heap and no libc.

#![no_std]
