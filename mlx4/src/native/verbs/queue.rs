//! The memory of a queue: its ring and its doorbell record.

use uverbs::{Errno, Fault};

use crate::native::Platform;
use crate::native::card::Driver;
use crate::native::dma::{self, Pin};
use crate::native::translation::Translation;

#[derive(Clone, Copy, Debug)]
pub(super) struct QueueMemory {
    pub(super) ring: Translation,
    record: Option<Pin>,
    /// Zero if there is no record.
    pub(super) record_address: u64,
}

impl<P: Platform> Driver<'_, P> {
    /// Pins a ring of `len` bytes, which starts a page, and a record of type `R` if it has one.
    pub(super) fn pin_queue<R>(
        &mut self,
        ring: u64,
        len: u64,
        card_writes: bool,
        record: Option<u64>,
    ) -> Result<QueueMemory, Fault> {
        let Some(record) = record else {
            let ring = self.translate(ring, len, 0, card_writes)?;
            return Ok(QueueMemory { ring, record: None, record_address: 0 });
        };
        let size = size_of::<R>() as u64;
        // The context has no room for the low bits, and the record must not straddle two pages.
        if !record.is_multiple_of(size) {
            return Err(Errno::EINVAL.into());
        }
        let bytes = dma::user_range(record, size)?;
        let ring = self.translate(ring, len, 0, card_writes)?;
        // SAFETY: whoever sends a command answers for the memory that it names.
        let record = unsafe { Pin::new(self.platform, bytes.clone(), false) };
        // SAFETY: the card never learned of the ring.
        let record = record.inspect_err(|_| unsafe { self.release(ring) })?;
        Ok(QueueMemory {
            ring,
            record: Some(record),
            record_address: record.bus_address(self.platform, bytes.start),
        })
    }

    /// # Safety
    ///
    /// As for [`release`](Self::release).
    pub(super) unsafe fn unpin_queue(&mut self, memory: QueueMemory) {
        // SAFETY: the caller's contract.
        unsafe {
            memory.record.into_iter().for_each(|record| record.release(self.platform));
            self.release(memory.ring);
        }
    }
}

/// A limit that the card gives as a logarithm.
pub(super) fn limit(log: u8) -> u32 {
    1 << log.min(30)
}
