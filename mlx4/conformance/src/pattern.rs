//! Bytes that tell where they belong, so that a transfer to or from the wrong place shows.

use core::ops::Range;

use uverbs::{Buffer, Error, ImportedRegion, Provider, Region};

/// Copies go through the stack in steps of this many bytes.
const STEP: usize = 512;

/// An endless run of bytes with no short period.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pattern {
    Zeros,
    /// The run that this seed picks.
    Of(u32),
}

/// Something that bytes can be copied into and out of.
pub(crate) trait Bytes {
    fn copy_in(&mut self, offset: usize, from: &[u8]) -> Result<(), Error>;
    fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<(), Error>;
}

macro_rules! bytes_by_read_and_write {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<$($generics)*> Bytes for $type {
            fn copy_in(&mut self, offset: usize, from: &[u8]) -> Result<(), Error> {
                self.write(offset, from)
            }

            fn copy_out(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
                self.read(offset, into)
            }
        }
    )*};
}

bytes_by_read_and_write! {
    [P: Provider] Region<'_, P>;
    [P: Provider] ImportedRegion<'_, P>;
    [] Buffer<'_>;
}

impl Pattern {
    pub(crate) const fn byte(self, position: usize) -> u8 {
        match self {
            Self::Zeros => 0,
            Self::Of(seed) => {
                let mixed =
                    ((seed as u64) << 32 | position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                // Never zero, so that a byte which was not written always shows.
                ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 56) as u8 | 1
            }
        }
    }

    /// Fills `bytes` with the run from `start` on.
    pub(crate) fn generate(self, start: usize, bytes: &mut [u8]) {
        bytes.iter_mut().zip(start..).for_each(|(byte, position)| *byte = self.byte(position));
    }

    /// Whether `bytes` are the run from `start` on.
    pub(crate) fn matches(self, start: usize, bytes: &[u8]) -> bool {
        bytes.iter().zip(start..).all(|(&byte, position)| byte == self.byte(position))
    }

    /// Writes the start of the run to `range`.
    pub(crate) fn fill(self, target: &mut dyn Bytes, range: Range<usize>) -> Result<(), Error> {
        let mut step = [0; STEP];
        steps(range.len()).try_for_each(|(start, len)| {
            self.generate(start, &mut step[..len]);
            target.copy_in(range.start + start, &step[..len])
        })
    }

    /// Whether `range` holds the start of the run.
    pub(crate) fn is_in(self, source: &dyn Bytes, range: Range<usize>) -> Result<bool, Error> {
        let mut step = [0; STEP];
        steps(range.len()).try_fold(true, |so_far, (start, len)| {
            source.copy_out(range.start + start, &mut step[..len])?;
            Ok(so_far && self.matches(start, &step[..len]))
        })
    }
}

fn steps(len: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..len).step_by(STEP).map(move |start| (start, STEP.min(len - start)))
}
