//! A [`Platform`] whose every access is a call into the model.

use std::alloc::Layout;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use mlx4::native::{BarRange, BusRun, DmaRange, Platform};
use mlx4::uverbs::sys::Registers;
use mlx4::uverbs::{Errno, Fault};
use zerocopy::IntoBytes;

use super::{Model, Options, SimHost};
use crate::{BAR_SIZES, Card, Fabric};

/// How much time passes in one turn of a wait loop: with nothing to wait for, and at most.
const IDLE_TURN: Duration = Duration::from_micros(100);
const LONGEST_TURN: Duration = Duration::from_millis(10);

/// A machine with one modelled card. Clones are the same machine.
///
/// Its clock is the model's, and moves only while somebody waits.
#[derive(Clone)]
pub struct SimPlatform {
    fabric: Arc<Mutex<Fabric<SimHost>>>,
    card: usize,
    page_size: usize,
}

impl Default for SimPlatform {
    fn default() -> Self {
        Self::new(&Options::default())
    }
}

impl SimPlatform {
    /// A machine whose card is alone on a new fabric.
    ///
    /// # Panics
    ///
    /// If the page size is not a power of two of at least 4 KiB.
    pub fn new(options: &Options) -> Self {
        Self::on(Arc::new(Mutex::new(Fabric::new(options.execution))), options)
    }

    /// Another machine on this one's fabric, whose [`Options::execution`] stays.
    ///
    /// # Panics
    ///
    /// As for [`new`](Self::new).
    #[must_use]
    pub fn add_machine(&self, options: &Options) -> Self {
        Self::on(Arc::clone(&self.fabric), options)
    }

    fn on(fabric: Arc<Mutex<Fabric<SimHost>>>, options: &Options) -> Self {
        let page_size = options.page_size;
        assert!(page_size.is_power_of_two() && page_size >= 4096, "{page_size} is no page size");
        let machine = Self { fabric, card: 0, page_size };
        let card = machine.fabric().add_card(options.card.clone(), SimHost::new(options));
        Self { card, ..machine }
    }

    /// Looks at, or interferes with, this machine's card. `visit` must not call the driver.
    pub fn model<T>(&self, visit: impl FnOnce(&mut Model<'_>) -> T) -> T {
        self.card(|card| visit(&mut Model(card)))
    }

    /// Executes one request on any card of the fabric, and says whether one was ready.
    /// [`Platform::delay`] moves the clock.
    pub fn step(&self) -> bool {
        self.fabric().step()
    }

    /// Executes all the work that is ready.
    pub fn run(&self) {
        self.fabric().run();
    }

    fn fabric(&self) -> MutexGuard<'_, Fabric<SimHost>> {
        // A failed test must still be able to shut its card down.
        self.fabric.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn card<T>(&self, visit: impl FnOnce(&mut Card<SimHost>) -> T) -> T {
        visit(self.fabric().card_mut(self.card))
    }
}

// SAFETY: the host owns allocations until they are freed, and lets the card reach only mapped pages.
unsafe impl Platform for SimPlatform {
    type Registers = SimRegisters;

    fn page_size(&self) -> usize {
        self.page_size
    }

    fn read_config(&self, offset: u8) -> u32 {
        let mut bytes = [0; 4];
        self.fabric().config_read(self.card, offset.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    unsafe fn write_config(&self, offset: u8, value: u32) {
        self.fabric().config_write(self.card, offset.into(), &value.to_le_bytes());
    }

    fn registers(&self, window: BarRange) -> Result<SimRegisters, Fault> {
        let end = window.offset.saturating_add(window.len);
        if !BAR_SIZES.iter().any(|&(bar, size)| bar == window.bar && end <= size) {
            return Err(Errno::EINVAL.into());
        }
        Ok(SimRegisters { machine: self.clone(), window })
    }

    fn allocate(&self, layout: Layout, contiguous: bool) -> Result<NonNull<u8>, Fault> {
        self.card(|card| card.host_mut().allocate(layout, contiguous)).ok_or(Errno::ENOMEM.into())
    }

    unsafe fn free(&self, memory: NonNull<[u8]>) {
        self.card(|card| card.host_mut().free(memory));
    }

    unsafe fn map_dma(&self, range: DmaRange) -> Result<u64, Fault> {
        // SAFETY: the caller's contract.
        self.card(|card| unsafe { card.host_mut().map(range) })?;
        Ok(0)
    }

    unsafe fn unmap_dma(&self, range: DmaRange, _: u64) {
        self.card(|card| card.host_mut().unmap(range));
    }

    fn bus_run(&self, _: DmaRange, _: u64, address: usize) -> BusRun {
        self.card(|card| card.host().bus_run(address))
    }

    fn now(&self) -> Duration {
        self.fabric().now()
    }

    /// Executes one WQE or, if none is ready, lets some time pass.
    fn relax(&self) {
        let mut fabric = self.fabric();
        if !fabric.step() {
            let turn = fabric.next_timer().map_or(IDLE_TURN, |wait| wait.min(LONGEST_TURN));
            fabric.advance(turn);
            drop(fabric);
            std::thread::yield_now();
        }
    }

    fn delay(&self, duration: Duration) {
        self.fabric().advance(duration);
    }
}

/// A window onto one of the model's BARs. An access outside it panics.
#[derive(Clone)]
pub struct SimRegisters {
    machine: SimPlatform,
    window: BarRange,
}

impl SimRegisters {
    fn locate(&self, offset: usize, len: usize) -> usize {
        assert!(
            offset + len <= self.window.len,
            "offset {offset:#x} is outside {:x?}",
            self.window
        );
        self.window.offset + offset
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let offset = self.locate(offset, bytes.len());
        self.machine.fabric().bar_write(self.machine.card, self.window.bar, offset, bytes);
    }
}

// SAFETY: each call is one access to the model, under its lock.
unsafe impl Registers for SimRegisters {
    unsafe fn read32(&self, offset: usize) -> u32 {
        let mut bytes = [0; 4];
        let offset = self.locate(offset, bytes.len());
        self.machine.fabric().bar_read(self.machine.card, self.window.bar, offset, &mut bytes);
        u32::from_ne_bytes(bytes)
    }

    unsafe fn write32(&self, offset: usize, value: u32) {
        self.write(offset, &value.to_ne_bytes());
    }

    unsafe fn write64(&self, offset: usize, value: u64) {
        self.write(offset, &value.to_ne_bytes());
    }

    /// In one piece, as write combining delivers it.
    unsafe fn write_block(&self, offset: usize, block: &[u64; 8]) {
        self.write(offset, block.as_bytes());
    }
}
