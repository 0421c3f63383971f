//! mlx4's part of a context: its private command data, its rules and its device pages.

use core::ops::RangeInclusive;
use core::sync::atomic::{AtomicU32, Ordering};

use uverbs::abi::{self as verbs, DriverId};
use uverbs::command::Private;
use uverbs::sys::{RegisterPage, Syscalls};
use uverbs::{Errno, Error, Provider, Role};
use zerocopy::transmute;

use crate::abi::{self, AllocContextReplyV3, ContextReply, Features};
use crate::hw::cqe::Cqe;
use crate::hw::uar;
use crate::hw::wqe::CHUNK;

/// Linux's driver makes MTT pages of up to 2^31 bytes, chosen from the CPU's address alone.
const LINUX_IOVA_MODULUS: u64 = 1 << 32;

/// The mlx4 provider, on backend `S`.
pub struct Mlx4<S: Syscalls> {
    uar: S::Registers,
    blueflame: Option<BlueFlamePage<S::Registers>>,
    cqe_size: usize,
    features: Features,
}

struct BlueFlamePage<R> {
    registers: R,
    register_size: usize,
    /// A bit for each register that no owner has.
    vacant: AtomicU32,
}

/// One BlueFlame register, for one owner of queues.
pub(crate) struct BlueFlameLease<R> {
    pub(crate) page: R,
    pub(crate) offset: usize,
    /// Half the register: the longest WQE that it takes.
    pub(crate) half: usize,
    index: u32,
}

impl<S: Syscalls> Mlx4<S> {
    /// The bytes that a CQE takes in its ring.
    pub fn cqe_size(&self) -> usize {
        self.cqe_size
    }

    pub(crate) fn uar(&self) -> &S::Registers {
        &self.uar
    }

    pub(crate) fn lease_blueflame(&self) -> Option<BlueFlameLease<S::Registers>> {
        let BlueFlamePage { registers, register_size: size, vacant } = self.blueflame.as_ref()?;
        let without_lowest = |bits: u32| Some(bits & bits.checked_sub(1)?);
        let index = vacant
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, without_lowest)
            .ok()?
            .trailing_zeros();
        Some(BlueFlameLease {
            page: registers.clone(),
            offset: index as usize * size,
            half: size / 2,
            index,
        })
    }

    pub(crate) fn return_blueflame(&self, lease: &BlueFlameLease<S::Registers>) {
        if let Some(page) = &self.blueflame {
            page.vacant.fetch_or(1 << lease.index, Ordering::Release);
        }
    }

    fn map_blueflame(
        backend: &S,
        register_size: usize,
        count: u16,
    ) -> Option<BlueFlamePage<S::Registers>> {
        // Virtual functions report no registers. Each half of one must hold a chunk.
        if !register_size.is_power_of_two() || register_size < 2 * CHUNK {
            return None;
        }
        let count = usize::from(count).min(uar::PAGE_SIZE / register_size) as u32;
        let vacant = AtomicU32::new(u32::MAX.checked_shr(u32::BITS - count)?);
        // Doorbells do everything that BlueFlame does, so a failure here costs only latency.
        let registers =
            backend.map(RegisterPage { index: abi::BLUEFLAME_PAGE, writable: true }).ok()?;
        Some(BlueFlamePage { registers, register_size, vacant })
    }
}

/// The version 4 form of either version's reply.
fn upgrade(reply: abi::AllocContextReply, abi_version: u32) -> abi::AllocContextReply {
    if abi_version != abi::NO_DEV_CAPS_ABI_VERSION {
        return reply;
    }
    let [old, _]: [AllocContextReplyV3; 2] = transmute!(reply);
    let AllocContextReplyV3 { qp_tab_size, bf_reg_size, bf_regs_per_page } = old;
    abi::AllocContextReply { qp_tab_size, bf_reg_size, bf_regs_per_page, dev_caps: 0, cqe_size: 0 }
}

// SAFETY: the rules are those of `drivers/infiniband/hw/mlx4/mr.c`, unless the backend declares better.
unsafe impl<S: Syscalls> Provider for Mlx4<S> {
    type Backend = S;

    const DRIVER: DriverId = DriverId::MLX4;
    const ABI_VERSIONS: RangeInclusive<u32> = abi::NO_DEV_CAPS_ABI_VERSION..=abi::ABI_VERSION;
    const OUT_OF_ENTRIES_ADVICE: &'static str = "the card may be out of region or translation \
        entries: use huge pages, or raise mlx4_core's log_mtts_per_seg";
    const NOT_ETHERNET_ADVICE: &'static str = "the port is in InfiniBand mode: load mlx4_core with \
        port_type_array=2,2, or choose Ethernet in the native driver's Profile::ports";

    fn open(backend: &S, reply: &ContextReply, role: Role) -> Result<Self, Error> {
        let linux = upgrade(reply.linux, backend.driver().abi_version);
        let cqe_size = match (linux.dev_caps & abi::DEV_CAP_LARGE_CQE, linux.cqe_size) {
            (0, _) => size_of::<Cqe>(),
            (_, size @ (32 | 64 | 128 | 256)) => size as usize,
            _ => return Err(Error::WildReply("CQE size")),
        };
        let uar = backend
            .map(RegisterPage { index: abi::UAR_PAGE, writable: true })
            .map_err(|fault| Error::System { action: "map the doorbell page", fault })?;
        // All who share a file share its registers, and only the opener can lease them out.
        let blueflame = (role == Role::Opener)
            .then(|| Self::map_blueflame(backend, linux.bf_reg_size.into(), linux.bf_regs_per_page))
            .flatten();
        Ok(Self {
            uar,
            blueflame,
            cqe_size,
            features: Features::from_bits_truncate(reply.features),
        })
    }

    unsafe fn close(&mut self, backend: &S) {
        for page in self.blueflame.iter().map(|page| &page.registers).chain([&self.uar]) {
            // SAFETY: `open` mapped it, and every owner of queues borrowed the context that is closing.
            unsafe { backend.unmap(page) };
        }
    }

    fn iova_modulus(&self) -> Option<u64> {
        (!self.features.contains(Features::ANY_IOVA)).then_some(LINUX_IOVA_MODULUS)
    }

    fn survives_failed_rereg(&self, errno: Errno) -> bool {
        if self.features.contains(Features::ATOMIC_REREG) {
            errno != Errno::EIO
        } else {
            // Not `EOPNOTSUPP`: pinning DAX memory gives it, after the old pages are unpinned.
            matches!(errno, Errno::EBUSY | Errno::EACCES | Errno::ENOENT)
        }
    }
}

macro_rules! private_data {
    ($($command:ident: $request:ty => $reply:ty;)*) => {$(
        // SAFETY: these are at least the structs that `drivers/infiniband/hw/mlx4` copies.
        unsafe impl<S: Syscalls> Private<verbs::$command> for Mlx4<S> {
            type Request = $request;
            type Reply = $reply;
        }
    )*};
}

private_data! {
    GetContext: () => ContextReply;
    AllocPd: () => abi::AllocPdReply;
    RegMr: () => abi::RegionReply;
    CreateCq: abi::CreateCq => abi::CreateCqReply;
    CreateCqEx: abi::CreateCq => abi::CreateCqReply;
    ResizeCq: abi::ResizeCq => ();
    CreateXsrq: abi::CreateSrq => abi::CreateSrqReply;
    QueryDeviceEx: () => abi::QueryDeviceReply;
    CreateQp: abi::CreateQp => ();
    CreateQpEx: abi::CreateQpRss => ();
    CreateWq: abi::CreateWq => ();
    ModifyWq: abi::ModifyWq => ();
}
