//! The cards as QEMU sees them: addressed by BAR, and running on the wall clock.

use std::fs::File;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use mlx4::hw::pci;
use mlx4_sim::{BAR_SIZES, Command, Config, Execution, Fabric, Reply};

use crate::chipset::Slot;
use crate::proxy::{BarAccess, Request};

/// The bits of a BAR that are not its address.
const BAR_FLAGS: u32 = 0xf;

/// A broken driver repeats itself; the first few violations tell the story.
const MAX_VIOLATIONS_SHOWN: usize = 20;

/// Every card of the guest.
pub(crate) struct Cards<'a> {
    fabric: Fabric<Slot<'a>>,
    count: usize,
    start: Instant,
    violations: usize,
}

impl<'a> Cards<'a> {
    pub(crate) fn new(config: &Config, slots: impl Iterator<Item = Slot<'a>>) -> Self {
        let mut fabric = Fabric::new(Execution::AtDoorbell);
        let mut count = 0;
        for slot in slots {
            count = fabric.add_card(config.clone(), slot) + 1;
        }
        Self { fabric, count, start: Instant::now(), violations: 0 }
    }

    /// Writes a line to `file` for each firmware command from now on.
    pub(crate) fn log_commands(&mut self, file: &File) -> io::Result<()> {
        for card in 0..self.count {
            let mut file = file.try_clone()?;
            self.fabric.card_mut(card).on_reply(move |command, reply| {
                if let Err(error) = file.write_all(log_line(card, command, reply).as_bytes()) {
                    eprintln!("mlx4-qemu: cannot write the command log: {error}");
                }
            });
        }
        Ok(())
    }

    /// How long the cards can be left alone.
    pub(crate) fn next_timer(&self) -> Option<Duration> {
        self.fabric.next_timer()
    }

    /// Brings the cards' clock up to the wall clock.
    pub(crate) fn catch_up(&mut self) {
        self.fabric.advance(self.start.elapsed().saturating_sub(self.fabric.now()));
    }

    /// Carries out a request, and returns the value that it read.
    pub(crate) fn answer(&mut self, card: usize, request: &Request) -> u64 {
        let mut read = [0; 8];
        match request {
            Request::ConfigRead(access) => {
                let bytes = &mut read[..access.size as usize];
                self.fabric.config_read(card, access.offset as usize, bytes);
            }
            Request::ConfigWrite(access) => {
                let bytes = &access.value.to_le_bytes()[..access.size as usize];
                self.fabric.config_write(card, access.offset as usize, bytes);
            }
            Request::BarRead(access) => match self.decode(card, access) {
                Some((bar, offset)) => {
                    self.fabric.bar_read(card, bar, offset, &mut read[..access.size as usize]);
                }
                None => read.fill(u8::MAX),
            },
            Request::BarWrite(access) => {
                if let Some((bar, offset)) = self.decode(card, access) {
                    let bytes = &access.value.to_le_bytes()[..access.size as usize];
                    self.fabric.bar_write(card, bar, offset, bytes);
                }
            }
            Request::Reset => self.fabric.card_mut(card).reset(),
        }
        u64::from_le_bytes(read)
    }

    /// The BAR and offset of an access. QEMU goes on forwarding after a reset has cleared the BARs.
    fn decode(&mut self, card: usize, access: &BarAccess) -> Option<(u8, usize)> {
        BAR_SIZES.into_iter().find_map(|(bar, size)| {
            let mut register = [0; 4];
            self.fabric.config_read(card, (pci::BARS + 4 * bar).into(), &mut register);
            let base = u32::from_le_bytes(register) & !BAR_FLAGS;
            let offset = access.address.checked_sub(base.into())? as usize;
            (offset < size).then_some((bar, offset))
        })
    }

    /// Prints the violations that are new.
    pub(crate) fn report_violations(&mut self) {
        for card in 0..self.count {
            for violation in self.fabric.card_mut(card).take_violations() {
                self.violations += 1;
                if self.violations <= MAX_VIOLATIONS_SHOWN {
                    eprintln!("mlx4-qemu: violation on card {card}: {violation}");
                }
            }
        }
    }

    pub(crate) fn violated(&self) -> bool {
        self.violations > 0
    }
}

fn log_line(card: usize, command: &Command<'_>, reply: &Reply) -> String {
    let Command { opcode, opcode_modifier, input_modifier, input, .. } = command;
    let Reply { status, immediate, .. } = reply;
    format!(
        "card={card} opcode={opcode:?} opcode_modifier={opcode_modifier} \
         input_modifier={input_modifier:#x} input={input:#x} status={status:?} \
         output={immediate:x?} in={} out={}\n",
        hex::encode(command.mailbox),
        hex::encode(&reply.mailbox),
    )
}
