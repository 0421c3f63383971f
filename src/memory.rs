//! Memory that can be registered.

use core::fmt;
use core::ops::Range;
use core::ptr::NonNull;

use crate::sys::{ForkMark, PageRequest, Pages, Syscalls};
use crate::table::Owner;
use crate::{Context, Error, Provider};

/// Bytes that are not registered, and that are sure to stay where they are while they are.
///
/// It is made from `&'static mut [u8]`, from `&'static [u8]` (read-only), by
/// [`Context::allocate`], or from a pointer. Registration takes it, and deregistration hands it
/// back. Only bytes qualify, since the device may write any pattern:
///
/// ```compile_fail,E0277
/// fn flags(flags: &'static mut [bool]) -> uverbs::Memory<'static> {
///     flags.into()
/// }
/// ```
///
/// A borrow does not qualify, since forgetting the region would end it with the device still at work:
///
/// ```compile_fail,E0521
/// fn borrowed(bytes: &mut Vec<u8>) {
///     let _ = uverbs::Memory::from(bytes.as_mut_slice());
/// }
/// ```
pub struct Memory<'c> {
    backing: Backing,
    /// The context that frees it, if one allocated it.
    owner: Option<&'c dyn Owner>,
}

/// Where some bytes are, and whether they may be written.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub(crate) bytes: NonNull<[u8]>,
    pub(crate) writable: bool,
    /// The backend allocated them, and so has protected them from forks.
    pub(crate) allocated: bool,
}

// SAFETY: a span is only an address; whoever follows it shows why that is allowed.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    #[inline]
    pub(crate) fn start(self) -> *mut u8 {
        self.bytes.as_ptr().cast()
    }

    #[inline]
    pub(crate) fn address(self) -> u64 {
        self.start().expose_provenance() as u64
    }

    #[inline]
    pub(crate) fn len(self) -> u64 {
        self.bytes.len() as u64
    }

    #[inline]
    pub(crate) fn addresses(self) -> Option<Range<usize>> {
        Some(self.start().addr()..self.start().addr().checked_add(self.bytes.len())?)
    }
}

/// [`Memory`] without its context, as a slot stores it.
pub(crate) enum Backing {
    Static(Span),
    Raw(Span),
    Allocated(Pages),
}

impl Backing {
    pub(crate) fn span(&self) -> Span {
        match self {
            Self::Static(span) | Self::Raw(span) => *span,
            Self::Allocated(pages) => Span { bytes: pages.bytes, writable: true, allocated: true },
        }
    }

    pub(crate) fn into_pages(self) -> Option<Pages> {
        match self {
            Self::Allocated(pages) => Some(pages),
            Self::Static(_) | Self::Raw(_) => None,
        }
    }
}

impl<'c> Memory<'c> {
    const EMPTY: Backing = Backing::Raw(Span {
        bytes: NonNull::slice_from_raw_parts(NonNull::dangling(), 0),
        writable: false,
        allocated: false,
    });

    /// Memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The bytes stay mapped and writable until this value is dropped or handed back. If a region
    /// is dropped or forgotten instead of deregistered, or a call keeps the memory, that means until
    /// the file's last close. Meanwhile nothing else touches bytes that this library is asked to
    /// read, write or lend, and no reference covers bytes while the device may write them.
    pub unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self {
            backing: Backing::Raw(Span { bytes, writable: true, allocated: false }),
            owner: None,
        }
    }

    /// Memory that the caller manages, and that must not be written.
    ///
    /// # Safety
    ///
    /// As for [`from_raw`](Self::from_raw), except that the bytes need only be readable.
    pub unsafe fn from_raw_read_only(bytes: NonNull<[u8]>) -> Self {
        Self {
            backing: Backing::Raw(Span { bytes, writable: false, allocated: false }),
            owner: None,
        }
    }

    pub(crate) fn adopt(backing: Backing, owner: &'c dyn Owner) -> Self {
        Self { owner: backing.span().allocated.then_some(owner), backing }
    }

    pub(crate) fn into_backing(mut self) -> Backing {
        core::mem::replace(&mut self.backing, Self::EMPTY)
    }

    pub(crate) fn span(&self) -> Span {
        self.backing.span()
    }

    /// Only the context that allocated memory can free it.
    pub(crate) fn check_context<P: Provider>(&self, context: &Context<'_, P>) -> Result<(), Error> {
        match self.owner {
            Some(owner) if !core::ptr::addr_eq(owner, context) => Err(Error::ForeignObject),
            _ => Ok(()),
        }
    }

    /// Where the bytes are.
    pub fn as_ptr(&self) -> NonNull<[u8]> {
        self.span().bytes
    }

    /// The bytes.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are valid, and no device writes memory that is not registered.
        unsafe { self.as_ptr().as_ref() }
    }

    /// The bytes, to write.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnly`].
    pub fn bytes_mut(&mut self) -> Result<&mut [u8], Error> {
        // SAFETY: writable memory belongs to this value alone.
        self.span().writable.then(|| unsafe { self.as_ptr().as_mut() }).ok_or(Error::ReadOnly)
    }

    /// The `&'static mut [u8]` that it was made from.
    ///
    /// # Errors
    ///
    /// Itself, if it was made in another way.
    pub fn into_static(self) -> Result<&'static mut [u8], Self> {
        match self.backing {
            Backing::Static(Span { mut bytes, writable: true, .. }) => {
                // SAFETY: it is the reference that was given up to make this value.
                Ok(unsafe { bytes.as_mut() })
            }
            _ => Err(self),
        }
    }
}

impl From<&'static mut [u8]> for Memory<'_> {
    fn from(bytes: &'static mut [u8]) -> Self {
        let span = Span { bytes: bytes.into(), writable: true, allocated: false };
        Self { backing: Backing::Static(span), owner: None }
    }
}

impl From<&'static [u8]> for Memory<'_> {
    fn from(bytes: &'static [u8]) -> Self {
        let span = Span { bytes: bytes.into(), writable: false, allocated: false };
        Self { backing: Backing::Static(span), owner: None }
    }
}

impl Drop for Memory<'_> {
    fn drop(&mut self) {
        let pages = core::mem::replace(&mut self.backing, Self::EMPTY).into_pages();
        if let (Some(owner), Some(pages)) = (self.owner, pages) {
            // SAFETY: the owner allocated them, and they are not registered.
            unsafe { owner.free(pages) };
        }
    }
}

impl fmt::Debug for Memory<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Span { bytes, writable, .. } = self.span();
        f.debug_struct("Memory").field("bytes", &bytes).field("writable", &writable).finish()
    }
}

impl<P: Provider> Context<'_, P> {
    /// Allocates `len` zeroed bytes that start on a page boundary, and does not register them.
    /// [`Pd::allocate`](crate::Pd::allocate) does both.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `len` is zero, or the backend's.
    pub fn allocate(&self, len: usize) -> Result<Memory<'_>, Error> {
        self.allocate_pages(&PageRequest::new(len))
            .map(|pages| Memory::adopt(Backing::Allocated(pages), self))
    }

    /// Allocates pages for a provider's own use, such as rings. It frees them through the backend.
    ///
    /// # Errors
    ///
    /// As for [`allocate`](Self::allocate).
    pub fn allocate_pages(&self, request: &PageRequest) -> Result<Pages, Error> {
        if request.len == 0 {
            return Err(Error::Invalid("memory cannot be empty"));
        }
        if self.is_inherited() {
            return Err(Error::Inherited);
        }
        Error::check_limit("the length", request.len as u64, isize::MAX as u64 / 2)?;
        self.backend().allocate(request)
    }

    /// Protects memory that is about to be pinned from forks, unless the backend already has.
    #[inline]
    pub(crate) fn mark_for_fork(&self, span: Span) -> Result<Option<ForkMark>, Error> {
        match span.addresses() {
            Some(addresses) if !span.allocated => self.backend().mark_for_fork(addresses),
            _ => Ok(None),
        }
    }

    /// # Safety
    ///
    /// As for [`Syscalls::unmark`].
    #[inline]
    pub(crate) unsafe fn unmark(&self, mark: Option<ForkMark>) {
        if let Some(mark) = mark {
            // SAFETY: the caller's contract.
            unsafe { self.backend().unmark(mark) };
        }
    }
}
