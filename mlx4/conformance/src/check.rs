//! Checks that report instead of panicking, since a unikernel cannot unwind.

use core::panic::Location;

use uverbs::{Error, PostError, Provider, Rejected, ReregError, WorkError};

/// The result of a case, or of a step in one.
pub type Outcome<T = ()> = Result<T, Failure>;

/// A failed case.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{location}: {cause}")]
pub struct Failure {
    /// The line of the suite that failed.
    pub location: &'static Location<'static>,
    /// What happened there.
    pub cause: Cause,
}

/// Why a case failed.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Cause {
    /// A call that should have succeeded, or failed otherwise, gave this.
    #[error("{0}")]
    Error(Error),
    /// This did not hold.
    #[error("expected {0}")]
    Expected(&'static str),
}

impl Failure {
    #[track_caller]
    pub(crate) fn expected(what: &'static str) -> Self {
        Self { location: Location::caller(), cause: Cause::Expected(what) }
    }
}

macro_rules! failure_from {
    ($([$($generics:tt)*] $error:ty;)*) => {$(
        impl<$($generics)*> From<$error> for Failure {
            #[track_caller]
            fn from(error: $error) -> Self {
                Self { location: Location::caller(), cause: Cause::Error(error.into()) }
            }
        }
    )*};
}

failure_from! {
    [] Error;
    [] PostError;
    [] WorkError;
    [T, E: Into<Error>] Rejected<T, E>;
    [P: Provider] ReregError<'_, P>;
}

/// Fails the case unless the condition holds.
macro_rules! ensure {
    ($condition:expr) => {
        if !$condition {
            return Err($crate::Failure::expected(stringify!($condition)));
        }
    };
}

/// The value in an `Option`, or fails the case.
macro_rules! some {
    ($option:expr) => {
        $option.ok_or($crate::Failure::expected(concat!("a value from ", stringify!($option))))?
    };
}

/// Fails the case unless the call fails with an [`Error`] that matches.
macro_rules! refused {
    ($call:expr, $pattern:pat) => {
        match $call.map(drop).map_err(uverbs::Error::from) {
            Err($pattern) => {}
            Err(other) => return Err(other.into()),
            Ok(()) => return Err($crate::Failure::expected(stringify!($pattern))),
        }
    };
}

/// As `refused!`, and gives the value that the call handed back.
macro_rules! handed_back {
    ($call:expr, $pattern:pat) => {{
        let uverbs::Rejected { error, value } = some!($call.err());
        refused!(Err::<(), _>(error), $pattern);
        value
    }};
}

/// As `refused!`, for a request that was posted and fails with this `WorkStatus`.
macro_rules! fails_with {
    ($call:expr, $status:ident) => {
        refused!(
            $call,
            uverbs::Error::Work(uverbs::WorkError { status: uverbs::WorkStatus::$status, .. })
        )
    };
}
