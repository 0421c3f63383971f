//! XRC domains and their receiving queue pairs.
//!
//! Several files can use one, so it belongs to none. Each has a [`Reference`] to it, and it ends
//! with the last of them.

use uverbs::abi::{self as verbs, CreateCqEx, CreateQp, CreateQpReply, OpenQp, OpenXrcd};
use uverbs::sys::PageRequest;
use uverbs::{Errno, Fault, QpType};

use super::qp::silent_rings;
use crate::abi;
use crate::hw::caps::Features;
use crate::hw::qp::XRC_QPN;
use crate::native::card::Driver;
use crate::native::list::NONE;
use crate::native::table::{Kind, Object};
use crate::native::{Platform, dma, pages};

/// In place of a name: nobody else can open the domain.
const PRIVATE: u32 = u32::MAX;
/// Where in a domain's first page the record of its CQ lies, well past the ring.
const RECORD_OFFSET: u64 = 1024;

/// It takes the slot of a PD, and is the PD of its queue pairs.
#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Domain {
    /// There are no inodes here, so the descriptor's number itself names the domain.
    name: u32,
    /// Its queue pairs never send or complete anything, but their contexts must name a CQ and a ring.
    pub(in crate::native) cq: u32,
    unused_ring: u64,
}

/// A file's handle on a domain or on a receiving queue pair.
#[derive(Clone, Copy, Debug)]
pub(in crate::native) struct Reference {
    pub(in crate::native) target: u32,
    /// For a queue pair, the same file's handle on its domain.
    pub(in crate::native) domain: u32,
}

impl<P: Platform> Driver<'_, P> {
    /// The first number after the firmware's is for the SRQs that are in no domain.
    pub(super) fn domain_number(&self, domain: u32) -> u32 {
        u32::from(self.setup.caps.reserved_xrcds()) + 1 + self.table.number(domain)
    }

    #[inline(never)]
    pub(super) fn open_xrcd(&mut self, file: u32, request: &OpenXrcd) -> Result<u32, Fault> {
        let is_shared = request.fd != PRIVATE;
        let existing = self.table.handles(Kind::Pd).find(|&handle| {
            is_shared
                && matches!(self.table.peek(handle), Object::Domain(it) if it.name == request.fd)
        });
        let handle = self.table.vacancy(Kind::Extra)?;
        let target = match existing {
            Some(_) if request.oflags & verbs::O_EXCL != 0 => return Err(Errno::EINVAL.into()),
            Some(domain) => domain,
            None if is_shared && request.oflags & verbs::O_CREAT == 0 => {
                return Err(Errno::EAGAIN.into());
            }
            None => self.create_domain(request.fd)?,
        };
        self.table.insert(file, handle, Object::Reference(Reference { target, domain: NONE }));
        Ok(handle)
    }

    fn create_domain(&mut self, name: u32) -> Result<u32, Fault> {
        if !self.setup.caps.features().contains(Features::XRC) {
            return Err(Errno::EOPNOTSUPP.into());
        }
        let (domain, backing) = (self.table.vacancy(Kind::Pd)?, self.table.vacancy(Kind::Region)?);
        if self.domain_number(domain) >> self.setup.caps.log_max_xrcds().min(16) != 0 {
            return Err(Fault::advising(Errno::ENOMEM, "lower Profile::pds to use XRC"));
        }
        let page_size = self.platform.page_size();
        let memory = pages::allocate(self.platform, &PageRequest::new(2 * page_size));
        let memory = dma::addresses(memory.map_err(|_| Errno::ENOMEM)?.mapping);
        let (address, len) = (memory.start, memory.len());
        self.table.insert(NONE, backing, Object::Abandoned { address, len });

        let request = CreateCqEx { cqe: 1, comp_channel: -1, ..CreateCqEx::default() };
        let rings =
            abi::CreateCq { buf_addr: address as u64, db_addr: address as u64 + RECORD_OFFSET };
        let cq = self.create_cq_on(NONE, &request, &rings, backing);
        let cq = cq.inspect_err(|_| self.collect(backing))?.0.cq_handle;
        let unused_ring = (address + page_size) as u64;
        self.table.insert(NONE, domain, Object::Domain(Domain { name, cq, unused_ring }));
        Ok(domain)
    }

    pub(super) fn create_xrc_qp(
        &mut self,
        file: u32,
        request: &CreateQp,
    ) -> Result<CreateQpReply, Fault> {
        let (pd, Domain { cq, unused_ring, .. }) = self.domain(file, request.pd_handle)?;
        self.table.vacancy(Kind::Extra)?;
        let rings = silent_rings(unused_ring, 0);
        let bare = CreateQp {
            pd_handle: pd,
            send_cq_handle: cq,
            recv_cq_handle: cq,
            ..CreateQp::default()
        };
        let qpn = self.insert_qp(NONE, QpType::XrcReceive, &bare, &rings)?.qpn;
        let CreateQp { user_handle, pd_handle, qp_type, .. } = *request;
        self.open_qp(file, &OpenQp { user_handle, pd_handle, qpn, qp_type, reserved: [0; 7] })
    }

    pub(super) fn open_qp(&mut self, file: u32, request: &OpenQp) -> Result<CreateQpReply, Fault> {
        let (domain, _) = self.domain(file, request.pd_handle)?;
        let target = self.table.handle(Kind::Qp, request.qpn ^ XRC_QPN);
        let is_in_domain = matches!(self.table.peek(target), Object::Qp(qp) if qp.pd == domain);
        if request.qp_type != verbs::QPT_XRC_TGT || !is_in_domain {
            return Err(Errno::EINVAL.into());
        }
        let qp_handle = self.table.vacancy(Kind::Extra)?;
        let reference = Reference { target, domain: request.pd_handle };
        self.table.insert(file, qp_handle, Object::Reference(reference));
        self.table.set_tag(qp_handle, request.user_handle);
        Ok(CreateQpReply { qp_handle, qpn: request.qpn, ..CreateQpReply::default() })
    }

    fn domain(&self, file: u32, reference: u32) -> Result<(u32, Domain), Errno> {
        let handle = self.table.resolve(file, reference, Kind::Domain).unwrap_or(NONE);
        match self.table.object(handle) {
            Object::Domain(domain) => Ok((handle, domain)),
            _ => Err(Errno::EINVAL),
        }
    }
}
