//! Time, from the CPU's time-stamp counter.

use core::arch::x86_64::_rdtsc;
use core::num::NonZeroU32;
use core::time::Duration;

use uverbs::Error;
use x86_64::instructions::port::Port;

const PIT_HZ: u64 = 1_193_182;
const PIT_CHANNEL_0: u16 = 0x40;
const PIT_COMMAND: u16 = 0x43;
/// Channel 0 counts down once, from a value given low byte first.
const PIT_ONE_SHOT: u8 = 0x30;
const PIT_LATCH: u8 = 0x00;

/// A measurement lasts 5 ms.
const MEASURED_TICKS: u16 = (PIT_HZ / 200) as u16;
const MAX_POLLS: u32 = 1_000_000;

/// A clock on the time-stamp counter, which must run at one rate and alike on all CPUs.
#[derive(Clone, Copy, Debug)]
pub struct Tsc {
    khz: NonZeroU32,
}

impl Tsc {
    /// A clock on a counter whose rate is known.
    pub const fn with_rate(khz: NonZeroU32) -> Self {
        Self { khz }
    }

    /// Measures the counter's rate against the 8254 timer, in 25 ms.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`] on a machine without that timer.
    ///
    /// # Safety
    ///
    /// The caller may use I/O ports, and nothing else uses channel 0 of the timer.
    pub unsafe fn calibrate() -> Result<Self, Error> {
        // The median, since firmware or a hypervisor can interrupt any one measurement.
        // SAFETY: the caller's contract.
        let rates = [(); 5].map(|()| unsafe { measure_khz() });
        let median = rates.iter().copied().find(|rate| {
            rates.iter().filter(|other| *other < rate).count() <= 2
                && rates.iter().filter(|other| *other > rate).count() <= 2
        });
        median.flatten().map(Self::with_rate).ok_or(Error::TimedOut("the 8254 timer to count"))
    }

    /// The time since the counter started.
    pub fn now(self) -> Duration {
        Duration::from_millis(ticks()) / self.khz.get()
    }
}

fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    unsafe { _rdtsc() }
}

/// # Safety
///
/// As for [`Tsc::calibrate`].
unsafe fn measure_khz() -> Option<NonZeroU32> {
    let (mut command, mut channel) = (Port::<u8>::new(PIT_COMMAND), Port::<u8>::new(PIT_CHANNEL_0));
    // SAFETY: the caller owns the timer.
    unsafe {
        command.write(PIT_ONE_SHOT);
        channel.write(u8::MAX);
        channel.write(u8::MAX);
    }
    let start = ticks();
    let counted = (0..MAX_POLLS).find_map(|_| {
        // SAFETY: as above.
        let left = unsafe {
            command.write(PIT_LATCH);
            u16::from_le_bytes([channel.read(), channel.read()])
        };
        Some(u16::MAX - left).filter(|&counted| counted >= MEASURED_TICKS)
    })?;
    let hz = ticks().wrapping_sub(start).checked_mul(PIT_HZ)?.checked_div(counted.into())?;
    NonZeroU32::new((hz / 1000).try_into().ok()?)
}
