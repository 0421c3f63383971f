//! Handing MPT entries to the card and taking them back.

use mlx4::hw::command::{Opcode, Status};
use mlx4::hw::mpt::{Mpt, MptFlags};

use super::{Outcome, done, ensure, hand_back, output};
use crate::card::Card;
use crate::card::keys::Entry;
use crate::{Command, Host, Table, Violation};

impl<H: Host> Card<H> {
    pub(super) fn create_mpt(&mut self, command: &Command) -> Outcome {
        let index = self.check_object(command, Table::Mpt, false)?;
        let mut mpt: Mpt = command.layout()?;
        if u64::from(mpt.key) & (self.mpt_table().entries - 1) != index.into() {
            self.bus.flag(Violation::KeyMismatch { index });
        }
        self.check_pd(mpt.pd())?;
        ensure(mpt.region_key == 0 && mpt.window_count == 0, Status::BadParameter)?;
        if !mpt.flags().contains(MptFlags::REGION) {
            ensure(self.chip.hca.windows(), Status::BadParameter)?;
        } else if !mpt.flags().contains(MptFlags::PHYSICAL) {
            self.check_mtt_offset(mpt.mtt_offset.get())?;
        }
        if mpt.status() == Mpt::SOFTWARE_OWNED {
            mpt.set_status(Mpt::VALID);
        }
        let location = self.backing(Table::Mpt, index.into())?;
        self.store_entry(&Entry { mpt, location })?;
        done()
    }

    pub(super) fn query_or_destroy_mpt(&mut self, command: &Command) -> Outcome {
        let index = self.check_object(command, Table::Mpt, true)?;
        let mut entry = self.entry_at(index).ok_or(Status::InternalError)?;
        if command.opcode == Opcode::QueryMpt {
            return output(&entry.mpt);
        }
        ensure(entry.mpt.window_count == 0, Status::RegionBound)?;
        self.unbind(&mut entry.mpt)?;
        entry.mpt.set_status(Mpt::SOFTWARE_OWNED);
        self.store_entry(&entry)?;
        hand_back(command, &entry.mpt)
    }
}
