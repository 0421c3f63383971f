//! One handler for each uverbs command, with Linux's checks and errnos.
//!
//! The larger handlers are kept out of line, so that a command takes only its own stack.

mod context;
mod cq;
mod destroy;
mod device;
mod fast;
mod flow;
mod mpt;
mod multicast;
mod path;
mod qp;
mod query;
mod queue;
mod region;
mod rss;
mod srq;
mod transition;
mod window;
mod wq;
mod xrc;

pub(super) use cq::Cq;
pub(super) use fast::FastRegion;
pub(super) use flow::Flow;
pub(super) use multicast::Membership;
pub(super) use qp::Qp;
pub(super) use region::Region;
pub(super) use rss::Spreader;
pub(super) use srq::Srq;
use uverbs::abi::{
    CreateCompChannelReply, CreateCqExReply, DestroyCqReply, DestroyQpReply, DestroySrqReply,
    DestroyWqReply, OpenXrcdReply, ResizeCqReply,
};
use uverbs::command::decode::Call;
use uverbs::command::{Plain, Request};
use uverbs::{Errno, Fault};
pub(super) use wq::{Block, Wq};
pub(super) use xrc::{Domain, Reference};

use super::Platform;
use super::card::Driver;
use super::table::{Kind, Object};

/// Without it, the compiler leaves out what receives raw Ethernet.
const HAS_ETHERNET: bool = cfg!(feature = "native-ethernet");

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
            Request::QueryDeviceEx(_) => reply(call, self.query_device_ex()?),
            Request::QueryPort(request) => call.reply(&self.query_port(request.port_num)?),
            Request::AllocPd(_) => reply(call, self.alloc_pd(file)?),
            Request::DeallocPd(request) => self.destroy(file, request.pd_handle, Kind::Pd)?,
            Request::RegMr(request) => reply(call, self.reg_mr(file, request)?),
            Request::ReregMr(request) => reply(call, self.rereg_mr(file, request)?),
            Request::QueryMr { mr_handle } => call.reply(&self.query_mr(file, *mr_handle)?),
            Request::DeregMr(request) => self.destroy(file, request.mr_handle, Kind::Region)?,
            Request::AllocMw(request) => call.reply(&self.alloc_mw(file, request)?),
            Request::DeallocMw(request) => self.destroy(file, request.mw_handle, Kind::Window)?,
            Request::CreateCq(request) => reply(
                call,
                self.create_cq(file, &cq::generalise(request), &call.private_request()?)?,
            ),
            Request::CreateCqEx(request) => {
                let (base, private) = self.create_cq(file, request, &call.private_request()?)?;
                let response_length = size_of::<CreateCqExReply>() as u32;
                reply(call, (CreateCqExReply { base, comp_mask: 0, response_length }, private));
            }
            Request::CreateCompChannel(_) => {
                call.reply(&CreateCompChannelReply { fd: self.create_channel(file)? })
            }
            Request::ResizeCq(request) => {
                let cqe = self.resize_cq(file, request, &call.private_request()?)?;
                call.reply(&ResizeCqReply { cqe, reserved: 0 });
            }
            Request::ModifyCq(request) => self.modify_cq(file, request)?,
            Request::DestroyCq(request) => {
                self.destroy(file, request.cq_handle, Kind::Cq)?;
                call.reply(&DestroyCqReply::default());
            }
            Request::CreateQp(request) => {
                call.reply(&self.create_qp(file, request, &call.private_request()?)?)
            }
            Request::ModifyQp(request) => {
                match self
                    .table
                    .resolve(file, request.qp_handle, Kind::Qp)
                    .map(|qp| self.table.peek(qp))
                {
                    Ok(&Object::Spreader(spreader)) if HAS_ETHERNET => {
                        self.modify_spreader(request, spreader)?
                    }
                    _ => self.modify_qp(file, request)?,
                }
            }
            Request::DestroyQp(request) => {
                self.destroy(file, request.qp_handle, Kind::Qp)?;
                call.reply(&DestroyQpReply::default());
            }
            Request::QueryQp(request) => call.reply(&self.query_qp(file, request.qp_handle)?),
            Request::AttachMcast(request) => self.attach_mcast(file, request)?,
            Request::DetachMcast(request) => {
                self.detach_mcast(file, request.qp_handle, request.gid)?
            }
            Request::CreateSrq(request) => reply(
                call,
                self.create_srq(file, &srq::generalise(request), &call.private_request()?)?,
            ),
            Request::CreateXsrq(request) => {
                reply(call, self.create_srq(file, request, &call.private_request()?)?)
            }
            Request::ModifySrq(request) => self.modify_srq(file, request)?,
            Request::QuerySrq(request) => call.reply(&self.query_srq(file, request.srq_handle)?),
            Request::DestroySrq(request) => {
                self.destroy(file, request.srq_handle, Kind::Srq)?;
                call.reply(&DestroySrqReply::default());
            }
            Request::OpenXrcd(request) => {
                call.reply(&OpenXrcdReply { xrcd_handle: self.open_xrcd(file, request)? })
            }
            Request::CloseXrcd(request) => self.destroy(file, request.xrcd_handle, Kind::Domain)?,
            Request::CreateQpEx(_)
            | Request::CreateWq(_)
            | Request::ModifyWq(_)
            | Request::CreateTable(_)
            | Request::CreateFlow(_)
                if !HAS_ETHERNET =>
            {
                return Err(Fault::advising(
                    Errno::EOPNOTSUPP,
                    "enable mlx4's feature native-ethernet",
                ));
            }
            Request::CreateQpEx(request) => {
                call.reply(&self.create_spreader(file, request, &call.private_request()?)?)
            }
            Request::CreateWq(request) => {
                call.reply(&self.create_wq(file, request, &call.private_request()?)?)
            }
            Request::ModifyWq(request) => self.modify_wq(file, request)?,
            Request::DestroyWq(request) => {
                self.destroy(file, request.wq_handle, Kind::Wq)?;
                let response_length = size_of::<DestroyWqReply>() as u32;
                call.reply(&DestroyWqReply { response_length, ..DestroyWqReply::default() });
            }
            Request::CreateTable(request) => {
                call.reply(&self.create_table(file, request, call.tail)?)
            }
            Request::DestroyTable(request) => {
                self.destroy(file, request.ind_tbl_handle, Kind::RssTable)?
            }
            Request::CreateFlow(request) => {
                call.reply(&self.create_flow(file, request, call.tail)?)
            }
            Request::DestroyFlow(request) => self.destroy(file, request.flow_handle, Kind::Flow)?,
            Request::OpenQp(request) => call.reply(&self.open_qp(file, request)?),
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
