//! The card's free-running clock, which completions can be stamped with.

use core::time::Duration;

use uverbs::Error;
use uverbs::sys::{RegisterPage, Registers, Syscalls};

use crate::{Context, abi};

/// The card's clock, mapped for reading. It is unmapped when this is dropped.
pub struct Clock<'c, S: Syscalls> {
    context: &'c Context<'c, S>,
    page: S::Registers,
    offset: usize,
    khz: u64,
}

impl<'c, S: Syscalls> Clock<'c, S> {
    /// The bits of the clock that a [`Completion::timestamp`](crate::Completion::timestamp) has.
    pub const TIMESTAMP_MASK: u64 = crate::hw::cqe::TIMESTAMP_MASK;

    /// Maps the clock.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if the card does not offer it, or a failed command or mapping.
    pub fn new(context: &'c Context<'c, S>) -> Result<Self, Error> {
        let (device, private) = context.device_ex()?;
        let khz = device.hca_core_clock;
        if khz == 0 || private.comp_mask & abi::QUERY_DEV_RESP_MASK_CORE_CLOCK_OFFSET == 0 {
            return Err(Error::Invalid(
                "this card, or its virtual function, does not offer its clock",
            ));
        }
        let offset = private.hca_core_clock_offset as usize;
        if !offset.is_multiple_of(size_of::<u32>())
            || offset > context.backend().page_size() - size_of::<u64>()
        {
            return Err(Error::WildReply("place for its clock"));
        }
        let page =
            (context.backend().map(RegisterPage { index: abi::CLOCK_PAGE, writable: false }))
                .map_err(|fault| Error::System { action: "map the clock", fault })?;
        Ok(Self { context, page, offset, khz })
    }

    /// The ticks since the card started.
    pub fn now(&self) -> u64 {
        let word = |nth: usize| {
            // SAFETY: the page is mapped, both words lie in it, and reading them changes nothing.
            u32::from_be(unsafe { self.page.read32(self.offset + nth * size_of::<u32>()) })
        };
        let (before, low, high) = (word(0), word(1), word(0));
        // If the low word carried meanwhile, the moment that it did so lies within this call.
        u64::from(high) << u32::BITS | u64::from(if before == high { low } else { 0 })
    }

    /// Ticks in a millisecond.
    pub fn khz(&self) -> u64 {
        self.khz
    }

    /// The time from one reading or timestamp to a later one. Timestamps wrap after about a week.
    pub fn between(&self, earlier: u64, later: u64) -> Duration {
        let ticks = later.wrapping_sub(earlier) & Self::TIMESTAMP_MASK;
        let nanos = u128::from(ticks) * 1_000_000 / u128::from(self.khz.max(1));
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }
}

impl<S: Syscalls> Drop for Clock<'_, S> {
    fn drop(&mut self) {
        // A forked child does not have the page.
        if !self.context.is_inherited() {
            // SAFETY: `new` mapped it, and this is its last use.
            unsafe { self.context.backend().unmap(&self.page) };
        }
    }
}
