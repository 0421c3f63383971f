//! The memory of a queue: its ring and its doorbell record.

use core::ops::Range;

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
        let record = record.map(|address| record_bytes(address, size_of::<R>())).transpose()?;
        self.pin_ring_and_record(ring, len, card_writes, record)
    }

    fn pin_ring_and_record(
        &mut self,
        ring: u64,
        len: u64,
        card_writes: bool,
        record: Option<Range<usize>>,
    ) -> Result<QueueMemory, Fault> {
        let ring = self.translate(ring, len, 0, card_writes)?;
        let mut memory = QueueMemory { ring, record: None, record_address: 0 };
        if let Some(bytes) = record {
            // SAFETY: whoever sends a command answers for the memory that it names.
            let pin = unsafe { Pin::new(self.platform, bytes.clone(), false) };
            // SAFETY: the card never learned of the ring.
            let pin = pin.inspect_err(|_| unsafe { self.release(memory.ring) })?;
            memory.record_address = pin.bus_address(self.platform, bytes.start);
            memory.record = Some(pin);
        }
        Ok(memory)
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

/// The context has no room for the low bits of a record's address, and it must not straddle pages.
fn record_bytes(address: u64, size: usize) -> Result<Range<usize>, Errno> {
    let size = Some(size as u64).filter(|&size| address.is_multiple_of(size));
    dma::user_range(address, size.ok_or(Errno::EINVAL)?)
}

/// A limit that the card gives as a logarithm.
pub(super) fn limit(log: u8) -> u32 {
    1 << log.min(30)
}
