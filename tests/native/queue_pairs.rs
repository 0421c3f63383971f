//! The checks on creating and changing a queue pair.

use mlx4::abi as private;
use proptest::prelude::*;
use uverbs::abi::{CreateQp, DestroyCq, DestroyQp, ModifyQp, QpAttrMask as Mask, QpDest, QpState};
use uverbs::sys::Syscalls;
use uverbs::{Errno, Memory};
use zerocopy::transmute;

use crate::rig::{
    Context, Raw, connection, context, errno, open, rc_qp, seeded, small, transition,
};

/// Runs `check` with a request for a QP whose PD and CQ exist.
fn with_request<S: Syscalls>(
    context: &Context<S>,
    check: impl FnOnce(&Raw<S>, (CreateQp, private::CreateQp)),
) {
    let raw = Raw(context);
    let [cq_memory, qp_memory]: [Memory; 2] = std::array::from_fn(|_| raw.queue_memory());
    let cq_handle = raw.cq(&cq_memory, 10).unwrap();
    check(&raw, rc_qp(&qp_memory, raw.pd().unwrap(), [cq_handle; 2]));
    raw.send(DestroyCq { cq_handle, reserved: 0 }).unwrap();
}

/// Generic, so that `differential` can put it to Linux as well.
pub(crate) fn check_refusals<S: Syscalls>(context: &Context<S>) {
    with_request(context, |raw, (good, rings)| {
        for (request, expected) in [
            ((CreateQp { qp_type: 1, ..good }, rings), Errno::EINVAL),
            ((CreateQp { pd_handle: 1 << 30, ..good }, rings), Errno::ENOENT),
            ((CreateQp { recv_cq_handle: good.pd_handle, ..good }, rings), Errno::EINVAL),
            ((CreateQp { max_recv_wr: 0, ..good }, rings), Errno::EINVAL),
            ((CreateQp { max_recv_wr: 16352, ..good }, rings), Errno::EINVAL),
            ((CreateQp { max_recv_sge: 33, ..good }, rings), Errno::EINVAL),
            ((good, private::CreateQp { log_sq_bb_count: 15, ..rings }), Errno::EINVAL),
            ((good, private::CreateQp { log_sq_bb_count: 255, ..rings }), Errno::EINVAL),
            ((good, private::CreateQp { log_sq_stride: 5, ..rings }), Errno::EINVAL),
            ((good, private::CreateQp { log_sq_stride: 11, ..rings }), Errno::EINVAL),
            ((good, private::CreateQp { inl_recv_sz: 513, ..rings }), Errno::EINVAL),
            ((good, private::CreateQp { buf_addr: 0, ..rings }), Errno::EFAULT),
            ((good, private::CreateQp { db_addr: 0, ..rings }), Errno::EFAULT),
        ] {
            assert_eq!(errno(raw.qp(request)), expected, "{request:x?}");
        }

        let qp_handle = raw.qp((good, rings)).unwrap();
        let [init, receive, send] = connection();
        let without = |request: ModifyQp, mask: Mask| ModifyQp {
            attr_mask: request.attr_mask ^ mask.bits(),
            ..request
        };
        let unknown = ModifyQp { attr_mask: init.attr_mask | 1 << 25, ..init };
        assert_eq!(errno(raw.modify(qp_handle, unknown)), Errno::EOPNOTSUPP);
        let from_reset = [
            receive,
            transition(QpState::Error, Mask::empty()),
            without(init, Mask::PORT),
            ModifyQp { attr_mask: init.attr_mask | Mask::QKEY.bits(), ..init },
            ModifyQp { qp_state: 7, ..init },
            ModifyQp { port_num: 3, ..init },
            ModifyQp { pkey_index: 128, ..init },
        ];
        let from_init = [
            send,
            without(receive, Mask::RQ_PSN),
            ModifyQp { path_mtu: 6, ..receive },
            ModifyQp { max_dest_rd_atomic: 17, ..receive },
            ModifyQp { dest: QpDest { port_num: 2, ..receive.dest }, ..receive },
        ];
        let from_receive = [init, ModifyQp { max_rd_atomic: 129, ..send }];
        for (bad, next) in [(&from_reset[..], init), (&from_init, receive), (&from_receive, send)] {
            for request in bad {
                assert_eq!(errno(raw.modify(qp_handle, *request)), Errno::EINVAL, "{request:x?}");
            }
            raw.modify(qp_handle, next).unwrap();
        }
        raw.send(DestroyQp { qp_handle, reserved: 0 }).unwrap();
    });
}

#[test]
fn impossible_requests_are_refused_and_change_nothing() {
    check_refusals(&context(&open(&small())));
}

proptest! {
    #![proptest_config(seeded(16))]

    /// Each of a connection's transitions, with some of its bytes overwritten.
    #[test]
    fn damaged_transitions_neither_panic_nor_upset_the_card(
        damage in prop::collection::vec((0..size_of::<ModifyQp>(), any::<u8>()), 300),
    ) {
        let card = open(&small());
        let context = context(&card);
        with_request(&context, |raw, request| {
            let qp_handle = raw.qp(request).unwrap();
            for bytes in damage.chunks(3) {
                for request in connection() {
                    let mut request: [u8; size_of::<ModifyQp>()] = transmute!(request);
                    bytes.iter().for_each(|&(offset, value)| request[offset] = value);
                    let _any_answer = raw.modify(qp_handle, transmute!(request));
                }
                raw.modify(qp_handle, transition(QpState::Reset, Mask::empty())).unwrap();
            }
            raw.send(DestroyQp { qp_handle, reserved: 0 }).unwrap();
        });
        context.check_health().unwrap();
    }
}
