//! Between a verbs address and a path in a queue pair's context, both ways.

use uverbs::abi::QpDest;
use uverbs::{Errno, Fault, LinkLayer, QpType};

use super::qp::Qp;
use crate::hw::qp::{OptionalParameters as Optional, Path, RATE_OFFSET};
use crate::native::Platform;
use crate::native::card::Driver;

/// The verbs rate of 2.5 Gb/s.
const SLOWEST_RATE: u8 = 2;

impl<P: Platform> Driver<'_, P> {
    /// With no connection, a path names only the port. Returns what the card must be told to take.
    pub(super) fn set_own_port(&self, path: &mut Path, qp: &Qp) -> Result<Optional, Errno> {
        let port = self.setup.ports.get(qp.port)?;
        path.schedule_queue = Path::DEFAULT_SCHEDULE;
        path.set_port_index(port.number - 1);
        match (qp.transport, port.link) {
            (QpType::RawPacket, LinkLayer::InfiniBand) => Err(Errno::EINVAL),
            (QpType::Datagram, LinkLayer::Ethernet) => {
                path.set_is_ethernet(true);
                path.set_has_grh(true);
                Ok(Optional::PRIMARY_PATH)
            }
            _ => Ok(Optional::empty()),
        }
    }

    pub(super) fn pkey_index(&self, port: u8, index: u16) -> Result<u8, Errno> {
        let pkeys = self.setup.ports.get(port)?.pkeys;
        u8::try_from(index).ok().filter(|_| index < pkeys).ok_or(Errno::EINVAL)
    }

    /// Aims a path from `port` at `dest`.
    pub(super) fn set_path(&self, path: &mut Path, dest: &QpDest, port: u8) -> Result<(), Fault> {
        let port = self.setup.ports.get(port)?;
        let is_global = dest.is_global != 0;
        if dest.port_num != port.number || is_global && u16::from(dest.sgid_index) >= port.gids {
            return Err(Errno::EINVAL.into());
        }
        *path = Path {
            dlid: dest.dlid.into(),
            static_rate: self.static_rate(dest.static_rate),
            schedule_queue: Path::DEFAULT_SCHEDULE,
            ..Path::ZERO
        };
        path.set_port_index(port.number - 1);
        path.set_service_level(dest.sl);
        path.set_source(dest.src_path_bits);
        if is_global {
            path.set_has_grh(true);
            (path.dgid, path.gid_index, path.hop_limit) =
                (dest.dgid, dest.sgid_index, dest.hop_limit);
            path.set_traffic_class(dest.traffic_class);
            path.set_flow_label(dest.flow_label);
        }
        match port.link {
            LinkLayer::InfiniBand => Ok(()),
            LinkLayer::Ethernet if is_global => self.setup.roce.complete_path(port, path),
            LinkLayer::Ethernet => Err(Errno::EINVAL.into()),
        }
    }

    /// The nearest code at or below the rate that the card has. 0 is the port's own rate.
    fn static_rate(&self, rate: u8) -> u8 {
        if rate == 0 {
            return 0;
        }
        let (wanted, slowest) = (rate.saturating_add(RATE_OFFSET), SLOWEST_RATE + RATE_OFFSET);
        let supported = self.setup.caps.static_rates.get();
        let is_supported = |code: &u8| supported.unbounded_shr((*code).into()) & 1 != 0;
        (slowest..=wanted).rev().find(is_supported).unwrap_or(slowest.min(wanted))
    }

    /// The inverse of [`set_path`](Self::set_path).
    pub(super) fn dest(&self, path: &Path) -> QpDest {
        let port_num = path.port_index() + 1;
        let is_ethernet =
            self.setup.ports.get(port_num).is_ok_and(|port| port.link == LinkLayer::Ethernet);
        let local = QpDest {
            port_num,
            dlid: path.dlid.get(),
            sl: path.service_level() >> u8::from(is_ethernet),
            src_path_bits: path.source(),
            static_rate: path.static_rate.saturating_sub(RATE_OFFSET),
            ..QpDest::default()
        };
        if !path.has_grh() {
            return local;
        }
        QpDest {
            is_global: 1,
            dgid: path.dgid,
            sgid_index: path.gid_index,
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class(),
            flow_label: path.flow_label(),
            ..local
        }
    }
}
