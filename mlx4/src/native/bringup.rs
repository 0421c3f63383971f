//! Starting the card, step by step, and shutting it down.
//!
//! The steps are kept out of line, so that their mailboxes are not all on the stack at once.

use core::ops::Range;

use uverbs::sys::Registers;
use uverbs::{Errno, Error, Fault};

use super::area::Area;
use super::events::{self, EventQueue};
use super::firmware::{Command, Firmware, MAILBOXES_SIZE};
use super::hardware::Hardware;
use super::icm::{Geometry, IcmPlan};
use super::port::{Ports, Roce};
use super::setup::{Setup, check_card, first_numbers, uar_count};
use super::translation::Paging;
use super::{BarRange, Platform, Profile, failed_to};
use crate::hw::caps::{DeviceCaps, Features};
use crate::hw::command::{NO_OUTPUT, Opcode};
use crate::hw::firmware::{COMMAND_INTERFACE_REVISION, QueryFw, StaticConfig, bar_index};
use crate::hw::icm::{HcaFlags, InitHca, MapEntry, PAGE_SHIFT, PAGE_SIZE};
use crate::hw::mad::Attribute;

/// Linux maps blocks of up to 256 KiB.
const LOG_MAX_BLOCK: u32 = 18;
/// How many blocks one map command takes. The mailbox holds more, but this is on the stack.
const MAP_BATCH: usize = 64;
/// log2 of a cache line of 64 bytes, less 4.
const LOG_CACHE_LINE: u8 = 2;

impl<R: Registers> Hardware<R> {
    /// Resets the card, and takes it to where its ports can be opened. If a step fails, the card
    /// is given back.
    pub(super) fn start(
        &mut self,
        platform: &impl Platform<Registers = R>,
        profile: &Profile,
    ) -> Result<Setup<R>, Error> {
        let error = match self.firmware.function.reset(platform) {
            Err(fault) => failed_to("reset the card")(fault),
            Ok(()) => match self.run_steps(platform, profile) {
                Ok(setup) => return Ok(setup),
                Err(error) => {
                    // One reset undoes every step, whichever failed and however.
                    self.firmware.halt(platform, "bring-up failed");
                    error
                }
            },
        };
        // SAFETY: the card was halted, or never started.
        unsafe { self.release(platform) };
        Err(error)
    }

    #[inline(never)]
    fn run_steps(
        &mut self,
        platform: &impl Platform<Registers = R>,
        profile: &Profile,
    ) -> Result<Setup<R>, Error> {
        self.firmware.function.allow_dma(platform);
        let version = self.start_firmware(platform).map_err(failed_to("start the firmware"))?;
        let caps: DeviceCaps =
            *(self.firmware.query(platform, Command::new(Opcode::QueryDevCap, 0)))
                .map_err(failed_to("query the card's limits"))?;
        let geometry = Geometry::of(&caps);
        let plan = IcmPlan::new(profile, &geometry);
        let first = first_numbers(profile, &caps, &geometry)?;
        check_card(platform, &caps, &plan)?;
        let ports = Ports::choose(platform, &mut self.firmware, profile, &caps)?;

        self.map_icm(platform, &plan).map_err(failed_to("give the card its context memory"))?;
        let has_rules = ports.has_ethernet() && caps.has_flow_steering();
        self.init_hca(platform, &caps, &plan, has_rules)
            .map_err(failed_to("initialise the card"))?;
        let events = (self.start_events(platform, profile, &caps, &plan, geometry.reserved_mtts))
            .map_err(failed_to("create the event queue"))?;
        let node = *(self.firmware.attribute(platform, 1, Attribute::NodeInfo, 0))
            .map_err(failed_to("read the card's identity"))?;
        Ok(Setup {
            profile: *profile,
            version,
            caps,
            node,
            plan,
            first,
            events,
            ports,
            has_rules,
            roce: Roce::default(),
            chained_groups: 0,
        })
    }

    /// Undoes [`start`](Self::start), once every object is destroyed.
    pub(super) fn stop(&mut self, platform: &impl Platform, setup: &Setup<R>) -> Result<(), Fault> {
        let mut run = |command| self.firmware.run(platform, command).map(drop);
        for port in setup.ports.iter() {
            run(Command::new(Opcode::ClosePort, port.number.into()))?;
        }
        run(setup.events.route(false))?;
        run(Command::new(Opcode::Hw2SwEq, setup.events.number.into()).variant(NO_OUTPUT))?;
        run(Command::new(Opcode::CloseHca, 0))?;
        for table in setup.plan.tables() {
            let pages = (table.len >> PAGE_SHIFT) as u32;
            run(Command::new(Opcode::UnmapIcm, pages).immediate(table.address))?;
        }
        run(Command::new(Opcode::UnmapIcmAux, 0))?;
        run(Command::new(Opcode::UnmapFa, 0))
    }

    /// Returns the firmware's version, as Linux packs it.
    #[inline(never)]
    fn start_firmware(&mut self, platform: &impl Platform<Registers = R>) -> Result<u64, Fault> {
        self.firmware.mailboxes.allocate(platform, MAILBOXES_SIZE)?;
        let about: QueryFw = *self.firmware.query(platform, Command::new(Opcode::QueryFw, 0))?;
        if about.command_revision != COMMAND_INTERFACE_REVISION {
            let advice = "the firmware has an unknown command interface; update it";
            return Err(Fault::advising(Errno::ENODEV, advice));
        }
        let firmware = &mut self.firmware;
        let len = u64::from(about.area_pages.get()) << PAGE_SHIFT;
        self.firmware_area.allocate(platform, len)?;
        map(platform, firmware, Opcode::MapFa, &self.firmware_area, 0..len, None)?;
        firmware.run(platform, Command::new(Opcode::RunFw, 0))?;

        firmware.error_buffer = Some(platform.registers(BarRange {
            bar: bar_index(about.error_buffer_bar),
            offset: about.error_buffer_offset.get() as usize & !3,
            len: size_of::<u32>(),
            write_combining: false,
        })?);
        // The flash may have set another page size for the figures that follow. Firmware without
        // this command has not, so Linux goes on when it fails.
        let config = StaticConfig { change_page_size: 1, log_pages: 0, ..StaticConfig::ZERO };
        let _optional =
            firmware.run(platform, Command::new(Opcode::ModStatCfg, 0).mailbox(&config));
        firmware.check_health(platform)?;
        let [major, minor, subminor] = [about.major, about.minor, about.subminor].map(u64::from);
        Ok(major << 32 | minor << 16 | subminor)
    }

    #[inline(never)]
    fn map_icm(&mut self, platform: &impl Platform, plan: &IcmPlan) -> Result<(), Fault> {
        let firmware = &mut self.firmware;
        let set_size = Command::new(Opcode::SetIcmSize, 0).immediate(plan.address_space);
        let aux_len = firmware.run(platform, set_size)?.saturating_mul(PAGE_SIZE as u64);
        self.aux.allocate(platform, aux_len)?;
        map(platform, firmware, Opcode::MapIcmAux, &self.aux, 0..aux_len, None)?;

        self.icm.allocate(platform, plan.backed)?;
        for table in plan.tables() {
            let part = table.offset..table.offset + table.len;
            map(platform, firmware, Opcode::MapIcm, &self.icm, part, Some(table.address))?;
        }
        Ok(())
    }

    #[inline(never)]
    fn init_hca(
        &mut self,
        platform: &impl Platform,
        caps: &DeviceCaps,
        plan: &IcmPlan,
        has_rules: bool,
    ) -> Result<(), Fault> {
        let mut hca = InitHca { version: InitHca::VERSION, ..InitHca::ZERO };
        let mut flags = HcaFlags::UD_PORT_CHECK;
        flags.set(HcaFlags::BIG_ENDIAN_HOST, cfg!(target_endian = "big"));
        hca.set_hca_flags(flags);
        hca.set_has_cache_line(true);
        hca.set_log_cache_line(LOG_CACHE_LINE);
        hca.set_cqe_64(caps.features().contains(Features::CQE_64));
        hca.set_windows(caps.features().contains(Features::MEMORY_WINDOWS));
        hca.log_uars = uar_count(caps).trailing_zeros() as u8;
        plan.describe(caps, &mut hca);
        if has_rules {
            plan.describe_rules(&mut hca);
        }
        self.firmware.run(platform, Command::new(Opcode::InitHca, 0).mailbox(&hca)).map(drop)
    }

    #[inline(never)]
    fn start_events(
        &mut self,
        platform: &impl Platform<Registers = R>,
        profile: &Profile,
        caps: &DeviceCaps,
        plan: &IcmPlan,
        first_mtt: u64,
    ) -> Result<EventQueue<R>, Fault> {
        let number = events::first_free(platform, &mut self.firmware, caps)?;
        let queue = EventQueue::new(platform, profile, number)?;
        self.event_ring.allocate(platform, events::ring_size(profile))?;
        let paging = Paging::new(
            platform,
            self.event_ring.pin,
            self.event_ring.part(0..events::ring_size(profile)),
            0,
        );
        paging.write(platform, &mut self.icm, plan, first_mtt as u32);

        let context = queue.context(paging.buffer_pages(first_mtt as u32));
        let hand_over = Command::new(Opcode::Sw2HwEq, queue.number.into()).mailbox(&context);
        self.firmware.run(platform, hand_over)?;
        self.firmware.run(platform, queue.route(true))?;
        Ok(queue)
    }
}

/// Hands part of an area to the firmware, in blocks that are aligned to their size on the bus and in ICM.
fn map<R: Registers>(
    platform: &impl Platform,
    firmware: &mut Firmware<R>,
    opcode: Opcode,
    area: &Area,
    part: Range<u64>,
    mut icm_address: Option<u64>,
) -> Result<(), Fault> {
    let mut batch = heapless::Vec::<MapEntry, MAP_BATCH>::new();
    let mut flush = |batch: &mut heapless::Vec<_, _>| {
        let command = Command::new(opcode, batch.len() as u32).mailbox(batch.as_slice());
        firmware.run(platform, command).map(|_| batch.clear())
    };
    for mut run in area.pin.runs(platform, area.part(part)) {
        while run.len >= PAGE_SIZE {
            if batch.is_full() {
                flush(&mut batch)?;
            }
            let target = icm_address.unwrap_or(0);
            let alignment = (run.bus_address | target).trailing_zeros();
            let shift = alignment.min(run.len.ilog2()).clamp(PAGE_SHIFT, LOG_MAX_BLOCK);
            let _has_room =
                batch.push(MapEntry::new(target, run.bus_address, (shift - PAGE_SHIFT) as u8));
            icm_address = icm_address.map(|address| address + (1 << shift));
            run = run.skip(1 << shift);
        }
    }
    if batch.is_empty() { Ok(()) } else { flush(&mut batch) }
}
