//! An ioctl that keeps its result, which rustix's ready-made ones drop.

use core::ffi::c_void;

use rustix::fd::AsFd;
use rustix::io::Result;
use rustix::ioctl::{Ioctl, IoctlOutput, Opcode};

/// Runs an ioctl that may read and write `argument`, and returns its result.
///
/// # Errors
///
/// The kernel's.
///
/// # Safety
///
/// `argument` is what `opcode` takes on this file, and what the call does is the caller's to allow.
#[doc(hidden)]
pub unsafe fn ioctl<T: ?Sized>(
    file: impl AsFd,
    opcode: Opcode,
    argument: *mut T,
) -> Result<IoctlOutput> {
    // SAFETY: the caller's contract.
    unsafe { rustix::ioctl::ioctl(file, Call(opcode, argument.cast())) }
}

struct Call(Opcode, *mut c_void);

// SAFETY: it owns up to changing memory, and takes nothing from the pointer.
unsafe impl Ioctl for Call {
    type Output = IoctlOutput;
    const IS_MUTATING: bool = true;

    fn opcode(&self) -> Opcode {
        self.0
    }

    fn as_ptr(&mut self) -> *mut c_void {
        self.1
    }

    unsafe fn output_from_ptr(out: IoctlOutput, _: *mut c_void) -> Result<IoctlOutput> {
        Ok(out)
    }
}
