//! Where a program keeps the memory of its requests, by id.
//!
//! In the safe API a post takes a [`Buffer`] away and its completion hands it back. In the raw layer
//! an [`Sge`] is a plain value, as it is in C.

use std::array;

use mlx4::{Buffer, BufferList, Completion, ListSlot, Pieces, Sge};

use super::plan::MAX_REQUESTS;

pub(crate) trait Pool<'c>: Send {
    type Data<'p>: Pieces<'c>
    where
        Self: 'p;

    /// Each request gets the next `pieces` of `buffers`.
    fn new(buffers: Vec<Buffer<'c>>, pieces: usize) -> Self;

    fn take(&mut self, id: usize) -> Option<Self::Data<'_>>;

    #[inline(always)]
    fn put_back(&mut self, _: Completion<'c>) {}
}

/// Names a kind of pool, whatever context its buffers are of.
pub(super) trait Family {
    type Pool<'c>: Pool<'c>;
}

/// One buffer for each request.
pub(crate) struct Buffers<'c>([Option<Buffer<'c>>; MAX_REQUESTS]);

impl Family for Buffers<'_> {
    type Pool<'c> = Buffers<'c>;
}

impl<'c> Pool<'c> for Buffers<'c> {
    type Data<'p>
        = Buffer<'c>
    where
        'c: 'p;

    fn new(buffers: Vec<Buffer<'c>>, _: usize) -> Self {
        let mut buffers = buffers.into_iter();
        Self(array::from_fn(|_| buffers.next()))
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<Buffer<'c>> {
        self.0[id].take()
    }

    #[inline(always)]
    fn put_back(&mut self, mut completion: Completion<'c>) {
        if let Some(buffer) = completion.take_buffer() {
            self.0[completion.id as usize] = Some(buffer);
        }
    }
}

/// A list of buffers for each request.
pub(super) struct BufferLists<'c>([Option<BufferList<'c>>; MAX_REQUESTS]);

impl Family for BufferLists<'_> {
    type Pool<'c> = BufferLists<'c>;
}

impl<'c> Pool<'c> for BufferLists<'c> {
    type Data<'p>
        = BufferList<'c>
    where
        'c: 'p;

    fn new(buffers: Vec<Buffer<'c>>, pieces: usize) -> Self {
        let slots = buffers.iter().map(|_| ListSlot::new()).collect::<Vec<_>>().leak();
        let (mut slots, mut buffers) = (slots.chunks_mut(pieces), buffers.into_iter());
        Self(array::from_fn(|_| {
            let mut list = BufferList::new(slots.next()?).ok()?;
            buffers.by_ref().take(pieces).try_for_each(|buffer| list.push(buffer)).ok()?;
            Some(list)
        }))
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<Self::Data<'_>> {
        self.0[id].take()
    }

    #[inline(always)]
    fn put_back(&mut self, mut completion: Completion<'c>) {
        if let Some(list) = completion.take_list() {
            self.0[completion.id as usize] = Some(list);
        }
    }
}

/// A list for each request, which is filled just before it and emptied by its completion.
pub(super) struct FreshLists<'c> {
    lists: BufferLists<'c>,
    buffers: Vec<Option<Buffer<'c>>>,
}

impl Family for FreshLists<'_> {
    type Pool<'c> = FreshLists<'c>;
}

impl<'c> Pool<'c> for FreshLists<'c> {
    type Data<'p>
        = BufferList<'c>
    where
        'c: 'p;

    fn new(buffers: Vec<Buffer<'c>>, pieces: usize) -> Self {
        let mut lists = BufferLists::new(buffers, pieces);
        let buffers = lists.0.iter_mut().flatten().flat_map(BufferList::drain).map(Some).collect();
        Self { lists, buffers }
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<BufferList<'c>> {
        let mut list = self.lists.take(id)?;
        for buffer in &mut self.buffers[id * list.capacity()..][..list.capacity()] {
            list.push(buffer.take()?).ok()?;
        }
        Some(list)
    }

    #[inline(always)]
    fn put_back(&mut self, mut completion: Completion<'c>) {
        let id = completion.id as usize;
        if let Some(mut list) = completion.take_list() {
            let places = &mut self.buffers[id * list.capacity()..][..list.len()];
            let mut buffers = list.drain();
            places.iter_mut().for_each(|place| *place = buffers.next());
            drop(buffers);
            self.lists.0[id] = Some(list);
        }
    }
}

#[inline(always)]
fn sge(buffer: &Buffer<'_>) -> Sge {
    // SAFETY: nothing touches the bytes, and the region outlives the queues.
    unsafe { Sge::new(buffer.iova(), buffer.len() as u32, buffer.lkey()) }
}

/// One range for each request.
pub(super) struct Sges([Sge; MAX_REQUESTS]);

impl Family for Sges {
    type Pool<'c> = Self;
}

impl<'c> Pool<'c> for Sges {
    type Data<'p> = Sge;

    fn new(buffers: Vec<Buffer<'c>>, _: usize) -> Self {
        Self(array::from_fn(|id| sge(&buffers[id % buffers.len()])))
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<Sge> {
        Some(self.0[id])
    }
}

/// A list of ranges for each request.
pub(super) struct SgeLists {
    all: Vec<Sge>,
    pieces: usize,
}

impl Family for SgeLists {
    type Pool<'c> = Self;
}

impl<'c> Pool<'c> for SgeLists {
    type Data<'p> = &'p [Sge];

    fn new(buffers: Vec<Buffer<'c>>, pieces: usize) -> Self {
        Self { all: buffers.iter().map(sge).collect(), pieces }
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<&[Sge]> {
        self.all.get(id * self.pieces..(id + 1) * self.pieces)
    }
}

/// One list, which is filled from a request's buffers just before it.
pub(super) struct FreshSges<'c> {
    buffers: Vec<Buffer<'c>>,
    list: Vec<Sge>,
}

impl Family for FreshSges<'_> {
    type Pool<'c> = FreshSges<'c>;
}

impl<'c> Pool<'c> for FreshSges<'c> {
    type Data<'p>
        = &'p [Sge]
    where
        'c: 'p;

    fn new(buffers: Vec<Buffer<'c>>, pieces: usize) -> Self {
        Self { list: vec![sge(&buffers[0]); pieces], buffers }
    }

    #[inline(always)]
    fn take(&mut self, id: usize) -> Option<&[Sge]> {
        let buffers = self.buffers.get(id * self.list.len()..)?;
        self.list.iter_mut().zip(buffers).for_each(|(entry, buffer)| *entry = sge(buffer));
        Some(&self.list)
    }
}
