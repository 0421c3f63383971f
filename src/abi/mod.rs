//! The wire format of Linux's uverbs interface, in native byte order.
//!
//! Fields keep the kernel's names and meanings, and each struct can be searched for by its kernel
//! name. One thing differs: a request leaves out the `response` pointer that leads the kernel's
//! struct, because that belongs to the framing.

#![allow(missing_docs, reason = "fields and constants are the kernel's, under its names")]

mod device;
mod event;
mod flow;
mod frame;
mod memory;
mod queue;
mod shared;

pub use device::*;
pub use event::*;
pub use flow::*;
pub use frame::*;
pub use memory::*;
pub use queue::*;
pub use shared::*;

/// Declares wire structs: `struct Name("kernel_name", size) { fields }`.
#[macro_export]
#[doc(hidden)]
macro_rules! wire_structs {
    ($(
        $(#[$attribute:meta])*
        struct $name:ident($kernel_name:literal, $size:literal) { $($field:ident: $type:ty,)* }
    )*) => {$(
        $(#[$attribute])*
        #[doc = concat!("\n\nThe kernel's `struct ", $kernel_name, "`.")]
        #[doc(alias = $kernel_name)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type,)* }

        static_assertions::const_assert_eq!(size_of::<$name>(), $size);
        $crate::show_fields!($name { $($field),* });
    )*};
}

/// The version of the provider-neutral commands.
pub const ABI_VERSION: u32 = 6;

/// A kernel driver's number, from `enum rdma_driver_id`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DriverId(pub u32);

impl DriverId {
    /// A driver that does not say.
    pub const UNKNOWN: Self = Self(0);
    /// `mlx4_ib`, for ConnectX-3.
    pub const MLX4: Self = Self(2);
    /// `rdma_rxe`, which is Soft-RoCE.
    pub const RXE: Self = Self(14);
}
