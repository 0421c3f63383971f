//! One card: its state, and everything that it does without the help of another.

pub(crate) mod binding;
pub(crate) mod bus;
pub(crate) mod cq;
mod doorbells;
pub(crate) mod eq;
pub(crate) mod icm;
pub(crate) mod keys;
pub(crate) mod pci;
pub(crate) mod port;
pub(crate) mod qp;
pub(crate) mod receive_queue;
pub(crate) mod registers;
pub(crate) mod request;
pub(crate) mod ring;
pub(crate) mod send_queue;
pub(crate) mod steering;
pub(crate) mod tables;
pub(crate) mod time;

use std::collections::BTreeMap;
use std::time::Duration;

use mlx4::hw::command::Opcode;
use mlx4::hw::cqe::Cqe;
use mlx4::hw::eq::Eqe;
use mlx4::hw::icm::InitHca;
use mlx4::hw::port::TrafficCounter;
use mlx4::hw::registers::Hcr;
use rustc_hash::FxHashMap;

use self::bus::Bus;
use self::pci::Pci;
use self::port::Port;
use self::time::{Clock, Timer, Timers};
use crate::firmware::{Boot, Phase};
use crate::hooks::Hooks;
use crate::{Command, Config, Host, Reply, Verdict, Violation};

/// What a card has done since it was built.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Firmware commands, by opcode.
    pub commands: BTreeMap<Opcode, u64>,
    /// Writes to a send doorbell.
    pub doorbells: u64,
    /// WQEs written to a BlueFlame register.
    pub blueflame_posts: u64,
    /// Messages and frames that the card sent and that no QP took.
    pub dropped_packets: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Health {
    Sound,
    Failed,
    Removed,
}

/// Everything that the reset register clears.
pub(crate) struct Chip {
    pub(crate) semaphore: bool,
    pub(crate) hcr: Hcr,
    pub(crate) last_toggle: bool,
    pub(crate) boot: Boot,
    pub(crate) hca: InitHca,
    pub(crate) eqs: FxHashMap<u32, eq::Eq>,
    /// The EQ for each type of event.
    pub(crate) event_routes: FxHashMap<u8, u32>,
    pub(crate) cqs: FxHashMap<u32, cq::Cq>,
    pub(crate) srqs: FxHashMap<u32, receive_queue::Srq>,
    pub(crate) qps: qp::Qps,
    /// The first of QP0 of each port and QP1 of each port.
    pub(crate) special_qps: Option<u32>,
    pub(crate) steering: steering::Steering,
    pub(crate) ports: [Port; 2],
    pub(crate) traffic: Box<[TrafficCounter; 256]>,
    pub(crate) timers: Timers,
    blueflames: FxHashMap<usize, Box<doorbells::BlueFlame>>,
}

impl Chip {
    pub(crate) fn new(card: usize, config: &Config) -> Self {
        Self {
            semaphore: false,
            hcr: Hcr::ZERO,
            last_toggle: false,
            boot: Boot::default(),
            hca: InitHca::ZERO,
            eqs: FxHashMap::default(),
            event_routes: FxHashMap::default(),
            cqs: FxHashMap::default(),
            srqs: FxHashMap::default(),
            qps: qp::Qps::default(),
            special_qps: None,
            steering: steering::Steering::default(),
            ports: [0, 1].map(|port| Port::new(card, port, &config.ports[port])),
            traffic: Box::new([TrafficCounter::ZERO; 256]),
            timers: Timers::default(),
            blueflames: FxHashMap::default(),
        }
    }
}

/// A ConnectX-3. Its driver talks to it through the [`Fabric`](crate::Fabric) that holds it; the
/// methods here are for the test around them.
pub struct Card<H> {
    pub(crate) number: usize,
    pub(crate) config: Config,
    pub(crate) bus: Bus<H>,
    pub(crate) pci: Pci,
    pub(crate) chip: Chip,
    pub(crate) health: Health,
    pub(crate) hooks: Hooks,
    pub(crate) counters: Counters,
    pub(crate) now: Duration,
    pub(crate) packets_to_lose: u32,
    clock: Clock,
    owned: bool,
    plugged: [bool; 2],
}

impl<H: Host> Card<H> {
    pub(crate) fn new(number: usize, config: Config, host: H, now: Duration) -> Self {
        Self {
            number,
            bus: Bus::new(host),
            pci: Pci::new(config.device_id),
            chip: Chip::new(number, &config),
            config,
            health: Health::Sound,
            hooks: Hooks::default(),
            counters: Counters::default(),
            now,
            packets_to_lose: 0,
            clock: Clock::default(),
            owned: false,
            plugged: [true; 2],
        }
    }

    /// The machine that the card is plugged into.
    pub fn host(&self) -> &H {
        &self.bus.host
    }

    /// The machine that the card is plugged into.
    pub fn host_mut(&mut self) -> &mut H {
        &mut self.bus.host
    }

    /// What the driver has done wrong, oldest first. At most 1,024 are kept.
    pub fn violations(&self) -> &[Violation] {
        &self.bus.violations
    }

    /// Returns the [violations](Self::violations) and forgets them.
    pub fn take_violations(&mut self) -> Vec<Violation> {
        std::mem::take(&mut self.bus.violations)
    }

    /// What the card has done so far.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// How many keys, queues and steering rules the card holds. It scans the MPT.
    pub fn objects(&mut self) -> usize {
        if !self.is_working() {
            return 0;
        }
        let keys =
            (0..self.mpt_table().entries).filter_map(|slot| self.entry_at(slot as u32)).count();
        let Chip { eqs, cqs, srqs, qps, steering, .. } = &self.chip;
        keys + eqs.len() + cqs.len() + srqs.len() + qps.len() + steering.rules.len()
    }

    /// Shows each firmware command to `hook`, which decides its fate. Replaces the last such hook.
    pub fn on_command(&mut self, hook: impl FnMut(&Command) -> Verdict + Send + 'static) {
        self.hooks.command = Some(Box::new(hook));
    }

    /// Shows each reply to `hook`, which may change it. Replaces the last such hook.
    pub fn on_reply(&mut self, hook: impl FnMut(&Command, &mut Reply) + Send + 'static) {
        self.hooks.reply = Some(Box::new(hook));
    }

    /// Adds `cqe` to a completion queue, whatever it says, if there is such a queue and it has room.
    pub fn forge_completion(&mut self, cqn: u32, mut cqe: Cqe) {
        cqe.owner_opcode &= !Cqe::OWNER;
        _ = self.push_completion(cqn, cqe, false);
    }

    /// Adds `eqe` to each event queue that has room, whatever it says.
    pub fn forge_event(&mut self, eqe: Eqe) {
        for eqn in Vec::from_iter(self.chip.eqs.keys().copied()) {
            _ = self.push_event(eqn, eqe);
        }
    }

    /// A PCI reset: the card is as it was at power-on.
    pub fn reset(&mut self) {
        self.reset_chip();
        self.pci = Pci::new(self.config.device_id);
        self.owned = false;
    }

    /// Stops the card and fills its error buffer. Until a reset, commands fail.
    pub fn fail_catastrophically(&mut self) {
        self.stop(Health::Failed);
    }

    /// Pulls the card out for good: it reads as all ones and ignores writes.
    pub fn remove(&mut self) {
        self.stop(Health::Removed);
        self.chip.timers = Timers::default();
    }

    /// Plugs the cable of `port` in, or pulls it out.
    ///
    /// # Panics
    /// If `port` is not 1 or 2.
    pub fn set_link(&mut self, port: u8, up: bool) {
        assert!(matches!(port, 1 | 2), "the ports are 1 and 2, not {port}");
        let port = usize::from(port - 1);
        self.change_port(port, |card| card.plugged[port] = up);
    }

    /// Loses the next `count` messages or frames that the card sends. A retry counts as one.
    pub fn lose_packets(&mut self, count: u32) {
        self.packets_to_lose = count;
    }

    fn stop(&mut self, health: Health) {
        if self.health != Health::Removed {
            self.health = health;
        }
        self.chip.qps = qp::Qps::default();
        self.chip.cqs.clear();
    }

    fn reset_chip(&mut self) {
        self.stop(Health::Sound);
        self.chip = Chip::new(self.number, &self.config);
        self.pci.clear_header();
        self.bus.mastering = false;
        self.bus.icm = icm::Icm::default();
    }

    #[inline]
    pub(crate) fn is_working(&self) -> bool {
        self.health == Health::Sound && self.chip.boot.phase == Phase::Open
    }
}
