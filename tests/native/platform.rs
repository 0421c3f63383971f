//! The in-process platform: bytes between cabled cards, and DMA that faults where nothing is mapped.

use std::alloc::Layout;
use std::time::Duration;

use mlx4::native::{DmaRange, Platform};
use mlx4::{QueueSlot, Queues};
use mlx4_sim::{DmaFault, Execution, Host, Options, SimCard, SimPlatform};
use uverbs::Access;

use crate::rig::{PAGE, context, open, queue_pair, small};

#[test]
fn a_deferred_write_between_cabled_cards_is_in_flight_until_somebody_waits() {
    let options =
        Options { execution: Execution::Deferred { seed: 1 }, scattered: true, ..small() };
    let cards = SimCard::pair_with(&options).unwrap();
    let contexts = cards.each_ref().map(context);
    let pds = contexts.each_ref().map(|context| context.create_pd().unwrap());
    let message: Vec<u8> = (0..3 * PAGE).map(|index| (index % 251) as u8).collect();
    let mut source = pds[0].allocate(message.len(), Access::LOCAL_WRITE).unwrap();
    let sink = pds[1].allocate(message.len(), Access::READ_WRITE).unwrap();
    source.write(0, &message).unwrap();

    let [(mut near, cq, near_qp), (mut far, _, far_qp)] = pds.each_ref().map(|pd| {
        let mut queues =
            Queues::new(pd.context(), Box::leak(Box::new([const { QueueSlot::new() }; 2])))
                .unwrap();
        let (cq, qp) = queue_pair(&mut queues, pd);
        (queues, cq, qp)
    });
    near.connect(near_qp, &far.endpoint(far_qp).unwrap()).unwrap();
    far.connect(far_qp, &near.endpoint(near_qp).unwrap()).unwrap();

    let landed = || {
        let mut bytes = vec![0; message.len()];
        sink.read(0, &mut bytes).unwrap();
        bytes == message
    };
    let buffer = source.buffer(0..message.len()).unwrap();
    near.sender(near_qp).unwrap().write(buffer, &sink.remote(), 7).unwrap();
    assert!(!landed());
    near.wait(cq, Duration::from_secs(1)).unwrap().status().unwrap();
    assert!(landed());
}

#[test]
fn dma_reaches_a_page_only_while_it_is_mapped_and_only_as_it_was_mapped() {
    let platform = SimPlatform::new(&small());
    let len = PAGE as usize;
    let memory = platform.allocate(Layout::from_size_align(2 * len, len).unwrap(), false).unwrap();
    let readable = DmaRange { start: memory.addr().get(), len, writable: false };
    let writable = DmaRange { writable: true, ..readable };
    // SAFETY: the platform keeps the memory, and the card is not running.
    let [reading, writing] =
        [readable, writable].map(|range| unsafe { platform.map_dma(range) }.unwrap());
    let page = platform.bus_run(readable, reading, readable.start).bus_address;
    let read_and_write = |address| {
        platform.model(|card| {
            // SAFETY: no reference covers the memory.
            let host = unsafe { card.unguarded() }.host_mut();
            [host.read(address, &mut [0; 2]), host.write(address, &[1; 2])]
        })
    };

    assert_eq!(read_and_write(page), [Ok(()); 2]);
    assert_eq!(read_and_write(page + PAGE - 1), [Err(DmaFault); 2]);
    assert_eq!(read_and_write(readable.start as u64), [Err(DmaFault); 2]);
    // SAFETY: it was mapped above.
    unsafe { platform.unmap_dma(writable, writing) };
    assert_eq!(read_and_write(page), [Ok(()), Err(DmaFault)]);
    // SAFETY: it was mapped above.
    unsafe { platform.unmap_dma(readable, reading) };
    assert_eq!(read_and_write(page), [Err(DmaFault); 2]);
}

#[test]
#[should_panic = "the card model recorded"]
fn a_violation_cannot_be_overlooked() {
    let card = open(&small());
    card.read_cq(1).unwrap_err();
}

#[test]
fn threads_share_a_card() {
    let card = open(&small());
    let register_many = || {
        let context = context(&card);
        let pd = context.create_pd().unwrap();
        Vec::from_iter((0..500).map(|_| pd.allocate(100, Access::READ_WRITE).unwrap().rkey()))
    };
    let mut keys = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(register_many)).map(|thread| thread.join().unwrap()).concat()
    });
    keys.sort_unstable();
    keys.dedup();
    assert_eq!(keys.len(), 2000);
}
