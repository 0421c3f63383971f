//! An open device.

use spin::Mutex;
use zerocopy::FromZeros;

use crate::abi::{
    GetContext, QueryDevice, QueryDeviceEx, QueryDeviceExReply, QueryDeviceReply, QueryPort,
};
use crate::command::{Channel, Private, PrivateReply, PrivateRequest};
use crate::mr::Identity;
use crate::sys::Syscalls;
use crate::table::{Lease, Slot, Table};
use crate::{Error, Gid, NextHop, Port, Provider, Role};

/// An open device, from which protection domains, regions and queues are made.
///
/// Threads can share it. Its objects borrow it, so it closes last.
///
/// In a forked child, the context and its objects are inert: commands fail with
/// [`Error::Inherited`], and a drop leaves the parent's objects alone.
pub struct Context<'s, P: Provider> {
    pub(crate) channel: Channel<P::Backend>,
    pub(crate) table: Table<'s>,
    /// Made by the first export.
    pub(crate) identity: Mutex<Option<Identity>>,
    provider: P,
    response: PrivateReply<P, GetContext>,
    device: QueryDeviceReply,
    /// The descriptor for asynchronous events, which only the opener is given.
    events: Option<u32>,
}

impl<P: Provider> core::fmt::Debug for Context<'_, P> {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        f.debug_struct("Context")
            .field("slots_in_use", &self.slots_in_use())
            .finish_non_exhaustive()
    }
}

impl<'s, P: Provider> Context<'s, P> {
    /// Creates a context on a freshly opened file. Each protection domain and each region will take
    /// one of `slots`.
    ///
    /// # Errors
    ///
    /// [`Error::WrongDriver`] if the device is not this provider's, or a failed command or mapping.
    pub fn open(backend: P::Backend, slots: &'s mut [Slot]) -> Result<Self, Error> {
        let mut channel = Self::channel_to(backend)?;
        let request = PrivateRequest::<P, GetContext>::new_zeroed();
        // SAFETY: the private data is what the provider declares for this driver.
        let (reply, response) = unsafe { channel.get_context(&request) }?;
        Self::assemble(channel, slots, response, Some(reply.async_fd))
    }

    pub(crate) fn channel_to(backend: P::Backend) -> Result<Channel<P::Backend>, Error> {
        let driver = backend.driver();
        if driver.id != P::DRIVER || !P::ABI_VERSIONS.contains(&driver.abi_version) {
            return Err(Error::WrongDriver { id: driver.id, abi_version: driver.abi_version });
        }
        Ok(Channel::new(backend))
    }

    pub(crate) fn assemble(
        channel: Channel<P::Backend>,
        slots: &'s mut [Slot],
        response: PrivateReply<P, GetContext>,
        events: Option<u32>,
    ) -> Result<Self, Error> {
        let role = if events.is_some() { Role::Opener } else { Role::Importer };
        // SAFETY: a query has no private data and changes nothing.
        let parts = unsafe { channel.execute(&QueryDevice {}, &()) }
            .and_then(|(device, ())| Ok((device, P::open(channel.backend(), &response, role)?)));
        let (device, provider) = parts.inspect_err(|_| close_events(channel.backend(), events))?;
        let (table, identity) = (Table::new(slots), Mutex::new(None));
        Ok(Self { channel, table, identity, provider, response, device, events })
    }

    /// The backend.
    pub fn backend(&self) -> &P::Backend {
        self.channel.backend()
    }

    /// The provider's state.
    pub fn provider(&self) -> &P {
        &self.provider
    }

    /// The private data that the driver sent when the context was created.
    pub fn response(&self) -> &PrivateReply<P, GetContext> {
        &self.response
    }

    /// The device's identity and limits.
    pub fn device(&self) -> &QueryDeviceReply {
        &self.device
    }

    /// Queries the limits that [`device`](Self::device) lacks, and the driver's own.
    ///
    /// # Errors
    ///
    /// A failed command.
    pub fn device_ex(&self) -> Result<(QueryDeviceExReply, PrivateReply<P, QueryDeviceEx>), Error>
    where
        P: Private<QueryDeviceEx>,
    {
        // SAFETY: a query changes nothing.
        unsafe { self.execute_private(&QueryDeviceEx::default(), &FromZeros::new_zeroed()) }
    }

    /// Queries a port. They count from 1.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] or [`Error::OverLimit`] if there is no such port, or a failed command.
    pub fn port(&self, number: u8) -> Result<Port, Error> {
        self.check_port(number)?;
        // SAFETY: a query changes nothing.
        let reply = unsafe { self.execute(&QueryPort { port_num: number, reserved: [0; 7] }) }?;
        Port::parse(number, reply)
    }

    pub(crate) fn check_port(&self, number: u8) -> Result<(), Error> {
        if number == 0 {
            return Err(Error::Invalid("ports count from 1"));
        }
        Error::check_limit("the port number", number.into(), self.device.phys_port_cnt.into())
    }

    /// Reads an entry of a port's GID table.
    ///
    /// # Errors
    ///
    /// As for [`port`](Self::port), or [`Error::System`] if there is no such entry.
    pub fn gid(&self, port: u8, index: u8) -> Result<Gid, Error> {
        self.check_port(port)?;
        self.backend()
            .gid(port, index)
            .map_err(|fault| Error::System { action: "read a GID", fault })
    }

    /// Reads an entry of a port's partition table.
    ///
    /// # Errors
    ///
    /// As for [`gid`](Self::gid).
    pub fn pkey(&self, port: u8, index: u16) -> Result<u16, Error> {
        self.check_port(port)?;
        self.backend()
            .pkey(port, index)
            .map_err(|fault| Error::System { action: "read a P_Key", fault })
    }

    /// Finds the MAC and the VLAN by which a RoCE port's GID reaches `peer`.
    ///
    /// # Errors
    ///
    /// As for [`gid`](Self::gid), or [`Error::System`] if the peer cannot be found.
    pub fn next_hop(&self, port: u8, gid_index: u8, peer: &Gid) -> Result<NextHop, Error> {
        self.check_port(port)?;
        self.backend()
            .next_hop(port, gid_index, peer)
            .map_err(|fault| Error::System { action: "find the peer's MAC", fault })
    }

    pub(crate) fn event_descriptor(&self) -> Option<u32> {
        self.events
    }

    /// Checks that the device still answers. When it is removed, polls only stay empty.
    ///
    /// # Errors
    ///
    /// [`Error::DeviceGone`], or the failure of a query.
    pub fn check_health(&self) -> Result<(), Error> {
        if self.backend().is_gone() {
            return Err(Error::DeviceGone);
        }
        self.port(1).map(drop)
    }

    /// How many of the caller's slots are taken.
    pub fn slots_in_use(&self) -> usize {
        self.table.in_use()
    }

    /// Whether this process was forked from the one that made the context.
    pub fn is_inherited(&self) -> bool {
        self.channel.is_inherited()
    }

    /// A number that no other context has while this one is borrowed, and that is never zero.
    #[inline]
    pub fn id(&self) -> usize {
        core::ptr::from_ref(self).addr()
    }

    pub(crate) fn lease(&self) -> Result<Lease<'_>, Error> {
        self.table.lease(self)
    }
}

impl<P: Provider> Drop for Context<'_, P> {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // What still cannot be destroyed ends with the file.
            let _ = self.sweep();
            self.abandon_leftovers();
            // SAFETY: this is the backend that it was opened on, and its last use.
            unsafe { self.provider.close(self.channel.backend()) };
        }
        close_events(self.backend(), self.events);
    }
}

fn close_events(backend: &impl Syscalls, events: Option<u32>) {
    if let Some(descriptor) = events {
        // SAFETY: `get_context` gave us the descriptor, and its context is going away.
        unsafe { backend.close(descriptor) };
    }
}
