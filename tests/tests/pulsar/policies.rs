//! Namespace policies that would remove letters and retries.

use callboard::Mount;
use callboard_tests::{Logs, Step::*, assert_mentions, cause, ms};
use serde_json::json;
use test_brokers::Pulsar;

use crate::*;

const HOUR: u64 = 3_600_000;
const EVICTION: &str =
    r#"{"limitSize":100000,"limitTime":600,"policy":"consumer_backlog_eviction"}"#;
const HARSH: [(&str, &str); 5] = [
    ("messageTTL", "20"),
    ("subscriptionExpirationTime", "1"),
    (
        "backlogQuota?backlogQuotaType=destination_storage",
        EVICTION,
    ),
    ("backlogQuota?backlogQuotaType=message_age", EVICTION),
    ("delayedDelivery", r#"{"active":false,"tickTime":1000}"#),
];

fn with_admin(topic: &Topic, handler: &Scripted, configure: impl FnOnce(&mut Mount)) -> Engine {
    let broker = PulsarBroker::new(topic.broker.url()).admin_url(topic.broker.http_url());
    Engine::new(AppInfo::new("test", "1"))
        .with_broker(broker, |b| configure(b.include(handler.on(topic.source()))))
}

/// Has the broker begin what a TTL of one second does, and returns the backlog.
fn expire(topic: &Topic, subscription: &str) -> u64 {
    let path = format!(
        "/admin/v2/persistent/{}/subscription/{subscription}",
        topic.name
    );
    topic
        .broker
        .admin("POST", &format!("{path}/expireMessages/1"), "");
    topic.broker.backlog(&topic.name, subscription)
}

#[tokio::test]
async fn with_the_admin_url_the_topics_that_the_engine_made_are_exempt_and_no_others() {
    let topic = Topic::in_namespace(Pulsar::shared(), "harsh", &HARSH);
    let handler = Scripted::default();
    // Topics that a run without it has made count too.
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.send(0, &[Reject]).await;
    dead_lettered(&app, 1).await;
    app.shutdown().await.unwrap();

    let app = with_admin(&topic, &handler, |it| _ = it.max_failures(9));
    let app = app.start().await.unwrap();
    topic.send(1, &[RetryAfter(HOUR)]).await;
    retried(&app, 1).await;
    topic.backlog_is(0).await;
    let notes = topic.with_suffix("-workers-callboard-notes");
    for made in [topic.dead(), topic.retries(), notes] {
        until("the last override", || {
            made.get("/backlogQuotaMap").as_object().unwrap().len() == 2
        })
        .await;
        assert_eq!(made.get("/messageTTL?applied=true"), 0);
        assert_eq!(made.get("/subscriptionExpirationTime?applied=true"), 0);
        assert!(
            !made
                .get("/backlogQuotaMap")
                .to_string()
                .contains("eviction")
        );
    }
    assert_eq!(topic.retries().get("/delayedDelivery")["active"], true);
    assert_eq!(topic.get("/messageTTL?applied=true"), 20);
    assert_eq!(topic.get("/backlogQuotaMap"), json!({}));
    healthy(&app).await;
    let report = with_admin(&topic, &handler, |_| {}).check().await;
    assert!(report.problems.is_empty(), "{report:#?}");
}

#[tokio::test]
async fn they_are_exempt_from_policies_that_come_later_and_from_a_quota_that_refuses_by_age() {
    let refusal = r#"{"limitTime":600,"policy":"producer_exception"}"#;
    let policies = [("backlogQuota?backlogQuotaType=message_age", refusal)];
    let topic = Topic::in_namespace(Pulsar::shared(), "later", &policies);
    let app = with_admin(&topic, &Scripted::default(), |_| {})
        .start()
        .await
        .unwrap();
    topic.send(0, &[Reject]).await;
    dead_lettered(&app, 1).await;
    until("the overrides", || {
        let quotas = topic.dead().get("/backlogQuotaMap");
        quotas["message_age"]["limitTime"] == -1 && topic.dead().get("/messageTTL") == 0
    })
    .await;
}

#[tokio::test]
async fn the_letter_topic_of_a_schedule_is_watched_too() {
    #[subscriber(Schedule::every(ms(HOUR)))]
    async fn nightly(_: &Tick) {}
    let topic = Topic::in_namespace(Pulsar::shared(), "ticks", &HARSH[..1]);
    let letters = Topic::on(topic.broker, "public/ticks/nightly-schedule-test-DLQ");
    letters.admin("PUT", "", "");
    let broker = PulsarBroker::new(topic.broker.url()).admin_url(topic.broker.http_url());
    let app = Engine::new(AppInfo::new("test", "1"))
        .with_broker(broker.log_namespace("public/ticks"), |b| {
            _ = b.include(nightly)
        });
    assert_mentions(
        cause(&app.start().await.unwrap(), "set-message-ttl").await,
        &[&letters.name],
    );
}

#[tokio::test]
async fn a_topic_that_another_made_is_left_alone_and_gets_no_retry_that_it_would_drop() {
    let topic = Topic::in_namespace(Pulsar::shared(), "theirs", &HARSH[..1]);
    let handler = Scripted::default();
    for theirs in [topic.dead(), topic.retries()] {
        theirs.admin("PUT", "", "");
    }
    let report = with_admin(&topic, &handler, |_| {}).check().await;
    let command = |it: Topic| format!("set-message-ttl -t 0 persistent://{}", it.name);
    let commands = [command(topic.dead()), command(topic.retries())];
    let problems = Vec::from_iter(report.problems.iter().map(ToString::to_string));
    assert_mentions(problems.concat(), &[&commands[0], &commands[1]]);

    let app = with_admin(&topic, &handler, |_| {}).start().await.unwrap();
    topic.send(0, &[RetryAfter(2 * HOUR)]).await;
    topic.send(1, &[Reject]).await;
    for command in &commands {
        cause(&app, command).await;
    }
    topic.backlog_is(1).await;
    topic.retries().backlog_is(0).await;
    assert_eq!(topic.dead().get("/messageTTL?applied=true"), 20);
}

#[tokio::test]
async fn without_it_start_up_names_the_commands_and_health_reports_expired_letters() {
    let (logs, handler) = (Logs::capture(), Scripted::default());
    let topic = Topic::in_namespace(Pulsar::shared(), "unverified", &[]);
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    let name = topic.dead().name;
    logs.line(&[&name, "WARN", "admin_url", "set-message-ttl"])
        .await;
    topic.send(0, &[RetryAfter(HOUR)]).await;
    topic.backlog_is(0).await;
    topic.send_all(1..4, &[Reject], 1).await;
    dead_lettered(&app, 3).await;

    let (letters, retries) = (PulsarSubscription::DEAD_LETTERS, Topic::WORKERS);
    // The broker's expiry of idle subscriptions spares a replicated one.
    for (made, name) in [(topic.dead(), letters), (topic.retries(), retries)] {
        assert_eq!(made.stats()["subscriptions"][name]["isReplicated"], true);
    }
    until("expiry", || expire(&topic.dead(), letters) == 0).await;
    expire(&topic.retries(), retries);
    assert_mentions(cause(&app, "expired").await, &[&name, "set-message-ttl"]);
    topic.retries().backlog_is(1).await;
}

#[tokio::test]
async fn a_retry_topic_that_has_lost_retries_gets_no_more() {
    let (topic, handler) = (Topic::fresh("evicted"), Scripted::default());
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.backoff(ms(1)))
        .await;
    topic.send_all(0..3, &[RetryAfter(HOUR)], 1).await;
    topic.backlog_is(0).await;
    topic
        .retries()
        .admin("POST", "/subscription/workers/skip_all", "");
    assert_mentions(cause(&app, "3 retries").await, &[&topic.retries().name]);
    topic.send(3, &[RetryAfter(HOUR)]).await;
    topic.send(4, &[]).await;
    acked(&app, 1).await;
    topic.backlog_is(1).await;
    topic.retries().backlog_is(0).await;
}

#[tokio::test]
async fn a_bad_admin_url_is_named_and_costs_no_letter() {
    let (topic, handler) = (Topic::fresh("no-admin"), Scripted::default());
    let broker = |url: &str| PulsarBroker::new(topic.broker.url()).admin_url(url);
    for url in [
        &topic.broker.url(),
        "http://me:hunter2@127.0.0.1:1",
        "nothing",
    ] {
        let error = refusal(broker(url), topic.source()).await;
        assert!(
            error.contains("admin_url") && !error.contains("hunter2"),
            "{error}"
        );
    }
    let doubled = broker(&format!("{}/admin/v2", topic.broker.http_url()));
    let report = app(doubled, &handler, topic.source()).check().await;
    assert_mentions(
        format!("{:?}", report.problems),
        &["admin_url does not know"],
    );

    let closed = format!("http://127.0.0.1:{}", test_brokers::free_port());
    let app = app(broker(&closed), &handler, topic.source());
    let app = app.start().await.unwrap();
    topic.send(0, &[Reject]).await;
    dead_lettered(&app, 1).await;
    assert_mentions(cause(&app, "admin_url").await, &[&topic.dead().name]);
}
