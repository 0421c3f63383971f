//! The rings in plain memory, as their indices wrap.

use core::ptr::NonNull;

use super::cqe_ring::CqeRing;
use super::held::Held;
use super::ledger::{Ledger, LedgerShape};
use super::reader::Reader;
use super::ring::{Ring, Shape};
use crate::hw::MASK_24;
use crate::hw::cqe::Cqe;
use crate::hw::uar::CqRecord;

const SLOTS: u32 = 8;

#[repr(align(64))]
struct Memory([u8; 1024]);

impl Memory {
    fn start(&mut self) -> NonNull<u8> {
        NonNull::from(&mut self.0).cast()
    }
}

#[test]
fn a_work_queue_keeps_its_slots_owners_and_ids() {
    let slots = u64::from(SLOTS);
    // The last depth fills the ring, as a receive queue may.
    for depth in [1, 3, SLOTS] {
        let (mut wqes, mut private) = (Memory([0; _]), Memory([0; _]));
        let (start, ring) = (wqes.start(), Shape { slots: SLOTS, stride: 64 });
        assert!(LedgerShape { ring, pieces: 1 }.bytes() <= size_of::<Memory>());
        // SAFETY: both areas are large enough, and only what is outstanding is retired.
        unsafe {
            let mut ledger = Ledger::new(Ring::new(start, ring), private.start(), 1, 0);
            ledger.set_depth(depth);
            for id in 0..(1 << 16) + 2 * slots {
                let (mut head, wqe) = match ledger.head().wqe() {
                    Some(wqe) => (ledger.head(), wqe),
                    None => ledger.clear(ledger.room()),
                };
                assert_eq!(wqe, start.add((id % slots) as usize * 64));
                assert_eq!(ledger.owner() != 0, id / slots % 2 == 1);
                head.push(id, Held::buffer(None), 0, 0);
                ledger.commit(head);
                if ledger.room() != 0 {
                    continue;
                }
                assert!(ledger.head().wqe().is_none());
                let (oldest, index) = (id + 1 - u64::from(depth), |id| (id as u16).into());
                assert_eq!(ledger.requests_before(index(id)), Some(depth as u16 - 1));
                assert_eq!(ledger.requests_before(index(id + 1)), None);
                assert!(!ledger.oldest_is_short_at(index(oldest + slots)));
                let is_short = ledger.oldest_is_short_at(index(oldest));
                assert_eq!(is_short, oldest == 0 || oldest % slots != 0);
                let retired = if is_short { ledger.retire_short() } else { ledger.retire(true) };
                assert_eq!(retired.id, oldest);
                assert!(depth > 1 || !ledger.oldest_is_plain());
            }
        }
    }
}

/// Writes entry `index` as the card does, whose own count has 24 bits.
fn write(ring: NonNull<u8>, slots: u32, index: u64, qpn: u32, opcode: u8) {
    let index = index as u32 & MASK_24;
    let owner_opcode = opcode | Cqe::owner_at(index, slots);
    let cqe = Cqe { vlan_qpn: qpn.into(), owner_opcode, ..Cqe::ZERO };
    // SAFETY: the ring has that many entries.
    unsafe { ring.cast::<Cqe>().add((index % slots) as usize).write(cqe) };
}

#[test]
fn a_completion_queue_is_purged_resized_and_read() {
    let wraps = [16, 24, 31, 32].map(|bits| 1_u64 << bits);
    for first in wraps.into_iter().flat_map(|wrap| wrap - 9..=wrap) {
        let (mut old, mut new, mut record) = (Memory([0; _]), Memory([0; _]), Memory([0; _]));
        let (old, new, record) = (old.start(), new.start(), record.start().cast::<CqRecord>());
        // Every entry starts as one of the lap before.
        for (ring, slots, next) in [(old, SLOTS, first), (new, 2 * SLOTS, first + 6)] {
            (next - u64::from(slots)..next).for_each(|index| write(ring, slots, index, 0, 0));
        }
        // SAFETY: the rings and the record outlive their use.
        let ring = unsafe { CqeRing::new(old, Shape { slots: SLOTS, stride: 32 }, record) };
        ring.consume_until(first as u32);
        (first..).zip([1, 9, 2, 9, 3]).for_each(|(index, qpn)| write(old, SLOTS, index, qpn, 0));
        ring.purge(|cqe| cqe.qpn() == 9);

        write(old, SLOTS, first + 5, 0, Cqe::OPCODE_RESIZE);
        write(new, 2 * SLOTS, first + 6, 4, 0);
        // SAFETY: as above, and the card has just moved on.
        let ring = unsafe { ring.move_to(new, Shape { slots: 2 * SLOTS, stride: 32 }) };
        let mut reader = Reader::new(ring, 2 * SLOTS - 3);
        for qpn in 1..=4 {
            let written = reader.peek().unwrap();
            // SAFETY: it is not consumed yet.
            assert_eq!(unsafe { written.cqe() }.qpn(), qpn, "from {first:#x}");
            reader.consume(written);
            let lag = ((first + 3) as u32).wrapping_add(qpn).wrapping_sub(ring.consumer_index());
            assert!(lag & MASK_24 <= 2, "the record lags by more than the ring has to spare");
        }
        assert!(reader.peek().is_none());
        assert_eq!(reader.write_record().consumer_index(), (first + 7) as u32 & MASK_24);
    }
}
