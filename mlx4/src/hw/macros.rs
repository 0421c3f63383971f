//! The notation in which the layouts are written.

use super::{U16, U32, U64};

/// Declares `Name[size] { offset => field: Type, gap[length], ... }` and asserts the size and
/// every offset. Gaps are public so that `Name { field, ..Name::ZERO }` works in other crates.
macro_rules! layout {
    ($(
        $(#[$meta:meta])*
        $name:ident[$size:literal] {
            $($first_gap:ident[$first_gap_len:literal],)?
            $(
                $(#[$field_meta:meta])+
                $offset:literal => $field:ident: $type:ty,
                $($gap:ident[$gap_len:literal],)?
            )*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Unaligned)]
        #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
        #[repr(C)]
        pub struct $name {
            $(#[doc(hidden)] pub $first_gap: [u8; $first_gap_len],)?
            $(
                $(#[$field_meta])+
                pub $field: $type,
                $(#[doc(hidden)] pub $gap: [u8; $gap_len],)?
            )*
        }

        impl $name {
            /// Every byte zero.
            pub const ZERO: Self = zerocopy::transmute!([0u8; $size]);
        }

        uverbs::show_fields!($name { $($field),* });
        static_assertions::const_assert_eq!(size_of::<$name>(), $size);
        $(static_assertions::const_assert_eq!(core::mem::offset_of!($name, $field), $offset);)*
    )*};
}

/// Declares an enum of the values that a hardware field can take, with a checked conversion.
macro_rules! codes {
    ($(
        $(#[$meta:meta])*
        $name:ident: $raw:ident {
            $($(#[$variant_meta:meta])+ $variant:ident = $value:literal,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr($raw)]
        pub enum $name {
            $($(#[$variant_meta])+ $variant = $value,)*
        }

        impl $name {
            /// The variant with this value, if there is one.
            #[inline]
            pub const fn from_raw(raw: $raw) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    )*};
}

/// Declares `getter, setter: Type = field[low..high];` for parts of a field. A setter drops the
/// bits of its argument that do not fit.
macro_rules! bit_fields {
    ($($name:ident {$(
        $(#[$meta:meta])+
        $get:ident, $set:ident: $type:ty = $field:ident[$low:literal..$high:literal];
    )*})*) => {$(
        impl $name {$(
            $(#[$meta])+
            #[inline]
            pub fn $get(&self) -> $type {
                use $crate::hw::macros::Bits;
                const MASK: u64 = (1 << $high) - (1 << $low);
                <$type as Bits>::narrow((self.$field.widen() & MASK) >> $low)
            }

            #[doc = concat!("Sets [`", stringify!($get), "`](Self::", stringify!($get), "()).")]
            #[inline]
            pub fn $set(&mut self, value: $type) {
                use $crate::hw::macros::Bits;
                const MASK: u64 = (1 << $high) - (1 << $low);
                let others = self.$field.widen() & !MASK;
                self.$field = Bits::narrow(others | (value.widen() << $low) & MASK);
            }
        )*}
    )*};
}

/// Declares `bitflags` types that [`bit_fields!`] can return.
macro_rules! flags {
    ($($(#[$meta:meta])* $name:ident: $raw:ident {$($body:tt)*})*) => {$(
        bitflags::bitflags! {
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name: $raw {$($body)*}
        }

        impl $crate::hw::macros::Bits for $name {
            #[inline]
            fn widen(self) -> u64 {
                self.bits().into()
            }

            #[inline]
            fn narrow(bits: u64) -> Self {
                Self::from_bits_retain(bits as $raw)
            }
        }
    )*};
}

/// A field, or a part of one, seen as a number.
pub(super) trait Bits: Copy {
    fn widen(self) -> u64;
    fn narrow(bits: u64) -> Self;
}

macro_rules! impl_bits {
    ($($type:ty as $native:ty),*) => {$(
        impl Bits for $type {
            #[inline]
            fn widen(self) -> u64 {
                <$native>::from(self).into()
            }

            #[inline]
            fn narrow(bits: u64) -> Self {
                (bits as $native).into()
            }
        }
    )*};
}

impl_bits!(u8 as u8, u16 as u16, u32 as u32, u64 as u64, U16 as u16, U32 as u32, U64 as u64);

impl Bits for bool {
    #[inline]
    fn widen(self) -> u64 {
        self.into()
    }

    #[inline]
    fn narrow(bits: u64) -> Self {
        bits != 0
    }
}
