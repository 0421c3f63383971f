//! The cases for mlx4's own part: its private replies and its queues.

mod fast;
mod lists;
mod post;
mod response;
mod setup;
mod teardown;
mod transfer;
mod window;

use mlx4::Mlx4;
use uverbs::sys::Syscalls;

use crate::{Case, Mlx4Driver};

type Bench<'c, S> = crate::bench::Bench<'c, Mlx4<S>>;

pub(crate) fn cases<S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    case_list![Mlx4Driver, S;
        response: [private_replies_reach_the_caller],
        setup: [
            limits_are_enforced_and_reported,
            a_completion_queue_cannot_be_overbooked,
            impossible_peers_are_refused,
            a_failure_at_any_step_leaves_nothing,
            a_failed_connect_can_be_repeated,
            owners_beyond_the_registers_use_doorbells,
        ],
        transfer: [
            a_message_fills_a_receive,
            inline_data_of_every_size,
            raw_ranges_and_empty_messages,
            mixed_batches_lap_the_rings,
        ],
        lists: [
            lists_gather_and_scatter,
            a_list_is_checked_as_it_stands,
            lists_come_back_however_they_end,
        ],
        post: [
            unsignalled_buffers_come_back_in_order,
            a_full_queue_has_a_completion_coming,
            bad_requests_are_handed_back,
            a_failure_flushes_every_buffer,
            an_empty_wait_times_out,
            a_completion_queue_fills_from_any_place,
        ],
        teardown: [
            a_posted_buffer_holds_its_region,
            destroy_returns_buffers_and_purges,
            a_failed_destroy_can_be_repeated,
            stale_handles_are_refused,
            a_forgotten_batch_loses_nothing,
            forgotten_receives_are_never_filled,
        ],
        window: [
            type_1_binds_rebinds_and_unbinds,
            type_2_is_zero_based_and_invalidated,
            a_bound_region_is_refused_and_intact,
            a_bind_in_flight_holds_both,
            bad_binds_are_handed_back,
            a_forgotten_window_keeps_its_region,
        ],
        fast: [
            each_cycle_has_a_fresh_key,
            one_batch_registers_uses_and_invalidates,
            a_flushed_invalidation_frees_nothing,
            steps_out_of_turn_are_refused,
        ],
    ]
}
