//! A running card.

use core::marker::PhantomData;
use core::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};
use uverbs::{Errno, Error, Fault, Gid, PortState};
use zerocopy::{FromBytes, Immutable, KnownLayout, TryFromBytes};

use super::failed_to;
use super::firmware::Command;
use super::hardware::Hardware;
use super::list::NONE;
use super::setup::Setup;
use super::table::{Kind, Object, OpenFile, Table};
use super::{CardSlot, File, Platform, Profile};

/// How long to leave a port alone between two looks at it.
const PORT_POLL: Duration = Duration::from_millis(10);

/// A ConnectX-3 that this driver owns and has brought up. Dropping it shuts it down.
///
/// Its files may be used from any number of threads. Commands take turns on a spin lock; the data
/// path takes no lock.
pub struct Card<'slots, P: Platform> {
    pub(super) shared: Shared<P>,
    slots: PhantomData<&'slots mut [CardSlot]>,
}

/// What a card's files share.
pub(super) struct Shared<P: Platform> {
    pub(super) platform: P,
    /// The process that opened the card.
    process: u64,
    state: SpinMutex<State<P::Registers>>,
}

struct State<R> {
    hardware: Hardware<R>,
    setup: Setup<R>,
    table: Table,
    is_closed: bool,
}

/// The card, while its lock is held.
pub(super) struct Driver<'a, P: Platform> {
    pub(super) platform: &'a P,
    pub(super) hardware: &'a mut Hardware<P::Registers>,
    pub(super) setup: &'a mut Setup<P::Registers>,
    pub(super) table: &'a mut Table,
}

impl<'slots, P: Platform> Card<'slots, P> {
    /// Claims the card, resets it, starts its firmware and opens its ports. Their links come up in
    /// the background: see [`wait_for_port`](Self::wait_for_port).
    ///
    /// # Errors
    ///
    /// [`Error::System`] names the step that failed. [`Error::OverLimit`] and [`Error::Invalid`] say
    /// what is wrong with the profile or the slots. The card has then been given back, and all of
    /// its memory freed.
    #[inline(never)]
    pub fn open(
        platform: P,
        profile: &Profile,
        slots: &'slots mut [CardSlot],
    ) -> Result<Self, Error> {
        let too_few = Error::OverLimit {
            what: "Profile::slots()",
            asked: profile.slots() as u64,
            limit: slots.len() as u64,
        };
        let slots = slots.get_mut(..profile.slots()).ok_or(too_few)?;
        let mut hardware =
            Hardware::claim(&platform, profile).map_err(failed_to("claim the card"))?;
        let setup = hardware.start(&platform, profile)?;
        // SAFETY: the card borrows the slots, and owns the table.
        let table = unsafe { Table::new(slots, profile, &setup.first) };
        let state = SpinMutex::new(State { hardware, setup, table, is_closed: false });
        let shared = Shared { process: platform.process(), platform, state };
        let opened = shared.lock(|driver| {
            driver.open_ports().inspect_err(|_| {
                driver.hardware.firmware.halt(driver.platform, "bring-up failed");
            })
        });
        // Dropping it gives the card back.
        let card = Self { shared, slots: PhantomData };
        opened.map(|()| card).map_err(failed_to("open the ports"))
    }

    /// Opens a file, as opening the device node would under Linux. It has its own handles and its
    /// own doorbell page.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if [`Profile::files`] are open, or the card has failed.
    pub fn file(&self) -> Result<File<'_, P>, Error> {
        let handle = self.shared.lock(|driver| {
            driver.check_health()?;
            let handle = driver.table.vacancy(Kind::File)?;
            driver.table.insert(NONE, handle, Object::File(OpenFile::NEW));
            Ok(handle)
        });
        Ok(File::new(&self.shared, handle.map_err(failed_to("open a file"))?))
    }

    /// Waits until a port, counted from 1, carries traffic. A link takes some seconds to train, and
    /// an InfiniBand port then needs a subnet manager's visit.
    ///
    /// # Errors
    ///
    /// [`Error::PortDown`], which says what to check, or [`Error::System`].
    pub fn wait_for_port(&self, number: u8, timeout: Duration) -> Result<(), Error> {
        let platform = self.platform();
        let deadline = platform.now().saturating_add(timeout);
        loop {
            let (link, state) = (self.shared)
                .lock(|driver| {
                    Ok((driver.setup.ports.get(number)?.link, driver.query_port(number)?.state))
                })
                .map_err(failed_to("query the port"))?;
            let state = PortState::try_read_from_bytes(&[state]).unwrap_or(PortState::Down);
            if matches!(state, PortState::Active | PortState::ActiveDefer) {
                return Ok(());
            }
            if platform.now() >= deadline {
                return Err(Error::PortDown { port: number, state, link });
            }
            platform.delay(PORT_POLL);
        }
    }

    /// Gives an Ethernet port another GID, such as an IP address, and returns its index. Packets
    /// from that GID are tagged with `vlan`. Index 0 is the link-local GID of the port's MAC.
    ///
    /// # Errors
    ///
    /// [`Error::System`], which names the cause. A port has room for 16.
    pub fn add_gid(&self, port: u8, gid: Gid, vlan: Option<u16>) -> Result<u8, Error> {
        self.shared.lock(|driver| driver.add_gid(port, gid, vlan)).map_err(failed_to("add a GID"))
    }

    /// Sends RoCE packets for `gid` to `mac`, on paths that are made from now on. A link-local or
    /// multicast GID needs no such entry.
    ///
    /// # Errors
    ///
    /// [`Error::System`] beyond 64 neighbours.
    pub fn add_neighbour(&self, gid: Gid, mac: [u8; 6]) -> Result<(), Error> {
        let added = self.shared.lock(|driver| driver.setup.roce.add_neighbour(gid, mac));
        added.map_err(failed_to("add a neighbour"))
    }

    /// How much of the platform's memory the driver holds for itself and the firmware.
    pub fn dma_bytes(&self) -> usize {
        self.shared.state.lock().hardware.dma_bytes()
    }

    /// The platform that the card was opened on.
    pub fn platform(&self) -> &P {
        &self.shared.platform
    }

    /// Shuts the card down, frees its memory and lets another driver claim it.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the firmware refused a step or had failed before. The card was reset
    /// instead, and the outcome is the same.
    pub fn close(mut self) -> Result<(), Error> {
        self.shut_down().map_err(failed_to("shut the card down cleanly"))
    }

    fn shut_down(&mut self) -> Result<(), Fault> {
        if core::mem::replace(&mut self.shared.state.get_mut().is_closed, true) {
            return Ok(());
        }
        self.shared.lock(|driver| {
            // Only forgotten files can be left.
            (0..driver.setup.profile.files).for_each(|file| driver.close_file(file));
            let Driver { platform, hardware, setup, .. } = driver;
            let outcome = hardware.stop(*platform, setup).inspect_err(|_| {
                hardware.firmware.halt(*platform, "shutdown failed");
            });
            // SAFETY: the firmware was shut down or halted.
            unsafe { hardware.release(*platform) };
            outcome
        })
    }
}

impl<P: Platform> Drop for Card<'_, P> {
    fn drop(&mut self) {
        let _freed_either_way = self.shut_down();
    }
}

impl<P: Platform> Shared<P> {
    /// Runs `work` under the lock. A forked child is refused: the card is still its parent's.
    pub(super) fn lock<T>(
        &self,
        work: impl FnOnce(&mut Driver<P>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let mut state = self.enter()?;
        let was_running = !state.hardware.firmware.is_halted();
        let result = work(&mut self.driver(&mut state));
        self.leave(state, was_running);
        result
    }

    /// Takes the lock, and the events that have come since it was last held.
    #[inline(never)]
    fn enter(&self) -> Result<SpinMutexGuard<'_, State<P::Registers>>, Fault> {
        if self.platform.process() != self.process {
            let advice = "the card belongs to the process that forked this one";
            return Err(Fault::advising(Errno::EPERM, advice));
        }
        let mut guard = self.state.lock();
        let State { hardware, setup, table, .. } = &mut *guard;
        if !hardware.firmware.is_halted() {
            setup.events.drain(&hardware.event_ring, |eqe| table.deliver(eqe));
        }
        Ok(guard)
    }

    #[inline(never)]
    fn leave(&self, mut state: SpinMutexGuard<'_, State<P::Registers>>, was_running: bool) {
        if was_running && state.hardware.firmware.is_halted() {
            self.driver(&mut state).forget_objects();
        }
    }

    fn driver<'a>(&'a self, state: &'a mut State<P::Registers>) -> Driver<'a, P> {
        let State { hardware, setup, table, .. } = state;
        Driver { platform: &self.platform, hardware, setup, table }
    }
}

impl<P: Platform> Driver<'_, P> {
    pub(super) fn run(&mut self, command: Command) -> Result<(), Fault> {
        self.hardware.firmware.run(self.platform, command).map(drop)
    }

    pub(super) fn query<T: FromBytes + KnownLayout + Immutable>(
        &mut self,
        command: Command,
    ) -> Result<&T, Fault> {
        self.hardware.firmware.query(self.platform, command)
    }

    pub(super) fn check_health(&mut self) -> Result<(), Fault> {
        self.hardware.firmware.check_health(self.platform)
    }
}
