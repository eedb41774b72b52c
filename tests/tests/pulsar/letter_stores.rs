//! Which letters a mount finds, and what it may do with them.

use callboard::{ReplayOptions, Selection, StoredLetter};
use callboard_tests::{Job, Step::*, assert_mentions};
use futures_util::TryStreamExt;
use pulsar::{Payload, proto::MessageMetadata};
use serde_json::json;

use crate::*;

pub async fn list(app: &RunningApp) -> Vec<StoredLetter> {
    let letters = app.dead_letters().list(Selection::default());
    letters.try_collect().await.unwrap()
}

async fn purge(app: &RunningApp) -> u64 {
    app.dead_letters()
        .purge(Selection::default())
        .await
        .unwrap()
}

#[tokio::test]
async fn an_entry_that_is_still_too_large_is_listed_and_purged_but_not_replayed() {
    let (topic, handler) = (Topic::fresh("raw"), Scripted::default());
    let app = topic
        .run(&handler, topic.source().max_message_bytes(4), |_| {})
        .await;
    topic.send(1, &[Ack]).await;
    dead_lettered(&app, 1).await;
    for dry_run in [true, false] {
        let options = ReplayOptions {
            dry_run,
            ..Default::default()
        };
        let replay = app.dead_letters().replay(Selection::default(), options);
        let report = replay.finished().await;
        assert_eq!((report.succeeded, report.failed), (0, 1), "{report:?}");
        assert_mentions(&report.failures[0].1, &["exported", "max_message_bytes(4)"]);
    }
    assert_eq!(handler.count(), 0);
    assert_eq!(list(&app).await[0].message.payload, Job::bytes(1, &[Ack]));
    assert_eq!(purge(&app).await, 1);
}

#[tokio::test]
async fn oversize_entries_are_replayed_once_the_limit_is_raised() {
    let (topic, handler) = (Topic::fresh("raised"), Scripted::default());
    let job = |id, step, size| java::padded(id, &[step], size);
    java::Java::default()
        .producer(&topic, "")
        .send(Some(&job(0, Ack, 500)), "key=k Tenant=acme")
        .producer(&topic, "batch=3 compression=LZ4")
        .send(Some(&job(1, Ack, 500)), "key=k Tenant=acme")
        .send(Some(&job(2, Reject, 500)), "key=k Tenant=acme")
        .send(Some(&job(3, Ack, 500)), "key=k Tenant=acme")
        .producer(&topic, "chunk=1000")
        .send(Some(&job(4, Ack, 2500)), "key=k Tenant=acme")
        .run();
    let small = topic.source().max_message_bytes(100);
    let app = topic.run(&handler, small, |_| {}).await;
    topic.backlog_is(0).await;
    app.shutdown().await.unwrap();

    let app = topic.run(&handler, topic.source(), |_| {}).await;
    assert_eq!(list(&app).await.len(), 5);
    let replay = || (app.dead_letters()).replay(Selection::default(), ReplayOptions::default());
    let report = replay().finished().await;
    assert_eq!((report.succeeded, report.failed), (4, 1), "{report:?}");
    assert_eq!(handler.ids(), [0, 1, 2, 3, 4]);
    for call in handler.seen() {
        assert!(call.message.headers.iter().eq([("Tenant", "acme")]));
        assert_eq!(call.message.details.unwrap().key.as_deref(), Some("k"));
    }
    // The members that were handled do not run again.
    replay().finished().await;
    assert_eq!(handler.ids()[5..], [2]);
    assert_eq!(purge(&app).await, 1);
    assert!(topic.dead().kept().await.is_empty());
}

#[tokio::test]
async fn mounts_that_share_a_default_topic_take_only_their_own_letters() {
    let (topic, handler) = (Topic::fresh("shared"), Scripted::default());
    let (eu, other) = (topic.with_suffix("-eu"), topic.with_suffix("-other"));
    let dead = topic.with_suffix("-eu-billing-DLQ");
    let mut apps = Vec::new();
    for (topic, name) in [
        (&topic, "eu-billing"),
        (&eu, "billing"),
        (&other, "billing"),
    ] {
        let source = PulsarSubscription::new(&topic.name, name);
        let app = topic.run(&handler, source, |mount| {
            if topic.name == other.name {
                mount.dead_letter(&dead.name);
            }
        });
        let app = app.await;
        topic.send(1, &[Reject]).await;
        dead_lettered(&app, 1).await;
        apps.push(app);
    }
    assert_eq!(dead.kept().await.len(), 3);
    for app in &apps {
        assert_eq!(purge(app).await, 1);
    }
}

#[tokio::test]
async fn listing_makes_no_topic_and_needs_none() {
    let broker = test_brokers::Pulsar::shared();
    let policies = [
        json!({"allowAutoTopicCreation": false}),
        json!({"allowAutoTopicCreation": true, "topicType": "partitioned", "defaultNumPartitions": 2}),
    ];
    for (index, policy) in policies.iter().enumerate() {
        let namespace = format!("public/stores-{index}");
        let path = format!("/admin/v2/namespaces/{namespace}");
        assert!(broker.admin("PUT", &path, "{}").0 < 300);
        let topic = Topic::on(broker, format!("{namespace}/orders"));
        topic.admin("PUT", "", "");
        let path = format!("{path}/autoTopicCreation");
        assert!(broker.admin("POST", &path, &policy.to_string()).0 < 300);
        let app = topic
            .run(&Scripted::default(), topic.source(), |_| {})
            .await;
        assert_eq!(list(&app).await.len(), 0);
        let path = format!("/admin/v2/persistent/{namespace}/partitioned");
        assert_eq!(broker.admin("GET", &path, "").1, "[]");
        assert!(topic.dead().stats().is_null());
    }
}

#[tokio::test]
async fn a_pattern_finds_the_letters_of_a_deleted_topic() {
    let topic = Topic::fresh("gone");
    topic.send(1, &[Reject]).await;
    let source = PulsarSubscription::pattern(format!("{}.*", topic.name), Topic::WORKERS);
    let app = topic.run(&Scripted::default(), source, |_| {}).await;
    topic.backlog_is(0).await;
    topic.admin("DELETE", "?force=true", "");
    assert_eq!(list(&app).await.len(), 1);
}

#[tokio::test]
async fn a_source_too_long_for_a_header_finds_its_letters() {
    let topic = Topic::fresh("long");
    topic.send(1, &[Reject]).await;
    let pattern = format!("{}({})?", topic.name, "x".repeat(5000));
    let source = PulsarSubscription::pattern(pattern, Topic::WORKERS);
    let graves = topic.with_suffix("-graves");
    let app = topic
        .run(&Scripted::default(), source, |it| {
            _ = it.dead_letter(&graves.name)
        })
        .await;
    dead_lettered(&app, 1).await;
    assert_eq!(list(&app).await.len(), 1);
}

#[tokio::test]
async fn an_export_has_all_that_the_producer_set() {
    let topic = Topic::fresh("export");
    let app = topic
        .run(&Scripted::default(), topic.source(), |_| {})
        .await;
    let metadata = MessageMetadata {
        partition_key: Some("/w==".into()),
        partition_key_b64_encoded: Some(true),
        ordering_key: Some(vec![255]),
        event_time: Some(1234),
        null_value: Some(true),
        ..Default::default()
    };
    let data = Vec::new();
    topic.send_entries([Payload { metadata, data }]).await;
    dead_lettered(&app, 1).await;
    let letter = json!(list(&app).await[0]);
    let names = [
        "key",
        "key_is_base64",
        "ordering_key_base64",
        "event_time",
        "null_value",
    ];
    assert_eq!(
        json!(names.map(|it| &letter[it])),
        json!(["/w==", true, "/w==", 1234, true])
    );
}
