//! Where the driver put each table in ICM, and which of its entries it may use.

use mlx4::hw::command::Status;
use mlx4::hw::icm::{CmptPart, HcaFlags, InitHca, LOG_CMPT_PART, SteeringTable};
use mlx4::hw::uar::EQS_PER_UAR;

use super::Card;
use super::bus::{Flagged, MTT_SIZE};
use crate::{Host, Table, Violation};

const QP_TABLES: &[Table] =
    &[Table::Qp, Table::Aux, Table::Alt, Table::Rdmarc, Table::Cmpt(CmptPart::Qp)];
const SRQ_TABLES: &[Table] = &[Table::Srq, Table::Cmpt(CmptPart::Srq)];
const CQ_TABLES: &[Table] = &[Table::Cq, Table::Cmpt(CmptPart::Cq)];
const EQ_TABLES: &[Table] = &[Table::Eq, Table::Cmpt(CmptPart::Eq)];
const OTHER_TABLES: &[Table] = &[Table::Mpt, Table::Mtt, Table::Steering];

#[derive(Clone, Copy)]
pub(crate) struct Placement {
    pub(crate) base: u64,
    pub(crate) entry_size: u64,
    pub(crate) entries: u64,
    reserved: u64,
}

impl Placement {
    #[inline]
    fn new(base: u64, entry_size: impl Into<u64>, log_entries: u8, reserved: u64) -> Self {
        Self { base, entry_size: entry_size.into(), entries: 1 << log_entries.min(32), reserved }
    }

    #[inline]
    pub(crate) fn address(&self, index: u64) -> u64 {
        self.base.wrapping_add(index.wrapping_mul(self.entry_size))
    }

    fn bytes(&self) -> u64 {
        self.entries.saturating_mul(self.entry_size)
    }

    fn overlaps(&self, other: &Self) -> bool {
        self.base.max(other.base) < self.address(self.entries).min(other.address(other.entries))
    }
}

pub(crate) fn steering_table(hca: &InitHca) -> &SteeringTable {
    let by_rules = hca.hca_flags().contains(HcaFlags::FLOW_STEERING);
    if by_rules { &hca.flow_table } else { &hca.group_table }
}

impl<H: Host> Card<H> {
    #[inline]
    pub(crate) fn mpt_table(&self) -> Placement {
        let (hca, caps) = (&self.chip.hca, &self.config.caps);
        let reserved = 1 << caps.log_reserved_mpts();
        Placement::new(hca.dmpt_base.get(), caps.entry_sizes.dmpt, hca.log_mpts(), reserved)
    }

    pub(crate) fn placement(&self, table: Table) -> Placement {
        let (hca, caps) = (&self.chip.hca, &self.config.caps);
        let sizes = &caps.entry_sizes;
        let per_qp = |base, entry_size: u64| {
            Placement::new(base, entry_size, hca.qps.log_size(), 1 << caps.log_reserved_qps())
        };
        match table {
            Table::Qp => per_qp(hca.qps.base(), sizes.qp.into()),
            Table::Aux => per_qp(hca.aux_base.get(), sizes.aux.into()),
            Table::Alt => per_qp(hca.alt_base.get(), sizes.alt.into()),
            Table::Rdmarc => {
                per_qp(hca.rdmarc.base(), u64::from(sizes.rdmarc) << hca.rdmarc.log_size())
            }
            Table::Srq => {
                let reserved = 1 << caps.log_reserved_srqs();
                Placement::new(hca.srqs.base(), sizes.srq, hca.srqs.log_size(), reserved)
            }
            Table::Cq => {
                let reserved = 1 << caps.log_reserved_cqs();
                Placement::new(hca.cqs.base(), sizes.cq, hca.cqs.log_size(), reserved)
            }
            Table::Eq if hca.eqs.log_size() == InitHca::SYSTEM_EQS => Placement {
                base: hca.eqs.base(),
                entry_size: sizes.eq.into(),
                entries: self.config.function.max_eqs.into(),
                reserved: self.config.function.reserved_eqs.into(),
            },
            Table::Eq => {
                let on_reserved_uars = u64::from(caps.reserved_uars()) * EQS_PER_UAR as u64;
                let reserved = on_reserved_uars
                    .max(1 << caps.log_reserved_eqs())
                    .max(caps.reserved_eqs.into());
                Placement::new(hca.eqs.base(), sizes.eq, hca.eqs.log_size(), reserved)
            }
            Table::Mpt => self.mpt_table(),
            // The card is never told this table's size, so only the reserved part is known.
            Table::Mtt => {
                let log_reserved = caps.log_reserved_mtts();
                Placement::new(hca.mtt_base.get(), MTT_SIZE, log_reserved, 1 << log_reserved)
            }
            Table::Steering => {
                let table = steering_table(hca);
                let entry_size = 1u64 << table.log_entry_size.min(12);
                Placement::new(table.base.get(), entry_size, table.log_size, 0)
            }
            Table::Cmpt(part) => {
                let owner = match part {
                    CmptPart::Qp => Table::Qp,
                    CmptPart::Srq => Table::Srq,
                    CmptPart::Cq => Table::Cq,
                    CmptPart::Eq => Table::Eq,
                };
                let entry_size = u64::from(sizes.cmpt);
                let offset = (part as u64 * entry_size) << LOG_CMPT_PART;
                let base = hca.cmpt_base.get().wrapping_add(offset);
                Placement { base, entry_size, ..self.placement(owner) }
            }
        }
    }

    /// The bus address of a table's entry.
    pub(crate) fn backing(&mut self, table: Table, index: u64) -> Result<u64, Flagged> {
        let address = self.placement(table).address(index);
        self.bus
            .icm
            .resolve(address)
            .ok_or_else(|| self.bus.flag(Violation::UnmappedIcm { table, index }))
    }

    /// Checks the tables that `InitHca` has just placed.
    pub(crate) fn check_tables(&mut self) -> Result<(), Status> {
        let tables = [QP_TABLES, SRQ_TABLES, CQ_TABLES, EQ_TABLES, OTHER_TABLES].concat();
        for (position, &first) in tables.iter().enumerate() {
            let place = self.placement(first);
            let alignment =
                place.bytes().checked_next_power_of_two().ok_or(Status::ExceedsLimit)?;
            self.bus.require_aligned(place.base, alignment).map_err(|_| Status::BadParameter)?;
            let overlapping = |&&second: &&Table| place.overlaps(&self.placement(second));
            if let Some(&second) = tables[position + 1..].iter().find(overlapping) {
                self.bus.flag(Violation::TablesOverlap { first, second });
                return Err(Status::BadParameter);
            }
            for index in 0..place.reserved {
                self.backing(first, index).map_err(|_| Status::IcmError)?;
            }
        }
        Ok(())
    }

    /// Checks the index that a command names. Like real firmware, it accepts a reserved one.
    pub(crate) fn check_index(&mut self, table: Table, index: u32) -> Result<(), Status> {
        let (place, index) = (self.placement(table), u64::from(index));
        if index >= place.entries {
            return Err(Status::BadIndex);
        }
        if index < place.reserved {
            self.bus.flag(Violation::ReservedIndex { table, index });
        }
        let parts = match table {
            Table::Qp => QP_TABLES,
            Table::Srq => SRQ_TABLES,
            Table::Cq => CQ_TABLES,
            Table::Eq => EQ_TABLES,
            _ => &[table],
        };
        for &part in parts {
            self.backing(part, index).map_err(|_| Status::IcmError)?;
        }
        Ok(())
    }

    /// Checks where a list of pages starts in the MTT.
    pub(crate) fn check_mtt_offset(&mut self, offset: u64) -> Result<(), Status> {
        self.bus.require_aligned(offset, MTT_SIZE).map_err(|_| Status::BadParameter)?;
        let index = offset / MTT_SIZE;
        if index < self.placement(Table::Mtt).reserved {
            self.bus.flag(Violation::ReservedIndex { table: Table::Mtt, index });
        }
        Ok(())
    }

    /// Checks the protection domain of a key or a queue.
    pub(crate) fn check_pd(&mut self, pd: u32) -> Result<(), Status> {
        if pd < self.config.caps.reserved_pds().into() {
            self.bus.flag(Violation::ReservedPd { pd });
        }
        if u64::from(pd) >> self.config.caps.log_max_pds() == 0 {
            Ok(())
        } else {
            Err(Status::BadParameter)
        }
    }
}
