//! Dead letters, on every subscription type and when their topic is in trouble.

use callboard::Position;
use callboard_tests::{Job, Step::*, assert_mentions, cause, ms};

use crate::{
    java::{Java, padded},
    *,
};

const BROKER_LIMIT: usize = 5 << 20;

#[tokio::test]
async fn every_type_retries_caps_and_keeps_what_the_producer_set() {
    use SubscriptionType::*;
    let cases = [Shared, KeyShared, Failover, Exclusive].map(|it| (it, Topic::fresh("types")));
    let mut java = Java::default();
    for (_, topic) in &cases {
        let options = "key=k orderingKey=o eventTime=1234 Tenant=acme";
        java.producer(topic, "batch=2")
            .job(1, &[RetryAfter(10), Hang, Fail], options)
            .job(2, &[Hang, Ack], "key=k")
            .producer(topic, "")
            .job(3, &[Hang], "keyBytes=raw");
    }
    java.run();

    for (kind, topic) in cases {
        let handler = Scripted::default();
        let source = topic.source().subscription_type(kind).ack_timeout(ms(300));
        let _app = topic
            .run(&handler, source, |it| _ = it.max_attempts(3).workers(3))
            .await;
        topic.backlog_is(0).await;
        let calls = [
            (1, 1),
            (1, 2),
            (1, 3),
            (2, 1),
            (2, 2),
            (3, 1),
            (3, 2),
            (3, 3),
        ];
        assert_eq!(sorted(handler.calls()), calls, "{kind:?}");
        let stats = &topic.stats()["subscriptions"]["workers"];
        assert_eq!(
            stats["type"].as_str().unwrap().replace('_', ""),
            format!("{kind:?}")
        );

        let message = handler.seen().remove(0).message;
        let details = message.details.unwrap();
        assert_eq!(details.key.as_deref(), Some("k"));
        assert_eq!(details.ordering_key.as_deref(), Some(&b"o"[..]));
        assert_eq!(details.event_time, Some(1234));
        assert!(matches!(
            message.position,
            Position::Entry {
                index: 0,
                published_at: 1..,
                ..
            }
        ));

        let mut kept: Vec<_> = topic.dead().kept().await;
        kept.sort_by_key(|entry| entry.metadata.partition_key.clone());
        let [bytes, text] = [&kept[0].metadata, &kept[1].metadata];
        assert_eq!(
            (bytes.partition_key(), bytes.partition_key_b64_encoded()),
            ("cmF3", true)
        );
        assert_eq!(
            (text.partition_key(), text.ordering_key(), text.event_time()),
            ("k", &b"o"[..], 1234)
        );
        let properties: Headers = (text.properties.iter())
            .map(|it| (it.key.clone(), it.value.clone()))
            .collect();
        for (name, value) in [
            ("Tenant", "acme"),
            (
                "REAL_TOPIC",
                &format!("persistent://public/default/{}", topic.name),
            ),
            ("REAL_SUBSCRIPTION", "workers"),
            ("ORIGIN_MESSAGE_ID", &message.position.to_string()),
            ("x-callboard-attempts", "3"),
        ] {
            assert_eq!(properties.get_str(name), Some(value));
        }
    }
}

#[tokio::test]
async fn a_destination_that_refuses_keeps_the_source_and_holds_up_nothing() {
    let (topic, handler) = (Topic::fresh("refusing"), Scripted::default());
    topic.dead().admin("PUT", "", "");
    topic.dead().admin("POST", "/terminate", "");
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.send(0, &[Reject]).await;
    let cause = cause(&app, "dead letters cannot be stored").await;
    assert_mentions(cause, &[&topic.dead().name, "erminated"]);
    topic.send_all(1..100, &[], 1).await;
    acked(&app, 99).await;
    topic.backlog_is(1).await;

    topic.dead().admin("DELETE", "?force=true", "");
    topic.backlog_is(0).await;
    healthy(&app).await;
    assert_eq!(
        (topic.dead().letters().await.len(), handler.count()),
        (1, 100)
    );
}

#[tokio::test]
async fn a_destination_or_its_subscription_that_is_deleted_is_made_again() {
    let (topic, handler) = (Topic::fresh("deleted"), Scripted::default());
    let app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.send(1, &[Reject]).await;
    dead_lettered(&app, 1).await;
    topic.dead().admin("DELETE", "?force=true", "");
    topic.send(2, &[Reject]).await;
    dead_lettered(&app, 2).await;
    assert_eq!(
        topic.dead().letters().await[0].payload,
        Job::bytes(2, &[Reject])
    );

    let subscription = format!("/subscription/{}", PulsarSubscription::DEAD_LETTERS);
    topic.dead().admin("DELETE", &subscription, "");
    // The subscription is looked after once a second.
    let steps = [RetryAfter(1100), Reject];
    topic.send(3, &steps).await;
    dead_lettered(&app, 3).await;
    let letters = topic.dead().letters().await;
    assert_eq!(letters.last().unwrap().payload, Job::bytes(3, &steps));
}

#[tokio::test]
async fn a_message_that_fails_in_two_subscriptions_gives_two_letters() {
    let (topic, handler) = (Topic::fresh("twice"), Scripted::default());
    let dead = topic.with_suffix("-dead");
    for name in ["one", "two"] {
        topic.admin("PUT", &format!("/subscription/{name}"), "");
    }
    topic.send(1, &[Reject]).await;
    for name in ["one", "two"] {
        let source = PulsarSubscription::new(&topic.name, name);
        let app = topic
            .run(&handler, source, |it| _ = it.dead_letter(&dead.name))
            .await;
        dead_lettered(&app, 1).await;
    }
    let letters = dead.letters().await;
    let names = letters
        .iter()
        .map(|it| it.headers.get_str("REAL_SUBSCRIPTION"));
    assert!(names.eq([Some("one"), Some("two")]));
}

#[subscriber(PulsarSubscription::new("near-limit", "workers"))]
async fn panics_at_length(_: &Raw) {
    std::panic::resume_unwind(Box::new("a line of a long error\n".repeat(5000)));
}

#[tokio::test]
async fn a_payload_at_the_size_limit_survives_a_long_error() {
    let topic = Topic::on(test_brokers::Pulsar::shared(), "near-limit");
    let payload = vec![7; BROKER_LIMIT - 10];
    topic.send_with(&[], payload.clone()).await;
    let app = Engine::new(AppInfo::new("test", "1")).with_broker(
        PulsarBroker::new(topic.broker.url()),
        |b| {
            b.include(panics_at_length).max_attempts(1);
        },
    );
    dead_lettered(&app.start().await.unwrap(), 1).await;
    let letter = topic.dead().letters().await.remove(0);
    assert!(letter.payload == payload && letter.fact("error").len() > 2000);
}

#[tokio::test]
async fn a_letter_over_the_size_limit_is_stored_in_chunks_that_java_reads() {
    let (topic, handler) = (Topic::fresh("huge"), Scripted::default());
    let job = padded(1, &[Reject], BROKER_LIMIT * 2 + 1000);
    Java::default()
        .producer(&topic, "chunk=4000000")
        .send(Some(&job), "key=k")
        .run();
    let _app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    let read = Java::default()
        .read(&topic.dead(), PulsarSubscription::DEAD_LETTERS)
        .run();
    assert!(read == [("k".to_owned(), job)]);
}

#[tokio::test]
async fn keys_go_to_the_partitions_that_java_picks() {
    let (topic, handler) = (Topic::fresh("routed"), Scripted::default());
    let dead = topic.with_suffix("-dead");
    let mut java = Java::default();
    java.producer(&topic, "");
    for id in 0..40 {
        let option = ["key", "keyBytes"][id as usize % 2];
        java.job(
            id,
            &[Reject],
            &format!("{option}=customer-\u{1f600}é-{}", id * 7919),
        );
    }
    topic.admin("PUT", "/partitions", "5");
    dead.admin("PUT", "/partitions", "5");
    java.run();
    let app = topic
        .run(&handler, topic.source(), |it| {
            _ = it.dead_letter(&dead.name)
        })
        .await;
    dead_lettered(&app, 40).await;
    let mut count = 0;
    for index in 0..5 {
        let partition = dead.partition(index);
        for letter in partition.letters().await {
            assert!(letter.fact("position").ends_with(&format!(":{index}")));
            count += 1;
        }
    }
    assert_eq!(count, 40);
}
