//! What other producers and operators do to a reader: raw keys, reused uuids, resets, mixed batches.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use callboard_tests::{Job, Step::*, assert_mentions, cause};
use prost::Message as _;
use pulsar::{Payload, proto::MessageMetadata};

use crate::{java::Java, *};

/// `SingleMessageMetadata` as a client without checks writes it.
#[derive(prost::Message)]
struct RawMember {
    #[prost(message, repeated, tag = "1")]
    properties: Vec<RawProperty>,
    #[prost(bytes = "vec", optional, tag = "2")]
    key: Option<Vec<u8>>,
    #[prost(int32, required, tag = "3")]
    size: i32,
}

#[derive(prost::Message)]
struct RawProperty {
    #[prost(bytes = "vec", required, tag = "1")]
    name: Vec<u8>,
    #[prost(bytes = "vec", required, tag = "2")]
    value: Vec<u8>,
}

#[tokio::test]
async fn keys_and_properties_need_not_be_text_and_a_letter_keeps_them() {
    let (topic, handler, raw) = (
        Topic::fresh("raw"),
        Scripted::default(),
        Vec::from_iter(240..=255),
    );
    let members = (0..10).map(|id| {
        let payload = Job::bytes(id, &[if id == 4 { Reject } else { Ack }]);
        let property = RawProperty {
            name: "trace".into(),
            value: raw.clone(),
        };
        let member = RawMember {
            properties: Vec::from_iter((id == 4).then_some(property)),
            key: (id == 4).then(|| raw.clone()),
            size: payload.len() as i32,
        };
        let member = member.encode_to_vec();
        [&(member.len() as u32).to_be_bytes()[..], &member, &payload].concat()
    });
    let metadata = MessageMetadata {
        num_messages_in_batch: Some(10),
        ..Default::default()
    };
    let data = members.flatten().collect();
    topic.send_entries([Payload { metadata, data }]).await;
    let _app = topic.run(&handler, topic.source(), |_| {}).await;
    topic.backlog_is(0).await;
    assert_eq!(handler.ids(), Vec::from_iter(0..10));

    // The letter has them in its entry's own metadata.
    let (dead, undertaker) = (topic.dead(), Scripted::default());
    let _app = dead.run(&undertaker, dead.source(), |_| {}).await;
    for seen in [&handler.seen()[4], &undertaker.wait_for(1).await[0]] {
        let details = seen.message.details.as_ref().unwrap();
        assert_eq!(
            (&details.key, details.key_is_base64),
            (&Some(BASE64_STANDARD.encode(&raw)), true)
        );
        assert_eq!(
            details.binary_properties,
            [("trace".into(), raw.clone().into())]
        );
        assert_eq!(
            seen.message.headers.get_str("trace"),
            Some(&*String::from_utf8_lossy(&raw))
        );
    }
}

#[tokio::test]
async fn the_finished_members_of_a_held_batch_run_again_after_a_reset() {
    let (topic, handler) = (Topic::fresh("reset"), Scripted::default());
    let _app = topic
        .run(&handler, topic.source(), |it| _ = it.workers(4))
        .await;
    let jobs = (0..3).map(|id| Job::bytes(id, &[if id == 1 { Gate } else { Ack }]));
    topic.send_payloads(jobs, 3).await;
    let unacked = || topic.stats()["subscriptions"]["workers"]["unackedMessages"].clone();
    until("two members' acks", || unacked() == 1).await;
    topic.admin("POST", "/subscription/workers/resetcursor/0", "");
    handler.wait_for(5).await;
    handler.open_gate();
    topic.backlog_is(0).await;
    assert_eq!(sorted(handler.ids()), [0, 0, 1, 2, 2]);
}

#[tokio::test]
async fn a_reset_during_a_pause_runs_the_finished_members_again() {
    let (topic, handler) = (Topic::fresh("paused-reset"), Scripted::default());
    let source = topic.source().subscription_type(SubscriptionType::Failover);
    let app = topic
        .run(&handler, source, |it| _ = it.by_header("none"))
        .await;
    let jobs = [Job::bytes(0, &[]), Job::bytes(1, &[RetryAfter(3_600_000)])];
    topic.send_payloads(jobs, 2).await;
    health(&app, |it| it.counts.retried == 1).await;
    app.subscription("jobs").unwrap().pause();
    let consumer = || topic.stats()["subscriptions"]["workers"]["consumers"][0].clone();
    until("no consumer", || consumer().is_null()).await;
    topic.admin("POST", "/subscription/workers/resetcursor/0", "");
    app.subscription("jobs").unwrap().resume();
    handler.wait_for(3).await;
    assert_eq!(handler.ids(), [0, 1, 0]);
}

#[tokio::test]
async fn batches_that_mix_keys_are_counted_and_named_on_key_shared() {
    let (mixed, by_key, mut java) = (
        Topic::fresh("mixed"),
        Topic::fresh("by-key"),
        Java::default(),
    );
    for (topic, options) in [(&mixed, "batch=10"), (&by_key, "batch=10 byKey=yes")] {
        java.producer(topic, options);
        (0..10).for_each(|id| _ = java.job(id, &[], &format!("key=k{}", id % 2)));
    }
    java.run();
    for (topic, kind, breaks) in [
        (&mixed, SubscriptionType::KeyShared, 5),
        (&mixed, SubscriptionType::Failover, 0),
        (&by_key, SubscriptionType::KeyShared, 0),
    ] {
        let source =
            PulsarSubscription::new(&topic.name, format!("{kind:?}")).subscription_type(kind);
        let app = topic
            .run(&Scripted::default(), source, |it| _ = it.by_key())
            .await;
        let counted =
            |it: &SubscriptionHealth| (it.counts.acked, it.counts.order_breaks) == (10, breaks);
        let state = health(&app, |it| counted(it) && it.backlog == Some(0)).await;
        match breaks {
            0 => assert!(state.causes.is_empty(), "{state:?}"),
            _ => assert_mentions(
                cause(&app, &topic.name).await,
                &["key-based batching", "Failover"],
            ),
        }
    }
}
