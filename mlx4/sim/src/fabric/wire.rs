//! The switches: which port a packet reaches.

use mlx4::PortState;

use crate::Host;
use crate::card::Card;
use crate::card::port::{Address, Port};

/// A port of a card.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Endpoint {
    pub(super) card: usize,
    pub(super) port: usize,
}

pub(super) struct Wire<H> {
    pub(super) cards: Vec<Card<H>>,
}

impl<H: Host> Wire<H> {
    #[inline]
    pub(super) fn port(&self, endpoint: Endpoint) -> &Port {
        &self.cards[endpoint.card].chip.ports[endpoint.port]
    }

    #[inline]
    pub(super) fn endpoints(&self) -> impl Iterator<Item = Endpoint> + use<H> {
        (0..2 * self.cards.len()).map(|index| Endpoint { card: index / 2, port: index % 2 })
    }

    /// Whether packets can pass between two ports, or from a port to itself.
    #[inline]
    pub(super) fn connects(&self, one: Endpoint, other: Endpoint) -> bool {
        let network = |endpoint: Endpoint| {
            let card = &self.cards[endpoint.card];
            (card.port_state(endpoint.port) == PortState::Active)
                .then(|| (card.config.ports[endpoint.port].switch, self.port(endpoint).link))
        };
        network(one).is_some_and(|network_of_one| network(other) == Some(network_of_one))
    }

    #[inline]
    pub(super) fn route(&self, from: Endpoint, address: &Address) -> Option<Endpoint> {
        self.endpoints().find(|&to| self.port(to).answers_to(address) && self.connects(from, to))
    }

    /// Whether the packet that is leaving `from` is one that the card was told to lose.
    #[inline]
    pub(super) fn loses_packet(&mut self, from: Endpoint) -> bool {
        let to_lose = &mut self.cards[from.card].packets_to_lose;
        let lost = *to_lose > 0;
        *to_lose -= u32::from(lost);
        lost
    }

    pub(super) fn count_drop(&mut self, from: Endpoint) {
        self.cards[from.card].counters.dropped_packets += 1;
    }
}
