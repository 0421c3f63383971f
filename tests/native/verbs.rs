//! The verbs that need a second card, a second file, unwinding, or more traffic than a conformance case has.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use mlx4::{
    BufferList, Cq, Datagram, Done, ListSlot, PostError, Qp, QpConfig, QpLimits, QueueSlot, Queues,
    Sharing, SrqConfig, Transport, XrcSend,
};
use mlx4_sim::{Config, Options, SimCard};
use uverbs::{Access, Attachment, ConnectOptions, Endpoint, Errno, Error, EventKind, Gid};

use crate::rig::{Context, File, context, memory_held, open, small};

const PATIENCE: Duration = Duration::from_secs(1);

struct Host<'c, 'f> {
    queues: Queues<'c, File<'f>>,
    pd: mlx4::Pd<'c, File<'f>>,
    cq: Cq,
}

impl<'c, 'f> Host<'c, 'f> {
    fn new(context: &'c Context<'f>) -> Self {
        let slots = Vec::from_iter((0..256).map(|_| QueueSlot::new())).leak();
        let mut queues = Queues::new(context, slots).unwrap();
        Self { cq: queues.create_cq(511).unwrap(), queues, pd: context.create_pd().unwrap() }
    }

    fn qp<T: Transport>(&mut self, config: QpConfig) -> Qp<T> {
        self.queues.create_qp_of(&self.pd, self.cq, &config).unwrap()
    }

    fn loopback(&mut self, limits: QpLimits) -> Qp {
        let qp = self.qp(QpConfig { limits, ..QpConfig::default() });
        self.queues.connect(qp, &self.queues.endpoint(qp).unwrap()).unwrap();
        qp
    }

    fn done(&mut self) -> Result<Done, Error> {
        Ok(self.queues.wait(self.cq, PATIENCE)?.done()?)
    }
}

fn ipv4(last: u8) -> Gid {
    Gid(std::net::Ipv4Addr::new(192, 0, 2, last).to_ipv6_mapped().octets())
}

#[test]
fn counters_wrap_at_16_bits() {
    let card = open(&small());
    let context = context(&card);
    let mut host = Host::new(&context);
    let srq = host
        .queues
        .create_srq(&host.pd, host.cq, &SrqConfig { depth: 3, ..SrqConfig::default() })
        .unwrap();
    let limits = QpLimits { send_depth: 3, receive_depth: 3, ..QpLimits::default() };
    let config = QpConfig { limits, ..QpConfig::default() };
    let (own, shared): (Qp, Qp) =
        (host.qp(config), host.qp(QpConfig { shared_receives: Some(srq), ..config }));
    let queues = &mut host.queues;
    queues.connect(own, &queues.endpoint(shared).unwrap()).unwrap();
    queues.connect(shared, &queues.endpoint(own).unwrap()).unwrap();
    for first in (0..(1 << 16) + 9).step_by(3) {
        for id in first..first + 3 {
            queues.receiver(own).unwrap().receive((), id).unwrap();
            queues.shared_receiver(srq).unwrap().receive((), id).unwrap();
        }
        for (qp, id) in
            [own, shared].into_iter().flat_map(|qp| (first..first + 3).map(move |id| (qp, id)))
        {
            queues.sender(qp).unwrap().send((), id).unwrap();
        }
        let mut next = [[first; 2]; 2];
        for _ in 0..12 {
            let completion = queues.wait(host.cq, PATIENCE).unwrap();
            let next = &mut next[usize::from(completion.qp() == own.id())]
                [usize::from(completion.is_receive())];
            assert_eq!((completion.id, completion.status()), (*next, Ok(())));
            *next += 1;
        }
    }
}

#[test]
fn roce_crosses_a_vlan_between_ip_addresses() {
    let cards =
        SimCard::pair_with(&Options { card: Config::default().ethernet(), ..small() }).unwrap();
    let contexts = cards.each_ref().map(context);
    let [mut near, mut far] = contexts.each_ref().map(Host::new);
    let mut sink = far.pd.allocate(64, Access::LOCAL_WRITE).unwrap();
    for (card, last) in cards.iter().zip(1..) {
        assert_eq!(
            [card.add_gid(1, ipv4(last), Some(7)), card.add_gid(1, ipv4(last), Some(7))],
            [Ok(1); 2]
        );
    }
    let config = QpConfig {
        attachment: Attachment { gid_index: 1, ..Attachment::default() },
        ..QpConfig::default()
    };
    let (from, to): (Qp, Qp) = (near.qp(config), far.qp(config));
    let (own, peer) = (near.queues.endpoint(from).unwrap(), far.queues.endpoint(to).unwrap());
    assert_eq!(peer.gid, ipv4(2));
    assert_eq!(near.queues.connect(from, &peer).unwrap_err().errno(), Some(Errno::EHOSTUNREACH));

    let macs = contexts.each_ref().map(|context| context.gid(1, 0).unwrap().mac().unwrap());
    cards[0].add_neighbour(ipv4(2), macs[1]).unwrap();
    cards[1].add_neighbour(ipv4(1), macs[0]).unwrap();
    let options = ConnectOptions { service_level: 5, ..ConnectOptions::default() };
    near.queues.connect_with(from, &peer, &options).unwrap();
    far.queues.connect(to, &own).unwrap();
    far.queues.receiver(to).unwrap().receive((), 0).unwrap();
    near.queues.sender(from).unwrap().send((), 0).unwrap();

    let (from, to): (Qp<Datagram>, Qp<Datagram>) = (near.qp(config), far.qp(config));
    let way = near.queues.destination(from, &far.queues.endpoint(to).unwrap(), &options).unwrap();
    far.queues.receiver(to).unwrap().receive(sink.buffer(0..64).unwrap(), 1).unwrap();
    near.queues.sender(from).unwrap().send_to((), &way, 0).unwrap();
    // Only a tagged frame has a priority to report.
    for _ in 0..2 {
        assert_eq!(far.queues.wait(far.cq, PATIENCE).unwrap().source().unwrap().service_level, 5);
    }
}

/// More groups than the card has hash values, so that chains grow and are cut at every place.
#[test]
fn colliding_groups_stay_apart() {
    let card = SimCard::open().unwrap();
    let context = context(&card);
    let mut host = Host::new(&context);
    let mut sink = host.pd.allocate(64, Access::LOCAL_WRITE).unwrap();
    let qp: Qp<Datagram> = host.qp(QpConfig::default());
    let group = |number: u8| Gid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, number]);
    (0..200).for_each(|number| host.queues.join(qp, group(number), 0xc001).unwrap());
    (0..200)
        .filter(|number| number % 3 != 0)
        .for_each(|number| host.queues.leave(qp, group(number)).unwrap());
    host.queues.receiver(qp).unwrap().receive(sink.buffer(0..64).unwrap(), 0).unwrap();
    for number in 0..200 {
        let everyone = Endpoint::group(group(number), 0xc001);
        let way = host.queues.destination(qp, &everyone, &ConnectOptions::default()).unwrap();
        host.queues.sender(qp).unwrap().send_to((), &way, 0).unwrap();
        let arrived =
            host.queues.completions(host.cq).unwrap().filter_map(|mut it| it.take_buffer()).last();
        assert_eq!(arrived.is_some(), number % 3 == 0, "group {number}");
        if let Some(buffer) = arrived {
            host.queues.receiver(qp).unwrap().receive(buffer, 0).unwrap();
        }
    }
}

#[test]
fn an_xrc_queue_pair_outlives_the_file_that_made_it() {
    let card = open(&small());
    let idle = memory_held(card.platform());
    {
        let staying = context(&card);
        let mut host = Host::new(&staying);
        let refusal = host.queues.open_xrc_domain(Sharing::Existing(5)).unwrap_err();
        assert_eq!(refusal.errno(), Some(Errno::EAGAIN));
        let domain = host.queues.open_xrc_domain(Sharing::New(5)).unwrap();
        let config = SrqConfig { depth: 1, pieces: 1, xrc_domain: Some(domain) };
        let srq = host.queues.create_srq(&host.pd, host.cq, &config).unwrap();
        let near: Qp<XrcSend> = host.qp(QpConfig::default());
        {
            let leaving = context(&card);
            let mut other = Host::new(&leaving);
            let same = other.queues.open_xrc_domain(Sharing::Existing(5)).unwrap();
            let far = other.queues.create_xrc_qp(same, &Attachment::default()).unwrap();
            let peer = other.queues.endpoint(far).unwrap();
            other.queues.connect(far, &host.queues.endpoint(near).unwrap()).unwrap();
            host.queues.connect(near, &peer).unwrap();
            host.queues.open_xrc_qp(domain, peer.qpn.get()).unwrap();
        }
        let number = host.queues.query_srq(srq).unwrap().number;
        host.queues.shared_receiver(srq).unwrap().receive((), 0).unwrap();
        host.queues.sender(near).unwrap().to(number).send((), 0).unwrap();
        assert_eq!([host.done(), host.done()], [Ok(Done::Received { len: 0 }), Ok(Done::Sent)]);
    }
    assert_eq!(memory_held(card.platform()), idle);
}

#[test]
fn a_removal_is_the_last_event() {
    let card = open(&small());
    let context = context(&card);
    while context.next_event(Duration::ZERO).unwrap().is_some() {}
    card.platform().model(|card| card.remove());
    assert_eq!(context.next_event(PATIENCE).unwrap().unwrap().kind, EventKind::DeviceFatal);
    assert_eq!(context.next_event(PATIENCE), Err(Error::DeviceGone));
}

#[test]
fn a_forgotten_inline_receiver_lets_no_plain_one_in() {
    let card = open(&small());
    let context = context(&card);
    let mut host = Host::new(&context);
    let mut region = host.pd.allocate(64, Access::LOCAL_WRITE).unwrap();
    let qp = host.loopback(QpLimits { inline_receive: 32, ..QpLimits::default() });
    let mut receiver = host.queues.inline_receiver(qp).unwrap();
    receiver.receive(region.buffer(0..64).unwrap(), 0).unwrap();
    std::mem::forget(receiver);
    let refusal = host.queues.receiver(qp).unwrap().receive((), 1).unwrap_err();
    assert_eq!(refusal.error, PostError::WrongReceiver);
}

fn unwinds(work: impl FnOnce()) {
    assert!(catch_unwind(AssertUnwindSafe(work)).is_err());
}

#[test]
fn a_list_whose_edit_unwound_is_refused() {
    let (card, mut room) = (open(&small()), [ListSlot::new()]);
    let context = context(&card);
    let mut host = Host::new(&context);
    let mut region = host.pd.allocate(2, Access::empty()).unwrap();
    let qp = host.loopback(QpLimits::default());
    let mut list = BufferList::of(&mut room, [region.buffer(0..1).unwrap()]);
    unwinds(|| {
        list.edit(|buffers| {
            buffers[0] = region.buffer(1..2).unwrap();
            resume_unwind(Box::new(()))
        })
    });
    let mut sender = host.queues.sender(qp).unwrap();
    let mut refusal = sender.send(list, 0).unwrap_err();
    assert_eq!(refusal.error, PostError::ForeignBuffer);
    refusal.value.edit(|_| ());
    sender.send(refusal.value, 0).unwrap();
}

#[test]
fn a_reset_that_unwound_takes_no_requests_and_can_be_repeated() {
    let card = open(&small());
    let context = context(&card);
    let mut host = Host::new(&context);
    let qp = host.loopback(QpLimits::default());
    (0..2).for_each(|id| host.queues.receiver(qp).unwrap().receive((), id).unwrap());
    unwinds(|| _ = host.queues.reset(qp, |_| resume_unwind(Box::new(()))));
    let refusal = host.queues.sender(qp).unwrap().send((), 0).unwrap_err();
    assert_eq!(refusal.error, PostError::NotConnected);
    let mut left = Vec::new();
    host.queues.reset(qp, |completion| left.push(completion.id)).unwrap();
    assert_eq!(left, [1]);
}
