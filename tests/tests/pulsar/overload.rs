//! Backlogs, huge messages and held retries.

use bytes::Bytes;
use callboard_tests::{Job, Step::*, assert_mentions, cause};

use crate::*;

const MIB: usize = 1 << 20;

#[tokio::test]
async fn a_backlog_stays_at_the_broker_behind_a_slow_handler() {
    let (topic, handler) = (Topic::fresh("flood"), Scripted::default());
    topic.send_all(0..30_000, &[Gate], 100).await;
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    handler.wait_for(1).await;
    let consumer = &topic.stats()["subscriptions"]["workers"]["consumers"][0];
    assert!(consumer["availablePermits"].as_i64().unwrap() <= 0);
    assert!(consumer["unackedMessages"].as_u64().unwrap() <= 200);
    handler.open_gate();
    topic.backlog_is(0).await;
    assert_eq!(acked(&app, 30_000).await.counts.received, 30_000);
}

#[tokio::test]
async fn huge_messages_after_small_ones_stay_within_the_mailbox_and_delay_no_ack() {
    let (topic, handler) = (Topic::fresh("swell"), Scripted::default());
    // Small messages earn thousands of permits, which cannot be taken back.
    topic.send_all(0..5000, &[], 100).await;
    let app = topic
        .run(&handler, topic.source(), |it| {
            _ = it.mailbox_bytes(4 * MIB).workers(2)
        })
        .await;
    acked(&app, 5000).await;
    topic.send(5000, &[Gate]).await;
    let huge = (5001..5101).map(|id| {
        let mut job = Job::bytes(id, &[AwaitStop]).to_vec();
        job.resize(MIB, b' ');
        Bytes::from(job)
    });
    topic.send_payloads(huge, 1).await;
    health(&app, |it| it.queued + it.running >= 5).await;
    topic.backlog_is(101).await;
    assert_eq!(app.health().subscriptions[0].counts.received, 5005);

    handler.open_gate();
    topic.backlog_is(100).await;
    app.shutdown().await.unwrap();
    assert_eq!(topic.broker.backlog(&topic.name, Topic::WORKERS), 98);
}

#[tokio::test]
async fn health_says_when_held_retries_reach_the_brokers_limit() {
    let (topic, handler) = (Topic::fresh("parked"), Scripted::default());
    topic.retries().admin("PUT", "", "");
    topic.retries().admin("POST", "/terminate", "");
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    let parked = [RetryAfter(3_600_000)];
    topic.send_all(0..5000, &parked, 100).await;
    topic.send(5000, &[]).await;
    acked(&app, 1).await;
    topic.send_all(5001..70_000, &parked, 100).await;
    let cause = cause(&app, "maxUnackedMessagesPerConsumer").await;
    assert_mentions(cause, &[&topic.name]);
    assert!(handler.count() < 70_000);
}

#[tokio::test]
async fn held_retries_are_bounded_and_intake_resumes_as_they_end() {
    let (topic, handler) = (Topic::fresh("bounded"), Scripted::default());
    topic.send_all(0..30, &[RetryAfter(2500), Ack], 1).await;
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.retry_bytes(4000))
        .await;
    cause(&app, "retry_bytes(4000)").await;
    topic.backlog_is(0).await;
    healthy(&app).await;
    assert_eq!(handler.count(), 60);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn properties_and_keys_count_toward_mailbox_bytes() {
    let topic = Topic::fresh("heavy");
    let property = |it: u32| pulsar::proto::KeyValue {
        key: format!("{it:x}"),
        value: "v".into(),
    };
    let entries = (0..80).map(|id| {
        let mut metadata = pulsar::proto::MessageMetadata::default();
        match id < 60 {
            true => metadata.partition_key = Some("k".repeat(2 << 20)),
            false => metadata.properties = (0..90_000).map(property).collect(),
        }
        let data = callboard_tests::Job::bytes(id, &[Sleep(200)]).into();
        pulsar::Payload { metadata, data }
    });
    topic.send_entries(entries).await;
    let url = topic.broker.url();
    let variables = [
        ("SOURCE", "pulsar"),
        ("URL", &url),
        ("TOPIC", &topic.name),
        ("WORKERS", "100"),
        ("MAILBOX_BYTES", "16777216"),
    ];
    let heavy = Process::service(env!("CARGO_BIN_EXE_service"), &variables).await;
    topic.backlog_is(0).await;
    let idle = service(&Topic::fresh("idle")).await;
    let rise = (heavy.peak_memory() - idle.peak_memory()) >> 20;
    println!("memory rose by {rise} MiB");
    assert!(rise <= 120, "memory rose by {rise} MiB");
}
