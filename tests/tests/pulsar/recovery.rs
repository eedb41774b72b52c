//! Brokers that go away, move topics, or say no.

use callboard_tests::{Job, Logs, Step::*, cause, ms};
use test_brokers::{Proxy, Pulsar};

use crate::{
    front::{Front, Mode},
    *,
};

async fn through(port: u16, handler: &Scripted, topic: &Topic<'_>) -> RunningApp {
    let broker = PulsarBroker::new(format!("pulsar://127.0.0.1:{port}"));
    app(broker, handler, topic.source()).start().await.unwrap()
}

#[tokio::test]
async fn after_an_unload_messages_in_hand_do_not_run_twice() {
    let (topic, handler) = (Topic::fresh("unload"), Scripted::default());
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.workers(8))
        .await;
    topic.send(0, &[RetryAfter(3_600_000)]).await;
    topic.send_all(1..5, &[Gate], 2).await;
    handler.wait_for(5).await;
    topic.admin("PUT", "/unload", "");
    topic.send(5, &[]).await;
    acked(&app, 1).await;
    handler.open_gate();
    topic.backlog_is(0).await;
    healthy(&app).await;
    assert_eq!(handler.ids(), [0, 1, 2, 3, 4, 5]);
}

#[tokio::test]
async fn a_deleted_subscription_or_topic_is_made_again() {
    let (topic, handler) = (Topic::fresh("gone"), Scripted::default());
    let app = topic
        .run(&handler, topic.source().start_at_latest(), |_| {})
        .await;
    for (id, what) in [(1, "/subscription/workers"), (2, "")] {
        topic.admin("DELETE", &format!("{what}?force=true"), "");
        topic.send(id, &[]).await;
        acked(&app, id).await;
        topic.backlog_is(0).await;
    }
    healthy(&app).await;
    assert_eq!(handler.ids(), [1, 2]);
}

#[tokio::test]
async fn a_second_exclusive_consumer_starts_unready_and_takes_over() {
    let (topic, handler) = (Topic::fresh("exclusive"), Scripted::default());
    let source = || {
        topic
            .source()
            .subscription_type(SubscriptionType::Exclusive)
    };
    let first = topic.run(&Scripted::default(), source(), |_| {}).await;
    let second = topic.run(&handler, source(), |_| {}).await;
    cause(&second, "Exclusive consumer is already connected").await;
    assert!(!second.health().is_ready());
    first.shutdown().await.unwrap();
    topic.send(1, &[]).await;
    acked(&second, 1).await;
    healthy(&second).await;
}

#[tokio::test]
async fn lookups_that_redirect_or_name_a_proxy_are_followed() {
    let port = Pulsar::shared().port();
    let second = Front::start(Mode::Owner, port).await;
    let first = Front::start(Mode::Redirect, second.port).await;
    let proxy = Front::start(Mode::Proxy, port).await;
    for front in [&first, &proxy] {
        let topic = Topic::fresh("front");
        let app = through(front.port, &Scripted::default(), &topic).await;
        topic.send(1, &[Reject]).await;
        dead_lettered(&app, 1).await;
        topic.backlog_is(0).await;
    }
    assert!([first, second, proxy].iter().all(|it| it.lookups() >= 2));
}

#[tokio::test]
async fn a_listener_name_goes_with_every_lookup() {
    let topic = Topic::fresh("listener");
    let front = Front::start(Mode::Listener, topic.broker.port()).await;
    let broker =
        |port| PulsarBroker::new(format!("pulsar://127.0.0.1:{port}")).listener_name("outside");
    let app = app(broker(front.port), &Scripted::default(), topic.source());
    let app = app.start().await.unwrap();
    topic.send(1, &[Reject]).await;
    dead_lettered(&app, 1).await;
    // The real broker has no such listener.
    let error = refusal(broker(topic.broker.port()), topic.source()).await;
    callboard_tests::assert_mentions(error, &["outside"]);
}

#[tokio::test]
async fn a_link_that_falls_silent_is_noticed_and_replaced() {
    let (topic, handler) = (Topic::fresh("silent"), Scripted::default());
    let network = Proxy::start(topic.broker.port());
    let app = through(network.port(), &handler, &topic).await;
    network.swallow();
    topic.send_all(0..20, &[], 1).await;
    cause(&app, "silent").await;
    network.restore();
    health(&app, |it| it.counts.acked >= 18).await;
    // The broker has up to two out on the dead link, until its own keep-alive or this ends that.
    network.cut();
    topic.backlog_is(0).await;
    let mut ids = sorted(handler.ids());
    ids.dedup();
    assert_eq!(ids, Vec::from_iter(0..20));
}

/// This broker also keeps no acknowledgements of single members.
#[tokio::test]
async fn a_killed_broker_loses_nothing() {
    let broker = Pulsar::start(&["acknowledgmentAtBatchIndexLevelEnabled=false".into()]);
    let (topic, handler) = (Topic::on(&broker, "jobs"), Scripted::default());
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.workers(4))
        .await;
    let jobs = [
        Job::bytes(0, &[]),
        Job::bytes(1, &[Gate]),
        Job::bytes(2, &[Reject]),
    ];
    topic.send_payloads(jobs, 3).await;
    dead_lettered(&app, 1).await;
    broker.kill();
    cause(&app, &broker.port().to_string()).await;
    assert!(!app.health().is_ready());
    broker.restart();
    topic.send(3, &[Reject]).await;
    dead_lettered(&app, 2).await;
    topic.backlog_is(1).await;
    handler.open_gate();
    topic.backlog_is(0).await;
    healthy(&app).await;
    assert_eq!(handler.ids(), [0, 1, 2, 3]);
    assert_eq!(topic.dead().letters().await.len(), 2);

    // Here it is the engine's own memory that skips the finished member.
    let (topic, handler) = (Topic::on(&broker, "batches"), Scripted::default());
    let _app = topic
        .run(&handler, topic.source().ack_timeout(ms(300)), |_| {})
        .await;
    let jobs = [Job::bytes(0, &[]), Job::bytes(1, &[Hang, Ack])];
    topic.send_payloads(jobs, 2).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.calls(), [(0, 1), (1, 1), (1, 2)]);
    assert_eq!(topic.stats()["msgOutCounter"], 4);
}

#[tokio::test]
async fn a_minute_s_outage_is_quiet_and_work_resumes() {
    let (logs, broker) = (Logs::capture(), Pulsar::start(&[]));
    let (topic, handler) = (Topic::on(&broker, "jobs"), Scripted::default());
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.name("minute-long"))
        .await;
    broker.kill();
    cause(&app, &broker.port().to_string()).await;
    // The outage's length is what is being tested.
    tokio::time::sleep(ms(60_000)).await;
    let lines = logs.lines_with("minute-long");
    assert!((1..=5).contains(&lines.len()), "{lines:#?}");
    assert!(app.health().is_live() && !app.health().is_ready());

    broker.restart();
    topic.send(1, &[]).await;
    acked(&app, 1).await;
    healthy(&app).await;
}
