//! Cards, the switches between them, and the order in which work happens.

mod datagram;
mod ethernet;
mod frame;
mod management;
mod requester;
mod responder;
mod transfer;
mod wire;

use std::time::Duration;

use mlx4::LinkLayer;
use mlx4::hw::cqe::Syndrome;
use mlx4::hw::qp::Service;
use mlx4::hw::wqe::SendOpcode;

use self::transfer::Scratch;
use self::wire::{Endpoint, Wire};
use crate::card::Card;
use crate::card::request::Segments;
use crate::card::send_queue::{Fetched, Setback, WqeBuffer};
use crate::{Config, Host};

/// When cards do the work that is posted to them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Execution {
    /// Before the write to the doorbell returns.
    AtDoorbell,
    /// Only in [`Fabric::step`], so that buffers really are in flight. Each QP's work stays in
    /// order; which QP goes next follows from the seed.
    Deferred {
        /// The same seed gives the same order.
        seed: u64,
    },
}

/// Cards that are cabled together.
///
/// The register accesses take bytes in bus order. All methods that take a card's number panic if
/// [`add_card`](Self::add_card) has not returned it.
pub struct Fabric<H> {
    wire: Wire<H>,
    /// Picks the next QP, in deferred execution.
    order: Option<fastrand::Rng>,
    now: Duration,
    wqe: WqeBuffer,
    scratch: Scratch,
}

/// A WQE on its way out of a port.
struct Outgoing<'a> {
    from: Endpoint,
    work: &'a Fetched,
    opcode: SendOpcode,
    segments: Segments<'a>,
}

impl<H: Host> Fabric<H> {
    /// A fabric with no cards yet.
    pub fn new(execution: Execution) -> Self {
        let order = match execution {
            Execution::AtDoorbell => None,
            Execution::Deferred { seed } => Some(fastrand::Rng::with_seed(seed)),
        };
        let (wire, scratch) = (Wire { cards: Vec::new() }, Scratch::default());
        Self { wire, order, now: Duration::ZERO, wqe: WqeBuffer::new(), scratch }
    }

    /// Plugs a card into `host`, and returns its number: 0, then 1, and so on.
    pub fn add_card(&mut self, config: Config, host: H) -> usize {
        let number = self.wire.cards.len();
        self.wire.cards.push(Card::new(number, config, host, self.now));
        number
    }

    /// The card with this number.
    pub fn card(&self, card: usize) -> &Card<H> {
        &self.wire.cards[card]
    }

    /// The card with this number.
    pub fn card_mut(&mut self, card: usize) -> &mut Card<H> {
        &mut self.wire.cards[card]
    }

    /// Reads a card's configuration space.
    pub fn config_read(&self, card: usize, offset: usize, bytes: &mut [u8]) {
        self.card(card).config_read(offset, bytes);
    }

    /// Writes a card's configuration space.
    pub fn config_write(&mut self, card: usize, offset: usize, bytes: &[u8]) {
        self.card_mut(card).config_write(offset, bytes);
    }

    /// Reads one of a card's [BARs](crate::BAR_SIZES).
    pub fn bar_read(&mut self, card: usize, bar: u8, offset: usize, bytes: &mut [u8]) {
        self.card_mut(card).bar_read(bar, offset, bytes);
    }

    /// Writes one of a card's [BARs](crate::BAR_SIZES).
    pub fn bar_write(&mut self, card: usize, bar: u8, offset: usize, bytes: &[u8]) {
        self.card_mut(card).bar_write(bar, offset, bytes);
        self.run_unless_deferred();
    }

    /// The time that has passed.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Lets time pass: for retries, CQ moderation, slow commands and the cards' clocks.
    pub fn advance(&mut self, elapsed: Duration) {
        self.now += elapsed;
        self.wire.cards.iter_mut().for_each(|card| card.advance_to(self.now));
        self.run_unless_deferred();
    }

    /// How much time must pass before something happens by itself, if anything will.
    pub fn next_timer(&self) -> Option<Duration> {
        let deadlines = self.wire.cards.iter().filter_map(|card| card.chip.timers.earliest());
        Some(deadlines.min()?.saturating_sub(self.now))
    }

    /// Executes one WQE, if any is ready. Returns whether one was.
    pub fn step(&mut self) -> bool {
        while let Some((card, qpn)) = self.take_ready() {
            if let Some(work) = self.wire.cards[card].fetch(qpn, &mut self.wqe) {
                let outcome = self.execute(card, &work);
                self.wire.cards[card].retire(&work, outcome);
                return true;
            }
        }
        false
    }

    /// Executes WQEs until none is ready.
    pub fn run(&mut self) {
        while self.step() {}
    }

    /// What a loop that waits for a completion should call: executes one WQE or, if none is
    /// ready, lets time pass until the next timer.
    pub fn make_progress(&mut self) {
        if !self.step()
            && let Some(wait) = self.next_timer()
        {
            self.advance(wait);
        }
    }

    #[inline]
    fn run_unless_deferred(&mut self) {
        if self.order.is_none() {
            self.run();
        }
    }

    /// Takes a QP off its card's ready list.
    #[inline]
    fn take_ready(&mut self) -> Option<(usize, u32)> {
        let total: usize = self.wire.cards.iter().map(|card| card.chip.qps.ready.len()).sum();
        let last = total.checked_sub(1)?;
        let mut pick = self.order.as_mut().map_or(last, |order| order.u64(..=last as u64) as usize);
        for card in &mut self.wire.cards {
            let ready = &mut card.chip.qps.ready;
            if pick < ready.len() {
                return Some((card.number, ready.swap_remove(pick)));
            }
            pick -= ready.len();
        }
        None
    }

    /// Returns how many bytes the WQE moved.
    #[inline]
    fn execute(&mut self, card: usize, work: &Fetched) -> Result<u32, Setback> {
        if let Some(syndrome) = work.doomed {
            return Err(syndrome.into());
        }
        let opcode =
            SendOpcode::from_raw(work.control.opcode()).ok_or(Syndrome::LocalQpOperation)?;
        let mut segments = Segments::after_control(self.wqe.bytes(&work.control));
        match opcode {
            SendOpcode::Nop => return Ok(0),
            SendOpcode::Bind | SendOpcode::FastRegister | SendOpcode::LocalInvalidate => {
                self.wire.cards[card].change_key(work, opcode, &mut segments)?;
                return Ok(0);
            }
            _ => {}
        }
        let from = Endpoint { card, port: work.qp.path.port_index().into() };
        let outgoing = Outgoing { from, work, opcode, segments };
        let scratch = &mut self.scratch;
        scratch.local.clear();
        let length = match work.service {
            Service::Rc | Service::Uc | Service::Xrc => {
                self.wire.send_connected(outgoing, scratch)?
            }
            Service::Ud => self.wire.send_datagram(outgoing, scratch)?,
            Service::Raw if self.wire.cards[card].is_special(work.qpn()) => {
                self.wire.send_management(outgoing, scratch)?
            }
            Service::Raw if self.wire.port(from).link == LinkLayer::Ethernet => {
                self.wire.send_frames(outgoing, scratch)?
            }
            Service::Raw => return Err(Syndrome::LocalQpOperation.into()),
        };
        self.wire.cards[card].count_sent(work, length);
        Ok(length)
    }
}
