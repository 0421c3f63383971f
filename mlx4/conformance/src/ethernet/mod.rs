//! The cases for raw Ethernet. Their frames never leave the port.

mod bursts;
mod offloads;
mod packet;
mod rig;
mod setup;
mod steering;

use mlx4::Mlx4;
use uverbs::sys::Syscalls;

use crate::{Case, Mlx4Driver};

type Bench<'c, S> = crate::bench::Bench<'c, Mlx4<S>>;

pub(crate) fn cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    case_list![Mlx4Driver, S;
        bursts: [
            frames_lap_the_rings,
            inline_frames_of_every_size,
            a_jumbo_frame_lies_in_segments,
            a_full_ring_and_an_empty_pool_lose_no_buffer,
            runt_and_oversize_frames_are_counted,
            unsendable_frames_are_handed_back,
            raw_buffers_keep_their_cookies_and_headroom,
        ],
        offloads: [
            the_card_fills_in_and_checks_checksums,
            the_card_cuts_up_a_tcp_packet,
            smoltcp_sees_only_sound_frames,
        ],
        steering: [
            filters_pick_by_every_header,
            default_rules_take_the_rest,
            the_hash_picks_the_queue,
        ],
        setup: [
            impossible_settings_are_refused,
            a_failure_at_any_step_leaves_nothing,
            a_failed_destroy_can_be_repeated,
            buffers_of_another_domain_stop_a_queue,
        ],
    ]
}
