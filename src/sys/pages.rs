//! Memory that a backend allocates.

use core::marker::PhantomData;
use core::ptr::NonNull;

/// How contiguous memory must be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contiguity {
    /// Base pages will do, and no huge page is spent.
    Pages,
    /// The largest blocks that can be had, down to base pages.
    BestEffort,
    /// Blocks of at least this many bytes, a power of two.
    Blocks(usize),
    /// All of it in one block.
    OneBlock,
}

impl Contiguity {
    /// Whether memory made of `blocks` is good enough.
    pub fn is_met_by(self, blocks: Blocks) -> bool {
        match self {
            Self::Pages | Self::BestEffort => true,
            Self::Blocks(size) => blocks.size >= size || blocks.count == 1,
            Self::OneBlock => blocks.count == 1,
        }
    }
}

/// The physically contiguous blocks that some memory lies in. Neighbours need not be adjacent, and
/// the memory may use only part of the first and the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    /// Bytes in a block.
    pub size: usize,
    /// How many blocks the memory touches.
    pub count: usize,
    /// Where they came from.
    pub kind: PageKind,
}

/// The source of allocated memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PageKind {
    /// Base pages.
    Base,
    /// Transparent huge pages.
    Transparent,
    /// The reserved pool of huge pages.
    Hugetlb,
    /// The DMA allocator of a platform that we drive the card from.
    Platform,
}

/// Where in the address space memory must start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// On any page boundary.
    Anywhere,
    /// At an address that equals `iova` modulo `modulus`, a power of two no smaller than a page. A
    /// backend that can should also give it the same offset into its block as `iova` has.
    Congruent {
        /// The address that the device will know the first byte by.
        iova: u64,
        /// How much of it the CPU's address must share.
        modulus: u64,
    },
    /// On a page boundary, at an address that no other process which shares the file uses.
    Unique,
}

/// What to allocate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageRequest {
    /// Bytes; not zero.
    pub len: usize,
    /// How contiguous they must be.
    pub contiguity: Contiguity,
    /// Where they must start.
    pub placement: Placement,
    /// The NUMA node to take them from, for as long as it has memory.
    pub node: Option<u16>,
    /// Whether other users of the file must be able to [attach](super::Syscalls::attach) them.
    pub shared: bool,
}

impl PageRequest {
    /// Base pages at any address.
    pub const fn new(len: usize) -> Self {
        Self {
            len,
            contiguity: Contiguity::Pages,
            placement: Placement::Anywhere,
            node: None,
            shared: false,
        }
    }
}

/// An allocation. It is not freed on drop, since the device may still be using it.
#[derive(Debug)]
#[must_use = "pages leak unless they go back to their backend"]
pub struct Pages {
    /// Exactly the bytes that were asked for.
    pub bytes: NonNull<[u8]>,
    /// The whole pages or blocks around them.
    pub mapping: NonNull<[u8]>,
    /// What the backend aimed for. [`Syscalls::blocks`](super::Syscalls::blocks) tells what it got.
    pub kind: PageKind,
    /// How others find the mapping, if it was allocated as shared.
    pub shared: Option<Shared>,
}

// SAFETY: this only describes memory, which belongs to no thread.
unsafe impl Send for Pages {}
// SAFETY: a shared reference gives nothing but addresses.
unsafe impl Sync for Pages {}

/// What a backend knows a shared mapping by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shared {
    /// Tells it from other mappings; never zero.
    pub id: u64,
    /// The file behind it, which is closed when the pages are freed.
    pub descriptor: Option<u32>,
}

/// Part of a [`Shared`] mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SharedBytes {
    /// The mapping's [`id`](Shared::id).
    pub id: u64,
    /// Where in it the part starts.
    pub offset: usize,
    /// The part's length in bytes.
    pub len: usize,
}

/// A borrowed file descriptor, on a backend that has such things. With the `linux` feature it is
/// `AsFd`, and is made from a `BorrowedFd`.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor<'a>(u32, PhantomData<&'a ()>);

impl Descriptor<'_> {
    /// The descriptor that has this number.
    ///
    /// # Safety
    ///
    /// `raw` stays open for as long as the result lives.
    pub const unsafe fn borrow_raw(raw: u32) -> Self {
        Self(raw, PhantomData)
    }

    /// Its number.
    pub const fn raw(self) -> u32 {
        self.0
    }
}

/// Memory for a fast region to list.
#[derive(Clone, Copy, Debug)]
pub struct FastPages {
    /// The bytes, which the device will know by the CPU's address.
    pub bytes: NonNull<[u8]>,
    /// Whether the device may write them.
    pub writable: bool,
}

/// The pages of a fast region, as a work request names them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageList {
    /// Where the device finds the list.
    pub bus_address: u64,
    /// log2 of the size of the pages in it.
    pub page_shift: u32,
}
