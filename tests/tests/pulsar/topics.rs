//! Partitions, lists, patterns, start positions, and what start-up refuses.

use callboard::Position;
use callboard_tests::{Step::*, assert_mentions};
use test_brokers::{Pulsar, free_port};

use crate::*;

#[tokio::test]
async fn new_partitions_and_topics_are_read_from_their_start() {
    let (list, pattern) = (Scripted::default(), Scripted::default());
    let family = Topic::fresh("family");
    let [split, whole, late] = ["-split", "-whole", "-late"].map(|it| family.with_suffix(it));
    split.admin("PUT", "/partitions", "2");
    split.partition(1).send(0, &[]).await;
    whole.send(1, &[]).await;
    let full_name = format!("persistent://public/default/{}", whole.name);
    let source = PulsarSubscription::topics([&split.name, &full_name], "list").start_at_latest();
    let list_app = family.run(&list, source, |_| {}).await;
    let source = PulsarSubscription::pattern(format!("{}-.*", family.name), Topic::WORKERS);
    let pattern_app = family.run(&pattern, source, |_| {}).await;

    whole.send(2, &[Reject]).await;
    dead_lettered(&pattern_app, 1).await;
    dead_lettered(&list_app, 1).await;
    split.admin("POST", "/partitions", "3");
    split.partition(2).send(3, &[]).await;
    late.send(4, &[]).await;
    acked(&list_app, 1).await;
    acked(&pattern_app, 4).await;

    assert_eq!(
        (list.ids(), sorted(pattern.ids())),
        (vec![2, 3], vec![0, 1, 2, 3, 4])
    );
    let messages = list.seen();
    let subjects = messages.iter().map(|it| &*it.message.subject);
    assert!(subjects.eq([&full_name, &split.name]));
    assert!(matches!(
        messages[1].message.position,
        Position::Entry { partition: 2, .. }
    ));
    // Both letter topics were there when the pattern found `late`.
    for letters in [whole.dead(), whole.with_suffix("-list-DLQ")] {
        assert_eq!(
            letters.stats()["subscriptions"].as_object().unwrap().len(),
            1
        );
    }

    late.admin("DELETE", "?force=true", "");
    callboard_tests::cause(&pattern_app, &late.name).await;
    healthy(&pattern_app).await;
    assert!(late.stats().is_null());
}

#[tokio::test]
async fn a_quiet_partition_does_not_starve_a_busy_one() {
    let (topic, handler) = (Topic::fresh("uneven"), Scripted::default());
    topic.admin("PUT", "/partitions", "8");
    let app = topic
        .run(&handler, topic.source(), |it| _ = it.mailbox(1))
        .await;
    topic.partition(5).send_all(0..300, &[], 1).await;
    topic.partition(2).send(300, &[Reject]).await;
    acked(&app, 300).await;
    topic.backlog_is(0).await;
    assert_eq!(topic.dead().letters().await.len(), 1);
}

#[tokio::test]
async fn the_start_position_applies_only_to_a_new_subscription() {
    let (topic, handler) = (Topic::fresh("latest"), Scripted::default());
    let start = async || {
        topic
            .run(&handler, topic.source().start_at_latest(), |_| {})
            .await
    };
    topic.send(1, &[]).await;
    start().await.shutdown().await.unwrap();
    topic.send(2, &[]).await;
    acked(&start().await, 1).await;
    assert_eq!(handler.ids(), [2]);
}

#[tokio::test]
async fn start_up_names_every_mistake_and_changes_nothing() {
    let (topic, handler) = (Topic::fresh("untouched"), Scripted::default());
    let full_name = format!("persistent://public/default/{}", topic.name);
    let sources = [
        topic.source(),
        PulsarSubscription::new("a/b", "s"),
        PulsarSubscription::new("non-persistent://public/default/a", "s"),
        PulsarSubscription::new("no/such/namespace", "s"),
        PulsarSubscription::new("a", ""),
        PulsarSubscription::topics(["a", "public/default/a"], "s"),
        PulsarSubscription::topics([""; 0], "s"),
        PulsarSubscription::pattern("a(", "s"),
    ];
    let app = Engine::new(AppInfo::new("test", "1"));
    let app = app.with_broker(PulsarBroker::new(topic.broker.url()), |b| {
        for (index, source) in sources.into_iter().enumerate() {
            let mount = b.include(handler.on(source));
            mount.name(index.to_string()).dead_letter(&full_name);
        }
    });
    assert_mentions(
        app.start().await.unwrap_err(),
        &[
            "would be read again",
            "\"a/b\" is neither",
            "keeps no messages",
            "cannot look up \"no/such/namespace\"",
            "subscription name \"\" is empty",
            "repeats \"a\"",
            "list of topics is empty",
            "unclosed group",
        ],
    );
    assert!(topic.stats().is_null());
}

#[tokio::test]
async fn a_url_that_leads_to_no_broker_fails_start_up() {
    let topic = Topic::fresh("nowhere");
    let (broker, closed) = (Pulsar::shared(), format!("127.0.0.1:{}", free_port()));
    for (url, reason) in [
        (format!("pulsar://{closed}"), &*closed),
        (broker.http_url(), "must begin with pulsar://"),
        (format!("pulsar://me:hunter2@{closed}"), "credentials"),
        (broker.http_url().replace("http", "pulsar"), "cannot reach"),
    ] {
        let error = refusal(PulsarBroker::new(url), topic.source()).await;
        assert!(
            error.contains(reason) && !error.contains("hunter2"),
            "{error}"
        );
    }
    let either = PulsarBroker::new(format!("{},{closed}", broker.url()));
    let app = app(either, &Scripted::default(), topic.source());
    topic.send(1, &[]).await;
    acked(&app.start().await.unwrap(), 1).await;
}

#[tokio::test]
async fn mounts_that_overlap_under_one_subscription_name_do_not_start() {
    let (topic, handler) = (Topic::fresh("overlap"), Scripted::default());
    let (name, other) = (&topic.name, &topic.with_suffix("-other").name);
    let start = async |sources: [PulsarSubscription; 2]| {
        let broker = PulsarBroker::new(topic.broker.url());
        let app = Engine::new(AppInfo::new("test", "1")).with_broker(broker, |b| {
            for (source, name) in sources.into_iter().zip(["one", "two"]) {
                b.include(handler.on(source)).name(name);
            }
        });
        app.start().await
    };
    for wider in [
        PulsarSubscription::topics([other, name], Topic::WORKERS),
        PulsarSubscription::pattern(format!("{name}.*"), Topic::WORKERS),
    ] {
        for sources in [[wider.clone(), topic.source()], [topic.source(), wider]] {
            let error = start(sources).await.expect_err("it started");
            callboard_tests::assert_mentions(
                error,
                &[&format!("reads subscription workers of {name},")],
            );
        }
    }
    for apart in [
        PulsarSubscription::new(name, "others"),
        PulsarSubscription::new(other, Topic::WORKERS),
    ] {
        let app = start([topic.source(), apart]).await.unwrap();
        app.shutdown().await.unwrap();
    }
}
