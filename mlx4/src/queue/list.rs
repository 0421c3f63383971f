//! Several buffers that make one request.

use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::ops::Deref;
use core::ptr::NonNull;
use core::{fmt, slice};

use uverbs::{Buffer, Error, Rejected};

use super::Sge;
use super::payload::Rights;

/// Room for one buffer of a [`BufferList`].
#[repr(C)]
pub struct ListSlot(MaybeUninit<Sge>, MaybeUninit<Buffer<'static>>);

impl ListSlot {
    /// An empty slot.
    pub const fn new() -> Self {
        Self(MaybeUninit::uninit(), MaybeUninit::uninit())
    }
}

impl Default for ListSlot {
    fn default() -> Self {
        Self::new()
    }
}

/// The buffers of one request, in order: a gather list to send, or a scatter list to fill.
///
/// It is posted whole, and comes back whole from [`take_list`](super::Completion::take_list). Its
/// buffers stay in the slots meanwhile, so a long list costs little more to post than a short one.
///
/// ```
/// # use mlx4::*;
/// # let card = mlx4_sim::SimCard::open()?;
/// # let mut slots = [const { Slot::new() }; 8];
/// # let mut queue_slots = [const { QueueSlot::new() }; 2];
/// let mut room = [const { ListSlot::new() }; 2]; // declared before the queues
/// # let context = Context::open(card.file()?, &mut slots)?;
/// # let pd = context.create_pd()?;
/// # let mut region = pd.allocate(4096, Access::empty())?;
/// # let target = pd.allocate(4096, Access::READ_WRITE)?;
/// # let mut queues = Queues::new(&context, &mut queue_slots)?;
/// # let cq = queues.create_cq(128)?;
/// # let qp = queues.create_qp(&pd, cq, &QpConfig::default())?;
/// # queues.connect(qp, &queues.endpoint(qp)?)?;
/// let mut list = BufferList::of(&mut room, [region.buffer(0..16)?, region.buffer(1024..2048)?]);
/// list.edit(|buffers| buffers[0].set(b"header"))?;
/// queues.sender(qp)?.write(list, &target.remote(), 7)?;
///
/// let list = queues.wait(cq, core::time::Duration::from_secs(1))?.take_list().unwrap();
/// assert_eq!((list.len(), list[1].len()), (2, 1024));
/// # Ok::<(), Error>(())
/// ```
pub struct BufferList<'c> {
    /// The slots, used as two arrays: what the card is told of each buffer, and then the buffers.
    sges: NonNull<Sge>,
    /// The context that all the buffers are of, or zero.
    context: usize,
    tally: Tally,
    owned: PhantomData<(&'c mut [ListSlot], Buffer<'c>)>,
}

/// A list's counts in one word, so that it moves in three and a buffer is counted by one addition.
/// From the low end: a byte each for its buffers, its slots and the buffers that the card may not
/// write, and then the bytes that count. No count can reach the next.
#[derive(Clone, Copy)]
struct Tally(u64);

impl Tally {
    #[inline(always)]
    fn empty(slots: usize) -> Self {
        Self((slots as u64) << 8)
    }

    #[inline(always)]
    fn count(&mut self, bytes: usize, is_writable: bool) {
        self.0 += 1 | u64::from(!is_writable) << 16 | (bytes as u64) << 24;
    }

    #[inline(always)]
    fn buffers(self) -> usize {
        (self.0 as u8).into()
    }

    #[inline(always)]
    fn slots(self) -> usize {
        ((self.0 >> 8) as u8).into()
    }

    #[inline(always)]
    fn is_writable(self) -> bool {
        (self.0 >> 16) as u8 == 0
    }

    #[inline(always)]
    fn bytes(self) -> u64 {
        self.0 >> 24
    }
}

// SAFETY: it stands for an exclusive reference to slots, and for the buffers in them.
unsafe impl Send for BufferList<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for BufferList<'_> {}

impl<'c> BufferList<'c> {
    /// The most slots that a list can have. A queue takes fewer pieces: see [`QpLimits`](super::QpLimits).
    pub const MAX_SLOTS: usize = u8::MAX as usize;

    /// An empty list, with room for a buffer in each of `slots`.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] above [`MAX_SLOTS`](Self::MAX_SLOTS).
    #[inline]
    pub fn new(slots: &'c mut [ListSlot]) -> Result<Self, Error> {
        Error::check_limit("the length of a list", slots.len() as u64, Self::MAX_SLOTS as u64)?;
        Ok(Self::over(slots))
    }

    /// A full list of these buffers.
    #[inline]
    pub fn of<const N: usize>(slots: &'c mut [ListSlot; N], buffers: [Buffer<'c>; N]) -> Self {
        const { assert!(N <= Self::MAX_SLOTS, "a list has at most 255 slots") };
        let mut list = Self::over(slots);
        // SAFETY: there is a slot for each.
        buffers.into_iter().for_each(|buffer| unsafe { list.append(buffer) });
        list
    }

    #[inline(always)]
    fn over(slots: &'c mut [ListSlot]) -> Self {
        let (tally, sges) = (Tally::empty(slots.len()), NonNull::from(slots).cast());
        Self { sges, context: 0, tally, owned: PhantomData }
    }

    /// How many buffers it has room for.
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.tally.slots()
    }

    /// Adds a buffer at the end.
    ///
    /// # Errors
    ///
    /// [`Error::TableFull`] if no slot is left.
    #[inline(always)]
    pub fn push(&mut self, buffer: Buffer<'c>) -> Result<(), Rejected<Buffer<'c>>> {
        if self.len() == self.capacity() {
            let error = Error::TableFull { capacity: self.capacity() };
            return Err(Rejected { error, value: buffer });
        }
        // SAFETY: a slot is left.
        unsafe { self.append(buffer) };
        Ok(())
    }

    /// # Safety
    ///
    /// A slot is left.
    #[inline(always)]
    unsafe fn append(&mut self, buffer: Buffer<'c>) {
        // SAFETY: the caller's contract, and the slot counts from now on.
        unsafe {
            let slot = self.buffers().add(self.len());
            self.count(&buffer);
            slot.write(buffer);
        }
    }

    /// Takes all the buffers out, in order. Those that are not asked for are dropped.
    #[inline(always)]
    pub fn drain(&mut self) -> impl ExactSizeIterator<Item = Buffer<'c>> {
        let len = self.forget_all();
        // SAFETY: that many are initialised, and the list no longer counts them.
        Drain(unsafe { slice::from_raw_parts(self.buffers().as_ptr(), len) }.iter())
    }

    /// Lets `change` write the buffers, set their lengths or exchange them.
    ///
    /// If it unwinds, queues refuse the list as [foreign](uverbs::PostError::ForeignBuffer) until it is
    /// edited again or drained.
    #[inline]
    pub fn edit<T>(&mut self, change: impl FnOnce(&mut [Buffer<'c>]) -> T) -> T {
        // What was formatted may name buffers that `change` takes away.
        self.context = 0;
        // SAFETY: the list is borrowed exclusively, and `count` writes only the other array.
        unsafe {
            let buffers = slice::from_raw_parts_mut(self.buffers().as_ptr(), self.tally.buffers());
            let result = change(buffers);
            self.forget_all();
            buffers.iter().for_each(|buffer| self.count(buffer));
            result
        }
    }

    #[inline(always)]
    fn buffers(&self) -> NonNull<Buffer<'c>> {
        // SAFETY: a slot has the size of an element of each array, and both are aligned as it is.
        unsafe { self.sges.add(self.capacity()).cast() }
    }

    /// Stops counting the buffers, and returns how many there were.
    #[inline(always)]
    fn forget_all(&mut self) -> usize {
        let len = self.len();
        self.tally = Tally::empty(self.capacity());
        len
    }

    /// Counts `buffer` as the next, and formats it for the card.
    ///
    /// # Safety
    ///
    /// A slot is left, and the caller has `buffer` in it before the list is used again.
    #[inline(always)]
    unsafe fn count(&mut self, buffer: &Buffer<'_>) {
        let (nth, Rights { context, is_writable }) = (self.len(), Rights::of(buffer));
        if context != self.context {
            core::hint::cold_path();
            self.context = if nth == 0 { context } else { 0 };
        }
        self.tally.count(buffer.len(), is_writable);
        // SAFETY: the caller's contract.
        unsafe { self.sges.add(nth).write(Sge::data_of(buffer)) };
    }

    /// What may be done with all of its buffers, and how many of their bytes count, unless it is empty.
    #[inline(always)]
    pub(super) fn summary(&self) -> Option<(Rights, u64)> {
        let rights = Rights { context: self.context, is_writable: self.tally.is_writable() };
        (!self.is_empty()).then_some((rights, self.tally.bytes()))
    }

    #[inline(always)]
    pub(super) fn sges(&self) -> &[Sge] {
        // SAFETY: each buffer was counted.
        unsafe { slice::from_raw_parts(self.sges.as_ptr(), self.tally.buffers()) }
    }
}

impl<'c> Deref for BufferList<'c> {
    type Target = [Buffer<'c>];

    #[inline(always)]
    fn deref(&self) -> &[Buffer<'c>] {
        // SAFETY: that many are initialised.
        unsafe { slice::from_raw_parts(self.buffers().as_ptr(), self.tally.buffers()) }
    }
}

impl Drop for BufferList<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: that many are initialised, and this is their last use.
        unsafe { drop_buffers(self.buffers(), self.tally.buffers()) };
    }
}

/// Takes values, so that a list can stay in registers.
///
/// # Safety
///
/// As for [`NonNull::drop_in_place`], of `len` buffers.
#[cold]
#[inline(never)]
unsafe fn drop_buffers(first: NonNull<Buffer<'_>>, len: usize) {
    // SAFETY: the caller's contract.
    unsafe { NonNull::slice_from_raw_parts(first, len).drop_in_place() };
}

impl fmt::Debug for BufferList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

/// Owns the buffers that it has not reached yet.
struct Drain<'l, 'c>(slice::Iter<'l, Buffer<'c>>);

impl<'c> Iterator for Drain<'_, 'c> {
    type Item = Buffer<'c>;

    #[inline(always)]
    fn next(&mut self) -> Option<Buffer<'c>> {
        // SAFETY: each is reached once.
        self.0.next().map(|buffer| unsafe { core::ptr::read(buffer) })
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl ExactSizeIterator for Drain<'_, '_> {}

impl Drop for Drain<'_, '_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.for_each(drop);
    }
}
