//! A second process that uses the first one's region, through queues of its own.

use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixStream;

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use uverbs::linux::{AsFd, BorrowedFd, Linux, OwnedFd};
use uverbs::{Access, Allocation, Contiguity, Endpoint, Error, Token};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::card::{CARD, Context, Loopback, PATIENCE, Pd, Side, open, queues, slots};
use crate::os::{Child, Footprint, HUGE_PAGE, PAGE};

/// One end of a socket between two processes.
pub(crate) struct Peer(UnixStream);

impl Peer {
    pub(crate) fn pair() -> [Self; 2] {
        <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            Self(socket)
        })
    }

    fn exchange<T: FromBytes + IntoBytes + Immutable>(&self, mut value: T) -> T {
        (&self.0).write_all(value.as_bytes()).unwrap();
        (&self.0).read_exact(value.as_mut_bytes()).unwrap();
        value
    }

    pub(crate) fn meet(&self) {
        self.exchange(0_u8);
    }

    fn send_context(&self, context: &Context, token: &Token) {
        self.send_file(context.backend().as_fd(), token);
    }

    pub(crate) fn send_file(&self, file: BorrowedFd<'_>, token: &Token) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, file) = (SendAncillaryBuffer::new(&mut space), [file]);
        assert!(control.push(SendAncillaryMessage::ScmRights(&file)));
        net::sendmsg(&self.0, &[IoSlice::new(&token.to_bytes())], &mut control, SendFlags::empty())
            .unwrap();
    }

    pub(crate) fn receive_context(&self) -> (OwnedFd, Token) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, mut bytes) = (RecvAncillaryBuffer::new(&mut space), [0; Token::LEN]);
        net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        )
        .unwrap();
        let Some(RecvAncillaryMessage::ScmRights(mut files)) = control.drain().next() else {
            panic!("no descriptor came");
        };
        // SAFETY: the exporter made these bytes.
        let token = unsafe { Token::from_bytes(&bytes) }.unwrap();
        (files.next().unwrap(), token)
    }
}

pub(crate) fn import(file: OwnedFd, token: &Token) -> Context {
    Context::import(Linux::from_fd(file).unwrap(), token, slots()).unwrap()
}

/// Several connections to the peer. After a fork both sides find the same addresses free, so some of
/// these pages of doorbell records would coincide if they were mapped in the ordinary way.
fn connect<'c>(pd: &Pd<'c>, peer: &Peer) -> [Side<'c>; 6] {
    [(); 6]
        .map(|()| queues(pd.context()))
        .map(|queues| Side::new(queues, pd).connect(|own: Endpoint| peer.exchange(own)))
}

/// The exporter's half. The two sides post different numbers of receives, so that a card which took
/// one's doorbell record for the other's would miss some.
fn serve(pd: &Pd<'_>, peer: &Peer) {
    let mut own = pd.allocate(PAGE, Access::LOCAL_WRITE).unwrap();
    for mut side in connect(pd, peer) {
        side.receive(own.buffer(0..8).unwrap());
        peer.meet();
        let mut message = side.wait().take_buffer().unwrap();
        assert_eq!(message.bytes().unwrap(), b"exported");
        for reply in [b"answer 1", b"answer 2"] {
            message.set(reply).unwrap();
            side.send(message);
            let mut completion = side.wait();
            completion.status().unwrap();
            message = completion.take_buffer().unwrap();
        }
        peer.meet();
    }
}

/// The importer's half: sends the start of the region, and receives into the rest of it.
fn use_region(context: &Context, token: &Token, peer: &Peer) {
    let mut region = context.import_region(token).unwrap();
    for mut side in connect(region.pd(), peer) {
        assert!(!side.queues.has_blueflame());
        let [source, first, second] = [0, 8, 16].map(|at| region.buffer(at..at + 8).unwrap());
        side.receive(first);
        side.receive(second);
        peer.meet();
        side.send(source);
        (0..3).for_each(|_| side.wait().status().unwrap());
        peer.meet();
    }
}

/// Exports a region, has `start_importer` pass it on, and checks what the importer made of it.
fn export_to(peer: &Peer, start_importer: impl FnOnce(&Context, &Token) -> Child) {
    let context = open();
    let pd = context.create_pd().unwrap();
    let mut region = pd.allocate(PAGE, Access::READ_WRITE).unwrap();
    region.write(0, b"exported").unwrap();
    let importer = start_importer(&context, &region.export().unwrap());
    serve(&pd, peer);
    importer.join();
    assert_eq!(Loopback::new(&pd).read(region.remote(), 24), b"exportedanswer 1answer 2");
}

#[test]
#[ignore = "needs the guest"]
fn a_forked_child_imports() {
    let [exporter, importer] = Peer::pair();
    export_to(&exporter, |context, token| {
        Child::fork(|| {
            let file = context.backend().as_fd().try_clone_to_owned().unwrap();
            use_region(&import(file, token), token, &importer);
        })
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_process_that_is_sent_the_descriptor_imports() {
    let [exporter, importer] = Peer::pair();
    let child = Child::fork(|| {
        let (file, token) = importer.receive_context();
        let other_file = Context::import(Linux::open(CARD).unwrap(), &token, slots());
        assert_eq!(other_file.err(), Some(Error::OtherContext));
        use_region(&import(file, &token), &token, &importer);
    });
    export_to(&exporter, |context, token| {
        exporter.send_context(context, token);
        child
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_region_outlives_its_exporter_until_the_last_close() {
    drop(open());
    let ([exporter, importer], before) = (Peer::pair(), Footprint::now());
    Child::fork(|| {
        let (context, huge) = (open(), Allocation::new(HUGE_PAGE).contiguous(Contiguity::OneBlock));
        let mut region = context.create_pd().unwrap().allocate(huge, Access::READ_WRITE).unwrap();
        region.write(0, b"legacy").unwrap();
        exporter.send_context(&context, &region.export().unwrap());
    })
    .join();

    let (file, token) = importer.receive_context();
    let context = import(file, &token);
    let region = context.import_region(&token).unwrap();
    let mut link = Loopback::new(region.pd());
    link.write(region.remote().at(6).unwrap(), b" lives");
    assert_eq!(link.read(region.remote(), 12), b"legacy lives");
    drop((link, region));
    drop(context);
    assert_eq!(Footprint::now(), before);
}
