//! The data path, and the making and ending of its queues.

use core::time::Duration;

use mlx4::ethernet::{Frame, RxConfig, RxGroup, RxQueue, TxConfig, TxQueue};
use mlx4::*;

use crate::keep::S;

type Send<'q, 'c, T = Reliable> = &'q mut Sender<'q, 'c, S, T>;
type Burst<'q, 'c> = &'q mut heapless::VecView<Frame<Buffer<'c>>>;
type Returned<'c> = fn(Completion<'c>);

keep! {
    |context: &'c Context<'c, S>, slots: &'c mut [QueueSlot]| Queues::new(context, slots);
    |queues: &mut Queues<'c, S>, config: &CqConfig| queues.create_cq_with(config);
    |queues: &mut Queues<'c, S>, cq: Cq, size: u32| (queues.resize_cq(cq, size), queues.destroy_cq(cq));
    |queues: &mut Queues<'c, S>, pd: &Pd<'c, S>, cq: Cq, config: &QpConfig| queues.create_qp(pd, cq, config);
    |queues: &mut Queues<'c, S>, pd: &Pd<'c, S>, cq: Cq, config: &SrqConfig| queues.create_srq(pd, cq, config);
    |queues: &mut Queues<'c, S>, qp: Qp, peer: &Endpoint, options: &ConnectOptions|
        (queues.endpoint(qp), queues.connect_with(qp, peer, options));
    |queues: &mut Queues<'c, S>, qp: QpId, to: Returned<'c>| (queues.reset(qp, to), queues.destroy_qp(qp, to));
    |queues: &mut Queues<'c, S>, srq: Srq, to: Returned<'c>| queues.destroy_srq(srq, to);

    |queues: &mut Queues<'c, S>, qp: Qp| queues.sender(qp);
    |sender: Send<'_, 'c>, data: Buffer<'c>, work: Work| sender.send(data, work);
    |sender: Send<'_, 'c>, data: Inline<'_>, work: Work| sender.send_immediate(data, 1, work);
    |sender: Send<'_, 'c>, data: &[Sge], work: Work| sender.send_invalidate(data, 1, work);
    |sender: Send<'_, 'c>, data: BufferList<'c>, to: &RemoteRegion, work: Work| sender.write(data, to, work);
    |sender: Send<'_, 'c, Unreliable>, data: Inline<'_>, to: &RemoteRegion|
        sender.write_immediate(data, to, 1, 0);
    |sender: Send<'_, 'c>, data: BufferList<'c>, from: &RemoteRegion| sender.read(data, from, 0);
    |sender: Send<'_, 'c>, old: Buffer<'c>, at: &RemoteRegion| sender.fetch_and_add(old, at, 1, 0);
    |sender: Send<'_, 'c, XrcSend>, old: Sge, at: &RemoteRegion| sender.to(1).compare_and_swap(old, at, 1, 2, 0);
    |sender: Send<'_, 'c, Datagram>, data: Inline<'_>, to: &Destination| sender.send_to(data, to, 0);
    |sender: Send<'_, 'c>, window: &mut Window<'c, S>, data: Buffer<'c>, grant: Grant|
        (sender.bind(window, data, grant, 0), sender.unbind(window, 0));
    |sender: Send<'_, 'c>, region: &mut FastRegion<'c, S>|
        (sender.fast_register(region, 0), sender.invalidate(region, 0));

    |queues: &mut Queues<'c, S>, qp: QpId, into: BufferList<'c>| queues.receiver(qp).map(|mut to| to.receive(into, 0));
    |queues: &mut Queues<'c, S>, qp: QpId, into: Buffer<'c>|
        queues.inline_receiver(qp).map(|mut to| to.receive(into, 0));
    |queues: &mut Queues<'c, S>, srq: Srq, into: &[Sge]| queues.shared_receiver(srq).map(|mut to| to.receive(into, 0));

    |queues: &mut Queues<'c, S>, cq: Cq| queues.poll(cq);
    |queues: &mut Queues<'c, S>, cq: Cq, timeout: Duration| queues.wait(cq, timeout);
    |queues: &mut Queues<'c, S>, cq: Cq, arm: Arm, timeout: Duration|
        (queues.arm(cq, arm), queues.next_notification(timeout));

    |pd: &Pd<'c, S>, config: &RxConfig, cache: &mut PoolCache<'c>| RxGroup::new(pd, config, cache);
    |pd: &Pd<'c, S>, config: &TxConfig| TxQueue::<S>::new(pd, config);
    |rx: &mut RxQueue<'c, S>, cache: &mut PoolCache<'c>, frames: Burst<'_, 'c>| rx.rx_burst(cache, frames);
    |tx: &mut TxQueue<'c, S>, cache: &mut PoolCache<'c>, frames: Burst<'_, 'c>| tx.tx_burst(cache, frames);

    |slots: &'c mut [ListSlot], buffer: Buffer<'c>| BufferList::new(slots).map(|mut list| list.push(buffer));
    |list: &mut BufferList<'c>| list.drain().next();
    |end: &mut Completion<'c>| (end.take_buffer(), end.take_list());
    |end: &Completion<'c>| (end.done(), end.immediate(), end.invalidated_key(), end.source(), end.timestamp());
}
