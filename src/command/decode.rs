//! Reads either framing back into one typed [`Call`], for backends that answer commands themselves.
//!
//! The frame is untrusted: a malformed one gets the errno that Linux gives it. Only its pointers are
//! believed, since a library cannot probe an address as the kernel does.

use core::marker::PhantomData;
use core::{ptr, slice};

use zerocopy::{FromBytes, Immutable, IntoBytes, Unalign};

use super::{QUERY_MR_OUTPUTS, Reply, Request, Shape, Verb};
use crate::Errno;
use crate::abi::{self, Attribute, DriverId, ExtendedHeader, IoctlHeader, WriteHeader};

/// The kernel refuses a longer `ioctl` frame.
const MAX_IOCTL_LEN: usize = 4096;

/// A decoded command.
#[derive(Debug)]
pub struct Call<'a> {
    /// The provider-neutral request.
    pub request: Request,
    /// What follows a request that goes on with a list.
    pub tail: &'a [u8],
    private: &'a [u8],
    /// The neutral reply is scattered over these, in order.
    reply: [Output<'a>; 4],
    private_reply: Output<'a>,
}

impl Call<'_> {
    /// The provider-private request.
    ///
    /// # Errors
    ///
    /// `EFAULT` if the caller sent less than a `T`.
    pub fn private_request<T: FromBytes>(&self) -> Result<T, Errno> {
        T::read_from_prefix(self.private).map(|(request, _)| request).map_err(|_| Errno::EFAULT)
    }

    /// Sends the provider-neutral reply.
    pub fn reply<T: IntoBytes + Immutable>(&self, reply: &T) {
        self.reply.iter().fold(reply.as_bytes(), |rest, output| output.fill(rest));
    }

    /// Sends as much of the provider-private reply as the caller has room for.
    pub fn reply_private<T: IntoBytes + Immutable>(&self, reply: &T) {
        self.private_reply.fill(reply.as_bytes());
    }

    /// Lets `change` at each of the reply buffers in turn, the private one last.
    ///
    /// # Safety
    ///
    /// They are initialised, and nothing else refers to them meanwhile.
    pub(crate) unsafe fn visit_replies(&self, mut change: impl FnMut(&mut [u8])) {
        for output in self.reply.iter().chain([&self.private_reply]).filter(|out| out.len != 0) {
            // SAFETY: the caller's contract, and that of `Output::new`.
            change(unsafe { slice::from_raw_parts_mut(output.start, output.len) });
        }
    }

    /// The provider-neutral reply that a backend has sent.
    ///
    /// # Safety
    ///
    /// As for [`visit_replies`](Self::visit_replies).
    pub(crate) unsafe fn sent_reply(&self) -> Reply {
        Reply::read(self.request.verb(), &|reply| {
            let mut rest = reply.iter_mut();
            // SAFETY: the caller's contract.
            unsafe {
                self.visit_replies(|part| {
                    part.iter().zip(&mut rest).for_each(|(from, to)| *to = *from);
                });
            }
        })
    }
}

/// Decodes what was passed to [`Syscalls::write`](crate::sys::Syscalls::write).
///
/// # Errors
///
/// What Linux answers to such a frame.
///
/// # Safety
///
/// Each pointer in `frame` is null, or valid for its length for as long as the result lives.
pub unsafe fn write(frame: &[u8]) -> Result<Call<'_>, Errno> {
    let (header, body) = WriteHeader::read_from_prefix(frame).map_err(|_| Errno::EINVAL)?;
    let (verb, shape) = look_up(header.command)?;
    let (in_words, out_words) = (usize::from(header.in_words), usize::from(header.out_words));

    let (inputs, address, reply_len, private_reply_len) = if shape.is_extended() {
        let (extension, body) =
            ExtendedHeader::read_from_prefix(body).map_err(|_| Errno::EINVAL)?;
        let private_reply_len = usize::from(extension.provider_out_words) * 8;
        if (in_words + usize::from(extension.provider_in_words)) * 8 != body.len()
            || extension.cmd_hdr_reserved != 0
            || (extension.response == 0) != (out_words + private_reply_len == 0)
        {
            return Err(Errno::EINVAL);
        }
        (body.split_at_checked(in_words * 8), extension.response, out_words * 8, private_reply_len)
    } else {
        if in_words * 4 != frame.len() {
            return Err(Errno::EINVAL);
        }
        let address = u64::read_from_prefix(body).map_or(0, |(address, _)| address);
        let room = if shape.reply_len == 0 { 0 } else { out_words * 4 };
        let (request_len, reply_len) = if shape.has_private {
            (shape.pointer_len() + shape.request_len, room.min(shape.reply_len))
        } else {
            (body.len(), room)
        };
        (body.split_at_checked(request_len), address, reply_len, room - reply_len)
    };

    let (neutral, private) = inputs.ok_or(Errno::ENOSPC)?;
    let (request, tail) = parse(verb, shape, neutral, reply_len)?;
    // SAFETY: the caller vouches for the pointer, and the private reply follows the neutral one.
    let (reply, private_reply) = unsafe {
        let private_address = address.wrapping_add(reply_len as u64);
        (Output::new(address, reply_len)?, Output::new(private_address, private_reply_len)?)
    };
    let reply = [reply, Output::NONE, Output::NONE, Output::NONE];
    Ok(Call { request, tail, private, reply, private_reply })
}

/// Decodes what was passed to [`Syscalls::ioctl`](crate::sys::Syscalls::ioctl) on a file of `driver`.
///
/// # Errors
///
/// What Linux answers to such a frame. A method other than `INVOKE_WRITE` and `QUERY_MR` gets
/// `EPROTONOSUPPORT`, on which libibverbs falls back to the former.
///
/// # Safety
///
/// As for [`write`](fn@write).
pub unsafe fn ioctl(frame: &[u8], driver: DriverId) -> Result<Call<'_>, Errno> {
    let (header, body) = IoctlHeader::read_from_prefix(frame).map_err(|_| Errno::EFAULT)?;
    let (len, count) = (usize::from(header.length), usize::from(header.num_attrs));
    if len > MAX_IOCTL_LEN || len != size_of::<IoctlHeader>() + count * size_of::<Attribute>() {
        return Err(Errno::EINVAL);
    }
    if header.reserved1 != 0 || header.reserved2 != 0 {
        return Err(Errno::EPROTONOSUPPORT);
    }
    if header.driver_id != driver.0 {
        return Err(Errno::EINVAL);
    }
    let (attributes, _) = <[Unalign<Attribute>]>::ref_from_prefix_with_elems(body, count)
        .map_err(|_| Errno::EFAULT)?;
    // SAFETY: the caller's contract.
    unsafe {
        match (header.object_id, header.method_id) {
            (abi::OBJECT_DEVICE, abi::METHOD_INVOKE_WRITE) => invoke_write(attributes),
            (abi::OBJECT_MR, abi::METHOD_QUERY_MR) => query_mr(attributes),
            _ => Err(Errno::EPROTONOSUPPORT),
        }
    }
}

/// # Safety
///
/// As for [`write`](fn@write).
unsafe fn invoke_write(attributes: &[Unalign<Attribute>]) -> Result<Call<'_>, Errno> {
    use abi::{ATTR_CORE_IN, ATTR_CORE_OUT, ATTR_UHW_IN, ATTR_UHW_OUT, ATTR_WRITE_CMD};
    let [number, neutral, reply, private, private_reply] = select(
        attributes,
        [ATTR_WRITE_CMD, ATTR_CORE_IN, ATTR_CORE_OUT, ATTR_UHW_IN, ATTR_UHW_OUT],
    )?;
    let number = required(number, size_of::<u64>())?.data;
    if neutral.is_some_and(|neutral| usize::from(neutral.get().len) < size_of::<u32>()) {
        return Err(Errno::EINVAL);
    }
    let (verb, shape) = look_up(u32::try_from(number).map_err(|_| Errno::EINVAL)?)?;
    // SAFETY: the caller vouches for the pointers.
    unsafe {
        let reply = output(reply)?;
        let (request, tail) = parse(verb, shape, input(neutral)?, reply.len)?;
        Ok(Call {
            request,
            tail,
            private: input(private)?,
            reply: [reply, Output::NONE, Output::NONE, Output::NONE],
            private_reply: output(private_reply)?,
        })
    }
}

/// # Safety
///
/// As for [`write`](fn@write).
unsafe fn query_mr(attributes: &[Unalign<Attribute>]) -> Result<Call<'_>, Errno> {
    let [lkey, rkey, length, iova] = QUERY_MR_OUTPUTS.map(|(id, _)| id);
    let [handle, fields @ ..] =
        select(attributes, [abi::ATTR_QUERY_MR_HANDLE, lkey, rkey, length, iova])?;
    let mr_handle = u32::try_from(required(handle, 0)?.data).map_err(|_| Errno::EINVAL)?;
    let mut reply = [Output::NONE; 4];
    for ((slot, field), (id, len)) in reply.iter_mut().zip(fields).zip(QUERY_MR_OUTPUTS) {
        if field.is_some() || id != iova {
            // SAFETY: the caller vouches for the pointer.
            *slot = unsafe { Output::new(required(field, len)?.data, len) }?;
        }
    }
    Ok(Call {
        request: Request::QueryMr { mr_handle },
        tail: &[],
        private: &[],
        reply,
        private_reply: Output::NONE,
    })
}

fn look_up(number: u32) -> Result<(Verb, Shape), Errno> {
    if number & !(abi::COMMAND_FLAG_EXTENDED | abi::COMMAND_MASK) != 0 {
        return Err(Errno::EINVAL);
    }
    let mut known = Verb::NUMBERED.iter().filter_map(|&verb| Some((verb, verb.shape()?)));
    known.find(|(_, shape)| shape.number == number).ok_or(Errno::EOPNOTSUPP)
}

fn parse(
    verb: Verb,
    shape: Shape,
    neutral: &[u8],
    reply_room: usize,
) -> Result<(Request, &[u8]), Errno> {
    let fields = neutral.get(shape.pointer_len()..).filter(|_| reply_room >= shape.reply_len);
    let (known, tail) = fields
        .and_then(|fields| fields.split_at_checked(shape.request_len))
        .ok_or(Errno::ENOSPC)?;
    // In any other command, those are the fields of a newer kernel.
    if !verb.has_tail() && tail.iter().any(|&byte| byte != 0) {
        return Err(Errno::EOPNOTSUPP);
    }
    Ok((Request::parse(verb, known).ok_or(Errno::ENOSPC)?, tail))
}

type Found<'a> = Option<&'a Unalign<Attribute>>;

/// Finds each of a method's attributes.
fn select(attributes: &[Unalign<Attribute>], ids: [u16; 5]) -> Result<[Found<'_>; 5], Errno> {
    let mut found = [None; 5];
    for stored in attributes {
        let attribute = stored.get();
        match found.iter_mut().zip(ids).find(|(_, id)| *id == attribute.attr_id) {
            Some((slot @ None, _)) if attribute.attr_data == 0 => *slot = Some(stored),
            Some(_) => return Err(Errno::EINVAL),
            None if attribute.flags & abi::ATTR_F_MANDATORY == 0 => {}
            None => return Err(Errno::EPROTONOSUPPORT),
        }
    }
    Ok(found)
}

fn required(found: Found<'_>, len: usize) -> Result<Attribute, Errno> {
    found
        .map(Unalign::get)
        .filter(|attribute| usize::from(attribute.len) == len)
        .ok_or(Errno::EINVAL)
}

/// # Safety
///
/// The attribute's pointer, if it has one, is null or valid for its length during `'a`.
unsafe fn input(found: Found<'_>) -> Result<&[u8], Errno> {
    let Some(stored) = found else { return Ok(&[]) };
    let (len, address) = (usize::from(stored.get().len), stored.get().data as usize);
    let inline = stored.as_bytes().get(core::mem::offset_of!(Attribute, data)..);
    match inline.and_then(|data| data.get(..len)) {
        Some(bytes) => Ok(bytes),
        None if address == 0 => Err(Errno::EFAULT),
        // SAFETY: the caller's contract.
        None => Ok(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(address), len) }),
    }
}

/// # Safety
///
/// As for [`input`].
unsafe fn output(found: Found<'_>) -> Result<Output<'_>, Errno> {
    let attribute = found.map(Unalign::get).unwrap_or_default();
    // SAFETY: the caller's contract.
    unsafe { Output::new(attribute.data, attribute.len.into()) }
}

/// A caller's buffer. Not a slice, since buffers may overlap or be uninitialised.
#[derive(Clone, Copy, Debug)]
struct Output<'a> {
    start: *mut u8,
    len: usize,
    call: PhantomData<&'a ()>,
}

impl Output<'_> {
    const NONE: Self = Self { start: ptr::dangling_mut(), len: 0, call: PhantomData };

    /// # Safety
    ///
    /// `address` is null, or valid for writes of `len` bytes while the result lives.
    unsafe fn new(address: u64, len: usize) -> Result<Self, Errno> {
        match (address, len) {
            (_, 0) => Ok(Self::NONE),
            (0, _) => Err(Errno::EFAULT),
            _ => Ok(Self {
                start: ptr::with_exposed_provenance_mut(address as usize),
                len,
                ..Self::NONE
            }),
        }
    }

    /// Fills the buffer from `bytes`, then with zeros, and returns the bytes that did not fit.
    fn fill<'b>(&self, bytes: &'b [u8]) -> &'b [u8] {
        let (head, rest) = bytes.split_at_checked(self.len).unwrap_or((bytes, &[]));
        // Some CPUs take a slow path when `memset` is given a dangling pointer, even for no bytes.
        if self.len == 0 {
            return rest;
        }
        // SAFETY: the contract of `new`; `head` is no longer than the buffer.
        unsafe {
            self.start.copy_from(head.as_ptr(), head.len());
            self.start.add(head.len()).write_bytes(0, self.len - head.len());
        }
        rest
    }
}
