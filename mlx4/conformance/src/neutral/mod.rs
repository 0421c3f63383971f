//! The cases that hold for any provider.

mod buffers;
mod cache;
mod contiguous;
mod import;
mod lifetime;
mod pool;
mod rebase;
mod register;
mod rereg;
mod shared;

use uverbs::sys::Syscalls;

use crate::{Case, Driver};

pub(crate) fn cases<D: Driver, S: Syscalls>() -> impl Iterator<Item = Case<S>> {
    case_list![D, S;
        register: [
            bytes_move_both_ways,
            each_verb_is_one_command,
            bad_arguments_cost_no_call,
            missing_rights_are_refused,
            a_byte_past_either_end_is_refused,
            another_domain_is_refused,
            a_deregistered_key_is_refused,
            read_only_memory_is_a_source,
        ],
        buffers: [
            pieces_are_exclusive,
            pieces_split_and_join,
            bytes_that_peers_write_are_not_lent,
            a_piece_holds_its_region_still,
            a_forgotten_piece_leaks_its_region,
        ],
        lifetime: [
            handles_drop_in_any_order,
            a_full_table_is_an_error,
            a_failed_destroy_can_be_repeated,
            a_failed_drop_keeps_the_memory,
            a_providers_remains_wait_for_a_sweep,
            objects_of_two_contexts_do_not_mix,
        ],
        rereg: [
            every_combination,
            a_rebased_region_keeps_its_iova,
            bad_changes_cost_no_call,
            a_refusal_leaves_it_unchanged,
            a_dead_region_gives_back_both_memories,
            replace_revokes_the_old_key,
            replace_fails_whole,
        ],
        rebase: [
            a_write_lands_at_its_offset,
            the_page_offset_must_match,
            scattered_pages_at_iova_zero,
            huge_pages_of_the_caller,
            allocated_memory_keeps_huge_pages,
            a_failure_at_any_step_returns_the_memory,
        ],
        import: [
            an_importer_moves_bytes,
            an_export_outlives_its_handles,
            another_file_is_refused,
            a_revoked_token_is_refused,
            a_damaged_token_is_refused,
            an_exported_region_is_frozen,
        ],
        contiguous: [one_block, blocks_of_a_size, best_effort_reports_what_it_got, too_much_is_refused],
        shared: [both_sides_and_the_card_see_the_same_bytes, only_shared_memory_is_mapped],
        pool: [
            buffers_are_apart_and_cost_no_call,
            buffers_are_posted_and_come_home,
            headroom_takes_a_header,
            only_its_own_whole_buffers_come_back,
            buffers_outlive_their_pool,
            bad_sizes_are_refused,
        ],
        cache: [
            a_local_entry_serves_its_parts,
            peers_get_no_byte_or_right_more,
            neighbours_merge_in_doubling_steps,
            the_longest_idle_goes_first,
            entries_in_use_stay,
            idle_entries_give_up_the_contexts_slots,
            invalidation_retires_on_release,
            enomem_evicts_and_retries,
            a_failed_dereg_keeps_the_memory,
            buffers_outlive_their_cache,
            bad_requests_cost_no_call,
        ],
    ]
}
