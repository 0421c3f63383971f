//! The same verbs, through Linux and through the native driver, give the card the same contexts.
//!
//! `cargo xtask test differential` runs `on_linux` in a guest whose card logs its commands, then
//! `contexts_match_linuxs` on that log. [`Normaliser`] holds every difference that is allowed.
//!
//! A rereg is not compared: Linux edits that MPT entry in ICM, where no command shows it.

use std::collections::HashMap;
use std::{env, fs};

use mlx4::abi as private;
use mlx4::hw::cq::CqContext;
use mlx4::hw::icm::BufferPages;
use mlx4::hw::mpt::Mpt;
use mlx4::hw::qp::{NOTIFY_DRAINED, OptionalParameters, QpMailbox};
use mlx4::hw::{U32, U64};
use uverbs::abi::{CreateQp, DestroyCq, DestroyQp, ModifyQp, QpAttrMask as Mask, QpDest, QpState};
use uverbs::linux::Linux;
use uverbs::sys::Syscalls;
use uverbs::{Access, Allocation, WindowType};

use crate::rig::{
    Context, Posted, Raw, connection, context, context_on, open, rc_qp, record, small, transition,
};
use crate::{commands, queue_pairs};

/// The iova of the regions that mark the start and the end of the comparison.
const MARK: u64 = 0x6d61_726b_0000;

fn exercise<S: Syscalls>(context: &Context<S>) {
    let raw = Raw(context);
    let pds = [context.create_pd().unwrap(), context.create_pd().unwrap()];
    let register = |pd: usize, len, iova, access| {
        drop(pds[pd].allocate(Allocation::new(len).iova(iova), access).unwrap())
    };
    register(0, 1, MARK, Access::empty());
    for access in (0..32).map(Access::from_bits_retain).filter(|access| access.is_valid()) {
        let bits = access.bits() as usize;
        register(bits % 2, 1 + bits * 1000, bits as u64 * 0x1234_5678_9abc, access);
    }

    for kind in [WindowType::One, WindowType::Two] {
        pds[1].create_window(kind).unwrap();
    }

    let [send_ring, receive_ring, qp_memory] = std::array::from_fn(|_| raw.queue_memory());
    let cqs = [raw.cq(&send_ring, 1).unwrap(), raw.cq(&receive_ring, 256).unwrap()];
    let (plain, rings) = rc_qp(&qp_memory, pds[1].handle(), cqs);
    let unusual = (
        CreateQp { max_recv_wr: 1, max_recv_sge: 1, ..plain },
        private::CreateQp {
            log_sq_bb_count: 3,
            log_sq_stride: 10,
            sq_no_prefetch: 1,
            inl_recv_sz: 128,
            ..rings
        },
    );
    for (request, steps) in [((plain, rings), &connection()[..]), (unusual, &every_transition())] {
        let qp_handle = raw.qp(request).unwrap();
        for step in steps {
            raw.modify(qp_handle, *step).unwrap_or_else(|error| panic!("{error}: {step:x?}"));
        }
        raw.send(DestroyQp { qp_handle, reserved: 0 }).unwrap();
    }
    for cq_handle in cqs {
        raw.send(DestroyCq { cq_handle, reserved: 0 }).unwrap();
    }
    register(0, 1, MARK, Access::empty());
}

/// Every transition of an RC queue pair, and between them every optional attribute.
fn every_transition() -> Vec<ModifyQp> {
    use QpState::*;
    let [init, receive, send] = connection();
    let with = |request: ModifyQp, mask: Mask| ModifyQp {
        attr_mask: request.attr_mask | mask.bits(),
        ..request
    };
    let global = QpDest {
        dgid: *b"\xfe\x80\0\0\0\0\0\0somepeer",
        flow_label: 0xf_1234,
        hop_limit: 9,
        traffic_class: 0xa5,
        static_rate: 7,
        is_global: 1,
        port_num: 2,
        ..receive.dest
    };
    let retries = Mask::TIMEOUT | Mask::RETRY_CNT | Mask::RNR_RETRY | Mask::MAX_QP_RD_ATOMIC;
    vec![
        init,
        ModifyQp { port_num: 2, pkey_index: 5, ..transition(Init, Mask::PORT | Mask::PKEY_INDEX) },
        ModifyQp {
            dest: global,
            max_dest_rd_atomic: 0,
            ..with(receive, Mask::ALT_PATH | Mask::PKEY_INDEX)
        },
        ModifyQp { path_mig_state: 1, ..with(send, Mask::MIN_RNR_TIMER | Mask::PATH_MIG_STATE) },
        ModifyQp {
            qp_access_flags: 0xe,
            cur_qp_state: ReadyToSend as u8,
            ..transition(ReadyToSend, Mask::ACCESS_FLAGS | Mask::CUR_STATE)
        },
        ModifyQp {
            en_sqd_async_notify: 1,
            ..transition(SendQueueDrained, Mask::EN_SQD_ASYNC_NOTIFY)
        },
        transition(SendQueueDrained, Mask::AV | Mask::MAX_DEST_RD_ATOMIC | retries),
        ModifyQp { port_num: 2, ..transition(SendQueueDrained, Mask::PORT) },
        ModifyQp { path_mig_state: 2, ..transition(ReadyToSend, Mask::PATH_MIG_STATE) },
        transition(Error, Mask::empty()),
        transition(Reset, Mask::empty()),
        transition(Reset, Mask::empty()),
        init,
    ]
}

/// A command's input, decoded so that a mismatch shows its fields.
#[derive(Debug, PartialEq)]
enum Input {
    Mpt(Mpt),
    Cq(CqContext),
    Qp(Box<QpMailbox>),
    Nothing,
}

/// Removes what may differ between the drivers.
#[derive(Default)]
struct Normaliser {
    numbers: HashMap<&'static str, Vec<u32>>,
}

impl Normaliser {
    /// Each driver picks its own PD, CQ, QP, UAR and EQ numbers. They are replaced by the order in
    /// which they first appear, which still shows whether the right object is named.
    fn renumber(&mut self, kind: &'static str, number: impl Into<u32>) -> u32 {
        let (number, seen) = (number.into(), self.numbers.entry(kind).or_default());
        if !seen.contains(&number) {
            seen.push(number);
        }
        seen.iter().position(|&earlier| earlier == number).unwrap() as u32
    }

    /// Memory lies elsewhere, so bus addresses, MTT offsets and MTT page sizes differ. What is left
    /// is whether they are given, and a record's place in its page.
    fn relocate(pages: &mut BufferPages, record: &mut U64) {
        *pages = BufferPages::new((pages.mtt_offset() != 0).into(), 0);
        *record %= 4096;
    }

    fn command(&mut self, posted: &Posted) -> Option<(String, u8, u32, Input)> {
        let (modifier, input) = match posted.opcode.as_str() {
            "Sw2HwMpt" => {
                let mut mpt: Mpt = posted.layout();
                mpt.set_pd(self.renumber("pd", mpt.pd()));
                // Each driver also picks its own keys. The model checks that they match the index.
                (
                    0,
                    Input::Mpt(Mpt {
                        key: U32::ZERO,
                        mtt_offset: U64::ZERO,
                        page_shift: U32::ZERO,
                        ..mpt
                    }),
                )
            }
            "Hw2SwMpt" => (0, Input::Nothing),
            "Sw2HwCq" => {
                let mut cq: CqContext = posted.layout();
                cq.set_uar(self.renumber("uar", cq.uar()));
                cq.eqn = self.renumber("eq", cq.eqn) as u8;
                Self::relocate(&mut cq.pages, &mut cq.record_address);
                (self.renumber("cq", posted.input_modifier), Input::Cq(cq))
            }
            "Hw2SwCq" => (self.renumber("cq", posted.input_modifier), Input::Nothing),
            "ToResetQp" => (self.renumber("qp", posted.input_modifier), Input::Nothing),
            opcode if opcode.ends_with("Qp") => {
                let qpn = self.renumber("qp", posted.input_modifier & !NOTIFY_DRAINED);
                (posted.input_modifier & NOTIFY_DRAINED | qpn, Input::Qp(self.qp(posted)))
            }
            _ => return None,
        };
        Some((posted.opcode.clone(), posted.opcode_modifier, modifier, input))
    }

    fn qp(&mut self, posted: &Posted) -> Box<QpMailbox> {
        // The model logs only what a command reads, which for a move to the error state is nothing.
        let mut mailbox = if posted.mailbox.is_empty() {
            return Box::new(QpMailbox::ZERO);
        } else {
            posted.layout::<QpMailbox>()
        };
        // Linux counts each port's traffic; the native driver turns no counter on.
        mailbox.set_optional_parameters(
            mailbox.optional_parameters() - OptionalParameters::COUNTER_INDEX,
        );
        let context = &mut mailbox.context;
        context.path.counter_index = 0;
        // Linux allows fast registration only on the kernel's own queue pairs.
        context.set_fast_register(false);
        Self::relocate(&mut context.pages, &mut context.record_address);
        for (kind, number) in [
            ("pd", &mut context.pd),
            ("uar", &mut context.uar),
            ("qp", &mut context.local_qpn),
            ("cq", &mut context.send_cqn),
            ("cq", &mut context.receive_cqn),
        ] {
            *number = self.renumber(kind, *number).into();
        }
        Box::new(mailbox)
    }
}

/// The commands from the first mark to the last.
fn normalise(log: &[Posted]) -> Vec<(String, u8, u32, Input)> {
    let is_mark =
        |posted: &Posted| posted.opcode == "Sw2HwMpt" && posted.layout::<Mpt>().start == MARK;
    let (first, last) =
        (log.iter().position(is_mark).unwrap(), log.iter().rposition(is_mark).unwrap());
    let mut normaliser = Normaliser::default();
    log[first..last].iter().filter_map(|posted| normaliser.command(posted)).collect()
}

/// Reads a line of `cargo xtask guest --command-log`.
fn parse(line: &str) -> Posted {
    let fields: HashMap<_, _> = line.split(' ').filter_map(|field| field.split_once('=')).collect();
    Posted {
        opcode: fields["opcode"].to_owned(),
        opcode_modifier: fields["opcode_modifier"].parse().unwrap(),
        input_modifier: u32::from_str_radix(&fields["input_modifier"][2..], 16).unwrap(),
        mailbox: hex::decode(fields["in"]).unwrap(),
    }
}

/// Also shows that the errnos which the other tests expect are Linux's.
#[test]
#[ignore = "needs Linux's driver"]
fn on_linux() {
    let context = context_on(Linux::open("mlx4_0").unwrap());
    exercise(&context);
    commands::check_frames(&context);
    commands::check_handles(&context);
    commands::check_regions(&context);
    queue_pairs::check_refusals(&context);
}

#[test]
#[ignore = "needs the command log of `on_linux`"]
fn contexts_match_linuxs() {
    let path =
        env::var_os("LINUX_COMMAND_LOG").expect("`cargo xtask test differential` names the log");
    let linux = normalise(&Vec::from_iter(fs::read_to_string(path).unwrap().lines().map(parse)));

    let card = open(&small());
    let commands = record(card.platform());
    exercise(&context(&card));
    let native = normalise(&commands());

    for (index, (native, linux)) in native.iter().zip(&linux).enumerate() {
        assert_eq!(native, linux, "command {index}: native on the left, Linux on the right");
    }
    assert_eq!(native.len(), linux.len());
    let contexts = native.iter().filter(|(.., input)| *input != Input::Nothing).count();
    println!("{} commands and their {contexts} contexts are the same", native.len());
}
