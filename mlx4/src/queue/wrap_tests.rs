//! The rings in plain memory, with their indices started just before each place where one wraps.

use core::iter;
use core::ptr::NonNull;

use super::cqe_ring::CqeRing;
use super::ledger::{Ledger, LedgerShape};
use super::ring::Shape;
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
    for wrap in [16, 24, 31, 32].map(|bits| 1_u64 << bits) {
        let (mut wqes, mut private) = (Memory([0; _]), Memory([0; _]));
        let shape = LedgerShape { ring: Shape { slots: SLOTS, stride: 64 }, pieces: 1 };
        assert!(shape.bytes() <= size_of::<Memory>());
        let (start, first) = (wqes.start(), wrap - 2 * u64::from(SLOTS));
        // SAFETY: both areas are zeroed and large enough, and the ledger never holds more than 3.
        unsafe {
            let mut ledger = Ledger::new(start, private.start(), shape);
            (ledger.head, ledger.tail) = (first as u32, first as u32);
            ledger.set_depth(3);
            for id in first..wrap + 2 * u64::from(SLOTS) {
                if ledger.is_stopped() {
                    ledger.clear(ledger.room());
                }
                let vacancy = ledger.vacancy();
                assert_eq!(vacancy.wqe, start.add(id as usize % SLOTS as usize * 64));
                assert_eq!(ledger.owner() != 0, id / u64::from(SLOTS) % 2 == 1);
                ledger.push(vacancy, id, iter::empty(), 0);
                if ledger.room() == 0 {
                    assert_eq!(ledger.requests_before(id as u16), 2);
                    assert_eq!(ledger.requests_before((id + 1) as u16), ledger.outstanding());
                    assert_eq!(ledger.take(ledger.tail).id, id - 2);
                    ledger.advance();
                }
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
        let mut front = ring.front();
        for qpn in 1..=4 {
            assert_eq!(front.peek().map(|cqe| cqe.qpn()), Some(qpn), "from {first:#x}");
            ring.consume(&mut front);
        }
        assert_eq!((front.peek(), ring.consumer_index()), (None, (first + 7) as u32 & MASK_24));
    }
}
