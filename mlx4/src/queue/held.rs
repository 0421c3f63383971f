//! What a queue keeps while the card has a request: nothing, a buffer or a list.

use core::marker::PhantomData;
use core::mem::{self, ManuallyDrop, MaybeUninit};

use uverbs::Buffer;

use super::BufferList;

/// An `Option<Buffer>` or a `BufferList`, as plain words.
pub(super) type Words = [MaybeUninit<usize>; 3];

/// It is not an enum, so that dropping it is one test and one call. Anything longer is not inlined
/// where a caller unwinds, and the whole of each completion would then live in memory.
#[allow(unreachable_pub, reason = "it appears in public traits, but must not be nameable")]
pub struct Held<'c> {
    words: Words,
    is_list: bool,
    owned: PhantomData<BufferList<'c>>,
}

impl<'c> Held<'c> {
    #[inline(always)]
    pub(super) fn buffer(buffer: Option<Buffer<'c>>) -> Self {
        // SAFETY: any bytes are valid words, and these are a buffer's.
        unsafe { Self::from_parts(mem::transmute::<Option<Buffer<'c>>, Words>(buffer), false) }
    }

    #[inline(always)]
    pub(super) fn list(list: BufferList<'c>) -> Self {
        // SAFETY: any bytes are valid words, and these are a list's.
        unsafe { Self::from_parts(mem::transmute::<BufferList<'c>, Words>(list), true) }
    }

    /// # Safety
    ///
    /// They are from [`into_parts`](Self::into_parts) with the same `'c`, and are used once.
    #[inline(always)]
    pub(super) unsafe fn from_parts(words: Words, is_list: bool) -> Self {
        Self { words, is_list, owned: PhantomData }
    }

    #[inline(always)]
    pub(super) fn into_parts(self) -> (Words, bool) {
        let this = ManuallyDrop::new(self);
        (this.words, this.is_list)
    }

    #[inline(always)]
    pub(super) fn is_list(&self) -> bool {
        self.is_list
    }

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        // SAFETY: unless they are a list's, the words are an optional buffer's.
        !self.is_list && unsafe { &*self.words.as_ptr().cast::<Option<Buffer<'c>>>() }.is_none()
    }

    #[inline(always)]
    pub(super) fn as_buffer(&mut self) -> Option<&mut Option<Buffer<'c>>> {
        // SAFETY: as in `is_empty`.
        (!self.is_list).then(|| unsafe { &mut *self.words.as_mut_ptr().cast() })
    }

    #[inline(always)]
    pub(super) fn take_list(&mut self) -> Option<BufferList<'c>> {
        if !self.is_list {
            return None;
        }
        let (words, _) = mem::replace(self, Self::buffer(None)).into_parts();
        // SAFETY: they are a list's, and are this value's no more.
        Some(unsafe { mem::transmute::<Words, BufferList<'c>>(words) })
    }
}

impl Drop for Held<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        if !self.is_empty() {
            let [first, second, third] = self.words;
            // SAFETY: this is their last use.
            unsafe { drop_parts(first, second, third, self.is_list) };
        }
    }
}

/// # Safety
///
/// As for [`Held::from_parts`].
#[cold]
#[inline(never)]
unsafe fn drop_parts(
    first: MaybeUninit<usize>,
    second: MaybeUninit<usize>,
    third: MaybeUninit<usize>,
    is_list: bool,
) {
    // SAFETY: the caller's contract.
    let mut held = ManuallyDrop::new(unsafe { Held::from_parts([first, second, third], is_list) });
    drop((held.as_buffer().map(Option::take), held.take_list()));
}
