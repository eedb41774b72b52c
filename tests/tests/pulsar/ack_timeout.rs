//! What `ack_timeout` does, and what happens without it.

use callboard::testing::TestApp;
use callboard_tests::{Job, Logs, Step::*, assert_mentions, ms};

use crate::*;

#[tokio::test]
async fn without_it_a_message_returns_only_when_its_consumer_disconnects() {
    let topic = Topic::fresh("held");
    topic.send(1, &[Gate]).await;
    let holder = service(&topic).await;
    holder.line(&["call 1"]).await;

    let handler = Scripted::default();
    handler.open_gate();
    let replica = topic.run(&handler, topic.source(), |_| {}).await;
    topic.send_all(2..12, &[Sleep(200)], 1).await;
    health(&replica, |it| it.counts.acked >= 8).await;
    assert!(!handler.ids().contains(&1));

    holder.signal("KILL");
    topic.backlog_is(0).await;
    assert_eq!(
        sorted(handler.calls()),
        Vec::from_iter((1..12).map(|id| (id, 1)))
    );
}

#[tokio::test]
async fn a_hung_call_is_cancelled_and_the_broker_brings_its_message_back() {
    let (topic, handler) = (Topic::fresh("hung"), Scripted::default());
    let source = topic.source().ack_timeout(ms(500));
    let app = topic.run(&handler, source, |_| {}).await;
    topic.send(1, &[Hang, Ack]).await;
    acked(&app, 1).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.calls(), [(1, 1), (1, 2)]);
    assert!(handler.seen()[1].at - handler.seen()[0].at >= ms(500));
    assert_eq!(topic.stats()["msgOutCounter"], 2);
}

#[tokio::test]
async fn time_in_the_queue_does_not_count() {
    let (topic, handler) = (Topic::fresh("queued"), Scripted::default());
    // One batch, so that all fifty are received at once.
    topic.send_all(0..50, &[Sleep(500)], 50).await;
    let source = topic.source().ack_timeout(ms(2000));
    let app = topic
        .run(&handler, source, |it| _ = it.max_attempts(1))
        .await;
    topic.backlog_is(0).await;
    assert_eq!(acked(&app, 50).await.counts.dead_lettered, 0);
    assert_eq!(handler.calls(), Vec::from_iter((0..50).map(|id| (id, 1))));
}

#[tokio::test]
async fn a_redelivery_counts_toward_the_cap_on_another_replica() {
    let topic = Topic::fresh("replicas");
    let handlers = [Scripted::default(), Scripted::default()];
    let source = || topic.source().ack_timeout(ms(2000));
    let first = topic
        .run(&handlers[0], source(), |it| _ = it.max_attempts(3))
        .await;
    let second = topic
        .run(&handlers[1], source(), |it| _ = it.max_attempts(3))
        .await;
    topic.send(1, &[Hang]).await;

    // Whoever gets the first attempt leaves once it has given the message back.
    until("a call", || handlers.iter().any(|it| it.count() > 0)).await;
    let leaver = usize::from(handlers[0].count() == 0);
    let apps = [first, second];
    apps[leaver].subscription("jobs").unwrap().pause();
    let received = || {
        apps.iter()
            .map(|app| app.health().subscriptions[0].counts.received)
    };
    until("a redelivery", || received().sum::<u64>() >= 2).await;
    apps[leaver].shutdown().await.unwrap();

    dead_lettered(&apps[1 - leaver], 1).await;
    assert_eq!(handlers[leaver].calls(), [(1, 1)]);
    assert_eq!(handlers[1 - leaver].calls(), [(1, 2), (1, 3)]);
    assert_eq!(topic.dead().letters().await[0].fact("attempts"), "3");
}

#[tokio::test]
async fn a_delay_that_is_not_shorter_is_refused_and_the_timeout_brings_the_message_back() {
    let (logs, topic) = (Logs::capture(), Topic::fresh("refused"));
    let handler = Scripted::default();
    let source = topic.source().ack_timeout(ms(700));
    let app = topic.run(&handler, source, |_| {}).await;
    topic.send(1, &[RetryAfter(3_600_000), Ack]).await;
    logs.line(&[&topic.name, "ERROR", "3600s", "700ms"]).await;
    acked(&app, 1).await;
    assert!(handler.seen()[1].at - handler.seen()[0].at >= ms(700));
    assert_eq!(topic.stats()["msgOutCounter"], 2);
}

#[tokio::test]
async fn test_app_applies_the_same_bound() {
    let handler = Scripted::default();
    let source = PulsarSubscription::new("persistent://public/default/jobs", "workers");
    let broker = PulsarBroker::new("pulsar://127.0.0.1:1");
    let app = app(broker, &handler, source.ack_timeout(ms(2000)));
    let app = TestApp::start(app).await.unwrap();
    for (id, delay) in [(1, 2000), (2, 1999)] {
        let job = Job::bytes(id, &[RetryAfter(delay), Ack]);
        app.publish_raw("jobs", job).await;
    }
    app.advance(ms(60_000)).await;
    assert_eq!(handler.calls(), [(1, 1), (2, 1), (2, 2)]);
    let calls = app.subscription("jobs");
    let refusal = calls[0].refusal.as_ref().unwrap();
    assert_mentions(refusal, &["retry_after(2s)", "ack_timeout(2s)"]);
    assert_eq!(calls[1].refusal, None);
}
