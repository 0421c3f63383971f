//! Frames a command and sends it through the seam.

use heapless::Vec;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, transmute};

use super::{Command, Plain, QUERY_MR_OUTPUTS, QueryMrReply, Shape, Verb};
use crate::abi::{self, Attribute, ExtendedHeader, GetContext, IoctlHeader, WriteHeader};
use crate::sys::Syscalls;
use crate::{Errno, Error, Fault};

/// Room for the longest request that goes on with a list.
const TAILED_CAPACITY: usize = 512;

/// The most attributes that any of our methods has.
const MAX_ATTRIBUTES: usize = 5;

/// What goes ahead of a request in `write` framing, at the end of room for the longest such thing.
type Lead = [u8; size_of::<WriteHeader>() + size_of::<ExtendedHeader>()];

/// An open file, and the framing that it understands.
pub(crate) struct Channel<S> {
    backend: S,
    framing: Framing,
    process: u64,
}

#[derive(Clone, Copy)]
enum Framing {
    /// Preferred: Linux refuses `write` from every process but the one that opened the file.
    Ioctl,
    Write,
}

/// Two values with no padding between them.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Packed<A, B>(A, B);

impl<S: Syscalls> Channel<S> {
    pub(crate) fn new(backend: S) -> Self {
        Self { process: backend.process(), backend, framing: Framing::Ioctl }
    }

    pub(crate) fn backend(&self) -> &S {
        &self.backend
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.backend.process() != self.process
    }

    /// Runs the file's first command, which also shows which framing it has.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute).
    pub(crate) unsafe fn get_context<R: Plain>(
        &mut self,
        private: &impl Plain,
    ) -> Result<(abi::GetContextReply, R), Error> {
        // SAFETY: the caller's contract.
        let get = |channel: &Self| unsafe { channel.execute(&GetContext {}, private) };
        get(self).or_else(|error| {
            if !matches!(error.errno(), Some(Errno::ENOTTY | Errno::EPROTONOSUPPORT)) {
                return Err(error);
            }
            self.framing = Framing::Write;
            get(self)
        })
    }

    /// # Safety
    ///
    /// `private` and `R` are as large as what the driver copies, and the command's effects are the
    /// caller's to allow.
    #[inline]
    pub(crate) unsafe fn execute<C: Command, R: Plain>(
        &self,
        request: &C,
        private: &impl Plain,
    ) -> Result<(C::Reply, R), Error> {
        const { assert!(size_of::<R>().is_multiple_of(4), "private data is counted in words") };
        // With `write` framing the private reply starts right at the end of the neutral one.
        let mut replies = Packed::<C::Reply, R>::new_zeroed();
        let message = Message::new::<C>(0, size_of_val(private), replies.as_mut_bytes());
        let frame = Packed(message.lead(), Packed(*request, *private));
        // SAFETY: the message is that of the frame, and `replies` lives; the rest is the caller's contract.
        self.run(C::VERB, || unsafe { self.submit(message, frame.as_bytes()) })?;
        Ok((replies.0, replies.1))
    }

    /// # Safety
    ///
    /// As for [`execute`](Self::execute); the command has no private data.
    pub(crate) unsafe fn execute_with_tail<C: Command>(
        &self,
        request: &C,
        tail: &[u8],
    ) -> Result<C::Reply, Error> {
        const { assert!(C::VERB.has_tail()) };
        let mut reply = C::Reply::new_zeroed();
        let message = Message::new::<C>(tail.len(), 0, reply.as_mut_bytes());
        self.run(C::VERB, || {
            let mut frame = Vec::<u8, TAILED_CAPACITY>::new();
            for part in [&message.lead(), request.as_bytes(), tail] {
                frame.extend_from_slice(part).map_err(|_| Errno::E2BIG)?;
            }
            // SAFETY: as in `execute`.
            unsafe { self.submit(message, &frame) }
        })?;
        Ok(reply)
    }

    pub(crate) fn query_mr(&self, handle: u32) -> Result<QueryMrReply, Error> {
        let mut reply = QueryMrReply::default();
        let mut field = reply.as_mut_bytes().as_mut_ptr().expose_provenance() as u64;
        let [lkey, rkey, length, iova] = QUERY_MR_OUTPUTS.map(|(id, len)| {
            field += len as u64;
            buffer(id, len, field - len as u64)
        });
        let handle = Some(attribute(abi::ATTR_QUERY_MR_HANDLE, 0, handle.into()));
        // SAFETY: the outputs are the fields of `reply`, and a query changes nothing.
        self.run(Verb::QueryMr, || unsafe {
            self.ioctl(abi::OBJECT_MR, abi::METHOD_QUERY_MR, [handle, lkey, rkey, length, iova])
        })?;
        Ok(reply)
    }

    #[inline]
    fn run(&self, verb: Verb, call: impl FnOnce() -> Result<(), Fault>) -> Result<(), Error> {
        // The kernel would let a child change its parent's objects through `ioctl`.
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        call().map_err(|fault| Error::Command { verb, fault })
    }

    /// Inlined, since nearly all of either framing is constant for a given command.
    ///
    /// # Safety
    ///
    /// As for [`execute`](Self::execute). `frame` is the message's lead, request and private data,
    /// and the buffer for its replies lives.
    #[inline(always)]
    unsafe fn submit(&self, message: Message, frame: &[u8]) -> Result<(), Fault> {
        let last = |len: usize| frame.get(size_of::<Lead>() - len..).ok_or(Errno::EINVAL);
        // SAFETY: either framing points only into `frame` and at the replies.
        unsafe {
            match self.framing {
                Framing::Write => self.backend.write(last(message.lead_len())?),
                Framing::Ioctl => {
                    let attributes = message.attributes(last(message.shape.pointer_len())?)?;
                    self.ioctl(abi::OBJECT_DEVICE, abi::METHOD_INVOKE_WRITE, attributes)
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Syscalls::ioctl`].
    #[inline(always)]
    unsafe fn ioctl(&self, object: u16, method: u16, attributes: Attributes) -> Result<(), Fault> {
        let (mut present, mut count) = ([Attribute::default(); MAX_ATTRIBUTES], 0);
        for attribute in attributes {
            if let (Some(place), Some(attribute)) = (present.get_mut(count), attribute) {
                (*place, count) = (attribute, count + 1);
            }
        }
        let len = size_of::<IoctlHeader>() + count * size_of::<Attribute>();
        let header = IoctlHeader {
            length: len as u16,
            object_id: object,
            method_id: method,
            num_attrs: count as u16,
            driver_id: self.backend.driver().id.0,
            ..IoctlHeader::default()
        };
        let mut frame = Packed(header, present);
        // SAFETY: the caller's contract.
        unsafe { self.backend.ioctl(frame.as_mut_bytes().get_mut(..len).ok_or(Errno::E2BIG)?) }
    }
}

type Attributes = [Option<Attribute>; MAX_ATTRIBUTES];

/// The sizes of one command's parts, and where its replies go.
#[derive(Clone, Copy)]
struct Message {
    shape: Shape,
    /// With its tail.
    request_len: usize,
    private_len: usize,
    reply_address: u64,
    private_reply_len: usize,
}

impl Message {
    #[inline(always)]
    fn new<C: Command>(tail_len: usize, private_len: usize, replies: &mut [u8]) -> Self {
        let shape = const { C::VERB.shape().unwrap() };
        Self {
            shape,
            request_len: shape.request_len + tail_len,
            private_len,
            reply_address: replies.as_mut_ptr().expose_provenance() as u64,
            private_reply_len: replies.len().saturating_sub(shape.reply_len),
        }
    }

    /// How much of its [`Lead`] is used.
    #[inline(always)]
    fn lead_len(self) -> usize {
        let extension = if self.shape.is_extended() { size_of::<ExtendedHeader>() } else { 0 };
        size_of::<WriteHeader>() + extension + self.shape.pointer_len()
    }

    #[inline(always)]
    fn lead(self) -> Lead {
        let Shape { number: command, reply_len, .. } = self.shape;
        let replies_len = reply_len + self.private_reply_len;
        if self.shape.is_extended() {
            let (in_words, out_words) = (words(self.request_len, 8), words(reply_len, 8));
            let extension = ExtendedHeader {
                response: if replies_len == 0 { 0 } else { self.reply_address },
                provider_in_words: words(self.private_len, 8),
                provider_out_words: words(self.private_reply_len, 8),
                cmd_hdr_reserved: 0,
            };
            return transmute!(Packed(WriteHeader { command, in_words, out_words }, extension));
        }
        let in_words = words(self.lead_len() + self.request_len + self.private_len, 4);
        let header = WriteHeader { command, in_words, out_words: words(replies_len, 4) };
        match self.shape.pointer_len() {
            0 => transmute!(Packed([0_u64; 2], header)),
            _ => transmute!(Packed(0_u64, Packed(header, self.reply_address))),
        }
    }

    /// `inputs` is the reply pointer if the request has one, the request, and the private data.
    #[inline(always)]
    fn attributes(self, inputs: &[u8]) -> Result<Attributes, Errno> {
        let neutral_len = self.shape.pointer_len() + self.request_len;
        let (neutral, private) = inputs.split_at_checked(neutral_len).ok_or(Errno::EINVAL)?;
        let private_reply = self.reply_address + self.shape.reply_len as u64;
        Ok([
            input(abi::ATTR_WRITE_CMD, u64::from(self.shape.number).as_bytes()),
            input(abi::ATTR_CORE_IN, neutral),
            buffer(abi::ATTR_CORE_OUT, self.shape.reply_len, self.reply_address),
            input(abi::ATTR_UHW_IN, private),
            buffer(abi::ATTR_UHW_OUT, self.private_reply_len, private_reply),
        ])
    }
}

#[inline]
fn words(bytes: usize, word: usize) -> u16 {
    (bytes / word) as u16
}

#[inline]
fn attribute(attr_id: u16, len: usize, data: u64) -> Attribute {
    Attribute { attr_id, len: len as u16, flags: abi::ATTR_F_MANDATORY, attr_data: 0, data }
}

/// An empty buffer is left out.
#[inline]
fn buffer(id: u16, len: usize, data: u64) -> Option<Attribute> {
    (len != 0).then(|| attribute(id, len, data))
}

/// The kernel reads an input of up to 8 bytes from the attribute itself, not through a pointer.
#[inline]
fn input(id: u16, bytes: &[u8]) -> Option<Attribute> {
    let mut data = 0_u64;
    match data.as_mut_bytes().get_mut(..bytes.len()) {
        Some(inline) => inline.copy_from_slice(bytes),
        None => data = bytes.as_ptr().expose_provenance() as u64,
    }
    buffer(id, bytes.len(), data)
}
