//! Reading the segments of a send WQE.

use mlx4::hw::U32;
use mlx4::hw::cqe::Syndrome;
use mlx4::hw::mpt::MptFlags;
use mlx4::hw::qp::Service;
use mlx4::hw::wqe::{
    CHUNK, ControlSegment, DataSegment, InlineHeader, LocalInvalidateSegment, SIZE_UNIT, SendOpcode,
};
use zerocopy::FromBytes;

use super::Card;
use super::binding::Invalidator;
use super::keys::{Accessor, Extent, Span};
use super::send_queue::Fetched;
use crate::{Host, Violation};

/// The range that an entry of a gather or scatter list names.
#[inline]
pub(crate) fn span_of(segment: &DataSegment) -> Span {
    let length = match segment.byte_count.get() {
        0 => 1 << 31,
        length => length.into(),
    };
    Span { key: segment.key.get(), address: segment.address.get(), length }
}

/// A cursor over a send WQE.
pub(crate) struct Segments<'a> {
    pub(crate) wqe: &'a [u8],
    position: usize,
}

impl<'a> Segments<'a> {
    #[inline]
    pub(crate) fn after_control(wqe: &'a [u8]) -> Self {
        Self { wqe, position: size_of::<ControlSegment>() }
    }

    #[inline]
    fn peek<T: FromBytes>(&self) -> Result<T, Syndrome> {
        let rest = self.wqe.get(self.position..).ok_or(Syndrome::LocalQpOperation)?;
        Ok(T::read_from_prefix(rest).map_err(|_| Syndrome::LocalQpOperation)?.0)
    }

    #[inline]
    pub(crate) fn take<T: FromBytes>(&mut self) -> Result<T, Syndrome> {
        let segment = self.peek()?;
        self.position += size_of::<T>();
        Ok(segment)
    }

    /// Takes `length` bytes of data, and the padding after them.
    #[inline]
    pub(crate) fn take_inline(&mut self, length: usize) -> Result<Extent, Syndrome> {
        let start = self.position;
        if start + length > self.wqe.len() {
            return Err(Syndrome::LocalQpOperation);
        }
        self.position = (start + length).next_multiple_of(SIZE_UNIT);
        Ok(Extent { address: start as u64, length, inline: true })
    }
}

impl<H: Host> Card<H> {
    /// Appends the WQE's remaining segments to `extents`, and returns their length.
    #[inline]
    pub(crate) fn resolve_data(
        &mut self,
        work: &Fetched,
        segments: &mut Segments,
        right: MptFlags,
        limit: u64,
        extents: &mut Vec<Extent>,
    ) -> Result<u32, Syndrome> {
        let accessor = Accessor::of(&work.qp);
        let mut total = 0;
        let mut count = |length| {
            total += length;
            if total <= limit { Ok(()) } else { Err(Syndrome::LocalLength) }
        };
        while segments.position < segments.wqe.len() {
            if segments.peek::<U32>()?.get() & InlineHeader::INLINE == 0 {
                let span = span_of(&segments.take()?);
                count(span.length)?;
                self.translate(accessor, span, right, extents)
                    .map_err(|_| Syndrome::LocalProtection)?;
                continue;
            }
            let length = segments.take::<InlineHeader>()?.byte_count.get() & !InlineHeader::INLINE;
            let extent = segments.take_inline(length as usize)?;
            if extent.address as usize % CHUNK + extent.length > CHUNK {
                self.bus.flag(Violation::InlineCrossesChunk { qpn: work.qpn(), index: work.index });
            }
            count(length.into())?;
            match (length, right) {
                // This is how a list spells an empty entry.
                (0, _) => {}
                (_, MptFlags::LOCAL_READ) => extents.push(extent),
                _ => return Err(Syndrome::LocalQpOperation),
            }
        }
        Ok(total as u32)
    }

    /// Carries out a WQE that changes a key.
    pub(crate) fn change_key(
        &mut self,
        work: &Fetched,
        opcode: SendOpcode,
        segments: &mut Segments,
    ) -> Result<(), Syndrome> {
        let accessor = Accessor::of(&work.qp);
        match opcode {
            _ if matches!(work.service, Service::Ud | Service::Raw) => {
                return Err(Syndrome::LocalQpOperation);
            }
            SendOpcode::Bind => self.bind(accessor, &segments.take()?),
            SendOpcode::FastRegister if work.qp.fast_register() => {
                self.fast_register(accessor, &segments.take()?)
            }
            SendOpcode::LocalInvalidate => {
                let key = segments.take::<LocalInvalidateSegment>()?.key.get();
                self.invalidate(accessor, key, Invalidator::Local)
            }
            _ => return Err(Syndrome::LocalQpOperation),
        }
        .map_err(|_| Syndrome::WindowBind)
    }
}
