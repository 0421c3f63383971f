//! Reads the descriptors that report events.

use core::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::BorrowedFd;
use rustix::io::{self, Errno};

/// Fills `event`, waiting for at most `timeout`, and returns whether there was one.
pub(super) fn read(file: BorrowedFd<'_>, event: &mut [u8], timeout: Duration) -> io::Result<bool> {
    // Another thread may take the event that woke this one, and a read must not then wait.
    io::ioctl_fionbio(file, true)?;
    let deadline = super::now().saturating_add(timeout);
    loop {
        match io::read(file, &mut *event) {
            Err(Errno::AGAIN) => {}
            outcome => return outcome.map(|_| true),
        }
        let left = deadline.saturating_sub(super::now());
        if left.is_zero() {
            return Ok(false);
        }
        let left = Timespec::try_from(left).ok();
        match poll(&mut [PollFd::from_borrowed_fd(file, PollFlags::IN)], left.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
}
