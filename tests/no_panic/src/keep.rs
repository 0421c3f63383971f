//! Keeping calls in the link, on a backend whose every answer is unknown to the optimiser.

use core::alloc::Layout;
use core::hint::black_box;
use core::ptr::NonNull;
use core::time::Duration;

use mlx4::Fault;
use mlx4::native::{BarRange, BusRun, DmaRange, File, Platform};
use mlx4::sys::{Hook, Hooked, Mmio};

/// The native driver, behind a hook that may fail any call and forge any reply.
pub type S = Hooked<'static, File<'static, Unknown>, dyn Hook>;

/// Compiles each `|argument: Type, ...| call;` as a function of its own.
macro_rules! keep {
    ($(|$($argument:tt: $type:ty),*| $call:expr;)*) => {
        #[unsafe(export_name = module_path!())]
        fn all<'c>(_: &'c ()) {
            $({
                let function: fn($($type),*) = |$($argument),*| _ = core::hint::black_box($call);
                core::hint::black_box(function);
            })*
        }
    };
}

fn any<T>(arguments: impl Sized) -> T {
    black_box(arguments);
    // SAFETY: nothing here is ever run.
    unsafe { black_box(NonNull::dangling()).read() }
}

pub struct Unknown;

macro_rules! unknown {
    ($([$($safety:tt)?] $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        $($safety)? fn $name(&self, $($argument: $type),*) -> $result {
            any(($($argument,)*))
        }
    )*};
}

// SAFETY: nothing here is ever run.
unsafe impl Platform for Unknown {
    type Registers = Mmio;

    unknown! {
        [] page_size() -> usize;
        [] read_config(offset: u8) -> u32;
        [unsafe] write_config(offset: u8, value: u32) -> ();
        [] registers(window: BarRange) -> Result<Mmio, Fault>;
        [] allocate(layout: Layout, contiguous: bool) -> Result<NonNull<u8>, Fault>;
        [unsafe] free(memory: NonNull<[u8]>) -> ();
        [unsafe] map_dma(range: DmaRange) -> Result<u64, Fault>;
        [unsafe] unmap_dma(range: DmaRange, receipt: u64) -> ();
        [] bus_run(range: DmaRange, receipt: u64, address: usize) -> BusRun;
        [] now() -> Duration;
        [] process() -> u64;
    }
}
