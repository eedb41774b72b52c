//! A message's failures: in the process, and with `max_failures` in the notes at the broker.

use callboard::{Mount, SubscriptionType::*};
use callboard_tests::{Step::*, assert_mentions, ms};

use crate::*;

const HOUR: u64 = 3_600_000;

fn notes<'a>(topic: &Topic<'a>) -> Topic<'a> {
    topic.with_suffix("-workers-callboard-notes")
}

/// Time enough to stop the app between two failures.
fn patient(max_failures: u32) -> impl Fn(&mut Mount) {
    move |mount| _ = mount.max_failures(max_failures).backoff(ms(700))
}

async fn holds_at_most(notes: &Topic<'_>, entries: u64) {
    eventually(
        async || match notes.broker.backlog(&notes.name, "workers") {
            backlog if backlog <= entries => Ok(()),
            backlog => Err(format!("it holds {backlog}")),
        },
    )
    .await;
}

#[tokio::test]
async fn the_last_error_outlives_a_redelivery() {
    let (topic, handler) = (Topic::fresh("history"), Scripted::default());
    let source = topic.source().ack_timeout(ms(500));
    topic.send_all(0..2, &[Hang, RetryAfter(1)], 2).await;
    let app = topic.run(&handler, source, |it| _ = it.max_attempts(3));
    dead_lettered(&app.await, 2).await;
    assert!(topic.stats()["msgOutCounter"].as_u64() > Some(2));
    for letter in topic.dead().letters().await {
        assert_mentions(letter.fact("error"), &["last error was", "timed out"]);
    }
}

#[tokio::test]
async fn the_count_outlives_restarts_on_every_type_of_subscription() {
    for kind in [Shared, KeyShared, Failover, Exclusive] {
        let (topic, handler) = (Topic::fresh("restarts"), Scripted::default());
        let source = || topic.source().subscription_type(kind);
        let batch = [Ack, RetryAfter(HOUR), Fail].into_iter().zip(0..);
        let batch = batch.map(|(step, id)| callboard_tests::Job::bytes(id, &[step]));
        topic.send_payloads(batch, 3).await;
        for calls in [3, 4] {
            let app = topic.run(&handler, source(), patient(3)).await;
            handler.wait_for(calls).await;
            app.shutdown().await.unwrap();
            notes(&topic).admin("PUT", "/unload", "");
        }
        let app = topic.run(&handler, source(), patient(3)).await;
        topic.retries().backlog_is(1).await;
        assert_eq!(handler.ids(), [0, 1, 2, 2, 2]);
        assert_eq!(
            topic.dead().letters().await[0].fact("cause"),
            "max-failures"
        );
        healthy(&app).await;
    }
}

#[tokio::test]
async fn a_replica_that_was_already_running_goes_on_with_the_count() {
    for kind in [Shared, KeyShared, Failover, Exclusive] {
        let (topic, handler) = (Topic::fresh("takeover"), Scripted::default());
        let source = || topic.source().subscription_type(kind);
        let mut apps = Vec::new();
        for _ in 0..3 {
            // Under key order the retry stays in its topic, and only a note has the count.
            apps.push(
                topic
                    .run(&handler, source(), |it| patient(3)(it.by_key()))
                    .await,
            );
        }
        topic.send(1, &[Fail]).await;
        let has_it = |app: &RunningApp| app.health().subscriptions[0].counts.failures > 0;
        while handler.count() < 3 {
            until("a failure", || apps.iter().any(has_it)).await;
            if handler.count() < 3 {
                let holder = apps.remove(apps.iter().position(has_it).unwrap());
                holder.shutdown().await.unwrap();
            }
        }
        topic.backlog_is(0).await;
        assert_eq!(handler.calls(), [(1, 1), (1, 2), (1, 3)]);
    }
}

#[tokio::test]
async fn replicas_share_the_count_of_timeouts_while_the_topics_move() {
    let (topic, handler) = (Topic::fresh("timeouts"), Scripted::default());
    let run = || {
        let source = topic.source().ack_timeout(ms(300));
        topic.run(&handler, source, |it| _ = it.max_failures(4).workers(10))
    };
    let _apps = [run().await, run().await];
    topic.send_all(0..10, &[Hang], 1).await;
    handler.wait_for(10).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.count(), 40);

    for topic in [&topic, &notes(&topic)] {
        topic.admin("PUT", "/unload", "");
    }
    topic.send(10, &[Hang]).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.count(), 44);
}

#[tokio::test]
async fn a_note_is_stored_before_its_retry_and_outlives_a_kill() {
    let (topic, handler) = (Topic::fresh("killed"), Scripted::default());
    let url = topic.broker.url();
    let variables = [
        ("SOURCE", "pulsar"),
        ("URL", &url),
        ("TOPIC", &topic.name),
        ("CALLBOARD__SUBSCRIPTIONS__JOBS__MAX_FAILURES", "3"),
    ];
    let mut service = Process::service(env!("CARGO_BIN_EXE_service"), &variables).await;
    topic.send(1, &[Fail, Fail, Abort]).await;
    service.exit().await;
    dead_lettered(&topic.run(&handler, topic.source(), patient(3)).await, 1).await;
    assert_eq!(handler.count(), 1);
}

#[tokio::test]
async fn an_old_note_stays_and_does_not_keep_the_topic_long() {
    let (topic, handler) = (Topic::fresh("trimmed"), Scripted::default());
    notes(&topic).admin("PUT", "/partitions", "2");
    let run = || {
        topic.run(&handler, topic.source(), |it| {
            _ = it.max_failures(2).backoff(ms(1)).workers(2)
        })
    };
    let app = run().await;
    topic.send(0, &[Fail, Hang]).await;
    handler.wait_for(2).await;
    topic.send_all(1..2001, &[Retry, Ack], 100).await;
    acked(&app, 2000).await;
    let notes = notes(&topic).partition(0);
    until("all notes", || {
        notes.stats()["msgInCounter"].as_u64() > Some(4000)
    })
    .await;
    holds_at_most(&notes, 1004).await;
    // So that the message stays where it is, and begins again with only its note.
    topic.retries().admin("PUT", "", "");
    topic.retries().admin("POST", "/terminate", "");
    app.shutdown_now().await.unwrap();
    dead_lettered(&run().await, 1).await;
}
