//! The event queue. It is never armed: the driver drains it whenever it is called.

use uverbs::sys::Registers;
use uverbs::{Errno, Fault};

use super::area::Area;
use super::firmware::{Command, Firmware};
use super::icm::LOG_EQS;
use super::{BarRange, Platform, Profile};
use crate::barrier;
use crate::hw::caps::DeviceCaps;
use crate::hw::command::Opcode;
use crate::hw::eq::{EqContext, EqState, Eqe, EventType, UNMAP_EVENTS};
use crate::hw::firmware::QueryFunc;
use crate::hw::icm::{BufferPages, PAGE_SIZE};
use crate::hw::registers::UAR_BAR;
use crate::hw::{MASK_24, U16, uar};

/// What Linux allows for events that no queue accounts for.
const SPARE_ENTRIES: u64 = 384;

const ROUTED: [EventType; 12] = [
    EventType::PathMigrated,
    EventType::Established,
    EventType::SendQueueDrained,
    EventType::CqError,
    EventType::QpFatal,
    EventType::PathMigrationFailed,
    EventType::PortChange,
    EventType::QpInvalidRequest,
    EventType::QpAccessError,
    EventType::SrqError,
    EventType::LastReceiveTaken,
    EventType::SrqLimitReached,
];

/// Room for every queue to report twice between two calls of the driver.
const fn entries(profile: &Profile) -> u64 {
    let Profile { cqs, qps, work_queues, srqs, .. } = *profile;
    let queues = cqs as u64 + qps as u64 + work_queues as u64 + srqs as u64;
    (SPARE_ENTRIES + 2 * queues).next_power_of_two()
}

pub(super) const fn ring_size(profile: &Profile) -> u64 {
    entries(profile) * size_of::<Eqe>() as u64
}

/// The most MTT entries that the ring can need.
pub(super) const fn mtt_entries(profile: &Profile) -> u64 {
    ring_size(profile).div_ceil(PAGE_SIZE as u64)
}

/// The first EQ that is not the firmware's. The card has been initialised.
pub(super) fn first_free<R: Registers>(
    platform: &impl Platform,
    firmware: &mut Firmware<R>,
    caps: &DeviceCaps,
) -> Result<u8, Fault> {
    let (reserved, reserved_uars, count) = if caps.num_system_eqs() == 0 {
        // Linux reads only the logarithm, and iPXE prefers the count. The larger suits both.
        let reserved = u16::from(caps.reserved_eqs).max(1 << caps.log_reserved_eqs());
        (reserved, caps.reserved_uars(), 1 << caps.log_max_eqs().min(LOG_EQS))
    } else {
        let share: &QueryFunc = firmware.query(platform, Command::new(Opcode::QueryFunc, 0))?;
        (share.reserved_eqs.get(), share.reserved_uars & 0xf, share.max_eqs.get())
    };
    // A reserved UAR takes its EQs' doorbells with it.
    let first = reserved.max(u16::from(reserved_uars) * uar::EQS_PER_UAR as u16);
    let usable = u8::try_from(first).ok().filter(|_| first < count);
    usable.ok_or(Fault::advising(Errno::ENODEV, "the firmware leaves no event queue free"))
}

pub(super) struct EventQueue<R> {
    pub(super) number: u8,
    entries: u32,
    consumed: u32,
    doorbell: R,
}

impl<R: Registers> EventQueue<R> {
    pub(super) fn new(
        platform: &impl Platform<Registers = R>,
        profile: &Profile,
        number: u8,
    ) -> Result<Self, Fault> {
        let offset = uar::eq_doorbell_offset(number);
        let window =
            BarRange { bar: UAR_BAR, offset, len: size_of::<u32>(), write_combining: false };
        Ok(Self {
            number,
            entries: entries(profile) as u32,
            consumed: 0,
            doorbell: platform.registers(window)?,
        })
    }

    pub(super) fn context(&self, pages: BufferPages) -> EqContext {
        let log_size = self.entries.trailing_zeros() as u8;
        let mut context = EqContext { log_size, pages, ..EqContext::ZERO };
        context.set_state(EqState::Fired as u8);
        context
    }

    /// The command that starts or stops sending asynchronous events here.
    pub(super) fn route(&self, on: bool) -> Command<'static> {
        let mask = ROUTED.iter().fold(0, |mask, &event| mask | 1 << event as u8);
        let stop = if on { 0 } else { UNMAP_EVENTS };
        Command::new(Opcode::MapEq, stop | u32::from(self.number)).immediate(mask)
    }

    /// Takes every event from the ring.
    pub(super) fn drain(&mut self, ring: &Area, mut deliver: impl FnMut(&Eqe)) {
        let before = self.consumed;
        for _ in 0..self.entries {
            let Some(eqe) = self.next_entry(ring) else { break };
            self.consumed = self.consumed.wrapping_add(1);
            deliver(&eqe);
        }
        if self.consumed != before {
            // SAFETY: the window is the doorbell, and those entries have been read.
            unsafe { self.doorbell.write32(0, (self.consumed & MASK_24).to_be()) };
        }
    }

    fn next_entry(&self, ring: &Area) -> Option<Eqe> {
        let offset = (self.consumed & self.entries.wrapping_sub(1)) as usize * size_of::<Eqe>();
        let ownership: U16 = ring.read(offset + core::mem::offset_of!(Eqe, ownership));
        let odd_lap = self.consumed & self.entries != 0;
        (Eqe { ownership, ..Eqe::ZERO }.owner() == odd_lap).then(|| {
            barrier::from_device();
            ring.read(offset)
        })
    }
}
