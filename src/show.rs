//! Commands and hardware layouts as one line of text, for traces.

use core::fmt;

use zerocopy::{Immutable, IntoBytes, big_endian};

use crate::command::QueryMrReply;

/// A value as a trace shows it: numbers in hex, and a struct as its fields that are not zero.
pub trait Show {
    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result;
}

macro_rules! show_numbers {
    ($($type:ty),*) => {$(
        impl Show for $type {
            fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{self:#x}")
            }
        }
    )*};
}

show_numbers!(u8, u16, u32, u64, i32, i64, big_endian::U16, big_endian::U32, big_endian::U64);

impl Show for () {
    fn show(&self, _: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ok(())
    }
}

impl<T: IntoBytes + Immutable, const N: usize> Show for [T; N] {
    fn show(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Shows a struct, given the name, the bytes and the value of each field.
pub fn show_struct(f: &mut fmt::Formatter<'_>, fields: &[(&str, &[u8], &dyn Show)]) -> fmt::Result {
    f.write_str("{")?;
    let set = fields.iter().filter(|(_, bytes, _)| bytes.iter().any(|&byte| byte != 0));
    for (index, (name, _, value)) in set.enumerate() {
        write!(f, "{}{name}=", if index == 0 { "" } else { " " })?;
        value.show(f)?;
    }
    f.write_str("}")
}

/// Implements [`Show`] and `Display` for `Name { field, ... }`.
#[macro_export]
#[doc(hidden)]
macro_rules! show_fields {
    ($name:ident { $($field:ident),* }) => {
        impl $crate::show::Show for $name {
            fn show(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $crate::show::show_struct(f, &[$(
                    (stringify!($field), zerocopy::IntoBytes::as_bytes(&self.$field), &self.$field),
                )*])
            }
        }

        /// The fields that are not zero, in hex.
        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                $crate::show::Show::show(self, f)
            }
        }
    };
}

show_fields!(QueryMrReply { lkey, rkey, length, iova });
