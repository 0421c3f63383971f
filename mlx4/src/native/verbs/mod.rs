//! One handler for each uverbs command, with Linux's checks and errnos.

mod cq;
mod destroy;
mod device;
mod keys;
mod qp;
mod queue;
mod region;
mod transition;
mod transport;

pub(super) use cq::Cq;
pub(super) use keys::FastRegion;
pub(super) use qp::Qp;
pub(super) use region::Region;
use uverbs::abi::{DestroyCqReply, DestroyQpReply};
use uverbs::command::decode::Call;
use uverbs::command::{Plain, Request};
use uverbs::{Errno, Fault};

use super::Platform;
use super::card::Driver;
use super::table::Kind;

impl<P: Platform> Driver<'_, P> {
    /// Carries out a command that came through `file`, and sends its reply.
    ///
    /// # Safety
    ///
    /// Memory that the command names stays valid for as long as the card may use it.
    pub(super) unsafe fn answer(&mut self, file: u32, call: &Call) -> Result<(), Fault> {
        self.check_health()?;
        if !matches!(call.request, Request::GetContext(_)) {
            self.require_context(file)?;
        }
        match &call.request {
            Request::GetContext(_) => reply(call, self.get_context(file)?),
            Request::QueryDevice(_) => call.reply(&self.query_device()),
            Request::QueryPort(request) => call.reply(&self.query_port(request.port_num)?),
            Request::AllocPd(_) => reply(call, self.alloc_pd(file)?),
            Request::DeallocPd(request) => self.destroy(file, request.pd_handle, Kind::Pd)?,
            Request::RegMr(request) => reply(call, self.reg_mr(file, request)?),
            Request::ReregMr(request) => reply(call, self.rereg_mr(file, request)?),
            Request::QueryMr { mr_handle } => call.reply(&self.query_mr(file, *mr_handle)?),
            Request::DeregMr(request) => self.destroy(file, request.mr_handle, Kind::Region)?,
            Request::AllocMw(request) => call.reply(&self.alloc_mw(file, request)?),
            Request::DeallocMw(request) => self.destroy(file, request.mw_handle, Kind::Window)?,
            Request::CreateCq(request) => {
                reply(call, self.create_cq(file, request, &call.private_request()?)?)
            }
            Request::DestroyCq(request) => {
                self.destroy(file, request.cq_handle, Kind::Cq)?;
                call.reply(&DestroyCqReply::default());
            }
            Request::CreateQp(request) => {
                call.reply(&self.create_qp(file, request, &call.private_request()?)?)
            }
            Request::ModifyQp(request) => self.modify_qp(file, request)?,
            Request::DestroyQp(request) => {
                self.destroy(file, request.qp_handle, Kind::Qp)?;
                call.reply(&DestroyQpReply::default());
            }
        }
        Ok(())
    }

    pub(super) fn require_context(&mut self, file: u32) -> Result<(), Errno> {
        self.table.file(file).filter(|open| open.has_context).map(drop).ok_or(Errno::EINVAL)
    }
}

fn reply(call: &Call, (neutral, private): (impl Plain, impl Plain)) {
    call.reply(&neutral);
    call.reply_private(&private);
}
