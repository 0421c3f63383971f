//! A line of text for each call.

use core::fmt;

use super::{Hook, Operation};
use crate::Fault;
use crate::command::Reply;

/// A hook that gives its sink a line for each call, when the call has ended.
///
/// ```
/// let tracer = uverbs::sys::Tracer(|line| println!("{line}"));
/// let hook: &dyn uverbs::sys::Hook = &tracer;
/// ```
// The bound is here so that a closure's argument needs no annotation.
pub struct Tracer<F: Fn(fmt::Arguments<'_>)>(pub F);

impl<F: Fn(fmt::Arguments<'_>) + Sync> Hook for Tracer<F> {
    fn after(&self, operation: &Operation, outcome: Result<Option<&Reply>, Fault>) {
        match outcome {
            Ok(Some(reply)) => self.0(format_args!("uverbs   {operation} -> ok{reply}")),
            Ok(None) => self.0(format_args!("uverbs   {operation} -> ok")),
            Err(fault) => self.0(format_args!("uverbs   {operation} -> {fault}")),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Write(request) | Self::Ioctl(request) => request.fmt(f),
            Self::Map(page) => write!(f, "map page {}", page.index),
            Self::Allocate(pages) => {
                write!(f, "allocate {} bytes as {:?}", pages.len, pages.contiguity)
            }
            Self::MarkForFork { start, end } => write!(f, "mark {start:#x}..{end:#x} for fork"),
            Self::Other(name) => f.write_str(name),
        }
    }
}
