//! From reset to an open card, and back.

use std::mem::take;

use mlx4::hw::caps::Features;
use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::firmware::{COMMAND_INTERFACE_REVISION, QueryAdapter, QueryFw};
use mlx4::hw::icm::{InitHca, MapEntry, PAGE_SHIFT, PAGE_SIZE};
use zerocopy::FromBytes;

use super::{Outcome, done, ensure, immediate, output};
use crate::card::icm::Icm;
use crate::card::registers::{CLEAR_INTERRUPT, CLOCK, ERROR_BUFFER, ERROR_BUFFER_WORDS};
use crate::card::time::Clock;
use crate::card::{Card, Chip};
use crate::{Command, Host, Violation};

const BOARD_ID: &[u8; 16] = b"MLX4_SIM\0\0\0\0\0\0\0\0";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Reset,
    Running,
    Open,
}

impl Phase {
    pub(super) fn allows(self, opcode: Opcode) -> bool {
        use Opcode::*;
        match opcode {
            QueryFw | Nop => true,
            MapFa | RunFw => self == Self::Reset,
            UnmapFa => self != Self::Open,
            SetIcmSize | MapIcmAux | UnmapIcmAux | InitHca => self == Self::Running,
            QueryDevCap | QueryAdapter | QueryPort | ModStatCfg | MapIcm | UnmapIcm => {
                self != Self::Reset
            }
            _ => self == Self::Open,
        }
    }
}

#[derive(Default)]
pub(crate) struct Boot {
    pub(crate) phase: Phase,
    firmware_pages: u64,
    auxiliary_pages: u64,
    /// What `SetIcmSize` asked for.
    auxiliary_pages_needed: Option<u64>,
}

pub(super) fn query_adapter() -> Outcome {
    let mut board_id = *BOARD_ID;
    board_id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
    output(&QueryAdapter { board_id, ..QueryAdapter::ZERO })
}

impl<H: Host> Card<H> {
    pub(super) fn query_firmware(&self) -> Outcome {
        output(&QueryFw {
            area_pages: self.config.firmware_pages.into(),
            major: 2.into(),
            minor: 33.into(),
            subminor: 5100.into(),
            command_revision: COMMAND_INTERFACE_REVISION.into(),
            log_max_commands: 4,
            clear_interrupt_offset: (CLEAR_INTERRUPT as u64).into(),
            error_buffer_offset: (ERROR_BUFFER as u64).into(),
            error_buffer_words: (ERROR_BUFFER_WORDS as u32).into(),
            clock_offset: (CLOCK as u64).into(),
            ..QueryFw::ZERO
        })
    }

    fn check_area(&mut self, opcode: Opcode, needed: u64, mapped: u64) -> Result<(), Status> {
        if mapped < needed {
            self.bus.flag(Violation::AreaTooSmall { opcode, needed, mapped });
        }
        ensure(mapped >= needed, Status::IcmError)
    }

    pub(super) fn map_pages(&mut self, command: &Command) -> Outcome {
        let entries = <[MapEntry]>::ref_from_bytes(command.mailbox).ok();
        let entries = entries.filter(|entries| entries.len() == command.input_modifier as usize);
        for entry in entries.ok_or(Status::BadParameter)? {
            let (pages, block) = (1u64 << entry.log_pages(), entry.bus_address());
            ensure(pages <= Icm::LIMIT >> PAGE_SHIFT, Status::ExceedsLimit)?;
            let size = pages << PAGE_SHIFT;
            self.bus.require_aligned(block, size).map_err(|_| Status::BadParameter)?;
            // The model keeps little in these pages, so it checks here that it can reach them.
            for byte in [block, block + (size - 1)] {
                self.bus.load::<u8>(byte)?;
            }
            match command.opcode {
                Opcode::MapFa => self.chip.boot.firmware_pages += pages,
                Opcode::MapIcmAux => self.chip.boot.auxiliary_pages += pages,
                _ => self.map_icm(command, entry.icm_address.get(), block, pages)?,
            }
        }
        done()
    }

    fn map_icm(
        &mut self,
        command: &Command,
        start: u64,
        block: u64,
        pages: u64,
    ) -> Result<(), Status> {
        self.check_auxiliary_area(command)?;
        self.bus.require_aligned(start, PAGE_SIZE as u64).map_err(|_| Status::BadParameter)?;
        let end = start.saturating_add(pages << PAGE_SHIFT);
        ensure(end <= self.config.caps.max_icm_size.get().min(Icm::LIMIT), Status::ExceedsLimit)?;
        for address in (start..end).step_by(PAGE_SIZE) {
            if !self.bus.icm.map(address, block + (address - start)) {
                self.bus.flag(Violation::IcmMappedTwice { address });
            }
        }
        Ok(())
    }

    fn check_auxiliary_area(&mut self, command: &Command) -> Result<(), Status> {
        let needed = self.chip.boot.auxiliary_pages_needed;
        let needed = needed.ok_or_else(|| self.wrong_state(command, Status::BadSystemState))?;
        self.check_area(command.opcode, needed, self.chip.boot.auxiliary_pages)
    }

    /// Linux unmaps 256 KiB even where it mapped less, so pages that are not mapped are skipped.
    pub(super) fn unmap_icm(&mut self, command: &Command) -> Outcome {
        let end = command.input.saturating_add(u64::from(command.input_modifier) << PAGE_SHIFT);
        ensure(end <= Icm::LIMIT, Status::ExceedsLimit)?;
        (command.input..end).step_by(PAGE_SIZE).for_each(|address| self.bus.icm.unmap(address));
        done()
    }

    pub(super) fn run_firmware(&mut self) -> Outcome {
        let needed = self.config.firmware_pages.into();
        self.check_area(Opcode::RunFw, needed, self.chip.boot.firmware_pages)?;
        self.chip.boot.phase = Phase::Running;
        done()
    }

    pub(super) fn stop_firmware(&mut self) -> Outcome {
        self.chip.boot = Boot::default();
        self.bus.icm = Icm::default();
        done()
    }

    pub(super) fn set_icm_size(&mut self, command: &Command) -> Outcome {
        ensure(command.input <= self.config.caps.max_icm_size.get(), Status::ExceedsLimit)?;
        // Eight bytes for each page of ICM and a little more, which is what real cards ask for.
        let pages = command.input.div_ceil((PAGE_SIZE * PAGE_SIZE / 8) as u64) + 9;
        self.chip.boot.auxiliary_pages_needed = Some(pages);
        immediate(pages)
    }

    pub(super) fn unmap_auxiliary_area(&mut self) -> Outcome {
        self.chip.boot.auxiliary_pages = 0;
        done()
    }

    pub(super) fn open(&mut self, command: &Command) -> Outcome {
        let hca: InitHca = command.layout()?;
        let caps = &self.config.caps;
        let mut wanted = Features::empty();
        wanted.set(Features::CQE_64, hca.cqe_64());
        wanted.set(Features::EQE_64, hca.eqe_64());
        ensure(hca.version == InitHca::VERSION, Status::BadParameter)?;
        ensure(caps.features().contains(wanted) && hca.log_uar_pages == 0, Status::BadParameter)?;
        let uses_system_eqs = hca.eqs.log_size() == InitHca::SYSTEM_EQS
            && (1..=caps.num_system_eqs()).contains(&hca.num_system_eqs.get());
        let sizes = [
            (hca.qps.log_size(), caps.log_max_qps()),
            (hca.srqs.log_size(), caps.log_max_srqs()),
            (hca.cqs.log_size(), caps.log_max_cqs()),
            (if uses_system_eqs { 0 } else { hca.eqs.log_size() }, caps.log_max_eqs()),
            (hca.rdmarc.log_size(), caps.log_max_responder_reads()),
            (hca.log_mpts(), caps.log_max_mpts()),
        ];
        ensure(sizes.iter().all(|(asked, limit)| asked <= limit), Status::ExceedsLimit)?;
        self.check_auxiliary_area(command)?;

        self.chip.hca = hca;
        self.check_tables()?;
        self.bus.mtt_base = hca.mtt_base.get();
        self.chip.qps.index_mask = (1 << hca.qps.log_size()) - 1;
        self.chip.boot.phase = Phase::Open;
        done()
    }

    pub(super) fn query_hca(&self) -> Outcome {
        output(&InitHca { clock_mhz: Clock::MHZ.into(), ..self.chip.hca })
    }

    pub(super) fn close(&mut self) -> Outcome {
        let mut closed = Chip::new(self.number, &self.config);
        closed.boot = Boot { phase: Phase::Running, ..take(&mut self.chip.boot) };
        (closed.hcr, closed.last_toggle) = (self.chip.hcr, self.chip.last_toggle);
        self.chip = closed;
        done()
    }
}
