//! One set of promises, run against every transport.

mod blocking;
mod failures;
mod live;
mod promises;
mod tuning;
mod worlds;

/// Makes a test of each promise in each world.
macro_rules! conform {
    ($($module:ident: $world:ty $(where $threads:ident)?,)*) => {$(
        mod $module {
            use crate::worlds::*;

            conform! { @tests promises $world:
                messages_are_handled_once_and_in_order,
                the_handler_sees_subject_headers_and_payload,
                retry_after_brings_a_message_back_no_sooner,
                a_waiting_retry_holds_up_nothing,
                retry_and_failure_wait_for_the_backoff,
                a_panic_costs_one_attempt_and_nothing_else,
                a_hung_call_is_cancelled_and_its_worker_freed,
                the_cap_ends_in_one_dead_letter,
                a_rejected_message_is_a_dead_letter_at_once,
                bad_input_is_a_dead_letter_that_names_the_cause,
                json_as_editors_save_it_is_read,
                a_dropped_message_is_counted_and_not_kept,
                workers_is_the_number_of_calls_at_once,
                the_longest_delay_just_waits,
                a_paused_subscription_loses_nothing,
                shutdown_lets_a_running_call_finish,
            }
            conform! { @tests failures $world:
                waits_raise_neither_the_backoff_nor_an_alarm,
                max_failures_counts_only_failures,
                give_up_after_ends_the_waiting_and_keeps_the_last_error,
            }
            $(conform! { @$threads $world })?
            conform! { @tests tuning $world:
                a_key_waits_for_its_retry_and_other_keys_do_not,
                keys_stay_in_order_through_failures_at_full_concurrency,
                a_full_park_does_not_block_the_retry_that_it_waits_for,
                a_batch_larger_than_the_prefetch_fills,
                a_batch_that_does_not_fill_runs_after_its_wait,
                a_bad_element_is_isolated_and_the_rest_succeed,
                a_rate_limit_spaces_the_calls,
                a_breaker_holds_messages_back_until_a_probe_succeeds,
                poison_does_not_keep_a_breaker_open,
                a_pause_keeps_keys_in_order_and_retries_on_time,
                an_overload_shows_as_falling_behind,
                live_changes_lose_repeat_and_reorder_nothing,
                an_actor_is_replaced_after_a_panic,
                dedupe_skips_repeats_and_not_retries,
            }
        }
    )*};
    (@threads $world:ty) => {
        conform! { @tests blocking $world:
            only_the_call_that_blocks_spends_an_attempt,
            a_call_that_blocks_for_less_than_its_timeout_still_counts,
        }
    };
    (@tests $suite:ident $world:ty: $($promise:ident,)*) => {$(
        #[tokio::test]
        async fn $promise() {
            crate::$suite::$promise::<$world>().await;
        }
    )*};
}

conform! {
    memory: Memory where threads,
    test_app_core: Simulated<Core>,
    test_app_jetstream: Simulated<JetStream>,
    test_app_pulsar: Simulated<Pulsar>,
    nats_core: Real<Core, OneNode> where threads,
    nats_jetstream: Real<JetStream, OneNode> where threads,
    cluster_core: Real<Core, Cluster>,
    cluster_jetstream: Real<JetStream, Cluster>,
    oldest_nats_core: Real<Core, OldestNode>,
    oldest_nats_jetstream: Real<JetStream, OldestNode>,
    oldest_cluster_jetstream: Real<JetStream, OldestCluster>,
    pulsar: RealPulsar where threads,
}
