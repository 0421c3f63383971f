//! A receive and a transmit queue as a device for the smoltcp TCP/IP stack.

mod checksums;

use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use uverbs::sys::Syscalls;
use uverbs::{Buffer, Error, PoolCache};

use self::checksums::{is_vouched_for, offload_for};
use super::{Frame, HEADER_LEN, Offload, RxQueue, Supply, TxQueue};

const BURST: usize = 32;

/// The most buffers that a [`Device`] holds itself: a burst, and one to send from. Its pool needs
/// them on top of those of its queues.
pub const DEVICE_BUFFERS: usize = BURST + 1;

/// A [`smoltcp::phy::Device`]. The stack reads and writes the pool's buffers in place.
///
/// The card fills in and checks the checksums of IPv4, TCP and UDP, and the device drops what the
/// card does not vouch for. That includes fragments of TCP and UDP packets: to reassemble those,
/// use [`with_software_checksums`](Self::with_software_checksums).
pub struct Device<'q, 'c, S: Syscalls> {
    rx: &'q mut RxQueue<'c, S>,
    /// The newest first.
    received: heapless::Vec<Frame<Buffer<'c>>, BURST>,
    /// The one that the stack was shown last.
    current: Option<Buffer<'c>>,
    checksum_drops: u64,
    outlet: Outlet<'q, 'c, S>,
}

/// The part of a device that sends.
struct Outlet<'q, 'c, S: Syscalls> {
    tx: &'q mut TxQueue<'c, S>,
    cache: PoolCache<'c>,
    /// The buffer for the next frame. It is taken before the receive ring can drain the pool.
    spare: Option<Buffer<'c>>,
    offloads: bool,
    failure: Option<Error>,
}

impl<'q, 'c, S: Syscalls> Device<'q, 'c, S> {
    /// A device whose MTU is that of `tx`. The group of `rx` needs rules for the interface's address,
    /// for broadcast, and for its multicast groups.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] unless a frame fits one buffer and one is left to send from, or
    /// [`Error::CopyOnly`] if peers may write the pool.
    pub fn new(
        rx: &'q mut RxQueue<'c, S>,
        tx: &'q mut TxQueue<'c, S>,
        mut cache: PoolCache<'c>,
    ) -> Result<Self, Error> {
        if rx.segments() != 1 || cache.buffer_size() < max_frame(tx) {
            return Err(Error::Invalid(
                "smoltcp needs each frame in one buffer: use one segment, and buffers of the MTU plus 14 bytes",
            ));
        }
        let mut spare = cache.take().ok_or(Error::Invalid(
            "the pool has no buffer left to send from; make it larger than the receive rings",
        ))?;
        spare.bytes_mut()?;
        let outlet = Outlet { tx, cache, spare: Some(spare), offloads: true, failure: None };
        Ok(Self { rx, received: heapless::Vec::new(), current: None, checksum_drops: 0, outlet })
    }

    /// Leaves all checksums to the stack, and passes on every frame.
    #[must_use]
    pub fn with_software_checksums(mut self) -> Self {
        self.outlet.offloads = false;
        self
    }

    /// How many frames were dropped because the card did not vouch for their checksums.
    pub fn checksum_drops(&self) -> u64 {
        self.checksum_drops
    }

    /// The first failure of either queue since the last call, which smoltcp has no way to pass on.
    ///
    /// # Errors
    ///
    /// That failure.
    pub fn check(&mut self) -> Result<(), Error> {
        self.outlet.failure.take().map_or(Ok(()), Err)
    }

    /// Ends the loan of the queues, and returns the cache.
    pub fn into_cache(self) -> PoolCache<'c> {
        self.outlet.cache
    }

    /// The next frame that the stack may see. It polls the queue at most once.
    fn next_frame(&mut self) -> Option<Buffer<'c>> {
        if self.received.is_empty() {
            let polled = self.rx.rx_burst(&mut self.outlet.cache, &mut self.received);
            self.outlet.note(polled);
            self.received.reverse();
        }
        while let Some(Frame { buffer, received, .. }) = self.received.pop() {
            if !self.outlet.offloads || is_vouched_for(buffer.bytes().unwrap_or_default(), received)
            {
                return Some(buffer);
            }
            self.checksum_drops += 1;
            Supply::give(&mut self.outlet.cache, buffer);
        }
        None
    }
}

fn max_frame<S: Syscalls>(tx: &TxQueue<'_, S>) -> usize {
    HEADER_LEN as usize + usize::from(tx.mtu())
}

impl<S: Syscalls> Outlet<'_, '_, S> {
    fn note<T>(&mut self, outcome: Result<T, impl Into<Error>>) {
        self.failure = self.failure.or(outcome.err().map(Into::into));
    }

    /// Whether a frame can be sent now.
    fn is_ready(&mut self) -> bool {
        let reclaimed = self.tx.reclaim(&mut self.cache);
        self.note(reclaimed);
        self.spare = self.spare.take().or_else(|| self.cache.take());
        self.spare.is_some() && self.tx.room() != 0
    }
}

/// A frame that a [`Device`] has received.
pub struct RxToken<'a>(&'a [u8]);

/// Leave to send one frame through a [`Device`].
pub struct TxToken<'a, 'q, 'c, S: Syscalls>(&'a mut Outlet<'q, 'c, S>);

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<S: Syscalls> phy::TxToken for TxToken<'_, '_, '_, S> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let outlet = self.0;
        // The stack keeps to the MTU, and there is no token without a spare buffer.
        let Some(mut buffer) = outlet.spare.take() else { return write(&mut []) };
        buffer.fit(len.try_into().unwrap_or(u32::MAX));
        let bytes = buffer.bytes_mut().unwrap_or_default();
        let result = write(bytes);
        let offload = if outlet.offloads { offload_for(bytes) } else { Offload::None };
        let mut burst = heapless::Vec::<_, 1>::from([Frame { offload, ..Frame::new(buffer) }]);
        let sent = outlet.tx.tx_burst(&mut outlet.cache, &mut burst);
        outlet.note(sent);
        result
    }
}

impl<'q, 'c, S: Syscalls> phy::Device for Device<'q, 'c, S> {
    type RxToken<'a>
        = RxToken<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = TxToken<'a, 'q, 'c, S>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Self::RxToken<'_>, Self::TxToken<'_>)> {
        if let Some(seen) = self.current.take() {
            Supply::give(&mut self.outlet.cache, seen);
        }
        if !self.outlet.is_ready() {
            return None;
        }
        self.current = self.next_frame();
        Some((RxToken(self.current.as_ref()?.bytes().ok()?), TxToken(&mut self.outlet)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Self::TxToken<'_>> {
        self.outlet.is_ready().then_some(TxToken(&mut self.outlet))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = max_frame(self.outlet.tx);
        if self.outlet.offloads {
            let sums = &mut capabilities.checksum;
            (sums.ipv4, sums.tcp, sums.udp) = (Checksum::None, Checksum::None, Checksum::None);
        }
        capabilities
    }
}
