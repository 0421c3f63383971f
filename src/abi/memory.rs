//! Protection domains and memory regions.

crate::wire_structs! {
    /// Creates a protection domain.
    struct AllocPd("ib_uverbs_alloc_pd", 0) {}

    struct AllocPdReply("ib_uverbs_alloc_pd_resp", 4) {
        pd_handle: u32,
    }

    /// Destroys a protection domain.
    struct DeallocPd("ib_uverbs_dealloc_pd", 4) {
        pd_handle: u32,
    }

    /// Pins `length` bytes at `start`, which the device will know as `hca_va`.
    struct RegMr("ib_uverbs_reg_mr", 32) {
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    struct RegMrReply("ib_uverbs_reg_mr_resp", 12) {
        mr_handle: u32,
        lkey: u32,
        rkey: u32,
    }

    /// Changes the parts of a region that its [`ReregFlags`] name.
    struct ReregMr("ib_uverbs_rereg_mr", 40) {
        mr_handle: u32,
        flags: u32,
        start: u64,
        length: u64,
        hca_va: u64,
        pd_handle: u32,
        access_flags: u32,
    }

    struct ReregMrReply("ib_uverbs_rereg_mr_resp", 8) {
        lkey: u32,
        rkey: u32,
    }

    /// Destroys a region.
    struct DeregMr("ib_uverbs_dereg_mr", 4) {
        mr_handle: u32,
    }

    /// Creates a memory window.
    struct AllocMw("ib_uverbs_alloc_mw", 8) {
        pd_handle: u32,
        mw_type: u8,
        reserved: [u8; 3],
    }

    struct AllocMwReply("ib_uverbs_alloc_mw_resp", 8) {
        mw_handle: u32,
        rkey: u32,
    }

    /// Destroys a memory window.
    struct DeallocMw("ib_uverbs_dealloc_mw", 4) {
        mw_handle: u32,
    }
}

/// A window that any queue pair of its protection domain can use.
pub const MW_TYPE_1: u8 = 1;
/// A window that belongs to the queue pair that bound it.
pub const MW_TYPE_2: u8 = 2;

bitflags::bitflags! {
    /// What a [`ReregMr`] changes.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct ReregFlags: u32 {
        const TRANS = 1 << 0;
        const PD = 1 << 1;
        const ACCESS = 1 << 2;
    }

    /// What the device may do to a region. It may always read it for a local request.
    ///
    /// The kernel's `ZERO_BASED` and `HUGETLB` are left out: mlx4 accepts and ignores them. Use an
    /// iova of zero and a contiguous allocation.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives and RDMA reads may land in it.
        const LOCAL_WRITE = 1 << 0;
        /// Peers may write it. Needs `LOCAL_WRITE`.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may read it.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics on it. Needs `LOCAL_WRITE`.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const MW_BIND = 1 << 4;
    }
}

impl Access {
    /// Local writes, and reads and writes by peers.
    pub const READ_WRITE: Self =
        Self::LOCAL_WRITE.union(Self::REMOTE_WRITE).union(Self::REMOTE_READ);

    /// Whether the pages must be writable.
    pub const fn writes(self) -> bool {
        self.contains(Self::LOCAL_WRITE) || self.lets_peers_write()
    }

    /// Whether the bytes can change with no local request in flight.
    pub const fn lets_peers_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC).union(Self::MW_BIND))
    }

    /// Whether the kernel takes this combination for a region.
    pub const fn is_valid(self) -> bool {
        Self::all().contains(self)
            && (self.contains(Self::LOCAL_WRITE)
                || !self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC)))
    }
}
