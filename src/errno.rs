//! How a backend refuses a call.

use core::fmt;
use core::num::NonZeroU8;

/// A Linux error number, as x86-64, arm64 and RISC-V count them. Every backend answers in these.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub u16);

macro_rules! errnos {
    ($($name:ident = $number:literal, $meaning:literal;)*) => {
        impl Errno {
            $(#[doc = $meaning] pub const $name: Self = Self($number);)*

            fn describe(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some(concat!($meaning, " (", stringify!($name), ")")),)*
                    _ => None,
                }
            }
        }
    };
}

errnos! {
    EPERM = 1, "not permitted";
    ENOENT = 2, "no such file or object";
    EIO = 5, "device error";
    ENXIO = 6, "device not ready";
    E2BIG = 7, "request too large";
    EBADF = 9, "bad descriptor or resource";
    EAGAIN = 11, "not ready";
    ENOMEM = 12, "out of memory or table entries";
    EACCES = 13, "access denied";
    EFAULT = 14, "address not mapped, or not writable";
    EBUSY = 16, "still in use";
    ENODEV = 19, "no such device";
    EINVAL = 22, "invalid argument";
    ENFILE = 23, "table overflow";
    ENOTTY = 25, "no such ioctl";
    ENOSPC = 28, "request or reply too short";
    EPROTONOSUPPORT = 93, "no such method";
    EOPNOTSUPP = 95, "not supported";
    ETIMEDOUT = 110, "timed out";
    EHOSTUNREACH = 113, "no route to the peer";
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.describe() {
            Some(text) => f.write_str(text),
            None => write!(f, "errno {}", self.0),
        }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A refused call: the errno, and whatever more the backend knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What Linux reports, or would report.
    pub errno: Errno,
    /// The status of the firmware command that failed, where the backend sees it.
    pub firmware_status: Option<NonZeroU8>,
    /// What to do about it.
    pub advice: Option<&'static str>,
}

impl Fault {
    /// A refusal that says what to do about it.
    pub const fn advising(errno: Errno, advice: &'static str) -> Self {
        Self { errno, firmware_status: None, advice: Some(advice) }
    }
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self { errno, firmware_status: None, advice: None }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.errno.fmt(f)?;
        if let Some(status) = self.firmware_status {
            write!(f, ", firmware status {status:#04x}")?;
        }
        self.advice.map_or(Ok(()), |advice| write!(f, "; {advice}"))
    }
}

impl core::error::Error for Fault {}
