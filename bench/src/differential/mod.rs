//! Posts random work through libmlx4 and through `mlx4`, and compares the WQEs. It then writes the
//! same random CQEs for both, and compares the completions.
//!
//! Only a WQE's own bytes count: the two stamp unused chunks at different times. The cards have no
//! BlueFlame, whose copies the benchmarks compare.

mod ours;
mod peer;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::{ptr, slice};

use fastrand::Rng;
use mlx4::hw::cqe::{Cqe, payload_offset};
use mlx4::hw::wqe::{CHUNK, ControlSegment, SIZE_UNIT};
use mlx4::native::Profile;
use mlx4::{Context, QpType, QueueSlot, Slot};
use mlx4_sim::{Config, Options, SimCard};

use self::ours::Ours;
use self::peer::{INLINE, Opcode, Peer, Piece, Request, SIGNALED, Setup};
use crate::tap::{self, Notes, Tap};

const SEEDS: u64 = 96;
const STEPS: usize = 1000;
const CQE_STRIDE: usize = 64;
/// The bytes of a datagram WQE that only RoCE uses. libmlx4 leaves them uninitialised otherwise.
const ETHERNET_ADDRESS: std::ops::Range<usize> = 56..64;

/// # Safety
///
/// The range is part of a ring or a record that a side has, and that it does not change meanwhile.
unsafe fn bytes(address: u64, len: usize) -> Vec<u8> {
    // SAFETY: the caller's contract.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address as usize), len) }.to_vec()
}

fn random_setup(rng: &mut Rng, transport: QpType) -> Setup {
    Setup {
        transport: transport as u32,
        depth: rng.u32(2..40),
        send_pieces: rng.u32(1..=8),
        receive_pieces: [1, 3, 7][rng.usize(..3)],
        inline_limit: [0, rng.u32(1..500)][rng.usize(..2)],
        shared: (transport != QpType::XrcSend && rng.bool()).into(),
        lid: rng.u32(1..0xc000),
        service_level: rng.u32(..16),
        global: rng.bool().into(),
        hop_limit: rng.u32(..256),
        traffic_class: rng.u32(..256),
        flow_label: rng.u32(..1 << 20),
        gid: (rng.u128(1..) >> 1).to_be_bytes(),
    }
}

/// What the card would know of two queue pairs that were given the same work.
struct Run<'a, 'c, 't> {
    rng: Rng,
    setup: &'a Setup,
    ours: Ours<'c, 't>,
    peer: Peer<'a>,
    rings: [Notes; 2],
    qpn: u32,
    /// The index and the opcode of each outstanding send.
    sends: VecDeque<(u32, u8)>,
    /// What a CQE names each outstanding receive by.
    receives: VecDeque<u32>,
    /// The order in which a shared queue's free slots will be used.
    free_slots: VecDeque<u32>,
    sent: u32,
    received: u32,
    completed: u32,
}

impl Run<'_, '_, '_> {
    fn request<'p>(&mut self, opcode: Opcode, count: u32, pieces: &'p [Piece; 8]) -> Request<'p> {
        let rng = &mut self.rng;
        let [id, address, operand, compare] = [(); 4].map(|()| rng.u64(..));
        let (flags, immediate, key, target) =
            (rng.u32(..INLINE), rng.u32(..), rng.u32(..), rng.u32(..1 << 24));
        Request {
            id,
            address: address & !7,
            operand,
            compare,
            opcode,
            flags,
            immediate,
            key,
            target,
            count,
            pieces,
        }
    }

    fn pieces(&mut self, shortest: u32) -> [Piece; 8] {
        // One in eight is as short as can be, and all together fit a datagram.
        let mut len = || if self.rng.u8(..8) == 0 { shortest } else { self.rng.u32(1..=256) };
        [(); 8].map(|()| len()).map(|len| Piece {
            address: self.rng.u64(..),
            len,
            key: self.rng.u32(..),
        })
    }

    /// Where a side's send and receive rings start, and the stride of the second.
    fn layout(&self, notes: &Notes) -> (u64, u64, usize) {
        let qp = &notes.qps[0];
        let (stride, start) =
            (SIZE_UNIT * self.setup.receive_pieces.next_power_of_two() as usize, qp.buf_addr);
        let has_receives = self.setup.shared == 0 && !self.setup.is(QpType::XrcSend);
        if has_receives && stride > 1 << qp.log_sq_stride {
            (start + u64::from(self.setup.depth.next_power_of_two()) * stride as u64, start, stride)
        } else {
            (start, start + (1 << (qp.log_sq_stride + qp.log_sq_bb_count)), stride)
        }
    }

    fn send(&mut self) {
        use Opcode::*;
        let all = [
            Send,
            SendImmediate,
            Write,
            WriteImmediate,
            SendInvalidate,
            Read,
            CompareSwap,
            FetchAdd,
        ];
        let choices = [(QpType::Datagram, 2), (QpType::Unreliable, 4)];
        let choices =
            choices.iter().find(|(it, _)| self.setup.is(*it)).map_or(all.len(), |it| it.1);
        let (opcode, mut pieces) = (all[self.rng.usize(..choices)], self.pieces(0));
        let mut count = self.rng.u32(..=self.setup.send_pieces);
        let mut inline = Vec::new();
        let is_inline = !matches!(opcode, Read | CompareSwap | FetchAdd) && self.rng.bool();
        if is_inline {
            inline.resize_with(self.rng.usize(..=self.setup.inline_limit as usize), || {
                self.rng.u8(..)
            });
            (pieces[0].address, pieces[0].len, count) =
                (inline.as_ptr() as u64, inline.len() as u32, 1);
        } else if matches!(opcode, CompareSwap | FetchAdd) {
            (pieces[0].len, count) = (8, 1);
        }
        let mut request = self.request(opcode, count, &pieces);
        request.flags |= if is_inline { INLINE } else { 0 };
        // We signal the request that fills the queue, whether asked to or not.
        request.flags |= if self.sends.len() as u32 + 1 == self.setup.depth { SIGNALED } else { 0 };
        self.ours.send(&request, &inline).unwrap_or_else(|error| panic!("{error}: {request:?}"));
        // SAFETY: `inline` is still there.
        unsafe { self.peer.send(&request) };

        let [ours, theirs] = self.rings.each_ref().map(|notes| self.send_wqe(notes, is_inline));
        assert_eq!(ours, theirs, "{request:x?}");
        self.sends.push_back((self.sent, ours[3] & Cqe::OPCODE_MASK));
        self.sent += 1;
    }

    /// The newest send WQE, without the bytes that the card ignores.
    fn send_wqe(&self, notes: &Notes, is_inline: bool) -> Vec<u8> {
        let qp = &notes.qps[0];
        let slot = u64::from(self.sent) % (1 << qp.log_sq_bb_count);
        let at = self.layout(notes).0 + (slot << qp.log_sq_stride);
        // SAFETY: a WQE lies there, and says how long it is.
        let mut wqe = unsafe {
            let control = ptr::with_exposed_provenance::<ControlSegment>(at as usize).read();
            bytes(at, usize::from(control.size()) * SIZE_UNIT)
        };
        let is_datagram = self.setup.is(QpType::Datagram);
        if is_datagram {
            wqe[ETHERNET_ADDRESS].fill(0);
        }
        if is_inline {
            // The last piece of data is padded with whatever was there.
            let is_write = wqe[3] & 0x1e == mlx4::hw::wqe::SendOpcode::Write as u8;
            let header = if is_datagram { CHUNK } else { SIZE_UNIT << u8::from(is_write) };
            let last = header.max((wqe.len() - 1) / CHUNK * CHUNK);
            let end = wqe.get(last + 3).map_or(last, |&len| last + 4 + usize::from(len));
            wqe.truncate(end);
        }
        wqe
    }

    fn receive(&mut self) {
        let (count, pieces) = (self.rng.u32(..=self.setup.receive_pieces), self.pieces(1));
        let request = self.request(Opcode::Send, count, &pieces);
        self.ours.receive(&request).unwrap_or_else(|error| panic!("{error}: {request:?}"));
        self.peer.receive(&request);

        let name = if self.setup.shared == 0 {
            self.received
        } else {
            self.free_slots.pop_front().unwrap()
        };
        let [ours, theirs] = self.rings.each_ref().map(|notes| {
            let (start, slot, stride, link, record) = match notes.srq {
                Some(srq) => (
                    srq.buf_addr,
                    name,
                    SIZE_UNIT * (self.setup.receive_pieces as usize + 1),
                    1,
                    srq.db_addr,
                ),
                None => {
                    let (_, start, stride) = self.layout(notes);
                    (
                        start,
                        name % self.setup.depth.next_power_of_two(),
                        stride,
                        0,
                        notes.qps[0].db_addr,
                    )
                }
            };
            // The link of a shared queue, the list, and its end if there is room for that.
            let len = stride.min(SIZE_UNIT * (link + count as usize + 1));
            // SAFETY: the slot and the record are the side's.
            unsafe { (bytes(start + u64::from(slot) * stride as u64, len), bytes(record, 4)) }
        });
        assert_eq!(ours, theirs, "{request:x?}");
        self.receives.push_back(name);
        self.received += 1;
    }

    fn complete(&mut self, is_send: bool) {
        let rng = &mut self.rng;
        let (index, opcode) = if is_send {
            let (index, opcode) =
                self.sends.drain(..=rng.usize(..self.sends.len())).next_back().unwrap();
            (index, Cqe::IS_SEND | opcode)
        } else {
            let nth = if self.setup.shared == 0 { 0 } else { rng.usize(..self.receives.len()) };
            let name = self.receives.remove(nth).unwrap();
            self.free_slots.push_back(name);
            (name, rng.u8(..4))
        };
        let mut cqe = Cqe {
            vlan_qpn: self.qpn.into(),
            immediate: rng.u32(..).into(),
            grh_path_rqpn: rng.u32(..).into(),
            sl_vid: rng.u16(..).into(),
            slid: rng.u16(..).into(),
            byte_count: rng.u32(..1 << 31).into(),
            wqe_index: (index as u16).into(),
            owner_opcode: opcode,
            ..Cqe::ZERO
        };
        if rng.u8(..4) == 0 {
            cqe.owner_opcode = opcode & Cqe::IS_SEND | Cqe::OPCODE_ERROR;
            // libmlx4 prints the CQE of a malformed WQE.
            cqe.set_syndrome(Some(rng.u8(..0x24)).filter(|&it| it != 2).unwrap_or(5));
            cqe.set_vendor_syndrome(rng.u8(..));
        }
        for (cq, entries) in self.rings.iter().map(|notes| notes.cqs[0]) {
            let offset =
                (self.completed % entries) as usize * CQE_STRIDE + payload_offset(CQE_STRIDE);
            let owner_opcode = cqe.owner_opcode | Cqe::owner_at(self.completed, entries);
            let entry = ptr::with_exposed_provenance_mut::<Cqe>(cq.buf_addr as usize + offset);
            // SAFETY: the entry lies in the ring, and its last use was polled.
            unsafe { entry.write_volatile(Cqe { owner_opcode, ..cqe }) };
        }
        self.completed += 1;
        let theirs = self.peer.poll().expect("libmlx4 found no completion");
        assert_eq!(self.ours.poll(), Some(theirs), "{cqe:x?}");
        assert_eq!([self.ours.poll(), self.peer.poll()], [None, None]);
    }

    fn step(&mut self) {
        let depth = self.setup.depth as usize;
        match self.rng.u8(..8) {
            0..4 if self.sends.len() < depth => self.send(),
            4..6 if self.receives.len() < depth && !self.setup.is(QpType::XrcSend) => {
                self.receive()
            }
            6 if !self.receives.is_empty() => self.complete(false),
            7 if !self.sends.is_empty() => self.complete(true),
            _ => {}
        }
    }
}

#[test]
fn both_write_the_same_wqes_and_read_the_same_completions() {
    // SAFETY: this is the only test, so no other thread reads the environment.
    let _sysfs = unsafe { tap::publish_device() }.unwrap();
    let transports = [QpType::Reliable, QpType::Unreliable, QpType::Datagram, QpType::XrcSend];
    let (mut wqes, mut cqes) = (0, 0);
    for (seed, transport) in (0..SEEDS).zip(transports.into_iter().cycle()) {
        let mut rng = Rng::with_seed(seed);
        let setup = &random_setup(&mut rng, transport);
        println!("seed {seed}: {setup:?}");
        let card = Config::default().without_blueflame();
        let options = Options { card, profile: Profile::SMALLEST, ..Options::default() };
        let cards = [(); 2].map(|()| SimCard::open_with(&options).unwrap());
        let notes = [(); 2].map(|()| Mutex::new(Notes::default()));
        {
            let [our_tap, their_tap] =
                [0, 1].map(|side| Tap::new(cards[side].file().unwrap(), &notes[side]));
            let (mut slots, mut queue_slots) = ([Slot::new()], [const { QueueSlot::new() }; 3]);
            let context = Context::open(our_tap, &mut slots).unwrap();
            let ours = Ours::new(&context.create_pd().unwrap(), &mut queue_slots, setup).unwrap();
            let mut run = Run {
                rng,
                setup,
                qpn: ours.number(),
                ours,
                peer: Peer::new(&their_tap, setup).unwrap(),
                rings: notes.each_ref().map(|notes| notes.lock().unwrap().clone()),
                sends: VecDeque::new(),
                receives: VecDeque::new(),
                free_slots: (0..(setup.depth + 1).next_power_of_two()).collect(),
                sent: 0,
                received: 0,
                completed: 0,
            };
            (0..STEPS).for_each(|_| run.step());
            (wqes, cqes) = (wqes + run.sent + run.received, cqes + run.completed);
        }
        // The model heard no doorbell, and rightly says so when the queues are destroyed.
        cards.iter().for_each(|card| drop(card.platform().model(|card| card.take_violations())));
    }
    println!("{wqes} WQEs and {cqes} completions agree");
}
