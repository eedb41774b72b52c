//! The tests that every Callboard broker must pass, and the helpers that they are written with.
//!
//! A broker's crate runs them with [`broker!`]. It needs `tokio` with `macros` as a dev-dependency.

pub mod blocking;
mod connection;
mod entities;
pub mod failures;
pub mod logs;
pub mod ownership;
mod partitions;
pub mod promises;
mod replicas;
mod script;
mod site;
pub mod tuning;
mod wait;
mod world;

pub use self::{
    connection::connect,
    script::{Job, Scripted, Seen, Step},
    site::{Place, Site},
    wait::{PATIENCE, assert_mentions, cause, eventually, health, healthy, ms},
    world::{Letter, MakeSetup, Setup, ThroughApp, World},
};

/// Makes a module of every test: `broker!(name, broker, source, destination)`. The expressions are
/// evaluated for each test, and may await.
#[macro_export]
macro_rules! broker {
    ($name:ident, $broker:expr, $source:expr, $destination:expr) => {
        $crate::broker!(
            $name,
            $crate::Setup {
                broker: $broker.into(),
                source: $source.into(),
                destination: $destination.into(),
            }
        );
    };
    ($name:ident, $setup:expr) => {
        mod $name {
            use super::*;

            struct Maker;

            impl $crate::MakeSetup for Maker {
                async fn make() -> $crate::Setup {
                    $setup
                }
            }

            $crate::worlds! { conforms: $crate::ThroughApp<Maker> where threads, }
        }
    };
}

/// Makes a test of each promise in each [`World`]. `where threads` adds those of blocked threads.
#[macro_export]
macro_rules! worlds {
    ($($module:ident: $world:ty $(where $threads:ident)?,)*) => {$(
        mod $module {
            use super::*;

            $crate::worlds! { @tests promises $world:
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
            $crate::worlds! { @tests failures $world:
                waits_raise_neither_the_backoff_nor_an_alarm,
                max_failures_counts_only_failures,
                give_up_after_ends_the_waiting_and_keeps_the_last_error,
            }
            $($crate::worlds! { @$threads $world })?
            $crate::worlds! { @tests tuning $world:
                a_key_waits_for_its_retry_and_other_keys_do_not,
                keys_stay_in_order_through_failures_at_full_concurrency,
                a_full_park_does_not_block_the_retry_that_it_waits_for,
                a_waiting_key_leaves_the_mailbox_s_length_to_other_keys,
                health_names_the_message_that_a_full_mailbox_waits_for,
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
        $crate::worlds! { @tests blocking $world:
            only_the_call_that_blocks_spends_an_attempt,
            a_call_that_blocks_for_less_than_its_timeout_still_counts,
        }
    };
    (@tests $suite:ident $world:ty: $($promise:ident,)*) => {$(
        #[tokio::test]
        async fn $promise() {
            $crate::$suite::$promise::<$world>().await;
        }
    )*};
}

/// Makes the tests of a broker that has logs, in each [`Site`]. `where logs` adds those of the
/// `LogStore` itself, which a simulated site has none of.
#[macro_export]
macro_rules! sites {
    ($($module:ident: $site:ty $(where $logs:ident)?,)*) => {$(
        mod $module {
            use super::*;

            $crate::sites! { @tests $site: ownership $($logs)? }
        }
    )*};
    (@tests $site:ty: $($suite:ident)*) => {$(
        #[tokio::test]
        async fn $suite() {
            $crate::$suite::all::<$site>().await;
        }
    )*};
}
