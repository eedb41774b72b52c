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
