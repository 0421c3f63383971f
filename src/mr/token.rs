//! What an importer needs to know, as plain data.

use core::fmt;

use zerocopy::big_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::export::{Marker, Place};
use super::extent::Keys;
use crate::command::Plain;
use crate::{Access, Error};

/// Names the format and its version.
const MAGIC: [u8; 4] = *b"UVX1";

const CRC: crc::Crc<u32, crc::NoTable> = crc::Crc::<u32, crc::NoTable>::new(&crc::CRC_32_ISCSI);

/// Describes an exported region. It goes to the importer along with the context's descriptor, and
/// means nothing without it.
#[derive(Clone, Copy, PartialEq, Eq, IntoBytes, Immutable)]
#[repr(C)]
pub struct Token {
    pub(super) body: Body,
    checksum: U32,
}

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Body {
    magic: [u8; 4],
    pub(super) context_marker: Marker,
    pub(super) export_marker: Marker,
    pub(super) pd_handle: U32,
    mr_handle: U32,
    lkey: U32,
    rkey: U32,
    access: U32,
    iova: U64,
    len: U64,
    pub(super) place: Place,
    /// The kernel tells these only to whoever creates the object.
    pub(super) context_response: Carried<32>,
    pub(super) pd_response: Carried<16>,
}

impl Body {
    pub(super) fn new(
        markers: [Marker; 2],
        keys: &Keys,
        place: Place,
        pd_handle: u32,
        context: &impl Plain,
        pd: &impl Plain,
    ) -> Self {
        let [context_marker, export_marker] = markers;
        Self {
            magic: MAGIC,
            context_marker,
            export_marker,
            pd_handle: pd_handle.into(),
            mr_handle: keys.handle.into(),
            lkey: keys.lkey.into(),
            rkey: keys.rkey.into(),
            access: keys.access.bits().into(),
            iova: keys.iova.into(),
            len: keys.len.into(),
            place,
            context_response: Carried::pack(context),
            pd_response: Carried::pack(pd),
        }
    }

    pub(super) fn keys(&self) -> Keys {
        Keys {
            handle: self.mr_handle.get(),
            lkey: self.lkey.get(),
            rkey: self.rkey.get(),
            iova: self.iova.get(),
            len: self.len.get(),
            access: Access::from_bits_truncate(self.access.get()),
        }
    }

    pub(super) fn seal(self) -> Token {
        Token { body: self, checksum: CRC.checksum(self.as_bytes()).into() }
    }
}

impl Token {
    /// The size of a token in bytes.
    pub const LEN: usize = size_of::<Self>();

    /// The token, to send.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self)
    }

    /// Reads a token that was sent.
    ///
    /// # Errors
    ///
    /// [`Error::DamagedToken`] if the length, the version or the checksum is wrong.
    ///
    /// # Safety
    ///
    /// The bytes come from [`to_bytes`](Self::to_bytes), changed by accident at most. Whoever forges
    /// a token can aim the card at regions that were never exported.
    pub unsafe fn from_bytes(bytes: &[u8]) -> Result<Self, Error> {
        let token = Body::read_from_prefix(bytes).ok().map(|(body, _)| body.seal());
        token
            .filter(|token| token.body.magic == MAGIC && token.as_bytes() == bytes)
            .ok_or(Error::DamagedToken)
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Token").field(&self.body.keys()).finish()
    }
}

/// A provider's private reply, padded to `N` bytes.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(super) struct Carried<const N: usize>([u8; N]);

impl<const N: usize> Carried<N> {
    fn pack<T: Plain>(value: &T) -> Self {
        const { assert!(size_of::<T>() <= N, "the provider's reply does not fit in a token") };
        let mut bytes = [0; N];
        bytes.iter_mut().zip(value.as_bytes()).for_each(|(to, from)| *to = *from);
        Self(bytes)
    }

    pub(super) fn unpack<T: Plain>(&self) -> Result<T, Error> {
        T::read_from_prefix(&self.0).map(|(value, _)| value).map_err(|_| Error::DamagedToken)
    }
}
