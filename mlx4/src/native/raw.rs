//! Firmware commands of the caller's own, and reading back what the card holds.

use uverbs::Error;
use zerocopy::{FromBytes, IntoBytes};

use super::failed_to;
use super::icm::IcmPlan;
use super::{Card, Platform};
use crate::hw::command::{Command, MAILBOX_SIZE, Opcode};
use crate::hw::cq::CqContext;
use crate::hw::mpt::{Mpt, Mtt, key_to_index};
use crate::hw::qp::{QpContext, QpMailbox};
use crate::hw::registers::Hcr;

/// For firmware tests.
impl<P: Platform> Card<'_, P> {
    /// Runs any command between the driver's own, and returns its immediate result. If `output` is
    /// not empty, it gets the start of the output mailbox. The opcode may be a bare `u16`; hooks do
    /// not see one that [`Opcode`] lacks.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] for what does not fit the command register or a mailbox, or
    /// [`Error::System`] with the firmware's status.
    ///
    /// # Safety
    ///
    /// The driver does not learn what the command did. It must not let the card reach memory that
    /// the caller does not allow, or change an object that the driver still uses. If the command
    /// has an output mailbox, `output` is not empty.
    pub unsafe fn execute(
        &self,
        command: Command<'_, impl Into<u16> + Copy>,
        output: &mut [u8],
    ) -> Result<u64, Error> {
        let command = command.numbered();
        let widest = Hcr { control: u32::MAX.into(), ..Hcr::ZERO };
        for (what, asked, limit) in [
            ("the opcode", command.opcode.into(), widest.opcode().into()),
            (
                "the opcode modifier",
                command.opcode_modifier.into(),
                widest.opcode_modifier().into(),
            ),
            ("the size of a mailbox", command.mailbox.len().max(output.len()), MAILBOX_SIZE),
        ] {
            Error::check_limit(what, asked as u64, limit as u64)?;
        }
        let outcome = self.shared.lock(|driver| {
            let reply = driver.hardware.firmware.execute(driver.platform, command, output.len())?;
            output.iter_mut().zip(reply.mailbox).for_each(|(to, from)| *to = *from);
            Ok(reply.immediate)
        });
        outcome.map_err(failed_to("run the firmware command"))
    }

    /// Runs any command, and returns its output mailbox as one of the layouts in [`hw`](crate::hw).
    ///
    /// # Errors
    ///
    /// As for [`execute`](Self::execute).
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    pub unsafe fn query<T: FromBytes + IntoBytes>(&self, command: Command<'_>) -> Result<T, Error> {
        let mut output = T::new_zeroed();
        // SAFETY: the caller's contract.
        unsafe { self.execute(command, output.as_mut_bytes()) }.map(|_| output)
    }

    /// The entry that the card has for a local or remote key. It may be another key's by now.
    ///
    /// # Errors
    ///
    /// [`Error::System`] with the firmware's status.
    pub fn read_mpt(&self, key: u32) -> Result<Mpt, Error> {
        let bits = self.plan()?.mpts.log_entries;
        let index = key_to_index(key) & !u32::MAX.unbounded_shl(bits.into());
        // SAFETY: a query changes nothing.
        unsafe { self.query(Command::new(Opcode::QueryMpt, index)) }
    }

    /// Fills `entries` from the MTT table, starting at the byte offset that a context gives, such as
    /// [`Mpt::mtt_offset`]. They are read from ICM, where the card reads them.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfBounds`], or [`Error::Invalid`] for an offset inside an entry.
    pub fn read_mtts(&self, offset: u64, entries: &mut [Mtt]) -> Result<(), Error> {
        if !offset.is_multiple_of(size_of::<Mtt>() as u64) {
            return Err(Error::Invalid("an MTT offset must be that of a whole entry"));
        }
        let (table, len) = (self.plan()?.mtts, size_of_val(entries) as u64);
        if offset.checked_add(len).is_none_or(|end| end > table.len) {
            return Err(Error::OutOfBounds { offset, len, size: table.len });
        }
        let read = self.shared.lock(|driver| {
            let first = (table.offset + offset) as usize;
            for (index, entry) in entries.iter_mut().enumerate() {
                *entry = driver.hardware.icm.read(first + index * size_of::<Mtt>());
            }
            Ok(())
        });
        read.map_err(failed_to("read the MTT table"))
    }

    /// The context that the card has for a completion queue.
    ///
    /// # Errors
    ///
    /// [`Error::System`] with the firmware's status.
    pub fn read_cq(&self, cqn: u32) -> Result<CqContext, Error> {
        // SAFETY: a query changes nothing.
        unsafe { self.query(Command::new(Opcode::QueryCq, cqn)) }
    }

    /// The context that the card has for a queue pair.
    ///
    /// # Errors
    ///
    /// [`Error::System`] with the firmware's status.
    pub fn read_qp(&self, qpn: u32) -> Result<QpContext, Error> {
        // SAFETY: a query changes nothing.
        unsafe { self.query::<QpMailbox>(Command::new(Opcode::QueryQp, qpn)) }
            .map(|mailbox| mailbox.context)
    }

    /// How many of the caller's slots hold a file or an object. It looks at every slot.
    pub fn slots_in_use(&self) -> usize {
        self.shared.lock(|driver| Ok(driver.table.in_use())).unwrap_or_default()
    }

    fn plan(&self) -> Result<IcmPlan, Error> {
        self.shared.lock(|driver| Ok(driver.setup.plan)).map_err(failed_to("read the card's state"))
    }
}
