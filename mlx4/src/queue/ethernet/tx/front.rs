//! Emptying part of a vector in one pass.

use core::slice;

use heapless::vec::VecView;

/// Takes from the front of a vector, and moves the rest up when it is dropped.
pub(super) struct Front<'a, T> {
    vector: &'a mut VecView<T>,
    start: *mut T,
    /// The elements that are left. The vector counts none meanwhile.
    next: *mut T,
    left: usize,
}

impl<'a, T> Front<'a, T> {
    #[inline(always)]
    pub(super) fn new(vector: &'a mut VecView<T>) -> Self {
        let left = vector.len();
        // SAFETY: a vector can always forget its elements.
        unsafe { vector.set_len(0) };
        let start = vector.as_mut_ptr();
        Self { vector, start, next: start, left }
    }

    #[inline(always)]
    pub(super) fn rest(&self) -> &[T] {
        // SAFETY: those elements were not taken.
        unsafe { slice::from_raw_parts(self.next, self.left) }
    }

    /// # Safety
    ///
    /// An element is left.
    #[inline(always)]
    pub(super) unsafe fn take(&mut self) -> T {
        // SAFETY: the caller's contract, and the element is no longer counted.
        unsafe {
            let element = self.next.read();
            (self.next, self.left) = (self.next.add(1), self.left - 1);
            element
        }
    }
}

impl<T> Drop for Front<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.left != 0 {
            // SAFETY: they move within the vector, over elements that were taken.
            unsafe {
                self.start.copy_from(self.next, self.left);
                self.vector.set_len(self.left);
            }
        }
    }
}
