//! QEMU's test protocol, by which the model reaches registers of the guest's chipset.
//!
//! The proxy device's own interrupt needs KVM, so MSI-X messages travel this way too.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

/// Unread replies are collected before they can fill the socket and stall QEMU.
const MAX_UNREAD_REPLIES: usize = 64;

/// The model's end of the qtest socket.
pub(crate) struct Qtest {
    socket: BufReader<UnixStream>,
    unread_replies: usize,
}

impl Qtest {
    pub(crate) fn new(socket: UnixStream) -> Self {
        Self { socket: BufReader::new(socket), unread_replies: 0 }
    }

    /// Posts a write, without waiting for QEMU to make it.
    pub(crate) fn write_u32(&mut self, address: u64, value: u32) -> io::Result<()> {
        while self.unread_replies >= MAX_UNREAD_REPLIES {
            self.reply()?;
        }
        self.send(&format!("writel {address:#x} {value:#x}\n"))
    }

    pub(crate) fn read_u64(&mut self, address: u64) -> io::Result<u64> {
        while self.unread_replies > 0 {
            self.reply()?;
        }
        self.send(&format!("readq {address:#x}\n"))?;
        u64::from_str_radix(self.reply()?.trim_start_matches("0x"), 16).map_err(io::Error::other)
    }

    fn send(&mut self, command: &str) -> io::Result<()> {
        self.unread_replies += 1;
        self.socket.get_mut().write_all(command.as_bytes())
    }

    fn reply(&mut self) -> io::Result<String> {
        let mut line = String::new();
        self.socket.read_line(&mut line)?;
        self.unread_replies -= 1;
        let value = line.strip_prefix("OK").map(|value| value.trim().to_owned());
        value.ok_or_else(|| io::Error::other(format!("QEMU's qtest answered {line:?}")))
    }
}
