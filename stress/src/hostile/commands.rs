//! Damaged and random commands for the native backend, in both framings.
//!
//! A frame's own pointers are its sender's to vouch for, so they stay valid. The addresses inside
//! requests are fair game.

use mlx4::abi as private;
use mlx4::command::Verb;
use mlx4::native::CommandInjector;
use mlx4::sys::{PageRequest, Syscalls};
use mlx4::uverbs::abi::{self, Attribute, ExtendedHeader, IoctlHeader, QpAttrMask, WriteHeader};
use mlx4_sim::SimPlatform;
use zerocopy::{FromBytes, IntoBytes};

use crate::Noise;
use crate::rig;

const PAGE: u64 = 4096;
const ARENA_PAGES: usize = 32;
/// More than any length field can ask for.
const REPLY_ROOM: usize = 2 * 8 * (1 << u16::BITS);

struct Sender<'a, S> {
    file: &'a S,
    /// The address of memory that commands may name.
    arena: u64,
    /// The handles that were last created: of a domain, of a completion queue, of a queue pair,
    /// and of anything.
    handles: [u32; 4],
    reply: Vec<u8>,
}

/// Returns how many commands succeeded.
pub fn commands(input: &[u8]) -> u64 {
    let noise = &mut Noise(input);
    let model = SimPlatform::new(&rig::options(noise));
    let succeeded = rig::with_card(&model, &CommandInjector::new(), |card| {
        let file = card.file().unwrap();
        let pages = file.allocate(&PageRequest::new(ARENA_PAGES * PAGE as usize)).unwrap();
        let arena = pages.bytes.addr().get() as u64;
        let mut sender = Sender { file: &file, arena, handles: [0; 4], reply: vec![0; REPLY_ROOM] };
        let mut succeeded = 0;
        for verb in [Verb::GetContext, Verb::AllocPd, Verb::CreateCq, Verb::CreateQp] {
            assert!(sender.send(verb, &mut Noise(&[])), "{verb} is no model to start from");
        }
        while !noise.is_empty() {
            succeeded += u64::from(sender.send(noise.pick(Verb::NUMBERED), noise));
        }
        // SAFETY: the CPU never touches them.
        unsafe { file.abandon(pages) };
        drop(file);
        assert_eq!(card.slots_in_use(), 0, "objects outlived their file");
        succeeded
    });
    assert_eq!(model.model(|card| card.host().allocated_bytes()), 0);
    succeeded.unwrap()
}

impl<S: Syscalls> Sender<'_, S> {
    fn send(&mut self, verb: Verb, noise: &mut Noise<'_>) -> bool {
        let (mut request, mut private) = self.plausible(verb, noise);
        if noise.one_in(2) {
            noise.damage(&mut request);
        }
        if noise.one_in(4) {
            noise.damage(&mut private);
        }
        let succeeded = if noise.one_in(4) {
            self.write(verb, &request, &private, noise)
        } else {
            self.ioctl(verb, &request, &private, noise)
        };
        if succeeded
            && ["create", "alloc", "reg_", "open"].iter().any(|word| verb.name().contains(word))
        {
            let handle = u32::read_from_prefix(&self.reply).unwrap().0;
            let kinds = [Verb::AllocPd, Verb::CreateCq, Verb::CreateQp];
            self.handles[kinds.iter().position(|&kind| kind == verb).unwrap_or(3)] = handle;
        }
        succeeded
    }

    /// A request and its private data that have a chance.
    fn plausible(&self, verb: Verb, noise: &mut Noise<'_>) -> (Vec<u8>, Vec<u8>) {
        let [pd_handle, cq_handle, qp_handle, other] = self.handles;
        let (db_addr, buf_addr) = (self.arena, self.arena + PAGE * (1 + noise.below(8) as u64));
        let (start, length, hca_va) = (buf_addr, 1 + noise.below(1 << 14) as u64, buf_addr);
        let rings = private::CreateQp {
            buf_addr,
            db_addr,
            log_sq_bb_count: 6,
            log_sq_stride: 6,
            ..<_>::default()
        };
        let request = match verb {
            Verb::RegMr => bytes(abi::RegMr { start, length, hca_va, pd_handle, access_flags: 1 }),
            Verb::ReregMr => bytes(abi::ReregMr {
                mr_handle: other,
                flags: noise.below(8) as u32,
                start,
                length,
                hca_va,
                pd_handle,
                access_flags: 1,
            }),
            Verb::CreateCq => bytes(abi::CreateCq { cqe: 31, comp_channel: -1, ..<_>::default() }),
            Verb::CreateQp => bytes(abi::CreateQp {
                pd_handle,
                send_cq_handle: cq_handle,
                recv_cq_handle: cq_handle,
                srq_handle: other,
                max_recv_wr: 4,
                max_recv_sge: 1,
                qp_type: abi::QPT_RC + noise.below(9) as u8,
                ..<_>::default()
            }),
            Verb::CreateXsrq => bytes(abi::CreateXsrq {
                pd_handle,
                cq_handle,
                xrcd_handle: other,
                max_wr: 4,
                srq_type: noise.below(2) as u32,
                ..<_>::default()
            }),
            Verb::ModifyQp => bytes(transition(qp_handle, noise)),
            // Most other requests are a few handles and small numbers.
            _ => {
                let likely = [0, 0, 0, 1, 2, 63, u32::MAX, pd_handle, cq_handle, qp_handle, other];
                let words = 0..verb.sizes().unwrap().0 / size_of::<u32>();
                words.flat_map(|_| noise.pick(&likely).to_ne_bytes()).collect()
            }
        };
        let private =
            if verb == Verb::CreateQp { bytes(rings) } else { bytes([buf_addr, db_addr]) };
        (request, private)
    }

    /// A command that has a reply and is not extended starts with a pointer to it.
    fn pointer(&mut self, number: u32, noise: &mut Noise<'_>) -> Vec<u8> {
        let verb = Verb::NUMBERED.iter().find(|verb| verb.number() == Some(number));
        let is_plain = number & abi::COMMAND_FLAG_EXTENDED == 0
            && verb.and_then(|verb| verb.sizes()).is_none_or(|(_, reply)| reply != 0);
        if is_plain { bytes(self.reply_address(noise)) } else { Vec::new() }
    }

    fn reply_address(&mut self, noise: &mut Noise<'_>) -> u64 {
        if noise.one_in(64) { 0 } else { self.reply.as_mut_ptr().expose_provenance() as u64 }
    }

    fn write(&mut self, verb: Verb, request: &[u8], private: &[u8], noise: &mut Noise<'_>) -> bool {
        let mut header =
            WriteHeader { command: verb.number().unwrap(), in_words: 0, out_words: 64 };
        if noise.one_in(8) {
            noise.damage(header.as_mut_bytes());
        }
        let mut lead = self.pointer(header.command, noise);
        if header.command & abi::COMMAND_FLAG_EXTENDED != 0 {
            let provider_in_words = private.len() as u16 / 8;
            let mut extension = ExtendedHeader { provider_in_words, ..<_>::default() };
            noise.damage(extension.as_mut_bytes());
            lead = bytes(ExtendedHeader { response: self.reply_address(noise), ..extension });
            header.in_words ^= request.len() as u16 / 8;
        } else {
            header.in_words ^=
                (size_of_val(&header) + lead.len() + request.len() + private.len()) as u16 / 4;
            // Without a pointer there must be no reply.
            header.out_words *= u16::from(!lead.is_empty());
        }
        let frame = [header.as_bytes(), &lead, request, private].concat();
        let cut = if noise.one_in(16) { noise.below(frame.len()) } else { frame.len() };
        // SAFETY: the only pointer is to `reply`, and the card reaches only the platform's memory.
        unsafe { self.file.write(&frame[..cut]) }.is_ok()
    }

    fn ioctl(&mut self, verb: Verb, request: &[u8], private: &[u8], noise: &mut Noise<'_>) -> bool {
        let number = verb.number().unwrap();
        let mut inputs = [[&self.pointer(number, noise), request].concat(), private.to_vec()];
        let [neutral, private] = inputs.each_mut().map(|input| {
            let len = if noise.one_in(32) { noise.below(input.len() + 1) } else { input.len() };
            // Up to 8 bytes travel in the attribute itself.
            let inline = u64::from_ne_bytes(std::array::from_fn(|at| *input.get(at).unwrap_or(&0)));
            (len as u16, if len <= 8 { inline } else { input.as_ptr().expose_provenance() as u64 })
        });
        let output = |len| (len, self.reply.as_ptr().expose_provenance() as u64);
        let mut attributes = Vec::from(
            [
                (abi::ATTR_WRITE_CMD, (8, number.into())),
                (abi::ATTR_CORE_IN, neutral),
                (abi::ATTR_CORE_OUT, output(512 >> (8 * noise.below(16).saturating_sub(14)))),
                (abi::ATTR_UHW_IN, private),
            ]
            .map(|(attr_id, (len, data))| Attribute {
                attr_id,
                len,
                data,
                ..<_>::default()
            }),
        );
        if noise.one_in(16) {
            let repeated = noise.pick(&attributes);
            attributes.swap_remove(noise.below(attributes.len()));
            attributes.push(Attribute { flags: noise.byte().into(), ..repeated });
        }
        let mut header = IoctlHeader {
            length: (size_of::<IoctlHeader>() + size_of_val(&attributes[..])) as u16,
            num_attrs: attributes.len() as u16,
            driver_id: abi::DriverId::MLX4.0,
            ..<_>::default()
        };
        if noise.one_in(16) {
            noise.damage(header.as_mut_bytes());
            // Under this method, the same attributes would be other pointers.
            header.method_id += u16::from(header.method_id == abi::METHOD_QUERY_MR);
        }
        let mut frame = [header.as_bytes(), attributes.as_bytes()].concat();
        // SAFETY: the pointers are to `inputs` and `reply`, and the card reaches only the platform's memory.
        unsafe { self.file.ioctl(&mut frame) }.is_ok()
    }
}

fn bytes(value: impl IntoBytes + zerocopy::Immutable) -> Vec<u8> {
    value.as_bytes().to_vec()
}

/// One of the steps that connect a reliable queue pair, or any other move.
fn transition(qp_handle: u32, noise: &mut Noise<'_>) -> abi::ModifyQp {
    type Mask = QpAttrMask;
    let responder = Mask::RQ_PSN | Mask::MAX_DEST_RD_ATOMIC | Mask::MIN_RNR_TIMER;
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY;
    let qp_state = noise.below(7) as u8;
    let mask = match qp_state {
        1 => Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS_FLAGS,
        2 => Mask::AV | Mask::PATH_MTU | Mask::DEST_QPN | responder,
        3 => Mask::SQ_PSN | Mask::MAX_QP_RD_ATOMIC | retries,
        _ => Mask::empty(),
    };
    let (attr_mask, dest) =
        ((mask | Mask::STATE).bits(), abi::QpDest { port_num: 1, ..<_>::default() });
    abi::ModifyQp {
        qp_handle,
        attr_mask,
        qp_state,
        dest,
        port_num: 1,
        path_mtu: 1,
        ..<_>::default()
    }
}
