//! Running firmware commands, and noticing when the card has failed.

use core::num::NonZeroU8;
use core::time::Duration;

use uverbs::sys::Registers;
use uverbs::{Errno, Fault};
use zerocopy::{FromBytes, Immutable, KnownLayout, transmute};

use super::area::Area;
use super::pci::{self, Function};
use super::{Platform, Verdict};
use crate::barrier;
use crate::hw::U32;
pub(super) use crate::hw::command::Command;
use crate::hw::command::{MAILBOX_SIZE, Opcode, Reply, Status};
use crate::hw::registers::{HCR, Hcr};

/// Where the two mailboxes lie in their area.
const INBOX: usize = 0;
const OUTBOX: usize = MAILBOX_SIZE;
pub(super) const MAILBOXES_SIZE: u64 = (OUTBOX + MAILBOX_SIZE) as u64;

const HCR_WORDS: usize = size_of::<Hcr>() / size_of::<U32>();
/// Marks a command whose completion is polled for.
const POLL_TOKEN: u16 = 0xffff;

const CATASTROPHE: &str = "the card reported a catastrophic error or was removed; open it again";
const TIMED_OUT: &str = "a firmware command timed out and the card was reset; open it again";

/// The command interface. It runs one command at a time, and polls for its end.
pub(super) struct Firmware<R> {
    pub(super) function: Function<R>,
    pub(super) mailboxes: Area,
    /// The first word of the catastrophic error buffer, once the firmware has said where it is.
    pub(super) error_buffer: Option<R>,
    timeout: Duration,
    toggle: bool,
    /// Why the card was given up, if it was.
    halted: Option<&'static str>,
}

impl<R: Registers> Firmware<R> {
    pub(super) fn new(function: Function<R>, timeout: Duration) -> Self {
        let mailboxes = Area::EMPTY;
        Self { function, mailboxes, error_buffer: None, timeout, toggle: false, halted: None }
    }

    /// Runs a command, and returns its immediate result.
    #[inline(never)]
    pub(super) fn run(&mut self, platform: &impl Platform, command: Command) -> Result<u64, Fault> {
        self.execute(platform, command.numbered(), 0).map(|reply| reply.immediate)
    }

    /// Runs a command, and lends its output mailbox.
    pub(super) fn query<T: FromBytes + KnownLayout + Immutable>(
        &mut self,
        platform: &impl Platform,
        command: Command,
    ) -> Result<&T, Fault> {
        let output = self.output(platform, command, size_of::<T>())?;
        T::ref_from_bytes(output).map_err(|_| Errno::EINVAL.into())
    }

    /// The part of [`query`](Self::query) that is the same for every layout.
    #[inline(never)]
    fn output(
        &mut self,
        platform: &impl Platform,
        command: Command,
        len: usize,
    ) -> Result<&[u8], Fault> {
        self.execute(platform, command.numbered(), len).map(|reply| &*reply.mailbox)
    }

    /// Fails once the card has, having made sure that it does no more DMA.
    pub(super) fn check_health(&mut self, platform: &impl Platform) -> Result<(), Fault> {
        match self.halted {
            Some(reason) => Err(Fault::advising(Errno::EIO, reason)),
            None if self.reports_catastrophe() => Err(self.halt(platform, CATASTROPHE)),
            None => Ok(()),
        }
    }

    /// Gives the card up. From now on it touches no memory, and every command fails with the fault
    /// that this returns.
    pub(super) fn halt(&mut self, platform: &impl Platform, reason: &'static str) -> Fault {
        if self.halted.is_none() {
            let _dma_stops_either_way = self.function.reset(platform);
        }
        Fault::advising(Errno::EIO, self.halted.get_or_insert(reason))
    }

    pub(super) fn is_halted(&self) -> bool {
        self.halted.is_some()
    }

    fn reports_catastrophe(&self) -> bool {
        // SAFETY: the window is one word long, and reading it changes nothing.
        self.error_buffer.as_ref().is_some_and(|buffer| unsafe { buffer.read32(0) } != 0)
    }

    /// Runs a command between the platform's hooks. It has an output mailbox unless `output_len`
    /// is 0.
    pub(super) fn execute(
        &mut self,
        platform: &impl Platform,
        command: Command<u16>,
        output_len: usize,
    ) -> Result<Reply<'_>, Fault> {
        self.check_health(platform)?;
        let known = Opcode::from_raw(command.opcode).map(|opcode| command.with_opcode(opcode));
        let verdict = known.map_or(Verdict::Run, |known| platform.before_command(&known));
        let immediate = match verdict.refusal() {
            Some(status) => check_status(status as u8).map(|()| 0),
            None if verdict == Verdict::Hang => {
                // As if it were posted, so that the last command's end is not taken for its own.
                self.toggle = !self.toggle;
                self.wait(platform)
            }
            None => self.exchange(platform, &command, output_len),
        };
        let mailbox = self.mailbox(OUTBOX, output_len)?;
        let mut outcome = immediate.map(|immediate| Reply { immediate, mailbox });
        if let Some(known) = &known {
            platform.after_command(known, &mut outcome);
        }
        outcome
    }

    fn exchange(
        &mut self,
        platform: &impl Platform,
        command: &Command<u16>,
        output_len: usize,
    ) -> Result<u64, Fault> {
        let mut hcr = Hcr::ZERO;
        hcr.input = command.input.into();
        if !command.mailbox.is_empty() {
            let inbox = self.mailbox(INBOX, MAILBOX_SIZE)?;
            inbox.fill(0);
            inbox.iter_mut().zip(command.mailbox).for_each(|(to, from)| *to = *from);
            hcr.input = self.mailboxes.bus_address(platform, INBOX).into();
        }
        if output_len != 0 {
            self.mailbox(OUTBOX, output_len)?.fill(0);
            hcr.output = self.mailboxes.bus_address(platform, OUTBOX).into();
        }
        hcr.input_modifier = command.input_modifier.into();
        hcr.set_opcode(command.opcode);
        hcr.set_opcode_modifier(command.opcode_modifier);
        self.post(hcr);
        self.wait(platform).map(|immediate| if output_len == 0 { immediate } else { 0 })
    }

    /// The first `len` bytes of [`INBOX`] or [`OUTBOX`].
    fn mailbox(&mut self, offset: usize, len: usize) -> Result<&mut [u8], Errno> {
        // SAFETY: the card uses the mailboxes only between `post` and the end of `wait`.
        let whole = unsafe { self.mailboxes.bytes() }.get_mut(offset..offset + MAILBOX_SIZE);
        whole.and_then(|whole| whole.get_mut(..len)).ok_or(Errno::ENOMEM)
    }

    fn post(&mut self, mut hcr: Hcr) {
        self.toggle = !self.toggle;
        hcr.token = POLL_TOKEN.into();
        hcr.set_toggle(self.toggle);
        hcr.set_go(true);
        let words: [U32; HCR_WORDS] = transmute!(hcr);
        barrier::to_device();
        for (index, word) in words.iter().enumerate() {
            self.function.write(HCR + index * size_of::<U32>(), word.get());
        }
    }

    /// Returns the immediate result of the command that was posted.
    fn wait(&mut self, platform: &impl Platform) -> Result<u64, Fault> {
        let word = |offset| U32::new(self.function.read(HCR + offset));
        let mut hcr = Hcr::ZERO;
        let is_finished = |hcr: &Hcr| !hcr.go() && hcr.toggle() == self.toggle;
        let in_time = pci::poll(platform, self.timeout, || {
            hcr.control = word(core::mem::offset_of!(Hcr, control));
            // A card that has left the bus reads as all ones.
            is_finished(&hcr) || hcr.control == u32::MAX || self.reports_catastrophe()
        });
        if !is_finished(&hcr) {
            return Err(self.halt(platform, if in_time { CATASTROPHE } else { TIMED_OUT }));
        }
        barrier::from_device();
        let output = core::mem::offset_of!(Hcr, output);
        hcr.output = transmute!([word(output), word(output + size_of::<U32>())]);
        check_status(hcr.status()).map(|()| hcr.output.get())
    }
}

fn check_status(status: u8) -> Result<(), Fault> {
    let firmware_status = NonZeroU8::new(status);
    firmware_status.map_or(Ok(()), |_| Err(Fault { firmware_status, ..errno(status).into() }))
}

/// What Linux makes of a status.
fn errno(status: u8) -> Errno {
    match Status::from_raw(status) {
        Some(Status::BadOpcode) => Errno::EPERM,
        Some(Status::BadParameter | Status::BadQpState | Status::BadPacket) => Errno::EINVAL,
        Some(Status::BadSystemState) => Errno::ENXIO,
        Some(Status::BadResource | Status::BadResourceState | Status::BadIndex) => Errno::EBADF,
        Some(Status::ResourceBusy | Status::RegionBound) => Errno::EBUSY,
        Some(Status::ExceedsLimit | Status::BadSize) => Errno::ENOMEM,
        Some(Status::BadFlash | Status::BadSegment) => Errno::EFAULT,
        Some(Status::IcmError) => Errno::ENFILE,
        Some(Status::NoLocalMemory) => Errno::EAGAIN,
        Some(Status::NeedsMultiFunction) => Errno::EACCES,
        Some(Status::Ok | Status::InternalError) | None => Errno::EIO,
    }
}
