//! Cutting a receive's buffers to the bytes that they got.

use core::ptr::NonNull;

use super::held::Held;
use crate::hw::cqe::{Cqe, ReceiveOpcode};

/// `inline` is the receive's WQE, if its queue takes messages there.
///
/// # Safety
///
/// `cqe` reports the receive that had `held`, so the card has finished with `inline`.
#[inline(always)]
pub(super) unsafe fn settle(held: &mut Held<'_>, cqe: &Cqe, inline: Option<NonNull<[u8]>>) {
    // A write with immediate data takes a receive, but its bytes go elsewhere.
    let has_bytes =
        cqe.opcode() != Cqe::OPCODE_ERROR && cqe.opcode() != ReceiveOpcode::WriteImmediate as u8;
    let mut len = if has_bytes { cqe.byte_count.get() } else { 0 };
    if let Some(mut list) = held.take_list() {
        list.edit(|buffers| buffers.iter_mut().for_each(|buffer| len -= buffer.fit(len)));
        *held = Held::list(list);
    } else if let Some(Some(buffer)) = held.as_buffer() {
        match inline.filter(|_| cqe.owner_opcode & Cqe::IS_INLINE != 0) {
            None => _ = buffer.fit(len),
            Some(wqe) => {
                // SAFETY: the caller's contract.
                let wqe = unsafe { wqe.as_ref() };
                let _checked_when_posted = buffer.set(wqe.get(..len as usize).unwrap_or(wqe));
            }
        }
    }
}
