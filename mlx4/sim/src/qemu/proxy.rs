//! The protocol of QEMU's `x-pci-proxy-dev`, which forwards a PCI device's accesses to a socket.

use std::fs::File;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail, ensure};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::ram::{Ram, Region};

const MEMORY_MAP: u32 = 0;
const REPLY: u32 = 1;
const CONFIG_WRITE: u32 = 2;
const CONFIG_READ: u32 = 3;
const BAR_WRITE: u32 = 4;
const BAR_READ: u32 = 5;
const INTX_DESCRIPTORS: u32 = 6;
const RESET: u32 = 7;

const MAX_REGIONS: usize = 8;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    command: u32,
    padding: u32,
    payload_size: u64,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct MemoryMap {
    addresses: [u64; MAX_REGIONS],
    sizes: [u64; MAX_REGIONS],
    file_offsets: [u64; MAX_REGIONS],
}

/// An access to configuration space.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct ConfigAccess {
    pub(crate) offset: u32,
    pub(crate) value: u32,
    pub(crate) size: u32,
}

/// An access to a BAR, by its address in the guest.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct BarAccess {
    pub(crate) address: u64,
    pub(crate) value: u64,
    pub(crate) size: u32,
    is_memory: u8,
    padding: [u8; 3],
}

/// Something that the guest does to the card. QEMU waits for [`Proxy::reply`].
pub(crate) enum Request {
    ConfigRead(ConfigAccess),
    ConfigWrite(ConfigAccess),
    BarRead(BarAccess),
    BarWrite(BarAccess),
    Reset,
}

/// What arrived on the socket.
pub(crate) enum Message {
    Request(Request),
    /// The guest's memory, in place of the last.
    Memory(Ram),
    /// Descriptors for legacy interrupts, which only KVM listens to.
    Intx,
    /// QEMU has gone.
    Closed,
}

/// The model's end of one device's socket.
pub(crate) struct Proxy(pub(crate) UnixStream);

impl Proxy {
    pub(crate) fn receive(&mut self) -> Result<Message> {
        let mut header = Header::new_zeroed();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_REGIONS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut buffers = [IoSliceMut::new(header.as_mut_bytes())];
        let received = match recvmsg(&self.0, &mut buffers, &mut control, RecvFlags::WAITALL) {
            Err(Errno::CONNRESET) => 0,
            result => result?.bytes,
        };
        if received < size_of::<Header>() {
            return Ok(Message::Closed);
        }

        Ok(match header.command {
            MEMORY_MAP => Message::Memory(self.payload::<MemoryMap>(&header)?.open(&mut control)),
            INTX_DESCRIPTORS => Message::Intx,
            CONFIG_READ => Message::Request(Request::ConfigRead(self.payload(&header)?)),
            CONFIG_WRITE => Message::Request(Request::ConfigWrite(self.payload(&header)?)),
            BAR_READ => Message::Request(Request::BarRead(self.payload(&header)?)),
            BAR_WRITE => Message::Request(Request::BarWrite(self.payload(&header)?)),
            RESET => Message::Request(Request::Reset),
            command => bail!("QEMU sent the unknown proxy command {command}"),
        })
    }

    /// Lets the guest go on, with the value that it read.
    pub(crate) fn reply(&mut self, value: u64) -> Result<()> {
        let header = Header { command: REPLY, padding: 0, payload_size: size_of::<u64>() as u64 };
        Ok(self.0.write_all(&[header.as_bytes(), value.as_bytes()].concat())?)
    }

    fn payload<T: FromBytes + IntoBytes>(&mut self, header: &Header) -> Result<T> {
        let Header { command, payload_size: size, .. } = *header;
        ensure!(size == size_of::<T>() as u64, "proxy command {command} came with {size} bytes");
        let mut payload = T::new_zeroed();
        self.0.read_exact(payload.as_mut_bytes())?;
        Ok(payload)
    }
}

impl AsFd for Proxy {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl MemoryMap {
    /// Pairs each region with the descriptor that came for it.
    fn open(&self, control: &mut RecvAncillaryBuffer<'_>) -> Ram {
        let descriptors = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let regions = descriptors.flatten().enumerate().map(|(index, descriptor)| Region {
            addresses: self.addresses[index]..self.addresses[index] + self.sizes[index],
            file: File::from(descriptor),
            file_offset: self.file_offsets[index],
        });
        Ram(regions.take(MAX_REGIONS).collect())
    }
}
