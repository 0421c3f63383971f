//! Frames a command and sends it through the seam.

use heapless::Vec;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Command, Plain, QUERY_MR_OUTPUTS, QueryMrReply, Shape, Verb};
use crate::abi::{self, Attribute, ExtendedHeader, GetContext, IoctlHeader, WriteHeader};
use crate::sys::Syscalls;
use crate::{Errno, Error, Fault};

/// Room for the longest request with its headers and private data.
const FRAME_CAPACITY: usize = 512;

/// The most attributes that any of our methods has.
const MAX_ATTRIBUTES: usize = 5;

type Frame = Vec<u8, FRAME_CAPACITY>;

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

/// With `write` framing the private reply starts right at the end of the neutral one.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
struct Replies<N, P>(N, P);

impl<S: Syscalls> Channel<S> {
    pub(crate) fn new(backend: S) -> Self {
        Self { process: backend.process(), backend, framing: Framing::Ioctl }
    }

    pub(crate) fn backend(&self) -> &S {
        &self.backend
    }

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
        private: &[u8],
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
    pub(crate) unsafe fn execute<C: Command, R: Plain>(
        &self,
        request: &C,
        private: &[u8],
    ) -> Result<(C::Reply, R), Error> {
        const { assert!(size_of::<R>().is_multiple_of(4), "private data is counted in words") };
        let shape = const { C::VERB.shape().unwrap() };
        let mut replies = Replies::<C::Reply, R>::new_zeroed();
        // SAFETY: the caller's contract.
        unsafe {
            self.submit(C::VERB, shape, request.as_bytes(), private, replies.as_mut_bytes())
        }?;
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
        let mut frame = Frame::new();
        let request = concatenate(&mut frame, [request.as_bytes(), tail])
            .map_err(|errno| Error::Command { verb: C::VERB, fault: errno.into() })?;
        let (shape, mut reply) = (const { C::VERB.shape().unwrap() }, C::Reply::new_zeroed());
        // SAFETY: the caller's contract.
        unsafe { self.submit(C::VERB, shape, request, &[], reply.as_mut_bytes()) }.map(|()| reply)
    }

    pub(crate) fn query_mr(&self, handle: u32) -> Result<QueryMrReply, Error> {
        let mut reply = QueryMrReply::default();
        let mut field = reply.as_mut_bytes().as_mut_ptr().expose_provenance() as u64;
        let [lkey, rkey, length, iova] = QUERY_MR_OUTPUTS.map(|(id, len)| {
            field += len as u64;
            attribute(id, len, field - len as u64)
        });
        let handle = attribute(abi::ATTR_QUERY_MR_HANDLE, 0, handle.into());
        // SAFETY: the outputs are the fields of `reply`, and a query changes nothing.
        self.run(Verb::QueryMr, || unsafe {
            self.ioctl(abi::OBJECT_MR, abi::METHOD_QUERY_MR, &[handle, lkey, rkey, length, iova])
        })?;
        Ok(reply)
    }

    fn run(&self, verb: Verb, call: impl FnOnce() -> Result<(), Fault>) -> Result<(), Error> {
        // The kernel would let a child change its parent's objects through `ioctl`.
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        call().map_err(|fault| Error::Command { verb, fault })
    }

    /// # Safety
    ///
    /// As for [`execute`](Self::execute); `replies` holds the neutral reply, then the private one.
    #[inline]
    unsafe fn submit(
        &self,
        verb: Verb,
        shape: Shape,
        request: &[u8],
        private: &[u8],
        replies: &mut [u8],
    ) -> Result<(), Error> {
        let message = Message {
            shape,
            request,
            private,
            reply_address: replies.as_mut_ptr().expose_provenance() as u64,
            private_reply_len: replies.len().saturating_sub(shape.reply_len),
        };
        let frame = &mut Frame::new();
        self.run(verb, || match self.framing {
            // SAFETY: the frame points only at `replies`; the rest is the caller's contract.
            Framing::Write => unsafe { self.backend.write(message.write_frame(frame)?) },
            // SAFETY: the attributes point only at `neutral`, `private` and `replies`.
            Framing::Ioctl => unsafe {
                let neutral = concatenate(frame, [message.pointer(), message.request])?;
                let attributes = message.attributes(neutral);
                self.ioctl(abi::OBJECT_DEVICE, abi::METHOD_INVOKE_WRITE, &attributes)
            },
        })
    }

    /// # Safety
    ///
    /// As for [`Syscalls::ioctl`].
    unsafe fn ioctl(
        &self,
        object: u16,
        method: u16,
        attributes: &[Attribute],
    ) -> Result<(), Fault> {
        let header = IoctlHeader {
            length: (size_of::<IoctlHeader>() + size_of_val(attributes)) as u16,
            object_id: object,
            method_id: method,
            num_attrs: attributes.len() as u16,
            driver_id: self.backend.driver().id.0,
            ..IoctlHeader::default()
        };
        let frame = &mut Frame::new();
        let frame = concatenate(frame, [header.as_bytes(), attributes.as_bytes()])?;
        // SAFETY: the caller's contract.
        unsafe { self.backend.ioctl(frame) }
    }
}

/// One command, ready for either framing.
struct Message<'a> {
    shape: Shape,
    request: &'a [u8],
    private: &'a [u8],
    reply_address: u64,
    private_reply_len: usize,
}

impl Message<'_> {
    /// The reply pointer, if the kernel declares one ahead of the request.
    #[inline]
    fn pointer(&self) -> &[u8] {
        self.reply_address.as_bytes().get(..self.shape.pointer_len()).unwrap_or_default()
    }

    #[inline]
    fn write_frame<'f>(&self, frame: &'f mut Frame) -> Result<&'f mut [u8], Errno> {
        let (pointer, request) = (self.pointer(), self.request);
        let Shape { number: command, reply_len, .. } = self.shape;
        let replies_len = reply_len + self.private_reply_len;
        if !self.shape.is_extended() {
            let len = size_of::<WriteHeader>() + pointer.len() + request.len() + self.private.len();
            let header =
                WriteHeader { command, in_words: words(len, 4), out_words: words(replies_len, 4) };
            return concatenate(frame, [header.as_bytes(), pointer, request, self.private]);
        }
        let header = WriteHeader {
            command,
            in_words: words(request.len(), 8),
            out_words: words(reply_len, 8),
        };
        let extension = ExtendedHeader {
            response: if replies_len == 0 { 0 } else { self.reply_address },
            provider_in_words: words(self.private.len(), 8),
            provider_out_words: words(self.private_reply_len, 8),
            cmd_hdr_reserved: 0,
        };
        concatenate(frame, [header.as_bytes(), extension.as_bytes(), request, self.private])
    }

    fn attributes(&self, neutral: &[u8]) -> Vec<Attribute, MAX_ATTRIBUTES> {
        let private_reply = self.reply_address + self.shape.reply_len as u64;
        let mut attributes = Vec::from_array([
            input(abi::ATTR_WRITE_CMD, u64::from(self.shape.number).as_bytes()),
            input(abi::ATTR_CORE_IN, neutral),
            attribute(abi::ATTR_CORE_OUT, self.shape.reply_len, self.reply_address),
            input(abi::ATTR_UHW_IN, self.private),
            attribute(abi::ATTR_UHW_OUT, self.private_reply_len, private_reply),
        ]);
        attributes.retain(|attribute| attribute.len != 0);
        attributes
    }
}

fn words(bytes: usize, word: usize) -> u16 {
    (bytes / word) as u16
}

/// Fills the caller's frame, since returning one would copy all of its capacity.
#[inline]
fn concatenate<'f, const N: usize>(
    frame: &'f mut Frame,
    parts: [&[u8]; N],
) -> Result<&'f mut [u8], Errno> {
    for part in parts {
        frame.extend_from_slice(part).map_err(|_| Errno::E2BIG)?;
    }
    Ok(frame)
}

fn attribute(attr_id: u16, len: usize, data: u64) -> Attribute {
    Attribute { attr_id, len: len as u16, flags: abi::ATTR_F_MANDATORY, attr_data: 0, data }
}

/// The kernel reads an input of up to 8 bytes from the attribute itself, not through a pointer.
fn input(id: u16, bytes: &[u8]) -> Attribute {
    let mut data = 0_u64;
    match data.as_mut_bytes().get_mut(..bytes.len()) {
        Some(inline) => inline.copy_from_slice(bytes),
        None => data = bytes.as_ptr().expose_provenance() as u64,
    }
    attribute(id, bytes.len(), data)
}
