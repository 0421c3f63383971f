//! The queue pair that spreads frames over a group's queues, and the rules that lead to it.

use core::sync::atomic::{AtomicU32, Ordering};

use uverbs::abi::{
    CREATE_QP_MASK_IND_TABLE, CreateQpEx, CreateTable, ModifyQp, QPT_RAW_PACKET, QpAttrMask as Mask,
};
use uverbs::sys::Syscalls;
use uverbs::{Error, Hold, Object, QpState, Remains};
use zerocopy::IntoBytes;

use super::{Rule, RxConfig};
use crate::queue::ethernet::explain;
use crate::{Context, Pd, abi};

const MAX_RULES: usize = 128;

/// Shared by all groups, so that none takes another's flow for its own.
static NEXT_SERIAL: AtomicU32 = AtomicU32::new(0);

/// Names a rule to the [`Steering`] that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    handle: u32,
    serial: u32,
}

/// The rules of an [`RxGroup`](super::RxGroup).
pub struct Steering<'c, S: Syscalls> {
    context: &'c Context<'c, S>,
    port: u8,
    flows: heapless::Vec<Flow, MAX_RULES>,
    /// Each is there from when it is created until it is destroyed.
    qp: Option<u32>,
    table: Option<u32>,
    pd: Option<Hold>,
}

impl<'c, S: Syscalls> Steering<'c, S> {
    /// The most rules of a group.
    pub const MAX_RULES: usize = MAX_RULES;

    pub(super) fn new(pd: &Pd<'c, S>, port: u8) -> Self {
        let flows = heapless::Vec::new();
        Self { context: pd.context(), port, flows, qp: None, table: None, pd: Some(pd.hold()) }
    }

    /// # Safety
    ///
    /// `handles` starts with those of `config.queues` work queues of the caller's; the rest is zero.
    pub(super) unsafe fn spread_over(
        &mut self,
        pd: &Pd<'c, S>,
        handles: &[u32],
        config: &RxConfig,
    ) -> Result<(), Error> {
        // The command counts in pairs of handles.
        let handles = handles.get(..config.queues.max(2)).unwrap_or_default();
        let table = CreateTable { comp_mask: 0, log_ind_tbl_size: config.queues.trailing_zeros() };
        let hash = abi::CreateQpRss {
            rx_hash_fields_mask: config.hashed.bits(),
            rx_hash_function: abi::RX_HASH_FUNC_TOEPLITZ,
            rx_hash_key: zerocopy::transmute!(config.key),
            ..Default::default()
        };
        // SAFETY: the caller's contract. Neither object has memory of its own.
        unsafe {
            let table = self.context.execute_with_tail(&table, handles.as_bytes())?.ind_tbl_handle;
            let request = CreateQpEx {
                pd_handle: pd.handle(),
                qp_type: QPT_RAW_PACKET,
                comp_mask: CREATE_QP_MASK_IND_TABLE,
                rwq_ind_tbl_handle: *self.table.insert(table),
                ..CreateQpEx::default()
            };
            let (reply, ()) = self.context.execute_private(&request, &hash).map_err(explain)?;
            let qp_handle = *self.qp.insert(reply.base.qp_handle);
            for (state, mask) in
                [(QpState::Init, Mask::STATE | Mask::PORT), (QpState::ReadyToReceive, Mask::STATE)]
            {
                let (qp_state, attr_mask, port_num) = (state as u8, mask.bits(), self.port);
                self.context.execute(&ModifyQp {
                    qp_handle,
                    qp_state,
                    attr_mask,
                    port_num,
                    ..Default::default()
                })?;
            }
        }
        Ok(())
    }

    /// Has the group get the frames that `rule` takes. Under Linux, the port's network interface no
    /// longer gets those.
    ///
    /// # Errors
    ///
    /// [`Error::OverLimit`] for a number in `rule` or above [`MAX_RULES`](Self::MAX_RULES), or a
    /// failed command. Steering that is switched off is named with its fix.
    pub fn steer(&mut self, rule: impl Into<Rule>) -> Result<Flow, Error> {
        Error::check_limit("the number of rules", self.flows.len() as u64 + 1, MAX_RULES as u64)?;
        let (request, specs) =
            rule.into().request(self.qp.ok_or(Error::StaleHandle)?, self.port)?;
        // SAFETY: the queue pair is ours, and its queues take any frame.
        let reply = unsafe { self.context.execute_with_tail(&request, &specs) }.map_err(explain)?;
        let flow =
            Flow { handle: reply.flow_handle, serial: NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) };
        let _has_room = self.flows.push(flow);
        Ok(flow)
    }

    /// Removes a rule.
    ///
    /// # Errors
    ///
    /// [`Error::StaleHandle`], or a failed command, after which the rule still holds.
    pub fn unsteer(&mut self, flow: Flow) -> Result<(), Error> {
        if !self.flows.contains(&flow) {
            return Err(Error::StaleHandle);
        }
        // SAFETY: the rule is ours.
        unsafe { self.context.destroy_object(Object::Flow(flow.handle)) }?;
        self.flows.retain(|&other| other != flow);
        Ok(())
    }

    /// Destroys whatever is left, or else leaves it to [`Context::sweep`].
    pub(super) fn retire(&mut self) {
        if self.close().is_ok() {
            return;
        }
        let remains = |object| Remains { object, pages: None };
        // SAFETY: the objects and the hold are ours, and each is forgotten here.
        unsafe {
            while let Some(flow) = self.flows.pop() {
                self.context.retire([Some(Object::Flow(flow.handle)), None].map(remains), None);
            }
            let objects = [self.qp.take().map(Object::Qp), self.table.take().map(Object::Table)];
            self.context.retire(objects.map(remains), self.pd.take());
        }
    }

    /// Destroys whatever is left, and can be repeated.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        while let Some(&flow) = self.flows.last() {
            self.unsteer(flow)?;
        }
        // SAFETY: the objects and the hold are ours, and of this context.
        unsafe {
            if let Some(qp_handle) = self.qp {
                self.context.destroy_object(Object::Qp(qp_handle))?;
                self.qp = None;
            }
            if let Some(ind_tbl_handle) = self.table {
                self.context.destroy_object(Object::Table(ind_tbl_handle))?;
                self.table = None;
            }
            self.pd.take().into_iter().for_each(|pd| self.context.release(pd));
        }
        Ok(())
    }
}
