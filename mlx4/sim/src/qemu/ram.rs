//! The guest's physical memory, reached through the files that QEMU shares.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// A run of guest memory.
pub(crate) struct Region {
    pub(crate) addresses: Range<u64>,
    pub(crate) file: File,
    pub(crate) file_offset: u64,
}

/// All guest memory. An access gives `None` unless it lies within one region.
#[derive(Default)]
pub(crate) struct Ram(pub(crate) Vec<Region>);

impl Ram {
    pub(crate) fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        let (file, offset) = self.locate(address, bytes.len())?;
        file.read_exact_at(bytes, offset).ok()
    }

    pub(crate) fn write(&self, address: u64, bytes: &[u8]) -> Option<()> {
        let (file, offset) = self.locate(address, bytes.len())?;
        file.write_all_at(bytes, offset).ok()
    }

    fn locate(&self, address: u64, length: usize) -> Option<(&File, u64)> {
        let region = self.0.iter().find(|region| region.addresses.contains(&address))?;
        (length as u64 <= region.addresses.end - address)
            .then(|| (&region.file, region.file_offset + (address - region.addresses.start)))
    }
}
