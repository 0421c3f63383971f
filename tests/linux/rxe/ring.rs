//! A ring that the kernel owns, and that is small enough to lie in one page.

use std::mem::offset_of;
use std::sync::atomic::{Ordering, fence};

use uverbs::Error;
use uverbs::sys::{RegisterPage, Registers, Syscalls};
use zerocopy::FromBytes;

use super::abi::{MapInfo, RingHeader};

const PRODUCER: usize = offset_of!(RingHeader, producer_index);
const CONSUMER: usize = offset_of!(RingHeader, consumer_index);

pub(super) struct Ring<'b, S: Syscalls> {
    backend: &'b S,
    page: S::Registers,
}

impl<'b, S: Syscalls> Ring<'b, S> {
    pub(super) fn map(backend: &'b S, info: MapInfo) -> Result<Self, Error> {
        let page_size = backend.page_size() as u64;
        Error::check_limit("the size of a ring", info.size.into(), page_size)?;
        let page = backend.map(RegisterPage { index: info.offset / page_size, writable: true });
        Ok(Self {
            backend,
            page: page.map_err(|fault| Error::System { action: "map a ring", fault })?,
        })
    }

    /// Appends an entry. The caller sees to it that there is room.
    pub(super) fn push(&mut self, entry: &[u8]) {
        let index = self.load(PRODUCER);
        for (word, bytes) in entry.as_chunks().0.iter().enumerate() {
            self.store(self.entry(index) + 4 * word, u32::from_ne_bytes(*bytes));
        }
        self.advance(PRODUCER, index);
    }

    pub(super) fn pop<T: FromBytes>(&mut self) -> Option<T> {
        let index = Some(self.load(CONSUMER)).filter(|&index| index != self.load(PRODUCER))?;
        fence(Ordering::Acquire);
        let offsets = (0..size_of::<T>()).step_by(4).map(|offset| self.entry(index) + offset);
        let bytes: Vec<u8> = offsets.flat_map(|offset| self.load(offset).to_ne_bytes()).collect();
        self.advance(CONSUMER, index);
        T::read_from_bytes(&bytes).ok()
    }

    fn entry(&self, index: u32) -> usize {
        size_of::<RingHeader>()
            + ((index as usize) << self.load(offset_of!(RingHeader, log2_elem_size)))
    }

    fn advance(&mut self, cursor: usize, index: u32) {
        fence(Ordering::Release);
        self.store(cursor, (index + 1) & self.load(offset_of!(RingHeader, index_mask)));
    }

    fn load(&self, offset: usize) -> u32 {
        // SAFETY: every offset is that of a word in the ring, all of which is mapped.
        unsafe { self.page.read32(offset) }
    }

    fn store(&mut self, offset: usize, value: u32) {
        // SAFETY: as in `load`.
        unsafe { self.page.write32(offset, value) }
    }
}

impl<S: Syscalls> Drop for Ring<'_, S> {
    fn drop(&mut self) {
        // SAFETY: `map` mapped it, and this is its last use.
        unsafe { self.backend.unmap(&self.page) }
    }
}
