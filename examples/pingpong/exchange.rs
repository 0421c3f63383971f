//! How rdma-core's ping-pong programs tell each other their addresses, over TCP.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use mlx4::{Endpoint, Gid};

/// `LID:QPN:PSN:GID` in hexadecimal, and a NUL.
const RECORD_LEN: usize = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1;
const DONE: &[u8; 5] = b"done\0";

pub(crate) struct Exchange {
    pub(crate) stream: TcpStream,
    /// How many records travel each way, in use or not.
    pub(crate) records: usize,
}

impl Exchange {
    pub(crate) fn tell(&mut self, own: &[Endpoint]) -> Result<()> {
        let unused = Endpoint::at(Gid::default(), 0, 0);
        let all = own.iter().chain(std::iter::repeat(&unused)).take(self.records);
        let text: String = all.map(format).collect();
        self.stream.write_all(text.as_bytes()).context("cannot send our address")
    }

    pub(crate) fn listen(&mut self) -> Result<Vec<Endpoint>> {
        let mut bytes = vec![0; self.records * RECORD_LEN];
        (self.stream.read_exact(&mut bytes))
            .context("cannot read the peer's address; does it use the same transport?")?;
        let record = |bytes| {
            let text = String::from_utf8_lossy(bytes);
            parse(&text).with_context(|| format!("the peer's address makes no sense: {text:?}"))
        };
        bytes.chunks(RECORD_LEN).map(record).collect()
    }

    pub(crate) fn say_done(mut self) -> Result<()> {
        self.stream.write_all(DONE).context("cannot end the exchange")
    }

    pub(crate) fn hear_done(mut self) -> Result<()> {
        let mut word = [0; DONE.len()];
        self.stream.read_exact(&mut word).context("the peer did not end the exchange")?;
        ensure!(word == *DONE, "the peer sent more addresses; does it use the same transport?");
        Ok(())
    }
}

fn format(Endpoint { lid, qpn, psn, gid, .. }: &Endpoint) -> String {
    format!(
        "{:04x}:{:06x}:{:06x}:{:032x}\0",
        lid.get(),
        qpn.get(),
        psn.get(),
        u128::from_be_bytes(gid.0)
    )
}

fn parse(record: &str) -> Option<Endpoint> {
    let mut fields =
        record.strip_suffix('\0')?.split(':').map(|it| u128::from_str_radix(it, 16).ok());
    let [lid, qpn, psn, gid] = [fields.next()??, fields.next()??, fields.next()??, fields.next()??];
    let endpoint = Endpoint::at(Gid(gid.to_be_bytes()), lid.try_into().ok()?, qpn.try_into().ok()?);
    Some(Endpoint { psn: u32::try_from(psn).ok()?.into(), responder_resources: 1, ..endpoint })
}
